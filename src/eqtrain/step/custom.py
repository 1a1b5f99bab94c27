"""`custom_step`: any pure function as a step."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.ops.guard import stays_finite, update_if
from eqtrain.ops.target import tracing_for
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.modes import in_users_mode
from eqtrain.step.diagnosis import Stage, new_faults, nonfinite_flags
from eqtrain.step.forms import in_form_of
from eqtrain.step.loss import parse_metrics
from eqtrain.step.metrics import Metric, Sum
from eqtrain.step.rows import Rows, of_this_step
from eqtrain.step.state import TrainState, first_state, run_key
from eqtrain.step.step import Step, step_without_loss
from eqtrain.step.tally import Report
from eqtrain.step.update import Flag, counted, with_own_metrics


@typechecked
def custom_step(
    update: Callable[..., Any],
    *,
    layout: Layout | None = None,
    donate: bool = False,
    skip_nonfinite: bool = True,
    shared: Sequence[str] = (),
    lengths: Collection[int | np.integer] | np.ndarray = (),
) -> Step:
    """Makes a step from an update of your own, with all that `fit` offers for any other.

    Use it when a step is more than the gradient of one loss: in reinforcement learning, for
    evolution strategies, or for a sampler. `step.init(carry, key=key)` makes the first state, and
    `state.model` is the carry.

    Args:
        update: `update(carry, batch, key)` returns `(carry, metrics)`. The carry is any pytree, and
            keeps its structure, shapes and types. The metrics are as those of a loss. The function
            may call other steps, whose states are then part of the carry.
        layout: As for `make_step`. Its rules match the paths of the carry.
        donate: As for `make_step`.
        skip_nonfinite: Whether the carry stays as it was if the new one is not finite, or the
            metric `loss`. That takes the memory of a second carry.
        shared: As for `make_step`.
        lengths: As for `make_step`.

    >>> def halve_the_error(estimate, x, key):
    ...     error = x.mean() - estimate
    ...     return estimate + error / 2, {"loss": error**2}
    >>> step = et.custom_step(halve_the_error)
    >>> state = step.init(0.0, key=jax.random.key(0))
    >>> result = et.fit(step, state, [np.full(8, 4.0)] * 3, et.FitConfig(3, quiet=True))
    >>> float(result.state.model)
    3.5

    See also: `et.make_step`, `et.fit`, `et.ensemble`.
    """
    # Evaluating is the same as for any model. All that trains is replaced.
    usual = step_without_loss(layout=layout, shared=shared, lengths=lengths).definition
    own = _CustomUpdate(update, usual.rows, skip_nonfinite)
    definition = dataclasses.replace(
        usual,
        update=own,
        init=lambda build, key: _init(build(key), run_key(key)),
        restart=lambda state: _init((state.model, None), state.key),
        gradients=_no_gradients,
        diagnose=own.diagnose,
        sample_updates=lambda state: [],
        donate=donate,
        learners={},
        order=(),
        settings={"skip_nonfinite": skip_nonfinite},
    )
    return Step(definition)


@dataclasses.dataclass(frozen=True)
class _CustomUpdate:
    fn: Callable[..., Any]
    rows: Rows
    skip_nonfinite: bool

    def __call__(
        self, state: TrainState, batch: Batch, halted: Flag, layout: Layout
    ) -> tuple[TrainState, Report]:
        carry, metrics = self._run(state, batch, layout)
        # A step inside has skipped its own fault, and has to keep its count of that.
        failed_inside = jnp.array(list(_inner_failures(carry, state.model).values()), bool).any()
        is_finite = stays_finite(carry, state.model, layout)
        if "loss" in metrics:
            is_finite &= jnp.isfinite(metrics["loss"].value).all() | failed_inside
        is_kept = ~halted & (is_finite | (not self.skip_nonfinite))
        applied, nonfinite = is_kept & ~failed_inside, ~halted & (failed_inside | ~is_finite)
        if self.skip_nonfinite:
            (new, skeleton), old = trees.split(carry), trees.split(state.model)[0]
            carry = skeleton.fill(update_if(is_kept, lambda _, new: new, old, new, layout))
        state = dataclasses.replace(state, model=carry)

        # The metrics may be passed on from a step inside, which reports its own skips.
        inner = metrics.pop("skipped", None)
        skipped = ~applied if inner is None else ~applied | jnp.any(inner.value.astype(bool))
        counts = dict.fromkeys(metrics, applied)
        report = Report.of(with_own_metrics(metrics, {"skipped": Sum(skipped)}), counts)
        return counted(state, halted, applied, nonfinite, nonfinite), report

    def diagnose(self, state: TrainState, batch: Batch, layout: Layout) -> list[Stage]:
        carry, metrics = self._run(state, batch, layout)
        after, before = trees.named_arrays(carry), trees.named_arrays(state.model)
        loss = {name: metric.value for name, metric in metrics.items() if name == "loss"}
        return [
            Stage("batch", nonfinite_flags(batch, "batch")),
            Stage("inner step", _inner_failures(carry, state.model)),
            Stage("loss", nonfinite_flags(loss)),
            Stage("carry", new_faults(after, before, layout)),
        ]

    def _run(
        self, state: TrainState, batch: Batch, layout: Layout
    ) -> tuple[PyTree, dict[str, Metric]]:
        old, key = state.model, jax.random.fold_in(state.key, state.step)

        def specs() -> PyTree:
            return layout.specs_of_model(old), self.rows.specs(batch, layout), PartitionSpec()

        with tracing_for(layout, None), of_this_step(self.rows):
            # The copy is for an update that changes a dict or a layer's state in place.
            result = in_users_mode(layout, self.fn, (_copy(old), batch, key), specs)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("The update must return (carry, metrics). The metrics may be {}.")
        metrics = parse_metrics(result[1], self.rows.examples(batch))
        return _conformed(result[0], old), metrics


def _inner_failures(carry: PyTree, old: PyTree) -> dict[str, Flag]:
    """For each `TrainState` in the carry, whether its latest step in this update was non-finite."""
    pairs = zip(trees.named_arrays(carry), trees.split(old)[0], strict=True)
    return {
        path.rpartition(".")[0]: (after > before).any()
        for (path, after), before in pairs
        if path.rpartition(".")[2] == "nonfinite_streak"
    }


def _init(built: tuple[PyTree, PyTree], key: PRNGKeyArray) -> TrainState:
    carry, model_state = built
    if model_state is not None:
        raise InputError("A custom step has no model_state. Make that a part of its carry.")
    # A counter that starts as a Python number would be held constant by `jit`.
    return first_state(trees.map_numbers(jnp.asarray, carry), key)


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf, tree)


def _conformed(new: PyTree, old: PyTree) -> PyTree:
    new, changes = in_form_of(old, new, "carry")
    if changes:
        raise InputError(
            f"The update must return a carry of the same structure, shapes and types:{changes}"
            "Give `init` a carry like those that follow, such as 0.0 for 0."
        )
    return new


def _no_gradients(*_: Any) -> NoReturn:
    raise InputError("A custom step has no gradients of its own. Ask a step that it calls.")
