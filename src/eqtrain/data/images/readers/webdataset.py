"""WebDataset's tar files, in which the files of one example share a name: `7.jpg` and `7.cls`."""

import collections
import functools
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain._base.text import decode_value
from eqtrain.data import directories
from eqtrain.data.formats import contents, stored
from eqtrain.data.images.fields import Field, kind_of
from eqtrain.data.images.readers.shards import Records, Shard

_WHOLE_NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text")

_Example: TypeAlias = dict[str, tarfile.TarInfo]


class TarShard(Shard):
    """The fields are the suffixes of the files, and the keys of those that are JSON."""

    def fields(self) -> dict[str, Field]:
        files, values = self._examples
        images = list(dict.fromkeys(name for example in files for name in _image_fields(example)))
        if all(len(_image_fields(example)) < 2 for example in files):
            images = images[:1]  # Images in several formats are still one field.
        kinds: dict[str, set[Any]] = {}
        for name, value in (item for found in values for item in found.items()):
            kinds.setdefault(name, set()).update([] if value is None else [kind_of(value)])
        order = "other", "list", "text", "number"
        fields = {k: Field(min(own, key=order.index, default="other")) for k, own in kinds.items()}
        return dict.fromkeys(images, Field("image")) | fields

    def open(self, image: str, names: Sequence[str]) -> tuple[Records, dict[str, list[Any]]]:
        files, values = self._examples
        self._refuse_plain_archive([example for example in files if _image_fields(example)])
        usual = {name for example in files if _image_fields(example) for name in example}
        members, faults, kept = [], {}, []
        has_one_image = "." not in image and all(len(_image_fields(x)) < 2 for x in files)
        for example, found in zip(files, values, strict=True):
            choices = [image, *(_image_fields(example) if has_one_image else ())]
            member = next((example[name] for name in choices if name in example), None)
            if member is None or not member.isreg() or member.issparse():
                if begun_before_0_3.value or not usual & example.keys():  # It may be a README.
                    continue
                member = next(iter(example.values()))
                faults[len(kept)] = f"it has no {image!r} file"
            members.append(member)
            kept.append(found)
        records = _Members(self.path, members)
        records.faults = faults
        return records, {name: [found.get(name) for found in kept] for name in names}

    @functools.cached_property
    def _examples(self) -> tuple[list[_Example], list[dict[str, Any]]]:
        with stored.reading(self.path), self.path.open("rb") as file:
            files = _group(list(self._members(file)))
            return files, [self._read_values(file, example) for example in files]

    def _members(self, file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
        """The files in the archive. Nothing is extracted, so their names cannot do harm."""
        if stored.is_gzipped(self.path):
            raise InputError(f"{self.path} is compressed, so it has no random access. Gunzip it.")
        errors = tarfile.TarError, ValueError, OverflowError, MemoryError
        with (
            stored.reading(f"{self.path} as a tar file", *errors),
            tarfile.open(fileobj=file, mode="r:") as archive,
        ):
            yield from (member for member in archive if not member.isdir())
            # tarfile takes a missing or damaged header for the end of the archive.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")

    def _read_values(self, file: IO[bytes], example: _Example) -> dict[str, Any]:
        """What the small files of an example say. Pickles, such as `.pyd`, are never opened."""
        values = {}
        for field, member in example.items():
            suffix, origin = field.rpartition(".")[2], f"{member.name} in {self.path}"
            if suffix not in (*_WHOLE_NUMBERS, *_TEXTS, "json"):
                continue
            if member.size > contents.MAX_DESCRIPTION_BYTES:
                limit = contents.MAX_DESCRIPTION_BYTES
                raise InputError(f"{origin} exceeds {limit:,} bytes. Remove or shorten it.")
            file.seek(member.offset_data)
            text = decode_value(file.read(member.size)).strip()
            if suffix != "json":
                values[field] = _to_number(text)
            elif isinstance(parsed := contents.parse_json(origin, text), dict):
                values = parsed | values
            else:
                values[field] = parsed
        return values

    def _refuse_plain_archive(self, examples: Sequence[_Example]) -> None:
        """Refuses an archive of folders, whose names would be lost as classes or splits."""
        if all(len(example) == 1 for example in examples):
            folders = {x.name.rpartition("/")[0] for example in examples for x in example.values()}
            # ImageNet ships one archive for each class, named by its WordNet id.
            if len(folders) > 1 or re.fullmatch(r"n\d{8}", self.path.stem):
                raise InputError(
                    f"{self.path} is an archive of image folders, and no WebDataset. Unpack it."
                )


class _Members(Records):
    def __init__(self, path: Path, members: Sequence[tarfile.TarInfo]) -> None:
        super().__init__(path, len(members))
        self.paths = [member.name for member in members]
        self._places = np.array([(x.offset_data, x.size) for x in members], np.int64).reshape(-1, 2)

    def sizes(self, rows: Sequence[int]) -> np.ndarray:
        return self._places[rows, 1]

    def stored(self, index: int) -> bytes | np.ndarray:
        name, (offset, size) = self.name(index), self._places[index].tolist()
        data = contents.read_range(self._path, offset, size, name)
        is_array = self.paths[index].lower().endswith(".npy")
        return contents.read_array(data, name) if is_array else data

    def name(self, index: int) -> str:
        return f"{self.paths[index]} in {self._path_as_given}"


def _group(members: Sequence[tarfile.TarInfo]) -> list[_Example]:
    """The files of each example by their field, in whatever order they come.

    The key ends at the first full stop, so that `7.depth.png` goes with `7.jpg`. But a field such
    as `05.png` that few examples have is the rest of a key, as in `22.05.png`.
    """
    # A file without a key or a field is hidden, such as the `._7.jpg` of macOS, or a README.
    named = [(x, *x.name.rpartition("/")[::2]) for x in members]
    named = [(x, folder, name) for x, folder, name in named if "." in name[1:] and name[0] != "."]
    keys = {(folder, name.partition(".")[0]) for _, folder, name in named}
    counts = collections.Counter(name.partition(".")[2].lower() for *_, name in named)
    examples: list[_Example] = []
    latest: dict[tuple[str, str], _Example] = {}
    for member, folder, name in named:
        key, _, field = name.partition(".")
        is_rare = 2 * counts[field.lower()] <= len(keys) or re.search(r"(^|\.)\d+\.", field)
        if "." in field and is_rare:
            key, _, field = name.rpartition(".")
        if (folder, key) not in latest or field.lower() in latest[folder, key]:
            examples.append({})
            latest[folder, key] = examples[-1]
        latest[folder, key][field.lower()] = member
    return examples


def _image_fields(example: _Example) -> list[str]:
    return [x for x in example if directories.is_image_name(f".{x}") or f".{x}".endswith(".npy")]


def _to_number(text: str) -> int | float | str:
    """`text` as the number that it spells, if it does. `007` is a name."""
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]+\.[0-9]+(e[-+]?[0-9]+)?", text) else text
