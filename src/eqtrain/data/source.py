"""The base class of this package's sources, and the helpers that they share."""

import abc
import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Int, PyTree

from eqtrain._base.errors import EqtrainError, InputError
from eqtrain._base.types import Batch
from eqtrain.data.collating import stack


class Source(abc.ABC):
    """Examples that threads can read by their index, in any order.

    A `Loader` asks only for `__len__` and `__getitem__`, so users need not subclass this.
    """

    _reads_batches = False
    """Whether `take` reads a whole batch at once, which is faster than one example at a time."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int) -> PyTree:
        """Example `index`, which is known to be in range."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str | None:
        """A cheap hash that tells data sets apart, and stays the same when one is moved.

        Checkpoints store it, to notice a run that resumes on other data. So what each source
        hashes, and how sources are nested, is stored format and must not change.
        """

    @functools.cached_property
    def contents(self) -> Any:
        """Digests of as much of the data as can be hashed quickly, or `None`. See `contents.py`."""
        return None

    @functools.cached_property
    def _readable(self) -> "Source":
        """This source without the examples that stand in for unreadable ones."""
        return self

    def __getitem__(self, index: int | np.integer) -> PyTree:
        try:
            index, size = operator.index(index), len(self)
        except TypeError:
            field = repr(index if isinstance(index, str) else "label")
            raise InputError(
                f"A source takes the number of one example, as in source[0][{field}], not "
                f"{index!r}. For a whole column, write np.stack([x[{field}] for x in source]). "
                "For batches, make a Loader."
            ) from None
        if not -size <= index < size:
            raise IndexError(f"There is no example {index} among {size}.")
        return self.example(index % size)

    def take(self, indices: Int[np.ndarray, " batch"]) -> Batch:
        """Several examples as a batch."""
        examples = read_examples(self, indices, lambda row: self.example(int(indices[row])))
        return stack(examples, lambda row: self.name(int(indices[row])))

    def name(self, index: int) -> str:
        """What messages call example `index`: its file, if it has one of its own."""
        return f"example {index}"


def read_examples(
    source: Source, indices: Int[np.ndarray, " batch"], read_row: Callable[[int], PyTree]
) -> list[PyTree]:
    """The example of each row of a batch. Errors name it as `source` does."""
    examples = []
    for row, index in enumerate(indices.tolist()):
        with noting_example(source, index):
            examples.append(read_row(row))
    return examples


@contextlib.contextmanager
def noting_example(source: Source, index: int) -> Iterator[None]:
    """Adds a note to any error raised inside, saying which example was being loaded.

    eqtrain's own errors get no note if their message already names the example.
    """
    try:
        yield
    except Exception as error:
        name = source.name(index)
        if not (isinstance(error, EqtrainError) and name in str(error)):
            error.add_note(f"This happened while loading {name}.")
        raise


def evenly_spaced(size: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices below `size`."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()


def digest(*parts: Any) -> str:
    """A short hash of arrays and other values, which is the same on every machine.

    Other values are hashed by their `repr`, so it must not contain an address.
    """
    hashed = hashlib.sha256()
    for part in parts:
        if not isinstance(part, np.ndarray):
            hashed.update(ascii(part).encode())
        elif part.dtype.kind in "OT":  # The bytes of objects and of variable strings are pointers.
            hashed.update(ascii(part.tolist()).encode())
        else:
            hashed.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
    return hashed.hexdigest()[:16]
