"""Narrowing a batch's 64-bit arrays to 32 bits, as JAX would, but noting values that do not fit."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from eqtrain._base import trees
from eqtrain._base.types import Batch

T = TypeVar("T")

# What went wrong with an array on the devices, by its `id`, for as long as it lives.
_PROBLEMS: dict[int, str] = {}


def narrowed(batch: Batch, put: Callable[[Batch], T], *, copy: bool = False) -> T:
    """Calls `put` with the NumPy arrays of `batch` in the types that they will have on a device.

    That returns one or several batches of the same structure, of which `lost_values` then knows.
    With `copy`, it gets no array that shares memory with the original.
    """
    (leaves, structure), problems = jax.tree.flatten(batch), {}
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, np.ndarray):
            continue
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if dtype == leaf.dtype:
            leaves[position] = leaf.copy() if copy else leaf
            continue
        leaves[position], lost = _cast(leaf, dtype)
        if np.count_nonzero(lost):
            path, _ = trees.named_leaves(batch, "batch")[position]
            problems[position] = _describe(path, leaf[lost][0], leaves[position][lost][0])
    placed = put(structure.unflatten(leaves))
    for position, problem in problems.items():
        for array in jax.tree.leaves(placed)[position :: len(leaves)]:
            _PROBLEMS[id(array)] = problem
            weakref.finalize(array, _PROBLEMS.pop, id(array))
    return placed


def lost_values(batch: Batch) -> list[tuple[int, str]]:
    """The leaves of a placed batch that had values which did not fit, and what to tell the user."""
    leaves = enumerate(jax.tree.leaves(batch)) if _PROBLEMS else ()
    return [(position, _PROBLEMS[id(x)]) for position, x in leaves if id(x) in _PROBLEMS]


def _cast(
    wide: Shaped[np.ndarray, "*shape"], dtype: Any
) -> tuple[Shaped[np.ndarray, "*shape"], Bool[np.ndarray, "*shape"] | bool]:
    """`wide` as `dtype`, and which of its values wrapped around or became infinite."""
    if wide.dtype.kind in "iu":
        narrowed = wide.astype(dtype)
        return narrowed, narrowed != wide
    try:
        # The processor notes an overflow as it casts, which saves a second pass over the array.
        with np.errstate(all="ignore", over="raise"):
            return wide.astype(dtype), False
    except FloatingPointError:
        with np.errstate(all="ignore"):
            narrowed = wide.astype(dtype)
        return narrowed, np.isfinite(wide) & ~np.isfinite(narrowed)


def _describe(path: str, wide: np.generic, narrow: np.generic) -> str:
    remedy = "subtract an offset" if wide.dtype.kind in "iu" else "scale it down"
    return (
        f"{path} has {wide.dtype} values that do not fit the {narrow.dtype} that it becomes on a "
        f"device: {wide} would be read as {narrow}. Enable 64 bits with JAX_ENABLE_X64=1, or "
        f"{remedy}."
    )
