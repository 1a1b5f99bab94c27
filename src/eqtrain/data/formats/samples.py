"""The numbers that an image file stores, and how they become pixels from black to white."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import Float, Real, UInt

from eqtrain._base.errors import EqtrainError, InputError, import_extra, warn
from eqtrain.data import pixels
from eqtrain.data.options import NeedsOption

MAX_PIXELS = 160_000_000


class UnreadableImage(InputError):
    """An image file is missing, damaged, too large, or holds something other than one picture."""

    avoided_by = "unreadable"
    """A command names its flag that ends in this."""


class UnknownRange(UnreadableImage, NeedsOption):
    """An image's values do not lie between its black and its white."""

    avoided_by = ""

    def __init__(self, message: str) -> None:
        NeedsOption.__init__(self, message, "pixel_range")


class MissingDecoder(InputError):
    """An image needs an extra. The file is not at fault, so it is never replaced or left out."""


def import_decoder(module: str, *, extra: str) -> ModuleType:
    try:
        return import_extra(module, extra=extra)
    except EqtrainError as error:
        raise MissingDecoder(str(error)) from error


def too_large() -> UnreadableImage:
    return UnreadableImage(
        f"it is too large. The limit is {MAX_PIXELS:,} pixels; cut it into tiles."
    )


def too_many_bands(count: int) -> UnreadableImage:
    return UnreadableImage(
        f"it has {count} bands, and does not say that they are red, green and blue. "
        "Save the bands that you need as a grey or an RGB image."
    )


@dataclasses.dataclass(frozen=True)
class Samples:
    """An upright image, in the units of its file.

    Attributes:
        values: Grey, RGB or CMYK.
        low: The value for none of a channel, which is black unless the image is `inverted`.
        high: The value for all of a channel.
        inverted: Whether higher values are darker.
        opacity: From 0 to 1, if the image has transparency.
        premultiplied: Whether the values have been multiplied by the opacity.
        window: The file's own mapping of the values to 0 to 1, in place of `low` and `high`.
        clips: Whether a `pixel_range` is a window, which values may exceed.
    """

    values: Real[np.ndarray, "height width channels"]
    low: float
    high: float
    inverted: bool = False
    opacity: Float[np.ndarray, "height width 1"] | None = None
    premultiplied: bool = False
    window: Callable[[np.ndarray], np.ndarray] | None = None
    clips: bool = False

    def to_pixels(
        self,
        channels: int | None,
        dtype: Any,
        pixel_range: tuple[float, float] | None = None,
        keep_alpha: bool = False,
    ) -> UInt[np.ndarray, "height width channels"]:
        """The image as `read_image` returns it."""
        if pixel_range and self._is_ordinary_beside(pixel_range):
            warn(
                "pixel_range, {:g} to {:g}, does not fit some images of 8 bits. "
                "Those are read as 0 to 255.".format(*pixel_range)
            )
            pixel_range = None
        self._require_in_range(pixel_range)
        values = self.values
        if self.premultiplied and self.opacity is not None:
            values = values / np.where(self.opacity > 0, self.opacity, 1)
        if values.dtype == np.uint16 and values.size > 2**16:
            # Converting each possible value once is several times as fast on a large scan.
            image = self._scale(np.arange(2**16), dtype, pixel_range)[self.values]
        else:
            image = self._scale(values, dtype, pixel_range)
        white = np.iinfo(dtype).max
        if self.inverted:
            image = white - image
        if image.shape[-1] == 4:  # What the inks leave of the light: each colour's, times black's.
            image = (image[..., :3] * (image[..., 3:] / white)).round().astype(dtype)
        if self.opacity is not None:
            alpha = pixels.quantize(self.opacity, 0, 1, dtype)
            if keep_alpha:
                return np.concatenate([pixels.to_channels(image, channels), alpha], axis=-1)
            image = np.concatenate([image, alpha], axis=-1)
        return np.ascontiguousarray(pixels.to_channels(image, channels))

    def _scale(
        self,
        values: Real[np.ndarray, "*shape"],
        dtype: Any,
        pixel_range: tuple[float, float] | None,
    ) -> UInt[np.ndarray, "*shape"]:
        if self.window and not pixel_range:
            return pixels.quantize(self.window(values), 0, 1, dtype)
        low, high = pixel_range or (self.low, self.high)
        return pixels.quantize(values, low, high, dtype)

    def _is_ordinary_beside(self, pixel_range: tuple[float, float]) -> bool:
        """Whether this has 8 bits, and the range is meant for other data.

        A model that was trained on deep images or on floats may well be shown a JPEG.
        """
        if self.values.dtype != np.uint8 or self.clips:
            return False
        least, most = int(self.values.min()), int(self.values.max())
        low, high = pixel_range
        return low < 0 or high >= 2**10 - 1 or not pixels.is_within(least, most, low, high)

    def _require_in_range(self, pixel_range: tuple[float, float] | None) -> None:
        least, most = self.values.min().item(), self.values.max().item()
        if not np.isfinite([least, most]).all():
            raise UnreadableImage("some of its values are NaN or infinite. Fill those in.")
        if self.clips and (pixel_range or self.window):
            return
        if pixel_range is None:
            if least < self.low or most > self.high:
                raise UnknownRange(
                    f"its values run from {least:g} to {most:g}, outside {self.low:g} to "
                    f"{self.high:g}, so black and white are unknown. Set pixel_range."
                )
            return
        low, high = pixel_range
        if not pixels.is_within(least, most, low, high):
            raise UnknownRange(
                f"its values run from {least:g} to {most:g}, but the images are read as "
                f"{low:g} to {high:g}. Mend it, or correct pixel_range."
            )
