"""Changing the step or the data at given points of a run."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.config.values import in_steps
from eqtrain.data.loader import Loader
from eqtrain.run.batches import require_trainable
from eqtrain.run.retry import Retry
from eqtrain.step.hyperparams import hyperparams_of
from eqtrain.step.schedules import counter_paths, must_restart
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, restart


@dataclasses.dataclass(frozen=True)
class Phase:
    """A change of the step or the data in the middle of a run.

    Use it to unfreeze layers, to change the optimiser, or for a curriculum. Give phases to `fit` by
    when they start, as in `phases={1000: Phase(step=unfrozen), "3ep": Phase(batches=longer)}`.
    Whatever a phase leaves out stays as it was.

    Args:
        step: The step to go on with. It takes over the state through `Step.adopt`.
        batches: The data to go on with. A `Loader` gives step `n` its batch `n`, as always, and
            any other iterable is read from its start.
        retry: The `retry` that goes with this phase's `step`, as `fit` describes it.
        restart_schedule: Whether the step's schedule starts from its beginning, or goes on from
            the old one's count. It is needed only if the two schedules differ in shape.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5), freeze=["weight"])
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> phases = {10: et.Phase(step=et.make_step(loss_fn, optax.sgd(0.5)))}  # Unfreezes it.
    >>> result = et.fit(step, state, loader, et.FitConfig(50, quiet=True), phases=phases)
    >>> round(result.state.model.weight.item(), 2)
    3.0

    See also: `et.fit`, `et.Step`.
    """

    step: Step | None = None
    batches: Any = None
    retry: Retry | None = dataclasses.field(default=None, kw_only=True)
    restart_schedule: bool | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.step, Step | None):
            raise InputError(
                f"A Phase's `step` is one from make_step, not a {type(self.step).__name__}. "
                "When it starts is its key in `phases`."
            )
        if self.step is None and self.batches is None:
            raise InputError("This Phase would change nothing. Give it a `step` or `batches`.")
        if self.step is None and self.retry is not None:
            raise InputError("A Phase's `retry` replaces its `step`, so give it that too.")


class Stage(NamedTuple):
    """All that is in force from one step on, whether a phase set it or left it as it was."""

    start: int
    """The number of steps before it."""
    step: Step
    retry: Retry | None
    batches: Any
    batches_start: int
    """The `start` of the stage that brought these batches."""
    restart_schedule: bool | None = False

    @property
    def has_one_shape(self) -> bool:
        """Whether all of its batches are sure to have the same shapes."""
        batches = self.batches
        return batches is None or (isinstance(batches, Loader) and batches.collate is None)


def stages_of(first: Stage, phases: Mapping[int | str, Phase], *, steps: int | None) -> list[Stage]:
    """The stages of a run that is `steps` long. Epochs are those of its first batches."""
    steps_per_epoch = getattr(first.batches, "steps_per_epoch", None)
    starts = {when: in_steps("A phase's start", when, steps_per_epoch) or 0 for when in phases}
    ordered = sorted(starts, key=starts.__getitem__)
    for earlier, later in itertools.pairwise(ordered):
        if starts[earlier] == starts[later]:
            raise InputError(
                f"The phases {earlier!r} and {later!r} both start after step {starts[later]}. "
                "Join them into one."
            )
    stages = [first]
    for when in ordered:
        phase, stage = phases[when], stages[-1]._replace(start=starts[when])
        if not isinstance(phase, Phase):
            raise InputError(
                f"phases[{when!r}] is a {type(phase).__name__}. "
                "Wrap it as Phase(step=...) or Phase(batches=...)."
            )
        if steps is not None and stage.start >= steps:
            warn(f"The phase {when!r} never starts, since the run ends after step {steps}.")
        if phase.step is not None:
            if stage.retry is not None and phase.retry is None:
                raise InputError(
                    f"`retry` would replace the step of the phase {when!r} by an earlier one. "
                    "Give that Phase a `retry` of its own."
                )
            stage = stage._replace(
                step=phase.step, retry=phase.retry, restart_schedule=phase.restart_schedule
            )
        if phase.batches is not None:
            stage = stage._replace(batches=phase.batches, batches_start=stage.start)
        require_trainable(stage.batches, stage.step)
        stages.append(stage)
    return stages


def stage_at(stages: Sequence[Stage], step: int) -> Stage:
    """The stage that took `step`, which counts from 1. Step 0 is of the first."""
    for stage in reversed(stages):
        if stage.start < step:
            return stage
    return stages[0]


def first_states(stages: Sequence[Stage], state: TrainState) -> list[TrainState]:
    """A first state for each stage. All but the first have only shapes, and their settings.

    This also refuses a step that does not fit the model, long before its phase would start.
    """
    states = [state]
    for previous, stage in itertools.pairwise(stages):
        is_same = stage.step is previous.step
        states.append(states[-1] if is_same else _sketch(stage.step, states[-1]))
    return states


def with_schedules_settled(stages: Sequence[Stage], states: Sequence[TrainState]) -> list[Stage]:
    """`stages`, each of which now says whether its schedule restarts. `states` has one for each."""
    settled, began = [stages[0]], 0
    for (previous, before), (stage, after) in itertools.pairwise(zip(stages, states, strict=True)):
        restarts = stage.restart_schedule
        if stage.step is previous.step or begun_before_0_3.value:
            restarts = bool(restarts) and stage.step is not previous.step
        elif not counter_paths(before.opt_state) & counter_paths(after.opt_state):
            restarts = True
        elif restarts is None:
            new, old = stage.step.definition, previous.step.definition
            try:
                restarts = must_restart(new, after, stage.start - began, old=old)
            except InputError as error:
                raise InputError(f"A phase starts after step {stage.start:,}. {error}") from None
        began = stage.start if restarts else began
        settled.append(stage._replace(restart_schedule=restarts))
    return settled


def adopted(stages: Sequence[Stage], state: TrainState) -> TrainState:
    """`state`, which is of the first stage's step, as the stage that its count lies in has it."""
    for previous, stage in itertools.pairwise(stages):
        if stage.start < int(state.step) and stage.step is not previous.step:
            state = stage.step.adopt(state, restart_schedule=stage.restart_schedule)
    return state


def _sketch(step: Step, state: TrainState) -> TrainState:
    shapes = trees.outline(state)

    @jax.jit  # The compiler drops all that the settings do not depend on, so no model is made.
    def settings(key: PRNGKeyArray) -> dict[str, Array]:
        blank = trees.map_named(
            lambda path, x: key if path == "key" else jnp.zeros(x.shape, x.dtype), shapes
        )
        return settings_in(restart(step, blank))

    return trees.map_named(settings(state.key).get, step.adopt(shapes))


def settings_in(state: TrainState) -> dict[str, Array]:
    """Those few small arrays of a state that hold what the user has set, by their paths."""
    own = {path for x in hyperparams_of(state) for path in (x.path, *x.schedule.values())}

    def is_setting(path: str) -> bool:
        return path in own or path == "key" or path.startswith("loss_scale.")

    return {path: array for path, array in trees.named_arrays(state) if is_setting(path)}
