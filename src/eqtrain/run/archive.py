"""What `fit` keeps of a run.

With a run folder, that is everything that resuming needs. Without one, it is only the best state.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.matcher import listing
from eqtrain._base.types import Batch
from eqtrain.run.callbacks import Callbacks
from eqtrain.run.changes import Changes
from eqtrain.run.config import FitConfig
from eqtrain.run.feed import Feed
from eqtrain.run.loop import Loop
from eqtrain.run.phases import Stage, stage_of
from eqtrain.run.postmortem import NonFiniteError
from eqtrain.run.progress import Progress
from eqtrain.run.setup import Setup
from eqtrain.sharding import processes
from eqtrain.step.program import Metrics
from eqtrain.step.state import TrainState
from eqtrain.step.step import program_for, with_shared_ema
from eqtrain.store import checkpoints
from eqtrain.store.checkpoints import CheckpointWriter, Record
from eqtrain.store.folder import RunFolder
from eqtrain.store.frozen import FrozenArrays
from eqtrain.store.postmortem import save_postmortem
from eqtrain.store.run_weights import RunWeights
from eqtrain.store.stored_arrays import DamagedCheckpointError
from eqtrain.store.weights_hdf5 import Origin


class Resumed(NamedTuple):
    """What the newest checkpoint holds, brought in line with any changed settings."""

    state: TrainState
    progress: Progress
    positions: list[str | None]
    """Where each process's batches go on. With `unfinished`, that is at the last step's batch."""
    unfinished: Metrics | None
    """The metrics of the last step, if an error kept it from being validated and logged."""
    changes: list[str]
    """What to tell the user about changed settings."""


class Archive:
    """The archive of a run without a folder. `FolderArchive` overrides what it leaves undone."""

    def __init__(self, config: FitConfig) -> None:
        self._config = config
        self._best_state: TrainState | None = None

    def resume(self, given: TrainState, *, validates_the_loss: bool) -> Resumed | None:
        """The newest checkpoint, if there is one. It writes nothing, but may delete `given`.

        The callbacks get their states back too.
        """
        return None

    def begin(
        self, description: dict[str, Any], resumed: Resumed | None, steps: int | None
    ) -> None:
        """Gets ready for a run of `steps` steps in all, whose settings `description` has."""

    def note_position(self, feed: Feed) -> None:
        """Remembers where the feed is. Call this after each step, before the feed reads ahead."""

    def note_batch(self, step: int, batch: Batch) -> None:
        """Sees the batch that led to `step`."""

    def is_overdue(self) -> bool:
        """Whether the time since the last checkpoint calls for another."""
        return False

    def save(self, loop: Loop, progress: Progress, unfinished: Metrics | None = None) -> None:
        """Keeps what is to be kept of the loop's current state. See `Resumed` for `unfinished`."""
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

    def best_state_loader(self, step: int | None) -> Callable[[], Any]:
        """A function that gives the state of the best `step`, also after the run has ended."""
        best_state = self._best_state
        return lambda: best_state


class FolderArchive(Archive):
    """Keeps checkpoints and weights in a run folder that the first process has claimed.

    Every process has one, and calls its methods at the same steps. All write their shards of a
    checkpoint, and only the first writes the other files. Close it to wait for the last save.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: FitConfig,
        stages: Sequence[Stage],
        setups: Sequence[Setup],
        callbacks: Callbacks,
    ) -> None:
        super().__init__(config)
        self._folder, self._callbacks = folder, callbacks
        self._stages, self._setups = stages, setups
        self._weights = RunWeights(folder, use_ema=config.use_ema)
        self._writer = CheckpointWriter(folder)
        self._frozen = FrozenArrays(folder, share_all=config.partial_weights)
        self._position = self._previous_position = None
        self._has_warned_of_position = False
        self._unwritten_config: dict[str, Any] | None = None
        self._newest: Origin | None = None
        self._is_newest_unfinished = False
        self._saved_at = time.monotonic()

    def resume(self, given: TrainState, *, validates_the_loss: bool) -> Resumed | None:
        steps = processes.on_first(self._steps_to_resume_from)
        if not steps:
            return None
        settings = {}

        def like_at(step: int, record: Record) -> TrainState:
            setup, accept = self._setup_at(step), self._config.accept_changes
            settings.clear()
            settings.update(setup.identity.compare(record, self._folder, accept=accept))
            if self._stages[0].step.donate:  # The devices need not have room for two states.
                trees.delete_arrays(given)
            return setup.like

        state, record, attachments = checkpoints.restore_newest(self._folder, steps, like_at)
        self._newest = Origin(int(state.step), record["checksum"])
        setup = self._setup_at(self._newest.step)
        self._frozen.references = checkpoints.references_in(record)
        state = with_shared_ema(self._stages[stage_of(self._stages, self._newest.step)].step, state)
        self._callbacks.load(record.get("callbacks", {}), attachments)
        findings = setup.probe.compare(record.get("probe"), state)
        changes = Changes(settings, findings)
        if findings.lines() and self._newest.step > 0 and not self._config.accept_changes:
            warn(
                f"This has changed since the run in {self._folder} was saved:"
                f"{listing(findings.lines())}The run goes on from step {self._newest.step} with "
                "the change. To start again, choose a new run_dir (--run-dir). To go on without "
                "this warning, set accept_changes (--accept-changes)."
            )
        notes = [f"changed {line}" for line in changes.lines()]
        progress = Progress.from_json(record["progress"])
        if "best_loss" not in record["progress"] and progress.best_step is not None:
            best_step = progress.best_step
            progress.recall_best_loss(processes.on_first(lambda: self._validation_at(best_step)))
        if changes.apply_to_progress(progress, validates_the_loss=validates_the_loss):
            self._weights.retire_best()
            for plateau in self._callbacks.plateaus:
                plateau._reset()
            notes.append("Earlier validation scores no longer compare, so the best starts anew.")
        unfinished = record.get("unfinished")
        self._is_newest_unfinished = unfinished is not None
        return Resumed(
            changes.apply_to_state(state, setup.initial),
            progress,
            record["positions"] if "positions" in record else [record["position"]],
            unfinished and {name: jax.numpy.array(*x) for name, x in unfinished.items()},
            notes,
        )

    def begin(
        self, description: dict[str, Any], resumed: Resumed | None, steps: int | None
    ) -> None:
        folder, newest = self._folder, self._newest
        # The run may have died between its checkpoint and the files that go with that.
        write_companions = resumed and self._companions(
            resumed.state, resumed.progress, is_new=False
        )
        # The configuration file describes the stored weights. So new settings, and a length that
        # the run has already passed, are not written before the next checkpoint.
        is_past_its_end = newest is not None and steps is not None and steps < newest.step
        if resumed and (resumed.changes or is_past_its_end):
            self._unwritten_config = description

        def prepare() -> None:
            folder.prepare_to_start(newest and newest.step)
            if self._unwritten_config is None:
                folder.write_config(description)
            if write_companions and newest:
                write_companions(newest.checksum)

        processes.on_first(prepare)

    def note_position(self, feed: Feed) -> None:
        self._previous_position, self._position = self._position, feed.position()

    def note_batch(self, step: int, batch: Batch) -> None:
        self._setup_at(step).probe.see(batch)

    def is_overdue(self) -> bool:
        seconds = self._config.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def save(self, loop: Loop, progress: Progress, unfinished: Metrics | None = None) -> None:
        """Starts a checkpoint. The loop may go on as soon as this returns."""
        is_saved = self._newest is not None and self._newest.step == loop.steps_taken
        if is_saved and (unfinished is not None or not self._is_newest_unfinished):
            return
        if loop.feed.position_obstacle and not self._has_warned_of_position:
            self._has_warned_of_position = True
            warn(
                f"{loop.feed.position_obstacle}, so a resumed run will repeat or miss data. Keep "
                "that state to numbers, text, bytes, arrays, and lists, tuples and dicts of them."
            )
        position = self._position if unfinished is None else self._previous_position
        setup = self._setup_at(loop.steps_taken)
        before_step = None if unfinished is None else loop.steps_taken
        callbacks, attachments = self._callbacks.save(before_step=before_step)
        record = {
            "identity": setup.identity.to_json(),
            "probe": setup.probe.to_json(),
            "callbacks": callbacks,
            "progress": progress.to_json(),
            "positions": processes.gather(position),
            "unfinished": unfinished and {name: _as_json(x) for name, x in unfinished.items()},
        }
        state = loop.state(keep=False)
        self._writer.wait()
        # A checkpoint must not be complete before the logs up to its step are.
        processes.on_first(self._folder.publish_logs)
        is_amended = is_saved and not (attachments or loop.replaced_parts)
        if not is_amended:
            self._frozen.store(
                state, program_for(loop.step, state)[0].trainable_arrays(state.model)
            )
        write_companions = self._companions(state, progress, is_new=True)
        if is_amended:
            self._amend(record, write_companions)
        else:
            if is_saved:  # The callbacks have changed its arrays, so it is written again.
                processes.on_first(lambda: self._folder.make_way_for(loop.steps_taken))
            total = self._writer.save(
                state, record, attachments, frozen=self._frozen.references, then=write_companions
            )
            self._newest = Origin(loop.steps_taken, total)
        self._is_newest_unfinished, self._saved_at = unfinished is not None, time.monotonic()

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

    def best_state_loader(self, step: int | None) -> Callable[[], Any]:
        path, like = self._folder.path, self._setup_at(step or 0).like
        return lambda: None if step is None else checkpoints.load_state(path, like, step=step)

    def close(self) -> None:
        self._writer.close()

    def _setup_at(self, step: int) -> Setup:
        return self._setups[stage_of(self._stages, step)]

    def _validation_at(self, step: int) -> dict[str, Any]:
        """The metrics in the checkpoint of `step`, or none if that is gone or damaged."""
        if step in self._folder.checkpoint_steps():
            with contextlib.suppress(DamagedCheckpointError):
                return checkpoints.read_record(self._folder, step)["progress"]["valid"]
        return {}

    def _steps_to_resume_from(self) -> list[int]:
        folder = self._folder
        folder.settle_rewrites()
        steps = folder.checkpoint_steps()
        if not steps and any(path.exists() for path in folder.weights.values()):
            raise InputError(
                f"{folder} holds trained weights but no checkpoint to resume from. "
                "Choose a new run_dir (--run-dir); init_weights (--init-weights) can start it "
                "from them."
            )
        return steps

    def _amend(self, record: Record, write_companions: Callable[[int], None]) -> None:
        """Gives the newest checkpoint a new record, since its step is now validated and logged."""
        assert self._newest is not None
        step, total = self._newest

        def amend() -> None:
            checkpoints.amend_record(self._folder, step, record)
            write_companions(total)

        processes.on_first(amend)

    def _companions(
        self, state: TrainState, progress: Progress, *, is_new: bool
    ) -> Callable[[int], None]:
        """A function to call with its checksum, once the checkpoint of `state` is complete.

        It writes the weights files that go with that checkpoint, and then prunes older ones.
        """
        step, best_step = int(state.step), progress.best_step
        left_out = self._frozen.references if self._config.partial_weights else {}
        write_weights = self._weights.prepare(
            state, left_out, is_best=best_step == step, is_new=is_new
        )
        description, self._unwritten_config = self._unwritten_config, None

        def write(total: int) -> None:
            if description is not None:
                self._folder.write_config(description)
            write_weights(Origin(step, total))
            if is_new:
                keep_last = self._config.keep_checkpoints
                self._folder.prune_checkpoints(keep_last=keep_last, best_step=best_step)
                self._weights.prune_frozen()

        return write


def _as_json(metric: Any) -> tuple[Any, str]:
    return np.asarray(metric).tolist(), metric.dtype.name
