"""A pytree of arrays as a source."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from eqtrain._base import trees
from eqtrain._base.types import Batch
from eqtrain.data import contents
from eqtrain.data.rows import take_rows
from eqtrain.data.source import Source, digest, evenly_spaced

_MAX_BYTES_HASHED_WHOLE = 2**24


class Columns(Source):
    """Arrays with one row per example, from which a whole batch is taken at once."""

    _reads_batches = True

    def __init__(self, arrays: PyTree) -> None:
        self._size = trees.leading_size(arrays, "source")
        self.in_memory = all(
            _is_tensor(x) and not isinstance(x, np.memmap) for x in jax.tree.leaves(arrays)
        )
        self.arrays = jax.tree.map(lambda x: np.asarray(x) if _is_tensor(x) else x, arrays)

    @staticmethod
    def accepts(source: Any) -> bool:
        """Whether `source` is an array or a pytree of them. A list counts as a sequence of
        examples.
        """
        is_container = not jax.tree_util.all_leaves([source])
        return _is_tensor(source) or (is_container and not isinstance(source, list))

    def __len__(self) -> int:
        return self._size

    def example(self, index: int) -> PyTree:
        return jax.tree.map(lambda column: column[index], self.arrays)

    def take(self, indices: Int[np.ndarray, " batch"]) -> Batch:
        return jax.tree.map(lambda column: take_rows(column, indices), self.arrays)

    @functools.cached_property
    def contents(self) -> Any:
        return [contents.of_array(x) for x in jax.tree.leaves(self.arrays)]

    @property
    def fingerprint(self) -> str:
        """A hash of all the data if it is small, and otherwise of evenly spaced rows."""
        rows = self.take(np.array(evenly_spaced(len(self), 64)))
        bytes_per_example = sum(column[:1].nbytes for column in jax.tree.leaves(rows))
        if len(self) * bytes_per_example <= _MAX_BYTES_HASHED_WHOLE:
            rows = jax.tree.map(lambda column: np.asarray(column[:]), self.arrays)
        return digest(
            len(self),
            *(part for name_and_array in trees.named_leaves(rows) for part in name_and_array),
        )


def _is_tensor(value: Any) -> bool:
    """Whether `value` is an array of NumPy, JAX, PyTorch or the like."""
    return hasattr(value, "__dlpack__")
