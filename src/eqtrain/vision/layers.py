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

from eqtrain._base.errors import require_at_least, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.ops import convolution, normalization, upsampling
from eqtrain.ops.chunks import map_pixels as map_pixels
from eqtrain.ops.windows import Padding
from eqtrain.optim.adapted import InputsFirst
from eqtrain.sharding.modes import in_either_mode

TRUNCATED_STD = 0.87962566
"""The standard deviation of a unit normal distribution that is truncated at ±2."""


def split_key(key: PRNGKeyArray | None, count: int) -> list[Any]:
    """Splits `key` into a list of `count` keys, or gives `count` times `None` if it is `None`.

    Use it in a model whose key is optional because only dropout needs it.

    >>> len(et.vision.split_key(jax.random.key(0), 2)), et.vision.split_key(None, 2)
    (2, [None, None])

    See also: `et.vision.Branch`.
    """
    return [None] * count if key is None else list(jax.random.split(key, count))


def normal(key: PRNGKeyArray, shape: tuple[int, ...], std: float) -> Float[Array, "..."]:
    """Normal random weights with the standard deviation `std`."""
    # Drawing a flat array compiles three times as fast as drawing one with four axes.
    return std * jax.random.normal(key, (math.prod(shape),)).reshape(shape)


def lecun_normal(
    key: PRNGKeyArray, shape: tuple[int, ...], gain: float = 1.0
) -> Float[Array, "..."]:
    """Truncated normal weights with the standard deviation `gain / √fan_in`.

    The last axis of `shape` counts the outputs, and the product of the others is the fan-in.
    """
    if gain == 0:
        return jnp.zeros(shape)
    draws = jax.random.truncated_normal(key, -2, 2, (math.prod(shape),))
    return draws.reshape(shape) * (gain / TRUNCATED_STD / math.sqrt(math.prod(shape[:-1])))


class Dense(InputsFirst, eqx.Module):
    """A fully connected layer, `x @ weight + bias`, which acts on the last axis.

    Unlike `eqx.nn.Linear`, it takes any leading axes, such as those of tokens or pixels.

    Args:
        inputs: The size of the input's last axis.
        outputs: The size of the output's last axis.
        use_bias: Whether to add a bias, which starts at zero.
        gain: A factor on the initial weights, which are LeCun normal. With 0 they start at zero.
        key: Determines the initial weights.

    >>> dense = et.vision.Dense(8, 8, key=jax.random.key(0))
    >>> dense(jnp.ones((4, 8))).shape
    (4, 8)

    See also: `et.vision.MLP`, `et.vision.Conv`.
    """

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
    @in_either_mode
    def __call__(self, x: Float[Array, "*places inputs"]) -> Float[Array, "*places outputs"]:
        return _add_bias(x @ self.weight, self.bias)


class Conv(eqx.Module):
    """A convolution with a square kernel, for one image of the shape (height, width, channels).

    Unlike `eqx.nn.Conv2d`, it takes the channels last, as images are read.

    Args:
        inputs: The input's channels.
        outputs: The output's channels.
        size: The side of the kernel.
        stride: The step between windows, along both axes.
        padding: The zeros to add on each side, or `"same"` for as many as give ⌈side / stride⌉
            outputs. If that takes an odd number, the extra one goes at the end.
        depthwise: Whether each channel is filtered on its own. Each then gives `outputs / inputs`
            neighbouring channels, which must be a whole number.
        use_bias: Whether to add a bias, which starts at zero.
        gain: A factor on the initial weights, which are LeCun normal. With 0 they start at zero.
        key: Determines the initial weights.

    >>> conv = et.vision.Conv(1, 4, size=3, stride=2, key=jax.random.key(0))
    >>> conv(jnp.ones((8, 8, 1))).shape
    (4, 4, 4)

    See also: `et.vision.conv_transpose`, `et.vision.BatchNorm`.
    """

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
        if depthwise and outputs == 1 < inputs:
            warn(
                f"A depthwise Conv with outputs=1 still gives {inputs} channels, which share one "
                "kernel. Make outputs a multiple of inputs, or leave out depthwise."
            )
        self.weight = lecun_normal(key, (size, size, 1 if depthwise else inputs, outputs), gain)
        self.bias = jnp.zeros(outputs) if use_bias else None
        self.stride, self.padding, self.depthwise = stride, padding, depthwise

    @typechecked
    @in_either_mode
    def __call__(self, x: Float[Array, "h w inputs"]) -> Float[Array, "new_h new_w outputs"]:
        convolve = convolution.depthwise_conv if self.depthwise else convolution.conv
        return _add_bias(convolve(x, self.weight, self.stride, self.padding), self.bias)


@typechecked
@in_either_mode
def conv_transpose(
    x: Float[Array, "h w inputs"], weight: Float[Array, "size size inputs outputs"], stride: int
) -> Float[Array, "new_h new_w outputs"]:
    """A transposed convolution, which makes each side of one image `stride` times as long.

    Use it to upsample in a decoder. It equals `jax.lax.conv_transpose` with the padding `"SAME"`,
    but is much faster on CPU. That is, it puts zeros between the pixels, and convolves without
    flipping the kernel. `weight` is laid out as that of a `Conv`.

    >>> et.vision.conv_transpose(jnp.ones((4, 5, 2)), jnp.ones((3, 3, 2, 7)), stride=2).shape
    (8, 10, 7)

    See also: `et.vision.Conv`.
    """
    require_at_least(1, stride=stride)
    return upsampling.conv_transpose(x, weight, stride)


class LayerNorm(eqx.Module):
    """Normalises the last axis to mean 0 and variance 1, then applies a learned scale and bias.

    Unlike `eqx.nn.LayerNorm`, it takes any leading axes, such as those of tokens or pixels.

    >>> np.round(et.vision.LayerNorm(2)(jnp.array([[10.0, 30.0], [4.0, 2.0]])), 3).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]

    See also: `et.vision.BatchNorm`, `et.Precision`.
    """

    weight: Float[Array, " channels"]
    bias: Float[Array, " channels"]
    epsilon: float = eqx.field(static=True)

    def __init__(self, channels: int, epsilon: float = 1e-6) -> None:
        self.weight, self.bias, self.epsilon = jnp.ones(channels), jnp.zeros(channels), epsilon

    @typechecked
    @in_either_mode
    def __call__(self, x: Float[Array, "*places channels"]) -> Float[Array, "*places channels"]:
        return normalization.layer_norm(x, self.weight, self.bias, self.epsilon)


class BatchNorm(eqx.nn.StatefulLayer):
    """Normalises each channel over all other axes of the example, and over the batch.

    In training, call it under `per_example` or `jax.vmap(..., axis_name="batch")`. It then uses the
    batch's mean and variance, and keeps running averages of both in the layer state. In inference
    mode it uses those averages, and leaves them unchanged.

    Args:
        channels: The size of the last axis.
        gain: The initial value of the learned scale.
        decay: The share of the running averages that each training call keeps.
        epsilon: Added to the variance, to avoid dividing by zero.

    >>> norm, state = eqx.nn.make_with_state(et.vision.BatchNorm)(1)
    >>> on_batch = jax.vmap(norm, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
    >>> y, state = on_batch(jnp.array([[10.0], [30.0]]), state)
    >>> np.round(y, 3).tolist()
    [[-1.0], [1.0]]

    See also: `et.vision.LayerNorm`, `et.vision.freeze_statistics`, `et.per_example`.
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
    @in_either_mode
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
    """A convolution followed by a BatchNorm.

    `gain` goes to the BatchNorm, and the rest to the `Conv`. The convolution has no bias by
    default, because the BatchNorm would subtract it again.
    """

    conv: Conv
    norm: BatchNorm

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        use_bias: bool = False,
        gain: float = 1.0,
        **options: Any,
    ) -> None:
        self.conv = Conv(inputs, outputs, size, use_bias=use_bias, **options)
        self.norm = BatchNorm(outputs, gain=gain)

    @in_either_mode
    def __call__(
        self, x: Float[Array, "h w inputs"], state: eqx.nn.State
    ) -> tuple[Float[Array, "new_h new_w outputs"], eqx.nn.State]:
        return self.norm(self.conv(x), state)


def _add_bias(
    x: Float[Array, "*places channels"], bias: Float[Array, " channels"] | None
) -> Float[Array, "*places channels"]:
    return x if bias is None else x + normalization.per_channel(bias, x)
