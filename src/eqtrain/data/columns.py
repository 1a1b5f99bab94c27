"""A pytree of arrays as a source."""

import hashlib
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from eqtrain._base import trees
from eqtrain._base.types import Batch


class Columns:
    """Arrays with one row per example, from which a whole batch is taken at once."""

    def __init__(self, arrays: PyTree) -> None:
        self._size = trees.leading_size(arrays, "source")
        self._arrays = jax.tree.map(lambda x: np.asarray(x) if trees.is_array(x) else x, arrays)

    @staticmethod
    def accepts(source: Any) -> bool:
        """Whether `source` is arrays. A list is not: it is a sequence of examples."""
        if isinstance(source, list):
            return False
        return trees.is_array(source) or not jax.tree_util.all_leaves([source])

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> PyTree:
        return jax.tree.map(lambda column: column[index], self._arrays)

    def take(self, indices: Int[np.ndarray, " batch"]) -> Batch:
        return jax.tree.map(lambda column: _take(column, indices), self._arrays)

    @property
    def fingerprint(self) -> str:
        """A digest of evenly spaced rows: enough to tell data sets apart, at any size."""
        rows = np.linspace(0, len(self) - 1, min(len(self), 64)).astype(int)
        digest = hashlib.sha256()
        for path, column in trees.named_leaves(self.take(rows)):
            content = repr(column.tolist()).encode() if column.dtype == object else column.tobytes()
            digest.update(f"{path}{column.shape}".encode() + content)
        return digest.hexdigest()[:16]


def _take(column: Any, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column[indices]
    # HDF5 data sets and their like insist on increasing indices.
    return np.stack([np.asarray(column[index]) for index in indices.tolist()])
