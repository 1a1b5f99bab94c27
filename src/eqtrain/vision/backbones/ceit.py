"""CeiT (Yuan et al., 2021): a transformer with convolutions in its stem and its MLPs."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.ops.pooling import max_pool
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import LayerNorm, NormedConv, normal, split_key
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import Attention, Block, Branch, Patches, gelu, patch_grid

_STEM_WIDTH = 64


class LocalBlock(eqx.Module):
    """A transformer block whose MLP also has a depthwise convolution over the grid of patches.

    The class token has no place in that grid, so it bypasses the convolutions.
    """

    attention_norm: LayerNorm
    attention: Attention
    mlp_norm: LayerNorm
    widen: NormedConv
    depthwise: NormedConv
    narrow: NormedConv
    branch: Branch

    def __init__(self, width: int, heads: int, branch: Branch, *, key: PRNGKeyArray) -> None:
        keys, hidden = jax.random.split(key, 4), 4 * width
        self.attention = Attention(width, heads, key=keys[0])
        self.widen = NormedConv(width, hidden, 1, use_bias=True, key=keys[1])
        self.depthwise = NormedConv(hidden, hidden, 3, depthwise=True, use_bias=True, key=keys[2])
        self.narrow = NormedConv(hidden, width, 1, use_bias=True, key=keys[3])
        self.attention_norm, self.mlp_norm, self.branch = LayerNorm(width), LayerNorm(width), branch

    @in_either_mode
    def __call__(
        self,
        x: Float[Array, "tokens width"],
        grid: tuple[int, int],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None,
    ) -> tuple[Float[Array, "tokens width"], eqx.nn.State]:
        (first, second), normed = split_key(key, 2), self.attention_norm(x)
        x += self.branch(self.attention(normed, normed, normed), key=first)
        token, patches = jnp.split(self.mlp_norm(x), [1])
        y, state = self.widen(patches.reshape(*grid, -1), state)
        y, state = self.depthwise(gelu(y), state)
        y, state = self.narrow(gelu(y), state)
        return x + self.branch(jnp.vstack([token, y.reshape(patches.shape)]), key=second), state


class CeiT(Backbone):
    """A convolutional stem, `LocalBlock`s, and attention over the class tokens of all layers.

    In that final block, the last layer's class token attends to itself and to the earlier ones.

    `patch_size` counts pixels of the stem's output, whose sides are a quarter of the image's.
    """

    stem: NormedConv
    patches: Patches
    class_token: Float[Array, "1 width"]
    positions: Float[Array, "tokens width"]
    blocks: list[LocalBlock]
    layer_positions: Float[Array, "depth width"]
    layer_block: Block
    norm: LayerNorm
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        width: int,
        heads: int,
        depth: int = 12,
        patch_size: int = 4,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        key: PRNGKeyArray,
    ) -> None:
        keys = jax.random.split(key, 5 + depth)
        self.stem = NormedConv(image_shape[2], _STEM_WIDTH, 7, stride=2, padding=3, key=keys[0])
        stem_shape = (*patch_grid(image_shape, 4), _STEM_WIDTH)
        self.patches = Patches(stem_shape, patch_size, width, key=keys[1])
        self.class_token = jnp.zeros((1, width))
        self.positions = normal(keys[2], (1 + self.patches.count, width), 0.02)
        branch = Branch(width, dropout=dropout, drop_path=drop_path)
        self.blocks = [LocalBlock(width, heads, branch, key=key) for key in keys[5:]]
        self.layer_positions = normal(keys[3], (depth, width), 0.02)
        self.layer_block = Block(width, heads, dropout=dropout, key=keys[4])
        self.norm, self.features = LayerNorm(width), width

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
        x = jnp.vstack([self.class_token, self.patches(max_pool(x, 3, 2, 1))]) + self.positions
        last_key, *keys = split_key(key, 1 + len(self.blocks))
        class_tokens = []
        for block, block_key in zip(self.blocks, keys, strict=True):
            x, state = block(x, self.patches.grid, state, key=block_key)
            class_tokens.append(x[0])
        x = jnp.stack(class_tokens) + self.layer_positions
        return self.norm(self.layer_block(x[-1:], context=x[:-1], key=last_key)[0]), state


SIZES = {
    f"ceit_{size}": {"width": 64 * heads, "heads": heads}
    for size, heads in {"t": 3, "s": 6, "b": 12}.items()
}
