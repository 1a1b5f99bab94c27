"""Changes to an image, described as data, so that choosing among many is cheap.

Each image of a batch draws its own operation, and under `vmap` a `jax.lax.switch` would run every
operation on every image. So an operation does not touch the pixels. It returns an `Edit`, a few
numbers that describe its change. `choose` selects one of those, and `apply` carries it out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from eqtrain.ops.pooling import add_neighbours

LEVELS = np.arange(256, dtype=np.float32)
"""The values that a channel of a pixel can have."""
_LUMA = 0.299, 0.587, 0.114
"""The weights of red, green and blue in a grey value, from ITU-R BT.601."""


class Edit(NamedTuple):
    """A description of one change to an image. At most one of its parts may change anything."""

    matrix: Float[ArrayLike, "2 3"] | None = None
    """An affine map from a position (row, column, 1) in the result to its source in the image.
    Pixel i covers the interval [i, i + 1)."""
    table: Float[ArrayLike, "#channels 256"] | None = None
    """A lookup table with the new value of each level, for each channel or for all."""
    grey: Float[ArrayLike, ""] | None = None
    """The weight of the grey image in a blend with it. A negative one adds saturation."""
    blur: Float[ArrayLike, ""] | None = None
    """The weight of the smoothed image in a blend with it. A negative one sharpens."""
    box: Float[ArrayLike, "2 2"] | None = None
    """A box to fill: its top left corner, and its bottom right corner, which is excluded."""


_NO_CHANGE = Edit(np.eye(2, 3), LEVELS[None], 0.0, 0.0, np.zeros((2, 2)))
"""For each part of an `Edit`, the value that leaves the image as it is."""


def choose(index: Int[Array, ""], edits: Sequence[Edit]) -> Edit:
    """Selects `edits[index]`, where `index` may be traced.

    The result's structure cannot depend on `index`. So it has every part that any of the edits has,
    and those that the selected edit lacks are set to change nothing.
    """

    def select_part(no_change: ArrayLike, *options: ArrayLike | None) -> Array | None:
        if all(option is None for option in options):
            return None
        filled = (jnp.float32(no_change if option is None else option) for option in options)
        return jax.lax.select_n(index, *jnp.broadcast_arrays(*filled))

    return Edit(*map(select_part, _NO_CHANGE, *edits))


def apply(
    edit: Edit, planes: UInt8[Array, "c h w"], *, fill: int, bilinear: bool
) -> UInt8[Array, "c h w"]:
    """Applies `edit` to an image.

    Args:
        edit: The change to make.
        planes: The image with its channels first, because a CPU cannot vectorise over a last axis
            of three.
        fill: The value of the box, and of pixels whose source lies outside the image.
        bilinear: Whether the affine map interpolates, rather than taking the nearest pixel.
    """
    # Each part reads the original image and adds its difference from it, which is right because
    # only one part changes anything. If each read the result of the one before, XLA would fuse
    # them, and recompute the earlier part for every pixel that the later one reads.
    result = x = planes.astype(jnp.float32)
    if edit.table is not None:
        tables = to_bytes(jnp.broadcast_to(edit.table, (len(planes), 256)))
        result += jax.vmap(_look_up)(tables, planes.astype(jnp.int32)).astype(x.dtype) - x
    if edit.matrix is not None:
        matrix = jnp.asarray(edit.matrix)
        result += jax.vmap(lambda plane: _warp(plane, matrix, fill, bilinear))(planes) - x
    if edit.grey is not None:
        # Slicing the float image `x` here, rather than the bytes, would keep XLA from vectorising
        # the whole fused loop.
        grey = to_grey([planes[c : c + 1].astype(float) for c in range(len(x))])
        result += edit.grey * (jnp.rint(grey) - x)
    if edit.blur is not None:
        result += edit.blur * (jnp.rint(jax.vmap(_smoothed)(planes)) - x)
    if edit.box is not None:
        result = jnp.where(box_mask(jnp.asarray(edit.box), x.shape[1:]), fill, result)
    return to_bytes(result)


def histogram(plane: UInt8[Array, "h w"]) -> Int[Array, " 256"]:
    """How often each of the 256 levels occurs in one channel."""

    def count(counts: Array, strip: Array) -> tuple[Array, None]:
        return counts.at[strip.astype(jnp.int32)].add(
            1, mode="promise_in_bounds", wrap_negative_indices=False
        ), None

    # Count in strips. For a whole batch at once, the scatter's indices would take 12 bytes for each
    # pixel value, and would not fit into the CPU's cache.
    strips = plane.reshape(math.gcd(len(plane), 16), -1)
    return jax.lax.scan(count, jnp.zeros(256, jnp.int32), strips)[0]


def box_mask(box: Float[Array, "2 2"], shape: tuple[int, ...]) -> Bool[Array, "h w"]:
    """Which pixels of an image of this `shape` lie in `box`, which is as in `Edit.box`."""
    places = (jnp.arange(size, dtype=box.dtype) for size in shape[:2])
    rows, columns = ((x >= box[0, axis]) & (x < box[1, axis]) for axis, x in enumerate(places))
    return rows[:, None] & columns[None]


def to_grey(channels: Sequence[Float[Array, "*places"]]) -> Float[Array, "*places"]:
    """The grey value of a list of channels: the luma if there are three, else their mean."""
    weights = _LUMA if len(channels) == 3 else [1 / len(channels)] * len(channels)
    return sum((w * x for w, x in zip(weights, channels, strict=True)), jnp.zeros(()))


def to_bytes(x: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    return jnp.rint(x).clip(0, 255).astype(jnp.uint8)


def _look_up(values: UInt8[Array, " size"], indices: Int[Array, "h w"]) -> UInt8[Array, "h w"]:
    """`values[indices]`, without the cost of checking bounds or wrapping negative indices."""
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _smoothed(plane: UInt8[Array, "h w"]) -> Float[Array, "h w"]:
    """Pillow's SMOOTH filter, which leaves the border as it is."""
    (height, width), x = plane.shape, plane.astype(jnp.float32)
    # The kernel is 3×3 ones with 5 in the centre, divided by 13.
    smoothed = add_neighbours(4 * x, plane) / 13
    return jnp.where(box_mask(jnp.array([[1, 1], [height - 1, width - 1]]), x.shape), smoothed, x)


def _warp(
    plane: UInt8[Array, "h w"], matrix: Float[Array, "2 3"], fill: int, bilinear: bool
) -> Float[Array, "h w"]:
    """Resamples one channel through the affine map of `Edit.matrix`."""
    height, width = plane.shape
    rows, columns = jnp.ix_(*(jnp.arange(size, dtype=matrix.dtype) + 0.5 for size in plane.shape))
    y, x = (a * rows + b * columns + c for a, b, c in matrix)

    def pixels_at(y: Float[Array, "h w"], x: Float[Array, "h w"]) -> Float[Array, "h w"]:
        exists = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        places = jnp.where(exists, y.astype(jnp.int32) * width + x.astype(jnp.int32), 0)
        return jnp.where(exists, _look_up(plane.ravel(), places).astype(jnp.float32), fill)

    if not bilinear:
        return pixels_at(y, x)
    # Blend the four pixels whose centres surround each position.
    top, left = jnp.floor(y - 0.5), jnp.floor(x - 0.5)
    down, right = y - 0.5 - top, x - 0.5 - left
    corners = (
        row_weight * column_weight * pixels_at(row, column)
        for row, row_weight in ((top, 1 - down), (top + 1, down))
        for column, column_weight in ((left, 1 - right), (left + 1, right))
    )
    return sum(corners, jnp.zeros(()))
