"""A folder that TensorFlow Datasets has prepared.

TFDS itself is not used, since it imports whichever classes the folder's `features.json` names.
"""

import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.text import decode_value
from eqtrain.data.formats import contents, tfrecord
from eqtrain.data.formats.decoding import UnreadableImage
from eqtrain.data.images.annotating import MAX_CLASSES
from eqtrain.data.images.fields import Field
from eqtrain.data.images.readers.shards import Records, Shard, choose

_READERS = {"tfrecord": tfrecord.TFRecordFile, "array_record": tfrecord.ArrayRecordFile}
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def is_description(path: Path) -> bool:
    return path.name == "dataset_info.json" and path.with_name("features.json").is_file()


def read_shards(root: Path, files: Sequence[Path]) -> dict[str, list["_File"]]:
    if len(files) > 1:
        found = abridge(path.parent.relative_to(root) for path in files)
        raise InputError(f"{root} holds several TFDS data sets: {found}. Open the folder of one.")
    folder = files[0].parent
    info, described = (
        contents.parse_json(path, contents.read_text(path))
        for path in (files[0], folder / "features.json")
    )
    try:
        features = dict(_flatten(described["featuresDict"]))
        fields, tensors = _to_fields(folder, features)
        kind = info.get("fileFormat", "tfrecord")
        parts = {
            split["name"]: [
                _File(folder / name, kind, size, fields, tensors)
                for name, size in _list_shards(info["name"], kind, split)
            ]
            for split in info["splits"]
        }
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"dataset_info.json and features.json in {folder} are not as TFDS writes them today "
            f"({error!r}). Prepare the data set again."
        ) from error
    if kind not in _READERS:
        raise InputError(f"{folder} is prepared as {kind}. Prepare it as {' or '.join(_READERS)}.")
    if not (parts := {name: shards for name, shards in parts.items() if shards}):
        raise InputError(f"{files[0]} lists no shards. Run download_and_prepare.")
    return choose(folder, parts)


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """How an image is stored that is an array, and not a file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str

    def read(self, values: Sequence[Any], name: str) -> np.ndarray:
        size = math.prod(self.shape) * self.dtype.itemsize
        contents.require_shape(name, self.shape)
        contents.require_size(name, size)
        try:
            if self.encoding == "none":
                return np.array(values, self.dtype).reshape(self.shape)
            data = values[0]
            if self.encoding == "zlib":
                data = zlib.decompressobj().decompress(data, size + 1)
            return np.frombuffer(data, self.dtype).reshape(self.shape).copy()
        except (ValueError, TypeError, OverflowError, zlib.error) as error:
            raise contents.unreadable(name, error) from error


@dataclasses.dataclass(frozen=True)
class _File(Shard):
    kind: str
    size: int
    described: Mapping[str, Field]
    tensors: Mapping[str, _Tensor]

    def fields(self) -> Mapping[str, Field]:
        return self.described

    def open(self, image: str, names: Sequence[str]) -> tuple[Records, dict[str, list[Any]]]:
        file = _READERS[self.kind](self.path)
        if len(file) != self.size:
            raise InputError(
                f"{self.path} has {len(file):,} records, but dataset_info.json says {self.size:,}. "
                "Prepare the data set again."
            )
        examples = _Examples(self.path, file, image, self.tensors.get(image))
        values = {name: [] for name in names}
        for index in range(len(file) if names else 0):
            features, where = {}, examples.name(index)
            # Damage to an image is reported when its turn comes, so that it can be replaced.
            try:
                features = tfrecord.parse_example(file.read(index, where, verify=False), where)
            except UnreadableImage as error:
                warn(f"{error} Its other values are lost too.")
            for name in names:
                found = [
                    decode_value(x) if isinstance(x, bytes) else x for x in features.get(name, ())
                ]
                is_list = self.described[name].kind == "list" and name in features
                values[name].append(found if is_list else next(iter(found), None))
        return examples, values


class _Examples(Records):
    def __init__(self, path: Path, file: Any, key: str, tensor: _Tensor | None) -> None:
        super().__init__(path, len(file))
        self._file, self._key, self._tensor = file, key, tensor

    def stored(self, index: int) -> bytes | np.ndarray:
        name = self.name(index)
        values = tfrecord.parse_example(self._file.read(index, name), name).get(self._key)
        if not values or not (self._tensor or isinstance(values[0], bytes)):
            raise contents.unreadable(name, f"it has no image {self._key!r}")
        return self._tensor.read(values, name) if self._tensor else values[0]


def _flatten(
    group: Mapping[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each feature by its path. Records store it under a name such as `attributes/Smiling`."""
    for name, feature in group["features"].items():
        if "featuresDict" in feature:
            yield from _flatten(feature["featuresDict"], (*path, name))
        else:
            yield (*path, name), feature


def _to_fields(
    folder: Path, features: Mapping[tuple[str, ...], Any]
) -> tuple[dict[str, Field], dict[str, _Tensor]]:
    fields, tensors = {}, {}
    for path, feature in features.items():
        name, item = "/".join(path), feature.get("sequence", {}).get("feature", {})
        tensor = feature.get("tensor")
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ()))) if tensor else ()
        encoding = tensor.get("encoding", "none").lower() if tensor else "none"
        # TFDS disguises an image of floats as a PNG with four channels.
        if "image" in feature and not feature["image"].get("dtype", "").startswith("float"):
            fields[name] = Field("image")
        elif "classLabel" in feature:
            fields[name] = Field("number", _read_classes(folder, path, feature["classLabel"]))
        elif "text" in feature or (tensor and not shape and encoding == "none"):
            is_text = "text" in feature or tensor["dtype"] in ("string", "str", "object")
            fields[name] = Field("text" if is_text else "number")
        elif "classLabel" in item:
            fields[name] = Field("list", _read_classes(folder, path, item["classLabel"]))
        elif "text" in item or (len(shape) == 1 and encoding == "none"):
            fields[name] = Field("list")
        elif len(shape) in (2, 3) and min(shape) > 0 and _is_readable(tensor["dtype"], encoding):
            fields[name] = Field("image")
            tensors[name] = _Tensor(shape, np.dtype(tensor["dtype"]), encoding)
        else:
            fields[name] = Field("other")
    return fields, tensors


def _is_readable(dtype: str, encoding: str) -> bool:
    is_number = dtype.startswith(("bool", "uint", "int", "float"))
    return is_number and encoding in ("none", "bytes", "zlib")


def _read_classes(folder: Path, names: Sequence[str], label: Mapping[str, Any]) -> list[str]:
    # Nesting becomes a hyphen, and a slash within a name a full stop.
    path = folder / f"{'-'.join(name.replace('/', '.') for name in names)}.labels.txt"
    if path.is_file():
        return [line.strip() for line in contents.read_text(path).split("\n") if line.strip()]
    return list(map(str, range(min(int(label.get("numClasses", 0)), MAX_CLASSES))))


def _list_shards(dataset: str, kind: str, split: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """The file name and the number of records of each shard of a split."""
    sizes = split.get("shardLengths", ())
    for index, size in enumerate(sizes):
        name = split.get("filepathTemplate", _USUAL_TEMPLATE)
        parts = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": kind}
        parts |= {"SHARD_INDEX": f"{index:05}", "NUM_SHARDS": f"{len(sizes):05}"}
        parts["SHARD_X_OF_Y"] = f"{index:05}-of-{len(sizes):05}"
        for key, value in parts.items():
            name = name.replace(f"{{{key}}}", value)
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"the shard {name} is outside the folder")
        yield name, int(size)
