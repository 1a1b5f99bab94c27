"""From an image as it is stored to a model's input."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real, UInt8

from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import AnyArray
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.pixels import resize

_CROP = re.compile(
    r"crop_resize|(?P<method>crop_resize|resize_crop|(timm|transformers)_(center|squash))"
    r"_(?P<amount>\d+\.?\d*|\.\d+)"
)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image is cropped, resized and normalised. The defaults are ImageNet's usual ones.

    A model must see its images prepared in the same way in training and afterwards. Call `cut` on
    the host, and `normalize` in the loss.

    Args:
        size: The height and width of the model's input.
        mean: Subtracted from pixels in [0, 1]: one value, or one for each channel.
        std: What the pixels are then divided by: one value, or one for each channel.
        crop: `crop_resize_P` crops the centre, then resizes it. The crop is the largest box with
            the proportions of `size`, with its sides multiplied by P. Without P, that factor is
            size / (size + 32). `resize_crop_P` first stretches the image to size / P (for P
            above 1, to size + P pixels), then crops the centre. `timm_center_P`,
            `timm_squash_P`, and the same with `transformers`, do just what those libraries do:
            they scale the shorter side, or both, to ⌊size / P⌋, and crop the centre.
        interpolation: The filter for resizing, which is always antialiased.

    >>> preprocessing = et.vision.Preprocessing((4, 4), mean=(0.5,), std=(0.25,))
    >>> pixels = preprocessing.cut(np.full((30, 40, 3), 255, np.uint8))
    >>> pixels.shape, float(preprocessing.normalize(pixels)[0, 0, 0])
    ((4, 4, 3), 2.0)

    See also: `et.vision.Augmentation`, `et.vision.Pretrained`.
    """

    size: tuple[int, int]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop: str = "crop_resize"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"

    def __post_init__(self) -> None:
        method, amount = parse_crop(self.crop, self.size)
        if not (amount > 0 and (method == "resize_crop" or amount <= 1)):
            raise InputError(f"The share in crop {self.crop!r} must lie in (0, 1].")
        if not (np.isfinite([*self.mean, *self.std]).all() and min(self.std, default=0) > 0):
            raise InputError(f"mean {self.mean} must be finite, and std {self.std} positive.")

    def cut(
        self, image: UInt8[np.ndarray, "height width channels"]
    ) -> UInt8[np.ndarray, "new_height new_width channels"]:
        """Crops and resizes `image` to the model's size, as for evaluation. It runs on the host."""
        (method, amount), size = parse_crop(self.crop, self.size), self.size
        if method == "crop_resize":
            zoom = amount * min(image.shape[0] / size[0], image.shape[1] / size[1])
            box = [max(1, round(side * zoom)) for side in size]
            return resize(_centre_crop(image, box, math.ceil), size, self.interpolation)
        height, width = scaled_size(self.crop, size)
        if method.endswith("center"):
            height, width = (
                max(height, width * image.shape[0] // image.shape[1]),
                max(width, height * image.shape[1] // image.shape[0]),
            )
        rounded = {"resize": math.ceil, "timm": round, "transformers": math.floor}
        scaled = resize(image, (height, width), self.interpolation)
        return _centre_crop(scaled, size, rounded[method.partition("_")[0]])

    def transform(self, example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Applies `cut` to an example's image. Pass this method as a `Loader`'s `transform`."""
        return example | {"image": self.cut(example["image"])}

    @typechecked
    def normalize(
        self, pixels: Real[AnyArray, "*places channels"]
    ) -> Float[Array, "*places channels"]:
        """Turns pixel values between 0 and 255 into the model's float32 input."""
        mean, std = (np.array(x, np.float32, ndmin=pixels.ndim) for x in (self.mean, self.std))
        return (jnp.asarray(pixels, jnp.float32) / 255 - mean) / std

    @typechecked
    def denormalize(self, x: Float[AnyArray, "*places channels"]) -> UInt8[Any, "*places channels"]:
        """Undoes `normalize`, so that a model's input can be shown as a picture."""
        mean, std = (np.array(values, ndmin=x.ndim) for values in (self.mean, self.std))
        if x.dtype.itemsize < 4:
            x = x.astype(np.float32)
        pixels = 255 * (x * std + mean)
        return pixels.round().clip(0, 255).astype(np.uint8)


def parse_crop(crop: str, size: tuple[int, int]) -> tuple[str, float]:
    """The method of `crop`, and its number P."""
    match = _CROP.fullmatch(crop)
    if not match:
        raise InputError(
            f"crop cannot be {crop!r}. Use crop_resize, or a form like crop_resize_0.95 "
            "or resize_crop_0.875."
        )
    amount = float(match["amount"] or min(size) / (min(size) + 32))
    return match["method"] or crop, amount


def scaled_size(crop: str, size: tuple[int, int]) -> list[int]:
    """What a method that resizes before it crops stretches an image to, or makes it cover."""
    method, amount = parse_crop(crop, size)
    if method == "resize_crop":
        return [round(side + amount if amount > 1 else side / amount) for side in size]
    return [math.floor(side / amount) for side in size]


def require_channels(preprocessing: Preprocessing, channels: int) -> None:
    """Raises unless `mean` and `std` each have one value, or one for each of the `channels`."""
    mean, std = preprocessing.mean, preprocessing.std
    if not {len(mean), len(std)} <= {1, channels}:
        raise InputError(
            f"mean is {mean} and std is {std}, but channels is {channels}. "
            "Give each one value, or one for each channel."
        )


def pixel_statistics(images: ImageSource) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, for pixels in [0, 1].

    They are estimated from up to 500 evenly spaced images, each subsampled to at most 128 pixels a
    side. The deviation is at least 0.01, so that a constant channel can be divided by it.
    """
    moments = []
    for example in images.sample(500):
        image = example["image"]
        stride = math.ceil(max(image.shape) / 128)
        pixels = image[::stride, ::stride] / 255
        moments.append([pixels.mean((0, 1)), (pixels**2).mean((0, 1))])
    mean, mean_square = np.mean(moments, axis=0)
    std = np.sqrt(np.maximum(mean_square - mean**2, 1e-4))
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def _centre_crop(image: np.ndarray, size: Any, rounded: Callable[[float], int]) -> np.ndarray:
    top, left = (
        rounded((whole - part) / 2) for whole, part in zip(image.shape, size, strict=False)
    )
    return image[top : top + size[0], left : left + size[1]]
