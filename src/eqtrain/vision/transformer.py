"""The parts of a transformer (Vaswani et al., 2017), for one sequence of tokens."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.errors import InputError
from eqtrain._base.promotion import widen
from eqtrain._base.typecheck import typechecked
from eqtrain.ops.attend import attention
from eqtrain.ops.normalization import per_channel
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import Dense, LayerNorm, split_key

_MANY_SCORES = 1024**2
"""With more scores for each head, computing them twice is better than keeping them."""


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact GELU, which `jax.nn.gelu` by default only approximates."""
    return x / 2 * (1 + jax.lax.erf(x / math.sqrt(2)))


class MLP(eqx.Module):
    """Two dense layers with a GELU between them, from `width` to `hidden` features and back.

    This is the feed-forward half of a transformer block. The GELU is the exact one, or with
    `approximate` its tanh approximation.

    >>> mlp = et.vision.MLP(width=8, hidden=32, key=jax.random.key(0))
    >>> mlp(jnp.ones((4, 8))).shape
    (4, 8)

    See also: `et.vision.Attention`, `et.vision.Branch`, `et.vision.Dense`.
    """

    widen: Dense
    narrow: Dense
    approximate: bool = eqx.field(static=True)

    def __init__(
        self, width: int, hidden: int, *, approximate: bool = False, key: PRNGKeyArray
    ) -> None:
        first, second = jax.random.split(key)
        self.widen, self.narrow = Dense(width, hidden, key=first), Dense(hidden, width, key=second)
        self.approximate = approximate

    @typechecked
    @in_either_mode
    def __call__(self, x: Float[Array, "*places width"]) -> Float[Array, "*places width"]:
        activation = jax.nn.gelu if self.approximate else gelu
        return self.narrow(activation(self.widen(x)))


class Attention(eqx.Module):
    """Multi-head attention, with its four projections, for the tokens of one example.

    Beyond about a thousand tokens it uses `eqtrain.ops.attention`, whose memory is linear in the
    tokens, unless it has talking heads or is given a bias.

    Args:
        width: The width of a token.
        heads: The number of heads, which must divide `width`.
        use_bias: Whether the projections of queries, keys and values have a bias.
        talking: Whether to use talking heads (Shazeer et al., 2020), which are mixed by a dense
            layer before the softmax and by another after it.
        scale: The factor on the logits. By default 1 / √(width / heads).
        key: Determines the initial weights.

    >>> attention = et.vision.Attention(width=8, heads=2, key=jax.random.key(0))
    >>> tokens = jnp.ones((4, 8))
    >>> attention(tokens, tokens, tokens).shape
    (4, 8)

    See also: `et.ops.attention`, `et.vision.MLP`, `et.vision.Branch`.
    """

    query: Dense
    key: Dense
    value: Dense
    output: Dense
    mix_logits: Dense | None
    mix_weights: Dense | None
    heads: int = eqx.field(static=True)
    scale: float = eqx.field(static=True)

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        use_bias: bool = True,
        talking: bool = False,
        scale: float | None = None,
        key: PRNGKeyArray,
    ) -> None:
        if width % heads:
            raise InputError(f"{heads} heads cannot share the width {width}. Change one of them.")
        keys = jax.random.split(key, 6)
        self.query, self.key, self.value = (
            Dense(width, width, use_bias=use_bias, key=key) for key in keys[:3]
        )
        self.output = Dense(width, width, key=keys[3])
        self.mix_logits, self.mix_weights = (
            Dense(heads, heads, key=key) if talking else None for key in keys[4:]
        )
        self.heads, self.scale = heads, math.sqrt(heads / width) if scale is None else scale

    @typechecked
    @in_either_mode
    def __call__(
        self,
        queries: Float[Array, "queries width"],
        keys: Float[Array, "keys width"],
        values: Float[Array, "keys width"],
        bias: Float[Array, "heads queries keys"] | None = None,
    ) -> Float[Array, "queries width"]:
        """Lets each query attend to all keys. `bias` is added to the logits, and can mask them."""
        projected = self.query(queries), self.key(keys), self.value(values)
        if bias is None and self.mix_logits is None and len(queries) * len(keys) > _MANY_SCORES:
            q, k, v = (x.reshape(len(x), self.heads, -1) for x in projected)
            attended = attention(self.scale * math.sqrt(q.shape[2]) * q, k, v)
            return self.output(attended.reshape(len(q), -1))
        q, k, v = (split_heads(x, self.heads) for x in projected)
        logits = _mix_heads(self.mix_logits, (self.scale * q) @ k.mT)
        weights = softmax(logits if bias is None else logits + bias)
        return self.output(join_heads(_mix_heads(self.mix_weights, weights) @ v))


def split_heads(
    x: Float[Array, "tokens width"], heads: int
) -> Float[Array, "heads tokens head_width"]:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def join_heads(x: Float[Array, "heads tokens head_width"]) -> Float[Array, "tokens width"]:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def softmax(logits: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The softmax of the last axis, computed in at least float32. The type is kept."""
    return jax.nn.softmax(widen(logits)).astype(logits.dtype)


def _mix_heads(mix: Dense | None, x: Float[Array, "heads q k"]) -> Float[Array, "heads q k"]:
    """Applies the dense layer of talking heads, if there is one, along the axis of the heads."""
    return x if mix is None else jnp.moveaxis(mix(jnp.moveaxis(x, 0, -1)), -1, 0)


class Branch(eqx.Module):
    """Dropout, LayerScale and stochastic depth, for the output of a residual branch.

    Use it as `x + branch(layer(x), key=key)`. With the defaults it changes nothing.

    Args:
        width: The size of the last axis.
        dropout: The probability that a single value is dropped.
        drop_path: The probability that the whole branch is dropped for an example.
        layer_scale: The initial value of a learned factor for each channel. By default there is no
            such factor.

    >>> branch = et.vision.Branch(2, drop_path=0.1, layer_scale=0.5)
    >>> x = jnp.array([2.0, 4.0])
    >>> (x + eqx.nn.inference_mode(branch)(x, key=None)).tolist()
    [3.0, 6.0]

    See also: `et.vision.Attention`, `et.vision.MLP`, `et.vision.split_key`.
    """

    scale: Float[Array, " width"] | None
    dropout: eqx.nn.Dropout
    drop_path: eqx.nn.Dropout

    def __init__(
        self,
        width: int,
        *,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        layer_scale: float | None = None,
    ) -> None:
        self.scale = None if layer_scale is None else layer_scale * jnp.ones(width)
        self.dropout, self.drop_path = eqx.nn.Dropout(dropout), eqx.nn.Dropout(drop_path)

    @in_either_mode
    def __call__(
        self, x: Float[Array, "*places width"], *, key: PRNGKeyArray | None
    ) -> Float[Array, "*places width"]:
        dropout_key, path_key = split_key(key, 2)
        x = x if self.scale is None else x * per_channel(self.scale, x)
        x = self.dropout(x, key=dropout_key)
        # Dropout of a scalar keeps or drops the whole branch at once.
        return x * self.drop_path(jnp.ones((), x.dtype), key=path_key)


class Block(eqx.Module):
    """A pre-norm transformer block: attention, then an MLP, each on a residual branch.

    `use_bias`, `talking` and `scale` go to its `Attention`. `dropout`, `drop_path` and
    `layer_scale` go to the `Branch` of both halves.
    """

    attention_norm: LayerNorm
    attention: Attention
    attention_branch: Branch
    mlp_norm: LayerNorm
    mlp: MLP
    mlp_branch: Branch

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        use_bias: bool = True,
        talking: bool = False,
        scale: float | None = None,
        epsilon: float = 1e-6,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        layer_scale: float | None = None,
        key: PRNGKeyArray,
    ) -> None:
        first, second = jax.random.split(key)
        self.attention = Attention(
            width, heads, use_bias=use_bias, talking=talking, scale=scale, key=first
        )
        self.mlp = MLP(width, 4 * width, key=second)
        self.attention_norm, self.mlp_norm = (LayerNorm(width, epsilon) for _ in range(2))
        self.attention_branch, self.mlp_branch = (
            Branch(width, dropout=dropout, drop_path=drop_path, layer_scale=layer_scale)
            for _ in range(2)
        )

    @typechecked
    @in_either_mode
    def __call__(
        self,
        x: Float[Array, "tokens width"],
        context: Float[Array, "others width"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "tokens width"]:
        """Updates the tokens `x`, which attend to each other and to any `context`."""
        normed = self.attention_norm(x if context is None else jnp.concatenate([x, context]))
        return self.add_branches(x, self.attention(normed[: len(x)], normed, normed), key=key)

    def add_branches(
        self,
        x: Float[Array, "tokens width"],
        attended: Float[Array, "tokens width"],
        *,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "tokens width"]:
        """Adds the attention's output `attended` to `x`, and then applies the MLP half.

        It is a method of its own for variants, such as CvT, that compute the attention's inputs in
        another way.
        """
        first, second = split_key(key, 2)
        x += self.attention_branch(attended, key=first)
        return x + self.mlp_branch(self.mlp(self.mlp_norm(x)), key=second)


class Patches(eqx.Module):
    """Cuts an image into square patches, and projects each to a token.

    If the patch size does not divide a side of the image, zeros complete the last row or column.
    """

    projection: Dense
    size: int = eqx.field(static=True)
    grid: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self, image_shape: tuple[int, int, int], size: int, width: int, *, key: PRNGKeyArray
    ) -> None:
        self.projection = Dense(size * size * image_shape[2], width, key=key)
        self.size, self.grid = size, patch_grid(image_shape, size)

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @typechecked
    @in_either_mode
    def __call__(self, image: Float[Array, "h w channels"]) -> Float[Array, "patches width"]:
        return self.projection(cut_patches(image, self.size, self.grid).reshape(self.count, -1))


def patch_grid(image_shape: tuple[int, ...], size: int) -> tuple[int, int]:
    """How many rows and columns of patches it takes to cover an image."""
    return math.ceil(image_shape[0] / size), math.ceil(image_shape[1] / size)


def cut_patches(
    image: Float[Array, "h w channels"], size: int, grid: tuple[int, int]
) -> Float[Array, "patches size size channels"]:
    """The patches of `image`, row by row. They must form the `grid` that the model was made for."""
    (rows, columns), (height, width, channels) = grid, image.shape
    if patch_grid(image.shape, size) != grid:
        raise InputError(
            f"The model was made for {rows}×{columns} patches of {size} pixels, but its input is "
            f"{height}×{width}. Resize the image, or make a model for that shape."
        )
    image = jnp.pad(image, [(0, -height % size), (0, -width % size), (0, 0)])
    patches = image.reshape(rows, size, columns, size, channels).swapaxes(1, 2)
    return patches.reshape(rows * columns, size, size, channels)
