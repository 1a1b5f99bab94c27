"""Reading and writing HDF5 files. Data that an HDF5 file keeps in other files is refused."""

import contextlib
import functools
import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from eqtrain._base import files
from eqtrain._base.errors import InputError
from eqtrain.data.formats import stored

NEWEST = {"eqtrain.images": 2, "eqtrain.rollouts": 1}
"""The `format_version` of each `format` of data that eqtrain writes."""


def open_to_read(path: Path, **options: Any) -> Any:
    """An `h5py.File`, also on a file system that has no locks."""
    try:
        return h5py.File(path, "r", **options)
    except BlockingIOError:  # The file is locked, because a program is still writing it.
        raise
    except OSError:
        # This cannot come first: HDF5 refuses it if the file is open with locks in this process.
        return h5py.File(path, "r", locking=False, **options)


def open_hdf5(path: Path) -> dict[str, stored.StoredArray]:
    """Every data set of the file, by its path there."""
    kind, version = read_attributes(path, "format", "format_version")
    if isinstance(kind, str) and kind in NEWEST:
        files.require_format(path, version, NEWEST[kind])
    with open_to_read(path) as file:
        links = {}
        file.visititems_links(links.__setitem__)
        for name, link in links.items():
            if isinstance(link, h5py.ExternalLink):
                raise _external_data_error(f"{name!r} in {path}")
        nodes = {name: file.get(name) for name in links}
        return {
            name: _open_dataset(path, name, node)
            for name, node in nodes.items()
            if isinstance(node, h5py.Dataset) and node.shape is not None
        }


def read_attributes(path: Path, *names: str) -> list[Any]:
    """Attributes of the file's root as Python values, with `None` for the absent."""
    with stored.reading(path), open_to_read(path) as file:
        return [np.asarray(file.attrs.get(name)).tolist() for name in names]


@contextlib.contextmanager
def creating(path: Path) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yields a new `h5py.File`, and a function `check` that raises the error of any failed write.

    Write errors are hidden from HDF5 (see `_ForgivingFile`), and raised when the block ends. Call
    `check` now and then to stop earlier.
    """
    with _ForgivingFile(path, "w+") as raw:
        try:
            with h5py.File(raw, "w") as file:
                yield file, raw.check
        finally:
            # After a failed write, HDF5 may raise a vague error. This replaces it by the cause.
            raw.check()


class _ForgivingFile(io.FileIO):
    """Hides a full disk from HDF5, which crashes the process if it cannot finish a file."""

    _error: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._remembering_errors():
            while rest:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        with self._remembering_errors():
            return super().truncate(size)
        return 0

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    @contextlib.contextmanager
    def _remembering_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error.with_traceback(None)


def require_contained(dataset: Any, origin: str) -> None:
    """Refuses a data set whose data lies in other files, which could be any file on the machine."""
    if dataset.is_virtual or dataset.external:
        raise _external_data_error(origin)


def _open_dataset(path: Path, name: str, dataset: Any) -> stored.StoredArray:
    """Wraps an HDF5 data set without reading it."""
    origin = f"{name!r} in {path}"
    require_contained(dataset, origin)
    dtype = dataset.dtype
    # Plain numbers have the same bytes in the file as in a NumPy array.
    is_plain = dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    if not _is_fully_written(dataset):
        message = (
            f"{origin} claims the shape {dataset.shape}, which is more than the file holds: "
            "some of it was never written. Write the file again."
        )
        return stored.refused(origin, dataset.shape, dtype, message)
    offset = dataset.id.get_offset() if is_plain else None  # Also `None` for chunked data.
    if offset and not dataset.file.userblock_size:
        # h5py is slow for single rows, and serves one thread at a time for all files.
        return stored.uncompressed(origin, path, stored.Header(offset, dataset.shape, dtype))
    # With a chunk cache, HDF5 reads a whole chunk to get one row. That pays off only for compressed
    # chunks, which have to be read whole anyway.
    cache_bytes = 2**26 if dataset.compression else 0
    connect = functools.partial(_open_with_h5py, path.absolute(), name, cache_bytes)
    return stored.StoredArray(origin, dataset.shape, dtype, connect)


def _is_fully_written(dataset: Any) -> bool:
    """Whether the file holds all of `dataset`. HDF5 silently returns zeros for unwritten parts."""
    if dataset.chunks is None:
        return math.prod(dataset.shape) == 0 or dataset.id.get_storage_size() > 0
    chunks_per_axis = [
        (size + chunk - 1) // chunk
        for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
    ]
    return dataset.id.get_num_chunks() >= math.prod(chunks_per_axis)


def _open_with_h5py(path: Path, name: str, cache_bytes: int) -> Any:
    return open_to_read(path, rdcc_nbytes=cache_bytes)[name]


def _external_data_error(origin: str) -> InputError:
    return InputError(
        f"{origin} links to another file, and eqtrain follows no such link. "
        "Open that file itself, or copy its data into this one."
    )
