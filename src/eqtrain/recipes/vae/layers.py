"""The VAE's layers. Each takes one image, with its channels last."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et


class Conv(eqx.Module):
    """A convolution with "same" padding; if `transposed`, its stride enlarges the image."""

    weight: Float[Array, "size size inputs outputs"]
    bias: Float[Array, " outputs"] | None
    stride: int = eqx.field(static=True)
    transposed: bool = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        transposed: bool = False,
        use_bias: bool = False,
        gain: float = 1.0,
        key: PRNGKeyArray,
    ) -> None:
        fan_in = size * size * inputs
        # A flat draw compiles three times as fast as one of four axes.
        draws = jax.random.truncated_normal(key, -2, 2, (fan_in * outputs,))
        self.weight = draws.reshape(size, size, inputs, outputs) * gain / math.sqrt(fan_in)
        self.bias = jnp.zeros(outputs) if use_bias else None
        self.stride = stride
        self.transposed = transposed

    @et.typechecked
    def __call__(self, x: Float[Array, "h w inputs"]) -> Float[Array, "new_h new_w outputs"]:
        if self.transposed and self.stride == 2:
            y = upsampling_conv(x, self.weight)
        elif self.weight.shape[0] == self.stride == 1:
            y = x @ self.weight[0, 0]
        else:
            strides, axes = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
            (y,) = jax.lax.conv_general_dilated(
                x[None], self.weight, strides, "SAME", dimension_numbers=axes
            )
        return y if self.bias is None else y + self.bias


@et.typechecked
def upsampling_conv(
    x: Float[Array, "h w inputs"], weight: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "2*h 2*w outputs"]:
    """A transposed convolution of stride 2, as nine matrix products and a pixel shuffle.

    Along each axis, y[2i] = w[0] x[i-1] + w[2] x[i] and y[2i+1] = w[1] x[i]. Computing these
    phases directly skips the inserted zeros, and XLA's slow gradient for them.
    """
    height, width, _ = x.shape
    padded, w = jnp.pad(x, ((1, 0), (1, 0), (0, 0))), weight
    corner, above, left = padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1]
    even_rows = [
        corner @ w[0, 0] + above @ w[0, 2] + left @ w[2, 0] + x @ w[2, 2],
        above @ w[0, 1] + x @ w[2, 1],
    ]
    odd_rows = [left @ w[1, 0] + x @ w[1, 2], x @ w[1, 1]]
    phases = jnp.stack([jnp.stack(even_rows, axis=2), jnp.stack(odd_rows, axis=2)], axis=1)
    return phases.reshape(2 * height, 2 * width, weight.shape[-1])


@et.typechecked
def activate(norm: eqx.nn.LayerNorm, x: Float[Array, "h w c"]) -> Float[Array, "h w c"]:
    """Normalises each pixel over its channels, then applies GELU."""
    return jax.nn.gelu(jax.vmap(jax.vmap(norm))(x))


class Block(eqx.Module):
    """A pre-activation residual block."""

    norm1: eqx.nn.LayerNorm
    conv1: Conv
    norm2: eqx.nn.LayerNorm
    conv2: Conv
    shortcut: Conv | None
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
        def reshaping_conv(key: PRNGKeyArray) -> Conv:
            return Conv(inputs, width, 3, stride=stride, transposed=transposed, key=key)

        first, second, third = jax.random.split(key, 3)
        self.norm1 = eqx.nn.LayerNorm(inputs)
        self.conv1 = reshaping_conv(first)
        self.norm2 = eqx.nn.LayerNorm(width)
        self.conv2 = Conv(width, width, 3, key=second)
        self.shortcut = None if (inputs, stride) == (width, 1) else reshaping_conv(third)
        self.dropout = eqx.nn.Dropout(dropout)

    @et.typechecked
    def __call__(
        self, x: Float[Array, "h w inputs"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "new_h new_w width"]:
        first, second = (None, None) if key is None else jax.random.split(key)
        y = self.dropout(self.conv1(activate(self.norm1, x)), key=first)
        y = self.dropout(self.conv2(activate(self.norm2, y)), key=second)
        return y + (x if self.shortcut is None else self.shortcut(x))
