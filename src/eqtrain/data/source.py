"""What the sources of this package have in common."""

import abc
import contextlib
import hashlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int, PyTree

from eqtrain._base.errors import EqtrainError
from eqtrain._base.types import Batch
from eqtrain.data.collating import stack


class Source(abc.ABC):
    """Examples that threads can read by their index, in any order.

    A `Loader` asks only for `__len__` and `__getitem__`, so users need not subclass this.
    """

    _reads_batches = False
    """Whether `take` does better than reading one example after another."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int) -> PyTree:
        """Example `index`, which is known to be in range."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str | None:
        """A cheap digest that tells data sets apart, and stays the same when one is moved."""

    def __getitem__(self, index: int | np.integer) -> PyTree:
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"There is no example {index} among {size}.")
        return self.example(index % size)

    def take(self, indices: Int[np.ndarray, " batch"]) -> Batch:
        """Several examples as a batch."""
        examples = []
        for index in indices.tolist():
            with blaming(self, index):
                examples.append(self.example(index))
        return stack(examples, lambda row: self.name(int(indices[row])))

    def name(self, index: int) -> str:
        """What messages call example `index`: its file, if it has one of its own."""
        return f"example {index}"


@contextlib.contextmanager
def blaming(source: Source, index: int) -> Iterator[None]:
    """Notes the example on any error that does not already name it."""
    try:
        yield
    except Exception as error:
        name = source.name(index)
        if not (isinstance(error, EqtrainError) and name in str(error)):
            error.add_note(f"This happened while loading {name}.")
        raise


def take_rows(array: Any, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
    """`array[indices]`, also for arrays that cannot be indexed by an array in any order."""
    if isinstance(array, np.ndarray) or hasattr(array, "_takes_index_arrays"):
        return array[indices]
    # HDF5 data sets and their like insist on increasing indices, so they are read row by row.
    return np.array([np.asarray(array[index]) for index in indices.tolist()])


def spread(size: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices below `size`."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()


def digest(*parts: Any) -> str:
    """A short hash of arrays, and of values whose `repr` is the same everywhere."""
    hashed = hashlib.sha256()
    for part in parts:
        if not isinstance(part, np.ndarray):
            hashed.update(ascii(part).encode())
        elif part.dtype.kind in "OT":
            hashed.update(ascii(part.tolist()).encode())
        else:
            hashed.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
    return hashed.hexdigest()[:16]
