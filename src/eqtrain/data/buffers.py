"""Reading examples from code that may refill one buffer for each of them."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain.data.collating import is_list_of_numbers

_EXAMPLES_TO_WATCH = 16


class BufferGuard:
    """Copies each example as soon as it is made.

    That is not enough if another thread can refill the buffer first. So threads take turns, until
    the first few examples have shown that each has memory of its own.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[int, list[Any]] | None = {}
        """The first examples' arrays, by index. Holding them keeps their addresses in use."""
        self._takes_turns = True

    def __reduce__(self) -> tuple[type, tuple]:
        return BufferGuard, ()

    def __call__(self, index: int, make: Callable[[], PyTree]) -> PyTree:
        with self._lock if self._takes_turns else contextlib.nullcontext():
            example = make()
            if self._watched is not None:
                self._watch(index, example, self._watched)
            return copy_arrays(example)

    def _watch(self, index: int, example: PyTree, watched: dict[int, list[Any]]) -> None:
        taken = {_address(x) for other, arrays in watched.items() if other != index for x in arrays}
        watched[index] = [x for x in jax.tree.leaves(example, is_list_of_numbers) if _address(x)]
        is_reused = not taken.isdisjoint(map(_address, watched[index]))
        if is_reused or len(watched) == _EXAMPLES_TO_WATCH:
            self._watched, self._takes_turns = None, is_reused


def copy_arrays(example: PyTree) -> PyTree:
    """`example` with copies of its NumPy arrays, PyTorch tensors and lists of numbers."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | list):
            return leaf.copy()
        return leaf.clone() if hasattr(leaf, "data_ptr") else leaf

    return jax.tree.map(copy, example, is_leaf=is_list_of_numbers)


def _address(leaf: Any) -> int | None:
    """Where an array begins in memory."""
    if isinstance(leaf, np.ndarray):
        return leaf.ctypes.data if leaf.size else None
    return leaf.data_ptr() if hasattr(leaf, "data_ptr") else None
