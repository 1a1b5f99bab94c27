"""MATLAB's bicubic `imresize`, by which the published benchmarks shrink their images."""

import math

import numpy as np
from jaxtyping import Float, UInt8

import eqtrain as et


@et.typechecked
def imresize(
    image: UInt8[np.ndarray, "h w channels"], to: float | tuple[int, int]
) -> UInt8[np.ndarray, "height width channels"]:
    """Resizes `image` by the factor `to`, or to the height and width `to`.

    >>> imresize(np.zeros((5, 4, 3), np.uint8), 0.5).shape
    (3, 2, 3)
    """
    if isinstance(to, tuple):
        size, factors = to, [new / old for new, old in zip(to, image.shape, strict=False)]
    else:
        size, factors = [math.ceil(to * old) for old in image.shape[:2]], [to, to]
    # As in MATLAB, the axis with the smaller factor goes first. The order matters, because each
    # pass rounds to bytes.
    for axis in np.argsort(factors, kind="stable"):
        image = _resize_rows(image.swapaxes(0, axis), size[axis], factors[axis]).swapaxes(0, axis)
    return image


def _resize_rows(
    image: UInt8[np.ndarray, "h w c"], height: int, factor: float
) -> UInt8[np.ndarray, "height w c"]:
    """Resizes the first axis to `height`."""
    # When shrinking, the kernel is widened by 1 / factor, which is what prevents aliasing.
    kernel_scale = min(factor, 1)
    centres, radius = (np.arange(height) + 0.5) / factor - 0.5, math.ceil(2 / kernel_scale)
    places = np.floor(centres).astype(int) + np.arange(-radius, radius + 2)[:, None]
    weights = _cubic(kernel_scale * np.abs(centres - places))
    # Beyond its edges the image is mirrored, with the edge repeated.
    places %= 2 * len(image)
    places = np.minimum(places, 2 * len(image) - 1 - places)
    taps = zip(places, weights / weights.sum(0), strict=True)
    total = sum(shares[:, None, None] * image[rows] for rows, shares in taps)
    return np.clip(total, 0, 255).round().astype(np.uint8)


def _cubic(d: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """The bicubic kernel with a = -0.5, at the distance `d`."""
    near, far = 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2
    return np.select([d <= 1, d <= 2], [near, far])
