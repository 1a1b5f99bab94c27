"""Pooling of one image over square windows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from eqtrain._base.typecheck import typechecked
from eqtrain.ops.target import by_platform
from eqtrain.ops.windows import Padding, pad_widths, shifted_views


@typechecked
def max_pool(
    x: Float[Array, "h w channels"], size: int, stride: int, padding: Padding = "same"
) -> Float[Array, "new_h new_w channels"]:
    """The maximum of each window, channel by channel. The padding never counts.

    Among equal values, the first gets the whole gradient. A window that holds a NaN gives NaN.
    """
    return by_platform(
        x,
        tpu=lambda x: _max_pool_by_xla(x, size, stride, padding),
        default=lambda x: _max_pool_by_shifts(x, size, stride, padding),
    )


def add_neighbours(total: Float[Array, "h w"], plane: UInt8[Array, "h w"]) -> Float[Array, "h w"]:
    """Adds to `total` the sum of the 3×3 window around each pixel of `plane`, padded with zeros."""

    def by_shifts(total: Array, plane: Array) -> Array:
        views = shifted_views(jnp.pad(plane, 1), size=3, stride=1)
        return sum((view.astype(total.dtype) for view in views), total)

    def by_xla(total: Array, plane: Array) -> Array:
        x, zero = plane.astype(total.dtype), np.zeros((), total.dtype)
        return total + jax.lax.reduce_window(x, zero, jax.lax.add, (3, 3), (1, 1), "SAME")

    return by_platform(total, plane, tpu=by_xla, default=by_shifts)


def _max_pool_by_xla(
    x: Float[Array, "h w channels"], size: int, stride: int, padding: Padding
) -> Float[Array, "new_h new_w channels"]:
    """XLA's own pooling."""
    lowest, margins = np.array(-np.inf, x.dtype), pad_widths(x, size, stride, padding)
    window, strides = (size, size, 1), (stride, stride, 1)
    return jax.lax.reduce_window(x, lowest, jax.lax.max, window, strides, margins)


def _max_pool_by_shifts(
    x: Float[Array, "h w channels"], size: int, stride: int, padding: Padding
) -> Float[Array, "new_h new_w channels"]:
    """Pools by comparing shifted slices: along the rows, then down the columns.

    On CPU, the gradient of XLA's `reduce_window` takes over ten times as long as this one's. On a
    GPU, it needs three times the working memory.
    """
    x = jnp.pad(x, pad_widths(x, size, stride, padding), constant_values=-jnp.inf)

    def larger(first: Float[Array, "*shape"], second: Float[Array, "*shape"]) -> Array:
        # `jnp.maximum` would share the gradient among equal values, unlike `reduce_window`.
        return jnp.where((first >= second) | jnp.isnan(first), first, second)

    for axis in (1, 0):
        span = x.shape[axis] - size + 1
        shifts = (jax.lax.slice_in_dim(x, n, n + span, stride, axis) for n in range(size))
        x = functools.reduce(larger, shifts)
    return x
