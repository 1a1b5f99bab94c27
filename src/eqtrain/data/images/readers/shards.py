"""Containers, whose splits come in several files. Each format describes only one `Shard`."""

import abc
import collections
import copy
import dataclasses
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from jaxtyping import Int

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain.data import naming, prefetch
from eqtrain.data.formats import contents
from eqtrain.data.images.fields import Field, Part, Values, refuse
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.source import digest

T = TypeVar("T")

# A shard's number, and what writers put after it: `-00003-of-00008-9f2c41d07be35a66`.
_NUMBERING = re.compile(r"[-_.]?(\d+)(?:-of-(\d+))?(?:-[0-9a-f]{8}[-.\w]*)?$")


class Records(StoredImages):
    """The images of one shard: each is an array, or the bytes of a file."""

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
        return records.stored(row)

    def stored_batch(self, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
        rows = self._rows[indices]
        owners = np.searchsorted(self._starts, rows, "right") - 1
        batches = [
            self._records[owner].stored_batch(rows[owners == owner] - self._starts[owner])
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
        known = [sizes for x in self._records if (sizes := x.sizes(range(len(x)))) is not None]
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
            _partitions_of(x.path.relative_to(root)) if root.is_dir() else {} for x in shards
        ]
        self._images: ShardedImages | None = None
        each = prefetch.map_with_progress(lambda x: x.fields(), shards, "Indexing the shards")
        self._fields_of_each = list(each)
        self.fields = {name: Field("text") for own in self._constants for name in own}
        for own in self._fields_of_each:
            for name, field in own.items():  # Each shard may number its classes in its own way.
                known = self.fields.get(name, field)
                classes = dict.fromkeys([*_distinct(known.classes), *_distinct(field.classes)])
                self.fields[name] = known._replace(classes=list(classes) or None)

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

        every = range(len(self._shards))
        opened = list(prefetch.map_with_progress(read_shard, every, "Reading the shards"))
        if sum(len(records) for records, _ in opened) > contents.MAX_EXAMPLES:
            raise InputError(
                f"{self.origin} exceeds {contents.MAX_EXAMPLES:,} examples. Divide it."
            )
        self._images = ShardedImages([x for x, _ in opened], self._shards[0].channels_first)
        return self._images, {name: [x for _, own in opened for x in own[name]] for name in names}

    def place(self, row: int) -> str:
        return super().place(row) if self._images is None else self._images.name(row)


def _partitions_of(path: Path) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in path.parts[:-1] if "=" in folder)
    unquoted = {name: urllib.parse.unquote(value) for name, _, value in pairs}
    return {k: "" if x == "__HIVE_DEFAULT_PARTITION__" else x for k, x in unquoted.items()}


def _distinct(classes: Sequence[str] | None) -> list[str]:
    """Two classes may share a name, as ImageNet's cranes do, and must stay apart."""
    seen, names = collections.Counter[str](), []
    for name in classes or ():
        seen[name] += 1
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


# Which split each shard belongs to, by its name.


def group_files(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The shards `files` below `root` by split, each in the order of their numbers."""
    families: dict[str, list[Path]] = {}
    for path in sorted(files, key=_in_natural_order):
        inner = path.relative_to(root)
        folders = [part for part in inner.parts[:-1] if not part.isdigit() and "=" not in part]
        # Writers of partitioned data give their files random names.
        stem = "*" if _partitions_of(inner) else _NUMBERING.sub("", path.stem) or "*"
        families.setdefault("/".join([*folders, stem]), []).append(path)
    splits = choose(root, families)
    used = {path for paths in splits.values() for path in paths}
    for paths in families.values():
        if paths[0] in used:
            _require_all_shards(paths)
    return splits


def choose(root: Path, parts: Mapping[str, list[T]]) -> dict[str, list[T]]:
    """Those of the named `parts` that are "train", "valid" and "test". Others get a warning."""
    if len(parts) == 1:  # A lone split is the training data, even if it is called `test`.
        return {"train": next(iter(parts.values()))}
    names: dict[str | None, list[str]] = {}
    for name in parts:
        # The last word decides, since a data set's own name may hold one too: `dev-set-train`.
        splits = filter(None, map(naming.canonical_split, reversed(naming.words(name))))
        names.setdefault(next(splits, None), []).append(name)
    if names.keys() == {None} and len({name.rpartition("/")[0] for name in parts}) == 1:
        warn(f"No part of {root} is named as a split, so all are training data: {abridge(parts)}.")
        return {"train": [item for part in parts.values() for item in part]}
    if len(names.get("train", ())) != 1:
        raise InputError(
            f"{root} has the parts {abridge(parts)}, of which exactly one must be for training. "
            "Open the folder of one data set, or a single file."
        )
    chosen, family = {}, naming.separate_split(names["train"][0])[1]
    for split in "train", "valid", "test":
        found = names.get(split, [])
        if len(found) > 1:  # Of `test` and `test_hard`, the first goes with `train`.
            found = [name for name in found if naming.separate_split(name)[1] == family]
        if len(found) == 1:
            chosen[split] = found[0]
    if others := [name for name in parts if name not in chosen.values()]:
        warn(
            f"Left out the parts {abridge(others)} of {root}, and read {abridge(chosen.values())}."
        )
    return {split: parts[name] for split, name in chosen.items()}


def _in_natural_order(path: Path) -> list[str | int]:
    pieces = re.split(r"([0-9]+)", naming.normalized(path.as_posix()))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _require_all_shards(paths: Sequence[Path]) -> None:
    matches = [_NUMBERING.search(path.stem) for path in paths]
    totals = {int(match[2]) for match in matches if match and match[2]}
    if len(totals) > 1:
        raise InputError(
            f"{paths[0].parent} mixes shards of several versions of one split: "
            f"{abridge(path.name for path in paths)}. Remove the older ones."
        )
    if totals and len(paths) < max(totals):
        refuse(
            f"Only {len(paths):,} of the {max(totals):,} shards that go with {paths[0]} are there. "
            "Download the others. To use only these, take the -of- out of their names."
        )
