"""Transformer in Transformer (Han et al., 2021): a small transformer inside each patch."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import Conv, Dense, LayerNorm, normal, split_key
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import Block, cut_patches, patch_grid


class Summary(eqx.Module):
    """Projects the inner tokens of each patch, concatenated, to one outer token."""

    inner_norm: LayerNorm
    dense: Dense
    outer_norm: LayerNorm

    def __init__(self, inputs: int, width: int, *, use_bias: bool, key: PRNGKeyArray) -> None:
        self.inner_norm, self.outer_norm = LayerNorm(inputs), LayerNorm(width)
        self.dense = Dense(inputs, width, use_bias=use_bias, key=key)

    @in_either_mode
    def __call__(
        self, inner: Float[Array, "patches tokens inner"]
    ) -> Float[Array, "patches width"]:
        return self.outer_norm(self.dense(self.inner_norm(inner.reshape(len(inner), -1))))


class TNT(Backbone):
    """Two transformers: an inner one within each patch, and an outer one across the patches.

    Each layer applies a block to the inner tokens, adds their `Summary` to the outer tokens, and
    applies a block to those. The outer class token gives the features.
    """

    pixels: Conv
    inner_positions: Float[Array, "inner_tokens inner_width"]
    summary: Summary
    class_token: Float[Array, "1 width"]
    positions: Float[Array, "tokens width"]
    layers: list[tuple[Block, Summary, Block]]
    norm: LayerNorm
    patch_size: int = eqx.field(static=True)
    grid: tuple[int, int] = eqx.field(static=True)
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        width: int,
        heads: int,
        inner_width: int,
        inner_heads: int = 4,
        depth: int = 12,
        patch_size: int = 16,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        key: PRNGKeyArray,
    ) -> None:
        keys, tokens = iter(jax.random.split(key, 4 + 3 * depth)), math.ceil(patch_size / 4) ** 2
        self.patch_size, self.grid = patch_size, patch_grid(image_shape, patch_size)
        self.pixels = Conv(image_shape[2], inner_width, 7, stride=4, padding=3, key=next(keys))
        self.inner_positions = normal(next(keys), (tokens, inner_width), 0.02)
        self.summary = Summary(tokens * inner_width, width, use_bias=True, key=next(keys))
        self.class_token = jnp.zeros((1, width))
        self.positions = normal(next(keys), (1 + math.prod(self.grid), width), 0.02)
        options = {"use_bias": False, "dropout": dropout, "drop_path": drop_path}
        self.layers = [
            (
                Block(inner_width, inner_heads, **options, key=next(keys)),
                Summary(tokens * inner_width, width, use_bias=False, key=next(keys)),
                Block(width, heads, **options, key=next(keys)),
            )
            for _ in range(depth)
        ]
        self.norm, self.features = LayerNorm(width), width

    @property
    def layers_in_order(self) -> list[list[str]]:
        """The paths of the stem and of each layer, for layer-wise decay of the rate."""
        stem = ["pixels", "inner_positions", "summary", "class_token", "positions"]
        return [stem, *([f"layers.{n}"] for n in range(len(self.layers)))]

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        inner = jax.vmap(self.pixels)(cut_patches(image, self.patch_size, self.grid))
        inner = inner.reshape(len(inner), *self.inner_positions.shape) + self.inner_positions[None]
        x = jnp.vstack([self.class_token, self.summary(inner)]) + self.positions
        keys = iter(split_key(key, 2 * len(self.layers)))
        for inner_block, summary, outer_block in self.layers:
            # The patches share a key, so that stochastic depth drops a branch for the whole image.
            inner = jax.vmap(functools.partial(inner_block, key=next(keys)))(inner)
            x = outer_block(x.at[1:].add(summary(inner)), key=next(keys))
        return self.norm(x[0]), state


SIZES = {
    "tnt_s_patch16": {"width": 384, "heads": 6, "inner_width": 24},
    "tnt_b_patch16": {"width": 640, "heads": 10, "inner_width": 40},
}
