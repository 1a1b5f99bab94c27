"""Images in other libraries' data sets: PyTorch's, Hugging Face's, TFDS's, or a plain list."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt8

from eqtrain._base.errors import InputError, abridge, suggest
from eqtrain.data import naming, prefetch
from eqtrain.data.collating import is_pillow_image
from eqtrain.data.combining import as_source
from eqtrain.data.formats.decoding import to_array
from eqtrain.data.images import conventions, declared, labelling
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import TABLE_OPTIONS, NeedsOption, Options, warn_of_unused
from eqtrain.data.source import Source, digest, evenly_spaced, noting_example

_EXAMPLES_TO_SAMPLE = 64


class ForeignImages(Source):
    """The pixels in the field `key` of each example. `pixel_range` is for Pillow images."""

    def __init__(
        self,
        source: Source,
        key: str,
        convention: conventions.Convention,
        pixel_range: tuple[float, float] | None,
    ) -> None:
        self._source, self._key, self._convention = source, key, convention
        self._pixel_range = pixel_range

    def __len__(self) -> int:
        return len(self._source)

    def example(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        image = _fields(self._source.example(index))[self._key]
        if is_pillow_image(image):
            return to_array(image, None, pixel_range=self._pixel_range)
        return self._convention.apply(np.asarray(image)[None], lambda _: self.name(index))[0]

    @functools.cached_property
    def contents(self) -> Any:
        return self._source.contents

    @property
    def fingerprint(self) -> str | None:
        own = self._source.fingerprint
        return own if self._pixel_range is None else digest(own, *map(float, self._pixel_range))


def open_foreign(datasets: Mapping[str, Any], options: Options) -> dict[str, ImageSource]:
    """The images of each split's data set, with the labels or targets that go with them."""
    sources = {split: as_source(dataset) for split, dataset in datasets.items()}
    samples = {
        split: {i: _read(source, i) for i in evenly_spaced(len(source), _EXAMPLES_TO_SAMPLE)}
        for split, source in sources.items()
    }
    key = _image_field(samples["train"][0], options.image_column)
    convention = _infer_convention([example[key] for example in samples["train"].values()], options)
    is_pillow = any(is_pillow_image(example[key]) for example in samples["train"].values())
    pixel_range = options.pixel_range if is_pillow else None
    images = {split: ForeignImages(x, key, convention, pixel_range) for split, x in sources.items()}
    found = max(images["train"].example(index).shape[-1] for index in samples["train"])
    columns = {
        split: {
            role: _read_column(datasets[split], source, field, samples[split])
            for role, field in _fields_by_role(samples["train"][0], key, options).items()
            if field in samples[split][0]
        }
        for split, source in sources.items()
    }
    for role, fields in options.column_sets.items():
        for split, source in sources.items():
            if split != "test" or fields[0] in samples[split][0]:
                read = functools.partial(
                    _read_column, datasets[split], source, sample=samples[split]
                )
                columns[split][role] = labelling.join({field: read(field) for field in fields})
    annotations = labelling.to_annotations(columns, options)
    warn_of_unused("the data set", options, *TABLE_OPTIONS)
    assumed_grey = options.channels is None and found == 1
    opened = {
        split: ImageSource(
            part, options.channels or found, _assumed_grey=assumed_grey, **annotations[split]
        )
        for split, part in images.items()
    }
    if len(opened) > 1 or options.split_column == "":
        declared.warn_of_unused_column("the data set", options.split_column)
        return opened
    splitting = {}
    for field in _split_fields(datasets["train"], samples["train"], key, options):
        column = _read_column(datasets["train"], sources["train"], field, samples["train"])
        names = getattr(_feature(datasets["train"], field), "names", None)
        splitting[field] = np.array(declared.spell_out(column.values.tolist(), names), object)
    is_chosen = bool(options.split_column)
    return declared.divide("the data set", opened["train"], splitting, is_chosen=is_chosen)


def _split_fields(
    dataset: Any, sample: Mapping[int, Mapping[str, Any]], image: str, options: Options
) -> list[str]:
    """The fields that could declare each example's split."""
    if options.split_column:
        return [options.split_column]
    taken = {image, *options.columns.values(), *naming.LABEL_WORDS}

    def could_declare(field: str) -> bool:
        names = getattr(_feature(dataset, field), "names", None) or ()
        values = (example.get(field) for example in sample.values())
        return declared.mention_splits(names) or declared.could_declare(str(field), values)

    scalars = [field for field, value in sample[0].items() if _is_scalar(value)]
    return [field for field in scalars if field not in taken and could_declare(field)]


def _fields(example: Any) -> Mapping[str, Any]:
    """An example as a dictionary. PyTorch's `(image, label)` has the fields `"x"` and `"y"`."""
    if isinstance(example, Mapping):
        return example
    if isinstance(example, tuple | list) and not isinstance(example[0], list):
        # A named tuple has field names of its own.
        return dict(zip(getattr(example, "_fields", ("x", "y")), example, strict=False))
    return {"x": example}


def _read(source: Source, index: int) -> Mapping[str, Any]:
    with noting_example(source, index):
        return _fields(source.example(index))


def _image_field(example: Mapping[str, Any], column: str | None) -> str:
    """The field that holds the image: `column`, or one named like an image, or the only one."""

    def is_image(value: Any) -> bool:
        with contextlib.suppress(ValueError):  # Lists of unequal lists.
            return is_pillow_image(value) or np.ndim(value) in (2, 3)
        return False

    keys = [key for key, value in example.items() if is_image(value)]
    if column is not None:
        if column not in keys:
            raise InputError(f"The examples have no image {column!r}. {suggest(column, keys)}")
        return column
    keys = [key for key in keys if naming.IMAGE_WORDS & set(naming.words(key))] or keys
    if len(keys) != 1:
        raise NeedsOption(
            f"The examples have {len(keys)} fields that look like an image, among "
            f"{abridge(example)}. One must be a Pillow image or an array with 2 or 3 axes; "
            "choose it with image_column.",
            "image_column",
        )
    return keys[0]


def _infer_convention(images: Sequence[Any], options: Options) -> conventions.Convention:
    if is_pillow_image(images[0]):
        return conventions.Convention(False, 0, 255)
    origin, arrays = "the data set", [np.asarray(image) for image in images]
    first = conventions.has_channels_first(origin, arrays[0].shape, options.channels_first)
    extremes = np.array([(array.min(), array.max()) for array in arrays])
    return conventions.Convention(
        first, *(options.pixel_range or conventions.infer_range(origin, extremes))
    )


def _fields_by_role(example: Mapping[str, Any], image: str, options: Options) -> dict[str, str]:
    """The fields that annotate the image, by their role in `labelling.to_annotations`."""
    roles = options.columns
    for field in roles.values():
        _require_field(example, field)
    if not options.infers_annotations:
        return roles
    # Only scalars can be labels or targets. The `y` of a pair may also be a mask or a caption's
    # tokens, and is then ignored.
    scalars = [key for key, x in example.items() if key != image and _is_scalar(x)]
    for role, words in ("either", naming.LABEL_WORDS), ("target", naming.TARGET_WORDS):
        fields = [key for key in scalars if key.casefold() in words]
        fields = fields or [key for key in scalars if words & set(naming.words(key))]
        if len(fields) > 1:
            raise NeedsOption(
                f"Several fields could go with the images: {abridge(fields)}. "
                "Choose one with label_column or target_column.",
                "label_column",
                "target_column",
            )
        if fields:
            roles[role] = fields[0]
    return roles


def _require_field(example: Mapping[str, Any], field: str) -> None:
    if field not in example:
        raise InputError(f"The examples have no field {field!r}. {suggest(field, example)}")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | str | bytes) or getattr(value, "shape", 0) in ((), (1,))


def _read_column(
    dataset: Any, source: Source, field: str, sample: Mapping[int, Mapping[str, Any]]
) -> labelling.Column:
    """One field of every example; without reading any image, where the data set allows that."""
    _require_field(sample[0], field)
    values = None
    if field in getattr(dataset, "column_names", ()):  # Hugging Face
        values = list(dataset.with_format(None)[field])
    elif field == "y":  # torchvision
        values = getattr(dataset, "targets", None)
    # The data set may transform those stored values, so they are compared with the sample.
    matches_examples = (
        values is not None
        and len(values) == len(source)
        and all(np.array_equal(values[i], example[field]) for i, example in sample.items())
    )
    if not matches_examples:

        def read(index: int) -> np.ndarray:
            return np.asarray(_read(source, index)[field])

        values = list(prefetch.map_with_progress(read, len(source), f"Reading {field!r}"))
    origin = f"the field {field!r} of the data set"
    names = _class_names(dataset, field)
    rows = [] if values is None or np.ndim(values[0]) != 1 else list(map(np.asarray, values))
    item_names = getattr(getattr(_feature(dataset, field), "feature", None), "names", None)
    if item_names or len({len(x) for x in rows}) > 1 or any(x.dtype.kind in "SU" for x in rows):
        # These are lists of each image's tags, as opposed to rows with a value for every class.
        lists = ([item_names[x] if item_names else x for x in row.tolist()] for row in rows)
        return labelling.Column(origin, np.fromiter(lists, object, len(rows)))
    return labelling.Column(origin, np.asarray(values), names)


def _feature(dataset: Any, field: str) -> Any:
    """What Hugging Face or TFDS says about `field`, if anything."""
    features = getattr(getattr(dataset, "dataset_info", dataset), "features", None)
    return (
        (features or {})[field] if hasattr(features, "keys") and field in (features or ()) else None
    )


def _class_names(dataset: Any, field: str) -> Sequence[str] | None:
    """The class names that another library's data set gives for `field`, if any."""
    if (feature := _feature(dataset, field)) is not None:
        return getattr(feature, "names", None)
    return getattr(dataset, "classes", None)  # torchvision
