"""A state as a user hands it over, which may have been donated before, or edited by hand."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.jaxprs import Tracer
from eqtrain.step.definition import Definition
from eqtrain.step.state import TrainState


def require_undonated(state: PyTree) -> None:
    for leaf in jax.tree.leaves(state):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and leaf.is_deleted():
            raise InputError(
                "This state was donated, so its arrays have been deleted. With donate=True, which "
                "is a TrainConfig's default, the step, `train` and `fit` overwrite the state that "
                "they get. Go on with the one that came back, such as result.state, or make a new "
                "one with step.init. To use a state twice, make the step with donate=False."
            )


class GivenStates:
    """Refuses what is no state of this step, and gives arrays to the Python numbers of one that is.

    A rate that is set by hand is such a number. It takes the type that a first state has there, so
    that nothing compiles anew.
    """

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._first_arrays = functools.lru_cache(maxsize=16)(self._trace_first_arrays)

    def __call__(self, state: TrainState) -> TrainState:
        require_undonated(state)
        if not isinstance(state, TrainState):
            raise InputError(
                f"Expected a TrainState, not a {type(state).__name__}. "
                "Make one with step.init(model, key=key)."
            )
        if state.members != self._definition.members:
            sizes = self._definition.members, state.members
            step, given = (f"{size} members" if size else "one model" for size in sizes)
            raise InputError(
                f"The step trains {step}, but the state has {given}. Make the state with this "
                "step's `init_from`, or take one member with eqtrain.member(state, i)."
            )
        marks = jax.tree.leaves(_map_numbers(lambda _: ..., state))
        if not any(mark is ... for mark in marks):
            return state
        arrays, skeleton = trees.split(_map_numbers(lambda x: type(x)(), state))
        shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
        like = self._first_arrays(skeleton, shapes)
        return jax.tree.structure(state).unflatten(
            _as_array(leaf, like.get(path)) if mark is ... else leaf
            for (path, leaf), mark in zip(trees.named_leaves(state), marks, strict=True)
        )

    def _trace_first_arrays(self, skeleton: trees.Skeleton, shapes: Any) -> dict[str, Any]:
        def first(arrays: Any) -> dict[str, Any]:
            return dict(trees.named_arrays(self._definition.restart(skeleton.fill(arrays))))

        return jax.eval_shape(first, shapes)


def _map_numbers(fn: Callable[[Any], Any], state: TrainState) -> TrainState:
    """Applies `fn` to the state's Python numbers, except those of its models."""
    others = "model", "ema_model", "members"
    names = [field.name for field in dataclasses.fields(state) if field.name not in others]
    parts = trees.map_numbers(fn, [getattr(state, name) for name in names])
    return dataclasses.replace(state, **dict(zip(names, parts, strict=True)))


def _as_array(number: float, like: jax.ShapeDtypeStruct | None) -> np.ndarray:
    own = jax.dtypes.canonicalize_dtype(type(number))
    if like is None:
        return np.array(number, own)
    # Optax stores a placeholder such as `weight_decay=0` as an integer.
    fits = jnp.issubdtype(like.dtype, jnp.inexact) or number % 1 == 0
    return np.full(like.shape, number, like.dtype if fits else own)
