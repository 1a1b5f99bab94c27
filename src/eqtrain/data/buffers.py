"""Reading examples from code that may refill one buffer for each of them."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain.data.collating import is_list_of_numbers

_EXAMPLES_TO_WATCH, _READS_TO_WATCH = 4, 64


class BufferGuard:
    """Copies each example as soon as it is made.

    That is not enough if another thread can refill the buffer first. So threads take turns, until
    a number of reads have left the arrays of the first few examples as they were.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._takes_turns = self._is_watching = True
        self._reads = 0
        self._watched: list[tuple[Any, Any]] = []
        """Arrays as they were handed over, each with a copy."""

    def __reduce__(self) -> tuple[type, tuple]:
        return BufferGuard, ()

    def __call__(self, make: Callable[[], PyTree]) -> PyTree:
        with self._lock if self._takes_turns else contextlib.nullcontext():
            example = make()
            if self._is_watching:
                self._watch(example)
            return copy_arrays(example)

    def _watch(self, example: PyTree) -> None:
        is_reused = not all(_are_equal(*pair) for pair in self._watched)
        self._reads += 1
        if is_reused or self._reads == _READS_TO_WATCH:
            self._watched, self._is_watching, self._takes_turns = [], False, is_reused
        elif self._reads <= _EXAMPLES_TO_WATCH:
            leaves = jax.tree.leaves(example, is_list_of_numbers)
            arrays = [x for x in leaves if isinstance(x, np.ndarray) or _is_tensor(x)]
            self._watched += [(array, copy_arrays(array)) for array in arrays]


def copy_arrays(example: PyTree) -> PyTree:
    """`example` with copies of its NumPy arrays, PyTorch tensors and lists of numbers."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | list):
            return leaf.copy()
        return leaf.clone() if _is_tensor(leaf) else leaf

    return jax.tree.map(copy, example, is_leaf=is_list_of_numbers)


def _is_tensor(leaf: Any) -> bool:
    return hasattr(leaf, "data_ptr")


def _are_equal(array: Any, copy: Any) -> bool:
    return array.equal(copy) if _is_tensor(array) else array.tobytes() == copy.tobytes()
