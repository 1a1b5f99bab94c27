"""Noticing that the loss or the optimiser has changed, although no setting says so.

That is what happens when someone edits a notebook's cell and runs it again.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax

from eqtrain._base.matcher import differences
from eqtrain._base.types import Batch
from eqtrain.run.config import FitConfig
from eqtrain.sharding import processes
from eqtrain.step.hyperparams import injected
from eqtrain.step.program import Program
from eqtrain.step.state import TrainState
from eqtrain.store.batches import describe_structure, shapes_from
from eqtrain.store.folder import versions


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a `Probe` found on resuming."""

    loss_changed: bool | None = None
    """`None` if it cannot be told."""
    optimizer_changed: bool | None = None
    hyperparameters: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """A line for each injected hyperparameter that has changed, by its path in the state."""

    def lines(self) -> list[str]:
        flags = {"the loss function": self.loss_changed, "the optimiser": self.optimizer_changed}
        return [name for name, changed in flags.items() if changed] + [
            *self.hyperparameters.values()
        ]


class Probe:
    """Takes fingerprints of a step for checkpoints, and compares them with stored ones.

    A fingerprint depends on the libraries' versions and the platform. If those differ from the
    stored ones, nothing is compared, because a false alarm would teach users to ignore the warning.

    Args:
        program: The step.
        state: The state from which a new run would start. No array of it is kept.
        config: That of the run.
    """

    def __init__(self, program: Program, state: TrainState, config: FitConfig) -> None:
        self._program, self._max_nonfinite = program, config.max_nonfinite
        self._is_enabled = not config.debug  # A loss need not be traceable then.
        self._loss_context = program.fingerprint_context(config.max_nonfinite)
        self._shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.flatten(state)]
        self._environment = versions() | {"platform": jax.default_backend()}
        self._hyperparameters = constant_hyperparameters(state)
        self._has_seen_batch = False
        self._batch: Any = None
        self._loss: str | None = None

    def see(self, batch: Batch) -> None:
        """Fingerprints the loss on the first batch, whose shapes are then stored too."""
        if self._loss is None and not self._has_seen_batch:
            self._has_seen_batch = True
            with contextlib.suppress(TypeError):  # The keys of the batch may be no JSON data.
                description = json.loads(json.dumps(describe_structure(batch)))
                # A batch of a custom class could not be made again from its description.
                if jax.tree.structure(shapes_from(description)) == jax.tree.structure(batch):
                    self._fingerprint_loss(description)

    def compare(self, stored: Mapping[str, Any] | None, restored: TrainState) -> Findings:
        # A checkpoint of format 1 has no probe. Nothing could change its hyperparameters then.
        before = stored["hyperparameters"] if stored else constant_hyperparameters(restored)
        hyperparameters = differences(before, self._hyperparameters)
        if not (stored and self._is_enabled and stored["environment"] == self._environment):
            return Findings(hyperparameters=hyperparameters)
        is_comparable = stored["loss"] is not None and stored["loss_context"] == self._loss_context
        if is_comparable:
            self._fingerprint_loss(stored["batch"])
        return Findings(
            stored["loss"] != self._loss if is_comparable else None,
            None if stored["optimizer"] is None else stored["optimizer"] != self._optimizer,
            hyperparameters,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "environment": self._environment,
            "hyperparameters": self._hyperparameters,
            "optimizer": self._optimizer,
            "loss": self._loss,
            "loss_context": self._loss_context,
            "batch": self._batch,
        }

    @functools.cached_property
    def _optimizer(self) -> str | None:
        return self._attempt(lambda: self._program.optimizer_fingerprint(self._shapes))

    def _fingerprint_loss(self, batch: Any) -> None:
        self._batch = batch
        self._loss = self._attempt(
            lambda: self._program.loss_fingerprint(
                self._shapes, shapes_from(batch), self._max_nonfinite
            )
        )

    def _attempt(self, fingerprint: Callable[[], str]) -> str | None:
        """Gives `None` if tracing fails, as when a new loss cannot take the stored batch."""
        try:
            return fingerprint() if self._is_enabled else None
        except Exception:
            return None


def constant_hyperparameters(state: TrainState) -> dict[str, str]:
    """The values that `optax.inject_hyperparams` keeps in the state, except scheduled ones."""
    constants = [x for x in injected(state.opt_state) if not x.schedule]
    values = {x.path: processes.to_host(x.value) for x in constants}
    # The text of a whole array would depend on NumPy's print options.
    return {path: " ".join(map(str, value.flat)) for path, value in values.items()}
