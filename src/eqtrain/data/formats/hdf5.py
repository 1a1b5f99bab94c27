"""HDF5 files, as long as they hold their data themselves."""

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

NEWEST = {"eqtrain.images": 1, "eqtrain.rollouts": 1}
"""The `format_version` of each `format` of data that eqtrain writes."""


def open_hdf5(path: Path) -> dict[str, stored.StoredArray]:
    """Every data set of the file, by its path there."""
    with h5py.File(path, "r") as file:
        kind, version = _attributes(file, "format", "format_version")
        if isinstance(kind, str) and kind in NEWEST:
            files.require_format(path, version, NEWEST[kind])
        links = {}
        file.visititems_links(links.__setitem__)
        for name, link in links.items():
            if isinstance(link, h5py.ExternalLink):
                raise _points_outside(f"{name!r} in {path}")
        nodes = {name: file.get(name) for name in links}
        return {
            name: _open_dataset(path, name, node)
            for name, node in nodes.items()
            if isinstance(node, h5py.Dataset) and node.shape is not None
        }


def read_attributes(path: Path, *names: str) -> list[Any]:
    """Attributes of the file's root as Python values, with `None` for the absent."""
    with stored.reading(path), h5py.File(path, "r") as file:
        return _attributes(file, *names)


def _attributes(file: Any, *names: str) -> list[Any]:
    return [np.asarray(file.attrs.get(name)).tolist() for name in names]


@contextlib.contextmanager
def creating(path: Path) -> Iterator[tuple[Any, Callable[[], None]]]:
    """A new `h5py.File`, and a function that raises the `OSError` of any write that has failed."""
    with _ForgivingFile(path, "w+") as raw:
        try:
            with h5py.File(raw, "w") as file:
                yield file, raw.check
        finally:
            raw.check()  # The cause comes first: HDF5 may have stumbled over what was not written.


class _ForgivingFile(io.FileIO):
    """Hides a full disk from HDF5, which crashes the process if it cannot finish a file."""

    _error: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._deferring():
            while rest:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        with self._deferring():
            return super().truncate(size)
        return 0

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    @contextlib.contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error.with_traceback(None)


def require_contained(dataset: Any, origin: str) -> None:
    if dataset.is_virtual or dataset.external:
        raise _points_outside(origin)


def _open_dataset(path: Path, name: str, dataset: Any) -> stored.StoredArray:
    origin = f"{name!r} in {path}"
    require_contained(dataset, origin)
    dtype = dataset.dtype
    is_plain = dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    if not _is_written(dataset):
        message = (
            f"{origin} claims the shape {dataset.shape}, which is more than the file holds: "
            "some of it was never written. Write the file again."
        )
        return stored.refused(origin, dataset.shape, dtype, message)
    if is_plain and (offset := dataset.id.get_offset()) and not dataset.file.userblock_size:
        # h5py serves one thread at a time and one row a call. A memory map has neither limit.
        return stored.mapped(origin, path, stored.Header(offset, dataset.shape, dtype))
    # A cache makes HDF5 read a whole chunk for one row, which only compression requires.
    cache_bytes = 2**26 if dataset.compression else 0
    connect = functools.partial(_connect, path.absolute(), name, cache_bytes)
    return stored.StoredArray(origin, dataset.shape, dtype, connect)


def _is_written(dataset: Any) -> bool:
    """HDF5 answers with zeros for data that it was promised and never given."""
    if dataset.chunks is None:
        return math.prod(dataset.shape) == 0 or dataset.id.get_storage_size() > 0
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    return dataset.id.get_num_chunks() >= math.prod(grid)


def _connect(path: Path, name: str, cache_bytes: int) -> Any:
    return h5py.File(path, "r", rdcc_nbytes=cache_bytes)[name]


def _points_outside(origin: str) -> InputError:
    return InputError(
        f"{origin} links to another file, and eqtrain follows no such link. "
        "Open that file itself, or copy its data into this one."
    )
