"""Attention for one sequence, a block of queries at a time."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from eqtrain._base.errors import InputError
from eqtrain._base.promotion import widen
from eqtrain._base.typecheck import typechecked
from eqtrain.ops import fused
from eqtrain.ops.products import wide_einsum
from eqtrain.ops.target import layout_on
from eqtrain.sharding.modes import in_either_mode

QUERIES_AT_ONCE = 256
"""The most queries whose scores exist at one time."""
_CAUSAL_SPANS = 4
"""Causal attention cuts the queries into so many spans, and each skips the keys after its end.
That saves 3/8 of the work. More spans would approach 1/2, but each is compiled on its own."""


@typechecked
@in_either_mode
def attention(
    q: Float[Array, "queries heads size"],
    k: Float[Array, "keys key_heads size"],
    v: Float[Array, "keys key_heads value_size"],
    *,
    causal: bool = False,
    mask: Bool[Array, "..."] | None = None,
) -> Float[Array, "queries heads value_size"]:
    """Computes softmax(q kᵀ / √size) v for each head, in memory linear in the tokens.

    Use it for sequences so long that the matrix of all scores would not fit. This is the attention
    of Vaswani et al. (2017). As Rabe and Staats (2021) propose, it works on a block of queries at a
    time, and computes their scores again in the backward pass instead of keeping them. The scores
    and the softmax are in at least float32.

    In a step on a TPU, long bfloat16 sequences without a `mask` use the fused kernel that ships
    with JAX. That kernel does not support forward-mode differentiation. To avoid it, pass a `mask`
    that is all true.

    Args:
        q: The queries.
        k: The keys. They may have fewer heads than the queries (Ainslie et al., 2023). Each key
            head then serves a group of consecutive query heads.
        v: The values, with as many heads as the keys.
        causal: Whether query `i` sees only the keys up to `i`. Both are counted from the start.
        mask: True where a query may see a key. Its shape is `(keys,)`, `(queries, keys)` or
            `(heads, queries, keys)`, and any axis may be 1. A query that sees no key gives zeros.

    >>> q = k = jnp.zeros((3, 1, 4))  # With equal scores, each token averages the values so far.
    >>> v = jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
    >>> [round(y, 3) for y in et.ops.attention(q, k, v, causal=True).ravel().tolist()]
    [2.0, 3.0, 5.0]

    See also: `et.vision.Attention`, `et.ops.scan_layers`, `et.ops.linear_cross_entropy`.
    """
    (queries, heads, _), (keys, key_heads, _) = q.shape, k.shape
    if not key_heads or heads % key_heads:
        raise InputError(
            f"The {heads} heads of q cannot share the {key_heads} heads of k and v. Give q a "
            "multiple of their heads. The axes of all three are (tokens, heads, size)."
        )
    if mask is not None:
        mask = _with_three_axes(mask, (heads, queries, keys))
    dtype = jnp.result_type(q, k, v)
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    if not queries or not keys:
        return jnp.zeros((queries, heads, v.shape[2]), dtype)

    portable = functools.partial(_attend_in_spans, mask=mask, causal=causal)
    layout = layout_on("tpu")
    if layout is None or mask is not None or not fused.suits_kernel(q, k, v, layout):
        return portable(q, k, v)
    kernel = functools.partial(fused.splash_attention, causal=causal)
    return fused.accelerated(portable, kernel, layout)(q, k, v)


def _attend_in_spans(
    q: Float[Array, "queries heads size"],
    k: Float[Array, "keys key_heads size"],
    v: Float[Array, "keys key_heads value_size"],
    mask: Bool[Array, "#heads #queries #keys"] | None,
    causal: bool,
) -> Float[Array, "queries heads value_size"]:
    """The form for any platform."""
    queries = len(q)
    is_long = causal and queries >= 2 * _CAUSAL_SPANS * QUERIES_AT_ONCE
    span = math.ceil(queries / _CAUSAL_SPANS) if is_long else queries
    outputs = []
    for start in range(0, queries, span):
        rows, seen = slice(start, start + span), slice(start + span if causal else None)
        part = None if mask is None else mask[:, rows if mask.shape[1] > 1 else slice(None), seen]
        outputs.append(_attend_in_blocks(q[rows], k[seen], v[seen], part, start, causal))
    return jnp.concatenate(outputs)


def _with_three_axes(
    mask: Bool[Array, "..."], full: tuple[int, int, int]
) -> Bool[Array, "#heads #queries #keys"]:
    shape = (1,) * (3 - mask.ndim) + mask.shape
    if len(shape) > 3 or any(has not in (1, need) for has, need in zip(shape, full, strict=True)):
        raise InputError(
            f"The mask has the shape {mask.shape}, which does not broadcast to (heads, queries, "
            f"keys) = {full}. Give it the last one, two or three of these axes."
        )
    return mask.reshape(shape)


def _attend_in_blocks(
    q: Float[Array, "queries heads size"],
    k: Float[Array, "keys key_heads size"],
    v: Float[Array, "keys key_heads value_size"],
    mask: Bool[Array, "#heads #queries #keys"] | None,
    start: int,
    causal: bool,
) -> Float[Array, "queries heads value_size"]:
    """Attention for the queries from position `start` on."""
    count = math.ceil(len(q) / QUERIES_AT_ONCE)
    size = math.ceil(len(q) / count)
    # The blocks' gradients are summed in the type in which the loop is given these.
    wide_k, wide_v = widen(k), widen(v)

    def attend(block: Float[Array, "block heads size"], rows: Int[Array, " block"]) -> Array:
        visible = mask
        if mask is not None and mask.shape[1] > 1:
            visible = mask.take(rows, axis=1, mode="clip")
        if causal:
            earlier = (jnp.arange(len(k))[None] <= start + rows[:, None])[None]
            visible = earlier if visible is None else visible & earlier
        return _attend(block, wide_k.astype(k.dtype), wide_v.astype(v.dtype), visible)

    if count == 1:
        return attend(q, jnp.arange(size))
    padded = jnp.pad(q, [(0, count * size - len(q)), (0, 0), (0, 0)])
    blocks = padded.reshape(count, size, *q.shape[1:]), jnp.arange(count * size).reshape(count, -1)
    outputs = jax.lax.map(jax.checkpoint(lambda pair: attend(*pair), prevent_cse=False), blocks)
    return outputs.reshape(count * size, *outputs.shape[2:])[: len(q)]


def _attend(
    q: Float[Array, "queries heads size"],
    k: Float[Array, "keys key_heads size"],
    v: Float[Array, "keys key_heads value_size"],
    visible: Bool[Array, "#heads #queries #keys"] | None,
) -> Float[Array, "queries heads value_size"]:
    """Attention with all its scores at once."""
    queries, heads, size = q.shape
    groups = q.reshape(queries, k.shape[1], -1, size)
    scores = wide_einsum("qhgs,khs->hgqk", groups, k) / math.sqrt(size)
    if visible is not None:
        head_axes = scores.shape[:2] if len(visible) > 1 else (1, 1)
        visible = visible.reshape(*head_axes, *visible.shape[1:])
        # With -∞, a query that sees nothing would pass through NaN, and spoil the gradients.
        scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min / 2)
    weights = jax.nn.softmax(scores)
    if visible is not None:
        weights = jnp.where(visible, weights, 0)
    return jnp.einsum("hgqk,khs->qhgs", weights.astype(v.dtype), v).reshape(queries, heads, -1)
