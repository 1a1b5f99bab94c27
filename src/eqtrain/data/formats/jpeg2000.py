"""JPEG 2000 files of other depths than 8 bits.

Pillow shifts every sample to 8 or 16 bits. In deep colour and 9-bit grey, white then overflows to
black, and below 8 bits it turns grey. imagecodecs decodes those files instead.
"""

import os
import struct
from typing import IO, NamedTuple

import numpy as np

from eqtrain.data.formats import pillow, samples
from eqtrain.data.formats.samples import Samples, UnreadableImage

_CODESTREAM = b"\xff\x4f\xff\x51"
SIGNATURES = (_CODESTREAM, b"\0\0\0\x0cjP  ")

is_grey, read_profile = pillow.is_grey, pillow.read_profile


class _Band(NamedTuple):
    bits: int
    signed: bool


def is_unusual(file: IO[bytes], *, exact: bool) -> bool:
    """Whether `pillow` alone would not read the file right, or if `exact`, not in its own units."""
    bands = _read_bands(file)
    return exact if _is_deep_grey(file, bands) else any(band.bits != 8 for band in bands)


def read(file: IO[bytes]) -> Samples:
    bands = _read_bands(file)
    if len(set(bands)) > 1:
        raise UnreadableImage("its bands differ in depth or sign. Save them all alike.")
    bits, signed = bands[0]
    low = -(2 ** (bits - 1)) if signed else 0
    high = low + 2**bits - 1
    if _is_deep_grey(file, bands):
        return Samples((pillow.read(file).values >> 16 - bits).astype(np.int32) + low, low, high)
    is_cmyk = pillow.open_image(file).mode == "CMYK"
    imagecodecs = samples.import_decoder("imagecodecs", extra="images")
    file.seek(0)
    values = np.atleast_3d(imagecodecs.jpeg2k_decode(file.read(), planar=False))
    if values.shape[-1] > len(bands):  # The bands were indices into a palette.
        low, high = 0, np.iinfo(values.dtype).max
    if is_cmyk or values.shape[-1] in (1, 3):
        return Samples(values, low, high, inverted=is_cmyk)
    opacity = (values[..., -1:].astype(np.float64) - low) / (high - low)
    return Samples(values[..., :-1], low, high, opacity=opacity)


def _is_deep_grey(file: IO[bytes], bands: list[_Band]) -> bool:
    """Whether Pillow holds the image in 16 bits, and so loses nothing."""
    return bands[0].bits <= 16 and pillow.open_image(file).mode == "I;16"


def _read_bands(file: IO[bytes]) -> list[_Band]:
    """The depth of each band, which neither library reports, from the codestream's header."""
    file.seek(0)
    while not (start := file.read(8)).startswith(_CODESTREAM):
        length, kind = struct.unpack(">I4s", start)
        if length == 1:  # The box is so long that its length follows, in eight more bytes.
            length = struct.unpack(">Q", file.read(8))[0] - 8
        if kind != b"jp2c":
            if length < 8:
                raise ValueError("it is damaged")
            file.seek(length - 8, os.SEEK_CUR)
    right, bottom, left, top, count = struct.unpack(">4I16xH", file.read(34))
    if (right - left) * (bottom - top) > samples.MAX_PIXELS:
        raise samples.too_large()
    if count > 4:
        raise samples.too_many_bands(count)
    return [_Band((code & 0x7F) + 1, code > 0x7F) for code in file.read(3 * count)[::3]]
