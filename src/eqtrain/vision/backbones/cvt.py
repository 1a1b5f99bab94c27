"""CvT (Wu et al., 2021): convolutions take the place of patches, positions and projections."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import Conv, LayerNorm, NormedConv, split_key
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import Block


class ConvBlock(eqx.Module):
    """A transformer block with a depthwise convolution before the queries, keys and values.

    The convolutions for the keys and the values have stride 2, so there are fewer of those.
    """

    projections: list[NormedConv]
    block: Block

    def __init__(self, width: int, block: Block, *, key: PRNGKeyArray) -> None:
        self.block = block
        self.projections = [
            NormedConv(width, width, 3, stride=stride, padding=1, depthwise=True, key=key)
            for stride, key in zip((1, 2, 2), jax.random.split(key, 3), strict=True)
        ]

    @in_either_mode
    def __call__(
        self,
        x: Float[Array, "tokens width"],
        grid: tuple[int, int],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None,
    ) -> tuple[Float[Array, "tokens width"], eqx.nn.State]:
        """`x` holds the tokens of the `grid`, after the class token if there is one.

        The class token bypasses the convolutions.
        """
        token, patches = jnp.split(self.block.attention_norm(x), [len(x) - grid[0] * grid[1]])
        projected = []
        for projection in self.projections:
            y, state = projection(patches.reshape(*grid, -1), state)
            projected.append(jnp.vstack([token, y.reshape(-1, y.shape[-1])]))
        return self.block.add_branches(x, self.block.attention(*projected), key=key), state


class Stage(eqx.Module):
    """A strided convolution that makes tokens, a norm, and the blocks that act on those tokens."""

    conv: Conv
    norm: LayerNorm
    blocks: list[ConvBlock]


class CvT(Backbone):
    """Stages that shrink the image by 4, 2 and 2. The class token joins in the last stage.

    There are no position embeddings, so the model takes images of any size.
    """

    stages: list[Stage]
    class_token: Float[Array, "1 width"]
    norm: LayerNorm
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        widths: Sequence[int],
        depths: Sequence[int],
        stage_heads: Sequence[int],
        dropout: float = 0.0,
        drop_path: float = 0.0,
        key: PRNGKeyArray,
    ) -> None:
        keys, inputs = iter(jax.random.split(key, len(depths) + 2 * sum(depths))), image_shape[2]
        self.stages = []
        for width, depth, heads in zip(widths, depths, stage_heads, strict=True):
            size, stride, padding = (3, 2, 1) if self.stages else (7, 4, 2)
            conv = Conv(inputs, width, size, stride=stride, padding=padding, key=next(keys))
            # As in the authors' code, the logits are divided by the root of the whole width, not of
            # a head's width.
            blocks = [
                ConvBlock(
                    width,
                    Block(
                        width,
                        heads,
                        scale=width**-0.5,
                        dropout=dropout,
                        drop_path=drop_path,
                        key=next(keys),
                    ),
                    key=next(keys),
                )
                for _ in range(depth)
            ]
            self.stages.append(Stage(conv, LayerNorm(width), blocks))
            inputs = width
        self.class_token = jnp.zeros((1, inputs))
        self.norm, self.features = LayerNorm(inputs), inputs

    @property
    def layers_in_order(self) -> list[list[str]]:
        """The paths of the stem and of each block, for layer-wise decay of the rate.

        What makes a later stage's tokens goes with that stage's first block.
        """
        layers = []
        for n, stage in enumerate(self.stages):
            tokens = [f"stages.{n}.conv", f"stages.{n}.norm"]
            tokens += ["class_token"] if n == len(self.stages) - 1 else []
            first, *rest = ([f"stages.{n}.blocks.{k}"] for k in range(len(stage.blocks)))
            layers += [tokens + first, *rest] if n else [tokens, first, *rest]
        return layers

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        keys = iter(split_key(key, sum(len(stage.blocks) for stage in self.stages)))
        # The first convolution has no output unless each side has at least three pixels.
        x = jnp.pad(image, [(0, max(3 - side, 0)) for side in image.shape[:2]] + [(0, 0)])
        for stage in self.stages:
            x = stage.norm(stage.conv(x))
            rows, columns, width = x.shape
            is_last, x = stage is self.stages[-1], x.reshape(-1, width)
            x = jnp.vstack([self.class_token, x]) if is_last else x
            for block in stage.blocks:
                x, state = block(x, (rows, columns), state, key=next(keys))
            x = x[0] if is_last else x.reshape(rows, columns, width)
        return self.norm(x), state


_STANDARD_WIDTHS = {"widths": (64, 192, 384), "stage_heads": (1, 3, 6)}
SIZES = {
    "cvt-13": _STANDARD_WIDTHS | {"depths": (1, 2, 10)},
    "cvt-21": _STANDARD_WIDTHS | {"depths": (1, 4, 16)},
    "cvt-w24": {"widths": (192, 768, 1024), "depths": (2, 2, 20), "stage_heads": (3, 12, 16)},
}
