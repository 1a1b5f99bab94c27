"""What a run says about itself when it starts."""

import collections
import math
from pathlib import Path

import jax

from eqtrain._base import trees
from eqtrain._base.units import in_bytes
from eqtrain.data.loader import Loader
from eqtrain.optim.schedule import ScheduleState
from eqtrain.run.phases import Stage
from eqtrain.step.adoption import kept_and_fresh
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, restart


def describe_start(step: Step, state: TrainState) -> str:
    """The parameters, the devices, the layout and the memory that the state takes."""
    kinds = collections.Counter(device.device_kind for device in step.layout.mesh.devices.flat)
    devices = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    if jax.process_count() > 1:
        devices += f" in {jax.process_count()} processes"
    memory = in_bytes(sum(step.layout.bytes_per_device(state)))
    return (
        f"Parameters: {_count_parameters(step, state)}\n"
        f"Devices: {devices}, {step.layout}\n"
        f"Memory: {memory} of state per device"
    )


def describe_phase(previous: Stage, stage: Stage, state: TrainState) -> str:
    """What `stage` trains, and what its step took over. `state` is one of its own."""
    batches = stage.batches
    size = f", batches of {batches.batch_size}" if isinstance(batches, Loader) else ""
    text = f"A phase begins after step {stage.start}: {_count_parameters(stage.step, state)}{size}"
    if stage.step is not previous.step:
        shapes = trees.outline(state)
        kept, fresh = kept_and_fresh(restart(previous.step, shapes), shapes)
        text += f". Kept: {', '.join(['the model', *kept])}."
        text += f" Starting afresh: {', '.join(fresh)}." if fresh else ""
    return text


def describe_idle_launch(stopped: str, step: int, ended_in: Path | None) -> str:
    """Why a launch took no step. `ended_in` is the run's folder, if the run had ended before."""
    if ended_in is None:
        reason = f"the run stopped before it took a step ({stopped}, at step {step})."
    else:
        limit = "patience" if stopped == "early stopping" else "steps"
        go_on = "" if stopped == "data ended" else f" To go on, raise {limit} (--{limit})."
        reason = (
            f"{ended_in} had ended already ({stopped}).{go_on} "
            "To start again, choose a new run_dir (--run-dir)."
        )
    return f"Nothing was trained: {reason}"


def _count_parameters(step: Step, state: TrainState) -> str:
    weights = {path: x.size for path, x in trees.named_arrays(state.model) if trees.is_float(x)}
    paths = step.definition.trained_paths(state.model)
    trained = {path: x.size for path, x in trees.named_arrays(state.model) if path in paths}
    frozen = sum(size for path, size in weights.items() if path not in trained)
    members = f", over {state.members} members" if state.members else ""
    if not step.definition.learners:
        return f"{sum(trained.values()):,} numbers in the carry{members}"
    return f"{sum(trained.values()):,} trainable, {frozen:,} frozen{members}"


def describe_resumption(state: TrainState, changes: list[str], steps: int | None) -> str:
    """The step, the accepted changes, and whether the run will outlast its schedule."""
    lines = [f"Resuming after step {int(state.step)}", *changes]
    for schedule in trees.find(state.opt_state, ScheduleState):
        horizon = float(schedule.first_steps.min())
        if horizon < (math.inf if steps is None else steps):
            lines.append(
                f"The learning rate keeps to its schedule of {horizon:.0f} steps. "
                "To stretch that, set the optimiser's horizon and accept_changes "
                f"(--optimizer.horizon {steps or 'STEPS'} --accept-changes)."
            )
    return "\n  ".join(dict.fromkeys(lines))
