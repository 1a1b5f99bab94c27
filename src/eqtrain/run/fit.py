"""`fit`: a managed run, with validation, logs, checkpoints and resuming."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.data.loader import Loader
from eqtrain.run.config.fit import FitConfig, Timetable
from eqtrain.run.config.plain import recipe_of, to_plain
from eqtrain.run.evaluate import evaluate
from eqtrain.run.event import Callback, Periodic
from eqtrain.run.feed import require_fit
from eqtrain.run.identity import Identity
from eqtrain.run.loggers.hub import Hub
from eqtrain.run.loop import Loop
from eqtrain.run.overview import overview, resumption
from eqtrain.run.progress import Progress
from eqtrain.run.result import Result
from eqtrain.run.retry import CapacityError, Retry
from eqtrain.run.signals import Signals
from eqtrain.run.store import Store
from eqtrain.run.supervisor import Supervisor
from eqtrain.run.weights import load_weights
from eqtrain.sharding import processes
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step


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
        config: When to log, validate, save and stop. A subclass's own fields are stored and
            compared like `metadata`.
        valid: A loader to `evaluate` on, or a function from the state to metrics. If that has a
            `fingerprint`, resuming compares it.
        valid_fn: What `evaluate` runs on that loader, if not the loss.
        callbacks: Functions of an `Event`. They run after each step on every process, after
            validation and before the checkpoint.
        loggers: `Logger`s besides the console and the run folder's own.
        metadata: A dataclass or a mapping with the settings that eqtrain cannot see, such as
            the learning rate. It is stored, and a resumed run must have the same.
        retry: Makes a larger step when a `Demand` exceeds its capacity; the same batch then runs
            again. It gets the largest need, by name, of each that has overflowed so far. Those
            are stored, so a resumed run goes on with the same step.
    """
    if valid is None and (config.patience is not None or config.best_metric is not None):
        raise InputError(
            "patience and best_metric judge validation metrics, so the run needs `valid` data. "
            "On the command line, hold some out or set --best-metric None --patience None."
        )
    metadata = None if metadata is config else metadata
    _require_metadata(metadata)
    require_fit(batches, step._rule)
    callbacks = [*callbacks]
    if config.fuse > 1:
        _require_fusable(batches, callbacks)
    description = _describe(config, metadata, batches)
    timetable = Timetable.of(config, getattr(batches, "steps_per_epoch", None))

    with contextlib.ExitStack() as stack:
        stack.enter_context(outside_any_mesh())
        signals = stack.enter_context(Signals(quiet=config.quiet or not processes.is_first()))
        store = resumed = None
        if config.run_dir is not None:
            identity = Identity.of(step, state, batches, valid, config, metadata)
            store = Store(config.run_dir, config, identity, stack)
            resumed = store.resume(_placed(step, state))
        hub = Hub(config, timetable.steps, store and store.log, [*loggers])
        stack.callback(hub.close)

        given = state
        if resumed is not None:
            state = resumed.state
        elif config.init_weights is not None:
            state = _start_from(config.init_weights, step, state)
        if step.donate and state is not given:
            for array in trees.split(given)[0]:
                array.delete()
        if store is not None:
            store.begin(description, resumed, timetable.steps)
        hub.open(resumed and int(state.step), description)
        if store is not None or not config.quiet:
            hub.console.say(overview(step, state))

        owned = step.donate or state is not given
        limit = 1 if config.debug and config.max_nonfinite else config.max_nonfinite
        progress = resumed.progress if resumed else Progress()
        options = {"max_nonfinite": limit, "retry": retry, "needs": progress.needs}
        fuse = 1 if config.debug else config.fuse
        loop = Loop(step, state, batches, donate=owned, fuse=fuse, **options)
        stack.callback(loop.close)
        if resumed is not None:
            loop.feed.restore(resumed.position)
            hub.console.say(resumption(state, resumed.changes, timetable.steps))
        if config.debug:
            stack.enter_context(jax.disable_jit())
            stack.enter_context(jax.debug_nans(True))
        measure = _measurement(loop, valid, valid_fn, config)
        return Supervisor(
            loop, config, timetable, progress, store, hub, signals, measure, callbacks
        ).run()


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


def _measurement(
    loop: Loop, valid: Any, valid_fn: Callable[..., Any] | None, config: FitConfig
) -> Callable[[], Mapping[str, Any]] | None:
    """A function that validates the loop's current state."""
    if not isinstance(valid, Loader):
        return None if valid is None else lambda: valid(loop.state())

    def measure() -> Mapping[str, Any]:
        while True:
            try:
                state = loop.state(keep=False)
                return evaluate(loop.step_fn, state, valid, valid_fn, ema=config.use_ema)
            except CapacityError as overflow:
                loop.enlarge(overflow)

    return measure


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


def _placed(step: Step, state: TrainState) -> TrainState:
    program, arrays = step._flatten(state)
    return program.skeleton.fill(program.place(arrays))


def _start_from(path: Path, step: Step, state: TrainState) -> TrainState:
    """A first state with the arrays of a weights file, or of a run folder's `model.h5`."""
    like = state.model, state.model_state
    loaded = load_weights(path, like, which="last")
    model, model_state = eqx.combine(eqx.filter(loaded, eqx.is_array), like)
    return step.init(model, key=state.key, model_state=model_state)
