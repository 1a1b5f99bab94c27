"""`fit`: a managed run, with validation, logs, checkpoints and resuming.

This file checks the arguments, resumes, and puts the parts together. `driver.py` then runs them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.config.plain import recipe_of, to_plain
from eqtrain.data.loader import Loader
from eqtrain.run import agreement
from eqtrain.run.archive import Archive, FolderArchive, Resumed
from eqtrain.run.config import FitConfig, Timetable
from eqtrain.run.driver import Run
from eqtrain.run.evaluate import evaluate
from eqtrain.run.event import Callback, Periodic
from eqtrain.run.feed import require_trainable
from eqtrain.run.identity import Identity
from eqtrain.run.loggers.hub import Hub
from eqtrain.run.loop import Dispatched, Loop
from eqtrain.run.overview import describe_resumption, describe_start
from eqtrain.run.planning.plan import plan_state
from eqtrain.run.probe import Probe
from eqtrain.run.profiling import Profiler
from eqtrain.run.progress import Progress, on_host
from eqtrain.run.result import Result
from eqtrain.run.retry import CapacityError, Retry
from eqtrain.run.signals import Signals
from eqtrain.run.speed import Speedometer
from eqtrain.sharding import processes
from eqtrain.sharding.failures import FailureWatch
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.program import StepOutput
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, program_for, restart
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

    On SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C it finishes the step and saves. Then it exits with the
    signal's usual status, or for Ctrl-C raises `Interrupted`. After an error in validation, in a
    callback or in the data, it saves before it raises. Too many non-finite steps in a row raise a
    `NonFiniteError`.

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
    if isinstance(getattr(config, "plan", None), str) and "plan" in config.launch_only:
        _print_plan(step, state, batches, config)
    description = _describe(config, metadata, batches)
    timetable = Timetable.of(config, getattr(batches, "steps_per_epoch", None))
    folder = None if config.run_dir is None else RunFolder(config.run_dir)

    with contextlib.ExitStack() as resources:
        resources.enter_context(outside_any_mesh())
        signals = resources.enter_context(Signals(quiet=config.quiet or not processes.is_first()))
        failures = resources.enter_context(FailureWatch())
        archive = _open_archive(step, state, batches, valid, config, metadata, folder, resources)
        hub = Hub(folder, list(loggers), steps=timetable.steps, quiet=config.quiet)

        given = state
        validates_the_loss = isinstance(valid, Loader) and valid_fn is None
        resumed = archive.resume(step, given, validates_the_loss=validates_the_loss)
        if resumed is not None:
            state = resumed.state
        elif config.init_weights is not None:
            state = _start_from(config.init_weights, step, state)
        if step.donate and state is not given:
            trees.delete_arrays(given)
        if resumed is None and jax.process_count() > 1:
            agreement.require_same_state(step, state)
        archive.begin(description, resumed, timetable.steps)
        resources.callback(hub.close)
        hub.open(_last_logged_step(resumed), description)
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
        unfinished = None
        if resumed is not None:
            unfinished = _seek(loop, archive, resumed)
            hub.say(describe_resumption(state, resumed.changes, timetable.steps))
        if config.debug:
            resources.enter_context(jax.disable_jit())
            resources.enter_context(jax.debug_nans(True))
        profiler = None
        if folder is not None and config.profile is not None:
            profiler = resources.enter_context(Profiler(folder, *config.profile))
        run = Run(
            config=config,
            timetable=timetable,
            loop=loop,
            progress=progress,
            archive=archive,
            hub=hub,
            speedometer=Speedometer(loop, config, has_one_shape=isinstance(batches, Loader)),
            signals=signals,
            failures=failures,
            profiler=profiler,
            callbacks=callbacks,
            measure=_validation(loop, valid, valid_fn, ema=config.use_ema),
        )
        result = run.run(unfinished)
    if run.stop_signal or signals.received:
        signals.act_on(run.stop_signal or signals.received, result.state)
    return result


def _print_plan(step: Step, state: TrainState, batches: Any, config: FitConfig) -> NoReturn:
    """What a `TrainConfig` with `plan` does in the place of a run."""
    if not step.layout.is_virtual:
        raise InputError(
            "A plan was asked for, but the step is on this machine's own devices. "
            "Make it with the configuration's make_step, and leave `layout` to that."
        )
    batch = batches if isinstance(batches, Loader) else next(iter(batches), None)
    print(plan_state(step, state, batch, config))
    raise SystemExit(0)


def _open_archive(
    step: Step,
    state: TrainState,
    batches: Any,
    valid: Any,
    config: FitConfig,
    metadata: Any,
    folder: RunFolder | None,
    resources: contextlib.ExitStack,
) -> Archive:
    """Checks that the processes agree on the run, and claims its folder within `resources`."""
    is_alone = jax.process_count() == 1
    if folder is None and is_alone:
        return Archive(config)
    identity = Identity.of(step, state, batches, valid, config, metadata)
    if not is_alone:
        agreement.require_same_settings(identity, config, step, state, validates=valid is not None)
    probe = Probe(program_for(step, state)[0], state, config)
    if not is_alone:
        agreement.require_same_optimizer(probe)
    if folder is None:
        return Archive(config)
    processes.on_first(lambda: resources.enter_context(folder.claim()))
    if not is_alone:
        agreement.require_shared(folder)
    return resources.enter_context(
        contextlib.closing(FolderArchive(folder, config, identity, probe))
    )


def _last_logged_step(resumed: Resumed | None) -> int | None:
    if resumed is None:
        return None
    step = int(resumed.state.step)
    return step if resumed.unfinished is None else step - 1


def _seek(loop: Loop, archive: Archive, resumed: Resumed) -> Dispatched | None:
    """Brings the feed to where the run left off, and returns the last step if it is unfinished."""
    has_position = loop.feed.seek(resumed.positions)
    if resumed.unfinished is None:
        return None
    archive.note_position(loop.feed)
    batch = loop.feed.reread(loop.steps_taken) if has_position else None
    return Dispatched(
        loop.steps_taken, [batch], StepOutput(resumed.unfinished, jnp.array(False), {})
    )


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


def _start_from(path: Path, step: Step, state: TrainState) -> TrainState:
    """A first state with the arrays of a weights file, or of a run folder's `model.h5`."""
    like = state.model, state.model_state
    loaded = load_weights(path, like, which="last")
    model, model_state = eqx.combine(eqx.filter(loaded, eqx.is_array), like)
    return restart(step, dataclasses.replace(state, model=model, model_state=model_state))
