"""`ImageSource`: images with their labels, targets and groups, however the pixels are stored."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int, Int32, Shaped, UInt8

from eqtrain._base.errors import InputError, require_at_least, warn
from eqtrain.data.combining import Subset, View
from eqtrain.data.formats.decoding import UnreadableImage
from eqtrain.data.options import NeedsOption
from eqtrain.data.pixels import resize_and_crop_unchecked, to_channels
from eqtrain.data.source import Source, digest, evenly_spaced

_MAX_UNREADABLE_IN_A_ROW = 100


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ImageSource(Source):
    """A source of examples with a uint8 `"image"`, and maybe `"label"`, `"tags"` or `"target"`.

    `open_images` makes these. Each image has the shape (height, width, channels). The attributes
    below are known without reading any image, and `name(index)` gives an image's path.

    Attributes:
        channels: 1 or 3, for every image.
        labels: Each example's index into `classes`, or `None`.
        classes: The names of the classes, or `None`.
        tags: In place of `labels`, which of the `classes` each example has, or `None`.
        targets: Each example's number, or its row of numbers, or `None`.
        target_names: What each number in such a row is called, or `None`.
        groups: What `split` keeps on one side, such as each example's patient, or `None`.
        replaced: The unreadable images met so far under `replace_unreadable`, with the reasons.

    See also: `et.data.open_images`, `et.data.split`, `et.Loader`.
    """

    _pixels: Source
    channels: int
    labels: Int32[np.ndarray, " size"] | None = None
    classes: tuple[str, ...] | None = None
    targets: Float32[np.ndarray, "size *count"] | None = None
    groups: Shaped[np.ndarray, " size"] | None = None
    replace_unreadable: bool = False
    _assumed_grey: bool = False
    """Whether `channels` is 1 only because a sample was grey. If so, colour is refused."""
    replaced: dict[str, str] = dataclasses.field(default_factory=dict)
    tags: Bool[np.ndarray, "size classes"] | None = None
    target_names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self._pixels)

    def __repr__(self) -> str:
        known = "".join(f", {name}" for name in self._annotations if name != "groups")
        return f"ImageSource({len(self):,} {'grey' if self.channels == 1 else 'RGB'} images{known})"

    def example(self, index: int) -> dict[str, Any]:
        index, image = self._first_readable(index)
        return {"image": image} | {name: x[index] for name, x in self.columns.items()}

    def take(self, indices: Int[np.ndarray, " batch"]) -> dict[str, np.ndarray]:
        if not self._pixels._reads_batches:
            return super().take(indices)
        images = to_channels(self._pixels.take(indices), self.channels)
        return {"image": images} | {name: x[indices] for name, x in self.columns.items()}

    def name(self, index: int) -> str:
        return self._pixels.name(index)

    @functools.cached_property
    def contents(self) -> Any:
        return self._pixels.contents

    @property
    def fingerprint(self) -> str:
        labels = self.labels if self.tags is None else self.tags
        return digest(self._pixels.fingerprint, self.channels, labels, self.targets)

    def select(self, indices: Int[np.ndarray, " subset"]) -> "ImageSource":
        """The examples at `indices`.

        An unreadable image is replaced by one of these, so no image leaks from another split.
        """
        selected = {name: values[indices] for name, values in self._annotations.items()}
        return dataclasses.replace(self, _pixels=Subset(self._pixels, indices), **selected)

    def sample(self, count: int) -> "ImageSource":
        """Up to `count` evenly spaced examples."""
        return self.select(np.array(evenly_spaced(len(self), count)))

    def usual_size(self) -> tuple[int, int]:
        """The median height and width of up to 101 evenly spaced images."""
        sizes = [example["image"].shape[:2] for example in self.sample(101)]
        height, width = map(statistics.median_high, zip(*sizes, strict=True))
        return height, width

    def resized(self, size: tuple[int, int]) -> "ImageSource":
        """The same examples after `resize_and_crop`.

        This is faster than a loader's transform, and free for arrays that already have the size.

        >>> et.data.digits().resized((16, 12))[0]["image"].shape
        (16, 12, 1)
        """
        height, width = map(int, size)
        require_at_least(1, height=height, width=width)
        return dataclasses.replace(self, _pixels=_Resized(self._pixels, (height, width)))

    def image(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        """The pixels of image `index`. If it is unreadable, this raises even under
        `replace_unreadable`.
        """
        image = self._pixels.example(index)
        if self._assumed_grey and image.shape[-1] == 3 and (image != image[..., :1]).any():
            raise NeedsOption(
                f"{self.name(index)} is in colour, but the images that were sampled are grey. Set "
                "channels to 3 to keep its colour, or to 1 to turn it grey.",
                "channels",
            )
        return to_channels(image, self.channels)

    @functools.cached_property
    def _readable(self) -> Source:
        if not self.replace_unreadable:
            return self
        rows = np.arange(len(self))
        is_own = np.array([self._first_readable(row)[0] for row in rows.tolist()]) == rows
        return self if is_own.all() else self.select(rows[is_own])

    def _first_readable(self, index: int) -> tuple[int, UInt8[np.ndarray, "height width channels"]]:
        """The index and pixels of image `index`, or of the one that replaces it."""
        attempts = min(len(self), _MAX_UNREADABLE_IN_A_ROW)
        for step in range(attempts):
            candidate = (index + step) % len(self)
            try:
                return candidate, self.image(candidate)
            except UnreadableImage as error:
                if not self.replace_unreadable:
                    raise
                reason = str(error)
                # `setdefault` is atomic, so of two threads only one warns.
                if self.replaced.setdefault(self.name(candidate), reason) is reason:
                    warn(f"{reason} It is left out, or in training replaced by the next image.")
        count = "All images" if attempts == len(self) else f"{attempts} images in a row"
        raise InputError(
            f"{count} are unreadable, which is too many to replace. "
            f"{self.replaced[self.name(index)]}"
        )

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The `"label"`, `"tags"` and `"target"` of all examples, where they are known."""
        columns = {"label": self.labels, "tags": self.tags, "target": self.targets}
        return {name: column for name, column in columns.items() if column is not None}

    @property
    def _annotations(self) -> dict[str, np.ndarray]:
        """Those of the fields `labels`, `tags`, `targets` and `groups` that are not `None`."""
        fields = {name: getattr(self, name) for name in ("labels", "tags", "targets", "groups")}
        return {name: values for name, values in fields.items() if values is not None}


def pixels_fingerprint(images: ImageSource) -> str | None:
    """Tells which images they are, whatever is known about them."""
    return images._pixels.fingerprint


def with_cut(
    images: ImageSource, size: tuple[int, int], cut: Callable[..., Any]
) -> ImageSource | None:
    """`images` as `cut` brings them to `size`, if they are read a batch at a time.

    `cut` must leave those of that size as they are.
    """
    if not images._pixels._reads_batches:
        return None
    return dataclasses.replace(images, _pixels=_Resized(images._pixels, size, cut))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Featured(ImageSource):
    """Images whose examples have `"features"` in place of the `"image"`, under one fingerprint."""

    features: Float32[np.ndarray, "size width"] = dataclasses.field(kw_only=True)

    @staticmethod
    def of(images: ImageSource, features: Float32[np.ndarray, "size width"]) -> "Featured":
        fields = {x.name: getattr(images, x.name) for x in dataclasses.fields(ImageSource)}
        return Featured(**fields, features=np.asarray(features))

    def example(self, index: Any) -> dict[str, Any]:
        return {"features": self.features[index]} | {k: x[index] for k, x in self.columns.items()}

    def take(self, indices: Int[np.ndarray, " batch"]) -> dict[str, np.ndarray]:
        return self.example(indices)

    def select(self, indices: Int[np.ndarray, " subset"]) -> "Featured":
        return Featured.of(super().select(indices), self.features[indices])


class _Resized(View):
    """The images of `pixels`, scaled and centre-cropped to `size`.

    Another way to `cut` them is an option of the run, and so no part of the fingerprint.
    """

    def __init__(
        self, pixels: Source, size: tuple[int, int], cut: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(pixels)
        self._size, self._is_own = size, cut is None
        self._cut = cut or functools.partial(resize_and_crop_unchecked, size=size)

    def example(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        return self._cut(self.source.example(index))

    def take(
        self, indices: Int[np.ndarray, " batch"]
    ) -> UInt8[np.ndarray, "batch height width channels"]:
        if not self._reads_batches:
            return Source.take(self, indices)
        images = self.source.take(indices)
        return images if images.shape[1:3] == self._size else np.array(list(map(self._cut, images)))

    @property
    def fingerprint(self) -> str | None:
        whole = self.source.fingerprint
        return digest(whole, self._size) if self._is_own else whole


class ImageSplits(NamedTuple):
    """The training, validation and test images of a data set. They share channels and classes.

    See also: `et.data.open_images`, `et.data.ImageSource`.
    """

    train: ImageSource
    """The training images, or all images if the data has no splits."""
    valid: ImageSource | None = None
    """The validation images, if the data declares any."""
    test: ImageSource | None = None
    """The test images, which may lack labels."""
