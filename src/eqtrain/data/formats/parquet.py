"""Reading single values of a Parquet column, although Parquet is read by groups of rows."""

import contextlib
import functools
import itertools
import tempfile
import threading
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from eqtrain._base import files
from eqtrain._base.errors import InputError, import_extra
from eqtrain.data.formats import contents, stored

# Hugging Face writes images in groups of 100 rows.
_MAX_ROWS_READ_IN_PLACE = 128
_BATCH_BYTES = 2**28
_SMALL_BYTES = 2**26


def arrow() -> Any:
    import_extra("pyarrow.parquet", extra="parquet")
    return import_extra("pyarrow", extra="parquet")


@contextlib.contextmanager
def opened(path: Path, **options: Any) -> Iterator[Any]:
    """A `ParquetFile`. Errors inside the block become ones that name the file."""
    pa = arrow()
    try:
        # Given a path, pyarrow would take some names for the address of a bucket.
        with stored.reading(path), pa.OSFile(str(path)) as file:
            yield pa.parquet.ParquetFile(file, page_checksum_verification=True, **options)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise stored.unreadable(path, error) from error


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

    Reading one row means unpacking its whole group. For a small group that is done every time. A
    large one is unpacked once, into a temporary file, so that a row costs the same in any file.
    """

    def __init__(self, path: Path, metadata: Any, name: str) -> None:
        self._path, self._metadata, self._name = path, metadata, name
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        self._starts = np.cumsum([0, *sizes])
        self._unpacked: dict[int, np.ndarray] = {}
        self._scratch, self._lock = _Scratch(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BinaryColumn, (self._path, self._metadata, self._name)

    def __getitem__(self, row: int) -> bytes:
        """The value in `row`, which is empty if it is null."""
        group = int(np.searchsorted(self._starts, row, "right")) - 1
        start, end = self._starts[group : group + 2].tolist()
        row -= start
        if end - start > _MAX_ROWS_READ_IN_PLACE:
            with self._lock:
                if group not in self._unpacked:
                    self._unpacked[group] = self._unpack(group)
                return self._scratch.read(*self._unpacked[group][row].tolist())
        with contextlib.closing(self._batches(group)) as batches:
            for batch in batches:
                if row < len(batch):
                    return batch[row].as_py() or b""
                row -= len(batch)
        raise InputError(f"{self._path} has fewer rows than it claims. Restore or replace it.")

    def _batches(self, group: int) -> Generator[Any, None, None]:
        # With a dictionary, each row may be as large as the whole group is in the file.
        size = 1 + sum(
            x.total_uncompressed_size for x in _chunks(self._metadata, group, self._name)
        )
        rows = min(max(_BATCH_BYTES // size, 1), _MAX_ROWS_READ_IN_PLACE)
        options = {"metadata": self._metadata, "buffer_size": 2**20, "pre_buffer": False}
        with opened(self._path, **options) as file:
            for batch in file.iter_batches(rows, [group], [self._name], use_threads=False):
                column = batch.column(0)
                yield column.flatten()[0] if column.type.num_fields else column

    def _unpack(self, group: int) -> np.ndarray:
        """The offset and size in the temporary file of each row of `group`."""
        places, size = [], 0
        for batch in self._batches(group):
            values = [value or b"" for value in batch.to_pylist()]
            _require_plausible(self._path, size := size + sum(map(len, values)))
            places += [(self._scratch.append(value), len(value)) for value in values]
        return np.array(places, np.int64)


class _Scratch:
    """A temporary file, which is made on first use. One thread at a time appends and reads."""

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, data: bytes) -> int:
        with files.writing(Path(tempfile.gettempdir())):
            offset = self._file.seek(0, 2)
            self._file.write(data)
            self._file.flush()
        return offset

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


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
