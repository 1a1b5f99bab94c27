"""Inferring how an array stores images: where the channels are, and which value is white."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Shaped, UInt8

from eqtrain._base.errors import InputError
from eqtrain.data import pixels
from eqtrain.data.options import NeedsOption


@dataclasses.dataclass(frozen=True)
class Convention:
    """Turns a batch of images as they are stored into uint8, grey or RGB, with channels last."""

    channels_first: bool
    black: float
    white: float

    def fits(self, images: Shaped[np.ndarray, "..."]) -> bool:
        """Whether all values lie between black and white, within the tolerance."""
        if images.dtype == np.uint8 and (self.black, self.white) == (0, 255):
            return True
        return pixels.is_within(float(images.min()), float(images.max()), self.black, self.white)

    def apply(
        self, images: Shaped[np.ndarray, "batch ..."], name: Callable[[int], str]
    ) -> UInt8[np.ndarray, "batch height width channels"]:
        """Converts `images`. If one is out of range, the error calls it `name(row)`."""
        if not self.fits(images):
            row = next(row for row, image in enumerate(images) if not self.fits(image))
            raise NeedsOption(
                f"The values of {name(row)} run from {images[row].min()} to {images[row].max()}, "
                f"but the images are read as {self.black:g} to {self.white:g}. "
                "Mend it, or set pixel_range.",
                "pixel_range",
            )
        if images.ndim == 3:
            images = images[..., None]
        elif self.channels_first:
            images = np.moveaxis(images, 1, -1)
        images = pixels.to_channels(pixels.quantize(images, self.black, self.white), None)
        return np.ascontiguousarray(images)


def has_channels_first(origin: str, shape: tuple[int, ...], stated: bool | None) -> bool:
    """Whether an image of `shape` is (C, H, W). `stated` is the user's `channels_first`."""
    if len(shape) == 2 and 0 not in shape:
        if stated is None and shape[1] in (3, 4):
            raise InputError(
                f"{origin} could be one colour image, or grey images of the size {shape}. "
                "Give it four axes: (examples, height, width, channels)."
            )
        return False
    has_three_axes = len(shape) == 3 and 0 not in shape
    could_be_first = has_three_axes and shape[0] <= 4
    could_be_last = has_three_axes and shape[-1] <= 4
    if stated is None and could_be_first and could_be_last:
        raise NeedsOption(
            f"The images of {origin} have the shape {shape}, so their channels could be first or "
            "last. Say which with channels_first.",
            "channels_first",
        )
    is_first = could_be_first if stated is None else stated
    if not (could_be_first if is_first else could_be_last):
        raise InputError(
            f"The rows of {origin} have the shape {shape}, which is no image's: that is (height, "
            "width), with up to 4 channels before or after. Reshape the array."
        )
    return is_first


def infer_range(origin: str, sample: Shaped[np.ndarray, "..."]) -> tuple[float, float]:
    """The values of black and white, if `sample` leaves no doubt about them."""
    low, high = float(sample.min()), float(sample.max())
    if sample.dtype == np.uint8:
        return 0, 255
    # The first range that holds the values is chosen, provided that they use enough of it.
    # Otherwise standardised images, or ones from 0 to 16, would be read as very dark ones.
    evidence = {
        (0, 1): True,
        (-1, 1): low < -0.5,
        (0, 255): high > 63,
        (0, 65535): sample.dtype == np.uint16 and high > 255,
    }
    for (black, white), is_evident in evidence.items():
        if is_evident and Convention(False, black, white).fits(sample):
            return black, white
    raise NeedsOption(
        f"The values of {origin} run from {low:g} to {high:g}, so black and white are unknown. "
        "Save the images as uint8 or as floats from 0 to 1, or set pixel_range.",
        "pixel_range",
    )
