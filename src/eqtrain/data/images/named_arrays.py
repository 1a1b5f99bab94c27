"""Images in named arrays: which array is what, and which split it belongs to."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from eqtrain._base.errors import InputError, abridge, suggest
from eqtrain.data import naming
from eqtrain.data.errors import NeedsOption
from eqtrain.data.formats.decoding import MAX_PIXELS
from eqtrain.data.images import conventions, labelling
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.images.options import Options
from eqtrain.data.source import Source, digest, spread, take_rows

_SAMPLE_VALUES = 2**22


class ImageArray(Source):
    """The pixels in an array with one row per image."""

    _reads_batches = True

    def __init__(self, origin: str, array: Any, convention: conventions.Convention) -> None:
        self._origin, self._array, self._convention = origin, array, convention

    def __len__(self) -> int:
        return self._array.shape[0]

    def example(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        return self.take(np.array([index]))[0]

    def take(
        self, indices: Int[np.ndarray, " batch"]
    ) -> UInt8[np.ndarray, "batch height width channels"]:
        images = take_rows(self._array, indices)
        if not self._convention.fits(images):
            row = next(row for row, image in enumerate(images) if not self._convention.fits(image))
            raise self._convention.out_of_range(self.name(indices[row]), images[row])
        return self._convention.apply(images)

    def name(self, index: int) -> str:
        return f"image {index} of {self._origin}"

    @property
    def fingerprint(self) -> str:
        return digest(len(self), self.take(np.array(spread(len(self), 16))))


def open_image_arrays(
    origin: str, arrays: Mapping[str, Any], options: Options
) -> dict[str, ImageSource]:
    """The images among `arrays` by split, with the labels or targets that go with them."""
    by_split = _by_split(origin, arrays)
    pixels, columns, black_and_white = {}, {}, options.pixel_range
    for split in filter(by_split.__contains__, ("train", "valid", "test")):
        name = _choose_images(origin, by_split[split], options.image_column)
        images = by_split[split].pop(name)
        where = getattr(images, "origin", f"{name!r} in {origin}")
        first = conventions.has_channels_first(where, images.shape[1:], options.channels_first)
        if images.shape[0] == 0:
            raise InputError(f"{where} is empty. A data set needs at least one example.")
        if math.prod(sorted(images.shape[1:])[-2:]) > MAX_PIXELS:
            raise InputError(f"The images of {where} exceed {MAX_PIXELS:,} pixels. Cut them up.")
        black_and_white = black_and_white or conventions.infer_range(where, _sample(images))
        pixels[split] = ImageArray(where, images, conventions.Convention(first, *black_and_white))
        columns[split] = _read_columns(origin, by_split[split], split, images.shape[0], options)
    channels = options.channels or max(part.example(0).shape[-1] for part in pixels.values())
    known = labelling.interpret(columns, options)
    return {split: ImageSource(pixels[split], channels, **known[split]) for split in pixels}


def _by_split(origin: str, arrays: Mapping[str, Any]) -> dict[str | None, dict[str, Any]]:
    by_split: dict[str | None, dict[str, Any]] = {}
    for name, array in arrays.items():
        by_split.setdefault(naming.separate_split(name)[0], {})[name] = array
    unsplit = by_split.get(None, {})
    by_split = {split: x for split, x in by_split.items() if any(map(_is_stack, x.values()))}
    if not by_split:
        has_objects = any(array.dtype == object for array in arrays.values())
        raise InputError(
            f"{origin} holds no images, which are an array of (examples, height, width), with or "
            f"without channels. It has: {_describe(arrays) or 'nothing'}."
            + " Arrays of objects, pickled or ragged, do not count."
            * has_objects
        )
    if len(by_split) == 1:  # Then `x_test` is simply the data, and `labels` may go with it.
        return {"train": unsplit | by_split.popitem()[1]}
    if "train" not in by_split and None not in by_split:
        raise InputError(f"{origin} has several splits, and none to train on: {_describe(arrays)}.")
    return {"train": unsplit} | by_split


def _is_stack(array: Any) -> bool:
    return len(array.shape) >= 3


def _describe(arrays: Mapping[str, Any]) -> str:
    return abridge(f"{name} {tuple(array.shape)}" for name, array in arrays.items())


def _sample(images: Any) -> np.ndarray:
    count = min(max(4, _SAMPLE_VALUES // math.prod(images.shape[1:])), 256)
    return take_rows(images, np.array(spread(images.shape[0], count)))


def _find(arrays: Mapping[str, Any], column: str) -> list[str]:
    """The arrays called `column`. In a file with splits, `y` finds `y_train` and `y_test` alike."""
    if column in arrays:
        return [column]
    wanted = naming.separate_split(column)[1]
    return [name for name in arrays if naming.separate_split(name)[1][-len(wanted) :] == wanted]


def _mentioning(arrays: Mapping[str, Any], words: frozenset[str]) -> list[str]:
    return [name for name in arrays if words & set(naming.words(name.rpartition("/")[2]))]


def _choose_images(origin: str, arrays: Mapping[str, Any], column: str | None) -> str:
    stacks = {name: array for name, array in arrays.items() if _is_stack(array)}
    if column is not None and not _find(stacks, column):
        raise InputError(f"{origin} has no images called {column!r}. {suggest(column, stacks)}")
    names = (
        _find(stacks, column) if column else _mentioning(stacks, naming.IMAGE_WORDS) or [*stacks]
    )
    if len(names) > 1:
        raise NeedsOption(
            f"Several arrays of {origin} could be the images: "
            f"{_describe({name: stacks[name] for name in names})}. Choose one with image_column.",
            "image_column",
        )
    return names[0]


def _read_columns(
    origin: str, arrays: Mapping[str, Any], split: str, size: int, options: Options
) -> dict[str, labelling.Column]:
    """The arrays that annotate `size` images, by role. That of `"either"` depends on its type."""
    candidates = {role: _find(arrays, column) for role, column in options.columns.items()}
    for role, column in options.columns.items():
        if not candidates[role] and split != "test":
            raise InputError(f"{origin} has no array {column!r}. {suggest(column, arrays)}")
    if not (options.images_only or {"label", "target"} & candidates.keys()):
        flat = {name: x for name, x in arrays.items() if len(x.shape) in (1, 2)}
        # Beside an array of labels, `classes` and `label_names` list what they mean.
        flat = {
            name: x
            for name, x in flat.items()
            if x.shape[0] == size or not {"classes", "names"} & set(naming.words(name))
        }
        unnamed = [name for name in flat if name == "arr_1"]  # From `np.savez(path, x, y)`.
        candidates["either"] = _mentioning(flat, naming.LABEL_WORDS) or unnamed
        candidates["target"] = _mentioning(flat, naming.TARGET_WORDS)
    columns = {}
    for role, names in candidates.items():
        if len(names) > 1:
            raise NeedsOption(
                f"Several arrays of {origin} could go with the images: {abridge(names)}. "
                "Choose one with label_column or target_column.",
                "label_column",
                "target_column",
            )
        for name in names:
            array, where = arrays[name], getattr(arrays[name], "origin", f"{name!r} in {origin}")
            if tuple(array.shape) == (1, size):  # MATLAB writes vectors so.
                columns[role] = labelling.Column(where, np.asarray(array[0]))
            elif tuple(array.shape[:1]) == (size,):
                columns[role] = labelling.Column(where, np.asarray(array[:]))
            else:
                raise InputError(
                    f"{where} has the shape {tuple(array.shape)}, but there are {size:,} images. "
                    "It needs one row for each."
                )
    return columns
