"""Scaling the loss, so that small float16 gradients do not vanish."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from eqtrain._base.errors import InputError, require_at_least, suggest
from eqtrain.step.precision.policy import Precision, half_types


@dataclasses.dataclass(frozen=True)
class LossScale:
    """A factor that keeps small float16 gradients from rounding to zero.

    The step multiplies the loss by it, and divides the gradients by it again. A float16 step has a
    dynamic scale by default, so make one only to change these numbers.

    Args:
        initial: The factor at the start.
        period: The factor doubles after this many finite steps in a row, and halves after a
            non-finite one. `None` keeps it static.
        minimum: The factor never falls below this.

    >>> def loss_fn(model, x, key, *, context):
    ...     return ((jax.vmap(model)(context.cast(x)) - 3 * x) ** 2).mean()
    >>> key, scale = jax.random.key(0), et.LossScale(initial=256.0, period=1)
    >>> step = et.make_step(loss_fn, optax.sgd(0.5), precision="f16", loss_scale=scale)
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> state, _ = step(state, jnp.linspace(-1, 1, 8))
    >>> float(state.loss_scale.value)  # It has doubled after one finite step.
    512.0

    See also: `et.Precision`, `et.make_step`.
    """

    initial: float = 2.0**15
    period: int | None = 2000
    minimum: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(1, period=self.period)
        if not 0 < self.minimum <= self.initial < float("inf"):
            raise InputError(
                f"A loss scale needs 0 < minimum <= initial, but they are {self.minimum} "
                f"and {self.initial}."
            )


class LossScaleState(eqx.Module):
    """The current loss scale. Checkpoints store these fields by name."""

    value: Float[Array, ""]
    finite_steps: Int[Array, ""]
    """Finite steps in a row since `value` last changed."""

    @staticmethod
    def first(policy: LossScale) -> "LossScaleState":
        return LossScaleState(jnp.float32(policy.initial), jnp.int32(0))

    def adjusted(self, policy: LossScale, finite: Bool[Array, ""]) -> "LossScaleState":
        if policy.period is None:
            return self
        steps = jnp.where(finite, self.finite_steps + 1, 0)
        grow = (steps >= policy.period) & jnp.isfinite(2 * self.value)
        value = jnp.where(grow, 2 * self.value, self.value)
        value = jnp.where(finite, value, jnp.maximum(value / 2, policy.minimum))
        return LossScaleState(value, steps % policy.period)

    def can_shrink(self, policy: LossScale) -> Bool[Array, ""]:
        return (self.value > policy.minimum) & (policy.period is not None)


def as_loss_scale(
    choice: LossScale | float | str | None, precision: Precision, **fields: Any
) -> LossScale | None:
    """Interprets the option `loss_scale`. `fields` replace the defaults of a named choice."""
    if choice is None:
        choice = "dynamic" if jnp.dtype("float16") in half_types(precision) else "none"
    match choice:
        case "none" | False:
            return None
        case "dynamic" | True:
            return LossScale(**fields)
        case "static":
            return dataclasses.replace(LossScale(**fields), period=None)
        case LossScale():
            return choice
        case str():
            known = "none", "static", "dynamic"
            raise InputError(f"loss_scale cannot be {choice!r}. {suggest(choice, known)}")
        case _:
            return LossScale(choice, period=None, minimum=choice)
