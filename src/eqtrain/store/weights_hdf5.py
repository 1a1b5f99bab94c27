"""Weights in HDF5: one data set for each array, named by its path."""

import contextlib
import json
import zlib
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import files, trees
from eqtrain._base.errors import EqtrainError, InputError
from eqtrain._base.matcher import LazyArray, manifest
from eqtrain.data.formats import hdf5
from eqtrain.optim.lora import alphas
from eqtrain.sharding import processes
from eqtrain.store.folder import RunFolder
from eqtrain.store.frozen import PackReader, Reference
from eqtrain.store.stored_arrays import shape_and_type
from eqtrain.store.weight_paths import arrays_among, leaves_of, number_paths

FORMAT = 2
"""Version 1 is the same, but never has the attribute `frozen`."""


class Origin(NamedTuple):
    """The checkpoint that a run's weights file was made from. The file has these as attributes."""

    step: int
    checksum: int


class Snapshot(NamedTuple):
    """A copy of a tree on the first host, which a thread can write while training goes on."""

    arrays: dict[str, np.ndarray]
    descriptions: dict[str, str]
    numbers: dict[str, bool | int | float]
    frozen: dict[str, Reference]
    """The arrays that are left out, since the run has them in its packs."""

    @staticmethod
    def of(
        model: PyTree, model_state: PyTree = None, stored: Mapping[str, Reference] | None = None
    ) -> "Snapshot":
        """Gathers sharded arrays, so every process must call this.

        The arrays that are `stored` already, by their paths in a `TrainState`, are left out.
        """
        leaves = leaves_of(model, model_state)
        arrays = arrays_among(leaves)
        frozen = {
            name: stored[_in_state(name)]
            for name, array in arrays.items()
            if stored and _in_state(name) in stored and not trees.is_key(array)
        }
        own = processes.to_first_host({k: x for k, x in arrays.items() if k not in frozen})
        numbers = {path: leaves[path] for path in number_paths(model, model_state)}
        numbers |= alphas(model)
        return Snapshot(own, manifest(arrays), numbers, frozen)

    def write(self, path: Path, origin: Origin | None = None) -> None:
        with files.replacing(path) as scratch, hdf5.creating(scratch) as (file, _):
            file.attrs["eqtrain_weights"] = FORMAT
            if self.frozen:
                entries = {name: [self.descriptions[name], *x] for name, x in self.frozen.items()}
                file.attrs["frozen"] = json.dumps(entries)
            file.attrs["numbers"] = json.dumps(self.numbers)
            if origin is not None:
                file.attrs.update(origin._asdict())
            for name, array in self.arrays.items():
                # HDF5 has no bfloat16, so such types are stored as their bits.
                native = array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1
                key = name if _is_hdf5_path(name, self.arrays) else quote(name, safe="")
                file[key] = array if native else array.view(f"u{array.itemsize}")
                file[key].attrs.update(type=self.descriptions[name], crc32=_crc32(array))
                file[key].attrs.update({} if key == name else {"path": name})


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[tuple[dict[str, LazyArray], dict[str, Any]]]:
    """Yields the arrays of a file, which can be read within the block, and its numbers."""
    with contextlib.ExitStack() as resources:
        # The caller's block lies outside `_reading`, so that its errors are not taken for damage.
        with _reading(path):
            file = resources.enter_context(_opened(path))
            version: Any = file.attrs.get("eqtrain_weights")
            files.require_format(path, version and int(version), FORMAT)
            arrays = {name: _lazy(path, name, data) for name, data in _data_sets(file).items()}
            numbers = json.loads(str(file.attrs["numbers"]))
            frozen = json.loads(str(file.attrs.get("frozen", "{}")))
        if frozen:
            packs = resources.enter_context(PackReader(RunFolder(path.parent)))
            arrays |= {name: _lazy_frozen(path, packs, name, *x) for name, x in frozen.items()}
        yield arrays, numbers


def packs_of(path: Path) -> set[str]:
    """The packs that complete a partial file. A damaged file raises an `InputError`."""
    with _reading(path), _opened(path) as file:
        return {pack for _, pack, _ in json.loads(str(file.attrs.get("frozen", "{}"))).values()}


def read_origin(path: Path) -> Origin | None:
    """Which checkpoint a weights file was made from, or `None` if it does not say."""
    with contextlib.suppress(InputError), _reading(path), _opened(path) as file:
        return Origin(*(int(file.attrs[name]) for name in Origin._fields))
    return None


def read_one(path: Path, name: str) -> np.ndarray | None:
    """An array that the file itself holds, or `None` if it lacks it or is damaged."""
    with contextlib.suppress(InputError), _reading(path), _opened(path) as file:
        return _lazy(path, name, file[name]).read()
    return None


def is_sound(path: Path) -> bool:
    """Whether all arrays that the file itself holds can be read."""
    with contextlib.suppress(InputError), _reading(path), _opened(path) as file:
        for name, data in _data_sets(file).items():
            _lazy(path, name, data).read()
        return json.loads(str(file.attrs["numbers"])) is not None
    return False


def _crc32(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Given a path, HDF5 would lock the file, which neither buckets nor all file systems allow.
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except EqtrainError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or is no weights file in HDF5 or safetensors: {error}"
        ) from error


def _data_sets(file: Any) -> dict[str, Any]:
    found = {}
    file.visititems(lambda name, item: found.update({name: item} if hasattr(item, "shape") else {}))
    return {data.attrs.get("path", name): data for name, data in found.items()}


def _is_hdf5_path(name: str, names: Container[str]) -> bool:
    """HDF5 takes what stands before a slash for a group, which needs a name of its own."""
    parts = name.split("/")
    groups = ("/".join(parts[:n]) for n in range(1, len(parts)))
    return not ({"", "."} & set(parts) or any(group in names for group in groups))


def _lazy(path: Path, name: str, data: Any) -> LazyArray:
    hdf5.require_contained(data, f"{name!r} in {path}")
    shape, dtype = shape_and_type(data.attrs["type"])

    def read() -> np.ndarray:
        with _reading(path):
            bits, expected = data[...], data.attrs.get("crc32")
        if expected not in (None, _crc32(bits)):
            raise InputError(
                f"{path} is damaged: {name!r} has the wrong checksum. In a run folder, repeating "
                "the run's command writes it again. If you edited it, delete its attribute crc32."
            )
        return bits if dtype.startswith("key") else bits.view(jnp.dtype(dtype))

    return LazyArray(shape, dtype, read)


def _lazy_frozen(
    path: Path, packs: PackReader, name: str, description: str, pack: str, digest: str
) -> LazyArray:
    shape, dtype = shape_and_type(description)

    def read() -> np.ndarray:
        if not packs.has(pack):
            raise InputError(
                f"{path} was written with partial_weights, and lacks frozen arrays such as {name}. "
                f"Keep it in its run folder, beside frozen/{pack}, or load a part with `only`."
            )
        like = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
        return packs.read(_in_state(name), Reference(pack, digest), like)

    return LazyArray(shape, dtype, read)


def _in_state(name: str) -> str:
    return trees.join("model", name)
