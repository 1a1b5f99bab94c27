"""Changes to an image as data, so that choosing among many costs as much as making one.

Under `vmap`, a `switch` runs every branch. So an operation only describes its change with a few
numbers. One description is chosen, and only then are the pixels touched.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Real, UInt8

from eqtrain.ops.windows import shifted_views

LEVELS = np.arange(256, dtype=np.float32)
_LUMA = 0.299, 0.587, 0.114


class Edit(NamedTuple):
    """What to do to an image: at most one of these parts changes anything."""

    matrix: Float[ArrayLike, "2 3"] | None = None
    """From a place (row, column, 1) in the result to its source. Pixel i covers [i, i + 1)."""
    table: Float[ArrayLike, "#channels 256"] | None = None
    """The new value of each level."""
    grey: Float[ArrayLike, ""] | None = None
    """How far to move towards the grey image."""
    blur: Float[ArrayLike, ""] | None = None
    """How far to move towards the smoothed image."""
    box: Float[ArrayLike, "2 2"] | None = None
    """The first corner of a box to fill, and the corner just past it."""


_NO_CHANGE = Edit(np.eye(2, 3), LEVELS[None], 0.0, 0.0, np.zeros((2, 2)))


def choose(index: Int[Array, ""], edits: Sequence[Edit]) -> Edit:
    """`edits[index]`, with every part that any of them has."""

    def part(no_change: ArrayLike, *options: ArrayLike | None) -> Array | None:
        if all(option is None for option in options):
            return None
        filled = (jnp.float32(no_change if option is None else option) for option in options)
        return jax.lax.select_n(index, *jnp.broadcast_arrays(*filled))

    return Edit(*map(part, _NO_CHANGE, *edits))


def apply(
    edit: Edit, planes: UInt8[Array, "c h w"], *, fill: int, bilinear: bool
) -> UInt8[Array, "c h w"]:
    """Makes the change. `fill` is the value of the box, and of what lies outside the image.

    The channels come first, because a CPU cannot vectorise a last axis of three.
    """
    # Each part reads the original. In a chain, XLA would redo one part for each read of the next.
    result = x = planes.astype(jnp.float32)
    if edit.table is not None:
        tables = to_bytes(jnp.broadcast_to(edit.table, (len(planes), 256)))
        result += jax.vmap(_take)(tables, planes.astype(jnp.int32)) - x
    if edit.matrix is not None:
        matrix = jnp.asarray(edit.matrix)
        result += jax.vmap(lambda plane: _warp(plane, matrix, fill, bilinear))(planes) - x
    if edit.grey is not None:
        # From `x`, rather than the bytes, this would keep the whole pass from being vectorised.
        result += edit.grey * (jnp.rint(greyed([planes[c : c + 1] for c in range(len(x))])) - x)
    if edit.blur is not None:
        result += edit.blur * (jnp.rint(jax.vmap(_smoothed)(planes)) - x)
    if edit.box is not None:
        result = jnp.where(inside(jnp.asarray(edit.box), x.shape[1:]), fill, result)
    return to_bytes(result)


def histogram(plane: UInt8[Array, "h w"]) -> Int[Array, " 256"]:
    """How often each level occurs."""

    def count(counts: Array, strip: Array) -> tuple[Array, None]:
        cells = counts.at[strip.astype(jnp.int32)]
        return cells.add(1, mode="promise_in_bounds", wrap_negative_indices=False), None

    # For a whole batch at once, the indices would take 12 bytes a value, and leave the cache.
    strips = plane.reshape(math.gcd(len(plane), 16), -1)
    return jax.lax.scan(count, jnp.zeros(256, jnp.int32), strips)[0]


def inside(box: Float[Array, "2 2"], shape: tuple[int, ...]) -> Bool[Array, "h w"]:
    rows, columns = (
        (jnp.arange(size) >= box[0, axis]) & (jnp.arange(size) < box[1, axis])
        for axis, size in enumerate(shape[:2])
    )
    return rows[:, None] & columns


def greyed(channels: Sequence[Real[Array, "*places"]]) -> Float[Array, "*places"]:
    weights = _LUMA if len(channels) == 3 else [1 / len(channels)] * len(channels)
    return sum((w * x for w, x in zip(weights, channels, strict=True)), jnp.zeros(()))


def to_bytes(x: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    return jnp.rint(x).clip(0, 255).astype(jnp.uint8)


def _take(values: UInt8[Array, " size"], places: Int[Array, "h w"]) -> UInt8[Array, "h w"]:
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _smoothed(plane: UInt8[Array, "h w"]) -> Float[Array, "h w"]:
    """Pillow's SMOOTH filter, which leaves the border as it is."""
    (height, width), x = plane.shape, plane.astype(jnp.float32)
    neighbours = shifted_views(jnp.pad(plane, 1), size=3, stride=1)
    smoothed = sum((view.astype(jnp.float32) for view in neighbours), 4 * x) / 13
    return jnp.where(inside(jnp.array([[1, 1], [height - 1, width - 1]]), x.shape), smoothed, x)


def _warp(
    plane: UInt8[Array, "h w"], matrix: Float[Array, "2 3"], fill: int, bilinear: bool
) -> Float[Array, "h w"]:
    height, width = plane.shape
    rows, columns = jnp.arange(height)[:, None] + 0.5, jnp.arange(width) + 0.5
    y, x = (a * rows + b * columns + c for a, b, c in matrix)

    def pixels(y: Float[Array, "h w"], x: Float[Array, "h w"]) -> Float[Array, "h w"]:
        exists = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        places = jnp.where(exists, y.astype(jnp.int32) * width + x.astype(jnp.int32), 0)
        return jnp.where(exists, _take(plane.ravel(), places).astype(jnp.float32), fill)

    if not bilinear:
        return pixels(y, x)
    top, left = jnp.floor(y - 0.5), jnp.floor(x - 0.5)
    down, right, mixed = y - 0.5 - top, x - 0.5 - left, jnp.zeros(())
    for row, row_weight in ((top, 1 - down), (top + 1, down)):
        for column, column_weight in ((left, 1 - right), (left + 1, right)):
            mixed += row_weight * column_weight * pixels(row, column)
    return mixed
