"""The VAE's layers. Each takes one image, with its channels last."""

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.vision import TRUNCATED_STD, Conv, LayerNorm, conv_transpose, split_key

GAIN = TRUNCATED_STD
"""The gain of the initial weights. They are a unit normal truncated at ±2, divided by √fan_in.
Unlike LeCun normal weights, they are not scaled up to make up for the truncation."""
EPSILON = 1e-5


class UpsamplingConv(eqx.Module):
    """A transposed 3×3 convolution of stride 2."""

    weight: Float[Array, "3 3 inputs outputs"]

    def __init__(self, inputs: int, outputs: int, *, key: PRNGKeyArray) -> None:
        self.weight = Conv(inputs, outputs, 3, gain=GAIN, key=key).weight

    @et.typechecked
    def __call__(self, x: Float[Array, "h w inputs"]) -> Float[Array, "2*h 2*w outputs"]:
        return conv_transpose(x, self.weight, stride=2)


class Block(eqx.Module):
    """A pre-activation residual block. If `transposed`, its stride enlarges the image."""

    norm1: LayerNorm
    conv1: Conv | UpsamplingConv
    norm2: LayerNorm
    conv2: Conv | UpsamplingConv
    shortcut: Conv | UpsamplingConv | None
    dropout: eqx.nn.Dropout

    def __init__(
        self,
        inputs: int,
        width: int,
        stride: int,
        *,
        transposed: bool,
        dropout: float,
        key: PRNGKeyArray,
    ) -> None:
        def conv(inputs: int, stride: int, key: PRNGKeyArray) -> Conv | UpsamplingConv:
            if transposed and stride == 2:
                return UpsamplingConv(inputs, width, key=key)
            return Conv(inputs, width, 3, stride=stride, use_bias=False, gain=GAIN, key=key)

        first, second, third = jax.random.split(key, 3)
        self.norm1, self.conv1 = LayerNorm(inputs, EPSILON), conv(inputs, stride, first)
        self.norm2, self.conv2 = LayerNorm(width, EPSILON), conv(width, 1, second)
        self.shortcut = None if (inputs, stride) == (width, 1) else conv(inputs, stride, third)
        self.dropout = eqx.nn.Dropout(dropout)

    @et.typechecked
    def __call__(
        self, x: Float[Array, "h w inputs"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "new_h new_w width"]:
        first, second = split_key(key, 2)
        y = self.dropout(self.conv1(jax.nn.gelu(self.norm1(x))), key=first)
        y = self.dropout(self.conv2(jax.nn.gelu(self.norm2(y))), key=second)
        return y + (x if self.shortcut is None else self.shortcut(x))
