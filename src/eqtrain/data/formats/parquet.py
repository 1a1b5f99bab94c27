"""Reading single values of a Parquet column, although Parquet is read by groups of rows."""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base import files
from eqtrain._base.errors import InputError, import_extra, warn
from eqtrain.data.formats import contents, stored

_MAX_ROWS_READ_IN_PLACE = 128
_MAX_SCRATCH_BYTES = 2**34
_BATCH_BYTES = 2**28
_SMALL_BYTES = 2**26


def arrow() -> Any:
    import_extra("pyarrow.parquet", extra="parquet")
    return import_extra("pyarrow", extra="parquet")


@contextlib.contextmanager
def opened(path: Path, **options: Any) -> Iterator[Any]:
    """A `ParquetFile`. Errors inside the block become ones that name the file."""
    pa = arrow()
    # Given a path, pyarrow would take some names for the address of a bucket.
    with stored.reading(path, pa.ArrowException, UnicodeDecodeError), pa.OSFile(str(path)) as file:
        yield pa.parquet.ParquetFile(file, page_checksum_verification=True, **options)


def require_sizes(path: Path, metadata: Any, columns: list[str]) -> None:
    """Refuses a file whose `columns` claim to unpack to far more than the file holds."""
    if metadata.num_rows > contents.MAX_EXAMPLES:
        raise InputError(f"{path} exceeds {contents.MAX_EXAMPLES:,} rows. Divide it.")
    groups = range(metadata.num_row_groups)
    chunks = [x for group in groups for name in columns for x in _chunks(metadata, group, name)]
    # A run of equal values takes no room in the file, but each of them does in memory.
    _require_plausible(path, sum(x.total_uncompressed_size + 8 * x.num_values for x in chunks))


def read_values(path: Path, metadata: Any, name: str) -> list[Any]:
    """All values of a column of numbers, texts, or lists of those."""
    if metadata.num_rows == 0:
        return []
    leaves = [chunk.path_in_schema for chunk in _chunks(metadata, 0, name)]
    with opened(path, metadata=metadata, read_dictionary=leaves) as file:
        chunks = file.read([name], use_threads=False)[name].chunks
    return [value for chunk in chunks for value in _to_list(chunk)]


def _to_list(array: Any) -> list[Any]:
    """`array.to_pylist()`, in which equal texts share their memory."""
    if hasattr(array, "dictionary"):
        distinct = array.dictionary.to_pylist()
        return [None if index is None else distinct[index] for index in array.indices.to_pylist()]
    if array.type.num_fields:
        items = iter(_to_list(array.flatten()))
        return [list(itertools.islice(items, len(x))) if x.is_valid else None for x in array]
    return array.to_pylist()


class BinaryColumn:
    """The values of the binary column `name`, such as `image.bytes`, by row and from any thread.

    Reading one row means unpacking its whole group, so that is done once. Where the images are not
    compressed, as `datasets` writes them, that only finds their places in the file. Otherwise they
    go to the scratch file, unless the group is small enough to unpack for every row.
    """

    def __init__(self, path: Path, metadata: Any, name: str) -> None:
        self._path, self._metadata, self._name = path, metadata, name
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        self._starts = np.cumsum([0, *sizes])
        self._places: dict[int, tuple[_Scratch | None, np.ndarray]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BinaryColumn, (self._path, self._metadata, self._name)

    def __getitem__(self, row: int) -> bytes:
        """The value in `row`, which is empty if it is null."""
        group = int(np.searchsorted(self._starts, row, "right")) - 1
        start, end = self._starts[group : group + 2].tolist()
        row -= start
        is_plain = all(x.compression == "UNCOMPRESSED" for x in self._chunks(group))
        if is_plain or end - start > _MAX_ROWS_READ_IN_PLACE:
            return self._from_its_place(group, row)
        with contextlib.closing(self._batches(group)) as batches:
            for batch in batches:
                if row < len(batch):
                    return batch[row].as_py() or b""
                row -= len(batch)
        raise InputError(f"{self._path} has fewer rows than it claims. Restore or replace it.")

    def _from_its_place(self, group: int, row: int) -> bytes:
        with self._lock:
            if group not in self._places:
                self._places[group] = self._find_in_file(group) or self._unpack(group)
            scratch, places = self._places[group]
            while scratch is not None:
                if (
                    scratch is _scratch(os.getpid())
                    and (data := scratch.read(*places[row].tolist())) is not None
                ):
                    return data
                scratch, places = self._places[group] = self._unpack(group)
        offset, size = places[row].tolist()
        return contents.read_range(self._path, offset, size, f"{self._path}") if size else b""

    def _chunks(self, group: int) -> list[Any]:
        return _chunks(self._metadata, group, self._name)

    def _batches(self, group: int) -> Generator[Any, None, None]:
        # With a dictionary, each row may be as large as the whole group is in the file.
        size = 1 + sum(x.total_uncompressed_size for x in self._chunks(group))
        rows = min(max(_BATCH_BYTES // size, 1), _MAX_ROWS_READ_IN_PLACE)
        options = {"metadata": self._metadata, "buffer_size": 2**20, "pre_buffer": False}
        with opened(self._path, **options) as file:
            for batch in file.iter_batches(rows, [group], [self._name], use_threads=False):
                column = batch.column(0)
                yield column.flatten()[0] if column.type.num_fields else column

    def _values(self, group: int) -> Iterator[bytes]:
        size = 0
        for batch in self._batches(group):
            values = [value or b"" for value in batch.to_pylist()]
            _require_plausible(self._path, size := size + sum(map(len, values)))
            yield from values

    def _find_in_file(self, group: int) -> tuple[None, np.ndarray] | None:
        """The offset and size of each row, if the file has them one after the other as they are."""
        (chunk,) = self._chunks(group)
        if chunk.compression != "UNCOMPRESSED":
            return None
        start = position = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]))
        places = []
        with stored.reading(self._path), self._path.open("rb") as file:
            file.seek(start)
            data = file.read(chunk.total_compressed_size)
        known: dict[int, int] = {}  # A dictionary holds a repeated value only once.
        for value in self._values(group):
            offset = known.get(hash(value), -1)
            if offset < 0 or not data.startswith(value, offset):
                offset = (
                    data.find(len(value).to_bytes(4, "little") + value[:64], position - start) + 4
                )
                if value and (offset < 4 or not data.startswith(value, offset)):
                    return None
                position = start + offset + len(value) if value else position
            known[hash(value)] = offset
            places.append((start + offset, len(value)))
        return None, np.array(places, np.int64)

    def _unpack(self, group: int) -> tuple["_Scratch", np.ndarray]:
        scratch = _scratch(os.getpid())
        places = [(scratch.append(value), len(value)) for value in self._values(group)]
        if places[-1][0] - places[0][0] > scratch.capacity / 2:
            raise InputError(
                f"A group of rows in {self._path} is too large to unpack. Write it in smaller "
                "groups, or give TMPDIR more room."
            )
        return scratch, np.array(places, np.int64)


class _Scratch:
    """One temporary file for all shards, as a ring in which new values overwrite the oldest."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir())
        self.capacity = min(_MAX_SCRATCH_BYTES, shutil.disk_usage(self._folder).free // 2)
        with files.writing(self._folder):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._end, self._lock = 0, threading.Lock()

    def append(self, data: bytes) -> int:
        """Returns the offset that `data` would have in an endless file."""
        with self._lock, files.writing(self._folder):
            if self._end % self.capacity + len(data) > self.capacity:
                self._end += -self._end % self.capacity
                warn(
                    "The Parquet files are compressed, and too large to keep unpacked, so reading "
                    "them at random is slow. Convert them once, with `eqtrain pack`."
                )
            self._file.seek(self._end % self.capacity)
            self._file.write(data)
            self._file.flush()
            self._end += len(data)
            return self._end - len(data)

    def read(self, offset: int, size: int) -> bytes | None:
        """`None` if it has been overwritten."""
        with self._lock:
            self._file.seek(offset % self.capacity)
            return self._file.read(size) if offset >= self._end - self.capacity else None


@functools.cache
def _scratch(process: int) -> _Scratch:
    return _Scratch()


def _chunks(metadata: Any, group: int, name: str) -> list[Any]:
    """The descriptions of the column `name` in a group of rows, or of those nested in it."""
    chunks = map(metadata.row_group(group).column, range(metadata.num_columns))
    return [x for x in chunks if f"{x.path_in_schema}.".startswith(f"{name}.")]


def _require_plausible(path: Path, size: int) -> None:
    if size > max(_SMALL_BYTES, stored.MAX_INFLATION * path.stat().st_size):
        raise InputError(
            f"{path} is too large: it unpacks to over {stored.MAX_INFLATION:,} times its size. "
            "If that is right, write it without compression and dictionaries."
        )
