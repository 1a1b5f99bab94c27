"""The weights that an optimiser means to be used.

Some optimisers leave the model at a point that only serves to take gradients at, and keep the
weights to predict with in their own state.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree
from optax.contrib import SAMState, ScheduleFreeState

from eqtrain._base import trees
from eqtrain._base.promotion import usual_promotion
from eqtrain.step.optimizer import WithSlowWeights


def with_optimizers_weights(model: PyTree, opt_state: PyTree) -> PyTree:
    """`model` with the weights that its optimisers mean to be used."""
    for state in trees.find(opt_state, (WithSlowWeights, SAMState, ScheduleFreeState)):
        if isinstance(state, WithSlowWeights):
            model = _revised(model, state.slow, lambda _, slow: slow)
        elif isinstance(state, SAMState):
            model = with_optimizers_weights(_before_ascent(model, state), state.opt_state)
        else:
            model = _schedule_free_average(model, state)
    return model


def _before_ascent(model: PyTree, state: SAMState) -> PyTree:
    """Between its real updates, SAM leaves the model uphill of the weights in its cache."""
    is_synced = state.steps_since_sync == 0
    return _revised(model, state.cache, lambda weight, cached: jnp.where(is_synced, weight, cached))


def _schedule_free_average(model: PyTree, state: ScheduleFreeState) -> PyTree:
    def average(weight: Array, z: Array) -> Any:
        with usual_promotion():
            return optax.contrib.schedule_free_eval_params(state._replace(z=z), weight)

    return _revised(model, state.z, average)


def _revised(model: PyTree, kept: PyTree, revise: Callable[[Array, Array], Array]) -> PyTree:
    """`model` with `revise(weight, array)` for each weight that has an array in `kept`."""
    arrays = dict(trees.named_arrays(kept))

    def choose(path: str, weight: Any) -> Any:
        array = arrays.get(path)
        if array is None:  # The weight is frozen, or another optimiser trains it.
            return weight
        return revise(weight, array).astype(weight.dtype)

    return trees.map_named(choose, model)
