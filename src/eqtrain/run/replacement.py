"""Checking a state that a callback wants to go on from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.matcher import listing
from eqtrain.step.checks.recompiles import static_facts
from eqtrain.step.state import TrainState


def conformed(state: Any, current: TrainState) -> TrainState:
    """`state` in the very form of `current`, so that the compiled step takes it. Or an error."""
    if not isinstance(state, TrainState):
        raise InputError(
            f"event.replace takes a TrainState, not a {type(state).__name__}. To change the "
            "model, pass dataclasses.replace(event.state, model=model)."
        )
    if jax.tree.structure(state) == jax.tree.structure(current):
        state = jax.tree.map(_typed_like, state, current)
        if _form(state) == _form(current):
            return state
    old, new = dict(static_facts(current, "")), dict(static_facts(state, ""))
    lines = [
        f"{path}: {old.get(path, 'absent')} would become {new.get(path, 'absent')}"
        for path in old | new
        if old.get(path) != new.get(path)
    ]
    raise InputError(
        "event.replace needs a state of the same structure:"
        f"{listing(lines or ['a container or a module is of another class'])}"
        "Change only the values of arrays. To change the optimiser or what it trains, use `phases`."
    )


def require_same_step(state: TrainState, step: int) -> None:
    if int(state.step) != step:
        raise InputError(
            f"event.replace got the state of step {int(state.step)} at step {step}, but the count "
            "decides the batches and the logs. To go back to those weights, pass "
            "dataclasses.replace(state, step=event.state.step)."
        )


def _typed_like(new: Any, old: Any) -> Any:
    """Gives the type of `old` to a value that has none on a device, such as the number 0.01."""
    if new is old or not trees.is_array(old) or trees.is_key(old):
        return new
    is_untyped = isinstance(new, bool | int | float | np.ndarray | np.generic)
    if not (is_untyped or getattr(new, "weak_type", False)):
        return new
    loses_fractions = trees.is_float(jnp.asarray(new)) and not jnp.issubdtype(old, jnp.inexact)
    return jnp.asarray(new) if loses_fractions else jnp.array(new, old.dtype)


def _form(state: TrainState) -> tuple[Any, ...]:
    arrays, skeleton = trees.split(state)
    return skeleton, [(array.shape, array.dtype) for array in arrays]
