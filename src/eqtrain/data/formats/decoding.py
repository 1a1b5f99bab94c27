"""Reading an image file as the picture that a viewer would show."""

import contextlib
import errno
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt
from PIL import ExifTags, Image, UnidentifiedImageError

from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.data import pixels
from eqtrain.data.formats import deep_colour, jpeg
from eqtrain.data.options import require_channels

MAX_PIXELS = 160_000_000

# Pillow knows more formats, but runs other programs for some of them (Ghostscript for EPS).
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_DEEP_GREY_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")
# The errors that are the file's own fault. Others, such as too many open files, are temporary, and
# must not get an image replaced: that would make two runs on the same data differ.
_PERMANENT_ERRNOS = (None, errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)
# The transposition that undoes each EXIF orientation.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class UnreadableImage(InputError):
    """An image file is missing, damaged or too large."""


@typechecked
def read_image(
    path: PathLike, channels: int | None = 3, *, dtype: Any = np.uint8, keep_alpha: bool = False
) -> UInt[np.ndarray, "height width channels"]:
    """Reads an image upright, and over white where it is transparent.

    The content decides the format, not the suffix. Palette, 1-bit and CMYK images are converted,
    and 16 bits are scaled to 8. Of several frames, the first is read.

    Args:
        path: A JPEG, PNG, WebP, TIFF, BMP, GIF, Netpbm, JPEG 2000 or AVIF file.
        channels: 1 for grey, 3 for RGB, or `None` for whichever of them the file is.
        dtype: `np.uint8`, or `np.uint16` to keep 16 bits. White is its largest value.
        keep_alpha: Whether transparency becomes one more channel instead. It has 8 bits.

    Raises:
        InputError: The file is missing, truncated, no image, or too large. The message names it.
    """
    require_channels(channels)
    if np.dtype(dtype) not in (np.uint8, np.uint16):
        raise InputError(f"dtype is uint8 or uint16, not {np.dtype(dtype)}.")
    if keep_alpha:
        with _opened(path) as image:
            if image.has_transparency_data and image.mode not in _DEEP_GREY_MODES:
                is_grey = _is_grey(image) if channels is None else channels == 1
                mode = "LA" if is_grey else "RGBA"
                return _from_8_bits(np.array(_upright(image).convert("RGBA").convert(mode)), dtype)
    return decode(path, channels, np.dtype(dtype))


def decode(
    path: PathLike,
    channels: int | None,
    dtype: Any = np.uint8,
    pixel_range: tuple[float, float] | None = None,
) -> UInt[np.ndarray, "height width channels"]:
    """`read_image` without its run-time type checks, which are too slow for every example."""
    if pixel_range is not None:
        with _opened(path) as image:
            return _stretched(image, channels, pixel_range, dtype)
    plain = jpeg.read_plain(path)
    if plain is not None:
        return _opaque_to_array(plain, channels or len(plain.getbands()), dtype)
    with _opened(path) as image:
        if dtype == np.uint16 and deep_colour.raw_mode(image) in deep_colour.SUPPORTED:
            samples = _read_byte(path, low=False) << 8 | _read_byte(path, low=True)
            return pixels.to_channels(samples, channels)
        return to_array(image, channels, dtype)


def decode_bytes(
    data: bytes, name: str, channels: int | None, pixel_range: tuple[float, float] | None = None
) -> UInt[np.ndarray, "height width channels"]:
    """`decode` for the contents of a file, which errors call `name`."""
    with _opened(name, data) as image:
        if pixel_range is not None:
            return _stretched(image, channels, pixel_range, np.uint8)
        return to_array(image, channels)


def is_grey_bytes(data: bytes, name: str) -> bool:
    with _opened(name, data) as image:
        return _is_grey(image)


def _stretched(
    image: Image.Image, channels: int | None, pixel_range: tuple[float, float], dtype: Any
) -> UInt[np.ndarray, "height width channels"]:
    is_deep = image.mode in _DEEP_GREY_MODES
    values = np.array(_upright(image))[..., None] if is_deep else to_array(image, channels)
    return pixels.to_channels(pixels.quantize(values, *pixel_range, dtype), channels)


def is_grey_file(path: PathLike) -> bool:
    with _opened(path) as image:
        return _is_grey(image)


def to_array(
    image: Image.Image, channels: int | None, dtype: Any = np.uint8
) -> UInt[np.ndarray, "height width channels"]:
    """A Pillow image of any mode, as `read_image` returns it."""
    channels = channels or (1 if _is_grey(image) else 3)
    image = _upright(image)
    if image.mode in _DEEP_GREY_MODES:
        return pixels.to_channels(_deep_grey_to_array(image, dtype), channels)
    if image.has_transparency_data:
        return _from_8_bits(pixels.to_channels(np.array(image.convert("RGBA")), channels), dtype)
    return _opaque_to_array(image, channels, dtype)


def _opaque_to_array(
    image: Image.Image, channels: int, dtype: Any
) -> UInt[np.ndarray, "height width channels"]:
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    mode = "L" if channels == 1 else "RGB"
    # Unlike `bytes`, a `bytearray` gives a writable array.
    data = bytearray((image if image.mode == mode else image.convert(mode)).tobytes())
    return _from_8_bits(np.ndarray((image.height, image.width, channels), np.uint8, data), dtype)


def _from_8_bits(array: UInt[np.ndarray, "*shape"], dtype: Any) -> UInt[np.ndarray, "*shape"]:
    """8-bit values as `dtype`. For uint16, the factor 257 takes 255 to 65535."""
    return array if dtype == np.uint8 else array * np.uint16(257)


@contextlib.contextmanager
def _opened(path: PathLike, data: bytes | None = None) -> Iterator[Image.Image]:
    """Opens an image without loading it. Errors inside the block become ones that name the file."""
    try:
        # Given a path, Pillow maps raw TIFFs into memory, and then scrambles the rotated ones.
        with (
            Path(path).open("rb") if data is None else io.BytesIO(data) as file,
            Image.open(file, formats=_available_formats()) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise all kinds of errors on damaged files.
        if isinstance(error, OSError) and error.errno not in _PERMANENT_ERRNOS:
            raise InputError(f"Could not read {path}: {error.strerror}. Try again.") from error
        raise UnreadableImage(f"Could not read the image {path}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    """The cause of `error` and what to do about it, as the end of a message."""
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it is too large. The limit is {MAX_PIXELS:,} pixels; cut it into tiles."
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, or none of {', '.join(_available_formats())}. Replace or remove it."
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"{cause.rstrip('.')}. Replace or remove it."


@functools.cache
def _available_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _is_grey(image: Image.Image) -> bool:
    """Whether the header says grey. No pixel is read."""
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    # Pillow opens 16-bit grey with alpha as RGBA, so only its raw mode shows that it is grey.
    return (
        image.mode in ("1", "L", "LA", "La", *_DEEP_GREY_MODES)
        or deep_colour.raw_mode(image) == "LA;16B"
    )


def _upright(image: Image.Image) -> Image.Image:
    """`image`, loaded, and rotated or flipped as its EXIF orientation says."""
    image.load()  # Loading turns a TIFF upright and removes its tag, so it must come first.
    # `ImageOps.exif_transpose` would also rewrite the other tags, and fail on invalid ones.
    transposition = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.transpose(Image.Transpose[transposition]) if transposition else image


def _deep_grey_to_array(image: Image.Image, dtype: Any) -> UInt[np.ndarray, "height width 1"]:
    """Scales grey of more than 8 bits, which Pillow's `convert` would clip."""
    values = np.array(image)[..., None]
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise InputError(
            f"its values run from {values.min()} to {values.max()}, outside 0 to {white}, "
            "so black and white are unknown. Save it with 8 or 16 bits."
        )
    if image.info.get("transparency") is not None:  # One grey level may stand for transparent.
        values[values == image.info["transparency"]] = white
    return pixels.quantize(values, 0, white, dtype)


def _read_byte(path: PathLike, *, low: bool) -> UInt[np.ndarray, "height width channels"]:
    """The low or the high byte of each sample of a 16-bit colour image, as uint16."""
    with _opened(path) as image:
        channels = deep_colour.select_byte(image, low=low)
        return np.array(_upright(image), np.uint16)[..., channels]
