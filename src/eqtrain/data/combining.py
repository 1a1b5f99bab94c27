"""Sources that wrap others: any indexable object, a subset of a source, or several joined."""

import bisect
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float64, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge
from eqtrain._base.types import Batch
from eqtrain.data import contents
from eqtrain.data.buffers import BufferGuard
from eqtrain.data.columns import Columns
from eqtrain.data.source import Source, digest


def as_source(source: Any) -> Source:
    """Whatever a `Loader` accepts, as a `Source` with at least one example."""
    if isinstance(source, str | os.PathLike):
        raise InputError(
            f"The source is the path {source}. Open it first, "
            "with eqtrain.data.open_images or eqtrain.data.open_arrays."
        )
    if isinstance(source, Mapping) and not Columns.accepts(source):
        source = dict(source)  # An open .npz or HDF5 file, or a Hugging Face DatasetDict.
    if Columns.accepts(source):
        parts = [path for path, leaf in trees.named_leaves(source) if _is_data_set(leaf)]
        if parts:
            raise InputError(f"The source holds the data sets {abridge(parts)}. Pass one of them.")
    if not isinstance(source, Source):
        source = Columns(source) if Columns.accepts(source) else Indexable(source)
    if len(source) == 0:
        raise InputError("The data set is empty. A source needs at least one example.")
    return source


def _is_data_set(value: Any) -> bool:
    """Whether a leaf of a pytree is a whole data set, and not an array or a string."""
    return hasattr(value, "__len__") and not (hasattr(value, "dtype") or isinstance(value, str))


class Indexable(Source):
    """Anything with `__len__` and `__getitem__`, such as a list or another library's data set."""

    def __init__(self, dataset: Any) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"A {type(dataset).__name__} is no source: that is a pytree of arrays, or has "
                "__len__ and __getitem__. An iterable of batches goes to `train` or `fit` "
                "without a Loader."
            )
        self.dataset = dataset
        self._guard = BufferGuard()

    def __len__(self) -> int:
        return len(self.dataset)

    def example(self, index: int) -> PyTree:
        return self._guard(lambda: self.dataset[index])

    @functools.cached_property
    def contents(self) -> Any:
        if isinstance(self.dataset, list):
            return contents.of_items(self.dataset)
        return getattr(self.dataset, "contents_digest", None)

    @property
    def fingerprint(self) -> str | None:
        # The examples cannot be hashed, because many data sets augment them at random.
        return getattr(self.dataset, "fingerprint", None)


class View(Source):
    """The examples of `source` at `indices`, or all. A subclass says what it makes of them."""

    def __init__(self, source: Source, indices: Int[np.ndarray, " size"] | None = None) -> None:
        self.source, self._reads_batches = source, source._reads_batches
        self.indices = np.arange(len(source)) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    def example(self, index: int) -> PyTree:
        return self.source.example(int(self.indices[index]))

    def take(self, indices: Int[np.ndarray, " batch"]) -> Batch:
        return self.source.take(self.indices[indices])

    def name(self, index: int) -> str:
        return self.source.name(int(self.indices[index]))

    @functools.cached_property
    def contents(self) -> Any:
        return self.source.contents


class Subset(View):
    @property
    def fingerprint(self) -> str:
        return digest(self.source.fingerprint, self.indices)


class Concatenation(Source):
    """The examples of `parts`, one part after another."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = tuple(parts)
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def example(self, index: int) -> PyTree:
        part, index = self._locate(index)
        return self.parts[part].example(index)

    def name(self, index: int) -> str:
        part, index = self._locate(index)
        name = self.parts[part].name(index)
        # A file's name is unique, but a bare "example 3" exists in every part.
        return f"{name} of source {part}" if name == super().name(index) else name

    @functools.cached_property
    def contents(self) -> Any:
        return [part.contents for part in self.parts]

    @property
    def fingerprint(self) -> str:
        return digest(self._starts, *(part.fingerprint for part in self.parts))

    @functools.cached_property
    def _readable(self) -> Source:
        return Concatenation([part._readable for part in self.parts])

    def _locate(self, index: int) -> tuple[int, int]:
        """The part that holds example `index`, and the example's index within that part."""
        part = bisect.bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]


class Mixture(View):
    """The examples of `source`, with the weights by which they are drawn."""

    def __init__(self, source: Source, weights: Float64[np.ndarray, " size"]) -> None:
        super().__init__(source)
        self.weights = weights
        self.classes: tuple[str, ...] | None = getattr(source, "classes", None)

    @property
    def fingerprint(self) -> str | None:
        return self.source.fingerprint

    @functools.cached_property
    def _readable(self) -> Source:
        return self.source._readable
