"""The weights files that a run writes after each checkpoint."""

import contextlib
from collections.abc import Callable, Mapping

from eqtrain.step.state import TrainState
from eqtrain.store.checkpoints import read_record, references_in
from eqtrain.store.folder import RunFolder, Weights
from eqtrain.store.frozen import Reference
from eqtrain.store.stored_arrays import DamagedCheckpointError
from eqtrain.store.weights_hdf5 import Origin, Snapshot, packs_of, read_origin


class RunWeights:
    """Writes a run's last, best and raw weights, and keeps any file that is not the run's own.

    A file is the run's own if it was made from one of the run's checkpoints. It is not if a user
    put it there, or deleted its checkpoint in order to go back to an earlier one.
    """

    def __init__(self, folder: RunFolder, *, use_ema: bool) -> None:
        self._folder, self._use_ema = folder, use_ema
        self._is_best_retired = False

    def retire_best(self) -> None:
        """Has the next new checkpoint set the best weights aside, since their score is void."""
        self._is_best_retired = True

    def prepare(
        self, state: TrainState, left_out: Mapping[str, Reference], *, is_best: bool, is_new: bool
    ) -> Callable[[Origin], None]:
        """Copies the weights to the first host, and returns a function that writes them there.

        Every process must call this. Unless the checkpoint `is_new`, files that are already made
        from it are left as they are. `left_out` has the frozen arrays that the files omit.
        """

        def snapshot(ema: bool) -> Snapshot:
            return Snapshot.of(
                state.inference_model(ema=ema), state.inference_state(ema=ema), left_out
            )

        folder = self._folder
        snapshots: dict[Weights, Snapshot] = {"last": snapshot(self._use_ema)}
        if is_best:
            snapshots["best"] = snapshots["last"]
        if state.ema_model is not None:
            snapshots["raw"] = snapshot(ema=False)

        def write(origin: Origin) -> None:
            if is_new and self._is_best_retired:
                self._is_best_retired = False
                folder.set_aside(folder.weights["best"])
            while snapshots:  # Each copy is freed as soon as it is written.
                which, weights = snapshots.popitem()
                path = folder.weights[which]
                found = read_origin(path)
                if is_new or found != origin:
                    if not self._is_own(found):
                        folder.keep_copy(path)
                    weights.write(path, origin)

        return write

    def prune_frozen(self) -> None:
        """Removes the packs that no checkpoint or weights file needs. If in doubt, all stay."""
        folder = self._folder
        unused = set(folder.packs())
        with contextlib.suppress(DamagedCheckpointError, OSError):
            for step in reversed(folder.checkpoint_steps() if unused else ()):
                unused -= {x.pack for x in references_in(read_record(folder, step)).values()}
            for path in folder.weights.values():
                if unused and path.exists():
                    unused -= packs_of(path)
            for name in unused:
                folder.remove_pack(name)

    def _is_own(self, origin: Origin | None) -> bool:
        if origin is not None and origin.step in self._folder.checkpoint_steps():
            with contextlib.suppress(DamagedCheckpointError):
                return read_record(self._folder, origin.step)["checksum"] == origin.checksum
        return False
