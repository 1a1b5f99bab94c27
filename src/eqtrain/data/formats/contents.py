"""What the readers of containers share: limits on size, and reading one record of a file."""

import io
import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain._base.text import decode
from eqtrain.data.formats import npy, stored
from eqtrain.data.formats.decoding import MAX_PIXELS, UnreadableImage

MAX_EXAMPLES = 50_000_000
MAX_RECORD_BYTES = 2**30
MAX_DESCRIPTION_BYTES = 2**26


def unreadable(name: str, cause: object) -> UnreadableImage:
    """The error for one record. Under `replace_unreadable`, the next one takes its place."""
    return UnreadableImage(
        f"Could not read {name}: {str(cause).rstrip('.')}. Replace or remove it."
    )


def require_size(name: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise unreadable(name, f"it is too large. The limit is {MAX_RECORD_BYTES:,} bytes")


def require_shape(name: str, shape: tuple[int, ...]) -> None:
    # The two longest axes are the height and width, wherever the channels are.
    if math.prod(sorted(shape)[-2:]) > MAX_PIXELS:
        raise unreadable(name, f"it is too large. The limit is {MAX_PIXELS:,} pixels")


def read_range(path: Path, offset: int, size: int, name: str) -> bytes:
    """The record `name`. The file is opened anew, so threads share nothing and none stays open."""
    require_size(name, size)
    with stored.reading(path), path.open("rb") as file:
        file.seek(offset)
        data = file.read(size)
    if len(data) < size:
        raise InputError(f"{path} has shrunk since it was opened. Restore it.")
    return data


def read_text(path: Path) -> str:
    """A small file that describes a data set, such as its class names."""
    with stored.reading(path), path.open("rb") as file:
        data = file.read(MAX_DESCRIPTION_BYTES + 1)
    if len(data) > MAX_DESCRIPTION_BYTES:
        raise InputError(f"{path} exceeds {MAX_DESCRIPTION_BYTES:,} bytes. Restore the original.")
    return decode(data, path)


def parse_json(origin: object, text: str | bytes) -> Any:
    with stored.reading(origin, ValueError):
        return json.loads(text)


def read_array(data: bytes, name: str, key: str | None = None) -> np.ndarray:
    """The record `name`, which is a `.npy` file, or a `.npz` file with the array `key`."""
    try:
        with stored.reading(name, KeyError, ValueError):
            file = io.BytesIO(data)
            file = zipfile.ZipFile(file).open(f"{key}.npy") if key else file  # noqa: SIM115
            # `np.load` would allocate whatever the header claims, so that is checked first.
            header = npy.read_header(name, file)
            if header.dtype.kind not in "buif":
                raise unreadable(name, f"it holds {header.dtype}, but pixels are numbers")
            require_shape(name, header.shape)
            require_size(name, header.nbytes)
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
    except InputError as error:
        raise UnreadableImage(str(error)) from error
