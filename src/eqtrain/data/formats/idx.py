"""IDX, the format of MNIST and its relatives, gzipped or not."""

import functools
import re
import struct
from pathlib import Path
from typing import IO

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.data.formats import stored

_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_ENDING = re.compile(r"([-._]idx\d*([-._][a-z]+)?|[-._]ubyte)(\.gz)?$", re.IGNORECASE)


def stem(path: Path) -> str | None:
    """`train-images` for `train-images-idx3-ubyte.gz`, or `None` for a name of another kind."""
    ending = _ENDING.search(path.name)
    return path.name[: ending.start()] if ending else None


def has_signature(start: bytes) -> bool:
    """Whether a file starts as IDX does: two zero bytes, a type code, and the number of axes."""
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _DTYPES and start[3] > 0


def open_idx(path: Path) -> stored.StoredArray:
    size = path.stat().st_size
    opener = functools.partial(stored.open_maybe_gzipped, path.absolute())
    with opener() as file:
        header = _read_header(path, file)
    if stored.is_gzipped(path):
        header.require_room(str(path), size * stored.MAX_INFLATION)
        return stored.compressed(str(path), opener, header)
    header.require_exact_size(str(path), size)
    return stored.uncompressed(str(path), path, header)


def _read_header(path: Path, file: IO[bytes]) -> stored.Header:
    magic = file.read(4)
    if has_signature(magic) and magic[3] <= 32:
        rank = magic[3]
        sizes = file.read(4 * rank)
        if len(sizes) == 4 * rank:
            shape = struct.unpack(f">{rank}I", sizes)
            return stored.Header(4 + 4 * rank, shape, np.dtype(_DTYPES[magic[2]]))
    raise InputError(f"{path} does not begin with an IDX header. Copy or download it again.")
