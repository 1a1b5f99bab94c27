"""BoTNet (Srinivas et al., 2021): a ResNet with attention in its last stage."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain.ops.pooling import max_pool
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.backbones.resnet import BlockV1
from eqtrain.vision.layers import BatchNorm, Dense, NormedConv, normal
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import join_heads, patch_grid, softmax, split_heads


class SqueezeExcite(eqx.Module):
    """Scales each channel by a gate that is computed from all channels' means (Hu et al., 2017)."""

    squeeze: Dense
    excite: Dense

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        first, second = jax.random.split(key)
        hidden = max(width // 16, 1)
        self.squeeze = Dense(width, hidden, key=first)
        self.excite = Dense(hidden, width, key=second)

    @in_either_mode
    def __call__(self, x: Float[Array, "h w width"]) -> Float[Array, "h w width"]:
        return (
            x * jax.nn.sigmoid(self.excite(jax.nn.silu(self.squeeze(x.mean((0, 1))))))[None, None]
        )


class RelativeAttention(eqx.Module):
    """Self-attention over a feature map, with relative positions, followed by a BatchNorm.

    There is a learned key for each vertical offset and for each horizontal one. The logit of a pair
    of pixels also gets the query's product with the two keys for the offset between them.
    """

    projection: Dense
    row_keys: Float[Array, "2*h-1 head_width"]
    column_keys: Float[Array, "2*w-1 head_width"]
    norm: BatchNorm
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, heads: int, grid: tuple[int, int], *, key: PRNGKeyArray) -> None:
        if width % heads:
            raise InputError(f"{heads} heads cannot share the width {width}. Change their number.")
        (first, *keys), head_width = jax.random.split(key, 3), width // heads
        self.projection = Dense(width, 3 * width, use_bias=False, key=first)
        self.row_keys, self.column_keys = (
            normal(key, (2 * side - 1, head_width), head_width**-0.5)
            for side, key in zip(grid, keys, strict=True)
        )
        self.norm, self.heads = BatchNorm(width), heads

    @in_either_mode
    def __call__(
        self, x: Float[Array, "h w width"], state: eqx.nn.State
    ) -> tuple[Float[Array, "h w width"], eqx.nn.State]:
        rows, columns, width = x.shape
        if (len(self.row_keys), len(self.column_keys)) != (2 * rows - 1, 2 * columns - 1):
            raise InputError("This BoTNet was made for images of another size. Resize the image.")
        parts = jnp.split(self.projection(x.reshape(-1, width)), 3, axis=-1)
        q, k, v = (split_heads(part, self.heads) for part in parts)
        grid = q.reshape(self.heads, rows, columns, -1)
        # n is the head, (i, j) the query's pixel, and (k, l) the key's.
        down = jnp.einsum("nijd,ikd->nijk", grid, self.row_keys[_offset_indices(rows)])
        across = jnp.einsum("nijd,jld->nijl", grid, self.column_keys[_offset_indices(columns)])
        relative = (down[..., None] + across[..., None, :]).reshape(self.heads, rows * columns, -1)
        weights = softmax((q @ k.mT + relative) * q.shape[-1] ** -0.5)
        return self.norm(join_heads(weights @ v).reshape(x.shape), state)


def _offset_indices(side: int) -> np.ndarray:
    """For each query and key along an axis, their offset as an index into the learned keys.

    The offset, key minus query, runs from `1 - side` to `side - 1`, and is shifted to start at 0.
    """
    return np.arange(side) - np.arange(side)[:, None] + side - 1


class BoTNet(Backbone):
    """A ResNet of bottleneck blocks, with SiLU activations and squeeze-and-excitation.

    In the last stage, attention replaces each block's 3×3 convolution, and there is no stride.
    """

    stem: NormedConv
    blocks: list[BlockV1]
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        depths: Sequence[int],
        widths: Sequence[int] = (256, 512, 1024, 2048),
        heads: int = 4,
        key: PRNGKeyArray,
    ) -> None:
        keys, inputs = iter(jax.random.split(key, 1 + 3 * sum(depths))), min(64, widths[0])
        self.stem, self.blocks = NormedConv(image_shape[2], inputs, 7, stride=2, key=next(keys)), []
        grid, last = patch_grid(image_shape, 2 ** len(depths)), len(depths) - 1
        for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
            for number in range(depth):
                stride = 2 if number == 0 and 0 < stage < last else 1
                gate = SqueezeExcite(width, key=next(keys))
                block = BlockV1(
                    inputs,
                    width,
                    stride,
                    bottleneck=True,
                    symmetric=False,
                    activation=jax.nn.silu,
                    gate=gate,
                    key=next(keys),
                )
                if stage == last:
                    attention = RelativeAttention(width // 4, heads, grid, key=next(keys))
                    block = eqx.tree_at(lambda block: block.layers[1], block, attention)
                self.blocks.append(block)
                inputs = width
        self.features = inputs

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        x, state = self.stem(image, state)
        x = max_pool(jax.nn.silu(x), 3, 2)
        for block in self.blocks:
            x, state = block(x, state)
        return x.mean((0, 1)), state


SIZES = {
    "botnet_t3": {"depths": (3, 4, 6, 6)},
    "botnet_t4": {"depths": (3, 4, 23, 6)},
    "botnet_t5": {"depths": (3, 4, 23, 12)},
}
