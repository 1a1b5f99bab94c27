"""Reporting why a step was non-finite, or raised an error while it ran."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from eqtrain._base import trees
from eqtrain._base.errors import EqtrainError, abridge
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch, PathLike
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step
from eqtrain.step.traps import Caught
from eqtrain.store.folder import RunFolder
from eqtrain.store.postmortem import load_postmortem

_RATE = "the learning rate (--optimizer.learning-rate)"
# For each stage of a step, in the order in which values flow through them.
_ADVICE = {
    "batch": "Mend or drop those examples.",
    "model": f"An earlier update broke the weights: check the optimiser and {_RATE}.",
    "loss": f"Look for log(0), 0/0 or an overflow in the loss, or lower {_RATE}.",
    "layer state": "Look for an overflow in the inputs of that layer.",
    "gradient": "Look for sqrt(0), the norm of 0, or a NaN in the unused branch of a `where`.",
    "update": "The gradients are finite, so look at the optimiser and its schedule.",
    "gradient norm": f"The gradients are finite but huge: lower {_RATE}, or rescale the data.",
    "check": "skip_errors (--skip-errors) skips such steps, until max_nonfinite come in a row.",
    "inner step": "A step that the update calls was non-finite. Replay that one on its own.",
    "carry": "The update made these values. Look for log(0), 0/0 or an overflow in it.",
    "new state": f"The update is finite, but its result overflows. Lower {_RATE}.",
}


@dataclasses.dataclass(frozen=True)
class PostMortem:
    """What went wrong in one step. `step(report.state, report.batch)` takes that step again.

    See also: `et.NonFiniteError`, `et.replay`.
    """

    step: int
    stage: str | None
    """What went bad first: batch, model, loss, layer state, gradient, update, gradient norm,
    new state (the weights or the optimiser's state after the update), a custom step's inner step
    or carry, or a check that raised an error."""
    leaves: list[str]
    """The non-finite leaves of that stage."""
    indices: np.ndarray | None
    """The batch's examples in the data set, if it came from a `Loader`."""
    bad_rows: list[int]
    """The rows of the batch that hold non-finite values."""
    state: TrainState = dataclasses.field(repr=False)
    """The state before the step."""
    batch: Batch = dataclasses.field(repr=False)
    error: str | None = None
    """The message of the check that failed, if one did."""

    def __str__(self) -> str:
        if self.stage is None:
            return f"Step {self.step} was finite when it was replayed."
        where = f", in {abridge(self.leaves)}" if self.leaves else ""
        lines = [f"At step {self.step} the {self.stage} went bad first{where}."]
        if self.error is not None:
            lines = [f"Step {self.step} raised an error while it ran: {self.error}"]
        if self.indices is not None:
            lines.append(f"The batch holds the examples {abridge(self.indices, limit=16)}.")
        if self.bad_rows:
            known = self.indices is not None
            culprits = self.bad_rows if self.indices is None else self.indices[self.bad_rows]
            lines.append(f"Non-finite {'examples' if known else 'rows'}: {abridge(culprits)}.")
        return "\n".join([*lines, _ADVICE[self.stage]])


class NonFiniteError(EqtrainError, FloatingPointError):
    """Too many steps in a row were non-finite. `report` is the last one's `PostMortem`.

    See also: `et.PostMortem`, `et.replay`.
    """

    def __init__(self, report: PostMortem) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        streak = int(self.report.state.nonfinite_streak.min()) + 1
        steps = "A step was" if streak == 1 else f"{streak} steps in a row were"
        return f"{steps} non-finite. {self.report}"


class StepError(EqtrainError, RuntimeError):
    """A check inside a step failed as it ran, such as `eqx.error_if` or Diffrax's `max_steps`.

    `report` is that step's `PostMortem`. `fit` has saved the state before it.

    See also: `et.PostMortem`, `et.replay`.
    """

    def __init__(self, report: PostMortem) -> None:
        super().__init__(report)
        self.report = report


@typechecked
def replay(step: Step, run_dir: PathLike, like: TrainState) -> PostMortem:
    """Repeats the step at which a run stopped with a post-mortem, and reports on it.

    Use it to debug a run after its process has ended. `like` is a state of the same structure as
    the run's. Call this under `jax.debug_nans()` to be shown the operation that failed, or with a
    corrected `step` to see whether the correction works.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> batches = [jnp.linspace(-1, 1, 8).at[5].set(jnp.nan)]
    >>> et.fit(step, state, batches, et.FitConfig(1, "runs/nan", max_nonfinite=1, quiet=True))
    Traceback (most recent call last):
    eqtrain...NonFiniteError: A step was non-finite...
    >>> report = et.replay(step, "runs/nan", like=state)
    >>> report.stage, report.bad_rows
    ('batch', [5])

    See also: `et.PostMortem`, `et.NonFiniteError`.
    """
    return diagnose(step, *load_postmortem(RunFolder(run_dir), like))


def examine(step: Step, halted: TrainState, batch: Batch, indices: np.ndarray | None) -> PostMortem:
    """The post-mortem of the step on `batch` that led to the state `halted`."""
    # That step was skipped, so all it did was to raise these counters.
    counters = {
        name: jnp.maximum(getattr(halted, name) - 1, 0)
        for name in ("step", "skipped", "nonfinite", "nonfinite_streak")
    }
    return diagnose(step, dataclasses.replace(halted, **counters), batch, indices)


def diagnose(
    step: Step,
    state: TrainState,
    batch: Batch,
    indices: np.ndarray | None,
    error: str | None = None,
) -> PostMortem:
    """Takes the step again to find what went bad first, unless its `error` is known."""
    state, batch = step.compiler.place(state), step.definition.place_batch(batch)
    stage, flags = "check", {}
    try:
        if error is None:
            stages = processes.to_host(step.compiler.diagnose(state, batch))
            stage, flags = next((x for x in stages if any(x.is_nonfinite.values())), (None, {}))
    except Caught as caught:
        error = str(caught)
    leaves = [path for path, is_nonfinite in flags.items() if is_nonfinite and path]

    size, bad_rows = step.definition.rows.examples(batch), set()
    rows = processes.to_host(step.definition.rows.without_shared(batch))
    # A `collate` need not make a row for each example, as when it joins graphs.
    if indices is None or len(indices) == size:
        for leaf in filter(trees.is_float, jax.tree.leaves(rows)):
            if leaf.shape[:1] == (size,):
                bad_rows.update(np.nonzero(~np.isfinite(leaf))[0].tolist())
    number = int(state.step) + 1
    return PostMortem(number, stage, leaves, indices, sorted(bad_rows), state, batch, error)
