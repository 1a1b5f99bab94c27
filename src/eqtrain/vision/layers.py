"""Layers for one example with its channels last: an image, or a sequence of tokens.

The layers hold weights and options. The arithmetic of convolution and normalisation is in
`eqtrain.ops`.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.ops import convolution, normalization
from eqtrain.ops.windows import Padding

TRUNCATED_STD = 0.87962566
"""The standard deviation of a unit normal that is cut off at ±2."""


def split_key(key: PRNGKeyArray | None, count: int) -> list[Any]:
    """`jax.random.split` for a key that only dropout needs, and that may therefore be `None`."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def normal(key: PRNGKeyArray, shape: tuple[int, ...], std: float) -> Float[Array, "..."]:
    # A flat draw compiles three times as fast as one of four axes.
    return std * jax.random.normal(key, (math.prod(shape),)).reshape(shape)


def lecun_normal(
    key: PRNGKeyArray, shape: tuple[int, ...], gain: float = 1.0
) -> Float[Array, "..."]:
    """Truncated normal weights of deviation `gain / √fan_in`. The last axis is the outputs'."""
    if gain == 0:
        return jnp.zeros(shape)
    draws = jax.random.truncated_normal(key, -2, 2, (math.prod(shape),))
    return draws.reshape(shape) * (gain / TRUNCATED_STD / math.sqrt(math.prod(shape[:-1])))


class Dense(eqx.Module):
    """An affine map of the last axis."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        use_bias: bool = True,
        gain: float = 1.0,
        key: PRNGKeyArray,
    ) -> None:
        self.weight = lecun_normal(key, (inputs, outputs), gain)
        self.bias = jnp.zeros(outputs) if use_bias else None

    @typechecked
    def __call__(self, x: Float[Array, "*places inputs"]) -> Float[Array, "*places outputs"]:
        return _add_bias(x @ self.weight, self.bias)


class Conv(eqx.Module):
    """A square convolution. A `depthwise` one filters each channel on its own."""

    weight: Float[Array, "size size inputs outputs"]
    bias: Float[Array, " outputs"] | None
    stride: int = eqx.field(static=True)
    padding: Padding = eqx.field(static=True)
    depthwise: bool = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: Padding = "same",
        depthwise: bool = False,
        use_bias: bool = True,
        gain: float = 1.0,
        key: PRNGKeyArray,
    ) -> None:
        self.weight = lecun_normal(key, (size, size, 1 if depthwise else inputs, outputs), gain)
        self.bias = jnp.zeros(outputs) if use_bias else None
        self.stride, self.padding, self.depthwise = stride, padding, depthwise

    @typechecked
    def __call__(self, x: Float[Array, "h w inputs"]) -> Float[Array, "new_h new_w outputs"]:
        convolve = convolution.depthwise_conv if self.depthwise else convolution.conv
        return _add_bias(convolve(x, self.weight, self.stride, self.padding), self.bias)


class LayerNorm(eqx.Module):
    """Normalises the last axis."""

    weight: Float[Array, " channels"]
    bias: Float[Array, " channels"]
    epsilon: float = eqx.field(static=True)

    def __init__(self, channels: int, epsilon: float = 1e-6) -> None:
        self.weight, self.bias, self.epsilon = jnp.ones(channels), jnp.zeros(channels), epsilon

    @typechecked
    def __call__(self, x: Float[Array, "*places channels"]) -> Float[Array, "*places channels"]:
        return normalization.layer_norm(x, self.weight, self.bias, self.epsilon)


class BatchNorm(eqx.nn.StatefulLayer):
    """Normalises each channel over all other axes, and the axis `"batch"` of `vmap`.

    Its state is the running mean and variance, which `inference` uses and leaves unchanged.
    """

    weight: Float[Array, " channels"]
    bias: Float[Array, " channels"]
    statistics: eqx.nn.StateIndex
    inference: bool
    decay: float = eqx.field(static=True)
    epsilon: float = eqx.field(static=True)

    def __init__(
        self, channels: int, *, gain: float = 1.0, decay: float = 0.9, epsilon: float = 1e-5
    ) -> None:
        self.weight, self.bias = gain * jnp.ones(channels), jnp.zeros(channels)
        self.statistics = eqx.nn.StateIndex(
            {"mean": jnp.zeros(channels), "variance": jnp.ones(channels)}
        )
        self.inference, self.decay, self.epsilon = False, decay, epsilon

    @typechecked
    def __call__(
        self, x: Float[Array, "*places channels"], state: eqx.nn.State, *, key: Any = None
    ) -> tuple[Float[Array, "*places channels"], eqx.nn.State]:
        statistics = running = state.get(self.statistics)
        if not self.inference:
            statistics = normalization.batch_statistics(x)
            running = jax.tree.map(
                lambda old, new: old + (1 - self.decay) * (new - old), running, statistics
            )
            state = state.set(self.statistics, running)
        y = normalization.batch_norm(x, self.weight, self.bias, self.epsilon, **statistics)
        return y, state


class NormedConv(eqx.Module):
    """A convolution, without a bias unless asked, and then a BatchNorm of this `gain`."""

    conv: Conv
    norm: BatchNorm

    def __init__(
        self, inputs: int, outputs: int, size: int, *, gain: float = 1.0, **options: Any
    ) -> None:
        options.setdefault("use_bias", False)
        self.conv = Conv(inputs, outputs, size, **options)
        self.norm = BatchNorm(outputs, gain=gain)

    def __call__(
        self, x: Float[Array, "h w inputs"], state: eqx.nn.State
    ) -> tuple[Float[Array, "new_h new_w outputs"], eqx.nn.State]:
        return self.norm(self.conv(x), state)


def _add_bias(
    x: Float[Array, "*places channels"], bias: Float[Array, " channels"] | None
) -> Float[Array, "*places channels"]:
    return x if bias is None else x + bias
