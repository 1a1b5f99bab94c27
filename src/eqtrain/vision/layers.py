"""Layers for one example with its channels last, be it an image or a sequence of tokens."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked

Padding: TypeAlias = int | Literal["same"]
"""Pixels on each side, or as many as give ⌈size / stride⌉ outputs, with an odd one at the end."""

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
        size, stride = len(self.weight), self.stride
        margins = _margins(x, size, stride, self.padding)
        if self.depthwise:
            # On CPU, shifted products are eight times as fast as XLA's grouped convolution.
            seen = taps(jnp.pad(x, [*margins, (0, 0)]), size, stride)
            y = sum(tap * w for tap, w in zip(seen, self.weight.reshape(size**2, -1), strict=True))
        elif size == 1 or min(x.shape[:2]) <= (size - 1) * stride:
            # On CPU, XLA is also slow where the result is smaller than the kernel.
            seen = taps(jnp.pad(x, [*margins, (0, 0)]), size, stride)
            y = jnp.concatenate(list(seen), axis=-1) @ self.weight.reshape(-1, self.weight.shape[3])
        elif stride > 1 and x.shape[2] <= 4:
            # With as few channels as a photograph has, XLA's vector units would stand idle.
            x = jnp.pad(x, [*margins, (0, 0)])
            height, width = ((side - size) // stride + 1 for side in x.shape[:2])
            y = _convolve(_fold(x, stride), _fold(self.weight, stride), 1)[:height, :width]
        else:
            y = _convolve(x, self.weight, stride, margins)
        return _add_bias(y, self.bias)


def _convolve(x: Array, weight: Array, stride: int, margins: Any = "VALID") -> Array:
    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x[None], weight, (stride, stride), margins, dimension_numbers=axes
    )[0]


def _fold(x: Array, size: int) -> Array:
    """Moves each square of `size` pixels into the channels, after padding with zeros to fit."""
    x = jnp.pad(x, [(0, -side % size) for side in x.shape[:2]] + [(0, 0)] * (x.ndim - 2))
    height, width = len(x) // size, x.shape[1] // size
    squares = x.reshape(height, size, width, size, *x.shape[2:]).swapaxes(1, 2)
    return squares.reshape(height, width, -1, *x.shape[3:])


@typechecked
def max_pool(
    x: Float[Array, "h w channels"], size: int, stride: int, padding: Padding = "same"
) -> Float[Array, "new_h new_w channels"]:
    """The maximum of each window. Of equal values, the first gets the gradient."""

    def larger(first: Array, second: Array) -> Array:
        return jnp.where((first >= second) | jnp.isnan(first), first, second)

    # On CPU, the gradient of `reduce_window` takes over ten times as long as this.
    x = jnp.pad(x, [*_margins(x, size, stride, padding), (0, 0)], constant_values=-math.inf)
    for axis in (1, 0):
        span = x.shape[axis] - size + 1
        shifts = (jax.lax.slice_in_dim(x, n, n + span, stride, axis) for n in range(size))
        x = functools.reduce(larger, shifts)
    return x


class LayerNorm(eqx.Module):
    """Normalises the last axis."""

    weight: Float[Array, " channels"]
    bias: Float[Array, " channels"]
    epsilon: float = eqx.field(static=True)

    def __init__(self, channels: int, epsilon: float = 1e-6) -> None:
        self.weight, self.bias, self.epsilon = jnp.ones(channels), jnp.zeros(channels), epsilon

    @typechecked
    def __call__(self, x: Float[Array, "*places channels"]) -> Float[Array, "*places channels"]:
        x = x - x.mean(-1, keepdims=True)
        variance = jnp.mean(x**2, -1, keepdims=True)
        return x * jax.lax.rsqrt(variance + self.epsilon) * self.weight + self.bias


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
        start = {"mean": jnp.zeros(channels), "variance": jnp.ones(channels)}
        self.statistics = eqx.nn.StateIndex(start)
        self.inference, self.decay, self.epsilon = False, decay, epsilon

    @typechecked
    def __call__(
        self, x: Float[Array, "*places channels"], state: eqx.nn.State, *, key: Any = None
    ) -> tuple[Float[Array, "*places channels"], eqx.nn.State]:
        used = running = state.get(self.statistics)
        if not self.inference:
            mean = _batch_mean(x)
            used = {"mean": mean, "variance": _batch_mean((x - mean) ** 2)}
            running = jax.tree.map(lambda a, b: a + (1 - self.decay) * (b - a), running, used)
            state = state.set(self.statistics, running)
        scale = self.weight * jax.lax.rsqrt(used["variance"] + self.epsilon)
        return (x - used["mean"]) * scale + self.bias, state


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


def _add_bias(x: Any, bias: Float[Array, " channels"] | None) -> Float[Array, "*places channels"]:
    return x if bias is None else x + bias


def _batch_mean(x: Float[Array, "*places channels"]) -> Float[Array, " channels"]:
    return jax.lax.pmean(x.mean(range(x.ndim - 1)), "batch")


def _margins(x: Array, size: int, stride: int, padding: Padding) -> list[tuple[int, int]]:
    if padding != "same":
        return [(padding, padding)] * 2
    return jax.lax.padtype_to_pads(x.shape[:2], (size, size), (stride, stride), "SAME")


def taps(padded: Array, size: int, stride: int) -> Iterator[Array]:
    """What each place of a sliding window sees, row by row."""
    height, width = (side - size + 1 for side in padded.shape[:2])
    for row, column in itertools.product(range(size), repeat=2):
        yield padded[row : row + height : stride, column : column + width : stride]
