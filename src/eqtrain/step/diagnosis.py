"""Finding the stage of a step at which values first become non-finite."""

import collections
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from eqtrain._base import trees
from eqtrain._base.types import Batch
from eqtrain.ops.guard import stays_finite
from eqtrain.sharding.layout import Layout
from eqtrain.step.optimizer import without_search_records
from eqtrain.step.state import TrainState
from eqtrain.step.update import Update


class Stage(NamedTuple):
    name: str
    is_nonfinite: dict[str, Bool[Array, ""]]
    """A flag for each leaf, by its path. A value that has no path is listed under `""`."""


def stages_of(update: Update, state: TrainState, batch: Batch, layout: Layout) -> list[Stage]:
    """The stages of the step from `state`, in the order in which values flow through them."""
    stages = [
        Stage("batch", nonfinite_flags(batch, "batch")),
        Stage("model", nonfinite_flags(state.model)),
    ]
    for turn in update.turns(state, batch, jnp.array(False), layout):
        outcome = turn.outcome
        bad_loss = ~jnp.isfinite(outcome.loss.value)
        # Metrics are often the terms of the loss. They are blamed only if the loss is bad too.
        terms = nonfinite_flags({name: x.value for name, x in outcome.metrics.items()}, "metrics")
        after, before = (
            trees.named_arrays(params) + trees.named_arrays(opt_arrays, "opt_state")
            for opt_arrays, params in without_search_records((turn.proposed, turn.before))
        )
        stages += [
            Stage("loss", {"": bad_loss} | {path: x & bad_loss for path, x in terms.items()}),
            Stage("layer state", nonfinite_flags(outcome.model_state)),
            Stage("gradient", nonfinite_flags(turn.grads)),
            Stage("update", nonfinite_flags(turn.updates)),
            Stage("gradient norm", {"": ~jnp.isfinite(turn.metrics["grad_norm"].value)}),
            Stage("new state", new_faults(after, before, layout)),
        ]
    return stages


def new_faults(
    after: list[tuple[str, Any]], before: list[tuple[str, Any]], layout: Layout
) -> dict[str, Bool[Array, ""]]:
    """Flags each of these named arrays that has become non-finite."""
    pairs = zip(after, before, strict=True)
    flags = [(path, ~stays_finite(new, old, layout)) for (path, new), (_, old) in pairs]
    return collections.OrderedDict(flags)


def nonfinite_flags(tree: PyTree, prefix: str = "") -> dict[str, Bool[Array, ""]]:
    named = trees.named_arrays(tree, prefix)
    flags = [(path, ~jnp.isfinite(leaf).all()) for path, leaf in named if trees.is_float(leaf)]
    return collections.OrderedDict(flags)  # Unlike a dict, it keeps its order through `jit`.
