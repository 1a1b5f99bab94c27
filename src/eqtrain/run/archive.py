"""What `fit` keeps of a run.

With a run folder, that is everything that resuming needs. Without one, it is only the best state.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from eqtrain._base.errors import InputError
from eqtrain.run.config import FitConfig
from eqtrain.run.feed import Feed
from eqtrain.run.identity import Identity
from eqtrain.run.loop import Loop
from eqtrain.run.postmortem import NonFiniteError
from eqtrain.run.progress import Progress
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.store.checkpoints import CheckpointWriter, Record, load_state, restore_newest
from eqtrain.store.folder import RunFolder, Weights
from eqtrain.store.postmortem import save_postmortem
from eqtrain.store.weights import Snapshot


class Resumed(NamedTuple):
    """What the newest checkpoint holds."""

    state: TrainState
    progress: Progress
    position: str | None
    changes: list[str]
    """The settings that differ from the checkpoint's, and were accepted."""


class Archive:
    """The archive of a run without a folder. `FolderArchive` overrides what it leaves undone."""

    def __init__(self, config: FitConfig) -> None:
        self._config = config
        self._best_state: TrainState | None = None

    def resume(self, like: TrainState) -> Resumed | None:
        """The newest checkpoint, if there is one. This writes nothing."""
        return None

    def begin(
        self, description: dict[str, Any], resumed: Resumed | None, steps: int | None
    ) -> None:
        """Gets ready for a run of `steps` steps in all, whose settings `description` has."""

    def note_position(self, feed: Feed) -> None:
        """Remembers where the feed is, for the next `save`. Call this before it reads ahead."""

    def is_overdue(self) -> bool:
        """Whether the time since the last checkpoint calls for another."""
        return False

    def save(self, loop: Loop, progress: Progress) -> None:
        """Keeps what is to be kept of the loop's current state."""
        # Holding on to a state costs its memory, so that happens only if the user asked for a best.
        is_wanted = self._config.best_metric is not None or self._config.patience is not None
        if is_wanted and progress.best_step == loop.steps_taken:
            self._best_state = loop.state()

    def raise_if_failed(self) -> None:
        """Raises the error of a save that has failed in the background."""

    def save_postmortem(self, error: NonFiniteError) -> None:
        """Keeps the evidence of a non-finite step, and tells `error` where."""

    def finish(self, summary: dict[str, Any]) -> None:
        """Waits until everything is saved, and records how the run stopped."""

    def best_state_loader(
        self, step: int | None, like: TrainState
    ) -> Callable[[], TrainState | None]:
        """A function that gives the state of the best `step`, also after the run has ended."""
        best_state = self._best_state
        return lambda: best_state


class FolderArchive(Archive):
    """Keeps checkpoints and weights in a run folder, which it holds until `resources` closes.

    Every process has one, and calls its methods at the same steps. All write their shards of a
    checkpoint. Only the first holds the lock and writes the other files.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: FitConfig,
        identity: Identity,
        resources: contextlib.ExitStack,
    ) -> None:
        super().__init__(config)
        self._folder = folder
        self._identity = identity
        self._position: str | None = None
        self._unwritten_config: dict[str, Any] | None = None
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        processes.on_first(lambda: resources.enter_context(folder.claim()))
        self._writer = resources.enter_context(contextlib.closing(CheckpointWriter(folder)))

    def resume(self, like: TrainState) -> Resumed | None:
        folder, changes = self._folder, []
        if not folder.checkpoint_steps():
            if folder.weights["last"].exists():
                raise InputError(
                    f"{folder} holds trained weights but no checkpoint to resume from. "
                    "Choose a new run_dir; init_weights (--init-weights) can start it from them."
                )
            return None

        def compare(record: Record) -> None:
            changes[:] = self._identity.compare(record, folder, accept=self._config.accept_changes)

        state, record = restore_newest(folder, like, compare)
        self._saved_step = int(state.step)
        return Resumed(state, Progress.from_json(record["progress"]), record["position"], changes)

    def begin(
        self, description: dict[str, Any], resumed: Resumed | None, steps: int | None
    ) -> None:
        # The run may have died between its checkpoint and the files that go with that.
        write_companions = resumed and self._companions(resumed.state, resumed.progress)
        # The configuration file describes the stored weights. So new settings, and a length that
        # the run has already passed, are not written before the next checkpoint.
        is_past_its_end = steps is not None and steps < (self._saved_step or 0)
        if resumed and (resumed.changes or is_past_its_end):
            self._unwritten_config = description

        def prepare() -> None:
            self._folder.prepare_to_start(self._saved_step)
            if self._unwritten_config is None:
                self._folder.write_config(description)
            if write_companions:
                write_companions()

        processes.on_first(prepare)

    def note_position(self, feed: Feed) -> None:
        self._position = feed.position()

    def is_overdue(self) -> bool:
        seconds = self._config.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def save(self, loop: Loop, progress: Progress) -> None:
        """Starts a checkpoint. The loop may go on as soon as this returns."""
        if loop.steps_taken == self._saved_step:
            return
        record = {
            "identity": self._identity.to_json(),
            "progress": progress.to_json(),
            "position": self._position,
        }
        state = loop.state(keep=False)
        self._writer.save(state, record, then=self._companions(state, progress))
        self._saved_step, self._saved_at = loop.steps_taken, time.monotonic()

    def raise_if_failed(self) -> None:
        self._writer.raise_if_failed()

    def save_postmortem(self, error: NonFiniteError) -> None:
        folder, report = self._folder, error.report
        save_postmortem(folder, report.state, report.batch, report.indices, str(report))
        error.add_note(
            f"The state and the batch are in {folder.postmortem}. "
            f"eqtrain.replay(step, {str(folder)!r}, state) takes that step again."
        )
        self.finish({"step": report.step, "stopped": "non-finite", "valid": {}})

    def finish(self, summary: dict[str, Any]) -> None:
        self._writer.wait()
        processes.on_first(lambda: self._folder.write_summary(summary))

    def best_state_loader(
        self, step: int | None, like: TrainState
    ) -> Callable[[], TrainState | None]:
        return lambda: None if step is None else load_state(self._folder.path, like, step=step)

    def _companions(self, state: TrainState, progress: Progress) -> Callable[[], None]:
        """A function to call once the checkpoint of `state` is complete.

        It writes the weights files that go with that checkpoint, and then prunes older ones.
        """

        def snapshot(ema: bool) -> Snapshot:
            return Snapshot.of(state.inference_model(ema=ema), state.inference_state(ema=ema))

        folder, best_step = self._folder, progress.best_step
        snapshots: dict[Weights, Snapshot] = {"last": snapshot(self._config.use_ema)}
        if best_step == int(state.step):
            snapshots["best"] = snapshots["last"]
        if state.ema_model is not None:
            snapshots["raw"] = snapshot(ema=False)
        description, self._unwritten_config = self._unwritten_config, None

        def write() -> None:
            if description is not None:
                folder.write_config(description)
            while snapshots:  # Each copy is freed as soon as it is written.
                which, weights = snapshots.popitem()
                weights.write(folder.weights[which])
            folder.prune_checkpoints(keep_last=self._config.keep_checkpoints, best_step=best_step)

        return write
