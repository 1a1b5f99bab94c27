"""The Vision Transformer (Dosovitskiy et al., 2020), with DeiT's sizes (Touvron et al., 2020)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import LayerNorm, normal, split_key
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import Block, Patches


class ViT(Backbone):
    """Transformer blocks on an image's patches and a class token, which gives the features."""

    patches: Patches
    class_token: Float[Array, "1 width"]
    positions: Float[Array, "tokens width"]
    blocks: list[Block]
    norm: LayerNorm
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        width: int,
        depth: int,
        heads: int,
        patch_size: int,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        epsilon: float = 1e-6,
        layer_scale: float | None = None,
        key: PRNGKeyArray,
    ) -> None:
        patch_key, position_key, *keys = jax.random.split(key, 2 + depth)
        self.patches = Patches(image_shape, patch_size, width, key=patch_key)
        self.class_token = jnp.zeros((1, width))
        self.positions = normal(position_key, (1 + self.patches.count, width), 0.02)
        branches = {"dropout": dropout, "drop_path": drop_path, "layer_scale": layer_scale}
        self.blocks = [Block(width, heads, epsilon=epsilon, **branches, key=key) for key in keys]
        self.norm, self.features = LayerNorm(width, epsilon), width

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        x = jnp.concatenate([self.class_token, self.patches(image)]) + self.positions
        *blocks, last = self.blocks
        *keys, last_key = split_key(key, len(self.blocks))
        for block, block_key in zip(blocks, keys, strict=True):
            x = block(x, key=block_key)
        # Nothing reads the patches after the last block, so it updates the class token alone.
        return self.norm(last(x[:1], x[1:], key=last_key)[0]), state


# For each size: the width, the depth and the heads.
_SHAPES = {"ti": (192, 12, 3), "s": (384, 12, 6), "b": (768, 12, 12), "l": (1024, 24, 16)}
SIZES = {
    f"vit_{size}_patch{side}": {"width": width, "depth": depth, "heads": heads, "patch_size": side}
    for size, (width, depth, heads) in _SHAPES.items()
    for side in (16, 32)
}
