"""Finding stored weights and opening them, whatever their format and wherever they lie."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from eqtrain._base import files, model_hub, trees
from eqtrain._base.errors import InputError
from eqtrain._base.matcher import LazyArray
from eqtrain._base.paths import as_path
from eqtrain._base.types import PathLike
from eqtrain.data.formats import safetensors
from eqtrain.store.folder import RunFolder, Weights
from eqtrain.store.weights_hdf5 import Snapshot, open_hdf5

# Safetensors holds neither Python numbers nor random keys, so its metadata describes those.
_NUMBERS, _KEYS = "eqtrain_numbers", "eqtrain_keys"


class StoredWeights(NamedTuple):
    """The arrays and the Python numbers of the file at `path`, by their stored names."""

    path: Path
    arrays: dict[str, LazyArray]
    numbers: dict[str, Any]
    is_hdf5: bool


@contextlib.contextmanager
def open_weights(source: PathLike, which: Weights = "best") -> Iterator[StoredWeights]:
    """Opens a file, an index of shards, a folder, a run or a model on the hub.

    The arrays can be read within the block. `which` chooses among the files of a run.
    """
    path = _locate(source, which)
    if safetensors.is_safetensors(path):
        with safetensors.open_safetensors(path) as (arrays, metadata):
            for name, dtype in json.loads(metadata.get(_KEYS, "{}")).items():
                arrays[name] = LazyArray(arrays[name].shape[:-1], dtype, arrays[name].read)
            numbers = json.loads(metadata.get(_NUMBERS, "{}"))
            yield StoredWeights(path, arrays, numbers, is_hdf5=False)
    else:
        with open_hdf5(path) as (arrays, numbers):
            yield StoredWeights(path, arrays, numbers, is_hdf5=True)


def write_weights(path: Path, snapshot: Snapshot) -> None:
    """Writes safetensors if the suffix asks for it, and HDF5 under any other name."""
    if path.suffix.lower() != safetensors.SUFFIX:
        snapshot.write(path)
        return
    # A key's array is its bits, so only keys differ from their descriptions.
    keys = {
        name: description.partition("[")[0]
        for name, description in snapshot.descriptions.items()
        if description != trees.describe(snapshot.arrays[name])
    }
    extras = {_NUMBERS: snapshot.numbers, _KEYS: keys}
    metadata = {name: json.dumps(value) for name, value in extras.items() if value}
    safetensors.write(path, snapshot.arrays, metadata)


def _is_pickled(source: Path, weights: Path) -> bool:
    """Whether `source` is a pickle, or a folder that has pickles in the place of `weights`."""
    if not weights.is_file():
        return source.is_dir() and not files.is_run(source) and any(source.glob("*.pkl"))
    if weights.suffix not in (".pkl", ".pickle"):
        return False
    with weights.open("rb") as file:  # `save_weights` writes HDF5 under any name.
        return file.read(4) != b"\x89HDF"


def _locate(source: PathLike, which: Weights) -> Path:
    path = as_path(source)
    if path.is_dir():
        folder = RunFolder(path)
        folder.require_known_format()
        path = folder.find_weights(which)
        if not (path.is_file() or files.is_run(folder.path)):
            path = safetensors.find(folder.path) or path
    # A misspelt run, such as runs/frist, is in a folder that exists, and is not sent to the hub.
    elif isinstance(source, str) and model_hub.is_name(source) and not path.parent.exists():
        return safetensors.fetch(source)
    if _is_pickled(as_path(source), path):
        raise InputError(
            f"{source} is a checkpoint in pickles, which are not read as weights. First make a run "
            "folder of it, with `eqtrain RECIPE import CHECKPOINT RUN_DIR`: the recipe is vae for "
            "MiniVAE, particles for LagrangeBench, and superres for Thera. Convert any other "
            "program's checkpoint to safetensors."
        )
    if not path.is_file():
        raise InputError(
            f"There is no weights file {path}. A run keeps its own in model.h5, and a published "
            f"model in {safetensors.WHOLE}."
        )
    return path
