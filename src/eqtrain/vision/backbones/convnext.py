"""ConvNeXt (Liu et al., 2022), with the smaller sizes that timm adds."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import Conv, LayerNorm, split_key
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import MLP, Branch


class Block(eqx.Module):
    """A wide depthwise convolution, a LayerNorm and an MLP, on a residual branch."""

    depthwise: Conv
    norm: LayerNorm
    mlp: MLP
    branch: Branch

    def __init__(self, width: int, drop_path: float, *, key: PRNGKeyArray) -> None:
        first, second = jax.random.split(key)
        self.depthwise = Conv(width, width, 7, depthwise=True, key=first)
        self.norm, self.mlp = LayerNorm(width), MLP(width, 4 * width, key=second)
        self.branch = Branch(width, drop_path=drop_path, layer_scale=1e-6)

    def __call__(
        self, x: Float[Array, "h w width"], *, key: PRNGKeyArray | None
    ) -> Float[Array, "h w width"]:
        return x + self.branch(self.mlp(self.norm(self.depthwise(x))), key=key)


class Stage(eqx.Module):
    """Blocks on patches of the input. The first stage normalises its patches, others the input."""

    norm: LayerNorm
    patches: Conv
    blocks: list[Block]
    is_first: bool = eqx.field(static=True)

    def __call__(
        self, x: Float[Array, "h w inputs"], *, key: PRNGKeyArray | None
    ) -> Float[Array, "new_h new_w width"]:
        x = self.norm(self.patches(x)) if self.is_first else self.patches(self.norm(x))
        for block, block_key in zip(self.blocks, split_key(key, len(self.blocks)), strict=True):
            x = block(x, key=block_key)
        return x


class ConvNeXt(Backbone):
    """Stages of convolutional blocks, for images of any size from 32 pixels.

    Args:
        image_shape: Height, width and channels.
        depths: The number of blocks in each stage.
        widths: The channels of each stage.
        drop_path: The rate of stochastic depth.
        epsilon: That of the last LayerNorm.
    """

    stages: list[Stage]
    norm: LayerNorm
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        depths: Sequence[int],
        widths: Sequence[int],
        drop_path: float = 0.0,
        epsilon: float = 1e-6,
        key: PRNGKeyArray,
    ) -> None:
        *sides, inputs = image_shape
        if min(sides) < (stride := 2 ** (len(widths) + 1)):
            raise InputError(f"A ConvNeXt needs {stride} pixels a side. Raise image_size.")
        keys = iter(jax.random.split(key, len(depths) + sum(depths)))
        self.stages = []
        for depth, width in zip(depths, widths, strict=True):
            is_first = not self.stages
            side = 4 if is_first else 2
            patches = Conv(inputs, width, side, stride=side, padding=0, key=next(keys))
            blocks = [Block(width, drop_path, key=next(keys)) for _ in range(depth)]
            self.stages.append(
                Stage(LayerNorm(width if is_first else inputs), patches, blocks, is_first)
            )
            inputs = width
        self.norm, self.features = LayerNorm(inputs, epsilon), inputs

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        x = image
        for stage, stage_key in zip(self.stages, split_key(key, len(self.stages)), strict=True):
            x = stage(x, key=stage_key)
        return self.norm(x.mean((0, 1))), state


# For each size: the blocks in each stage, and the width of the first.
_SHAPES = {
    "atto": ((2, 2, 6, 2), 40),
    "femto": ((2, 2, 6, 2), 48),
    "pico": ((2, 2, 6, 2), 64),
    "nano": ((2, 2, 8, 2), 80),
    "tiny": ((3, 3, 9, 3), 96),
    "small": ((3, 3, 27, 3), 96),
    "base": ((3, 3, 27, 3), 128),
    "large": ((3, 3, 27, 3), 192),
    "xlarge": ((3, 3, 27, 3), 256),
}
SIZES: dict[str, dict[str, Any]] = {
    f"convnext_{size}": {"depths": depths, "widths": tuple(width * 2**n for n in range(4))}
    for size, (depths, width) in _SHAPES.items()
}
