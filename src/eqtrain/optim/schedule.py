"""A learning rate that warms up and then decays."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class ScheduleState(eqx.Module):
    """Checkpoints store these fields by name."""

    updates: Int[Array, ""]
    first_steps: Float[Array, ""]
    """The length of the run when it was first launched, if that is the horizon. Otherwise ∞."""
    ends_at_zero: bool = eqx.field(static=True)


@dataclasses.dataclass(frozen=True)
class RateSchedule:
    """An `optax.StatefulSchedule`: a linear warm-up to `peak`, then a decay until the horizon.

    Without a `horizon`, the decay ends after `steps`. That number is kept in the state, and so in
    each checkpoint, so that a run which is resumed with more steps stays on the same curve.
    """

    shape: Literal["constant", "cosine", "exponential", "wsd"]
    peak: float
    final: float
    decay_factor: float
    warmup: int
    horizon: int | None
    steps: int | None
    decay_share: float = 0.2

    def init(self) -> ScheduleState:
        ends_with_run = self.shape != "constant" and self.horizon is None and self.steps
        first_steps = jnp.float32(self.steps if ends_with_run else jnp.inf)
        ends_at_zero = self.shape in ("cosine", "wsd") and self.final == 0
        return ScheduleState(jnp.int32(0), first_steps, ends_at_zero)

    def update(self, state: ScheduleState, **_: Any) -> ScheduleState:
        return dataclasses.replace(state, updates=state.updates + 1)

    def __call__(self, state: ScheduleState, **_: Any) -> Float[Array, ""]:
        peak, final = self.peak, min(self.final, self.peak)
        time = state.updates.astype(jnp.float32)
        length = (state.first_steps if self.horizon is None else self.horizon) - self.warmup
        progress = (time - self.warmup) / jnp.where(length > 0, length, jnp.inf)
        match self.shape:
            case "constant":
                rate = peak
            case "cosine":
                rate = final + (peak - final) * (1 + jnp.cos(jnp.pi * jnp.minimum(progress, 1))) / 2
            case "wsd":
                rate = final + (peak - final) * jnp.clip((1 - progress) / self.decay_share, 0, 1)
            case "exponential":
                rate = jnp.maximum(final, peak * self.decay_factor**progress)
        return jnp.where(time < self.warmup, peak * time / max(self.warmup, 1), rate)


class PlateauState(eqx.Module):
    """Checkpoints store the arrays by name. `fit` reads the rest to make its `ReduceOnPlateau`."""

    updates: Int[Array, ""]
    plateau_scale: Float[Array, ""]
    factor: float = eqx.field(static=True)
    patience: int = eqx.field(static=True)


@dataclasses.dataclass(frozen=True)
class PlateauSchedule:
    """An `optax.StatefulSchedule`: a linear warm-up to a rate that `ReduceOnPlateau` lowers."""

    peak: float
    final: float
    factor: float
    patience: int
    warmup: int

    def init(self) -> PlateauState:
        return PlateauState(jnp.int32(0), jnp.float32(1), self.factor, self.patience)

    def update(self, state: PlateauState, **_: Any) -> PlateauState:
        return dataclasses.replace(state, updates=state.updates + 1)

    def __call__(self, state: PlateauState, **_: Any) -> Float[Array, ""]:
        rate = jnp.maximum(self.peak * state.plateau_scale, min(self.final, self.peak))
        time = state.updates.astype(jnp.float32)
        return jnp.where(time < self.warmup, rate * time / max(self.warmup, 1), rate)
