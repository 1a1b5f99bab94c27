"""Safetensors: one file, or several shards with a JSON index. Reading them runs no code."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base import files, model_hub
from eqtrain._base.errors import InputError, abridge, import_extra
from eqtrain._base.matcher import LazyArray
from eqtrain._base.paths import UrlPath, children

SUFFIX = ".safetensors"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"

# The format's names for the types that the library can give to NumPy.
_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def is_safetensors(path: Path) -> bool:
    """Whether a file begins like safetensors or like an index, whatever its name."""
    return _has_header(path) or _start(path).lstrip().startswith(b"{")


def find(folder: Path) -> Path | None:
    """The file or the index of the model in `folder`, or `None` if it holds none."""
    entries = children(folder)
    usual = [path for path in entries if path.name in (WHOLE, INDEX)]
    indices = [path for path in entries if path.name.endswith(f"{SUFFIX}.index.json")]
    found = usual[:1] or indices or [path for path in entries if path.suffix == SUFFIX]
    if len(found) > 1:
        names = abridge(path.name for path in found)
        raise InputError(f"{folder} has {names}. Give one file, or the index of these shards.")
    return found[0] if found else None


def fetch(repository: str) -> Path:
    """The cached file or index of a model on the hub, with all its shards beside it."""
    names = (INDEX, WHOLE) if model_hub.cached(repository, INDEX) else (WHOLE, INDEX)
    path = model_hub.fetch(repository, names[0]) or model_hub.fetch(repository, names[1])
    if path is None:
        raise InputError(f"{repository} has no {WHOLE}. Other formats are not read.")
    if path.name == INDEX:
        for shard in sorted(set(_read_index(path).values())):
            model_hub.fetch(repository, shard)
    return path


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[tuple[dict[str, LazyArray], dict[str, str]]]:
    """Yields the arrays of a file or an index, which can be read within the block, and metadata."""
    with contextlib.ExitStack() as resources:
        if _has_header(path) or not is_safetensors(path):
            yield _contents(path, resources)
            return
        index, shards = _read_index(path), {}
        for shard in sorted(set(index.values())):
            if not (path.parent / shard).is_file():
                raise InputError(f"{path} lists the shard {shard}, which is not beside it.")
            shards[shard], _ = _contents(path.parent / shard, resources)
        for name, shard in index.items():
            if name not in shards[shard]:
                raise InputError(f"{path} puts {name!r} in {shard}, which has no such array.")
        yield {name: shards[shard][name] for name, shard in index.items()}, {}


def write(path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Writes one file, atomically."""
    library = import_extra("safetensors", extra="safetensors")
    writer = import_extra("safetensors.numpy", extra="safetensors")
    for name, array in arrays.items():
        if array.dtype.name not in _TYPES.values():
            raise InputError(
                f"{name} has the type {array.dtype}, which eqtrain cannot keep in safetensors. "
                f"Write {path.with_suffix('.h5').name} instead."
            )
    # The library writes an array's memory as it lies, whatever the strides.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with files.replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            # Some versions of transformers refuse a file that does not claim this format.
            writer.save_file(arrays, scratch, {"format": "pt", **metadata})
        except library.SafetensorError as error:
            raise files.storage_error(path, error) from error
        scratch.chmod(mode)  # The library would leave a file that only its owner can read.


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _has_header(path: Path) -> bool:
    """Whether a file begins with a modest 64-bit length, followed by JSON."""
    return _start(path)[4:9] == b"\0\0\0\0{"


def _read_index(path: Path) -> dict[str, str]:
    """The shard of each array."""
    try:
        index = dict(json.loads(path.read_bytes())["weight_map"])
        elsewhere = [shard for shard in index.values() if Path(shard).name != shard]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or is no index of safetensors shards: {error!r}."
        ) from error
    if elsewhere:
        raise InputError(f"{path} lists {elsewhere[0]}, but shards must lie beside their index.")
    return index


def _contents(
    path: Path, resources: contextlib.ExitStack
) -> tuple[dict[str, LazyArray], dict[str, str]]:
    local = path
    if isinstance(path, UrlPath):  # The library opens local files only.
        local = Path(resources.enter_context(tempfile.TemporaryDirectory()), path.name)
        path.download(local)

    def read(name: str, dtype: str) -> np.ndarray:
        if dtype not in _TYPES.values():
            raise InputError(f"{name!r} in {path} has the type {dtype}, which cannot be read.")
        # An open file is mapped into memory, and would keep all that was read from it there.
        with _opened(local, path) as file:
            return file.get_tensor(name)

    arrays = {}
    with _opened(local, path) as file:
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            shape, code = tuple(header.get_shape()), str(header.get_dtype())
            dtype = _TYPES.get(code, code)
            arrays[name] = LazyArray(shape, dtype, functools.partial(read, name, dtype))
        return arrays, file.metadata() or {}


@contextlib.contextmanager
def _opened(local: Path, origin: Path) -> Iterator[Any]:
    library = import_extra("safetensors", extra="safetensors")
    try:
        with library.safe_open(local, "numpy") as file:
            yield file
    except (library.SafetensorError, OSError) as error:
        raise InputError(f"{origin} is damaged, or is no safetensors file: {error}.") from error
