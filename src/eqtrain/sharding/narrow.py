"""Narrowing a batch's 64-bit arrays to 32 bits, as JAX would, but naming values that do not fit."""

import threading
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from eqtrain._base import trees
from eqtrain._base.errors import warn
from eqtrain._base.types import Batch

# The leaves that were warned of, each as the structure of its batch and its position in that.
_warned: set[tuple[Any, int]] = set()
_warning = threading.Lock()


def narrow(batch: Batch, *, copy: bool = False) -> Batch:
    """`batch` with its NumPy arrays in the types that they will have on a device.

    With `copy`, none of them shares memory with the original.
    """
    leaves, structure = jax.tree.flatten(batch)
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, np.ndarray):
            continue
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if dtype == leaf.dtype:
            leaves[position] = leaf.copy() if copy else leaf
            continue
        leaves[position], lost = _cast(leaf, dtype)
        if np.count_nonzero(lost) and (structure, position) not in _warned:
            _warn_once(batch, position, leaf[lost][0], leaves[position][lost][0])
    return jax.tree.unflatten(structure, leaves)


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


def _warn_once(batch: Batch, position: int, wide: np.generic, narrowed: np.generic) -> None:
    """This is no error, since the model may never read the leaf, as with a column of ids."""
    leaf = jax.tree.structure(batch), position
    path, _ = trees.named_leaves(batch, "batch")[position]
    remedy = "subtract an offset" if wide.dtype.kind in "iu" else "scale it down"
    with _warning:  # A loader's threads meet the same leaf at the same time.
        if leaf not in _warned:
            warn(
                f"{path} has {wide.dtype} values that do not fit the {narrowed.dtype} that it "
                f"becomes on a device: {wide} arrives as {narrowed}. Enable 64 bits with "
                f"JAX_ENABLE_X64=1, {remedy}, or leave it out of the batch."
            )
            _warned.add(leaf)
