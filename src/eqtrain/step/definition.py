"""`Definition`: all that the compiled layer and a run know of a step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout
from eqtrain.step.diagnosis import Stage, stages_of
from eqtrain.step.learner import Learner
from eqtrain.step.precision.policy import half_types
from eqtrain.step.rows import Rows
from eqtrain.step.state import TrainState, run_key
from eqtrain.step.tally import Report
from eqtrain.step.update import Flag, Update

Build: TypeAlias = Callable[[PRNGKeyArray], tuple[PyTree, PyTree]]
"""From a key to a model and its layer state."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Definition:
    """A step as pure functions and plain facts, much as Optax defines an optimiser.

    Each way to make a step fills in this record, and nothing that runs one asks which it was.
    The functions that run a user's code take the layout last, since it has to know how that
    state's arrays are split.
    """

    update: Callable[[TrainState, Batch, Flag, Layout], tuple[TrainState, Report]]
    """One step. If the flag is set, the run has halted, and nothing may change."""
    init: Callable[[Build, PRNGKeyArray], TrainState]
    restart: Callable[[TrainState], TrainState]
    """A first state, with the model, the layer state and the key of the given one."""
    infer: Callable[..., PyTree]
    """Evaluates or predicts on one batch. See `Update.infer`."""
    summarize: Callable[..., dict[str, Any]]
    """Adds the metrics that follow from the final values of others. See `Update.summarize`."""
    gradients: Callable[[TrainState, Batch, Layout], PyTree]
    diagnose: Callable[[TrainState, Batch, Layout], list[Stage]]
    """Takes a step again, and says which leaves are non-finite at each of its stages."""
    sample_updates: Callable[[TrainState], PyTree]
    """Runs the optimisers without a batch, so that a resumed run can tell if they have changed."""

    layout: Layout
    rows: Rows
    donate: bool
    lengths: frozenset[int] = frozenset()
    """The sizes that a batch's later axes may take without a warning about recompiling."""
    settings: Mapping[str, Any]
    """The options that affect the result, by name. A resumed run must have the same."""
    learners: Mapping[str, Learner]
    """There are none in a `custom_step`."""
    order: tuple[str, ...]
    members: int | None = None
    """The size of the ensemble, if the step trains one."""

    @staticmethod
    def of(
        update: Update, layout: Layout, *, donate: bool, lengths: frozenset[int]
    ) -> "Definition":
        settings = {
            trees.join(name, option): value
            for name, learner in update.learners.items()
            for option, value in learner.settings().items()
        }
        return Definition(
            update=update,
            init=lambda build, key: update.init(*build(key), run_key(key)),
            restart=lambda state: update.init(state.model, state.model_state, state.key),
            infer=update.infer,
            summarize=update.summarize,
            gradients=update.gradients,
            diagnose=functools.partial(stages_of, update),
            sample_updates=update.sample_updates,
            layout=layout,
            rows=update.rows,
            settings=settings | ({"order": list(update.order)} if len(update.order) > 1 else {}),
            donate=donate,
            lengths=lengths,
            learners=update.learners,
            order=update.order,
        )

    @property
    def microbatches(self) -> list[int]:
        """The `accumulate` of each learner."""
        return [learner.accumulate for learner in self.learners.values()] or [1]

    @property
    def computes_in_half(self) -> bool:
        return all(half_types(learner.loss.precision) for learner in self.learners.values())

    def is_model_and_state(self, built: Any) -> bool:
        """Whether `build` has returned a pair as `eqx.nn.make_with_state` does, and no carry."""
        return bool(self.learners) and isinstance(built, tuple) and trees.is_layer_state(built[-1])

    def trained_paths(self, model: PyTree) -> set[str]:
        """The arrays of `model` that a step may change."""
        if not self.learners:
            return {path for path, _ in trees.named_arrays(model)}
        return {path for x in self.learners.values() for path in x.trained_paths(model)}

    def averaged_paths(self, model: PyTree) -> set[str]:
        """The arrays of `model` of which the step keeps an EMA."""
        averaging = [learner for learner in self.learners.values() if learner.ema is not None]
        return {path for learner in averaging for path in learner.trained_paths(model)}

    def place_batch(self, batch: Batch) -> Batch:
        """Splits a global batch over the devices, or refuses one of an unsuitable size."""
        self.require_batch(batch)
        return self.rows.place(batch, self.layout)

    def require_batch(self, batch: Batch) -> None:
        """Refuses a batch that the step has to split, but cannot. `None` stands for no data."""
        self.rows.require_matches(batch)
        is_split = self.layout.batch_shards * max(self.microbatches) > 1
        # Where nothing is split, any arrays will do. But a mean over no examples is a mistake.
        if not is_split and any(map(np.size, jax.tree.leaves(batch))):
            return
        if (size := self.rows.count(batch)) is not None:
            self.require_batch_size(size)
        elif max(self.microbatches) > 1:
            raise InputError(
                "Without data there is no batch for `accumulate` to split. Set it to 1, or draw "
                "the points in an iterable of batches."
            )

    def require_batch_size(self, size: int, *, option: str = "") -> None:
        """Refuses a batch that does not divide evenly over the devices and microbatches."""
        shards = self.layout.batch_shards
        for accumulate in self.microbatches:
            unit = shards * accumulate
            if size == 0 or size % unit:
                counts = {"devices": shards, "microbatches": accumulate}
                parts = [f"{count} {what}" for what, count in counts.items() if count > 1]
                nearest = sorted({max(unit, size // unit * unit), (size // unit + 1) * unit})
                raise InputError(
                    f"The batch size {size} does not divide over {' × '.join(parts) or 'a step'}. "
                    f"Use a multiple of {unit}, such as {' or '.join(map(str, nearest))}{option}."
                )
