"""Frozen arrays, which a run stores once for all of its checkpoints.

They lie in *packs*, which are never changed. A checkpoint names the pack and the digest of each
array. So whatever alters a frozen array, be it a callback or a phase, leads to a new pack.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from eqtrain._base import trees
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.store import checksum
from eqtrain.store.folder import RunFolder
from eqtrain.store.stored_arrays import (
    DamagedCheckpointError,
    damaged,
    explaining_errors,
    orbax_key,
    read_arrays,
    read_or_blame,
    stored_form,
)

# A pack takes as long to write as a checkpoint, which a few buffers are not worth.
_SMALLEST_PACK_BYTES = 2**14


class Reference(NamedTuple):
    pack: str
    digest: str


class FrozenArrays:
    """Writes a run's packs. With `share_all`, even the smallest frozen arrays go there.

    Attributes:
        references: Where the frozen arrays of the latest state are, by their paths in the state.
    """

    def __init__(self, folder: RunFolder, *, share_all: bool) -> None:
        self.references: dict[str, Reference] = {}
        self._folder = folder
        self._smallest = 1 if share_all else _SMALLEST_PACK_BYTES

    def store(self, state: TrainState, trained: Collection[str]) -> None:
        """Stores the model's arrays that are neither `trained` nor stored yet, and waits for that.

        Every process must call this.
        """
        arrays = {
            trees.join("model", path): trees.to_bits(array)
            for path, array in trees.named_arrays(state.model)
            if path not in trained and array.size
        }
        if _total_bytes(arrays) < self._smallest:
            self.references = {}
            return
        digests = dict(zip(arrays, checksum.digests(list(arrays.values())), strict=True))
        kept = {path: x for path, x in self.references.items() if digests.get(path) == x.digest}
        new = {path: array for path, array in arrays.items() if path not in kept}
        if _total_bytes(new) >= self._smallest:
            pack = self._write(new, int(state.step))
            kept |= {path: Reference(pack, digests[path]) for path in new}
        self.references = kept

    def _write(self, arrays: Mapping[str, Array], step: int) -> str:
        from eqtrain.store import orbax_io

        folder = self._folder
        name = processes.on_first(lambda: folder.new_pack_name(step))
        with explaining_errors(folder.frozen), orbax_io.open_writer(folder.frozen) as writer:
            writer.start(name, {orbax_key(path): array for path, array in arrays.items()}, {})
            writer.finish(name)
        return name


def read_frozen(
    folder: RunFolder, references: Mapping[str, Reference], likes: Mapping[str, Any]
) -> dict[str, Array]:
    """The bits of the arrays that `references` names, sharded as in `likes`.

    Every process must call this.
    """
    packs = collections.defaultdict(dict)
    for path, reference in references.items():
        packs[reference.pack][path] = likes[path]
    missing = sorted(packs.keys() - processes.on_first(folder.packs)) if packs else []
    if missing:
        raise DamagedCheckpointError(
            f"The frozen arrays in {folder.frozen / missing[0]} are missing. "
            "Copy the folder `frozen` along with the checkpoints."
        )
    arrays = {}
    for name, wanted in packs.items():
        found = read_arrays(folder.frozen / name, wanted)
        if checksum.digests(list(found.values())) != [references[path].digest for path in found]:
            raise damaged(folder.frozen / name, "wrong checksum")
        arrays |= found
    return arrays


class PackReader(contextlib.ExitStack):
    """Reads single arrays from a run's packs, without the other processes."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder
        self._readers: dict[str, Callable[..., dict[str, Array]]] = {}

    def has(self, pack: str) -> bool:
        return pack in self._readers or pack in self._folder.packs()

    def read(self, path: str, reference: Reference, like: jax.ShapeDtypeStruct) -> np.ndarray:
        from eqtrain.store import orbax_io

        name, key = reference.pack, orbax_key(path)
        pack = self._folder.frozen / name

        def read() -> Array:
            if name not in self._readers:
                self._readers[name] = self.enter_context(orbax_io.open_reader(pack))
            return self._readers[name]({key: stored_form(like)})[key]

        array = read_or_blame(pack, read)
        if checksum.digests([array]) != [reference.digest]:
            raise damaged(pack, "wrong checksum")
        return np.asarray(array)


def _total_bytes(arrays: Mapping[str, Array]) -> int:
    return sum(array.nbytes for array in arrays.values())
