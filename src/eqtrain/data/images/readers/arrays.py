"""Named arrays, whose names also tell which split each belongs to."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import contents, naming
from eqtrain.data.formats.contents import require_shape
from eqtrain.data.images.fields import Field, Part, Values
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.rows import take_rows
from eqtrain.data.source import digest, evenly_spaced


class ImageArray(StoredImages):
    """An array with one row per image."""

    _reads_batches = True
    sample_size = 256

    def __init__(self, origin: str, array: Any) -> None:
        self.origin, self._array = origin, array

    def __len__(self) -> int:
        return self._array.shape[0]

    def stored(self, index: int) -> np.ndarray:
        return self.stored_batch(np.array([index]))[0]

    def stored_batch(self, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
        return np.asarray(take_rows(self._array, indices))

    def name(self, index: int) -> str:
        return f"image {index} of {self.origin}"

    @functools.cached_property
    def contents(self) -> Any:
        return contents.of_array(self._array)

    @property
    def fingerprint(self) -> str:
        return digest(len(self), self.take(np.array(evenly_spaced(len(self), 16))))


class Arrays(Part):
    noun = "array"

    def __init__(self, origin: str, arrays: Mapping[str, Any]) -> None:
        self.origin, self._arrays = origin, arrays
        sizes = {array.shape[0] for array in arrays.values() if could_be_images(array)}
        self.fields = {name: _field(name, array, sizes) for name, array in arrays.items()}

    def find(self, name: str) -> list[str]:
        """In a file with splits, `y` finds `y_train` and `y_test` alike."""
        wanted = naming.separate_split(name)[1]
        ends = {x: naming.separate_split(x)[1][-len(wanted) :] for x in self.fields}
        return super().find(name) or [x for x, end in ends.items() if wanted and end == wanted]

    def read(self, image: str, names: Sequence[str]) -> tuple[StoredImages, dict[str, Values]]:
        images = self._arrays[image]
        require_shape(f"an image of {self._where(image)}", tuple(images.shape[1:]))
        _ = images[:1]  # This refuses a header that claims more than its file holds.
        values: dict[str, Values] = {name: self._values(name, images.shape[0]) for name in names}
        return ImageArray(self._where(image), images), values

    def _values(self, name: str, size: int) -> np.ndarray:
        array = self._arrays[name]
        if tuple(array.shape) in ((1, size), (size, 1)):  # MATLAB stores a vector as one row.
            return np.asarray(array[:]).reshape(-1)
        if tuple(array.shape[:1]) != (size,):
            raise InputError(
                f"{self._where(name)} has the shape {tuple(array.shape)}, but there are {size:,} "
                "images. It needs one row for each."
            )
        return np.asarray(array[:])

    def _where(self, name: str) -> str:
        return getattr(self._arrays[name], "origin", f"{name!r} in {self.origin}")


def read_arrays(origin: str, arrays: Mapping[str, Any]) -> dict[str, Arrays]:
    """Groups arrays by the split in their names."""
    named: dict[str | None, dict[str, Any]] = {}
    for name, array in arrays.items():
        named.setdefault(naming.separate_split(name)[0], {})[name] = array
    parts = {split: x for split, x in named.items() if any(map(could_be_images, x.values()))}
    described = abridge(f"{name} {tuple(array.shape)}" for name, array in arrays.items())
    if not parts:
        has_objects = any(array.dtype == object for array in arrays.values())
        hint = " Arrays of objects, pickled or ragged, do not count." if has_objects else ""
        raise InputError(
            f"{origin} holds no images, which are an array of (examples, height, width), with or "
            f"without channels. It has: {described or 'nothing'}.{hint}"
        )
    unsplit = named.get(None, {})
    if len(parts) == 1:
        # A lone split is the training data, even if it is called `x_test`. Arrays that name no
        # split belong to it, and so do those like `is_test`, which mark one.
        marks = {
            k: x for k, x in arrays.items() if set(naming.separate_split(k)[1]) <= {"is", "in"}
        }
        return {"train": Arrays(origin, unsplit | marks | parts.popitem()[1])}
    if "train" not in parts and None not in parts:
        raise InputError(f"{origin} has several splits, and none to train on: {described}.")
    parts = {"train": unsplit} | parts
    return {x: Arrays(origin, parts[x]) for x in ("train", "valid", "test") if x in parts}


def could_be_images(array: Any) -> bool:
    return len(array.shape) >= 3


def _field(name: str, array: Any, sizes: set[int]) -> Field:
    shape, words = tuple(array.shape), set(naming.words(name))
    if could_be_images(array):
        return Field("image")
    # One that is called like labels must have a row for each image, unless it lists their names.
    lists_names = words & {"classes", "names"}
    is_needed = words & (naming.LABEL_WORDS | naming.TARGET_WORDS) and not lists_names
    has_values = array.dtype.kind in "buifSUT" or (
        array.dtype == object and (is_needed or isinstance(array, np.ndarray))
    )
    if not (shape and has_values) or not (sizes & set(shape) or is_needed):
        return Field("other")
    kind = "number" if array.dtype.kind in "buif" else "text"
    is_list = len(shape) == 2 and shape[1] != 1 and not (shape[0] == 1 and shape[1] in sizes - {1})
    role = "answer" if name == "arr_1" else None  # From `np.savez(path, x, y)`.
    return Field("list" if is_list else kind, role=role)
