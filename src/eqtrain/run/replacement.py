"""Checking a state that a callback wants to go on from."""

from typing import Any

from eqtrain._base.errors import InputError
from eqtrain.step.forms import in_form_of
from eqtrain.step.state import TrainState


def conformed(state: Any, current: TrainState) -> TrainState:
    """`state` in the very form of `current`, so that the compiled step takes it. Or an error."""
    if not isinstance(state, TrainState):
        raise InputError(
            f"event.replace takes a TrainState, not a {type(state).__name__}. To change the "
            "model, pass dataclasses.replace(event.state, model=model)."
        )
    state, changes = in_form_of(current, state, "")
    if changes:
        raise InputError(
            f"event.replace needs a state of the same structure:{changes}Change only the values of "
            "arrays. To change the optimiser or what it trains, use `phases`."
        )
    return state


def require_same_step(state: TrainState, step: int) -> None:
    if int(state.step) != step:
        raise InputError(
            f"event.replace got the state of step {int(state.step)} at step {step}, but the count "
            "decides the batches and the logs. To go back to those weights, pass "
            "dataclasses.replace(state, step=event.state.step)."
        )
