"""Finding the stage of a step at which values first become non-finite."""

import collections
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from eqtrain._base import trees
from eqtrain._base.types import Batch
from eqtrain.ops.guard import stays_finite
from eqtrain.sharding.layout import Layout
from eqtrain.step.optimizer import without_search_records
from eqtrain.step.state import TrainState
from eqtrain.step.update import Turn, Update


class Stage(NamedTuple):
    name: str
    is_nonfinite: dict[str, Bool[Array, ""]]
    """A flag for each leaf, by its path. A value that has no path is listed under `""`."""


def stages_of(update: Update, state: TrainState, batch: Batch) -> list[Stage]:
    """The stages of the step from `state`, in the order in which values flow through them."""
    stages = [Stage("batch", _flags(batch, "batch")), Stage("model", _flags(state.model))]
    for turn in update.turns(state, batch, jnp.array(False)):
        outcome = turn.outcome
        bad_loss = ~jnp.isfinite(outcome.loss.value)
        # Metrics are often the terms of the loss. They are blamed only if the loss is bad too.
        terms = _flags({name: x.value for name, x in outcome.metrics.items()}, "metrics")
        stages += [
            Stage("loss", {"": bad_loss} | {path: x & bad_loss for path, x in terms.items()}),
            Stage("layer state", _flags(outcome.model_state)),
            Stage("gradient", _flags(turn.grads)),
            Stage("update", _flags(turn.updates)),
            Stage("gradient norm", {"": ~jnp.isfinite(turn.metrics["grad_norm"].value)}),
            Stage("new state", _new_faults(turn, update.layout)),
        ]
    return stages


def _new_faults(turn: Turn, layout: Layout) -> dict[str, Bool[Array, ""]]:
    """Flags the weights and the optimiser's arrays that overflow although the update is finite."""
    after, before = (
        trees.named_arrays(params) + trees.named_arrays(opt_arrays, "opt_state")
        for opt_arrays, params in without_search_records((turn.proposed, turn.before))
    )
    pairs = zip(after, before, strict=True)
    flags = [(path, ~stays_finite(new, old, layout)) for (path, new), (_, old) in pairs]
    return collections.OrderedDict(flags)


def _flags(tree: PyTree, prefix: str = "") -> dict[str, Bool[Array, ""]]:
    named = trees.named_arrays(tree, prefix)
    flags = [(path, ~jnp.isfinite(leaf).all()) for path, leaf in named if trees.is_float(leaf)]
    return collections.OrderedDict(flags)  # Unlike a dict, it keeps its order through `jit`.
