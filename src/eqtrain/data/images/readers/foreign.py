"""Other libraries' data sets: PyTorch's, Hugging Face's, TFDS's, or a plain list."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eqtrain.data import prefetch
from eqtrain.data.collating import is_pillow_image
from eqtrain.data.combining import as_source
from eqtrain.data.images.fields import Field, Part, Values, kind_of
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.source import Source, digest, evenly_spaced, noting_example


class ForeignImages(StoredImages):
    """The field `key` of each example."""

    def __init__(self, source: Source, key: str) -> None:
        self._source, self._key = source, key

    def __len__(self) -> int:
        return len(self._source)

    def stored(self, index: int) -> Any:
        image = _read(self._source, index)[self._key]
        return image if is_pillow_image(image) else np.asarray(image)

    @functools.cached_property
    def contents(self) -> Any:
        return self._source.contents

    @property
    def fingerprint(self) -> str | None:
        own, extent = self._source.fingerprint, self.decoding.pixel_range
        return (
            digest(own, *map(float, extent)) if extent and is_pillow_image(self.stored(0)) else own
        )


class Dataset(Part):
    origin = "the data set"

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._source = dataset, as_source(dataset)
        self._sample = {i: _read(self._source, i) for i in evenly_spaced(len(self._source), 64)}
        self.fields = {name: self._field(name) for name in self._sample[0]}

    def read(self, image: str, names: Sequence[str]) -> tuple[StoredImages, dict[str, Values]]:
        values = {name: found for name in names if (found := self._stored(name)) is not None}
        if others := [name for name in names if name not in values]:

            def read(index: int) -> list[Any]:
                example = _read(self._source, index)
                return [_plain(example.get(name)) for name in others]

            rows = prefetch.map_with_progress(
                read, range(len(self._source)), f"Reading {others[0]!r}"
            )
            values.update(zip(others, zip(*rows, strict=True), strict=True))
        return ForeignImages(self._source, image), values

    def _field(self, name: str) -> Field:
        values = [x[name] for x in self._sample.values() if x.get(name) is not None]
        with contextlib.suppress(ValueError):  # Lists of unequal lists.
            if values and (is_pillow_image(values[0]) or np.ndim(values[0]) in (2, 3)):
                return Field("image")
        features = getattr(getattr(self._dataset, "dataset_info", self._dataset), "features", None)
        if hasattr(features, "keys") and name in (features or ()):  # Hugging Face or TFDS
            feature = (features or {})[name]
            classes = getattr(getattr(feature, "feature", feature), "names", None)
        else:  # torchvision. A transform may have renumbered the labels.
            classes = getattr(self._dataset, "classes", None) if name in ("y", "label") else None
            numbers = [x for x in map(_plain, values) if isinstance(x, int)]
            classes = (
                classes if classes is not None and max(numbers, default=0) < len(classes) else None
            )
        kind = kind_of(values[0]) if values else "other"
        return Field(kind, None if classes is None else list(map(str, classes)))

    def _stored(self, name: str) -> Values | None:
        """One field of every example without reading any image, where the data set allows that."""
        values = getattr(self._dataset, "targets", None) if name == "y" else None  # torchvision
        if name in getattr(self._dataset, "column_names", ()):  # Hugging Face
            values = self._dataset.with_format(None)[name]
        if values is None or len(values) != len(self._source):
            return None
        values = list(map(_plain, values))
        # The data set may transform those stored values, so they are compared with the sample.
        is_same = all(values[i] == _plain(example[name]) for i, example in self._sample.items())
        return values if is_same else None


def _plain(value: Any) -> Any:
    """A tensor as a Python number or a list."""
    if not hasattr(value, "shape"):
        return value
    return np.asarray(value).item() if value.shape in ((), (1,)) else np.asarray(value).tolist()


def _read(source: Source, index: int) -> Mapping[str, Any]:
    """An example as a dictionary. PyTorch's `(image, label)` has the fields `"x"` and `"y"`."""
    with noting_example(source, index):
        example = source.example(index)
    if isinstance(example, Mapping):
        return example
    if isinstance(example, tuple | list) and not isinstance(example[0], list):
        # A named tuple has field names of its own.
        return dict(zip(getattr(example, "_fields", ("x", "y")), example, strict=False))
    return {"x": example}
