"""Portable weights: one HDF5 data set for each leaf, named by its path."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from eqtrain._base import files, trees
from eqtrain._base.errors import InputError, StorageError
from eqtrain._base.matching import by_path, manifest, require_same_arrays
from eqtrain._base.paths import as_path
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.data.formats import hdf5
from eqtrain.sharding import placement, processes
from eqtrain.store.folder import RunFolder, Weights

FORMAT = 1
_LAYER_STATE = "model_state"


class Origin(NamedTuple):
    """The checkpoint that a run's weights file was made from. The file has these as attributes."""

    step: int
    checksum: int


class Snapshot(NamedTuple):
    """A copy of a tree on the first host, which a thread can write while training goes on."""

    arrays: dict[str, np.ndarray]
    descriptions: dict[str, str]
    numbers: dict[str, bool | int | float]

    @staticmethod
    def of(model: PyTree, model_state: PyTree = None) -> "Snapshot":
        """Gathers sharded arrays, so every process must call this."""
        leaves = _leaves(model, model_state)
        arrays = _arrays(leaves)
        numbers = {path: leaves[path] for path in _number_paths(model, model_state)}
        return Snapshot(processes.to_first_host(arrays), manifest(arrays), numbers)

    def write(self, path: Path, origin: Origin | None = None) -> None:
        with files.replacing(path) as scratch, hdf5.creating(scratch) as (file, _):
            file.attrs["eqtrain_weights"] = FORMAT
            file.attrs["numbers"] = json.dumps(self.numbers)
            if origin is not None:
                file.attrs.update(origin._asdict())
            for name, array in self.arrays.items():
                # HDF5 has no bfloat16, so such types are stored as their bits.
                native = array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1
                file[name] = array if native else array.view(f"u{array.itemsize}")
                file[name].attrs["type"] = self.descriptions[name]


@typechecked
def save_weights(path: PathLike, tree: PyTree) -> None:
    """Writes the arrays and numbers of `tree` to an HDF5 file, atomically.

    `tree` is a model, a pair `(model, model_state)` or any other pytree. `path` may be a `gs://` or
    `s3://` URL. With several processes, all call this and the first writes.
    """
    snapshot = Snapshot.of(*_model_and_state(tree))
    processes.on_first(lambda: snapshot.write(as_path(path)))


@typechecked
def load_weights(path: PathLike, like: PyTree, *, which: Weights = "best") -> PyTree:
    """`like` with the stored values, matched by path. Any mismatch is an error that names it.

    `like` may come from `eqx.filter_eval_shape`. The result has its shardings, and its modules'
    settings, such as `inference` and dropout rates. For a model with layer state, pass
    `(model, model_state)` to get both.

    If `path` is a run folder, `which` picks the best weights by validation (the last, if the
    run has no best), the last (`"last"`), or the last without their EMA (`"raw"`).
    """
    path = as_path(path)
    if path.is_dir():
        folder = RunFolder(path)
        folder.require_known_format()
        path = folder.find_weights(which)
    if not path.is_file():
        raise InputError(f"There is no weights file {path}. A run keeps its own in model.h5.")
    try:
        with _opened(path) as file:
            version: Any = file.attrs.get("eqtrain_weights")
            files.require_format(path, version and int(version), FORMAT)
            stored = _data_sets(file)
            for name, data in stored.items():
                hdf5.require_contained(data, f"{name!r} in {path}")
            parts = _model_and_state(like, stateful=any(map(_is_layer_state, stored)))
            leaves = _leaves(*parts)
            if not any(map(_is_layer_state, leaves)):  # The caller wants the model alone.
                stored = {name: data for name, data in stored.items() if not _is_layer_state(name)}
            described = {name: data.attrs["type"] for name, data in stored.items()}
            require_same_arrays(path, described, manifest(_arrays(leaves)))
            values = {name: _like(data[...], leaves[name]) for name, data in stored.items()}
            numbers = json.loads(str(file.attrs["numbers"]))
    except StorageError:
        raise
    except (OSError, KeyError) as error:
        raise InputError(f"{path} is damaged, or is no weights file: {error}") from error
    values |= {name: numbers[name] for name in _number_paths(*parts) if name in numbers}
    return jax.tree.structure(like).unflatten([values.get(*item) for item in leaves.items()])


def read_origin(path: Path) -> Origin | None:
    """Which checkpoint a weights file was made from, or `None` if it does not say."""
    with contextlib.suppress(OSError, KeyError), _opened(path) as file:
        return Origin(*(int(file.attrs[name]) for name in Origin._fields))
    return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Given a path, HDF5 would lock the file, which neither buckets nor all file systems allow.
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def _model_and_state(tree: PyTree, *, stateful: bool = False) -> tuple[PyTree, PyTree]:
    """`tree` if it is a pair of a model and its layer state, and otherwise `(tree, None)`."""
    is_pair = type(tree) is tuple and len(tree) == 2
    if is_pair and (stateful or tree[1] is None or trees.is_layer_state(tree[1])):
        return tree
    return tree, None


def _leaves(model: PyTree, model_state: PyTree) -> dict[str, Any]:
    named = trees.named_leaves(model) + trees.named_leaves(model_state, _LAYER_STATE)
    return by_path((path or "value", leaf) for path, leaf in named)


def _arrays(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves.items() if trees.is_array(leaf)}


def _number_paths(model: PyTree, model_state: PyTree) -> list[str]:
    """The paths of the Python numbers that are stored: those that lie outside any module."""
    marked = trees.map_numbers(lambda _: ..., (model, model_state))
    return [path for path, leaf in _leaves(*marked).items() if leaf is ...]


def _is_layer_state(path: str) -> bool:
    return path.partition(".")[0] == _LAYER_STATE


def _data_sets(file: Any) -> dict[str, Any]:
    found = {}
    file.visititems(lambda name, item: found.update({name: item} if hasattr(item, "shape") else {}))
    return found


def _like(stored: np.ndarray, leaf: Any) -> Any:
    """The stored bits as an array of the same kind as `leaf`, and on the same devices."""
    if trees.is_key(leaf):
        value = trees.from_bits(jnp.asarray(stored), leaf)
    elif isinstance(leaf, np.ndarray | np.generic):
        return stored.view(leaf.dtype)
    else:
        value = stored.view(leaf.dtype)
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return placement.place(value, sharding)
    return jnp.asarray(value)
