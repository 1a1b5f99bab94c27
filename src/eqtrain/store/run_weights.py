"""What a run keeps up after each checkpoint: its weights files, and room on the disk."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from eqtrain._base import files
from eqtrain._base.errors import InputError
from eqtrain._base.paths import UrlPath
from eqtrain.step.state import TrainState
from eqtrain.store.checkpoints import read_record, references_in
from eqtrain.store.folder import RunFolder, Weights
from eqtrain.store.frozen import Reference
from eqtrain.store.stored_arrays import DamagedCheckpointError
from eqtrain.store.weights_hdf5 import Origin, Snapshot, is_sound, packs_of, read_origin


class _Outline(NamedTuple):
    """What matters here of a checkpoint's record."""

    checksum: int
    best_step: int | None
    packs: set[str]


class RunWeights:
    """Writes a run's last, best and raw weights, and keeps any file that is not the run's own.

    A file is the run's own if it was made from one of the run's checkpoints. It is not if a user
    put it there, or deleted its checkpoint in order to go back to an earlier one.
    """

    def __init__(self, folder: RunFolder, *, use_ema: bool) -> None:
        self._folder, self._use_ema = folder, use_ema
        self._is_best_retired = False
        self._outlines: dict[int, _Outline | None] = {}

    def retire_best(self) -> None:
        """Has the next new checkpoint set the best weights aside, since their score is void."""
        self._is_best_retired = True

    def holds(self, which: Weights, step: int) -> bool:
        """Whether a file is sound, and has the weights of this step."""
        origin = read_origin(path := self._folder.weights[which])
        outline = self._outline(step)
        is_of_step = origin is not None and origin.step == step
        return is_of_step and (not outline or self._is_own(origin)) and is_sound(path)

    def prepare(
        self,
        state: TrainState,
        frozen: Mapping[str, Reference],
        wanted: Collection[Weights],
        *,
        is_partial: bool,
        is_new: bool,
    ) -> Callable[[], None]:
        """Copies the weights to the first host, and returns a function that writes them there.

        Every process must call this. Call that function once the checkpoint is complete, which
        `is_new` unless the run has resumed from it.
        """

        def snapshot(ema: bool) -> Snapshot:
            parts = state.inference_model(ema=ema), state.inference_state(ema=ema)
            return Snapshot.of(*parts, frozen if is_partial else {})

        folder, step, has_ema = self._folder, int(state.step), state.ema_model is not None
        emas = {which: self._use_ema and which != "raw" for which in wanted}
        snapshots = {ema: snapshot(ema) for ema in sorted(set(emas.values()))}

        def write() -> None:
            if is_new and self._is_best_retired:
                self._is_best_retired = False
                folder.set_aside(folder.weights["best"])
            if "last" in wanted and not has_ema:  # An earlier phase may have had one.
                folder.set_aside(folder.weights["raw"])
            self._outlines.pop(step, None)
            origin = Origin(step, read_record(folder, step)["checksum"])
            while snapshots:  # Each copy is freed as soon as it is written.
                ema, weights = snapshots.popitem()
                paths = [folder.weights[which] for which in wanted if emas[which] == ema]
                for path in paths:
                    if not (is_new and self._is_own(read_origin(path))):
                        folder.keep_copy(path)
                    # Frozen arrays can be nearly all of a file, and are not worth a second one.
                    if not (frozen and path != paths[0] and _link(paths[0], path)):
                        weights.write(path, origin)

        return write

    def prune(self, *, keep_last: int) -> None:
        """Keeps the last checkpoints, and the one that was best as of each, to go back to."""
        folder = self._folder
        folder.settle_rewrites()
        steps = folder.checkpoint_steps()
        kept = steps[-keep_last:]
        kept += [x.best_step for step in kept if (x := self._outline(step))]
        for step in set(steps).difference(kept):
            folder.remove_checkpoint(step)
            self._outlines.pop(step, None)
        self.prune_frozen()

    def prune_frozen(self) -> None:
        """Removes the packs that no checkpoint or weights file needs. If in doubt, all stay."""
        folder = self._folder
        unused = set(folder.packs())
        for step in folder.checkpoint_steps() if unused else ():
            unused -= outline.packs if (outline := self._outline(step)) else unused
        with contextlib.suppress(InputError, OSError):
            for path in folder.weights.values():
                if unused and path.exists():
                    unused -= packs_of(path)
            for name in unused:
                folder.remove_pack(name)

    def _is_own(self, origin: Origin | None) -> bool:
        outline = origin and self._outline(origin.step)
        return bool(origin and outline and outline.checksum == origin.checksum)

    def _outline(self, step: int) -> _Outline | None:
        """`None` for a checkpoint that is gone or damaged. Each record is read only once."""
        if step not in self._outlines:
            self._outlines[step] = None
            with contextlib.suppress(DamagedCheckpointError):
                if self._folder.checkpoint_record(step).exists():
                    record = read_record(self._folder, step)
                    packs = {x.pack for x in references_in(record).values()}
                    best_step = record["progress"]["best_step"]
                    self._outlines[step] = _Outline(record["checksum"], best_step, packs)
        return self._outlines[step]


def _link(source: Path, target: Path) -> bool:
    """Gives a file a second name, if its file system can."""
    if not isinstance(source, UrlPath):
        with contextlib.suppress(OSError), files.replacing(target) as scratch:
            os.link(source, scratch)
        return target.exists() and target.samefile(source)
    return False
