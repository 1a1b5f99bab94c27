"""Arrays that stay in their files until rows of them are needed."""

import contextlib
import functools
import gzip
import math
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeAlias, cast
from zipfile import BadZipFile

import numpy as np
from jaxtyping import Int

from eqtrain._base import files
from eqtrain._base.errors import EqtrainError, InputError
from eqtrain.data.rows import take_rows

MAX_INFLATION = 1032
"""Deflate cannot shrink data by more than this factor."""

_IN_MEMORY = 2**26
_BLOCK_BYTES = 2**20

Opener: TypeAlias = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class StoredArray:
    """An array in a file, which reads rows only when it is indexed, from any thread.

    `origin` is what error messages call it. `connect()` opens the underlying array on first use. A
    pickle holds `connect` and not the data, so `connect` must be picklable.
    """

    _takes_index_arrays = True  # Tells `take_rows` to ask for a whole batch at once.

    def __init__(
        self, origin: str, shape: tuple[int, ...], dtype: np.dtype, connect: Callable[[], Any]
    ) -> None:
        self.origin, self.shape, self.dtype = origin, shape, dtype.newbyteorder("=")
        self._connect = connect
        self._array: Any = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredArray, (self.origin, self.shape, self.dtype, self._connect)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice | Int[np.ndarray, " batch"]) -> np.ndarray:
        with reading(self.origin):
            with self._lock:
                if self._array is None:
                    self._array = self._connect()
            found = (
                take_rows(self._array, rows) if isinstance(rows, np.ndarray) else self._array[rows]
            )
        # Callers get an ordinary array in native byte order, not a read-only view of the file.
        return np.require(found, self.dtype, ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])


class Header(NamedTuple):
    """Where an array's bytes begin in its file, and how they are laid out."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def require_room(self, origin: str, size: int) -> None:
        """Refuses a header that promises more than a file of `size` bytes can hold."""
        if self.offset + self.nbytes > size:
            raise InputError(
                f"The header of {origin} claims {self.dtype.name}{list(self.shape)}, which is "
                f"{self.nbytes:,} bytes and more than the file holds. Copy or download it again."
            )

    def require_exact_size(self, origin: str, size: int) -> None:
        """Refuses a file of `size` bytes that holds less or more than the header describes.

        Repeated calls of `np.save` on one file, say, leave arrays that `np.load` never sees.
        """
        self.require_room(origin, size)
        if size > self.offset + self.nbytes:
            raise InputError(
                f"{origin} holds more than the {self.dtype.name}{list(self.shape)} that its header "
                "claims, so the header is wrong. Write the file again."
            )


def uncompressed(origin: str, path: Path, header: Header) -> StoredArray:
    """An array whose rows lie in `path` one after the other."""
    header.require_room(origin, (status := path.stat()).st_size)
    connect = functools.partial(_Rows, origin, path.absolute(), header, _version(status))
    return StoredArray(origin, header.shape, header.dtype, connect)


def compressed(origin: str, opener: Opener, header: Header) -> StoredArray:
    """An array in a compressed stream. A stream cannot seek, so it is unpacked on first use."""
    return StoredArray(
        origin, header.shape, header.dtype, functools.partial(_inflate, origin, opener, header)
    )


def refused(origin: str, shape: tuple[int, ...], dtype: np.dtype, message: str) -> StoredArray:
    """An array that raises `message` when it is read, so that the rest of its file stays usable."""
    return StoredArray(origin, shape, dtype, functools.partial(_refuse, message))


def is_gzipped(path: Path) -> bool:
    """Whether the content is gzipped. Browsers may unpack a download and keep its `.gz`."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_maybe_gzipped(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if is_gzipped(path) else path.open("rb")


@contextlib.contextmanager
def reading(origin: object, *others: type[Exception]) -> Iterator[None]:
    """Names `origin` in what a missing or damaged file raises, and in the `others` of a parser."""
    try:
        yield
    except EqtrainError:
        raise
    # h5py raises `RuntimeError` on damage, and zipfile on passwords and unknown compression.
    except (OSError, EOFError, RuntimeError, zlib.error, BadZipFile, *others) as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(
            f"Could not read {origin}: {cause.rstrip('.')}. Restore or replace the file."
        ) from error


def _refuse(message: str) -> None:
    raise InputError(message)


class _Rows:
    """Reads rows from a file. A memory map would kill the process if the file were saved again."""

    _takes_index_arrays = True

    def __init__(self, origin: str, path: Path, header: Header, version: tuple[int, int]) -> None:
        self._origin, self._header, self._version = origin, header, version
        self._file, self._lock = path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._file.close)
        is_small = header.nbytes <= _IN_MEMORY or not header.shape
        self._whole = self._read([0], [header.nbytes], header.shape) if is_small else None

    def __getitem__(self, rows: int | slice | Int[np.ndarray, " batch"]) -> np.ndarray:
        if self._whole is not None:
            return np.array(self._whole[rows], copy=None if isinstance(rows, np.ndarray) else True)
        count, *shape = self._header.shape
        size, every = self._header.nbytes // count, range(count)
        if isinstance(rows, slice) and every[rows].step == 1:
            run = every[rows]
            return self._read([run.start * size], [len(run) * size], (len(run), *shape))
        rows = np.asarray(every[rows] if isinstance(rows, slice) else rows)
        starts = [every[row] * size for row in rows.ravel().tolist()]
        return self._read(starts, [size] * len(starts), (*rows.shape, *shape))

    def _read(self, starts: list[int], sizes: list[int], shape: tuple[int, ...]) -> np.ndarray:
        found = np.empty(shape, self._header.dtype)
        rest = found.reshape(-1).view(np.uint8).data
        with self._lock:
            for start, size in zip(starts, sizes, strict=True):
                self._file.seek(self._header.offset + start)
                while size and (count := self._file.readinto(rest[:size])):
                    rest, size = rest[count:], size - count
        if _version(os.fstat(self._file.fileno())) != self._version:
            raise InputError(f"{self._origin} was changed while it was in use. Open it again.")
        return found


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _inflate(origin: str, opener: Opener, header: Header) -> np.ndarray:
    """Decompresses an array: into memory if it is small, and otherwise into a temporary file."""
    # Asking for one byte more than expected reveals surplus data. It also takes the decompressor to
    # the end of the stream, where it verifies the checksum.
    size = header.offset + header.nbytes
    with opener() as stream:
        if size <= _IN_MEMORY:
            data = stream.read(size + 1)
            header.require_exact_size(origin, len(data))
            return np.ndarray(header.shape, header.dtype, data, header.offset, order=header.order)
        with tempfile.TemporaryFile() as scratch:
            while block := stream.read(min(_BLOCK_BYTES, size + 1 - scratch.tell())):
                with files.writing(Path(tempfile.gettempdir())):
                    scratch.write(block)
                    scratch.flush()
            header.require_exact_size(origin, scratch.tell())
            return np.asarray(
                np.memmap(scratch, header.dtype, "r", header.offset, header.shape, header.order)
            )
