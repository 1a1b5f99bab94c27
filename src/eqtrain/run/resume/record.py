"""What a run is, as each checkpoint records it: its settings, its arrays, and its code.

`compare.py` tells what has changed since. The layout and exact accumulation are left out, since
they do not affect the result.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from eqtrain._base import trees
from eqtrain._base.matcher import manifest
from eqtrain._base.types import Batch
from eqtrain.config.values import ASKED, to_plain
from eqtrain.data.loader import Loader, loader_settings
from eqtrain.optim.lora import alphas
from eqtrain.run.config import FitConfig, best_mode
from eqtrain.run.phases import Stage, settings_in
from eqtrain.sharding import processes
from eqtrain.step.checks.digests import digest, digest_of_outputs
from eqtrain.step.checks.recompiles import static_facts
from eqtrain.step.hyperparams import constant_hyperparams, hyperparams_of
from eqtrain.step.state import TrainState
from eqtrain.store.batches import describe_structure, shapes_from
from eqtrain.store.folder import is_run_file_name, versions
from eqtrain.store.migrate import SEED


class Identity:
    """A run during the last of `stages`, as this launch sets it up. Later ones may still change.

    Checkpoints store the names of the settings, and the class names of a configuration's groups.

    Args:
        stages: The stages so far.
        state: The state from which a new run would start. No array of it is kept on a device.
        valid: The facts of the validation data.
        config: That of the run.
        metadata: That of the run.

    Attributes:
        facts: Settings that are compared only if both sides have them, since a new version of
            eqtrain or of the user's program may add some.
        entries: The items of a mapping given as `metadata`. Adding or removing one is a change.
        arrays: The type and the shape of each array of the state.
        hyperparameters: The constants that the optimiser keeps in its state.
        environment: What a digest of the code depends on, besides the code.
        like: The shape, type and sharding of each array of the stage's states.
        initial: The values of `settings_in` a new state.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        state: TrainState,
        valid: Mapping[str, Any],
        config: FitConfig,
        metadata: Any,
    ) -> None:
        self.stage, self._config = stages[-1], config
        step, batches = self.stage.step, self.stage.batches
        self.like = step.compiler.outline(state)
        self.initial = {k: processes.to_host(x).copy() for k, x in settings_in(state).items()}
        self.arrays = manifest(dict(trees.named_arrays(state)))
        self.hyperparameters = constant_hyperparams(hyperparams_of(state))
        self.environment = versions() | {"platform": jax.default_backend()}

        facts = {SEED: self.initial["key"].tolist()}
        facts |= dict(_settings(config, "")) | {"best_mode": best_mode(config)}
        if isinstance(batches, Loader):
            facts |= {f"loader.{name}": value for name, value in loader_settings(batches).items()}
        facts |= valid
        facts |= {f"model.{path}": alpha for path, alpha in alphas(state.model).items()}
        for name, value in step.definition.settings.items():
            facts.update(_settings(value, f"step.{name}"))
        if dataclasses.is_dataclass(metadata):
            facts |= {f"metadata.{name}": value for name, value in _settings(metadata, "")}
        of_model = static_facts(state.model, "model", _stable_name)
        self.facts = {k: x for k, x in of_model if k not in self.arrays} | _as_json(facts)

        entries = dict(_settings(metadata, "")) if isinstance(metadata, Mapping) else {}
        if len(stages) > 1:
            entries["the starts of the phases so far"] = [stage.start for stage in stages[1:]]
        self.entries = _as_json(entries)

        self._batch: Any = None
        self._loss: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Its part of a checkpoint's record. The store adds the arrays."""
        probe = {
            "environment": self.environment,
            "hyperparameters": self.hyperparameters,
            "optimizer": self.optimizer_digest,
            "loss": self._loss,
            "loss_context": self.loss_context,
            "batch": self._batch,
        }
        return {"identity": {"facts": self.facts, "entries": self.entries}, "probe": probe}

    # No setting shows that someone has edited a notebook's cell and run it again. So the loss and
    # the optimiser are known by digests of their traces.

    @property
    def has_digests(self) -> bool:
        return not self._config.debug  # A loss need not be traceable then.

    def see(self, batch: Batch) -> None:
        """Takes the digest of the loss on this batch, unless there is one already."""
        if self._loss is None and self._batch is None:
            with contextlib.suppress(TypeError):  # The keys of the batch may be no JSON data.
                description = json.loads(json.dumps(describe_structure(batch)))
                # A batch of a custom class could not be made again from its description.
                if jax.tree.structure(shapes_from(description)) == jax.tree.structure(batch):
                    self.loss_digest(description)

    def loss_digest(self, batch: Any) -> str | None:
        """The digest for a batch of this description, which checkpoints then record too."""

        def of_loss() -> str:
            # This is the trace that the loop runs, so the user's loss is traced only once.
            traced = self.stage.step.compiler.trace(
                self.like, shapes_from(batch), fuse=1, max_nonfinite=self._config.max_nonfinite
            )
            state, output = traced.out_tree.unflatten(range(traced.out_tree.num_leaves))
            # A custom step has no loss and no optimiser apart. Its whole result stands for both.
            has_loss = self.stage.step.definition.learners
            return digest_of_outputs(
                traced.jaxpr, output.report.metrics["loss"] if has_loss else state
            )

        self._batch, self._loss = batch, self._attempt(of_loss)
        return self._loss

    @property
    def loss_context(self) -> str:
        """The settings that change the trace of the loss, though not its value."""
        definition, layout = self.stage.step.definition, self.stage.step.layout
        context = [definition.microbatches, layout.fsdp_min_size, layout.rules]
        if (
            len(definition.learners) != 1
        ):  # Then the digest covers whole updates, with their guards.
            context += [layout.batch_shards, self._config.max_nonfinite]
        return repr(context + ["explicit"] * bool(layout.explicit_axes))

    @functools.cached_property
    def optimizer_digest(self) -> str | None:
        """The digest of how gradients become updates, schedules included."""
        sample_updates = self.stage.step.definition.sample_updates
        return self._attempt(lambda: digest(sample_updates, trees.outline(self.like)))

    def _attempt(self, take_digest: Callable[[], str]) -> str | None:
        """Gives `None` if tracing fails, as when a new loss cannot take the stored batch."""
        try:
            return take_digest() if self.has_digests else None
        except Exception:
            return None


def is_users_own(name: str) -> bool:
    """Whether a setting is of the model, `metadata` or a subclass, and so of unknown effect."""
    is_of_fit = name in (field.name for field in dataclasses.fields(FitConfig))
    return not (is_of_fit or name == SEED or name.startswith(("loader.", "valid.", "step.")))


def _settings(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves of `value`, less the fields that a dataclass lists in `free_on_resume`."""
    if dataclasses.is_dataclass(value):
        free = getattr(value, "free_on_resume", ())
        names = [
            field.name for field in dataclasses.fields(value) if field.name not in (*free, ASKED)
        ]
        if path:  # The class name shows when a group is added, removed or swapped for another.
            yield path, type(value).__name__
        for name in names:
            yield from _settings(getattr(value, name), trees.join(path, name))
    elif isinstance(value, Mapping) and not path:
        for name, item in value.items():
            yield from _settings(item, str(name))
    elif isinstance(value, Path):
        # Only the end of a path counts, so that a project can be moved. All runs have files of the
        # same names, so for those the end includes the run's folder.
        yield path, "/".join(value.parts[-2:] if is_run_file_name(value) else value.parts[-1:])
    else:
        yield path, value


def _stable_name(leaf: Any) -> str:
    """Like `repr`, but without memory addresses, which would differ from launch to launch."""
    if isinstance(leaf, bool | int | float | str):
        return repr(leaf)
    return getattr(leaf, "__name__", type(leaf).__name__)


def _as_json(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each setting as JSON text, in which 1 and 1.0 are the same."""

    def normal(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(normal, value))
        if isinstance(value, dict):
            keys = sorted(value, key=lambda key: (isinstance(key, str), key))
            return {key: normal(value[key]) for key in keys}
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return {name: json.dumps(normal(to_plain(value))) for name, value in settings.items()}
