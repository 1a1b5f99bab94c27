"""Turning what Pillow decodes into arrays. That covers all files but the unusual deep ones."""

import functools
from typing import IO, Any

import numpy as np
from jaxtyping import UInt
from PIL import ExifTags, Image

from eqtrain.data import pixels
from eqtrain.data.formats import deep_colour
from eqtrain.data.formats.samples import MAX_PIXELS, Samples, UnreadableImage, too_large

# Pillow knows more formats, but runs other programs for some of them (Ghostscript for EPS).
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_DEEP_GREY_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")
# The distance between two levels of a grey PNG with 2 or 4 bits, on a scale of 0 to 255.
_GREY_STEPS = {"L;2": 85, "L;4": 17}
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


@functools.cache
def available_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def open_image(file: IO[bytes]) -> Image.Image:
    """Reads the header. It takes no path, since Pillow then scrambles rotated raw TIFFs."""
    image = Image.open(file, formats=available_formats())
    if image.width * image.height > MAX_PIXELS:
        raise too_large()
    if "transparency" in image.info and (step := _GREY_STEPS.get(deep_colour.raw_mode(image))):
        # Pillow stretches the pixels to 8 bits, but not the level that stands for transparent.
        image.info["transparency"] *= step if image.info["transparency"] * step <= 255 else 1
    return image


def require_one_page(file: IO[bytes]) -> None:
    """Refuses a TIFF stack. A smaller page is a preview, and one that is marked so is a mask."""
    try:
        image = open_image(file)
        size = image.size
        image.seek(1)
        is_stack = (
            image.size == size and not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 5
        )
    except Exception:  # It has one page, or its reader will say what is wrong.
        return
    if is_stack:
        raise UnreadableImage(
            "it is a TIFF stack. Save each page that you need as a file of its own."
        )


def misses_key(image: Image.Image) -> bool:
    """Whether Pillow by itself would miss the colour that stands for transparent."""
    layout = deep_colour.raw_mode(image)
    return "transparency" in image.info and layout in (*_GREY_STEPS, "RGB;16B")


def is_grey(file: IO[bytes]) -> bool:
    return is_grey_image(open_image(file))


def read_profile(file: IO[bytes]) -> bytes | None:
    return open_image(file).info.get("icc_profile")


def is_deep(image: Image.Image) -> bool:
    """Whether `read` gives more than 8 bits of an image that is not loaded yet."""
    return image.mode in _DEEP_GREY_MODES or deep_colour.raw_mode(image) in deep_colour.SUPPORTED


def loses_bits(file: IO[bytes]) -> bool:
    """Whether the file has more than the 8 bits that `read` gives."""
    file.seek(0)
    header = file.read(2**16)
    return deep_colour.is_cut_to_8_bits(open_image(file), header)


def needs_samples(image: Image.Image, exact: bool) -> bool:
    """Whether `to_array` would lose bits that are wanted, or that tell what is transparent."""
    return (exact or "transparency" in image.info) and is_deep(image)


def read(file: IO[bytes]) -> Samples:
    image = open_image(file)
    if deep_colour.raw_mode(image) in deep_colour.SUPPORTED:
        values = _read_byte(file, low=False) << 8 | _read_byte(file, low=True)
        if values.shape[-1] in (2, 4):
            return Samples(values[..., :-1], 0, 65535, opacity=values[..., -1:] / 65535)
        return Samples(values, 0, 65535, opacity=_keyed_opacity(image, values))
    return to_samples(image)


def to_samples(image: Image.Image) -> Samples:
    """The numbers in a Pillow image of any mode."""
    if image.mode in _DEEP_GREY_MODES:
        return _deep_grey(_upright(image))
    if image.has_transparency_data:
        values = with_alpha(image, None, np.uint8)
        return Samples(values[..., :-1], 0, 255, opacity=values[..., -1:] / 255)
    return Samples(to_array(image, None), 0, 255)


def to_array(
    image: Image.Image,
    channels: int | None,
    dtype: Any = np.uint8,
    pixel_range: tuple[float, float] | None = None,
) -> UInt[np.ndarray, "height width channels"]:
    """A Pillow image of any mode, as `read_image` returns it."""
    if pixel_range is not None:
        return to_samples(image).to_pixels(channels, dtype, pixel_range)
    channels = channels or (1 if is_grey_image(image) else 3)
    image = _upright(image)
    if image.mode in _DEEP_GREY_MODES:
        return _deep_grey(image).to_pixels(channels, dtype)
    if image.has_transparency_data:
        return _from_8_bits(pixels.to_channels(np.array(image.convert("RGBA")), channels), dtype)
    return opaque_to_array(image, channels, dtype)


def with_alpha(
    image: Image.Image, channels: int | None, dtype: Any
) -> UInt[np.ndarray, "height width channels"]:
    """An image of 8 bits, with its transparency as the last channel."""
    mode = "LA" if (is_grey_image(image) if channels is None else channels == 1) else "RGBA"
    return _from_8_bits(np.array(_upright(image).convert("RGBA").convert(mode)), dtype)


def opaque_to_array(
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


def is_grey_image(image: Image.Image) -> bool:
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


def _deep_grey(image: Image.Image) -> Samples:
    """Grey of more than 8 bits, which Pillow's `convert` would clip."""
    values = np.array(image)[..., None]
    white = 1 if image.mode == "F" else 65535
    return Samples(values, 0, white, opacity=_keyed_opacity(image, values))


def _keyed_opacity(image: Image.Image, values: np.ndarray) -> np.ndarray | None:
    """The opacity of an image in which one grey level or colour stands for transparent."""
    key = image.info.get("transparency")
    return None if key is None else (values != key).any(-1, keepdims=True).astype(np.float32)


def _read_byte(file: IO[bytes], *, low: bool) -> UInt[np.ndarray, "height width channels"]:
    """The low or the high byte of each sample of a 16-bit colour image, as uint16."""
    image = open_image(file)
    channels = deep_colour.select_byte(image, low=low)
    return np.array(_upright(image), np.uint16)[..., channels]
