"""A pytree of arrays as a source."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from eqtrain._base import trees
from eqtrain._base.types import Batch
from eqtrain.data.source import Source, digest, spread, take_rows

_HASHED_WHOLE = 2**24


class Columns(Source):
    """Arrays with one row per example, from which a whole batch is taken at once."""

    _reads_batches = True

    def __init__(self, arrays: PyTree) -> None:
        self._size = trees.leading_size(arrays, "source")
        self.in_memory = all(map(_is_in_memory, jax.tree.leaves(arrays)))
        self._arrays = jax.tree.map(lambda x: np.asarray(x) if _is_tensor(x) else x, arrays)

    @staticmethod
    def accepts(source: Any) -> bool:
        """Whether `source` is arrays. A list is not: it is a sequence of examples."""
        if isinstance(source, list):
            return False
        return _is_tensor(source) or not jax.tree_util.all_leaves([source])

    def __len__(self) -> int:
        return self._size

    def example(self, index: int) -> PyTree:
        return jax.tree.map(lambda column: column[index], self._arrays)

    def take(self, indices: Int[np.ndarray, " batch"]) -> Batch:
        return jax.tree.map(lambda column: take_rows(column, indices), self._arrays)

    @property
    def fingerprint(self) -> str:
        """A digest of small arrays, and otherwise of evenly spaced rows."""
        sample = self.take(np.array(spread(len(self), 64)))
        if len(self) * sum(x[:1].nbytes for x in jax.tree.leaves(sample)) <= _HASHED_WHOLE:
            sample = jax.tree.map(lambda column: np.asarray(column[:]), self._arrays)
        return digest(len(self), *(part for named in trees.named_leaves(sample) for part in named))


def _is_tensor(value: Any) -> bool:
    """Whether `value` is an array of NumPy, JAX, PyTorch or the like."""
    return hasattr(value, "__dlpack__")


def _is_in_memory(column: Any) -> bool:
    return _is_tensor(column) and not isinstance(column, np.memmap)
