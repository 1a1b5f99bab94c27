"""Where an optimiser's real weights are, and which of its calls are real updates.

Some optimisers leave the model at a point that only serves to take gradients at. Some update only
at every few calls. Predictions and the EMA must see through both.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PyTree
from optax.contrib import SAMState, ScheduleFreeState

from eqtrain._base import trees
from eqtrain.step.optimizer import WithSlowWeights
from eqtrain.step.promotion import usual_promotion

_PERIODIC = optax.MultiStepsState, optax.ApplyEvery, SAMState


class Pace(NamedTuple):
    """How far the training of an array has come in one step."""

    has_moved: Bool[Array, ""]
    """Whether the step was a real update of it."""
    earlier: Int[Array, ""]
    """If so, the real updates before that one."""


def paces(old: PyTree, new: PyTree, outer: Pace) -> Iterator[tuple[str, Pace]]:
    """The path and pace of each array that an optimiser updates only at some of its calls.

    `old` and `new` are its states around a step whose own pace is `outer`. Where wrappers are
    nested, an array comes several times, and the last time counts.
    """
    for before, after in zip(trees.find(old, _PERIODIC), trees.find(new, _PERIODIC), strict=True):
        if isinstance(before, optax.MultiStepsState):
            count = jnp.asarray(before.gradient_step)
            pace = Pace(after.gradient_step != count, count)
            arrays, inner = before.acc_grads, (before.inner_opt_state, after.inner_opt_state)
        elif isinstance(before, SAMState):
            pace = _at_end_of_cycle(before.steps_since_sync, after.steps_since_sync, outer)
            arrays, inner = before.cache, (before.opt_state, after.opt_state)
        else:
            pace = _at_end_of_cycle(before.count, after.count, outer)
            arrays, inner = before.grad_acc, (None, None)
        yield from ((path, pace) for path, _ in trees.named_arrays(arrays))
        yield from paces(*inner, pace)


def _at_end_of_cycle(before: Any, after: Any, outer: Pace) -> Pace:
    # When the counter returns to 0, it stood one below the length of the cycle.
    return Pace(outer.has_moved & (after == 0), outer.earlier // (before + 1))


def settled(model: PyTree, opt_state: PyTree) -> PyTree:
    """`model` with the weights that its optimisers mean to be used."""
    for state in trees.find(opt_state, (WithSlowWeights, SAMState, ScheduleFreeState)):
        if isinstance(state, WithSlowWeights):
            model = _revised(model, state.slow, lambda _, slow: slow)
        elif isinstance(state, SAMState):
            model = settled(_before_ascent(model, state), state.opt_state)
        else:
            model = _schedule_free_average(model, state)
    return model


def _before_ascent(model: PyTree, state: SAMState) -> PyTree:
    """Between its real updates, SAM leaves the model uphill of the weights in its cache."""
    is_synced = state.steps_since_sync == 0
    return _revised(model, state.cache, lambda weight, cached: jnp.where(is_synced, weight, cached))


def _schedule_free_average(model: PyTree, state: ScheduleFreeState) -> PyTree:
    def average(weight: Array, z: Array) -> Any:
        with usual_promotion():
            return optax.contrib.schedule_free_eval_params(state._replace(z=z), weight)

    return _revised(model, state.z, average)


def _revised(model: PyTree, kept: PyTree, revise: Callable[[Array, Array], Array]) -> PyTree:
    """`model` with `revise(weight, array)` for each weight that has an array in `kept`."""
    arrays = dict(trees.named_arrays(kept))

    def choose(key_path: Any, weight: Any) -> Any:
        array = arrays.get(trees.dotted(key_path))
        if array is None:  # The weight is frozen, or another optimiser trains it.
            return weight
        return revise(weight, array).astype(weight.dtype)

    return jax.tree.map_with_path(choose, model)
