"""The checkpoints and the weights of a run: saving them, and resuming from the newest."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from eqtrain._base import files
from eqtrain._base.errors import InputError, warn
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.run.config import FitConfig
from eqtrain.run.phases import stage_at
from eqtrain.run.postmortem import NonFiniteError, StepError
from eqtrain.run.progress import Progress
from eqtrain.run.resume.callback_states import CallbackStates
from eqtrain.run.resume.compare import Changes
from eqtrain.run.resume.position import Position
from eqtrain.run.resume.record import Identity
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.store import checkpoints
from eqtrain.store.checkpoints import CheckpointWriter
from eqtrain.store.folder import RunFolder, Weights
from eqtrain.store.frozen import FrozenArrays
from eqtrain.store.migrate import Record
from eqtrain.store.postmortem import save_postmortem
from eqtrain.store.run_weights import RunWeights
from eqtrain.store.stored_arrays import DamagedCheckpointError


class Resumed(NamedTuple):
    """What the newest checkpoint holds, brought in line with any changed settings."""

    state: TrainState
    progress: Progress
    positions: list[str | None]
    """Where each process's batches go on. With `unfinished`, that is at the last step's batch."""
    unfinished: dict[str, Array] | None
    """The metrics of the last step, if an error kept it from being validated and logged."""
    changes: list[str]
    """What to tell the user about changed settings."""
    has_lost_best: bool
    """Whether the changes have made the earlier validation scores void."""


class Archive:
    """Keeps checkpoints and weights in a run folder that the first process has claimed.

    Every process has one, and calls its methods at the same steps. All write their shards of a
    checkpoint, and only the first writes the other files. Close it to wait for the last save.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: FitConfig,
        identities: Sequence[Identity],
        callbacks: CallbackStates,
    ) -> None:
        self._folder, self._config = folder, config
        self._identities, self._callbacks = identities, callbacks
        self._weights = RunWeights(folder, use_ema=config.use_ema)
        self._writer = CheckpointWriter(folder)
        self._frozen = FrozenArrays(folder, share_all=config.partial_weights)
        self._has_warned_of_position = False
        self._unwritten_config: dict[str, Any] | None = None
        self._newest: int | None = None
        self._damaged_packs: set[str] = set()
        self._is_newest_unfinished = False
        self._saved_at = time.monotonic()
        self._begun_in = checkpoints.FORMAT

    def identity_at(self, step: int) -> Identity:
        stage = stage_at([identity.stage for identity in self._identities], step)
        return next(identity for identity in self._identities if identity.stage is stage)

    def resume(
        self,
        given: TrainState,
        length: int | None,
        resources: contextlib.ExitStack,
        *,
        validates_the_loss: bool,
    ) -> Resumed | None:
        """The newest checkpoint, if there is one. It writes nothing, but may delete `given`.

        The callbacks get their states back too. The run is to have this `length`, and keeps the
        rules under which it was begun for as long as `resources` last.
        """
        steps = processes.on_first(self._steps_to_resume_from)
        if not steps:
            return None
        folder, accept, changes_at = self._folder, self._config.accept_changes, {}

        def like_at(step: int, record: Record) -> TrainState:
            self._begun_in = record["begun_in"] if step else checkpoints.FORMAT
            if self._begun_in < 3:
                resources.enter_context(begun_before_0_3(True))
            changes_at[step] = Changes.since(record, self.identity_at(step))
            changes_at[step].require_resumable(folder, step, accept=accept)
            return self._like(step)

        donate = self._identities[0].stage.step.donate  # There need be no room for two states.
        restored = checkpoints.restore_newest(folder, steps, like_at, given, donate=donate)
        state, record, attachments, self._damaged_packs = restored
        step, unfinished = int(state.step), record["unfinished"]
        self._newest, self._is_newest_unfinished = step, unfinished is not None
        self._frozen.references = checkpoints.references_in(record)
        identity, progress = self.identity_at(step), Progress.from_json(record["progress"])
        others = [x.stage for x in self._identities if x.stage.step is not identity.stage.step]
        ends = [x.start for x in others if x.start >= step] + [length or math.inf]
        changes = changes_at[step].with_horizons(state, identity.initial, until=min(ends))
        changes.require_resumable(folder, step, accept=accept)
        self._callbacks.load(record["callbacks"], attachments, accept=accept)

        notes = [f"changed {line}" for line in changes.lines()]
        has_lost_best = changes.apply_to_progress(progress, validates_the_loss=validates_the_loss)
        if has_lost_best:
            self._weights.retire_best()
            notes.append("Earlier validation scores no longer compare, so the best starts anew.")
        state = changes.apply_to_state(state, identity.initial)
        unfinished = unfinished and {name: _from_json(*x) for name, x in unfinished.items()}
        return Resumed(state, progress, record["positions"], unfinished, notes, has_lost_best)

    def begin(
        self, description: dict[str, Any], resumed: Resumed | None, steps: int | None
    ) -> None:
        """Gets ready for a run of `steps` steps in all, whose settings `description` has."""
        folder, newest = self._folder, self._newest
        # The configuration file describes the stored weights. So new settings, and a length that
        # the run has already passed, are not written before the next checkpoint.
        is_past_its_end = newest is not None and steps is not None and steps < newest
        if resumed and (resumed.changes or is_past_its_end):
            self._unwritten_config = description

        def prepare() -> None:
            folder.prepare_to_start(newest)
            if self._unwritten_config is None or not files.is_run(folder.path):
                folder.write_config(description)
            self._weights.prune_frozen()

        processes.on_first(prepare)
        if resumed:
            self._frozen.resume(resumed.state, self._damaged_packs)
            self._mend_weights(resumed.state, resumed.progress)

    def is_overdue(self) -> bool:
        """Whether the time calls for a checkpoint. Raises if one has failed in the background."""
        self._writer.raise_if_failed()
        seconds = self._config.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def save(
        self,
        state: TrainState,
        progress: Progress,
        position: Position,
        *,
        unfinished: dict[str, Array] | None,
        is_replaced: bool,
    ) -> None:
        """Starts a checkpoint. The loop may go on, and donate `state`, as soon as this returns.

        See `Resumed` for `unfinished`. `is_replaced` says that a callback has changed the state.
        """
        step = int(state.step)
        is_saved = self._newest == step
        if is_saved and (unfinished is not None or not self._is_newest_unfinished):
            return
        if position.obstacle and not self._has_warned_of_position:
            self._has_warned_of_position = True
            warn(
                f"{position.obstacle}, so the run cannot be resumed exactly from here. Keep "
                "that state to numbers, text, bytes, arrays, and lists, tuples and dicts of them."
            )
        identity = self.identity_at(step)
        before_step = None if unfinished is None else step
        callbacks, attachments = self._callbacks.save(before_step=before_step)
        record = identity.to_json() | {
            "begun_in": self._begun_in,
            "callbacks": callbacks,
            "progress": progress.to_json(),
            "positions": processes.gather(position.stored()),
            "unfinished": unfinished and {name: _as_json(x) for name, x in unfinished.items()},
        }
        self._writer.wait()
        # A checkpoint must not be complete before the logs up to its step are.
        processes.on_first(self._folder.publish_logs)
        # An unfinished step has been finished. If its arrays are the same, a new record is enough.
        if is_saved and not (attachments or is_replaced):
            write_companions = self._companions(state, progress)
            processes.on_first(lambda: checkpoints.amend_record(self._folder, step, record))
            processes.on_first(write_companions)
        else:
            self._frozen.store(state, identity.stage.step.definition.trained_paths(state.model))
            write_companions = self._companions(state, progress)
            if is_saved:
                processes.on_first(lambda: self._folder.make_way_for(step))
            self._writer.save(
                state, record, attachments, frozen=self._frozen.references, then=write_companions
            )
            self._newest = step
        self._is_newest_unfinished, self._saved_at = unfinished is not None, time.monotonic()

    def save_postmortem(self, error: NonFiniteError | StepError) -> None:
        """Keeps the evidence of a step that failed, and tells `error` where."""
        folder, report = self._folder, error.report
        save_postmortem(folder, report.state, report.batch, report.indices, str(report))
        error.add_note(
            f"The state and the batch are in {folder.postmortem}. "
            f"eqtrain.replay(step, {str(folder)!r}, state) takes that step again."
        )

    def finish(self, summary: dict[str, Any]) -> None:
        """Waits until everything is saved, and records how the run stopped."""
        self._writer.wait()
        processes.on_first(lambda: self._folder.write_summary(summary))

    def wait(self) -> None:
        self._writer.wait()

    def state_loader(self, step: int | None) -> Callable[[], TrainState | None]:
        """A function that reads the checkpoint of `step`, also after the run has ended."""
        path, like = self._folder.path, self._like(step or 0)
        return lambda: None if step is None else checkpoints.load_state(path, like, step=step)

    def close(self) -> None:
        self._writer.close()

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

    def _companions(self, state: TrainState, progress: Progress) -> Callable[[], None]:
        """A function to call once the checkpoint of `state` is complete.

        It writes the weights files that go with that checkpoint, and then prunes older ones.
        """
        frozen, is_partial = self._frozen.references, self._config.partial_weights
        write_weights = self._weights.prepare(
            state, frozen, _files_of(state, progress), is_partial=is_partial, is_new=True
        )
        description, self._unwritten_config = self._unwritten_config, None

        def write() -> None:
            if description is not None:
                self._folder.write_config(description)
            write_weights()
            self._weights.prune(keep_last=self._config.keep_checkpoints)

        return write

    def _mend_weights(self, state: TrainState, progress: Progress) -> None:
        """The run may have died before it wrote its weights, or gone back to before them."""
        weights, step, best = self._weights, int(state.step), progress.best_step

        def write(state: TrainState, frozen: Any, wanted: Any) -> None:
            options = {"is_partial": self._config.partial_weights, "is_new": False}
            processes.on_first(weights.prepare(state, frozen, wanted, **options))

        own = _files_of(state, progress)
        lacking = processes.on_first(lambda: [x for x in own if not weights.holds(x, step)])
        write(state, self._frozen.references, lacking)
        if best is None:
            weights.retire_best()
        elif best != step and not processes.on_first(lambda: weights.holds("best", best)):
            try:
                write(
                    checkpoints.load_state(self._folder.path, self._like(best), step=best),
                    {},
                    ["best"],
                )
            except (InputError, DamagedCheckpointError):
                warn(f"The best weights so far, of step {best}, are lost. The best starts anew.")
                progress.forget_best()
                processes.on_first(lambda: self._folder.set_aside(self._folder.weights["best"]))

    def _like(self, step: int) -> TrainState:
        return self.identity_at(step).like


def _files_of(state: TrainState, progress: Progress) -> list[Weights]:
    """The weights files that are made from the checkpoint of `state`."""
    is_due: dict[Weights, bool] = {
        "last": True,
        "best": progress.best_step == int(state.step),
        "raw": state.ema_model is not None,
    }
    return [which for which, is_made in is_due.items() if is_made]


def _as_json(metric: Any) -> tuple[Any, str]:
    return np.asarray(metric).tolist(), metric.dtype.name


def _from_json(value: Any, dtype: str) -> Any:
    return (np if dtype == "int64" else jnp).array(value, dtype)
