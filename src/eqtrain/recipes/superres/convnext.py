"""The `plus` tail: ConvNeXt blocks (Liu et al., 2022)."""

from collections.abc import Sequence

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.vision import MLP, Conv, Dense, LayerNorm


class Block(eqx.Module):
    """A depthwise convolution, a LayerNorm and an MLP, on a residual branch."""

    depthwise: Conv
    norm: LayerNorm
    mlp: MLP

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        first, second = jax.random.split(key)
        self.depthwise = Conv(width, width, 3, depthwise=True, use_bias=False, key=first)
        self.norm, self.mlp = LayerNorm(width), MLP(width, 4 * width, approximate=True, key=second)

    def __call__(self, x: Float[Array, "h w width"]) -> Float[Array, "h w width"]:
        return x + self.mlp(self.norm(self.depthwise(x)))


class Projection(eqx.Module):
    """Changes the number of channels between two blocks."""

    norm: LayerNorm
    dense: Dense

    def __call__(self, x: Float[Array, "h w inputs"]) -> Float[Array, "h w outputs"]:
        return self.dense(self.norm(x))


class ConvNeXt(eqx.Module):
    """One block for each of `widths`, with a projection wherever the width changes."""

    layers: list[Block | Projection]
    outputs: int = eqx.field(static=True)
    reach: int = eqx.field(static=True)

    def __init__(self, inputs: int, widths: Sequence[int], *, key: PRNGKeyArray) -> None:
        self.layers = []
        for width, keys in zip(widths, jax.random.split(key, (len(widths), 2)), strict=True):
            if width != inputs:
                self.layers.append(Projection(LayerNorm(inputs), Dense(inputs, width, key=keys[0])))
            self.layers.append(Block(width, key=keys[1]))
            inputs = width
        self.outputs, self.reach = inputs, len(widths)

    @et.typechecked
    def __call__(
        self, x: Float[Array, "h w inputs"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "h w outputs"]:
        for layer in self.layers:
            x = layer(x)
        return x
