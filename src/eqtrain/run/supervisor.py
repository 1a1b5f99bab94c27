"""What `fit` does after each step: validate, call back, log, save, and decide whether to stop."""

import contextlib
import dataclasses
import functools
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from eqtrain._base.errors import warn
from eqtrain.run import postmortem
from eqtrain.run.checkpoints import load_state
from eqtrain.run.config.fit import FitConfig, Timetable
from eqtrain.run.event import Callback, Event, Notes, Periodic
from eqtrain.run.loggers.hub import Hub
from eqtrain.run.loop import Loop
from eqtrain.run.progress import Progress, on_host
from eqtrain.run.result import Result
from eqtrain.run.signals import Agreement, Signals, Verdict
from eqtrain.run.store import Store
from eqtrain.step.state import TrainState

_SUMMARY = "step", "stopped", "train", "valid", "best_step", "best_score"


@dataclasses.dataclass
class Supervisor:
    """A run either ends for good, or pauses (at `stop_at`, on a signal, or at unreadable data).

    A pause logs nothing of its own, so that the logs equal those of an unbroken run.
    """

    loop: Loop
    config: FitConfig
    timetable: Timetable
    progress: Progress
    store: Store | None
    hub: Hub
    signals: Signals
    valid: Callable[[], Mapping[str, Any]] | None
    callbacks: Sequence[Callback]

    def __post_init__(self) -> None:
        self._agreement = Agreement()
        self._profiler = contextlib.ExitStack()
        self._signal = 0
        self._best_state: TrainState | None = None
        self._hinted = False
        self._unreadable: Exception | None = None

    def run(self) -> Result:
        try:
            with self._profiler:
                stopped = self._start()
                while stopped is None:
                    stopped = self._take_step()
        except postmortem.NonFiniteError as error:
            self._keep_evidence(error)
            raise
        if self.loop.step and not self.loop.clock.examples and self.progress.ended:
            self.hub.console.say(
                f"Nothing was trained: {self.config.run_dir} had ended already. "
                "Raise steps to go on, or choose a new run_dir to start again."
            )
        result = self._finish(stopped)
        if self._unreadable is not None:
            raise self._unreadable
        if number := self._signal or self.signals.received:
            self.signals.leave(number, result.state)
        return result

    def _start(self) -> str | None:
        """Why there is nothing to do, if so."""
        progress, config = self.progress, self.config
        if progress.ended is not None and progress.limits == self._limits:
            return progress.ended
        progress.ended = None
        if config.eval_at_start and self.loop.step == 0 and progress.valid_step is None:
            self._validate()
            if progress.best_step == 0 and self.timetable.steps != 0:
                self._save(self.loop.feed.position)
        stopped = self._limit_reached() or self._fetch() or self._pause()
        if stopped == "completed" and self.store is not None and not self.store.checkpoints.steps():
            self._save(self.loop.feed.position)  # A run of no steps still has its weights.
        return stopped

    def _take_step(self) -> str | None:
        loop, config, progress = self.loop, self.config, self.progress
        self._profile()
        taken = loop.advance(self._steps_at_once())
        progress.window.add(taken.rows or taken.metrics, len(taken.batches) if taken.rows else None)
        self.hub.console.tick(loop.step)
        position = loop.feed.position if self.store else None
        ended = self._limit_reached() or self._fetch()

        is_review, notes = bool(ended) or self._is_due(self.timetable.eval_every), Notes()
        valid = self._validate() if is_review else None
        event = Event(loop, taken, valid, notes, is_review=is_review)
        ended = self._call_back(event) or ended or self._limit_reached()
        if ended:
            progress.ended, progress.limits = ended, self._limits
            if valid is None:
                self._validate()
        self._log(notes, with_window=bool(ended) or self._is_due(config.log_every))

        due = self._poll() or self._is_due(self.timetable.checkpoint_every)
        stopped = ended or self._pause()
        if due or stopped or progress.best_step == loop.step:
            self._save(position)
        return stopped

    def _steps_at_once(self) -> int:
        """As many as may be fused before anything else is due."""
        config, step = self.config, self.loop.step
        if config.fuse == 1 or config.debug:
            return 1
        periods = [config.log_every, self.timetable.eval_every, self.timetable.checkpoint_every]
        periods += [x.period if isinstance(x, Periodic) else 1 for x in self.callbacks]
        first, last = config.profile or (0, 0)
        marks = self.timetable.steps, config.stop_at, first - 1, last
        until = [period - step % period for period in periods if period]
        return min(config.fuse, *until, *(mark - step for mark in marks if mark and mark > step))

    def _call_back(self, event: Event) -> str | None:
        # After a validation the devices are idle, so the time is the callbacks' own.
        with self.loop.clock.timing("validating") if event.valid else contextlib.nullcontext():
            for callback in self.callbacks:
                callback(event)
        return event.stop_reason

    @property
    def _limits(self) -> list[int | None]:
        return [self.timetable.steps, self.config.patience]

    def _is_due(self, period: int | None) -> bool:
        return period is not None and self.loop.step % period == 0

    def _limit_reached(self) -> str | None:
        if self.timetable.steps is not None and self.loop.step >= self.timetable.steps:
            return "completed"
        if self.config.patience is not None and self.progress.stale >= self.config.patience:
            return "early stopping"
        return None

    def _pause(self) -> str | None:
        if self._signal:
            return signal.Signals(self._signal).name
        if self._unreadable is not None:
            return "unreadable data"
        stop_at = self.config.stop_at
        return "stop_at" if stop_at is not None and self.loop.step >= stop_at else None

    def _fetch(self) -> str | None:
        try:
            if self.loop.fetch():
                return None
        except Exception as error:
            if jax.process_count() > 1:  # The others would not join in the save.
                raise
            self._unreadable = error
            return None
        if self.timetable.steps is not None:
            warn(
                f"The batches ran out after step {self.loop.step} of {self.timetable.steps}. "
                "`fit` goes through an iterable once: repeat it, or use a Loader."
            )
        return "data ended"

    def _poll(self) -> bool:
        """Takes note of signals, and says whether it is time for a checkpoint."""
        if not self._agreement.is_due():
            return False
        if jax.process_count() > 1:
            self.loop.wait()
        own = Verdict(self.signals.received, self.store is not None and self.store.is_overdue)
        self._signal, overdue = self._agreement.reach(own)
        return overdue

    def _measure(self) -> dict[str, Any]:
        if self.valid is None:
            return {}
        self.loop.wait()
        with self.loop.clock.timing("validating"):
            return on_host(self.valid())

    def _validate(self) -> dict[str, Any] | None:
        if self.valid is None:
            return None
        step, config = self.loop.step, self.config
        scheduled = self._is_due(self.timetable.eval_every)
        self.progress.judge(step, measured := self._measure(), config, scheduled=scheduled)
        self.hub.log_row(step, self._epoch, "valid", measured)
        wanted = config.best_metric is not None or config.patience is not None
        if self.store is None and wanted and self.progress.best_step == step:
            self._best_state = self.loop.state()
        return measured

    def _log(self, notes: Notes, *, with_window: bool) -> None:
        if not (with_window or notes.scalars or notes.images):
            return
        self.loop.wait()
        step, row = self.loop.step, notes.scalars
        if with_window:
            self.progress.train = row = self.progress.window.drain() | row
            self.hub.log_scalars(step, "speed", self.loop.clock.lap())
            self._hint_at_slow_data()
        if row:
            self.hub.log_row(step, self._epoch, "train", row)
        for name, image in notes.images.items():
            self.hub.log_image(step, name, image)
        if self.store is not None:
            self.store.writer.check()

    @property
    def _epoch(self) -> int:
        return self.loop.feed.epoch(max(self.loop.step - 1, 0))

    def _hint_at_slow_data(self) -> None:
        clock = self.loop.clock
        waiting = clock.seconds["waiting_for_data"]
        if not self._hinted and waiting > max(clock.training / 2, 0.5):
            self._hinted = True
            self.hub.console.say(
                f"Hint: {waiting / clock.training:.0%} of the time goes to waiting for data. "
                "Give the loader more workers, or convert the images with `eqtrain pack`."
            )

    def _save(self, position: Any) -> None:
        self.loop.wait()
        if self.store is not None:
            with self.loop.clock.timing("saving"):
                self.store.save(self.loop.state(keep=False), self.progress, position)

    def _profile(self) -> None:
        if self.config.profile is None or self.config.run_dir is None:
            return
        first, last = self.config.profile
        if self.loop.step + 1 in (first, last + 1):
            self.loop.wait()
            self._profiler.close()
        if self.loop.step + 1 == first:
            self._profiler.enter_context(jax.profiler.trace(self.config.run_dir / "tensorboard"))

    def _keep_evidence(self, error: postmortem.NonFiniteError) -> None:
        if self.store is not None:
            run_dir = self.store.run_dir
            postmortem.save(error.report, run_dir)
            error.add_note(
                f"The state and the batch are in {run_dir / postmortem.FOLDER}. "
                f"eqtrain.replay(step, {str(run_dir)!r}, state) takes that step again."
            )
            self.hub.console.record("\n".join([str(error), *error.__notes__]))
            self.store.write_summary(
                {"step": error.report.step, "stopped": "non-finite", "valid": {}}
            )

    def _finish(self, stopped: str) -> Result:
        loop, progress, store = self.loop, self.progress, self.store
        valid = progress.valid
        if progress.valid_step != loop.step and not (self._signal or self._unreadable):
            valid = self._measure()
        state, best_state = loop.state(), self._best_state
        load_best = lambda: best_state  # noqa: E731
        if store is not None and progress.best_step is not None:
            load_best = functools.partial(load_state, store.run_dir, state, step=progress.best_step)
        result = Result(
            state,
            loop.step,
            stopped,
            progress.train,
            valid,
            progress.best_step,
            progress.best_score,
            self.config.run_dir,
            load_best,
        )
        if store is not None:
            with loop.clock.timing("saving"):
                store.writer.wait()
            store.write_summary({name: getattr(result, name) for name in _SUMMARY})
        self.hub.console.say(f"Stopped after step {loop.step} ({stopped}): {loop.clock}")
        return result
