"""Building what an `OptimizerConfig` describes."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from eqtrain._base import trees
from eqtrain.run.config.optimizer import OptimizerConfig


class ScheduleState(NamedTuple):
    updates: Int[Array, ""]
    first_steps: Float[Array, ""]
    """The steps that the run began with; infinite if they are not its horizon."""


@dataclasses.dataclass(frozen=True)
class RateSchedule:
    """An `optax.StatefulSchedule`, so that a checkpoint carries the horizon."""

    config: OptimizerConfig
    warmup: int
    horizon: int | None
    steps: int | None

    def init(self) -> ScheduleState:
        needed = self.config.schedule != "constant" and self.horizon is None
        return ScheduleState(jnp.int32(0), jnp.float32((needed and self.steps) or jnp.inf))

    def update(self, state: ScheduleState, **_: Any) -> ScheduleState:
        return state._replace(updates=state.updates + 1)

    def __call__(self, state: ScheduleState, **_: Any) -> Float[Array, ""]:
        peak, final = self.config.learning_rate, self.config.final_rate
        final, time = min(final, peak), state.updates.astype(jnp.float32)
        length = (state.first_steps if self.horizon is None else self.horizon) - self.warmup
        progress = (time - self.warmup) / jnp.where(length > 0, length, jnp.inf)
        match self.config.schedule:
            case "constant":
                rate = peak
            case "cosine":
                rate = final + (peak - final) * (1 + jnp.cos(jnp.pi * jnp.minimum(progress, 1))) / 2
            case "exponential":
                rate = jnp.maximum(final, peak * self.config.decay_factor**progress)
        return jnp.where(time < self.warmup, peak * time / max(self.warmup, 1), rate)


def build_optimizer(
    config: OptimizerConfig, schedule: RateSchedule
) -> optax.GradientTransformationExtraArgs:
    # Every part is always there, so that changing a number never changes the state's structure.
    clip = (
        optax.identity()
        if config.clip_norm is None
        else optax.clip_by_global_norm(config.clip_norm)
    )
    mask = functools.partial(decay_mask, no_decay=config.no_decay)
    decay = optax.add_decayed_weights(config.weight_decay, mask)
    if config.name == "adamw":
        parts = optax.scale_by_adam(config.momentum, config.beta2, config.epsilon), decay
    else:
        parts = decay, optax.trace(config.momentum, nesterov=True)

    def optimizer(learning_rate: Any) -> optax.GradientTransformation:
        return optax.chain(clip, *parts, optax.scale_by_learning_rate(learning_rate))

    return optax.inject_hyperparams(optimizer, hyperparam_dtype=jnp.dtype(jnp.float32))(schedule)


def decay_mask(params: PyTree, no_decay: Collection[str]) -> PyTree:
    """Which parameters decay. Names decide, since a convolution's bias has three axes too."""
    is_norm = trees.is_named_as_norm(params)

    def decays(key_path: Any, child: Any) -> Any:
        if isinstance(child, eqx.Module):
            return decay_mask(child, no_decay)
        is_bias = "bias" in trees.dotted(key_path[-1:]).split("_")
        return not ((is_norm and "norms" in no_decay) or (is_bias and "biases" in no_decay))

    return jax.tree.map_with_path(decays, params, is_leaf=trees.is_submodule_of(params))
