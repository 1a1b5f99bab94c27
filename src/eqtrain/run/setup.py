"""What the checkpoints of each stage of a run must agree with."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from eqtrain._base import trees
from eqtrain.run.changes import holds_a_setting, settings_in
from eqtrain.run.config import FitConfig
from eqtrain.run.identity import Identity
from eqtrain.run.phases import Stage
from eqtrain.run.probe import Probe
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, program_for, restart


class Setup(NamedTuple):
    """One stage, as the user has set it up for this launch. It holds no array on a device."""

    like: TrainState
    """The shape, type and sharding of each array of its states."""
    initial: dict[str, np.ndarray]
    """The `settings_in` a new state."""
    identity: Identity
    probe: Probe


def sketch_states(stages: Sequence[Stage], state: TrainState) -> list[TrainState]:
    """A first state for each stage. All but the first have only shapes, and their settings.

    This also refuses a step that does not fit the model, long before its phase would start.
    """
    states = [state]
    for previous, stage in itertools.pairwise(stages):
        is_same = stage.step is previous.step
        states.append(states[-1] if is_same else _sketch(stage.step, states[-1]))
    return states


def setups_of(
    stages: Sequence[Stage],
    states: Sequence[TrainState],
    valid: Mapping[str, Any],
    config: FitConfig,
    metadata: Any,
) -> list[Setup]:
    """`states` is from `sketch_states`, and `valid` has the facts of the validation data."""
    setups = []
    for index, (stage, state) in enumerate(zip(stages, states, strict=True)):
        program, arrays = program_for(stage.step, state)
        like = program.unflatten(
            jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
            for array, sharding in zip(arrays, program.shardings, strict=True)
        )
        identity = Identity.of(stages[: index + 1], state, valid, config, metadata)
        setups.append(Setup(like, settings_in(state), identity, Probe(program, state, config)))
    return setups


def _sketch(step: Step, state: TrainState) -> TrainState:
    shapes = trees.map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    outline = restart(step, shapes)

    @jax.jit  # The compiler drops all that the settings do not depend on, so no model is made.
    def settings(key: PRNGKeyArray) -> dict[str, Array]:
        blank = trees.split(shapes)[1].fill(
            key if path == "key" else jnp.zeros(x.shape, x.dtype)
            for path, x in trees.named_arrays(shapes)
        )
        return {k: x for k, x in trees.named_arrays(restart(step, blank)) if holds_a_setting(k)}

    known = settings(state.key)
    return trees.split(outline)[1].fill(known.get(*item) for item in trees.named_arrays(outline))
