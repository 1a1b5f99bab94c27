"""The TIFF files that Pillow misreads or does not know, which tifffile decodes instead.

The tags alone choose the library, so a file gives the same pixels whatever else is installed.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from jaxtyping import Shaped
from PIL import Image, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from eqtrain.data.formats import pillow, samples
from eqtrain.data.formats.samples import Samples, UnreadableImage

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_IMAGE_DEPTH = 32997  # The tag for the number of slices in a page that is a volume.
# The values of the tags PhotometricInterpretation, ExtraSamples and SampleFormat.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PREMULTIPLIED, _ALPHA = 1, 2
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_COLOUR_BANDS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
# Old and new JPEG, and its variants in slide scanners and DNG. Their decoders return RGB.
_JPEG = (6, 7, 33007, 34892)
# None, fax, LZW, JPEG, Deflate, PackBits, ThunderScan, LZMA and Zstandard.
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32809, 32946, 34925, 50000)


def is_unusual(file: IO[bytes], *, exact: bool, own_units: bool) -> bool:
    """Whether `pillow` alone would not read the file right.

    Args:
        file: A TIFF file.
        exact: Whether more than 8 bits are wanted.
        own_units: Whether the stored numbers are wanted, also of CMYK and premultiplied alpha.
    """
    tags = _read_tags(file)
    if tags is None:
        return True
    if not {Tag.ImageWidth, Tag.ImageLength} <= tags.keys():
        return False  # It is damaged, which Pillow can report without an extra.
    bits, photometric = _first(tags, Tag.BitsPerSample), tags.get(Tag.PhotometricInterpretation)
    image = _open_in_pillow(file, tags)
    return (
        image is None
        or bits == 12
        or (bits == 8 and _first(tags, Tag.SampleFormat) == _SIGNED)
        or (bits > 8 and photometric == _WHITE_IS_ZERO)
        or (exact and image.mode in ("RGB", "RGBA") and bits > 8 and _has_planes(tags))
        or (own_units and bits > 8 and not pillow.is_deep(image))
        or (own_units and bits == 32)  # Pillow takes unsigned ones for signed.
    )


def is_grey(file: IO[bytes]) -> bool:
    if _plain_grey_tags(file):
        return True
    with _first_page(file) as page:
        if page.photometric == _PALETTE:
            return bool((page.colormap == page.colormap[0]).all())
        return _COLOUR_BANDS[page.photometric] == 1


def read_profile(file: IO[bytes]) -> bytes | None:
    if tags := _read_tags(file):
        return tags.get(Tag.InterColorProfile)
    with _first_page(file) as page:
        return page.iccprofile


def read(file: IO[bytes]) -> Samples:
    if tags := _plain_grey_tags(file):
        return _reinterpreted(pillow.read(file), tags)
    with _first_page(file) as page:
        # The axes are planes, depth, height, width, and the bands that share a plane.
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        bands = np.moveaxis(stored, 0, -1).reshape(*stored.shape[1:3], -1)
        return _interpret(page, _upright(bands, page.tags.valueof(Tag.Orientation, 1)))


def _read_tags(file: IO[bytes]) -> Mapping[int, Any] | None:
    """The tags of the first page, or `None` for a big-endian BigTIFF, which Pillow cannot parse."""
    file.seek(0)
    header = file.read(16)
    if header.startswith(b"MM\0+"):
        return None
    tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if header[2] == ord("+") else 8])
    file.seek(tags.next)
    tags.load(file)
    return tags


def _first(tags: Mapping[int, Any], tag: int) -> int:
    """The first band's value of a tag whose default is 1."""
    return tags.get(tag, (1,))[0]


def _has_planes(tags: Mapping[int, Any]) -> bool:
    return tags.get(Tag.PlanarConfiguration) == 2


def _open_in_pillow(file: IO[bytes], tags: Mapping[int, Any]) -> Image.Image | None:
    """The image, if Pillow unpacks its samples faithfully."""
    with contextlib.suppress(UnidentifiedImageError):
        return None if _misleads_pillow(tags) else pillow.open_image(file)
    return None


def _misleads_pillow(tags: Mapping[int, Any]) -> bool:
    """Whether Pillow may accept this layout, and then fail, drop bands, or return other numbers."""
    bits, bands = _first(tags, Tag.BitsPerSample), tags.get(Tag.SamplesPerPixel, 1)
    photometric, compression = tags.get(Tag.PhotometricInterpretation), tags.get(Tag.Compression, 1)
    extras = tags.get(Tag.ExtraSamples, ())
    is_big_endian = getattr(tags, "prefix", None) == b"MM"
    if compression not in _PILLOW_COMPRESSIONS or (compression in _JPEG and bits != 8):
        return True
    if bands > 6 or tags.get(_IMAGE_DEPTH, 1) > 1 or 0 in tags.get(Tag.TileOffsets, ()):
        return True
    if photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) and bands > 1:
        return bands > 2 or bits != 8 or _PREMULTIPLIED in extras or _has_planes(tags)
    if compression != 1:
        # libtiff has put the bytes in the machine's order, and Pillow swaps them once more.
        return is_big_endian and bits > 8 and _first(tags, Tag.SampleFormat) != _UNSIGNED
    if not _has_planes(tags):
        return False
    # Pillow copies an uncompressed plane as it is, whatever the other tags say.
    is_native = bits == 8 or (bands == 1 and (bits == 1 or (bits == 32 and not is_big_endian)))
    return not (
        is_native
        and photometric in (_BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK)
        and (not any(extras) or extras == (_ALPHA,))
        and tags.get(Tag.FillOrder, 1) == 1
    )


def _plain_grey_tags(file: IO[bytes]) -> Mapping[int, Any] | None:
    """The tags, if the file has one band that Pillow unpacks right and only misunderstands."""
    tags = _read_tags(file)
    is_plain = tags and tags.get(Tag.SamplesPerPixel, 1) == 1 and _open_in_pillow(file, tags)
    return tags if is_plain else None


def _reinterpreted(grey: Samples, tags: Mapping[int, Any]) -> Samples:
    """Gives Pillow's samples the sign, the depth and the sense that the tags declare."""
    bits, kind = _first(tags, Tag.BitsPerSample), _first(tags, Tag.SampleFormat)
    letter = {_UNSIGNED: "u", _SIGNED: "i", _FLOAT: "f"}[kind]
    values = grey.values.astype(f"{letter}{math.ceil(bits / 8)}")
    inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Samples(values, 0, _white(values.dtype, bits), inverted)


def _white(dtype: np.dtype, bits: int) -> int:
    """Integers of more than 16 bits mostly hold counts, and are taken to stay within 16."""
    return 1 if dtype.kind == "f" else 2 ** min(bits, 16) - 1


@contextlib.contextmanager
def _first_page(file: IO[bytes]) -> Iterator[Any]:
    """tifffile's first page, once its tags show a picture of a size that may be read."""
    tifffile = samples.import_decoder("tifffile", extra="images")
    samples.import_decoder("imagecodecs", extra="images")
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        _require_picture(page)
        area = page.imagedepth * page.imagelength * page.imagewidth
        tile = page.tiledepth * page.tilelength * page.tilewidth
        if max(area, tile) * max(page.samplesperpixel / 4, 1) > samples.MAX_PIXELS:
            raise samples.too_large()
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise UnreadableImage(
                f"its compression, {_name(page.compression)}, is not read. Save it with Deflate."
            )
        yield page


def _require_picture(page: Any) -> None:
    if page.dtype is None or page.dtype.kind == "c":
        raise UnreadableImage(
            f"its samples, {_name(page.sampleformat)} of {page.bitspersample} bits, are not "
            "read. Save it with unsigned integers or floats."
        )
    colours = _COLOUR_BANDS.get(page.photometric)
    is_plain_ycbcr = page.bitspersample == 8 and not page.is_subsampled
    if colours is None or (
        page.photometric == _YCBCR and not (page.compression in _JPEG or is_plain_ycbcr)
    ):
        raise UnreadableImage(
            f"its colours are stored as {_name(page.photometric)}, which is not read in this "
            "layout. Save it as grey or RGB."
        )
    bands = page.samplesperpixel
    if bands < colours or (colours == 1 and bands > 1 + (_alpha_band(page) is not None)):
        raise samples.too_many_bands(bands)


def _name(code: Any) -> str:
    return getattr(code, "name", str(code))


def _alpha_band(page: Any) -> int | None:
    """Which of the extra bands is the opacity, if any."""
    kinds = enumerate(page.extrasamples)
    return next((index for index, kind in kinds if kind in (_PREMULTIPLIED, _ALPHA)), None)


def _interpret(page: Any, bands: Shaped[np.ndarray, "height width bands"]) -> Samples:
    bands = bands.astype(np.uint8) if bands.dtype == bool else bands
    # tifffile stretches bands of unequal depth, such as 5, 6 and 5 bits, over their type.
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * bands.itemsize
    colours, white = _COLOUR_BANDS[page.photometric], _white(bands.dtype, bits)
    values, high = bands[..., :colours], white
    if page.photometric == _PALETTE:
        is_grey = (page.colormap == page.colormap[0]).all()
        values, high = page.colormap[: 1 if is_grey else 3].T[values[..., 0]], 65535
    elif page.photometric == _YCBCR and (page.compression not in _JPEG or page.planarconfig == 2):
        planes = [Image.fromarray(plane) for plane in np.moveaxis(values, -1, 0)]
        values = np.array(Image.merge("YCbCr", planes).convert("RGB"))
    image = Samples(values, 0, high, inverted=page.photometric in (_WHITE_IS_ZERO, _CMYK))
    if (extra := _alpha_band(page)) is None:
        return image
    return dataclasses.replace(
        image,
        opacity=bands[..., colours + extra, None] / white,
        premultiplied=page.extrasamples[extra] == _PREMULTIPLIED,
    )


def _upright(
    bands: Shaped[np.ndarray, "rows columns bands"], orientation: int
) -> Shaped[np.ndarray, "height width bands"]:
    bands = bands.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else bands
    bands = bands[::-1] if orientation in (3, 4, 7, 8) else bands
    return bands[:, ::-1] if orientation in (2, 3, 6, 7) else bands
