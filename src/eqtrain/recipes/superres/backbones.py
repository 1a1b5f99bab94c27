"""The backbones: EDSR-baseline (Lim et al., 2017) and RDN (Zhang et al., 2018).

Both map an image to features of the same height and width. A network's `reach` is the radius of its
receptive field: how many pixels away an input can still change an output.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.superres.config import ModelConfig
from eqtrain.vision import Conv, Wrapped


class EDSR(eqx.Module):
    """Residual blocks of two convolutions each, with a skip connection around all of them."""

    entry: Conv
    blocks: list[tuple[Conv, Conv]]
    exit: Conv

    def __init__(self, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        first, *keys = jax.random.split(key, 2 + 2 * config.depth)
        self.entry = Conv(3, config.width, 3, key=first)
        self.exit, *convs = (Conv(config.width, config.width, 3, key=key) for key in keys)
        self.blocks = list(zip(convs[::2], convs[1::2], strict=True))

    @property
    def reach(self) -> int:
        return 2 + 2 * len(self.blocks)

    @et.typechecked
    def __call__(self, image: Float[Array, "h w 3"]) -> Float[Array, "h w width"]:
        x = start = self.entry(image)
        for first, second in self.blocks:
            x += second(jax.nn.relu(first(x)))
        return start + self.exit(x)


class DenseBlock(eqx.Module):
    """A residual block in which each convolution sees the outputs of all earlier ones."""

    layers: list[Conv]
    fusion: Conv

    def __init__(self, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        last, *keys = jax.random.split(key, 1 + config.dense_layers)
        widths = [config.width + number * config.growth for number in range(1 + len(keys))]
        self.layers = [
            Conv(width, config.growth, 3, key=key) for width, key in zip(widths, keys, strict=False)
        ]
        self.fusion = Conv(widths[-1], config.width, 1, key=last)

    def __call__(self, x: Float[Array, "h w width"]) -> Float[Array, "h w width"]:
        features = x
        for layer in self.layers:
            features = jnp.concatenate([features, jax.nn.relu(layer(features))], axis=-1)
        return x + self.fusion(features)


class RDN(eqx.Module):
    """Dense blocks in sequence, whose outputs are all fused at the end."""

    entry: Conv
    second: Conv
    blocks: list[DenseBlock]
    fusion: Conv
    exit: Conv

    def __init__(self, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        keys, width = jax.random.split(key, 4 + config.depth), config.width
        self.entry, self.second = Conv(3, width, 3, key=keys[0]), Conv(width, width, 3, key=keys[1])
        self.blocks = [DenseBlock(config, key=key) for key in keys[4:]]
        self.fusion = Conv(config.depth * width, width, 1, key=keys[2])
        self.exit = Conv(width, width, 3, key=keys[3])

    @property
    def reach(self) -> int:
        return 3 + sum(len(block.layers) for block in self.blocks)

    @et.typechecked
    def __call__(self, image: Float[Array, "h w 3"]) -> Float[Array, "h w width"]:
        start = self.entry(image)
        x, outputs = self.second(start), []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        return start + self.exit(self.fusion(jnp.concatenate(outputs, axis=-1)))


class OwnEncoder(eqx.Module):
    """The user's module from an image to features for each of its pixels."""

    wrapped: Wrapped
    reach: int = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def __init__(self, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        match config.build_own(key=key):
            case encoder, int(reach) if reach >= 0:
                self.wrapped, self.reach = Wrapped(encoder), reach
            case _:
                raise et.InputError(
                    f"{config.builder} must return a pair: the encoder, and how many pixels far it "
                    "sees. Tiles overlap by that much."
                )
        *sides, self.outputs = self.wrapped.output_shape((23, 25, 3))
        if sides != [23, 25]:
            raise et.InputError(
                f"The encoder must keep an image's height and width, but turns 23×25 into {sides}."
            )
