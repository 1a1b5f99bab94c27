"""From an image as it is stored to a model's input."""

import dataclasses
import math
import re
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real, UInt8

from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import AnyArray
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.pixels import resize

_CROP = re.compile(r"(crop_resize)|(crop_resize|resize_crop)_(\d+\.?\d*|\.\d+)")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """What a model expects of its input. The defaults are the usual ones for ImageNet.

    Args:
        size: The height and width.
        mean: Subtracted from pixels in [0, 1]: one value, or one for each channel.
        std: They are then divided by this.
        crop: `crop_resize_P` takes the share P of the largest centred box that has the shape of
            `size`; without P, the share is size / (size + 32). `resize_crop_P` stretches the
            image to size / P (for P above 1, to size + P pixels) and takes its centre.
        interpolation: How it is resized, with antialiasing.

    >>> Preprocessing((4, 4)).cut(np.zeros((30, 40, 3), np.uint8)).shape
    (4, 4, 3)
    """

    size: tuple[int, int]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop: str = "crop_resize"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"

    def __post_init__(self) -> None:
        stretches, amount = self._parse_crop()
        if not (amount > 0 and (stretches or amount <= 1)):
            raise InputError(f"The share in crop {self.crop!r} must lie in (0, 1].")
        if not (np.isfinite([*self.mean, *self.std]).all() and min(self.std, default=0) > 0):
            raise InputError(f"mean {self.mean} must be finite, and std {self.std} positive.")

    def cut(
        self, image: UInt8[np.ndarray, "height width channels"]
    ) -> UInt8[np.ndarray, "new_height new_width channels"]:
        """The part of `image` that evaluation sees, at the model's size. It runs on the host."""
        (stretches, amount), size = self._parse_crop(), self.size
        if stretches:
            height, width = (round(side + amount if amount > 1 else side / amount) for side in size)
            return _centre(resize(image, (height, width), self.interpolation), size)
        zoom = amount * min(image.shape[0] / size[0], image.shape[1] / size[1])
        box = [max(1, round(side * zoom)) for side in size]
        return resize(_centre(image, box), size, self.interpolation)

    def transform(self, example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """`cut` as a `Loader`'s transform."""
        return example | {"image": self.cut(example["image"])}

    @typechecked
    def normalize(
        self, pixels: Real[AnyArray, "*places channels"]
    ) -> Float[Array, "*places channels"]:
        """The model's input, from values between 0 and 255."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return (jnp.asarray(pixels, jnp.float32) / 255 - mean) / std

    @typechecked
    def denormalize(self, x: Float[AnyArray, "*places channels"]) -> UInt8[Any, "*places channels"]:
        """A model's input as a picture to look at."""
        return (
            (255 * (x * np.array(self.std) + np.array(self.mean))).round().clip(0, 255).astype("u1")
        )

    def _parse_crop(self) -> tuple[bool, float]:
        if not (match := _CROP.fullmatch(self.crop)):
            raise InputError(
                f"crop cannot be {self.crop!r}. Use crop_resize, or a form like crop_resize_0.95 "
                "or resize_crop_0.875."
            )
        share = float(match[3]) if match[3] else min(self.size) / (min(self.size) + 32)
        return match[2] == "resize_crop", share


def require_channels(preprocessing: Preprocessing, channels: int) -> None:
    """Refuses a mean or a deviation that does not suit images with this many channels."""
    mean, std = preprocessing.mean, preprocessing.std
    if not {len(mean), len(std)} <= {1, channels}:
        raise InputError(
            f"mean is {mean} and std is {std}, but channels is {channels}. "
            "Give each one value, or one for each channel."
        )


def pixel_statistics(images: ImageSource) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation in [0, 1], over up to 500 evenly spaced images."""
    moments = []
    for example in images.sample(500):
        image = example["image"]
        every = math.ceil(max(image.shape) / 128)
        pixels = image[::every, ::every] / 255
        moments.append([pixels.mean((0, 1)), (pixels**2).mean((0, 1))])
    mean, square = np.mean(moments, axis=0)
    std = np.sqrt(np.maximum(square - mean**2, 1e-4))
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def _centre(image: np.ndarray, size: Any) -> np.ndarray:
    top, left = ((whole - part + 1) // 2 for whole, part in zip(image.shape, size, strict=False))
    return image[top : top + size[0], left : left + size[1]]
