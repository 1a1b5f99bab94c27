"""Where a new optimiser's schedule begins, when it takes over from another that had one.

It may be meant to go on from the old count, or to start from 0. Optax's schedules are hidden in
closures, so they are read by rehearsing the optimiser on one number for each array.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain.sharding import processes
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.definition import Definition
from eqtrain.step.hyperparams import is_hyperparam
from eqtrain.step.learner import Learner
from eqtrain.step.state import TrainState


def counter_paths(opt_state: PyTree) -> set[str]:
    """The arrays in which schedules count the updates."""
    return {
        path
        for (path, *classes), leaf in trees.by_place(opt_state)
        if trees.is_array(leaf)
        and jnp.issubdtype(leaf.dtype, np.integer)
        and not is_hyperparam(path)
        and (optax.ScaleByScheduleState in classes or is_hyperparam(path, or_schedule=True))
    }


def schedule_count(state: TrainState) -> int:
    """How far its schedules have counted, or 0 if it has none or its values are not known."""
    arrays = dict(trees.named_arrays(state.opt_state))
    counts = [arrays[path] for path in counter_paths(state.opt_state)]
    if trees.find(counts, (jaxprs.Tracer, jax.ShapeDtypeStruct)):
        return 0
    return max((int(processes.to_host(x).max()) for x in counts), default=0)


def must_restart(
    new: Definition, state: TrainState, count: int, *, old: Definition | None = None
) -> bool:
    """Whether the schedule of `new` is meant to start from 0, where the last has reached `count`.

    It is if it would otherwise be over. It is not if it has the shape of the `old` one. Anything
    between is refused, if the old one is known.
    """
    counts = np.array([count, *np.linspace(0, 4 * count, 63), 2**30], np.int32)
    rates = _rates(new, state, counts)
    if np.ptp(rates) == 0:
        return False
    if rates[counts >= count].max() <= 1e-6 * rates.max():
        return True
    if old is None:
        return False
    earlier = _rates(old, state, counts)
    if np.allclose(rates * earlier.max(), earlier * rates.max(), rtol=1e-3, atol=0):
        return False
    raise InputError(
        "Its schedule differs from the one before, and could start from its beginning or go on "
        f"from update {count:,}. Say which, with Phase(step, restart_schedule=True) or False."
    )


def _rates(
    definition: Definition, state: TrainState, counts: Int[np.ndarray, " counts"]
) -> Float[np.ndarray, " counts"]:
    """The size of a first update if the schedules are at each of these counts, or else zeros."""
    member_axes = int(bool(state.members))
    small = trees.map_arrays(
        lambda x: np.ones((1,) * (x.ndim - member_axes), np.float32) if trees.is_float(x) else None,
        state.model,
    )

    def size(learners: Sequence[Learner], count: Int[Array, ""]) -> Any:
        updates = []
        for learner in learners:
            params = jax.tree.map(jnp.asarray, learner.partition(small)[0])
            first = learner.optimizer.init(params)
            own = dict.fromkeys(counter_paths(first), count)
            later = trees.map_named(own.get, first)
            updates.append(learner.optimizer.sample(params, later, params, jnp.float32(1)).updates)
        return optax.tree.norm(updates, ord=1)

    learners = list(definition.learners.values())
    try:
        with outside_any_mesh():
            return np.asarray(jax.jit(jax.vmap(lambda count: size(learners, count)))(counts), float)
    except Exception:  # An optimiser may insist on the real shapes.
        return np.zeros(len(counts))
