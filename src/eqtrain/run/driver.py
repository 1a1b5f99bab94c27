"""What `fit` does from its first step to its last.

A batch goes down from the `Feed` through the `Loop` to the step's `Program`. Its results come back
up to `Run`, which passes them on to the callbacks, the `Hub` of loggers and the `Archive`. No part
calls back into the one above it.
"""

import contextlib
import copy
import dataclasses
import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from eqtrain._base.errors import warn
from eqtrain.run.archive import Archive
from eqtrain.run.callbacks import Callbacks
from eqtrain.run.config import FitConfig, Timetable
from eqtrain.run.evaluate import compile_ahead
from eqtrain.run.event import Event, Notes
from eqtrain.run.logs.hub import Hub
from eqtrain.run.logs.overview import describe_phase
from eqtrain.run.logs.speed import Speedometer
from eqtrain.run.loop import Dispatched, Loop
from eqtrain.run.phases import Stage
from eqtrain.run.postmortem import NonFiniteError
from eqtrain.run.profiler import Profiler
from eqtrain.run.progress import Progress
from eqtrain.run.result import Result
from eqtrain.run.signals import Poll, Signals, Verdict
from eqtrain.run.validation import Validation
from eqtrain.sharding import processes
from eqtrain.sharding.failures import FailureWatch
from eqtrain.step.program import Metrics

_SCORED_PARTS = {"model", "model_state", "ema_model", "ema_state", "opt_state"}


class _Rescue(NamedTuple):
    """What a checkpoint that is saved after an error holds besides the state."""

    step: int
    progress: Progress
    unfinished: Metrics | None
    """The step's metrics, if its validation, callbacks and logging are still to be done."""


@dataclasses.dataclass(kw_only=True)
class Run:
    """Takes steps, and after each one validates, calls back, logs and saves as is due.

    A run stops in one of two ways, and methods return the reason as text. It *ends* when it has
    taken its steps, run out of data or patience, or a callback says so; it then validates and logs
    a last time. It *pauses* at `stop_at`, on a signal or at an unreadable batch; it then only
    saves, so that after resuming its logs equal those of a run that never paused.
    """

    config: FitConfig
    timetable: Timetable
    loop: Loop
    progress: Progress
    archive: Archive
    hub: Hub
    speedometer: Speedometer
    signals: Signals
    failures: FailureWatch
    profiler: Profiler | None
    stages: Sequence[Stage]
    callbacks: Callbacks
    validation: Validation
    poll: Poll = dataclasses.field(default_factory=Poll)
    stop_signal: int = 0
    """The signal that all processes have agreed to stop for."""
    read_error: Exception | None = None
    """Why the next batch could not be read."""
    rescue: _Rescue | None = None
    """What to save if an error occurs now. `None` while there is nothing sound to save."""

    def run(self, unfinished: Dispatched | None) -> Result:
        """Runs to the end or to a pause. `unfinished` is a step that still lacks `_after_step`."""
        first_step = self._step
        try:
            stopped = (
                self._before_first_step() if unfinished is None else self._after_step(unfinished)
            )
            while stopped is None:
                if self.profiler is not None:
                    self.profiler.before_step(self.loop)
                stage, is_first = self.loop.stage, self._step == first_step
                dispatched = self.loop.advance()
                if self.loop.stage is not stage:
                    self.hub.say(
                        describe_phase(stage, self.loop.stage, self.loop.state(keep=False))
                    )
                self.progress.window.add(dispatched.output.tally, len(dispatched.batches))
                self.speedometer.add(dispatched)
                stopped = self._after_step(dispatched)
                if is_first and stopped is None:
                    self._compile_ahead()
        except NonFiniteError as error:
            if self.failures.announce(error):
                self.archive.save_postmortem(error)
            self.hub.record("\n".join([str(error), *getattr(error, "__notes__", ())]))
            raise
        except (Exception, SystemExit) as error:
            self._save_after(error)
            raise
        if self._step == first_step and unfinished is None:
            self._say_nothing_was_trained(stopped)
        result = self._finish(stopped)
        # A signal to the whole group also kills the processes that read the data.
        if self.read_error is not None and not (self.stop_signal or self.signals.received):
            raise self.read_error
        return result

    def _before_first_step(self) -> str | None:
        """Gets the first batch ready, or says why there is no step to take."""
        progress = self.progress
        if progress.ended is not None and progress.limits == self._limits:
            return progress.ended
        progress.ended = None
        self.archive.note_position(self.loop.feed)
        if self.config.eval_at_start and self._step == 0 and progress.valid_step is None:
            self._record(self._validate())
            if progress.best_step == 0:
                self._save()
        stopped = self._limit_reached() or self._prefetch() or self._reason_to_pause()
        if stopped == "completed":
            self._save()  # Even a run of no steps stores its weights.
        return stopped

    def _after_step(self, dispatched: Dispatched) -> str | None:
        """Does what is due after a step, and says why to stop, if so."""
        progress, timetable = self.progress, self.timetable
        self.rescue = None
        self.hub.tick(self._step)
        self.archive.note_position(self.loop.feed)
        self.archive.note_batch(self._step, dispatched.batches[-1])
        # If the user's code fails below, a resumed run takes this step up again from here.
        self.rescue = _Rescue(self._step, copy.copy(progress), dispatched.output.metrics)
        # Only reading the next batch tells whether this step was the last.
        ended = self._limit_reached() or self._prefetch()

        is_scheduled = self._is_due(timetable.eval_every)
        is_validation_step = is_scheduled or ended is not None
        valid = self._validate() if is_validation_step else None
        notes = Notes()
        timing = {"is_validation_step": is_validation_step, "is_scheduled": is_scheduled}
        event = Event(self.loop, dispatched, valid, notes, **timing)
        # After a validation the devices are idle, so the callbacks' time is not training time.
        with self.loop.clock.timing("validating") if valid else contextlib.nullcontext():
            self.callbacks(event)
        if valid is not None and self.loop.replaced_parts & _SCORED_PARTS:
            # The best score and the result must be those of the weights that are stored.
            valid = self.validation.measure(self.loop)
        self._record(valid)
        # The validation may have used up the patience.
        ended = event.stop_reason or ended or self._limit_reached()
        if ended:
            progress.ended, progress.limits = ended, self._limits
            if valid is None:
                self._record(self._validate())
        self.rescue = None
        self._log(notes, end_window=ended is not None or self._is_row_due())

        is_checkpoint_due = self._poll() or self._is_due(timetable.checkpoint_every)
        # If a phase's first step fails, the state is already that phase's, and cannot be rescued.
        is_checkpoint_due |= any(stage.start == self._step for stage in self.stages)
        stopped = ended or self._reason_to_pause()
        if stopped or is_checkpoint_due or progress.best_step == self._step:
            self._save()
        self.rescue = _Rescue(self._step, progress, None)  # In case the next step cannot be traced.
        return stopped

    def _save_after(self, error: BaseException) -> None:
        """Saves the last sound state, if there is one and all processes can take part."""
        rescue = self.rescue if self.rescue and self.rescue.step == self._step else None
        where = rescue and [rescue.step, rescue.unfinished is None]
        if (
            not self.failures.announce(error, where)
            or rescue is None
            or self.config.run_dir is None
        ):
            return
        try:
            self.loop.wait()
            if rescue.unfinished is not None:  # The resumed run calls this step's callbacks again.
                self.loop.undo_replacements()
            self.archive.save(self.loop, rescue.progress, rescue.unfinished)
            self.archive.finish({"step": self._step, "stopped": "error", "valid": {}})
        except Exception as obstacle:
            error.add_note(f"The state after step {self._step} could not be saved: {obstacle}")
        else:
            error.add_note(f"The run is saved after step {self._step}, and resumes from there.")
            self.hub.record(f"Saved after step {self._step}, because of {error!r}")

    def _say_nothing_was_trained(self, stopped: str) -> None:
        if self.progress.ended and self.config.run_dir is not None:
            limit = "patience" if stopped == "early stopping" else "steps"
            go_on = "" if stopped == "data ended" else f" To go on, raise {limit} (--{limit})."
            reason = (
                f"{self.config.run_dir} had ended already ({stopped}).{go_on} "
                "To start again, choose a new run_dir (--run-dir)."
            )
        else:
            reason = f"the run stopped before it took a step ({stopped}, at step {self._step})."
        # To ask for a run of no steps is a way to store weights, and no surprise.
        is_surprise = self.timetable.steps != 0 and processes.is_first()
        self.hub.say(f"Nothing was trained: {reason}", even_if_quiet=is_surprise)

    def _finish(self, stopped: str) -> Result:
        progress = self.progress
        valid = progress.valid
        is_in_a_hurry = self.stop_signal or self.read_error
        if self.validation and progress.valid_step != self._step and not is_in_a_hurry:
            # This is for the result alone, since a pause logs nothing.
            valid = self.validation.measure(self.loop)
        summary = {
            "step": self._step,
            "stopped": stopped,
            "train": progress.train,
            "valid": valid,
            "best_step": progress.best_step,
            "best_score": progress.best_score,
        }
        with self.loop.clock.timing("saving"):
            self.archive.finish(summary)
        self.hub.say(f"Stopped after step {self._step} ({stopped}): {self.loop.clock}")
        state = self.loop.state()
        load_best = self.archive.best_state_loader(progress.best_step)
        return Result(state, **summary, run_dir=self.config.run_dir, _load_best=load_best)

    # Deciding what is due.

    @property
    def _step(self) -> int:
        return self.loop.steps_taken

    @property
    def _limits(self) -> list[int | None]:
        return [self.timetable.steps, self.config.patience, *(x.start for x in self.stages[1:])]

    def _is_due(self, period: int | None) -> bool:
        return period is not None and self._step % period == 0

    def _is_row_due(self) -> bool:
        """The training log has a row every `log_every` steps, and at more frequent validations."""
        log_every, eval_every = self.config.log_every, self.timetable.eval_every
        validates_more_often = bool(self.validation) and (eval_every or log_every) < log_every
        return self._is_due(log_every) or (validates_more_often and self._is_due(eval_every))

    def _limit_reached(self) -> str | None:
        if self.timetable.steps is not None and self._step >= self.timetable.steps:
            return "completed"
        if self.config.patience is not None and self.progress.stale >= self.config.patience:
            return "early stopping"
        return None

    def _reason_to_pause(self) -> str | None:
        if self.stop_signal:
            return signal.Signals(self.stop_signal).name
        if self.read_error is not None:
            return "unreadable data"
        stop_at = self.config.stop_at
        return "stop_at" if stop_at is not None and self._step >= stop_at else None

    def _steps_until_due(self) -> int:
        """How many steps the next call may fuse before something else is due."""
        config, step = self.config, self._step
        if config.fuse == 1 or config.debug:
            return 1
        periods = [config.log_every, self.timetable.eval_every, self.timetable.checkpoint_every]
        periods += self.callbacks.periods
        first_profiled, last_profiled = config.profile or (0, 0)
        marks = [self.timetable.steps, config.stop_at, first_profiled - 1, last_profiled]
        marks += [stage.start for stage in self.stages]
        distances = [period - step % period for period in periods if period]
        distances += [mark - step for mark in marks if mark and mark > step]
        return min(config.fuse, *distances)

    def _poll(self) -> bool:
        """Takes note of any signal, and says whether the clock calls for a checkpoint."""
        if not self.poll.is_due():
            return False
        if jax.process_count() > 1:
            self.loop.wait()
        own = Verdict(self.signals.received, self.archive.is_overdue())
        self.archive.raise_if_failed()
        self.stop_signal, is_overdue = self.poll.agree(own)
        return is_overdue

    # Doing it.

    def _compile_ahead(self) -> None:
        """Lets the programs of the first validation compile while the steps before it run."""
        loop, ema = self.loop, self.config.use_ema
        with loop.clock.timing("compiling"):
            self.validation.compile_ahead(loop)
            for loader, fn in self.callbacks.predictions:
                compile_ahead("predict", fn, loop.step, loop.state(keep=False), loader, ema=ema)

    def _prefetch(self) -> str | None:
        """Reads the next batches. If there are none left, it returns that reason to end."""
        if self.loop.prefetch(self._steps_until_due()):
            return None
        self.read_error = self.loop.feed.error
        if self.read_error is not None:
            if jax.process_count() > 1:  # The others may have their batch, and so not pause.
                raise self.read_error
            return None
        if self.timetable.steps is not None or self.stages[-1].start > self._step:
            total = "" if self.timetable.steps is None else f" of {self.timetable.steps}"
            warn(
                f"The batches ran out after step {self._step}{total}. "
                "`fit` goes through an iterable once: repeat it, or use a Loader."
            )
        return "data ended"

    def _validate(self) -> dict[str, Any] | None:
        if not self.validation:
            return None
        valid = self.validation.measure(self.loop)
        self.hub.log_row(self._step, self.loop.feed.epoch(self._step), "valid", valid)
        return valid

    def _record(self, valid: dict[str, Any] | None) -> None:
        if valid is not None:
            self.progress.record_validation(
                self._step,
                valid,
                self.config,
                default_metric=self.validation.default_metric,
                is_scheduled=self._is_due(self.timetable.eval_every),
                is_ensemble=bool(self.loop.state(keep=False).key.shape),
            )

    def _log(self, notes: Notes, *, end_window: bool) -> None:
        """Logs what the callbacks noted, and with `end_window` the steps since the last row."""
        if not (end_window or notes.scalars or notes.images):
            return
        self.loop.wait()
        step, row = self._step, notes.scalars
        if end_window:
            steps, metrics = self.progress.window.steps, self.progress.window.drain()
            self.progress.train = row = metrics | row
            self.hub.log_speed(step, self.speedometer.lap(metrics, steps), self.loop.clock)
        if row:
            self.hub.log_row(step, self.loop.feed.epoch(step), "train", row)
        for name, image in notes.images.items():
            self.hub.log_image(step, name, image)

    def _save(self) -> None:
        self.loop.wait()
        with self.loop.clock.timing("saving"):
            self.archive.save(self.loop, self.progress)
