"""The packed store: decoded images of any sizes, end to end in one HDF5 file."""

import array
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from jaxtyping import Int, UInt8

from eqtrain._base import files
from eqtrain._base.errors import InputError
from eqtrain.data import contents, prefetch
from eqtrain.data.arrays import detect_format
from eqtrain.data.formats import chunks, hdf5
from eqtrain.data.formats.stored import StoredArray
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.images.fields import Field, Part, Values
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.options import NeedsOption, Options
from eqtrain.data.source import digest, evenly_spaced

FORMAT = "eqtrain.images"

_CHUNK_BYTES = 2**20


class PackedImages(StoredImages):
    """The pixels of one split of a store. `shapes` has each image's height, width and channels."""

    channels_first, is_decoded = False, True

    def __init__(
        self,
        pixels: StoredArray | chunks.RawChunks,
        shapes: Int[np.ndarray, "size 3"],
        names: StoredArray,
    ) -> None:
        self._pixels, self._shapes, self._names = pixels, shapes, names
        self._starts = np.concatenate([[0], shapes.prod(1, np.int64).cumsum()])
        self._reads_batches = bool((shapes == shapes[0]).all())

    def __len__(self) -> int:
        return len(self._shapes)

    def example(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        image = np.empty(self._shapes[index].tolist(), np.uint8)
        self._read_into(image, index)
        return image

    def stored(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        return self.example(index)

    def places(self) -> Iterable[Hashable]:
        return ((id(self._names), name) for name in self._names[:].tolist())

    def stored_batch(self, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
        batch = np.empty((len(indices), *self._shapes[0]), np.uint8)
        for row, index in enumerate(indices.tolist()):
            self._read_into(batch[row], index)
        return batch

    def name(self, index: int) -> str:
        return self._names[index].item().decode(errors="replace")

    @functools.cached_property
    def contents(self) -> Any:
        return contents.of_items([self.example(i) for i in evenly_spaced(len(self), 256)])

    @property
    def fingerprint(self) -> str:
        return digest(self._shapes, *map(self.example, evenly_spaced(len(self), 16)))

    def _read_into(self, image: UInt8[np.ndarray, "height width channels"], index: int) -> None:
        flat, start = image.reshape(-1), self._starts.item(index)
        if isinstance(self._pixels, chunks.RawChunks):
            self._pixels.read_into(flat, start)
        else:
            flat[:] = self._pixels[start : start + len(flat)]


def is_packed(path: Path) -> bool:
    """Whether the file `path` is a store that `eqtrain pack` wrote."""
    return detect_format(path) == "hdf5" and hdf5.read_attributes(path, "format") == [FORMAT]


class _Split(Part):
    noun = "array"
    unused_options = "image_folder", "image_column", "pixel_range", "channels_first"

    def __init__(
        self, path: Path, arrays: Mapping[str, StoredArray], split: str, options: Options
    ) -> None:
        (channels,) = hdf5.read_attributes(path, "channels")
        self.origin, self._pixels = path, _open_pixels(path, arrays, split, channels)
        classes, names = (
            [x.decode() for x in arrays[name][:]] if name in arrays else None
            for name in ("classes", "target_names")
        )
        known = {
            "labels": Field("number", classes, "label"),
            "tags": Field("list", classes, "tags"),
            "targets": Field("list", names, "targets") if names else Field("number", role="target"),
            "groups": Field("number", role="group"),
        }
        self._arrays = {x: arrays[f"{split}/{x}"] for x in known if f"{split}/{x}" in arrays}
        if "groups" in self._arrays and self._arrays["groups"].dtype.kind not in "buif":
            known["groups"] = Field("text", role="group")
        self.fields = {"pixels": Field("image")} | {name: known[name] for name in self._arrays}
        self._options = options

    def find(self, name: str) -> list[str]:
        single, several = self._options.columns, self._options.column_sets
        return [x for x in self.fields if name in (single.get(x[:-1]), *several.get(x, ()))]

    def read(self, image: str, names: Sequence[str]) -> tuple[StoredImages, dict[str, Values]]:
        return self._pixels, {name: np.asarray(self._arrays[name][:]) for name in names}


def read_store(path: Path, arrays: Mapping[str, StoredArray], options: Options) -> dict[str, Part]:
    """The splits of a store.

    A store has at most one array each of labels, targets and groups, and does not keep the names of
    the columns they came from. So `label_column` and its like select that array by any name.
    Tags and several targets are read without an option.
    """
    wanted = {f"{role}_column": f"{role}s" for role in options.columns}
    wanted |= {f"{role[:-1]}_columns": role for role in options.column_sets}
    for option, name in wanted.items():
        if f"train/{name}" not in arrays:
            raise NeedsOption(
                f"{path} holds no {name}. Pack the data again, with {option}.", option
            )
    if options.split_column:
        raise NeedsOption(
            f"{path} has its splits already. Leave out split_column, or pack the data with it.",
            "split_column",
        )
    splits = [x for x in ("train", "valid", "test") if x == "train" or f"{x}/pixels" in arrays]
    return {split: _Split(path, arrays, split, options) for split in splits}


def _open_pixels(
    path: Path, arrays: Mapping[str, StoredArray], split: str, channels: Any
) -> PackedImages:
    """The pixels of one split, after checking that its arrays exist and agree with each other."""
    with contextlib.suppress(KeyError):
        pixels, sizes, names = (arrays[f"{split}/{x}"] for x in ("pixels", "sizes", "names"))
        # The shape of one image's row in each array. Without `classes`, no tags fit.
        rows = {
            "names": (),
            "labels": (),
            "groups": (),
            "tags": arrays["classes"].shape if "classes" in arrays else (-1,),
            "targets": arrays["target_names"].shape if "target_names" in arrays else (),
        }
        columns = [
            (arrays[key], row) for x, row in rows.items() if (key := f"{split}/{x}") in arrays
        ]
        # The order matters: `sizes` is read only once its type and shape are known to be right.
        if (
            channels in (1, 3)
            and (pixels.dtype, sizes.dtype, sizes.shape[1:]) == (np.uint8, np.int32, (2,))
            and len(sizes) > 0
            and all(column.shape == (len(sizes), *row) for column, row in columns)
        ):
            shapes = np.insert(sizes[:], 2, channels, axis=1)
            # The product is taken in floats, which a damaged size cannot overflow.
            if shapes.min() > 0 and pixels.shape == (shapes.prod(1, np.float64).sum(),):
                return PackedImages(
                    chunks.open_chunks(path, f"{split}/pixels") or pixels, shapes, names
                )
    raise InputError(
        f"The store {path} is damaged: the arrays of {split!r} are missing, or claim other data "
        "than it holds. Pack the data again."
    )


def write_packed(
    path: Path,
    splits: Mapping[str, ImageSource],
    read: Callable[[ImageSource, int], np.ndarray | None],
) -> int:
    """Writes a store atomically, and returns the number of images in it.

    Each split's source gives the names and annotations. `read(source, index)` gives the pixels to
    store for an example, or `None` to leave it out. It is called on several threads.
    """
    train, count = splits["train"], 0
    with files.replacing(path) as scratch, hdf5.creating(scratch) as (file, check):
        version = hdf5.NEWEST[FORMAT]
        file.attrs.update(format=FORMAT, format_version=version, channels=train.channels)
        if train.target_names is not None:
            file["target_names"] = _to_hdf5_strings(train.target_names)
        if train.classes is not None:
            file["classes"] = _to_hdf5_strings(train.classes)
        for split, source in splits.items():
            images = prefetch.map_with_progress(
                functools.partial(read, source), range(len(source)), f"Packing {split}"
            )
            group = file.create_group(split)
            kept = _write_pixels(group, images, check)
            if len(kept) == 0:
                raise InputError(f"None of the {split} images is readable, so nothing was packed.")
            group["names"] = _to_hdf5_strings(map(source.name, kept.tolist()))
            for name, column in source._annotations.items():
                group[name] = (
                    _to_hdf5_strings(column[kept]) if column.dtype.kind == "U" else column[kept]
                )
            count += len(kept)
    return count


def _write_pixels(
    group: Any, images: Iterable[np.ndarray | None], check: Callable[[], None]
) -> Int[np.ndarray, " kept"]:
    """Writes a split's `pixels` and `sizes`, and returns the indices of the images not left out.

    Pixels are buffered and written in whole chunks, so memory does not grow with the data set.
    """
    pending, kept, sizes = bytearray(), array.array("q"), array.array("i")

    def flush(count: int) -> None:
        if "pixels" not in group:
            # A chunk takes its full size on disk, so a small split gets a smaller one.
            chunk = min(max(count, 1), _CHUNK_BYTES)
            group.create_dataset("pixels", (0,), np.uint8, maxshape=(None,), chunks=(chunk,))
        pixels = group["pixels"]
        start = len(pixels)
        pixels.resize((start + count,))
        pixels[start:] = np.frombuffer(pending[:count], np.uint8)
        del pending[:count]
        check()

    for index, image in enumerate(images):
        if image is not None:
            kept.append(index)
            sizes.extend(image.shape[:2])
            pending += image.tobytes()
            if len(pending) >= _CHUNK_BYTES:
                flush(len(pending) // _CHUNK_BYTES * _CHUNK_BYTES)
    flush(len(pending))
    group["sizes"] = np.array(sizes, np.int32).reshape(-1, 2)
    return np.array(kept)


def _to_hdf5_strings(values: Iterable[str]) -> np.ndarray:
    return np.array([value.encode(errors="replace") for value in values], h5py.string_dtype())
