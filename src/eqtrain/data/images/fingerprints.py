"""The fingerprint of image files, and the rules that keep fingerprints as stored runs have them.

A run refuses to resume on data with another fingerprint. So one may change between releases only
if the examples, or their order, do.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain.data import naming
from eqtrain.data.formats import decoding
from eqtrain.data.options import NeedsOption
from eqtrain.data.source import digest, evenly_spaced

_MAYBE_UNUSUAL = (".tif", ".tiff", ".jp2")


def of_files(root: Path, names: Sequence[str], departures: Sequence[Any]) -> str:
    """A digest of all names, of the beginnings of a few files, and of their `departures`."""
    starts = []
    for path in _sample(root, names, 16):
        with contextlib.suppress(OSError), path.open("rb") as file:
            starts.append(file.read(2**16))
    return digest(naming.normalized("\n".join(names)), *starts, *departures)


def departures(
    root: Path, names: Sequence[str], pixel_range: tuple[float, float] | None
) -> list[Any]:
    """What makes the pixels differ from those of the first release, which used Pillow alone.

    For most data that is nothing, so that its stored runs find the same fingerprint.
    """
    sample, found = _sample(root, names, 16), []
    deep = [name for name in names if name.lower().endswith(_MAYBE_UNUSUAL)]
    if any(map(_is_unusual, sample + _sample(root, deep, 1000))):
        found.append("unusual files")
    if pixel_range and any(_is_changed_by(pixel_range, path) for path in sample):
        found.append(tuple(map(float, pixel_range)))
    return found


def _sample(root: Path, names: Sequence[str], count: int) -> list[Path]:
    return [root / names[index] for index in evenly_spaced(len(names), count)]


def _is_unusual(path: Path) -> bool:
    with contextlib.suppress(decoding.UnreadableImage):
        return decoding.is_unusual(path)
    return False


def _is_changed_by(pixel_range: tuple[float, float], path: Path) -> bool:
    try:
        stretched = decoding.decode(path, pixel_range=pixel_range)
        return not np.array_equal(stretched, decoding.decode(path))
    except decoding.UnreadableImage as error:
        return isinstance(error, NeedsOption)
