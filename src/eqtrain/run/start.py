"""All that `fit` does before its first step: claiming the folder, resuming, opening the logs."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.config.values import recipe_of, to_plain
from eqtrain.data.loader import Loader
from eqtrain.optim.adapted import Adapted
from eqtrain.run.agenda import Agenda
from eqtrain.run.callbacks import Callbacks
from eqtrain.run.config import FitConfig, Timetable
from eqtrain.run.events import Callback
from eqtrain.run.logs.hub import Hub
from eqtrain.run.logs.overview import describe_resumption, describe_start
from eqtrain.run.loop import Feed, Loop, Taken
from eqtrain.run.phases import Stage, adopted, first_states, stage_at, with_schedules_settled
from eqtrain.run.profiler import Profiler, warn_if_out_of_reach
from eqtrain.run.progress import Progress
from eqtrain.run.resume import agreement
from eqtrain.run.resume.archive import Archive
from eqtrain.run.resume.record import Identity
from eqtrain.run.signals import Poll, Signals
from eqtrain.run.validation import Validation
from eqtrain.sharding import processes
from eqtrain.sharding.failures import FailureWatch
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, restart
from eqtrain.store.checkpoints import load_state
from eqtrain.store.folder import RunFolder
from eqtrain.store.stored_arrays import DamagedCheckpointError
from eqtrain.store.weight_sources import open_weights
from eqtrain.store.weights import read_weights


@dataclasses.dataclass(kw_only=True)
class Run:
    """The parts that the loop of `fit` works with. None of them calls back into it."""

    config: FitConfig
    agenda: Agenda
    loop: Loop
    validation: Validation
    callbacks: Callbacks
    hub: Hub
    archive: Archive | None
    """`None` without a run folder."""
    signals: Signals
    failures: FailureWatch
    profiler: Profiler | None
    progress: Progress
    unfinished: Taken | None
    """The latest step, until it has been validated and its callbacks have run."""
    poll: Poll = dataclasses.field(default_factory=Poll)
    read_error: Exception | None = None
    """Why the batch that the run needs next could not be read."""
    best_state: TrainState | None = None
    """Kept here only without a run folder."""


def start(
    resources: contextlib.ExitStack,
    stages: Sequence[Stage],
    given: TrainState,
    config: FitConfig,
    timetable: Timetable,
    validation: Validation,
    callbacks: Iterable[Callback],
    loggers: Sequence[Any],
    metadata: Any,
) -> Run:
    """A run that is ready for its next step. What must be closed goes into `resources`."""
    # First comes all that can refuse the run, so that a refusal leaves the folder as it was.
    _require_metadata(metadata)
    first, folder = stages[0], None if config.run_dir is None else RunFolder(config.run_dir)
    # Describing hashes the data, so it is left out if nothing would keep the description.
    description = _describe(config, metadata, first.batches) if folder or loggers else {}
    users_mesh = None if jax.sharding.get_mesh().empty else jax.sharding.get_mesh()
    resources.enter_context(outside_any_mesh())
    states = first_states(stages, given)
    gathered = Callbacks(callbacks, states, validation, config)
    if folder:
        gathered.stored.require_storable()
    if (config.fuse or 1) > 1:
        _require_fusable(stages, gathered)
    signals = resources.enter_context(Signals(quiet=config.quiet or not processes.is_first()))
    failures = resources.enter_context(FailureWatch())
    hub, archive = Hub(folder, loggers, steps=timetable.steps, quiet=config.quiet), None
    if folder or jax.process_count() > 1:
        identities = [
            Identity(stages[: n + 1], state, validation.facts(), config, metadata)
            for n, state in enumerate(states)
        ]
        agreement.require_same_run(identities, config, validates=bool(validation))
        if folder:
            processes.on_first(lambda: resources.enter_context(folder.claim()))
            agreement.require_shared(folder)
            archive = Archive(folder, config, identities, gathered.stored)
            resources.callback(archive.close)

    # The state is the newest checkpoint's, or else a first one.
    resumed = archive and archive.resume(
        given, timetable.steps, resources, validates_the_loss=validation.uses_the_loss
    )
    stages = with_schedules_settled(stages, states)
    state = resumed.state if resumed else _first_state(stages, given, config)
    step, current = int(state.step), stage_at(stages, int(state.step)).step
    if first.step.donate and state is not given:
        trees.delete_arrays(given)
    if not resumed:
        agreement.require_same_state(current, state)
    for plateau in gathered.plateaus if resumed and resumed.has_lost_best else ():
        plateau._reset()

    # A step that an error cut short is finished now, so its batch is read and logged again.
    finished = step - 1 if resumed and resumed.unfinished is not None else step
    feed, unfinished = Feed(stages, finished, users_mesh, keeps_positions=bool(folder)), None
    resources.callback(feed.close)
    if resumed and (finished < step or timetable.steps is None or step < timetable.steps):
        has_position = feed.seek(resumed.positions, accept=config.accept_changes)
        if resumed.unfinished is not None:
            unfinished = Taken(step, feed.reread(is_possible=has_position), resumed.unfinished, {})
    if archive:
        archive.begin(description, resumed, timetable.steps)
    notes = config.provenance.notes
    resources.enter_context(hub.opened(finished if resumed else None, description, notes))
    if folder or not config.quiet:
        hub.say(describe_start(current, state))
    if resumed:
        hub.say(describe_resumption(state, resumed.changes, timetable.steps))

    progress = resumed.progress if resumed else Progress()
    is_single = gathered.has_bare_one or begun_before_0_3.value
    loop = Loop(
        stages,
        state,
        feed,
        donate=first.step.donate or state is not given,
        max_nonfinite=1 if config.debug and config.max_nonfinite else config.max_nonfinite,
        skip_errors=config.skip_errors,
        needs=progress.needs,
        fuse=1 if config.debug else config.fuse or (1 if is_single else None),
        counts_flops=True,
    )
    if config.debug:
        resources.enter_context(jax.disable_jit())
        resources.enter_context(jax.debug_nans(True))
    profiler = None
    if folder and config.profile is not None:
        warn_if_out_of_reach(config.profile[0], step, timetable.steps)
        profiler = resources.enter_context(Profiler(folder, *config.profile))
    phase_starts = [stage.start for stage in stages[1:]]
    return Run(
        config=config,
        agenda=Agenda(config, timetable, phase_starts, gathered.periods, bool(validation)),
        loop=loop,
        validation=validation,
        callbacks=gathered,
        hub=hub,
        archive=archive,
        signals=signals,
        failures=failures,
        profiler=profiler,
        progress=progress,
        unfinished=unfinished,
    )


def _first_state(stages: Sequence[Stage], given: TrainState, config: FitConfig) -> TrainState:
    """The state from which a new run starts."""
    state, first = given, stages[0].step
    if config.init_weights is not None:
        state = _start_from(config.init_weights, first, state, config)
    return adopted(stages, state)  # A state that was trained before may be past a phase's start.


def state_to_go_on_from(step: Step, state: TrainState, config: FitConfig) -> TrainState | None:
    """The state that `fit` would train next, or `None` if it would first mend or refuse the run."""
    try:
        if config.run_dir is not None and RunFolder(config.run_dir).checkpoint_steps():
            return load_state(config.run_dir, state)
    except (InputError, DamagedCheckpointError):
        return None
    if config.init_weights is None:
        return state
    return _start_from(config.init_weights, step, state, dataclasses.replace(config, quiet=True))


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
        "split": config.provenance.split or None,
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
