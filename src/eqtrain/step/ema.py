"""The exponential moving average (EMA) of the weights and of the layer state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PyTree
from optax.contrib import SAMState

from eqtrain._base import trees
from eqtrain._base.promotion import usual_promotion, widen
from eqtrain.step.state import TrainState

Decay: TypeAlias = float | Callable[[Int[Array, ""]], Any]
"""A constant, or a function of the number of updates so far."""

# These optimisers update the weights only at every few calls. An EMA must wait for those.
_PERIODIC = optax.MultiStepsState, optax.ApplyEvery, SAMState


class Averaged(NamedTuple):
    """The weights that one optimiser has just updated, and how to average them."""

    decay: Decay
    params: PyTree
    old_opt_state: PyTree
    opt_state: PyTree


class _Pace(NamedTuple):
    """How far the training of an array has come in one step."""

    has_moved: Bool[Array, ""]
    """Whether the step was a real update of it."""
    earlier: Int[Array, ""]
    """If so, the real updates before that one."""


def first(params: Sequence[PyTree], model: PyTree, model_state: PyTree) -> tuple[PyTree, PyTree]:
    """The EMA of the model and of its layer state before any step, if `params` are averaged."""
    if not params:
        return None, None
    # The EMA is kept in float32: in half precision, a decay near 1 would never move it.
    ema_model = eqx.combine(*jax.tree.map(widen, params), model)
    return ema_model, _move_state(model_state, model_state, 1.0)


def advance(
    old: TrainState,
    model: PyTree,
    model_state: PyTree,
    averaged: Sequence[Averaged],
    applied: Bool[Array, ""],
) -> tuple[PyTree, PyTree]:
    """The two averages after a step from `old` has led to this model and this layer state."""
    if not averaged or old.ema_model is None:
        return old.ema_model, old.ema_state
    pace = _Pace(applied, old.step - old.skipped)
    slower = [dict(_paces(x.old_opt_state, x.opt_state, pace)) for x in averaged]
    moved = [_move(old.ema_model, x, pace, own) for x, own in zip(averaged, slower, strict=True)]
    # What is not averaged follows the model.
    ema_model = trees.select(applied, eqx.combine(*moved, model), old.ema_model)

    # The layer state keeps the pace of the first averaged weight.
    has_moved, count = slower[0].get(trees.named_arrays(moved[0])[0][0], pace)
    with usual_promotion():
        # Running statistics start from arbitrary values, such as 0. So their average is a plain
        # mean of the updates so far, until the EMA's own weight is the larger.
        weight = jnp.maximum(weight_of_new(averaged[0].decay, count), 1 / (count + 1))
    ema_state = _move_state(old.ema_state, model_state, weight)
    return ema_model, trees.select(has_moved, ema_state, old.ema_state)


def weight_of_new(decay: Decay, earlier: Int[Array, ""]) -> Any:
    """The weight of the new value in the average, after so many earlier updates."""
    with usual_promotion():
        return 1 - (decay(earlier) if callable(decay) else decay)


def _move(ema_model: PyTree, averaged: Averaged, pace: _Pace, slower: dict[str, _Pace]) -> PyTree:
    """The EMA of the averaged arrays. `slower` has those whose pace is not the step's."""
    usual_weight = weight_of_new(averaged.decay, pace.earlier)

    def move(key_path: Any, new: Any, old: Any) -> Any:
        if new is None:
            return None
        own = slower.get(trees.dotted(key_path))
        weight = usual_weight if own is None else weight_of_new(averaged.decay, own.earlier)
        with usual_promotion():
            moved = old + weight * (new - old)
        return moved if own is None else trees.select(own.has_moved, moved, old)

    return jax.tree.map_with_path(move, averaged.params, ema_model, is_leaf=lambda x: x is None)


def _move_state(average: PyTree, model_state: PyTree, weight: Any) -> PyTree:
    """Moves the floats of `average` towards `model_state`, and copies its other leaves."""

    def move(old: Any, new: Any) -> Any:
        if not trees.is_float(new):
            return new
        with usual_promotion():
            moved = widen(old) + weight * (new - old)
            # A running minimum starts at infinity, from which no average would ever return.
            return jnp.where(jnp.isfinite(moved), moved, new)

    return jax.tree.map(move, average, model_state)


def _paces(old: PyTree, new: PyTree, outer: _Pace) -> Iterator[tuple[str, _Pace]]:
    """The path and pace of each array that an optimiser updates only at some of its calls.

    `old` and `new` are its states around a step whose own pace is `outer`. Where wrappers are
    nested, an array comes several times, and the last time counts.
    """
    for before, after in zip(trees.find(old, _PERIODIC), trees.find(new, _PERIODIC), strict=True):
        if isinstance(before, optax.MultiStepsState):
            count = jnp.asarray(before.gradient_step)
            pace = _Pace(after.gradient_step != count, count)
            arrays, inner = before.acc_grads, (before.inner_opt_state, after.inner_opt_state)
        elif isinstance(before, SAMState):
            pace = _at_end_of_cycle(before.steps_since_sync, after.steps_since_sync, outer)
            arrays, inner = before.cache, (before.opt_state, after.opt_state)
        else:
            pace = _at_end_of_cycle(before.count, after.count, outer)
            arrays, inner = before.grad_acc, (None, None)
        yield from ((path, pace) for path, _ in trees.named_arrays(arrays))
        yield from _paces(*inner, pace)


def _at_end_of_cycle(before: Any, after: Any, outer: _Pace) -> _Pace:
    # When the counter returns to 0, it stood one below the length of the cycle.
    return _Pace(outer.has_moved & (after == 0), outer.earlier // (before + 1))
