"""Photographs, and the patches that are drawn from them."""

import dataclasses
import math
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

import eqtrain as et
from eqtrain import kit
from eqtrain.data import ImageSource, ImageSplits, open_images, resize
from eqtrain.recipes.superres.config import Config, PatchConfig
from eqtrain.recipes.superres.model import locate

# All are in the public domain or CC0, according to scikit-image.
_TRAINING = (
    "astronaut.png brick.png coffee.png coins.png grass.png gravel.png hubble_deep_field.jpg "
    "ihc.png text.png"
)
_HELD_OUT = "camera.png chelsea.png rocket.jpg"
_MIN_BATCHES_PER_EPOCH = 16


def open_data(config: Config, data: Any = None) -> ImageSplits:
    """The training, validation and test images.

    They come from `data` if that is given, else from `config.data`, else from scikit-image.
    """
    if data is None:
        data = config.data or {"train": photographs(_TRAINING), "valid": photographs(_HELD_OUT)}
    # The columns are those of the training data.
    read = dataclasses.replace(config.read, split_column=None, group_column=None)
    valid = config.valid_data and read.open([config.valid_data], channels=3).train
    return config.open_splits(data, valid=valid, channels=3, images_only=True)


def photographs(names: str) -> ImageSource:
    """Opens the sample images of scikit-image with these space-separated file names."""
    folder = Path(str(kit.import_extra("skimage", extra="superres").__file__)).with_name("data")
    return open_images([folder / name for name in names.split()], channels=3).train


class Photographs:
    """A source for a `Loader`, whose `length` examples are indices into `images`.

    Pass `patch` as the loader's transform, to turn each index into a random patch. The source can
    thus be longer than `images`, and an image that is used again gives another patch. Decoded
    images are cached, as far as `config.cache_megabytes` allows.
    """

    def __init__(self, config: Config, images: ImageSource, length: int, *, augment: bool) -> None:
        self.fingerprint, self.contents_digest = images.fingerprint, images.contents
        self._images, self._length, self._augment = images, length, augment
        self._patch, self._free_bytes = config.patch, config.cache_megabytes * 2**20
        self._cache: dict[int, np.ndarray] = {}
        self._too_small: set[int] = set()
        self._lock = threading.Lock()
        self._numbers: Sequence[int] = range(len(images))
        if not augment and len(images) < 2 * length:  # No image may be scored in another's place.
            self._numbers = [n for n in self._numbers if self._is_scorable(n)] or self._numbers

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        # A source longer than the images cycles through them. A shorter one takes images evenly
        # from the whole list, rather than only the first.
        count = len(self._numbers)
        return self._numbers[index * max(count, self._length) // self._length % count]

    def patch(self, number: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draws one example from the image with this index."""
        return draw_example(self.usable(number), self._patch, rng, augment=self._augment)

    def usable(self, number: int) -> UInt8[np.ndarray, "height width 3"]:
        """Image `number`, or the next one that is at least as large as a patch."""
        count, size = len(self._images), self._patch.size
        for candidate in (n % count for n in range(number, number + count)):
            if candidate not in self._too_small:
                image = self._read(candidate)
                if min(image.shape[:2]) >= size:
                    return image
                self._too_small.add(candidate)
                warnings.warn(
                    f"{self._images.name(candidate)} is smaller than a patch of {size} pixels. "
                    "It is passed over.",
                    et.EqtrainWarning,
                    stacklevel=1,
                )
        raise et.InputError(f"No image has {size} pixels on both sides. Lower --patch.size.")

    def _is_scorable(self, number: int) -> bool:
        self.usable(number)
        return not (number in self._too_small or self._images.name(number) in self._images.replaced)

    def _read(self, number: int) -> UInt8[np.ndarray, "height width 3"]:
        """Decodes an image, or takes it from the cache. Several loader threads may call this."""
        image = self._cache.get(number)
        if image is None:
            image = self._images[number]["image"]
            with self._lock:
                if number not in self._cache and image.nbytes <= self._free_bytes:
                    self._cache[number], self._free_bytes = image, self._free_bytes - image.nbytes
        return image


def training_loader(config: Config, images: ImageSource) -> et.Loader:
    """Batches of augmented patches. A small data set is repeated, to fill whole batches."""
    repeats = math.ceil(_MIN_BATCHES_PER_EPOCH * config.batch_size / len(images))
    source = Photographs(config, images, repeats * len(images), augment=True)
    return config.make_loader(source, transform=source.patch)


def evaluation_loader(config: Config, images: ImageSource) -> et.Loader:
    """Batches of patches without augmentation, which also hold the `bicubic` baseline."""
    source = Photographs(config, images, config.valid_patches, augment=False)
    return config.make_loader(source, transform=source.patch)


def draw_example(
    image: UInt8[np.ndarray, "height width 3"],
    config: PatchConfig,
    rng: np.random.Generator,
    *,
    augment: bool,
) -> dict[str, np.ndarray]:
    """Draws a target from `image`, shrinks it to a source patch, and samples target pixels.

    The example holds the `source`, the colours of the sampled pixels as `target`, their `cells` and
    `offsets` as `locate` gives them, and the field's `time`, which is 1 / magnification². Without
    `augment` it also holds `bicubic`, the colours that bicubic interpolation gives those pixels.
    """
    target = _draw_target(image, config, rng, augment=augment)
    size, side = config.size, len(target)
    source, count = resize(target, (size, size), "bicubic"), config.samples or size**2
    places = np.divmod(rng.choice(side**2, count, replace=count > side**2), side)
    cells, offsets = locate(np.column_stack(places), side, size)
    example = {"source": source, "cells": cells, "offsets": offsets, "target": target[places]}
    if not augment:
        example["bicubic"] = resize(source, (side, side), "bicubic")[places]
    return example | {"time": np.array((size / side) ** 2, np.float32)}


def _draw_target(
    image: UInt8[np.ndarray, "height width 3"],
    config: PatchConfig,
    rng: np.random.Generator,
    *,
    augment: bool,
) -> UInt8[np.ndarray, "side side 3"]:
    """A random square crop, larger than the source patch by a random magnification.

    With `augment`, it may be shrunk from a still larger crop, and is flipped and rotated at random.
    """
    largest_scale = min(image.shape[:2]) / config.size
    scale = rng.uniform(*np.minimum(config.scales, largest_scale))
    shrinks = augment and rng.random() < config.shrink_probability
    shrink = rng.uniform(1, max(1, min(config.max_shrink, largest_scale / scale))) if shrinks else 1
    crop = round(config.size * scale * shrink)
    top, left = (rng.integers(extent - crop + 1) for extent in image.shape[:2])
    side = max(int(crop / shrink), config.size)
    target = resize(image[top : top + crop, left : left + crop], (side, side), "bicubic")
    if augment:
        down, across = rng.choice([1, -1], 2)
        target = np.rot90(target[::down, ::across], int(rng.integers(4)))
    return target
