"""WebDataset's tar files, in which the files of one example share a name: `7.jpg` and `7.cls`."""

import dataclasses
import itertools
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.text import decode_value
from eqtrain.data import directories
from eqtrain.data.formats import contents, stored
from eqtrain.data.images.containers.shard import Fields, Records, Shard

_MEMBERS_TO_SAMPLE = 64
_WHOLE_NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text")

_Example: TypeAlias = dict[str, tarfile.TarInfo]


@dataclasses.dataclass(frozen=True)
class TarShard(Shard):
    """The fields are the suffixes of the files, and the keys of those that are JSON."""

    def fields(self) -> Fields:
        examples, found = self._first_examples()
        images = list(dict.fromkeys(name for x in examples for name in _image_fields(x)))
        if all(len(_image_fields(example)) < 2 for example in examples):
            images = images[:1]  # Images in several formats are still one field.
        values = list(dict.fromkeys(k for x in found for k, v in x.items() if _is_value(v)))
        lists = list(dict.fromkeys(k for x in found for k, v in x.items() if _is_list(v)))
        names = dict.fromkeys(name for x in examples + found for name in x)
        return Fields(images, values, lists, [x for x in names if x not in images + values + lists])

    def open(self, image: str, names: Sequence[str]) -> tuple[Records, dict[str, list[Any]]]:
        members, without, values = [], [], {name: [] for name in names}
        fields = self.fields()
        has_one_image = len(fields.images) == 1 and "." not in image
        with stored.reading(self.path), self.path.open("rb") as file:
            examples = _group(self._members(file))
            for example in examples:
                choices = [image, *(_image_fields(example) if has_one_image else ())]
                member = next((example[name] for name in choices if name in example), None)
                if member is None or not member.isreg() or member.issparse():
                    without.append(next(iter(example.values())).name)
                    continue
                members.append(member)
                found = self._read_values(file, example) if names else {}
                for name in names:
                    fits = _is_value if name in fields.values else _is_list
                    values[name].append(found[name] if fits(found.get(name)) else None)
        self._refuse_plain_archive([x for x in examples if _image_fields(x)])
        if without:
            warn(f"Left out what has no {image!r} file in {self.path}: {abridge(without)}.")
        return _Members(self.path, members), values

    def sample(self, name: str) -> list[Any]:
        return [values.get(name) for values in self._first_examples()[1]]

    def _first_examples(self) -> tuple[list[_Example], list[dict[str, Any]]]:
        with stored.reading(self.path), self.path.open("rb") as file:
            examples = _group(itertools.islice(self._members(file), _MEMBERS_TO_SAMPLE))
            return examples, [self._read_values(file, example) for example in examples]

    def _members(self, file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
        """The files in the archive. Nothing is extracted, so their names cannot do harm."""
        if stored.is_gzipped(self.path):
            raise InputError(f"{self.path} is compressed, so it has no random access. Gunzip it.")
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                yield from (member for member in archive if not member.isdir())
                # tarfile takes a missing or damaged header for the end of the archive.
                file.seek(archive.offset)
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
        except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
            raise stored.unreadable(f"{self.path} as a tar file", error) from error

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
        self._places = np.array([(member.offset_data, member.size) for member in members])

    def example(self, index: int) -> bytes | np.ndarray:
        name, (offset, size) = self.name(index), self._places[index].tolist()
        data = contents.read_range(self._path, offset, size, name)
        is_array = self.paths[index].lower().endswith(".npy")
        return contents.array_from_npy(data, name) if is_array else data

    def name(self, index: int) -> str:
        return f"{self.paths[index]} in {self._path_as_given}"


def _group(members: Iterable[tarfile.TarInfo]) -> list[_Example]:
    """The files of each example by their field, which is all that follows the first full stop."""
    examples: list[_Example] = []
    latest: dict[tuple[str, str], _Example] = {}
    for member in members:
        folder, _, name = member.name.rpartition("/")
        key, _, field = name.partition(".")
        if not key or not field:  # A hidden file, such as the `._7.jpg` of macOS, or a README.
            continue
        if (folder, key) not in latest or field.lower() in latest[folder, key]:
            examples.append({})
            latest[folder, key] = examples[-1]
        latest[folder, key][field.lower()] = member
    return examples


def _image_fields(example: _Example) -> list[str]:
    return [x for x in example if directories.is_image_name(f".{x}") or f".{x}".endswith(".npy")]


def _is_value(value: Any) -> bool:
    return isinstance(value, int | float | str)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_value, value))


def _to_number(text: str) -> int | float | str:
    """`text` as the number that it spells, if it does. `007` is a name."""
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]+\.[0-9]+(e[-+]?[0-9]+)?", text) else text
