"""Frozen arrays, which a run stores once for all of its checkpoints.

They lie in *packs*, which are never changed. A checkpoint names the pack and the digest of each
array. So whatever alters a frozen array, be it a callback or a phase, leads to a new pack. And any
copy with that digest can stand in for a pack that is damaged, which is then written again.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array

from eqtrain._base import trees
from eqtrain._base.errors import warn
from eqtrain.sharding import processes
from eqtrain.sharding.placement import place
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
    sharding_of,
    stored_form,
)

# A pack takes as long to write as a checkpoint, which a few buffers are not worth.
_SMALLEST_PACK_BYTES = 2**14
_BYTES_AT_ONCE = 2**30


class Reference(NamedTuple):
    pack: str
    digest: str


Spares: TypeAlias = Callable[[str], Iterable[Array]]
"""Gives the other copies that there may be of a frozen array, by its path in the state."""


class FrozenArrays:
    """Writes a run's packs. With `share_all`, even the smallest frozen arrays go there.

    Every process must call its methods.

    Attributes:
        references: Where the frozen arrays of the latest state are, by their paths in the state.
    """

    def __init__(self, folder: RunFolder, *, share_all: bool) -> None:
        self.references: dict[str, Reference] = {}
        self._folder = folder
        self._smallest = 1 if share_all else _SMALLEST_PACK_BYTES
        self._sound: dict[str, str] = {}  # What the files of each pack looked like when it was.

    def resume(self, state: TrainState, damaged: Collection[str]) -> None:
        """Goes on with the packs from which `state` was read, and mends the `damaged` ones."""
        arrays = _bits_of(state)
        for pack, paths in _by_pack(self.references).items():
            if pack in damaged:
                self._write(pack, {path: arrays[path] for path in paths})
            self._sound[pack] = self._look_at(pack)

    def store(self, state: TrainState, trained: Collection[str]) -> None:
        """Stores the model's arrays that are neither `trained` nor stored yet, and waits."""
        trained = {trees.join("model", path) for path in trained}
        arrays = {path: x for path, x in _bits_of(state).items() if path not in trained and x.size}
        if _total_bytes(arrays) < self._smallest:
            self.references = {}
            return
        digests = dict(zip(arrays, checksum.digests(list(arrays.values())), strict=True))
        kept = {path: x for path, x in self.references.items() if digests.get(path) == x.digest}
        for pack, paths in _by_pack(kept).items():
            if self._look_at(pack) != self._sound[pack]:  # Only then is it worth reading.
                if read_frozen(self._folder, paths, arrays, lambda x: [arrays[x]], keep=False)[1]:
                    self._write(pack, {path: arrays[path] for path in paths})
                self._sound[pack] = self._look_at(pack)
        new = {path: array for path, array in arrays.items() if path not in kept}
        if _total_bytes(new) >= self._smallest:
            pack = processes.on_first(lambda: self._folder.new_pack_name(int(state.step)))
            self._write(pack, new)
            self._sound[pack] = self._look_at(pack)
            kept |= {path: Reference(pack, digests[path]) for path in new}
        self.references = kept

    def _look_at(self, pack: str) -> str:
        return processes.on_first(lambda: self._folder.describe_pack(pack))

    def _write(self, pack: str, arrays: Mapping[str, Array]) -> None:
        from eqtrain.store import orbax_io

        folder = self._folder
        if pack in (x.pack for x in self.references.values()):
            warn(f"{folder.frozen / pack} was damaged or missing, and is written again.")
            processes.on_first(lambda: folder.set_aside(folder.frozen / pack))
        with explaining_errors(folder.frozen), orbax_io.open_writer(folder.frozen) as writer:
            writer.start(pack, {orbax_key(path): array for path, array in arrays.items()}, {})
            writer.finish(pack)


def read_frozen(
    folder: RunFolder,
    references: Mapping[str, Reference],
    likes: Mapping[str, Any],
    spares: Spares,
    *,
    keep: bool = True,
    replaced: Callable[[str], None] = lambda path: None,
) -> tuple[dict[str, Array], set[str]]:
    """The bits of the arrays that `references` names, sharded as in `likes`, and the damaged packs.

    Every process must call this. It tells `replaced` of each array whose spares may be freed.
    """
    arrays, damaged_packs = {}, set()
    present = processes.on_first(folder.packs) if references else []
    for pack, own in _by_pack(references).items():
        for paths in _in_parts({path: likes[path] for path in own}):
            try:
                if pack not in present:
                    raise DamagedCheckpointError(
                        f"The frozen arrays in {folder.frozen / pack} are missing. "
                        "Copy the folder `frozen` along with the checkpoints."
                    )
                found = read_arrays(folder.frozen / pack, paths)
                if checksum.digests(list(found.values())) != [own[x].digest for x in found]:
                    raise damaged(folder.frozen / pack, "wrong checksum")
            except DamagedCheckpointError as error:
                damaged_packs.add(pack)
                found = {x: _sound_copy(spares(x), paths[x], own[x].digest, error) for x in paths}
            arrays |= found if keep else {}
            for path in paths:
                replaced(path)
    return arrays, damaged_packs


def _sound_copy(copies: Iterable[Array], like: Any, digest: str, otherwise: Exception) -> Array:
    wanted = stored_form(like)
    for array in map(trees.to_bits, copies):
        if trees.describe(array) == trees.describe(wanted):
            copy = place(array, sharding_of(like)).copy()
            if checksum.digests([copy]) == [digest]:
                return copy
    raise otherwise


def _bits_of(state: TrainState) -> dict[str, Array]:
    return {trees.join("model", k): trees.to_bits(x) for k, x in trees.named_arrays(state.model)}


def _by_pack(references: Mapping[str, Reference]) -> dict[str, dict[str, Reference]]:
    packs = collections.defaultdict(dict)
    for path, reference in references.items():
        packs[reference.pack][path] = reference
    return packs


def _in_parts(likes: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """So that the devices never hold much of a pack twice."""
    part, size = {}, 0
    for path, like in likes.items():
        part[path], size = like, size + like.size * like.dtype.itemsize
        if size >= _BYTES_AT_ONCE:
            yield part
            part, size = {}, 0
    if part:
        yield part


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
