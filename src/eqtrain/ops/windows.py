"""Square windows that slide over an image, as convolution and pooling both use them."""

import itertools
from collections.abc import Iterator
from typing import Literal, TypeAlias

import jax
from jaxtyping import Array, Shaped

Padding: TypeAlias = int | Literal["same"]
"""The number of pixels to add on each side, or `"same"` for as many as give ⌈side / stride⌉
outputs. If `"same"` needs an odd number, the extra pixel goes at the end."""
Margins: TypeAlias = Padding | tuple[int, int]
"""A `Padding`, or the numbers of pixels to add before and after."""


def pad_widths(
    x: Shaped[Array, "h w channels"], size: int, stride: int, padding: Margins
) -> list[tuple[int, int]]:
    """How many pixels `padding` adds before and after each axis of `x`, as `jnp.pad` takes them."""
    if isinstance(padding, tuple):
        return [padding, padding, (0, 0)]
    if padding != "same":
        return [(padding, padding), (padding, padding), (0, 0)]
    if stride == 1:
        return [((size - 1) // 2, size // 2)] * 2 + [(0, 0)]
    return [*jax.lax.padtype_to_pads(x.shape[:2], (size, size), (stride, stride), "SAME"), (0, 0)]


def shifted_views(
    padded: Shaped[Array, "h w *channels"], size: int, stride: int
) -> Iterator[Shaped[Array, "new_h new_w *channels"]]:
    """Yields one slice of the image for each of the window's `size`² entries, row by row.

    The slice for entry (i, j) holds the pixel under that entry at every position of the window.
    An operation over windows thus becomes an elementwise operation over these slices.
    """
    height, width = (side - size + 1 for side in padded.shape[:2])
    for row, column in itertools.product(range(size), repeat=2):
        yield padded[row : row + height : stride, column : column + width : stride]
