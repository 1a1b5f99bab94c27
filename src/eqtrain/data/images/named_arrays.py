"""Images in named arrays: telling from the names which array is what, and of which split."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from eqtrain._base.errors import InputError, abridge, suggest
from eqtrain.data import contents, naming
from eqtrain.data.formats.decoding import MAX_PIXELS
from eqtrain.data.images import conventions, declared, labelling, tags
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import TABLE_OPTIONS, NeedsOption, Options, warn_of_unused
from eqtrain.data.rows import take_rows
from eqtrain.data.source import Source, digest, evenly_spaced

_VALUES_TO_SAMPLE = 2**22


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
        return self._convention.apply(images, lambda row: self.name(indices[row]))

    def name(self, index: int) -> str:
        return f"image {index} of {self._origin}"

    @functools.cached_property
    def contents(self) -> Any:
        return contents.of_array(self._array)

    @property
    def fingerprint(self) -> str:
        return digest(len(self), self.take(np.array(evenly_spaced(len(self), 16))))


def open_image_arrays(
    origin: str, arrays: Mapping[str, Any], options: Options
) -> dict[str, ImageSource]:
    """The images among `arrays` by split, with the labels or targets that go with them."""
    by_split = _by_split(origin, arrays)
    pixels, columns, pixel_range = {}, {}, options.pixel_range
    for split in [name for name in ("train", "valid", "test") if name in by_split]:
        name = _choose_images(origin, by_split[split], options.image_column)
        images = by_split[split].pop(name)
        where = getattr(images, "origin", f"{name!r} in {origin}")
        first = conventions.has_channels_first(where, images.shape[1:], options.channels_first)
        if images.shape[0] == 0:
            raise InputError(f"{where} is empty. A data set needs at least one example.")
        # The two longest axes are the height and width, wherever the channels are.
        if math.prod(sorted(images.shape[1:])[-2:]) > MAX_PIXELS:
            raise InputError(f"The images of {where} exceed {MAX_PIXELS:,} pixels. Cut them up.")
        # The range is inferred once, from the training images, so that all splits are scaled alike.
        pixel_range = pixel_range or conventions.infer_range(where, _sample(images))
        pixels[split] = ImageArray(where, images, conventions.Convention(first, *pixel_range))
        columns[split] = _read_columns(origin, by_split[split], split, images.shape[0], options)
    channels = options.channels or max(part.example(0).shape[-1] for part in pixels.values())
    annotations = labelling.to_annotations(columns, options)
    warn_of_unused(origin, options, *TABLE_OPTIONS)
    sources = {x: ImageSource(pixels[x], channels, **annotations[x]) for x in pixels}
    if len(sources) > 1 or options.split_column == "":
        declared.warn_of_unused_column(origin, options.split_column)
        return sources
    splitting = _split_arrays(origin, arrays, len(sources["train"]), options)
    return declared.divide(
        origin, sources["train"], splitting, is_chosen=bool(options.split_column)
    )


def _split_arrays(
    origin: str, arrays: Mapping[str, Any], size: int, options: Options
) -> dict[str, np.ndarray]:
    """The arrays with a value for each of `size` images that could declare their splits."""
    flat = {name: x for name, x in arrays.items() if tuple(x.shape) in ((size,), (size, 1))}
    if column := options.split_column:
        if column not in flat:
            raise InputError(f"{origin} has no splits called {column!r}. {suggest(column, flat)}")
        return {column: np.asarray(flat[column][:])}
    taken = {*options.columns.values(), *_arrays_mentioning(flat, naming.LABEL_WORDS)}

    def sample(array: Any) -> list[str]:
        return tags.to_text(np.ravel(array[:100])) if array.dtype.kind in "SUT" else []

    return {
        name: np.asarray(array[:])
        for name, array in flat.items()
        if name not in taken and declared.could_declare(name, sample(array))
    }


def _by_split(origin: str, arrays: Mapping[str, Any]) -> dict[str | None, dict[str, Any]]:
    """Groups arrays by the split in their names, and drops the splits that have no images."""
    by_split: dict[str | None, dict[str, Any]] = {}
    for name, array in arrays.items():
        by_split.setdefault(naming.separate_split(name)[0], {})[name] = array
    unsplit = by_split.get(None, {})
    by_split = {split: x for split, x in by_split.items() if any(map(_could_be_images, x.values()))}
    if not by_split:
        has_objects = any(array.dtype == object for array in arrays.values())
        hint = " Arrays of objects, pickled or ragged, do not count." if has_objects else ""
        raise InputError(
            f"{origin} holds no images, which are an array of (examples, height, width), with or "
            f"without channels. It has: {_describe(arrays) or 'nothing'}.{hint}"
        )
    if len(by_split) == 1:
        # A lone split is the training data, even if it is called `x_test`. Arrays that name no
        # split, such as `labels`, belong to it.
        return {"train": unsplit | by_split.popitem()[1]}
    if "train" not in by_split and None not in by_split:
        raise InputError(f"{origin} has several splits, and none to train on: {_describe(arrays)}.")
    return {"train": unsplit} | by_split


def _could_be_images(array: Any) -> bool:
    return len(array.shape) >= 3


def _describe(arrays: Mapping[str, Any]) -> str:
    return abridge(f"{name} {tuple(array.shape)}" for name, array in arrays.items())


def _sample(images: Any) -> np.ndarray:
    """Evenly spaced images from which to infer the pixel range: fewer, the larger they are."""
    count = min(max(4, _VALUES_TO_SAMPLE // math.prod(images.shape[1:])), 256)
    return take_rows(images, np.array(evenly_spaced(images.shape[0], count)))


def _arrays_called(arrays: Mapping[str, Any], column: str) -> list[str]:
    """The arrays called `column`. In a file with splits, `y` finds `y_train` and `y_test` alike."""
    if column in arrays:
        return [column]
    wanted = naming.separate_split(column)[1]
    return [name for name in arrays if naming.separate_split(name)[1][-len(wanted) :] == wanted]


def _arrays_mentioning(arrays: Mapping[str, Any], words: frozenset[str]) -> list[str]:
    """The names whose last part, after any slash, contains one of `words`."""
    return [name for name in arrays if words & set(naming.words(name.rpartition("/")[2]))]


def _choose_images(origin: str, arrays: Mapping[str, Any], column: str | None) -> str:
    """The name of the array of images: `column`, or one named like images, or the only one."""
    candidates = {name: array for name, array in arrays.items() if _could_be_images(array)}
    if column is not None and not _arrays_called(candidates, column):
        raise InputError(f"{origin} has no images called {column!r}. {suggest(column, candidates)}")
    if column:
        names = _arrays_called(candidates, column)
    else:
        names = _arrays_mentioning(candidates, naming.IMAGE_WORDS) or list(candidates)
    if len(names) > 1:
        raise NeedsOption(
            f"Several arrays of {origin} could be the images: "
            f"{_describe({name: candidates[name] for name in names})}. "
            "Choose one with image_column.",
            "image_column",
        )
    return names[0]


def _read_columns(
    origin: str, arrays: Mapping[str, Any], split: str, size: int, options: Options
) -> dict[str, labelling.Column]:
    """The arrays that annotate `size` images, by their role in `labelling.to_annotations`.

    Unless the options name a label or a target, those are recognised by their names.
    """
    candidates = {role: _arrays_called(arrays, column) for role, column in options.columns.items()}
    for role, column in options.columns.items():
        if not candidates[role] and split != "test":
            raise InputError(f"{origin} has no array {column!r}. {suggest(column, arrays)}")
    if options.infers_annotations:
        # An array like `classes` or `label_names` lists the class names, and holds no labels,
        # unless it has one row per image.
        flat = {
            name: array
            for name, array in arrays.items()
            if len(array.shape) in (1, 2)
            and (array.shape[0] == size or not {"classes", "names"} & set(naming.words(name)))
        }
        unnamed = [name for name in flat if name == "arr_1"]  # From `np.savez(path, x, y)`.
        candidates["either"] = _arrays_mentioning(flat, naming.LABEL_WORDS) or unnamed
        candidates["target"] = _arrays_mentioning(flat, naming.TARGET_WORDS)
    columns = {}
    for role, names in candidates.items():
        labelling.require_one_candidate(f"arrays of {origin}", names)
        for name in names:
            columns[role] = _read_column(origin, name, arrays[name], size)
    for role, wanted in options.column_sets.items():
        found = {column: _arrays_called(arrays, column) for column in wanted}
        if split == "test" and not any(found.values()):
            continue
        for column, names in found.items():
            if len(names) != 1:
                raise InputError(f"{origin} has no one array {column!r}. {suggest(column, arrays)}")
        columns[role] = labelling.join(
            {x: _read_column(origin, name, arrays[name], size) for x, (name,) in found.items()}
        )
    return columns


def _read_column(origin: str, name: str, array: Any, size: int) -> labelling.Column:
    where = getattr(array, "origin", f"{name!r} in {origin}")
    if tuple(array.shape) == (1, size):  # MATLAB stores a vector as one row.
        return labelling.Column(where, np.asarray(array[0]))
    if tuple(array.shape[:1]) != (size,):
        raise InputError(
            f"{where} has the shape {tuple(array.shape)}, but there are {size:,} images. "
            "It needs one row for each."
        )
    return labelling.Column(where, np.asarray(array[:]))
