"""Reading the pixels of a packed store straight from the file, without h5py.

h5py holds a global lock, and has a fixed cost for each call that exceeds that of copying a small
image. Through h5py, the `loading` benchmark's batches take about 3 times as long at 64 × 64 pixels,
and 1.5 times at 256 × 256. So h5py is asked once where the chunks lie, and `os.preadv` reads them.
"""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from eqtrain.data.formats import hdf5, stored


class RawChunks:
    """An array of bytes, stored in uncompressed chunks of `length` bytes at `offsets` in a file.

    A memory map would also work, but every page ever read would count as the process's memory.
    """

    def __init__(self, path: Path, length: int, offsets: Int[np.ndarray, " chunks"]) -> None:
        self._path, self._length, self._offsets = path.absolute(), length, offsets
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return RawChunks, (self._path, self._length, self._offsets)

    def read_into(self, out: UInt8[np.ndarray, " size"], start: int) -> None:
        """Fills `out` with the array's bytes from `start` on, which may span several chunks."""
        with stored.reading(self._path):
            while len(out):
                chunk, within = divmod(start, self._length)
                piece, offset = out[: self._length - within], self._offsets.item(chunk) + within
                count = os.preadv(self._descriptor, [piece.data], offset)
                if count == 0:
                    raise EOFError("it is truncated")
                out, start = out[count:], start + count


def open_chunks(path: Path, name: str) -> RawChunks | None:
    """A direct reader of the array `name`, or `None` if it has to be read through h5py.

    That is so if the array is compressed, not chunked or incomplete, or if the system lacks
    `os.preadv`, as Windows does.
    """
    with stored.reading(path), hdf5.open_to_read(path) as file:
        dataset: Any = file[name]
        is_raw = dataset.chunks and dataset.id.get_create_plist().get_nfilters() == 0
        if not is_raw or file.userblock_size or not hasattr(os, "preadv"):
            return None
        (length,) = dataset.chunks
        found = []  # Where each chunk starts in the array, and where in the file.
        dataset.id.chunk_iter(lambda x: found.append((x.chunk_offset[0], x.byte_offset)))
        if [start for start, _ in found] != list(range(0, len(dataset), length)):
            return None
    return RawChunks(path, length, np.array([offset for _, offset in found], np.int64))
