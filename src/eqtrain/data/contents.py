"""Digests of what data holds, by which a resumed run notices an edit that kept its length.

They cover all of small data, and as many evenly spaced parts of large data as a moment allows.
They hash stored bytes, so neither another decoder nor another place changes them.
"""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from eqtrain._base import trees

_MOST_BYTES, _MOST_ITEMS, _MOST_FILES = 2**27, 20_000, 2_000


def of_items(items: Any) -> str:
    """For a list of examples or of batches, or an array's rows."""
    hashed = hashlib.sha256(str(len(items)).encode())
    size = sum(map(len, _bytes_of(items[0]))) if len(items) else 0
    for index in _spaced(len(items), size, _MOST_ITEMS):
        for part in _bytes_of(items[index]):
            hashed.update(part)
    return hashed.hexdigest()[:16]


def of_array(array: Any) -> str:
    if isinstance(array, np.ndarray) and array.dtype.kind not in "OT":
        rows = array[:: array.nbytes // _MOST_BYTES + 1]
        return hashlib.sha256(rows.tobytes()).hexdigest()[:16]
    return of_items([array[index : index + 1] for index in _spaced(array.shape[0], 0, 64)])


def of_files(root: Path, names: Sequence[str], sizes: np.ndarray) -> str:
    """The sizes of all files, and the bytes of some."""
    hashed = hashlib.sha256(sizes.astype("<i8").tobytes())
    for index in _spaced(len(names), int(sizes.mean()), _MOST_FILES):
        with contextlib.suppress(OSError):
            hashed.update((root / names[index]).read_bytes())
    return hashed.hexdigest()[:16]


def _spaced(count: int, bytes_each: int, most: int) -> range:
    affordable = max(1, min(most, _MOST_BYTES // max(bytes_each, 1)))
    return range(0, count, max(1, math.ceil(count / affordable)))


def _bytes_of(item: Any) -> Iterator[bytes]:
    for leaf in jax.tree.leaves(item):
        if isinstance(leaf, str | PurePath):  # It may name a file, and a project may be moved.
            yield ascii(os.path.basename(leaf)).encode()  # noqa: PTH119
        elif isinstance(leaf, bytes | bool | int | float):
            yield repr(leaf).encode()
        elif getattr(leaf, "is_fully_addressable", True):
            with contextlib.suppress(Exception):  # What NumPy cannot read is left out.
                array = np.asarray(trees.to_bits(leaf))
                yield b"" if array.dtype.kind in "OT" else array.tobytes()
