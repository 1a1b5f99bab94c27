"""Transposed convolution of one image with a square kernel."""

import functools
import itertools
import math
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from eqtrain.ops.target import by_platform


def conv_transpose(
    x: Float[Array, "h w inputs"], weight: Float[Array, "size size inputs outputs"], stride: int
) -> Float[Array, "new_h new_w outputs"]:
    """`jax.lax.conv_transpose` with the padding `"SAME"`, in the platform's fastest form."""
    dtype = jnp.result_type(x, weight)
    return by_platform(
        x.astype(dtype),
        weight.astype(dtype),
        cpu=lambda x, weight: _conv_transpose_by_phases(x, weight, stride),
        default=lambda x, weight: jax.lax.conv_transpose(x[None], weight, (stride,) * 2, "SAME")[0],
    )


def _conv_transpose_by_phases(
    x: Float[Array, "h w inputs"], weight: Float[Array, "size size inputs outputs"], stride: int
) -> Float[Array, "new_h new_w outputs"]:
    """A matrix product for each entry of the kernel, and a pixel shuffle.

    For size 3 and stride 2, y[2i] = w[0] x[i-1] + w[2] x[i] and y[2i+1] = w[1] x[i] along each
    axis. Computing each such phase directly skips the products with the zeros between the pixels,
    and avoids XLA's gradient for that form, which is slow on CPU.
    """
    (height, width, _), size, outputs = x.shape, len(weight), weight.shape[3]
    margin = size - 1 if stride >= size else math.ceil((size + stride - 2) / 2)
    # For each phase, the kernel's entries that meet a pixel, and how far off that pixel is.
    taps = [
        [
            (n, (phase + n - margin) // stride)
            for n in range((margin - phase) % stride, size, stride)
        ]
        for phase in range(stride)
    ]
    shifts = sorted({shift for own in taps for _, shift in own})
    before, after = max(0, -shifts[0]), max(0, shifts[-1])
    padded = jnp.pad(x, ((before, after), (before, after), (0, 0)))
    views = {
        (down, right): padded[
            before + down : before + down + height, before + right : before + right + width
        ]
        if down or right
        else x
        for down, right in itertools.product(shifts, repeat=2)
    }

    def phase(row_taps: list[tuple[int, int]], column_taps: list[tuple[int, int]]) -> Array:
        if not (row_taps and column_taps):  # The stride is longer than the kernel.
            return jnp.zeros((height, width, outputs), x.dtype)
        pairs = itertools.product(row_taps, column_taps)
        products = (views[down, right] @ weight[i, j] for (i, down), (j, right) in pairs)
        return functools.reduce(operator.add, products)

    phases = [[phase(row_taps, column_taps) for column_taps in taps] for row_taps in taps]
    shuffled = jnp.stack([jnp.stack(row, axis=2) for row in phases], axis=1)
    return shuffled.reshape(stride * height, stride * width, outputs)
