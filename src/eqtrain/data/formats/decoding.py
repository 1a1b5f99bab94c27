"""Reading an image file as the picture that a viewer would show.

Pillow decodes most files. The modules `tiff`, `jpeg2000` and `dicom` take those that it cannot.
"""

import contextlib
import errno
import io
import struct
from collections.abc import Iterator
from types import ModuleType
from typing import IO, Any

import numpy as np
from jaxtyping import UInt, UInt8
from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from eqtrain._base.errors import EqtrainWarning, InputError, warn
from eqtrain._base.paths import local_path
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.data.formats import dicom, jpeg, jpeg2000, pillow, samples, tiff
from eqtrain.data.formats.pillow import to_array as to_array
from eqtrain.data.formats.samples import (
    MAX_PIXELS as MAX_PIXELS,
    MissingDecoder,
    Samples,
    UnreadableImage as UnreadableImage,
)
from eqtrain.data.options import Options

# The errors that are the file's own fault. Others, such as too many open files, are temporary, and
# must not get an image replaced: that would make two runs on the same data differ.
_PERMANENT_ERRNOS = (None, errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)


@typechecked
def read_image(
    path: PathLike,
    channels: int | None = 3,
    *,
    dtype: Any = np.uint8,
    keep_alpha: bool = False,
    pixel_range: tuple[float, float] | None = None,
) -> UInt[np.ndarray, "height width channels"]:
    """Reads an image file as `open_images` does: upright, and over white where it is transparent.

    Use it to give a trained model a single image. The content decides the format, not the suffix.
    Palette, 1-bit and CMYK images are converted, and those with more bits are scaled to `dtype`. Of
    an animation, the first frame is read. A stack of pages is refused.

    Args:
        path: A JPEG, PNG, WebP, TIFF, BMP, GIF, Netpbm, JPEG 2000, AVIF or DICOM file. DICOM needs
            the extra `dicom`, and unusual TIFF and JPEG 2000 files the extra `images`.
        channels: 1 for grey, 3 for RGB, or `None` for whichever of them the file is.
        dtype: `np.uint8`, `np.uint16` to keep 16 bits, or `None` for uint16 only if the file has
            more than 8. White is the type's largest value.
        keep_alpha: Whether transparency becomes one more channel instead.
        pixel_range: The values of black and white, in place of those that the file declares.

    Raises:
        InputError: The file is missing, truncated, no image, or too large. The message names it.

    >>> et.save_image("grey.png", np.full((4, 6), 200, np.uint8))
    >>> image = et.data.read_image("grey.png")
    >>> image.shape, image[0, 0].tolist()
    ((4, 6, 3), [200, 200, 200])

    See also: `et.save_image`, `et.data.read_profile`, `et.data.open_images`.
    """
    Options(channels=channels, pixel_range=pixel_range)  # It refuses invalid values.
    path = local_path(path)
    if dtype is None or np.dtype(dtype) == np.uint16:
        with _opened(path) as file:
            if _reader(file, exact=True) is pillow and pillow.loses_bits(file):
                warn(f"{path} is read with 8 bits, but has more. Convert it to PNG to keep them.")
    if dtype is None:
        return _read_at_own_depth(path, channels, pixel_range, keep_alpha)
    if np.dtype(dtype) not in (np.uint8, np.uint16):
        raise InputError(f"dtype is uint8 or uint16, not {np.dtype(dtype)}.")
    with _opened(path) as file:
        return _decode(file, channels, np.dtype(dtype), pixel_range, keep_alpha)


@typechecked
def read_profile(path: PathLike) -> bytes | None:
    """Returns the ICC colour profile in an image file, or `None` if it has none.

    `read_image` gives the stored values and applies no profile. So an image that you compute from
    those values needs the same profile to look right. Give it to `save_image` as `profile`.

    >>> from PIL import ImageCms
    >>> srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    >>> et.save_image("photo.png", np.zeros((4, 6, 3)), profile=srgb)
    >>> et.data.read_profile("photo.png") == srgb
    True

    See also: `et.data.read_image`, `et.save_image`.
    """
    with _opened(local_path(path)) as file:
        return _reader(file).read_profile(file) or None


def decode(
    path: PathLike,
    data: bytes | None = None,
    channels: int | None = None,
    pixel_range: tuple[float, float] | None = None,
) -> UInt8[np.ndarray, "height width channels"]:
    """`read_image` without its slow run-time type checks. With `data`, `path` is only a name."""
    if pixel_range is None and (plain := jpeg.read_plain(path, data)) is not None:
        return pillow.opaque_to_array(plain, channels or len(plain.getbands()), np.uint8)
    with _opened(path, data) as file:
        return _decode(file, channels, np.uint8, pixel_range)


def read_patient(path: PathLike, data: bytes | None = None) -> str:
    """Whose image a DICOM file says it is. For any other file, that is empty."""
    with _opened(path, data) as file:
        return dicom.read_patient(file) if dicom.is_dicom(file.read(dicom.HEADER_BYTES)) else ""


def is_grey(path: PathLike, data: bytes | None = None) -> bool:
    with _opened(path, data) as file:
        return _reader(file).is_grey(file)


def is_unusual(path: PathLike) -> bool:
    """Whether the header shows a file that Pillow alone would misread or refuse."""
    with _opened(path) as file:
        return _reader(file) is not pillow or pillow.misses_key(pillow.open_image(file))


def read_deep(path: PathLike, data: bytes | None = None) -> Samples | None:
    """The samples of a file, or `None` if its header shows an ordinary one of 8 bits."""
    with _opened(path, data) as file:
        reader = _reader(file, exact=True, own_units=True)
        is_shallow = reader is pillow and not pillow.is_deep(pillow.open_image(file))
        return None if is_shallow else reader.read(file)


def _read_at_own_depth(
    path: PathLike, channels: int | None, pixel_range: tuple[float, float] | None, keep_alpha: bool
) -> UInt[np.ndarray, "height width channels"]:
    deep = missing = None
    try:
        deep = read_deep(path)
    except MissingDecoder as error:  # Pillow alone may still get 8 of the bits.
        missing = error.__cause__
    with _opened(path) as file:
        if deep is not None and deep.values.itemsize > 1:
            return deep.to_pixels(channels, np.uint16, pixel_range, keep_alpha)
        image = _decode(file, channels, np.uint8, pixel_range, keep_alpha)
    if missing:
        warn(f"{path} is read with 8 bits, but has more. {missing}")
    return image


def _decode(
    file: IO[bytes],
    channels: int | None,
    dtype: Any,
    pixel_range: tuple[float, float] | None,
    keep_alpha: bool = False,
) -> UInt[np.ndarray, "height width channels"]:
    exact = pixel_range is not None or dtype == np.uint16
    reader = _reader(file, exact=exact, own_units=pixel_range is not None)
    file.seek(0)
    if reader is not dicom and file.read(4).startswith(tiff.SIGNATURES):
        pillow.require_one_page(file)
    if reader is pillow and pixel_range is None:
        image = pillow.open_image(file)
        if not pillow.needs_samples(image, exact):
            if keep_alpha and image.has_transparency_data:
                return pillow.with_alpha(image, channels, dtype)
            return to_array(image, channels, dtype)
    return reader.read(file).to_pixels(channels, dtype, pixel_range, keep_alpha)


def _reader(file: IO[bytes], *, exact: bool = False, own_units: bool = False) -> ModuleType:
    """The module that reads `file`. Each has `is_grey`, `read` and `read_profile` for it."""
    file.seek(0)
    header = file.read(dicom.HEADER_BYTES)
    if dicom.is_dicom(header):
        return dicom
    if header.startswith(tiff.SIGNATURES) and tiff.is_unusual(
        file, exact=exact, own_units=own_units
    ):
        return tiff
    if header.startswith(jpeg2000.SIGNATURES) and jpeg2000.is_unusual(file, exact=exact):
        return jpeg2000
    return pillow


@contextlib.contextmanager
def _opened(path: PathLike, data: bytes | None = None) -> Iterator[IO[bytes]]:
    """Opens a file, or its `data`. Errors inside the block become ones that name the file."""
    try:
        with open(path, "rb") if data is None else io.BytesIO(data) as file:  # noqa: PTH123 (faster)
            try:
                yield file
            except UnidentifiedImageError:
                file.seek(0)
                if file.read(3) == b"\xff\xd8\xff":
                    # `Image.open` hides why it gave up on a JPEG file, such as that it has 12 bits.
                    file.seek(0)
                    JpegImagePlugin.JpegImageFile(file)
                raise
    except (MemoryError, EqtrainWarning):
        raise
    except (UnreadableImage, MissingDecoder) as error:
        raise type(error)(f"Could not read the image {path}: {error}") from error
    except Exception as error:  # The parsers raise all kinds of errors on damaged files.
        if isinstance(error, OSError) and error.errno not in _PERMANENT_ERRNOS:
            raise InputError(f"Could not read {path}: {error.strerror}. Try again.") from error
        raise UnreadableImage(f"Could not read the image {path}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    """The cause of `error` and what to do about it, as the end of a message."""
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return str(samples.too_large())
    if isinstance(error, UnidentifiedImageError):
        formats = ", ".join((*pillow.available_formats(), "DICOM"))
        return f"it is damaged, or none of {formats}. Replace or remove it."
    if isinstance(error, struct.error):
        return "it is truncated. Replace or remove it."
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"{cause.rstrip('.')}. Replace or remove it."
