"""Where a new optimiser's schedule begins, when it takes over from another that had one.

It may be meant to go on from the old count, or to start from 0. Optax's schedules are hidden in
closures, so they are read by rehearsing the optimiser on one number for each array.
"""

import contextlib

import equinox as eqx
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
from eqtrain.step.state import TrainState

_LONGEST_CYCLE = 1024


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
    between is refused, if the old one is known. `count` is then in that one's steps, of which an
    update may take several.
    """
    counts = np.array([count, *np.linspace(0, 4 * count, 63), 2**30], np.int32)
    earlier, pace = (None, 1) if old is None else _rehearse(old, state, counts)
    if old is not None and pace > 1:
        count, counts = count // pace, counts // pace
        earlier, _ = _rehearse(old, state, counts)
    rates, _ = _rehearse(new, state, counts)
    if np.ptp(rates) == 0:
        return False
    if rates[counts >= count].max() <= 1e-6 * rates.max():
        return True
    if earlier is None or np.allclose(
        rates * earlier.max(), earlier * rates.max(), rtol=1e-3, atol=0
    ):
        return False
    raise InputError(
        "Its schedule differs from the one before, and could start from its beginning or go on "
        f"from update {count:,}. Say which, with Phase(step, restart_schedule=True) or False."
    )


def _rehearse(
    definition: Definition, state: TrainState, counts: Int[np.ndarray, " counts"]
) -> tuple[Float[np.ndarray, " counts"], int]:
    """The size of a first update at each of these counts, or else zeros, and the steps to a count.

    An optimiser such as `MultiSteps` or SAM takes several steps to its first real update.
    """
    member_axes, learners = int(bool(state.members)), definition.learners.values()
    small = trees.map_arrays(
        lambda x: np.ones((1,) * (x.ndim - member_axes), np.float32) if trees.is_float(x) else None,
        state.model,
    )

    @eqx.filter_jit
    @eqx.filter_vmap
    def take_step(count: Int[Array, ""], opt_states: PyTree) -> tuple[Array, Array, PyTree]:
        proposals, moved = [], []
        for number, learner in enumerate(learners):
            params = jax.tree.map(jnp.asarray, learner.partition(small)[0])
            own = learner.optimizer.init(params) if opt_states is None else opt_states[number]
            counters = dict.fromkeys(counter_paths(own), count)
            own = trees.map_named(counters.get, own)
            proposals.append(learner.optimizer.sample(params, own, params, jnp.float32(1)))
            after = dict(trees.named_arrays(proposals[-1].opt_state))
            moved += [after[path] != count for path in counters]
        size = optax.tree.norm([x.updates for x in proposals], ord=1)
        return size, jnp.array(moved or [True]).any(), [x.opt_state for x in proposals]

    opt_states, pace = None, 0
    # An optimiser may insist on the real shapes.
    with contextlib.suppress(Exception), outside_any_mesh():
        for steps in range(1, _LONGEST_CYCLE + 1):
            sizes, has_counted, opt_states = take_step(counts, opt_states)
            pace = pace or steps * bool(has_counted[0])
            if pace and np.any(sizes):
                return np.asarray(sizes, float), pace
    return np.zeros(len(counts)), 1
