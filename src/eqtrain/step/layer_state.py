"""Calling a function that may take layer state, and may return it last."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError


def call_with_state(
    fn: Callable[..., Any], arguments: tuple, model_state: PyTree, options: dict[str, Any]
) -> tuple[Any, PyTree]:
    """Calls `fn`, and separates the new layer state from its other results.

    Returns those results, and the new state's arrays, or `None` if `fn` returned no state.
    """
    if model_state is None:
        return fn(*arguments, **options), None
    # Equinox invalidates a state that a layer has updated, so the function gets a copy.
    result = fn(*arguments, jax.tree.map(lambda leaf: leaf, model_state), **options)
    if not (
        isinstance(result, tuple) and len(result) > 1 and _has_structure_of(result[-1], model_state)
    ):
        return result, None
    *outputs, new_state = result
    arrays = jax.tree.map_with_path(_updated, model_state, new_state)
    return outputs[0] if len(outputs) == 1 else tuple(outputs), arrays


def _has_structure_of(candidate: Any, model_state: PyTree) -> bool:
    if jax.tree.structure(candidate) != jax.tree.structure(model_state):
        return False
    pairs = zip(jax.tree.leaves(candidate), jax.tree.leaves(model_state), strict=True)
    return all(jnp.shape(new) == old.shape for new, old in pairs if trees.is_array(old))


def _updated(key_path: Any, old: Any, new: Any) -> Any:
    if not trees.is_array(old):
        return None
    if trees.is_key(old):
        return new
    if trees.is_float(jnp.asarray(new)) and not jnp.issubdtype(old.dtype, jnp.inexact):
        raise InputError(
            f"{trees.join('model_state', trees.dotted(key_path))} is {old.dtype}, but the loss "
            "returns fractions for it. Start it as a float, such as 0.0."
        )
    return jnp.asarray(new, old.dtype)
