"""Conversions between images that are already arrays."""

from typing import Any, Literal

import numpy as np
from jaxtyping import Shaped, UInt8

from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.typecheck import typechecked

# The weights of red, green and blue in grey (ITU-R 601), as fractions of 2**16. Pillow uses the
# same, so an image gives the same grey from an array as from a file.
_LUMA = np.array([19595, 38470, 7471], np.uint32)
# The fraction of a range by which values may exceed it, since resampling overshoots a little.
_TOLERANCE = 0.02


@typechecked
def resize_and_crop(
    image: UInt8[np.ndarray, "height width channels"], size: tuple[int, int]
) -> UInt8[np.ndarray, "new_height new_width channels"]:
    """Scales `image` until it just covers `size`, and cuts that from its centre.

    Use it to give images of different shapes one size without distorting them. Scaling is bilinear
    and antialiased. An image that already has the size is returned as it is.

    Args:
        image: Grey or RGB, with channels last.
        size: The height and width of the result.

    >>> et.data.resize_and_crop(np.zeros((300, 400, 3), np.uint8), (64, 64)).shape
    (64, 64, 3)

    See also: `et.data.resize`, `et.vision.Preprocessing`.
    """
    require_at_least(1, height=size[0], width=size[1])
    return resize_and_crop_unchecked(image, size)


def resize_and_crop_unchecked(
    image: UInt8[np.ndarray, "height width channels"], size: tuple[int, int]
) -> UInt8[np.ndarray, "new_height new_width channels"]:
    """`resize_and_crop` without its run-time type checks, which are too slow for every example."""
    height, width = size
    if image.shape[:2] == (height, width):
        return image
    scale = max(height / image.shape[0], width / image.shape[1])
    covering = max(height, round(image.shape[0] * scale)), max(width, round(image.shape[1] * scale))
    top, left = (covering[0] - height) // 2, (covering[1] - width) // 2
    return resize(image, covering)[top : top + height, left : left + width]


def shrink(
    image: UInt8[np.ndarray, "height width channels"], shorter_side: int
) -> UInt8[np.ndarray, "new_height new_width channels"]:
    """Scales `image` down until its shorter side is no longer than `shorter_side`."""
    height, width, _ = image.shape
    scale = shorter_side / min(height, width)
    return resize(image, (round(height * scale), round(width * scale))) if scale < 1 else image


def resize(
    image: UInt8[np.ndarray, "height width channels"],
    size: tuple[int, int],
    method: Literal["bilinear", "bicubic"] = "bilinear",
) -> UInt8[np.ndarray, "new_height new_width channels"]:
    """Stretches a grey or RGB image to this height and width, with Pillow's antialiased filters.

    It keeps the whole picture, but not its proportions. It runs on the host, so it suits a
    `Loader`'s `transform`.

    >>> et.data.resize(np.zeros((300, 400, 3), np.uint8), (64, 32)).shape
    (64, 32, 3)

    See also: `et.data.resize_and_crop`, `et.vision.Preprocessing`.
    """
    from PIL import Image

    height, width = size
    if image.shape[:2] == (height, width):
        return image
    if image.shape[-1] not in (1, 3):
        raise InputError(f"An image has 1 or 3 channels, last, but this one is {image.shape}.")
    picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    return np.atleast_3d(
        np.array(picture.resize((width, height), Image.Resampling[method.upper()]))
    )


def to_channels(
    images: Shaped[np.ndarray, "*pixels channels"], channels: int | None
) -> Shaped[np.ndarray, "*pixels new_channels"]:
    """Converts images of an unsigned type to 1 or 3 channels. `None` keeps grey or RGB as it is.

    An alpha channel, the last of 2 or 4, is removed by compositing the image over white.
    """
    if images.shape[-1] in (2, 4):
        white = np.iinfo(images.dtype).max
        colour, alpha = images[..., :-1], images[..., -1:].astype(np.uint32)
        # How far each pixel stays below white. Adding half the divisor rounds to the nearest.
        shade = (alpha * (white - colour) + white // 2) // white
        images = (white - shade).astype(images.dtype)
    if channels in (None, images.shape[-1]):
        return images
    if channels == 3:
        return np.repeat(images, 3, axis=-1)
    return ((images @ _LUMA + 2**15) >> 16).astype(images.dtype)[..., None]


def is_within(least: float, most: float, black: float, white: float) -> bool:
    """Whether values from `least` to `most` lie between black and white, within a tolerance."""
    tolerance = _TOLERANCE * (white - black)
    return black - tolerance <= least and most <= white + tolerance


def quantize(
    values: Shaped[np.ndarray, "*shape"], low: float, high: float, dtype: Any = np.uint8
) -> Shaped[np.ndarray, "*shape"]:
    """Scales `values` to the unsigned `dtype`, so that `low` is 0 and `high` its largest value."""
    white = np.iinfo(dtype).max
    if values.dtype == dtype and (low, high) == (0, white):
        return values
    scaled = (values.astype(np.float64) - low) * (white / (high - low))
    return scaled.round().clip(0, white).astype(dtype)
