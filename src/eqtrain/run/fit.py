"""`fit`: a managed run, with validation, logs, checkpoints and resuming.

This file checks the arguments, resumes, and puts the parts together. `driver.py` then runs them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.config.values import recipe_of, to_plain
from eqtrain.data.loader import Loader
from eqtrain.optim.adapted import Adapted
from eqtrain.optim.schedule import PlateauState
from eqtrain.run import agreement
from eqtrain.run.archive import Archive, FolderArchive, Resumed
from eqtrain.run.callbacks import Callbacks, plateaus_among
from eqtrain.run.config import FitConfig, Timetable, best_mode
from eqtrain.run.driver import Run
from eqtrain.run.event import Callback
from eqtrain.run.feed import require_trainable
from eqtrain.run.logs.hub import Hub
from eqtrain.run.logs.overview import describe_resumption, describe_start
from eqtrain.run.logs.speed import Speedometer
from eqtrain.run.loop import Dispatched, Loop
from eqtrain.run.phases import Stage, stage_of, stages_of
from eqtrain.run.plateau import NO_RATE, ReduceOnPlateau, rate_controls
from eqtrain.run.profiler import Profiler, warn_if_out_of_reach
from eqtrain.run.progress import Progress
from eqtrain.run.result import Result
from eqtrain.run.retry import Retry
from eqtrain.run.setup import setups_of, sketch_states
from eqtrain.run.signals import Signals
from eqtrain.run.validation import Validation
from eqtrain.sharding import processes
from eqtrain.sharding.failures import FailureWatch
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.program import StepOutput
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, accepted, restart
from eqtrain.store.folder import RunFolder
from eqtrain.store.weight_sources import open_weights
from eqtrain.store.weights import read_weights


@typechecked
def fit(
    step: Step,
    state: TrainState,
    batches: Any,
    config: FitConfig,
    *,
    valid: Any = None,
    valid_fn: Callable[..., Any] | None = None,
    callbacks: Iterable[Callback] = (),
    loggers: Iterable[Any] = (),
    metadata: Any = None,
    retry: Retry | None = None,
    phases: Mapping[Any, Any] | None = None,
) -> Result:
    """Trains until `config` says to stop. With a `run_dir`, repeating the call resumes.

    Use it for any run that you want logged, validated and saved.

    On SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C it finishes the step and saves. Then it exits with the
    signal's usual status, or for Ctrl-C raises `Interrupted`. After an error in validation, in a
    callback or in the data, it saves before it raises. Too many non-finite steps in a row raise a
    `NonFiniteError`.

    Args:
        step: From `make_step`, `alternate` or `ensemble`.
        state: Where a new run starts. It stays valid, unless the step has `donate=True`.
        batches: A `Loader`, any iterable of global batches, or `None` if the loss needs no data
            and draws from its key.
        config: When to log, validate, save and stop. The fields that a subclass adds are stored
            and compared like `metadata`.
        valid: A loader or a list of batches to `evaluate` on, or a function from the state to
            metrics. If the function has an attribute `fingerprint`, a resumed run compares it with
            the stored one. A dict of several, such as `{"a": ..., "b": ...}`, gives metrics such as
            `a/loss` and `b/loss`.
        valid_fn: The function that `evaluate` runs on `valid`. By default it is the loss.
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
    validation = Validation(valid, valid_fn, ema=config.use_ema)
    if not validation and (config.patience is not None or config.best_metric is not None):
        raise InputError(
            "patience and best_metric judge validation metrics, so the run needs `valid` data. "
            "On the command line, hold some out or set --best-metric None --patience None."
        )
    if not validation and valid_fn is not None:
        warn("valid_fn has no effect without validation data. Give that as `valid`.")
    if not validation and config.eval_at_start:
        warn("eval_at_start (--eval-at-start) has no effect without validation data. Add some.")
    metadata = None if metadata is config else metadata
    _require_metadata(metadata)
    require_trainable(batches, step)
    state = accepted(step, state)
    timetable = Timetable.of(config, getattr(batches, "steps_per_epoch", None))
    stages = stages_of(Stage(0, step, retry, batches, 0), phases or {}, steps=timetable.steps)
    for stage in stages[1:]:
        require_trainable(stage.batches, stage.step)
    config._before_run(stages, state)
    folder, loggers = None if config.run_dir is None else RunFolder(config.run_dir), list(loggers)
    # Describing hashes the data, so it is left out if nothing would keep the description.
    description = _describe(config, metadata, batches) if folder is not None or loggers else {}

    with contextlib.ExitStack() as resources:
        resources.enter_context(outside_any_mesh())
        sketches = sketch_states(stages, state)
        gathered = _gather_callbacks(callbacks, sketches, validation, config)
        if config.fuse > 1:
            _require_fusable(stages, gathered)
        signals = resources.enter_context(Signals(quiet=config.quiet or not processes.is_first()))
        failures = resources.enter_context(FailureWatch())
        archive = Archive(config)
        if folder is not None or jax.process_count() > 1:
            setups = setups_of(stages, sketches, validation.facts(), config, metadata)
            agreement.require_same_run(stages, setups, config, validates=bool(validation))
            if folder is not None:
                _claim(folder, resources)
                archive = FolderArchive(folder, config, stages, setups, gathered)
                resources.callback(archive.close)
        hub = Hub(folder, loggers, steps=timetable.steps, quiet=config.quiet)

        given = state
        resumed = archive.resume(given, validates_the_loss=validation.uses_the_loss)
        state = _first_state(stages, given, config) if resumed is None else resumed.state
        current = stages[stage_of(stages, int(state.step))].step
        if step.donate and state is not given:
            trees.delete_arrays(given)
        if resumed is None and jax.process_count() > 1:
            agreement.require_same_state(current, state)
        archive.begin(description, resumed, timetable.steps)
        resources.enter_context(
            hub.opened(_last_logged_step(resumed), description, config.provenance.notes)
        )
        if folder is not None or not config.quiet:
            hub.say(describe_start(current, state))

        progress = Progress() if resumed is None else resumed.progress
        loop = Loop(
            stages,
            state,
            donate=step.donate or state is not given,
            max_nonfinite=1 if config.debug and config.max_nonfinite else config.max_nonfinite,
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
            warn_if_out_of_reach(config.profile[0], loop.steps_taken, timetable.steps)
            profiler = resources.enter_context(Profiler(folder, *config.profile))
        run = Run(
            config=config,
            timetable=timetable,
            loop=loop,
            progress=progress,
            archive=archive,
            hub=hub,
            speedometer=Speedometer(loop, config),
            signals=signals,
            failures=failures,
            profiler=profiler,
            stages=stages,
            callbacks=gathered,
            validation=validation,
        )
        result = run.run(unfinished)
    if run.stop_signal or signals.received:
        signals.act_on(run.stop_signal or signals.received, result.state)
    return result


def _gather_callbacks(
    given: Iterable[Callback],
    states: Sequence[TrainState],
    validation: Validation,
    config: FitConfig,
) -> Callbacks:
    """The user's callbacks, and the one that an optimiser with a plateau schedule needs."""
    given = list(given)
    schedules = trees.find([state.opt_state for state in states], PlateauState)
    if schedules and not plateaus_among(given):
        metric, mode = config.best_metric or validation.default_metric, best_mode(config)
        given.append(ReduceOnPlateau(metric, schedules[0].factor, schedules[0].patience, mode=mode))
    for plateau in plateaus_among(given):
        plateau._begin(validation.default_metric)
        if not validation or config.eval_every is None:
            raise InputError(
                "Lowering the rate on a plateau needs regular validations. Give the run "
                "validation data and an eval_every, or choose another schedule "
                "(--optimizer.schedule)."
            )
        if not any(map(rate_controls, states)):
            raise InputError(NO_RATE)
    return Callbacks(given, states, is_stored=config.run_dir is not None)


def _claim(folder: RunFolder, resources: contextlib.ExitStack) -> None:
    """Reserves the folder within `resources`, and checks that all processes see it."""
    processes.on_first(lambda: resources.enter_context(folder.claim()))
    if jax.process_count() > 1:
        agreement.require_shared(folder)


def _first_state(stages: Sequence[Stage], given: TrainState, config: FitConfig) -> TrainState:
    """The state from which a new run starts."""
    state, first = given, stages[0].step
    if config.init_weights is not None:
        state = _start_from(config.init_weights, first, state, config)
    # A state that was trained before may be past the start of a phase.
    current = stages[stage_of(stages, int(state.step))].step
    return state if current is first else current.adopt(state)


def _last_logged_step(resumed: Resumed | None) -> int | None:
    if resumed is None:
        return None
    step = int(resumed.state.step)
    return step if resumed.unfinished is None else step - 1


def _seek(loop: Loop, archive: Archive, resumed: Resumed) -> Dispatched | None:
    """Brings the feed to where the run left off, and returns the last step if it is unfinished."""
    if resumed.unfinished is None:
        loop.feed.seek(resumed.positions, loop.steps_taken)
        return None
    has_position = loop.feed.seek(resumed.positions, loop.steps_taken - 1)
    archive.note_position(loop.feed)
    batch = loop.feed.reread(is_possible=has_position)
    return Dispatched(
        loop.steps_taken, [batch], StepOutput(resumed.unfinished, jnp.array(False), {})
    )


def _require_metadata(metadata: Any) -> None:
    if not (isinstance(metadata, Mapping | None) or dataclasses.is_dataclass(metadata)):
        raise InputError(f"metadata is a dataclass or a mapping, not a {type(metadata).__name__}.")
    if isinstance(metadata, FitConfig):
        raise InputError(f"This {type(metadata).__name__} is a FitConfig. Pass it as `config`.")


def _require_fusable(stages: Sequence[Stage], callbacks: Callbacks) -> None:
    if not all(stage.has_one_shape for stage in stages):
        raise InputError(
            "fuse needs a Loader without `collate`, whose batches all have one shape. Set it to 1."
        )
    if callbacks.has_bare_one:
        warn("A callback runs after every step, so none are fused. Wrap it in `eqtrain.every`.")


def _describe(config: FitConfig, metadata: Any, batches: Any) -> dict[str, Any]:
    """The sections of `config.yaml`."""
    sections = {
        "recipe": recipe_of(type(config)),
        "config": config,
        "given": config.provenance.given,
        "metadata": metadata,
        "data": batches.source.fingerprint if isinstance(batches, Loader) else None,
    }
    return {name: to_plain(value) for name, value in sections.items() if value is not None}


def _start_from(path: Path, step: Step, state: TrainState, config: FitConfig) -> TrainState:
    """A first state with the arrays of a weights file, or of a run folder's `model.h5`."""
    like = wanted = state.model, state.model_state
    if trees.find(state.model, Adapted):
        with open_weights(path, "last") as stored:
            names = set(stored.arrays)

        def is_new(keys: Any) -> bool:
            name = trees.dotted(keys[1:])
            return trees.matches(name, "lora_[ab]") and name not in names

        # A new adapter changes nothing at first, so it stays as it is.
        wanted = jax.tree.map_with_path(lambda keys, x: None if is_new(keys) else x, like)
    only = config.init_only or None
    advice = (
        "Build the model with the settings that these weights were saved with. To load a part, "
        "as under a new head, set init_only (--init-only PATTERN). For classify and regress, "
        "--model.pretrained RUN takes the backbone, with any adapters merged."
    )
    loaded = read_weights(
        path, wanted, which="last", only=only, cast=True, quiet=config.quiet, advice=advice
    )
    model, model_state = eqx.combine(eqx.filter(loaded, eqx.is_array), like)
    return restart(step, dataclasses.replace(state, model=model, model_state=model_state))
