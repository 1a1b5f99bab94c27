"""CaiT (Touvron et al., 2021): deep transformers, whose class token joins only at the end."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import LayerNorm, normal, split_key
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import Block, Patches


class CaiT(Backbone):
    """Self-attention blocks on the patches, then two blocks of class attention.

    The patches' blocks have talking heads. In class attention only the class token is updated, by
    attending to itself and to the patches. All blocks have LayerScale.
    """

    patches: Patches
    positions: Float[Array, "patches width"]
    blocks: list[Block]
    class_token: Float[Array, "1 width"]
    class_blocks: list[Block]
    norm: LayerNorm
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        width: int,
        depth: int,
        heads: int,
        patch_size: int = 16,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        key: PRNGKeyArray,
    ) -> None:
        patch_key, position_key, *keys = jax.random.split(key, 4 + depth)
        self.patches = Patches(image_shape, patch_size, width, key=patch_key)
        self.positions = normal(position_key, (self.patches.count, width), 0.02)
        scale = 1e-5 if depth <= 24 else 1e-6
        block = functools.partial(
            Block, width, heads, dropout=dropout, drop_path=drop_path, layer_scale=scale
        )
        self.blocks = [block(talking=True, key=key) for key in keys[2:]]
        self.class_token = jnp.zeros((1, width))
        self.class_blocks = [block(key=key) for key in keys[:2]]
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
        x, token = self.patches(image) + self.positions, self.class_token
        keys = iter(split_key(key, len(self.blocks) + len(self.class_blocks)))
        for block in self.blocks:
            x = block(x, key=next(keys))
        for block in self.class_blocks:
            token = block(token, context=x, key=next(keys))
        return self.norm(token[0]), state


# For each size: the width, the heads, and the rate of stochastic depth for each depth.
_SHAPES = {
    "xxs": (192, 4, {24: 0.05, 36: 0.1}),
    "xs": (288, 6, {24: 0.05, 36: 0.1}),
    "s": (384, 8, {24: 0.1, 36: 0.2, 48: 0.3}),
    "m": (768, 16, {24: 0.2, 36: 0.3, 48: 0.4}),
}
SIZES = {
    f"cait_{size}_{depth}": {"width": width, "depth": depth, "heads": heads, "drop_path": rate}
    for size, (width, heads, rates) in _SHAPES.items()
    for depth, rate in rates.items()
}
