"""`fit`: a managed run. Its whole loop is `_train`: step, validate, call back, log, save.

`start.py` gets a run ready for its first step, and `loop.py` takes the steps.

A run stops in one of two ways, and functions here return the reason as text. It *ends* when it has
taken its steps, run out of data or patience, or a callback says so; it then validates and logs a
last time. It *pauses* at `stop_at`, on a signal or at an unreadable batch; it then only saves, so
that after resuming its logs equal those of a run that never paused.
"""

import contextlib
import copy
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from eqtrain._base.errors import InputError, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.run.batches import require_trainable
from eqtrain.run.config import FitConfig, Timetable
from eqtrain.run.evaluate import compile_ahead
from eqtrain.run.events import Callback, Event, Notes
from eqtrain.run.logs.overview import describe_idle_launch, describe_phase
from eqtrain.run.logs.speed import require_sum, speed_row
from eqtrain.run.logs.window import Window
from eqtrain.run.loop import Taken
from eqtrain.run.phases import Stage, stages_of
from eqtrain.run.postmortem import NonFiniteError, StepError
from eqtrain.run.progress import Progress
from eqtrain.run.result import Result
from eqtrain.run.retry import Retry
from eqtrain.run.start import Run, start
from eqtrain.run.validation import Validation
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step
from eqtrain.step.tally import unwrapped
from eqtrain.store.stored_arrays import DamagedCheckpointError

_SCORED_PARTS = {"model", "model_state", "ema_model", "ema_state", "opt_state"}


@typechecked
def fit(
    step: Step,
    state: TrainState,
    batches: Any,
    config: FitConfig,
    *,
    valid: Any = None,
    valid_fn: Callable[..., Any] | None = None,
    test: Any = None,
    callbacks: Iterable[Callback] = (),
    loggers: Iterable[Any] = (),
    metadata: Any = None,
    retry: Retry | None = None,
    phases: Mapping[Any, Any] | None = None,
) -> Result:
    """Trains until `config` says to stop. With a `run_dir`, repeating the call resumes.

    Use it for any run that you want logged, validated and saved.

    On SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C it finishes the step and saves. Then it exits with the
    signal's usual status, or for Ctrl-C raises `Interrupted`. After an error in a step, in
    validation, in a callback or in the data, it saves before it raises. Too many non-finite steps
    in a row raise a `NonFiniteError`.

    Args:
        step: From `make_step`, `custom_step`, `alternate` or `ensemble`.
        state: Where a new run starts. It stays valid, unless the step has `donate=True`.
        batches: A `Loader`, any iterable of global batches, or `None` if the loss needs no data
            and draws from its key.
        config: When to log, validate, save and stop. The fields that a subclass adds are stored
            and compared like `metadata`.
        valid: A loader or a list of batches to `evaluate` on, or a function from the state to
            metrics. If the function has an attribute `loader` or `fingerprint`, a resumed run
            compares that data with what it was. A dict of several, such as `{"a": ..., "b": ...}`,
            gives metrics such as `a/loss` and `b/loss`.
        valid_fn: The function that `evaluate` runs on `valid`. By default it is the loss.
        test: Like `valid`, but scored only once the run has ended, and with its best weights.
        callbacks: Functions of an `Event`. They run after each step on every process, after
            validation and before the checkpoint. If a callback has `state_dict` and
            `load_state_dict`, the checkpoint stores its state too.
        loggers: `Logger`s besides the console and the run folder's own.
        metadata: A dataclass or a mapping with the settings that eqtrain cannot see, such as
            the learning rate. It is stored, and a resumed run must have the same.
        retry: Makes a larger step when a `Demand` exceeds its capacity; the same batch then runs
            again. It gets a dict with the largest need of each `Demand` that has overflowed so
            far. The dict is stored, so a resumed run goes on with the same step.
        phases: Changes of the step or the data during the run. Each key is the number of steps, or
            of epochs as in `"3ep"`, after which its `Phase` begins.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> train, valid = (et.Loader(x, 8) for x in et.data.split(np.linspace(-1, 1, 32), 0.25))
    >>> config = et.FitConfig(steps=50, run_dir="runs/line", quiet=True)
    >>> result = et.fit(step, state, train, config, valid=valid)
    >>> result.stopped, round(result.state.model.weight.item(), 2), round(result.valid["loss"], 4)
    ('completed', 3.0, 0.0)

    See also: `et.FitConfig`, `et.Result`, `et.train`, `et.evaluate`, `et.load_weights`.
    """
    validation = Validation(valid, valid_fn, config, test)
    require_trainable(batches, step)
    state = step.compiler.accept(state)
    timetable = Timetable.of(config, getattr(batches, "steps_per_epoch", None))
    stages = stages_of(Stage(0, step, retry, batches, 0), phases or {}, steps=timetable.steps)
    config._before_run(stages, state)
    with contextlib.ExitStack() as resources:
        own = callbacks, list(loggers), None if metadata is config else metadata
        run = start(resources, stages, state, config, timetable, validation, *own)
        result = _finish(run, _train(run))
    if number := run.poll.signal or run.signals.received:
        run.signals.act_on(number, result.state)
    return result


def _train(run: Run) -> str:
    """Takes steps until the run ends or pauses, and says why."""
    loop, agenda, is_first = run.loop, run.agenda, True
    sound_step = None  # A step whose state can be saved, should anything fail now.
    try:
        stopped = None if run.unfinished else _before_first_step(run)
        while not stopped:
            # 1. Step. A resumed run may first have to finish one that an error cut short.
            taken = run.unfinished = run.unfinished or _step(run)
            step = sound_step = taken.step
            run.hub.tick(step)
            # Only reading the next batch tells whether this step was the last. But a generator may
            # look at the model, and so has to wait for the callbacks that hand it on.
            ended, reads_early = (
                agenda.reason_to_end(step, run.progress.stale),
                loop.feed.reads_early,
            )
            if reads_early and not ended:
                ended = _prefetch(run)

            # 2. Validate.
            validates, notes = agenda.validates_at(step) or ended is not None, Notes()
            valid = _validate(run) if validates else None

            # 3. Call back.
            valid, reason = _call_back(run, run.callbacks, taken, valid, notes, validates)
            progress = _scored(run, valid)
            ended = reason or ended or agenda.reason_to_end(step, progress.stale)
            if not reads_early and not ended and (ended := _prefetch(run)) and not validates:
                at_the_end = run.callbacks.at_the_end
                valid, _ = _call_back(run, at_the_end, taken, _validate(run), notes, True)
                progress = _scored(run, valid)
            if ended:
                progress = _scored(run, _validate(run)) if valid is None else progress
                progress.ended, progress.limits = ended, agenda.limits
            # The user's code is through. A step that is half logged cannot be taken up again.
            run.progress, run.unfinished, sound_step = progress, None, None

            # 4. Log.
            _log(run, notes, ends_row=ended is not None or agenda.logs_at(step))

            # 5. Save.
            is_overdue = run.archive is not None and run.archive.is_overdue()
            is_overdue = run.poll.agree(run.signals.received, is_overdue, loop.wait)
            stopped = ended or _reason_to_pause(run)
            if stopped or is_overdue or agenda.saves_at(step) or progress.best_step == step:
                _save(run)
            sound_step = step
            if is_first and not stopped:
                _compile_ahead(run)
            is_first = False
        return stopped
    except NonFiniteError as error:
        if run.failures.announce(error) and run.archive:
            run.archive.save_postmortem(error)
            run.archive.finish({"step": error.report.step, "stopped": "non-finite", "valid": {}})
        run.hub.record("\n".join([str(error), *getattr(error, "__notes__", ())]))
        raise
    except (Exception, SystemExit) as error:
        _save_after(run, error, is_sound=sound_step == loop.steps_taken)
        raise


def _before_first_step(run: Run) -> str | None:
    """Gets the first batch ready, or says why there is no step to take."""
    step, agenda = run.loop.steps_taken, run.agenda
    if run.progress.ended is not None and run.progress.limits == agenda.limits:
        stopped = run.progress.ended
    else:
        run.progress.ended = None
        if run.config.eval_at_start and step == 0 and run.progress.valid_step is None:
            run.progress = _scored(run, _validate(run))
            if run.progress.best_step == 0:
                _save(run)
        stopped = agenda.reason_to_end(step, run.progress.stale)
        stopped = stopped or _prefetch(run) or _reason_to_pause(run)
        if stopped == "completed":
            _save(run)  # Even a run of no steps stores its weights.
    if stopped:
        # To ask for a run of no steps is a way to store weights, and no surprise.
        is_surprise = agenda.timetable.steps != 0 and processes.is_first()
        ended_in = run.config.run_dir if run.progress.ended else None
        run.hub.say(describe_idle_launch(stopped, step, ended_in), even_if_quiet=is_surprise)
    return stopped


def _prefetch(run: Run) -> str | None:
    """Reads the next batches. If there are none left, it returns that reason to end."""
    loop, agenda, step = run.loop, run.agenda, run.loop.steps_taken
    if loop.prefetch(agenda.steps_until_due(step)):
        return None
    run.read_error = loop.feed.error
    if run.read_error is not None:
        if jax.process_count() > 1:  # The others may have their batch, and so not pause.
            raise run.read_error
        return None
    steps = agenda.timetable.steps
    if steps is not None or any(start > step for start in agenda.phase_starts):
        warn(
            f"The batches ran out after step {step}{'' if steps is None else f' of {steps}'}. "
            "`fit` goes through an iterable once: repeat it, or use a Loader."
        )
    return "data ended"


def _step(run: Run) -> Taken:
    loop, stage, before = run.loop, run.loop.stage, run.loop.steps_taken
    is_first = not loop.clock.work["steps"]
    if run.profiler is not None:
        run.profiler.before_step(loop)
    taken, tally = loop.advance()
    run.progress.window.add(tally, taken.step - before)
    if loop.stage is not stage:
        run.hub.say(describe_phase(stage, loop.stage, loop.state(keep=False)))
    if is_first or loop.stage is not stage:
        if run.config.rate_of is not None:
            require_sum(run.config.rate_of, tally)
        if run.archive:
            run.archive.identity_at(taken.step).see(taken.batch)
    return taken


def _validate(run: Run) -> dict[str, Any] | None:
    if not run.validation:
        return None
    loop, valid = run.loop, run.validation.measure(run.loop)
    run.hub.log_row(loop.steps_taken, loop.feed.epoch(loop.steps_taken), "valid", valid)
    return valid


def _call_back(
    run: Run, call: Callable[..., None], taken: Taken, valid: Any, notes: Notes, validates: bool
) -> tuple[dict[str, Any] | None, str | None]:
    """Returns the validation of the state that the callbacks leave, and their reason to stop."""
    loop, is_scheduled = run.loop, run.agenda.validates_at(taken.step)
    event = Event(loop, taken, valid, notes, validates=validates, is_scheduled=is_scheduled)
    # After a validation the devices are idle, so the callbacks' time is not training time.
    with loop.clock.timing("validating") if valid else contextlib.nullcontext():
        call(event, loop.step.layout.mesh)
    # The score that counts must be that of the weights which are stored.
    if valid is not None and loop.replaced_parts & _SCORED_PARTS:
        valid = run.validation.measure(loop)
    return valid, event.stop_reason


def _scored(run: Run, valid: dict[str, Any] | None) -> Progress:
    """The run's progress with this validation. Its own stays as it is, in case an error follows."""
    if valid is None:
        return run.progress
    progress, step = copy.copy(run.progress), run.loop.steps_taken
    progress.record_validation(
        step,
        valid,
        run.config,
        default_metric=run.validation.default_metric,
        is_scheduled=run.agenda.validates_at(step),
        is_ensemble=run.loop.step.definition.members is not None,
    )
    return progress


def _log(run: Run, notes: Notes, *, ends_row: bool) -> None:
    """Logs what the callbacks noted, and with `ends_row` the steps since the last row."""
    if not (ends_row or notes.scalars or notes.images):
        return
    loop, progress, row = run.loop, run.progress, notes.scalars
    loop.wait()
    step = loop.steps_taken
    if ends_row:
        window, progress.window = progress.window, Window()
        metrics = window.row(loop.step.definition.summarize)
        progress.train = row = metrics | row
        # After resuming, the row also covers steps from before this launch, unlike the clock.
        rated = {k: x / max(window.steps, 1) for k, x in metrics.items() if k == run.config.rate_of}
        run.hub.log_speed(step, speed_row(loop.clock, loop.step.layout.mesh, rated), loop.clock)
    if row:
        run.hub.log_row(step, loop.feed.epoch(step), "train", row)
    for name, image in notes.images.items():
        run.hub.log_image(step, name, image)


def _reason_to_pause(run: Run) -> str | None:
    if run.poll.signal:
        return signal.Signals(run.poll.signal).name
    if run.read_error is not None:
        return "unreadable data"
    stop_at = run.config.stop_at
    return "stop_at" if stop_at is not None and run.loop.steps_taken >= stop_at else None


def _save(run: Run) -> None:
    loop, config, unfinished = run.loop, run.config, run.unfinished
    loop.wait()
    if run.archive is None:
        # Holding on to a state costs its memory, so that happens only if the user asked for a best.
        is_asked = config.best_metric is not None or config.patience is not None
        is_wanted = is_asked or run.validation.has_test
        if is_wanted and run.progress.best_step == loop.steps_taken:
            run.best_state = loop.state()
        return
    before_batch, after_batch = loop.feed.positions
    with loop.clock.timing("saving"):
        run.archive.save(
            loop.state(keep=False),
            run.progress,
            after_batch if unfinished is None else before_batch,
            unfinished=unfinished and unwrapped(unfinished.metrics, unfinished.wraps),
            is_replaced=bool(loop.replaced_parts),
        )


def _save_after(run: Run, error: BaseException, *, is_sound: bool) -> None:
    """Saves the state after an error, if it is sound and all processes can take part."""
    step = run.loop.steps_taken
    where = [step, run.unfinished is None] if is_sound else None
    if not (run.failures.announce(error, where) and run.archive):
        return
    try:
        if isinstance(error, StepError) and error.report.step == step + 1:
            run.archive.save_postmortem(error)
        if not is_sound:
            return
        if run.unfinished is not None:  # The resumed run calls this step's callbacks again.
            run.loop.undo_replacements()
        _save(run)
        run.archive.finish({"step": step, "stopped": "error", "valid": {}})
    except Exception as obstacle:
        error.add_note(f"The state after step {step} could not be saved: {obstacle}")
    else:
        error.add_note(f"The run is saved after step {step}, and resumes from there.")
        run.hub.record(f"Saved after step {step}, because of {error!r}")


def _compile_ahead(run: Run) -> None:
    """Lets the programs of the first validation compile while the steps before it run."""
    loop, ema = run.loop, run.config.use_ema
    with loop.clock.timing("compiling"):
        run.validation.compile_ahead(loop)
        for loader, fn in run.callbacks.predictions:
            compile_ahead("predict", fn, loop.step, loop.state(keep=False), loader, ema=ema)


def _finish(run: Run, stopped: str) -> Result:
    loop, progress, valid = run.loop, run.progress, run.progress.valid
    is_in_a_hurry = run.poll.signal or run.read_error
    if run.validation and progress.valid_step != loop.steps_taken and not is_in_a_hurry:
        valid = run.validation.measure(loop)  # For the result alone, since a pause logs nothing.
    summary = {
        "step": loop.steps_taken,
        "stopped": stopped,
        "train": progress.train,
        "valid": valid,
        "best_step": progress.best_step,
        "best_score": progress.best_score,
    }
    best_state = run.best_state
    load_best = run.archive.state_loader(progress.best_step) if run.archive else lambda: best_state
    if run.validation.has_test and stopped != "stop_at" and not is_in_a_hurry:
        summary["test"] = _test(run, load_best)
    if run.archive:
        with loop.clock.timing("saving"):
            run.archive.finish(summary)
    run.hub.say(f"Stopped after step {loop.steps_taken} ({stopped}): {loop.clock}")
    # A signal to the whole group also kills the processes that read the data.
    if run.read_error is not None and not (run.poll.signal or run.signals.received):
        raise run.read_error
    rest = {"run_dir": run.config.run_dir, "history": run.hub.history.arrays()}
    return Result(loop.state(), **summary, **rest, _load_best=load_best)


def _test(run: Run, load_best: Callable[[], TrainState | None]) -> dict[str, Any]:
    step = run.progress.best_step
    if run.archive:
        run.archive.wait()
    try:
        best = None if step == run.loop.steps_taken else load_best()
    except (InputError, DamagedCheckpointError) as error:
        warn(f"There are no test scores, since the best state cannot be read. {error}")
        return {}
    scores = run.validation.test(run.loop, best)
    shown = "  ".join(f"{name} {x:.4g}" for name, x in scores.items() if isinstance(x, float))
    run.hub.say(f"Test scores of step {run.loop.steps_taken if best is None else step}: {shown}")
    return scores
