"""A fast path for small JPEG files that have no metadata.

`Image.open` parses the header in Python. That takes longer than decoding a thumbnail, and holds the
GIL, so the loader's other threads wait. Pillow's decoder needs only the size and the number of
channels, which this module reads itself. Through `Image.open`, the `loading` benchmark's batches
take about 1.8 times as long at 64 × 64 pixels, and 1.2 times at 256 × 256.
"""

import contextlib
import io
import struct

from PIL import Image

from eqtrain._base.types import PathLike

_MAX_BYTES = 2**16
_MAX_PIXELS = 2**22
# The frame headers of baseline, extended and progressive JPEG.
_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
# JFIF, quantisation and Huffman tables, restart intervals and comments. Any other segment, such as
# EXIF or XMP, may rotate the picture or change its colours, and is left to `Image.open`.
_HARMLESS_MARKERS = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE)
_START_OF_SCAN = 0xFFDA


def read_plain(path: PathLike, data: bytes | None = None) -> Image.Image | None:
    """The decoded image, or `None` if the file is large, damaged, not a JPEG, or has metadata."""
    with (
        contextlib.suppress(OSError, ValueError, struct.error),
        io.FileIO(path) if data is None else io.BytesIO(data) as file,
    ):
        start = file.read(_MAX_BYTES)
        if len(start) < _MAX_BYTES and start.startswith(b"\xff\xd8"):
            bits, height, width, components = _read_frame_header(start)
            if bits == 8 and components in (1, 3) and 0 < height * width <= _MAX_PIXELS:
                mode = "L" if components == 1 else "RGB"
                return Image.frombytes(mode, (width, height), start, "jpeg", mode, "")
    return None


def _read_frame_header(data: bytes) -> tuple[int, ...]:
    """The bits per sample, height, width and number of channels of a JPEG file.

    Raises `ValueError` if a segment before the pixel data is not known to be harmless.
    """
    position, frame = 2, None
    while True:
        marker, length = struct.unpack_from(">HH", data, position)
        if marker == _START_OF_SCAN and frame:
            return frame
        if marker in _FRAME_MARKERS and not frame:
            frame = struct.unpack_from(">BHHB", data, position + 4)
        elif marker not in _HARMLESS_MARKERS or length < 2:
            raise ValueError("The file is not plain.")
        position += 2 + length
