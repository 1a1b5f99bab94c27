"""MiniVAE's LMDB stores: the key `keys` lists the others, and each of those holds an NPZ file."""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, abridge, import_extra
from eqtrain.data.formats import contents, stored
from eqtrain.data.images.fields import Field
from eqtrain.data.images.readers.shards import Records, Shard

# LMDB allows a process to open a store only once, so all its readers share one environment.
_environments: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
_opening = threading.Lock()


class Store(Shard):
    channels_first = False

    def fields(self) -> dict[str, Field]:
        return {"arr_0": Field("image")}

    def open(self, image: str, names: Sequence[str]) -> tuple[Records, dict[str, list[Any]]]:
        environment = _connect(self.path)
        with _reading(self.path), environment.begin(buffers=True) as transaction:
            listed = transaction.get(b"keys")
            if listed is not None and len(listed) > contents.MAX_RECORD_BYTES:
                raise InputError(f"The list of keys in {self.path} is too large. Divide the store.")
            keys = listed and contents.parse_json(f"the keys of {self.path}", bytes(listed))
            if not isinstance(keys, list):
                found = zip(range(3), transaction.cursor().iternext(values=False), strict=False)
                raise InputError(
                    f"{self.path} is an LMDB store, but not MiniVAE's, whose key 'keys' lists the "
                    f"images. Its keys begin with: {abridge(bytes(key) for _, key in found)}. "
                    "Export its images to a folder."
                )
        return _Values(self.path, list(map(str, keys))), {}


class _Values(Records):
    def __init__(self, path: Path, keys: list[str]) -> None:
        super().__init__(path, len(keys))
        self._keys, self._environment = keys, _connect(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Values, (self._path, self._keys)

    def stored(self, index: int) -> np.ndarray:
        name = self.name(index)
        with _reading(self._path), self._environment.begin(buffers=True) as transaction:
            value = transaction.get(self._keys[index].encode())
            if value is None:
                raise contents.unreadable(name, "it is listed, but not in the store")
            contents.require_size(name, len(value))
            data = bytes(value)
        return contents.read_array(data, name, "arr_0")

    def name(self, index: int) -> str:
        return f"the key {self._keys[index]!r} of {self._path_as_given}"


def _connect(path: Path) -> Any:
    lmdb = import_extra("lmdb", extra="lmdb")
    with _opening, _reading(path):
        status = path.stat()
        environment = _environments.get((status.st_dev, status.st_ino))
        if environment is None:
            # Without a lock file, a store opens in a folder that cannot be written to.
            environment = _environments[status.st_dev, status.st_ino] = lmdb.open(
                str(path.absolute()), subdir=False, readonly=True, lock=False, readahead=False
            )
        # The file is mapped into memory, where reading past its end would kill the process.
        size = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if size > status.st_size:
        raise InputError(f"{path} is cut short of its {size:,} bytes. Copy or download it again.")
    return environment


def _reading(path: Path) -> contextlib.AbstractContextManager[None]:
    return stored.reading(path, import_extra("lmdb", extra="lmdb").Error)
