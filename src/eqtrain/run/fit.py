"""`fit`: a managed run, with validation, logs, checkpoints and resuming.

`fit` puts the parts together, and `_Run` drives them. A batch goes down from the `Feed` through the
`Loop` to the step's `Program`. Its results come back up to `_Run`, which passes them on to the
callbacks, the `Hub` of loggers and the `Archive`. No part calls back into the one above it.
"""

import contextlib
import dataclasses
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.config.plain import recipe_of, to_plain
from eqtrain.data.loader import Loader
from eqtrain.run.archive import Archive, FolderArchive
from eqtrain.run.config import FitConfig, Timetable
from eqtrain.run.evaluate import evaluate
from eqtrain.run.event import Callback, Event, Notes, Periodic
from eqtrain.run.feed import require_trainable
from eqtrain.run.identity import Identity
from eqtrain.run.loggers.hub import Hub
from eqtrain.run.loop import Dispatched, Loop
from eqtrain.run.overview import describe_resumption, describe_start
from eqtrain.run.postmortem import NonFiniteError
from eqtrain.run.profiling import Profiler
from eqtrain.run.progress import Progress, on_host
from eqtrain.run.result import Result
from eqtrain.run.retry import CapacityError, Retry
from eqtrain.run.signals import Poll, Signals, Verdict
from eqtrain.sharding import processes
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, program_for
from eqtrain.store.folder import RunFolder
from eqtrain.store.weights import load_weights


@typechecked
def fit(
    step: Step,
    state: TrainState,
    batches: Any,
    config: FitConfig,
    *,
    valid: Loader | Callable[[TrainState], Mapping[str, Any]] | None = None,
    valid_fn: Callable[..., Any] | None = None,
    callbacks: Iterable[Callback] = (),
    loggers: Iterable[Any] = (),
    metadata: Any = None,
    retry: Retry | None = None,
) -> Result:
    """Trains until `config` says to stop. With a `run_dir`, repeating the call resumes.

    On SIGTERM or Ctrl-C it finishes the step and saves; then it exits with status 143, or
    raises `Interrupted`. Too many non-finite steps in a row raise a `NonFiniteError`.

    Args:
        step: From `make_step` or `alternate`.
        state: Where a new run starts. It stays valid, unless the step has `donate=True`.
        batches: A `Loader`, or any iterable of global batches.
        config: When to log, validate, save and stop. The fields that a subclass adds are stored
            and compared like `metadata`.
        valid: A loader to `evaluate` on, or a function from the state to metrics. If the function
            has an attribute `fingerprint`, resuming compares that.
        valid_fn: What `evaluate` runs on that loader, if not the loss.
        callbacks: Functions of an `Event`. They run after each step on every process, after
            validation and before the checkpoint.
        loggers: `Logger`s besides the console and the run folder's own.
        metadata: A dataclass or a mapping with the settings that eqtrain cannot see, such as
            the learning rate. It is stored, and a resumed run must have the same.
        retry: Makes a larger step when a `Demand` exceeds its capacity; the same batch then runs
            again. It gets a dict with the largest need of each `Demand` that has overflowed so
            far. The dict is stored, so a resumed run goes on with the same step.
    """
    if valid is None and (config.patience is not None or config.best_metric is not None):
        raise InputError(
            "patience and best_metric judge validation metrics, so the run needs `valid` data. "
            "On the command line, hold some out or set --best-metric None --patience None."
        )
    metadata = None if metadata is config else metadata
    _require_metadata(metadata)
    require_trainable(batches, step)
    callbacks = list(callbacks)
    if config.fuse > 1:
        _require_fusable(batches, callbacks)
    description = _describe(config, metadata, batches)
    timetable = Timetable.of(config, getattr(batches, "steps_per_epoch", None))
    folder = None if config.run_dir is None else RunFolder(config.run_dir)

    with contextlib.ExitStack() as resources:
        resources.enter_context(outside_any_mesh())
        signals = resources.enter_context(Signals(quiet=config.quiet or not processes.is_first()))
        archive = Archive(config)
        if folder is not None:
            identity = Identity.of(step, state, batches, valid, config, metadata)
            archive = FolderArchive(folder, config, identity, resources)

        given, resumed = state, archive.resume(_outline(step, state))
        hub = Hub(folder, list(loggers), steps=timetable.steps, quiet=config.quiet)
        resources.callback(hub.close)
        if resumed is not None:
            state = resumed.state
        elif config.init_weights is not None:
            state = _start_from(config.init_weights, step, state)
        if step.donate and state is not given:
            for array in trees.split(given)[0]:
                array.delete()
        archive.begin(description, resumed, timetable.steps)
        hub.open(None if resumed is None else int(state.step), description)
        if folder is not None or not config.quiet:
            hub.say(describe_start(step, state))

        progress = Progress() if resumed is None else resumed.progress
        loop = Loop(
            step,
            state,
            batches,
            donate=step.donate or state is not given,
            max_nonfinite=1 if config.debug and config.max_nonfinite else config.max_nonfinite,
            retry=retry,
            needs=progress.needs,
            fuse=1 if config.debug else config.fuse,
        )
        resources.callback(loop.close)
        if resumed is not None:
            loop.feed.seek(resumed.position)
            hub.say(describe_resumption(state, resumed.changes, timetable.steps))
        if config.debug:
            resources.enter_context(jax.disable_jit())
            resources.enter_context(jax.debug_nans(True))
        profiler = None
        if folder is not None and config.profile is not None:
            profiler = resources.enter_context(Profiler(folder, *config.profile))
        run = _Run(
            config=config,
            timetable=timetable,
            loop=loop,
            progress=progress,
            archive=archive,
            hub=hub,
            signals=signals,
            profiler=profiler,
            callbacks=callbacks,
            measure=_validation(loop, valid, valid_fn, ema=config.use_ema),
        )
        return run.run()


@dataclasses.dataclass(kw_only=True)
class _Run:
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
    signals: Signals
    profiler: Profiler | None
    callbacks: Sequence[Callback]
    measure: Callable[[], dict[str, Any]] | None
    """Computes the validation metrics of the loop's current state."""
    poll: Poll = dataclasses.field(default_factory=Poll)
    stop_signal: int = 0
    """The signal that all processes have agreed to stop for."""
    read_error: Exception | None = None
    """Why the next batch could not be read."""

    def run(self) -> Result:
        first_step = self.loop.steps_taken
        try:
            stopped = self._before_first_step()
            while stopped is None:
                if self.profiler is not None:
                    self.profiler.before_step(self.loop)
                stopped = self._after_step(self.loop.advance())
        except NonFiniteError as error:
            self.archive.save_postmortem(error)
            self.hub.record("\n".join([str(error), *getattr(error, "__notes__", ())]))
            raise
        if first_step == self.loop.steps_taken > 0 and self.progress.ended:
            self.hub.say(
                f"Nothing was trained: {self.config.run_dir} had ended already. "
                "Raise steps to go on, or choose a new run_dir to start again."
            )
        result = self._finish(stopped)
        if self.read_error is not None:
            raise self.read_error
        if self.stop_signal or self.signals.received:
            self.signals.act_on(self.stop_signal or self.signals.received, result.state)
        return result

    def _before_first_step(self) -> str | None:
        """Gets the first batch ready, or says why there is no step to take."""
        progress = self.progress
        if progress.ended is not None and progress.limits == self._limits:
            return progress.ended
        progress.ended = None
        self.archive.note_position(self.loop.feed)
        if self.config.eval_at_start and self._step == 0 and progress.valid_step is None:
            self._validate()
            if progress.best_step == 0:
                self._save()
        stopped = self._limit_reached() or self._prefetch() or self._reason_to_pause()
        if stopped == "completed":
            self._save()  # Even a run of no steps stores its weights.
        return stopped

    def _after_step(self, dispatched: Dispatched) -> str | None:
        """Does what is due after a step, and says why to stop, if so."""
        progress, timetable = self.progress, self.timetable
        progress.window.add(dispatched.output, len(dispatched.batches))
        self.hub.tick(self._step)
        self.archive.note_position(self.loop.feed)
        # Only reading the next batch tells whether this step was the last.
        ended = self._limit_reached() or self._prefetch()

        is_validation_step = ended is not None or self._is_due(timetable.eval_every)
        valid = self._validate() if is_validation_step else None
        notes = Notes()
        event = Event(self.loop, dispatched, valid, notes, is_validation_step=is_validation_step)
        self._call_back(event)
        # The validation may have used up the patience.
        ended = event.stop_reason or ended or self._limit_reached()
        if ended:
            progress.ended, progress.limits = ended, self._limits
            if valid is None:
                self._validate()
        self._log(notes, end_window=ended is not None or self._is_due(self.config.log_every))

        is_checkpoint_due = self._poll() or self._is_due(timetable.checkpoint_every)
        stopped = ended or self._reason_to_pause()
        if stopped or is_checkpoint_due or progress.best_step == self._step:
            self._save()
        return stopped

    def _finish(self, stopped: str) -> Result:
        progress = self.progress
        valid = progress.valid
        is_in_a_hurry = self.stop_signal or self.read_error
        if self.measure and progress.valid_step != self._step and not is_in_a_hurry:
            valid = self.measure()  # For the result alone, since a pause logs nothing.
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
        load_best = self.archive.best_state_loader(progress.best_step, state)
        return Result(state, **summary, run_dir=self.config.run_dir, _load_best=load_best)

    # Deciding what is due.

    @property
    def _step(self) -> int:
        return self.loop.steps_taken

    @property
    def _limits(self) -> list[int | None]:
        return [self.timetable.steps, self.config.patience]

    def _is_due(self, period: int | None) -> bool:
        return period is not None and self._step % period == 0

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
        periods += [x.period if isinstance(x, Periodic) else 1 for x in self.callbacks]
        first_profiled, last_profiled = config.profile or (0, 0)
        marks = self.timetable.steps, config.stop_at, first_profiled - 1, last_profiled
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
        self.stop_signal, is_overdue = self.poll.agree(own)
        return is_overdue

    # Doing it.

    def _prefetch(self) -> str | None:
        """Reads the next batches. If there are none left, it returns that reason to end."""
        if self.loop.prefetch(self._steps_until_due()):
            return None
        self.read_error = self.loop.feed.error
        if self.read_error is not None:
            if jax.process_count() > 1:  # The other processes would not join in the save.
                raise self.read_error
            return None
        if self.timetable.steps is not None:
            warn(
                f"The batches ran out after step {self._step} of {self.timetable.steps}. "
                "`fit` goes through an iterable once: repeat it, or use a Loader."
            )
        return "data ended"

    def _validate(self) -> dict[str, Any] | None:
        if self.measure is None:
            return None
        valid = self.measure()
        is_scheduled = self._is_due(self.timetable.eval_every)
        self.progress.record_validation(self._step, valid, self.config, is_scheduled=is_scheduled)
        self.hub.log_row(self._step, self.loop.feed.epoch(self._step), "valid", valid)
        return valid

    def _call_back(self, event: Event) -> None:
        # After a validation the devices are idle, so the callbacks' time is not training time.
        with self.loop.clock.timing("validating") if event.valid else contextlib.nullcontext():
            for callback in self.callbacks:
                callback(event)

    def _log(self, notes: Notes, *, end_window: bool) -> None:
        """Logs what the callbacks noted, and with `end_window` the means since the last row."""
        if not (end_window or notes.scalars or notes.images):
            return
        self.loop.wait()
        step, row = self._step, notes.scalars
        if end_window:
            self.progress.train = row = self.progress.window.drain() | row
            self.hub.log_speed(step, self.loop.clock)
        if row:
            self.hub.log_row(step, self.loop.feed.epoch(step), "train", row)
        for name, image in notes.images.items():
            self.hub.log_image(step, name, image)
        self.archive.raise_if_failed()

    def _save(self) -> None:
        self.loop.wait()
        with self.loop.clock.timing("saving"):
            self.archive.save(self.loop, self.progress)


def _require_metadata(metadata: Any) -> None:
    if not (isinstance(metadata, Mapping | None) or dataclasses.is_dataclass(metadata)):
        raise InputError(f"metadata is a dataclass or a mapping, not a {type(metadata).__name__}.")
    if isinstance(metadata, FitConfig):
        raise InputError(f"This {type(metadata).__name__} is a FitConfig. Pass it as `config`.")


def _require_fusable(batches: Any, callbacks: Iterable[Callback]) -> None:
    if not isinstance(batches, Loader):
        raise InputError("fuse needs a Loader, whose batches all have one shape. Set it to 1.")
    if not all(isinstance(callback, Periodic) for callback in callbacks):
        warn("A callback runs after every step, so none are fused. Wrap it in `eqtrain.every`.")


def _validation(
    loop: Loop, valid: Any, valid_fn: Callable[..., Any] | None, *, ema: bool
) -> Callable[[], dict[str, Any]] | None:
    """A function that validates the loop's current state, or `None` if there is no `valid`."""

    def measure() -> dict[str, Any]:
        loop.wait()
        with loop.clock.timing("validating"):
            if not isinstance(valid, Loader):
                return on_host(valid(loop.state()))
            while True:
                try:
                    state = loop.state(keep=False)
                    return on_host(evaluate(loop.step, state, valid, valid_fn, ema=ema))
                except CapacityError as overflow:
                    loop.enlarge(overflow)

    return None if valid is None else measure


def _describe(config: FitConfig, metadata: Any, batches: Any) -> dict[str, Any]:
    """The sections of `config.yaml`."""
    given = getattr(config, "given", config)
    sections = {
        "recipe": recipe_of(type(config)),
        "config": config,
        "given": None if given is config else given,
        "metadata": metadata,
        "data": batches.source.fingerprint if isinstance(batches, Loader) else None,
    }
    return {name: to_plain(value) for name, value in sections.items() if value is not None}


def _outline(step: Step, state: TrainState) -> TrainState:
    """`state` with the shape, type and sharding of each array in the array's place."""
    program, arrays = program_for(step, state)
    return program.unflatten(
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        for array, sharding in zip(arrays, program.shardings, strict=True)
    )


def _start_from(path: Path, step: Step, state: TrainState) -> TrainState:
    """A first state with the arrays of a weights file, or of a run folder's `model.h5`."""
    like = state.model, state.model_state
    loaded = load_weights(path, like, which="last")
    model, model_state = eqx.combine(eqx.filter(loaded, eqx.is_array), like)
    return step.init(model, key=state.key, model_state=model_state)
