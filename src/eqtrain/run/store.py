"""Everything that `fit` keeps in a run folder in order to resume it, and its weights."""

import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from eqtrain._base import files
from eqtrain._base.errors import InputError
from eqtrain.run import folder, postmortem
from eqtrain.run.checkpoints import Checkpoints, Record, Writer
from eqtrain.run.config.fit import FitConfig
from eqtrain.run.identity import Identity
from eqtrain.run.progress import Progress
from eqtrain.run.weights import Snapshot
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState


class Resumed(NamedTuple):
    state: TrainState
    progress: Progress
    position: Any
    changes: list[str]


class Store:
    """A run folder, held until `stack` closes. Every process has one; the first has the lock."""

    def __init__(
        self, run_dir: Path, config: FitConfig, identity: Identity, stack: contextlib.ExitStack
    ) -> None:
        self.run_dir = run_dir
        self.checkpoints = Checkpoints(run_dir)
        self.log: TextIO | None = None
        self._unwritten_config: dict[str, Any] | None = None
        self._config = config
        self._identity = identity
        self._saved_at = time.monotonic()

        def claim() -> None:
            self.log = stack.enter_context(folder.claim(run_dir))

        processes.on_first(claim)
        self.writer = Writer(self.checkpoints, stack)

    def resume(self, like: TrainState) -> Resumed | None:
        """The newest checkpoint, if the folder has any. Nothing is written."""
        changes = []

        def compare(record: Record) -> None:
            accept = self._config.accept_changes
            changes[:] = self._identity.compare(record, self.run_dir, accept=accept)

        if not self.checkpoints.steps():
            if (self.run_dir / "model.h5").exists():
                raise InputError(
                    f"{self.run_dir} holds trained weights but no checkpoint to resume from. "
                    "Choose a new run_dir; init_weights (--init-weights) can start it from them."
                )
            return None
        state, record = self.checkpoints.restore_newest(like, compare)
        return Resumed(state, Progress.from_json(record["progress"]), record["position"], changes)

    def begin(
        self, description: dict[str, Any], resumed: Resumed | None, steps: int | None
    ) -> None:
        """Brings the folder in line with the step at which the run starts."""
        follow_up = resumed and self._follow_up(resumed.state, resumed.progress)
        start = int(resumed.state.step) if resumed else 0
        # Settings that no checkpoint has yet must not describe the stored weights.
        if resumed and (resumed.changes or (steps is not None and steps < start)):
            self._unwritten_config = description

        def prepare() -> None:
            with files.writing(self.run_dir):
                self.checkpoints.tidy(after=start)
                (self.run_dir / folder.SUMMARY).unlink(missing_ok=True)
                if not resumed:
                    shutil.rmtree(self.run_dir / postmortem.FOLDER, ignore_errors=True)
                if self._unwritten_config is None:
                    folder.write_config(self.run_dir, description)
                if follow_up:  # The run may have died just after its checkpoint.
                    follow_up()

        processes.on_first(prepare)

    @property
    def is_overdue(self) -> bool:
        seconds = self._config.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def save(self, state: TrainState, progress: Progress, position: Any) -> None:
        """Starts a checkpoint. `state` may be donated as soon as this returns."""
        record = {
            "identity": self._identity.to_json(),
            "progress": progress.to_json(),
            "position": position,
        }
        self.writer.save(state, record, then=self._follow_up(state, progress))
        self._saved_at = time.monotonic()

    def write_summary(self, summary: dict[str, Any]) -> None:
        processes.on_first(lambda: folder.write_summary(self.run_dir, summary))

    def _follow_up(self, state: TrainState, progress: Progress) -> Callable[[], None]:
        """What is due once `state` is saved: its weights files, and dropping old checkpoints."""

        def snapshot(ema: bool) -> Snapshot:
            return Snapshot.of(state.inference_model(ema=ema), state.inference_state(ema=ema))

        snapshots = {"model.h5": snapshot(self._config.use_ema)}
        if (best_step := progress.best_step) == int(state.step):
            snapshots["best.h5"] = snapshots["model.h5"]
        if state.ema_model is not None:
            snapshots["raw.h5"] = snapshot(ema=False)

        description, self._unwritten_config = self._unwritten_config, None

        def write() -> None:
            if description is not None:
                folder.write_config(self.run_dir, description)
            while snapshots:
                name, weights = snapshots.popitem()
                weights.write(self.run_dir / name)
            self.checkpoints.prune(self._config.keep_checkpoints, also=best_step)

        return write
