"""Pooling of one image over square windows."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from eqtrain._base.typecheck import typechecked
from eqtrain.ops.windows import Padding, pad_widths


@typechecked
def max_pool(
    x: Float[Array, "h w channels"], size: int, stride: int, padding: Padding = "same"
) -> Float[Array, "new_h new_w channels"]:
    """The maximum of each window, channel by channel. The padding never counts.

    Among equal values, the first gets the whole gradient. A window that holds a NaN gives NaN.
    """
    padded = jnp.pad(x, pad_widths(x, size, stride, padding), constant_values=-jnp.inf)
    return _max_pool_by_shifts(padded, size, stride)


def _max_pool_by_shifts(
    x: Float[Array, "h w channels"], size: int, stride: int
) -> Float[Array, "new_h new_w channels"]:
    """Pools a padded image by comparing shifted slices: along the rows, then down the columns.

    On CPU, the gradient of XLA's `reduce_window` takes over ten times as long as this one's.
    """

    def larger(first: Float[Array, "*shape"], second: Float[Array, "*shape"]) -> Array:
        # `jnp.maximum` would share the gradient among equal values, unlike `reduce_window`.
        return jnp.where((first >= second) | jnp.isnan(first), first, second)

    for axis in (1, 0):
        span = x.shape[axis] - size + 1
        shifts = (jax.lax.slice_in_dim(x, n, n + span, stride, axis) for n in range(size))
        x = functools.reduce(larger, shifts)
    return x
