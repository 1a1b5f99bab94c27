"""Containers, whose splits come in several files. Each format describes only one `Shard`."""

import abc
import copy
import dataclasses
import functools
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Int

from eqtrain._base.errors import InputError
from eqtrain.data import prefetch
from eqtrain.data.formats import contents
from eqtrain.data.images.fields import Field, Part, Values
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.source import Source, digest


class Records(Source):
    """The images of one shard as they are stored: each is an array, or the bytes of a file.

    The attributes are those of `StoredImages`.
    """

    paths: Sequence[str] = ()
    faults: Mapping[int, str] = {}
    sizes: Int[np.ndarray, " size"] | None = None

    def __init__(self, path: Path, size: int) -> None:
        self._path_as_given, self._path, self._size = path, path.absolute(), size

    def __len__(self) -> int:
        return self._size

    def name(self, index: int) -> str:
        return f"record {index} of {self._path_as_given}"

    @property
    def fingerprint(self) -> None:
        return None  # A split is hashed as a whole, so that the number of shards does not matter.


@dataclasses.dataclass(frozen=True)
class Shard(abc.ABC):
    """One file of examples."""

    path: Path
    channels_first: ClassVar[bool | None] = None

    @abc.abstractmethod
    def fields(self) -> Mapping[str, Field]: ...

    @abc.abstractmethod
    def open(self, image: str, names: Sequence[str]) -> tuple[Records, dict[str, list[Any]]]:
        """The field `image`, which stays on disk, and all values of `names`, or `None` for gaps."""


class ShardedImages(StoredImages):
    def __init__(self, records: Sequence[Records], channels_first: bool | None) -> None:
        self._records, self.channels_first = records, channels_first
        self._reads_batches = all(x._reads_batches for x in records)
        self._starts = np.cumsum([0, *map(len, records)])
        self._rows = np.arange(self._starts[-1])
        self.paths = [path for x in records for path in x.paths]
        starts = zip(records, self._starts.tolist(), strict=False)
        self.faults = {start + row: cause for x, start in starts for row, cause in x.faults.items()}

    def __len__(self) -> int:
        return len(self._rows)

    def stored(self, index: int) -> Any:
        records, row = self._locate(index)
        return records.example(row)

    def stored_batch(self, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
        rows = self._rows[indices]
        owners = np.searchsorted(self._starts, rows, "right") - 1
        batches = [
            self._records[owner].take(rows[owners == owner] - self._starts[owner])
            for owner in np.unique(owners)
        ]
        return np.concatenate(batches)[np.argsort(np.argsort(owners, stable=True))]

    def name(self, index: int) -> str:
        records, row = self._locate(index)
        return records.name(row)

    def select(self, rows: Int[np.ndarray, " subset"]) -> "ShardedImages":
        selected = copy.copy(self)
        selected._rows, selected.paths, selected.faults = self._rows[rows], (), {}
        return selected

    def sizes(self, rows: Sequence[int]) -> Int[np.ndarray, " rows"] | None:
        known = [x.sizes for x in self._records if x.sizes is not None]
        return np.concatenate(known)[self._rows[rows]] if known else None

    @property
    def fingerprint(self) -> str:
        """A digest of the number of records, of a few of them, and of how they are read."""
        sample = (x for _, x in self.sample(16))
        records = [np.frombuffer(x, np.uint8) if isinstance(x, bytes) else x for x in sample]
        _, extent, convention = self.decoding
        extent = extent and tuple(map(float, extent))
        return digest(len(self), extent, convention.channels_first, *records)

    def _locate(self, index: int) -> tuple[Records, int]:
        row = int(self._rows[index])
        owner = int(np.searchsorted(self._starts, row, "right")) - 1
        return self._records[owner], row - int(self._starts[owner])


class Shards(Part):
    """The shards of one split, below `root`. Folders called like `label=cat` add a field."""

    def __init__(self, root: Path, shards: Sequence[Shard]) -> None:
        self.origin, self._shards = root, shards
        self._constants = [
            partitions_of(x.path.relative_to(root)) if root.is_dir() else {} for x in shards
        ]
        self._images: ShardedImages | None = None

    @functools.cached_property
    def fields(self) -> dict[str, Field]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Those of all shards. Each may number its classes in its own way."""
        fields = {name: Field("text") for own in self._constants for name in own}
        for own in self._fields_of_each:
            for name, field in own.items():
                known = fields.get(name, field)
                classes = dict.fromkeys([*_distinct(known.classes), *_distinct(field.classes)])
                fields[name] = known._replace(classes=list(classes) or None)
        return fields

    def read(self, image: str, names: Sequence[str]) -> tuple[StoredImages, dict[str, Values]]:
        def read_shard(index: int) -> tuple[Records, dict[str, list[Any]]]:
            shard, own = self._shards[index], self._fields_of_each[index]
            if own and own.get(image, Field("other")).kind != "image":
                raise InputError(f"{shard.path} has no images {image!r}, as the others have.")
            records, found = shard.open(image, [name for name in names if name in own])
            for name, values in found.items():
                found[name] = _renumbered(values, own[name].classes, self.fields[name].classes)
            for name in set(names) - found.keys():
                found[name] = [self._constants[index].get(name)] * len(records)
            return records, found

        opened = list(
            prefetch.map_with_progress(read_shard, len(self._shards), "Reading the shards")
        )
        if sum(len(records) for records, _ in opened) > contents.MAX_EXAMPLES:
            raise InputError(
                f"{self.origin} exceeds {contents.MAX_EXAMPLES:,} examples. Divide it."
            )
        self._images = ShardedImages([x for x, _ in opened], self._shards[0].channels_first)
        return self._images, {name: [x for _, own in opened for x in own[name]] for name in names}

    def place(self, row: int) -> str:
        return super().place(row) if self._images is None else self._images.name(row)

    @functools.cached_property
    def _fields_of_each(self) -> list[Mapping[str, Field]]:
        def fields(index: int) -> Mapping[str, Field]:
            return self._shards[index].fields()

        return list(prefetch.map_with_progress(fields, len(self._shards), "Indexing the shards"))


def partitions_of(path: Path) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in path.parts[:-1] if "=" in folder)
    unquoted = {name: urllib.parse.unquote(value) for name, _, value in pairs}
    return {k: "" if x == "__HIVE_DEFAULT_PARTITION__" else x for k, x in unquoted.items()}


def _distinct(classes: Sequence[str] | None) -> list[str]:
    """Two classes may share a name, as ImageNet's cranes do, and must stay apart."""
    seen: dict[str, int] = {}
    names = []
    for name in classes or ():
        seen[name] = seen.get(name, 0) + 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _renumbered(
    values: list[Any], own: Sequence[str] | None, classes: Sequence[str] | None
) -> list[Any]:
    """`values`, which index `own`, as indices of `classes`. One without a class is missing."""
    if not own or not classes:
        return values
    place = {name: number for number, name in enumerate(classes)}
    new = dict(enumerate(place[name] for name in _distinct(own)))
    return [[new.get(y, y) for y in x] if isinstance(x, list) else new.get(x) for x in values]
