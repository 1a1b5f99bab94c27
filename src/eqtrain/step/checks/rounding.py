"""Noticing weights that are stored in a type too coarse for their updates.

The gradients are not known in advance, but most optimisers take steps whose size hardly depends on
them. So the optimiser is rehearsed on one number for each array, with a gradient of 1.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import abridge
from eqtrain._base.jaxprs import Tracer
from eqtrain._base.promotion import usual_promotion
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.learner import Learner
from eqtrain.step.metrics import widen
from eqtrain.step.optimizer import Optimizer
from eqtrain.step.state import TrainState, member

_STEPS_PER_ROUND = 100
_MAX_ROUNDS = 500


def check_storage(learners: Iterable[Learner], state: TrainState, layout: Layout) -> None:
    """Warns if even the largest update of a 16-bit array is below the rounding of its weights."""
    arrays, _ = trees.split(state.model)
    if not any(map(_is_half, arrays)) or trees.find(arrays, (Tracer, jax.ShapeDtypeStruct)):
        return
    with outside_any_mesh():
        model = member(state, 0).model if state.members else state.model
        for learner in learners:
            _check_learner(learner, model, layout)


def _check_learner(learner: Learner, model: PyTree, layout: Layout) -> None:
    params, _ = learner.partition(model)
    named = trees.named_arrays(params)
    if not any(_is_half(x) for _, x in named):
        return
    rehearse = functools.partial(_is_rounded_away, learner.optimizer)
    try:
        with usual_promotion(), jax.disable_jit(False):
            flags = np.asarray(jax.jit(rehearse, out_shardings=layout.replicated)(params))
    except Exception:  # An optimiser may insist on the real shapes. The step will judge it.
        return
    lost = [item for item, is_lost in zip(named, flags, strict=True) if is_lost]
    if lost:
        learner.warn_once(
            f"{abridge([path or 'The model' for path, _ in lost], limit=4)}: {lost[0][1].dtype} "
            "is too coarse to store these weights, since the optimiser's updates are smaller "
            "than its rounding and will mostly be lost. Store them in float32, as "
            'precision="bf16" does while it computes in bfloat16.'
        )


def _is_rounded_away(optimizer: Optimizer, params: PyTree) -> Bool[Array, " arrays"]:
    small = jax.tree.map(lambda x: jnp.abs(widen(x)).mean(keepdims=True), params)
    errors = [float(jnp.finfo(x.dtype).eps) / 2 * _is_half(x) for x in jax.tree.leaves(params)]
    rounding = jnp.array(errors) * _sizes(small)
    ones = jax.tree.map(jnp.ones_like, small)

    def take_step(_: Array, carry: Any) -> Any:
        peak, small, state = carry
        proposal = optimizer.sample(ones, state, small, jnp.float32(1))
        # A line search finds its own step size from the loss, so nothing can be said of it.
        size = jnp.inf if proposal.ran_the_loss else _sizes(proposal.updates)
        moved = optax.apply_updates(small, proposal.updates)
        return jnp.maximum(peak, size), moved, proposal.opt_state

    def take_round(carry: Any) -> Any:
        rounds, _, inner = carry
        return rounds + 1, inner[0], jax.lax.fori_loop(0, _STEPS_PER_ROUND, take_step, inner)

    def is_warming_up(carry: Any) -> Bool[Array, ""]:
        rounds, earlier, (peak, _, _) = carry
        is_growing = (peak > 1.001 * earlier) & (peak < rounding)
        return (rounds < _MAX_ROUNDS) & (is_growing.any() | ~peak.any())

    zeros = jnp.zeros_like(rounding)
    start = 0, zeros, (zeros, small, optimizer.init(small))
    _, _, (peak, _, _) = jax.lax.while_loop(is_warming_up, take_round, start)
    return (peak > 0) & (peak < rounding)


def _sizes(small: PyTree) -> Array:
    return jnp.stack([jnp.abs(x).reshape(()).astype(float) for x in jax.tree.leaves(small)])


def _is_half(array: Array) -> bool:
    return trees.is_float(array) and array.dtype.itemsize <= 2
