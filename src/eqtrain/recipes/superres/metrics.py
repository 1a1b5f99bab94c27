"""The published protocol for scoring super-resolution. Images are RGB in [0, 1]."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float, UInt8

import eqtrain as et
from eqtrain.recipes.superres.matlab import imresize
from eqtrain.recipes.superres.upscaling import Upscaler

Picture: TypeAlias = Float[np.ndarray, "h w 3"]

WINDOW = 11
"""The side of SSIM's window, and so of the smallest image that can be scored."""


@et.typechecked
def errors(prediction: Picture, target: Picture, *, luma: bool) -> Float[np.ndarray, "h w _"]:
    """The differences in each channel, or with `luma` in the brightness of ITU-R BT.601."""
    difference = prediction.astype(np.float64) - target
    return difference @ [[65.738], [129.057], [25.064]] / 256 if luma else difference


def psnr(prediction: Picture, target: Picture, *, luma: bool) -> float:
    """The peak signal-to-noise ratio in decibels, which is infinite for equal images."""
    mse = np.mean(errors(prediction, target, luma=luma) ** 2)
    return float(-10 * np.log10(mse)) if mse else np.inf


@et.typechecked
def ssim(prediction: Picture, target: Picture, *, luma: bool) -> float:
    """The structural similarity (Wang et al., 2004), with a Gaussian window and a range of 1."""
    a, b = prediction.astype(np.float64), target.astype(np.float64)
    if luma:
        a, b = ((16 + x @ [[65.481], [128.553], [24.966]]) / 255 for x in (a, b))
    mean_a, mean_b = _local_mean(a), _local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = _local_mean(a * b) - product, _local_mean(a * a + b * b) - squares
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    return float(np.mean(brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)))


def _local_mean(x: Float[np.ndarray, "h w c"]) -> Float[np.ndarray, "h-10 w-10 c"]:
    """The Gaussian-weighted mean of each window that lies wholly inside the image."""
    weights = np.exp(-((np.arange(WINDOW) - WINDOW // 2) ** 2) / (2 * 1.5**2))
    for axis in range(2):
        x = np.lib.stride_tricks.sliding_window_view(x, WINDOW, axis) @ (weights / weights.sum())
    return x


def score(
    upscale: Upscaler, image: UInt8[np.ndarray, "h w 3"], scale: int, *, luma: bool, border: int
) -> tuple[dict[str, float], Picture] | None:
    """Shrinks `image` by `scale`, enlarges it again, and compares the result with the original.

    Returns the PSNR and SSIM of the model and of bicubic interpolation, and the model's prediction.
    The `border` pixels on each side are not scored. If that leaves too few, it returns `None`.
    """
    height, width = (side - side % scale for side in image.shape[:2])
    if min(height, width) < 2 * border + WINDOW:
        return None
    image = image[:height, :width]
    source = imresize(image, (height // scale, width // scale))
    prediction = upscale(source, (height, width))
    inner = np.s_[border : height - border, border : width - border]
    answers = {"": prediction, "_bicubic": imresize(source, (height, width)) / 255}
    scores = {
        measure.__name__ + suffix: measure(answer[inner], image[inner] / 255, luma=luma)
        for measure in (psnr, ssim)
        for suffix, answer in answers.items()
    }
    return scores, prediction
