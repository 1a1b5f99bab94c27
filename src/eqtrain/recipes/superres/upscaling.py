"""Enlarging an image of any size within a memory budget.

The image is encoded in tiles that overlap, and each tile is decoded in smaller blocks.
"""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float, UInt

import eqtrain as et
from eqtrain.recipes.superres.model import Thera, locate

_LARGEST_BLOCK, _PROBE_SIDE, _MOST_PIXELS, _USUAL_MEGABYTES = 64, 64, 10**9, 512
_encode: Any = eqx.filter_jit(Thera.encode)
_decode: Any = eqx.filter_jit(Thera.decode)


class Span(NamedTuple):
    """The extent of a tile along one axis, in source pixels."""

    seen: slice
    """The pixels that the tile encodes, including its overlap with its neighbours."""
    own: range
    """The pixels among those that it decodes. Each pixel is decoded by one tile."""


class Axis:
    """How the output's pixels lie in the source's, along one axis.

    Attributes:
        cells: For each output pixel, the source pixel that it lies in.
        firsts: For each source pixel, the first output pixel in it. A last entry marks the end.
        starts: For each source pixel, the offset of that first output pixel from its centre.
        steps: The offsets of successive output pixels from the first, for as many as a source pixel
            can hold. If the scale is not whole, some source pixels hold one fewer.
    """

    def __init__(self, source_size: int, size: int) -> None:
        self.cells, offsets = locate(np.arange(size), size, source_size)
        self.firsts = np.searchsorted(self.cells, np.arange(source_size + 1))
        self.starts = offsets[self.firsts.clip(max=size - 1)]
        self.steps = np.arange(math.ceil(size / source_size), dtype="f4") * (source_size / size)

    def outputs(self, own: range) -> tuple[slice, np.ndarray]:
        """The output pixels in these source pixels, and their indices in `decode`'s result."""
        span = slice(self.firsts[own.start], self.firsts[own.stop])
        cells = self.cells[span]
        ranks = np.arange(span.start, span.stop) - self.firsts[cells]
        return span, (cells - own.start) * len(self.steps) + ranks


class Upscaler:
    """Enlarges images in tiles, which overlap by the model's reach so that they leave no seams.

    Args:
        model: The model, in inference mode.
        megabytes: The memory for the work on one tile. By default 512, or as much as exact borders
            need. The result takes 15 bytes a pixel besides.
        ensemble: Whether to average the results for the image's four rotations.
    """

    def __init__(
        self, model: Thera, *, megabytes: float | None = None, ensemble: bool = True
    ) -> None:
        if megabytes is not None and not 0 < megabytes < math.inf:
            raise et.InputError(f"--megabytes must be a positive number, but is {megabytes}.")
        self._model, self._rotations = model, 4 if ensemble else 1
        self._budget = (megabytes or _USUAL_MEGABYTES) * 2**20
        self._margin = math.ceil(model.reach / model.alignment) * model.alignment
        self._tile_side = max(self._largest_tile(), 0 if megabytes else 3 * self._margin)

    @et.typechecked
    def __call__(
        self,
        image: UInt[np.ndarray, "h w 3"],
        size: tuple[int, int],
        progress: Callable[[float], Any] = lambda share: None,
    ) -> Float[np.ndarray, "height width 3"]:
        """Enlarges `image`, of 8 or 16 bits, to `size`, with values in [0, 1].

        After each block, `progress` is called with that block's share of the whole work.
        """
        if min(size) < 1 or math.prod(size) > _MOST_PIXELS:
            raise et.InputError(
                f"The result would be {size[0]}×{size[1]}, but needs from 1 to {_MOST_PIXELS:,} "
                "pixels. Choose another --scale or --size."
            )
        total = np.zeros((*size, 3), np.float32)
        share = 1 / (self._rotations * math.prod(image.shape[:2]))
        for turn in range(self._rotations):
            self._add_enlargement(
                np.rot90(image, turn), np.rot90(total, turn), lambda n: progress(n * share)
            )
        total /= self._rotations
        return total.clip(0, 1, out=total)

    def _add_enlargement(
        self, image: np.ndarray, total: np.ndarray, done: Callable[[int], Any]
    ) -> None:
        """Adds the enlarged `image` to `total` in place, and tells `done` each block's pixels."""
        down, across = (Axis(image.shape[axis], total.shape[axis]) for axis in range(2))
        # The time is 1 / magnification². Two unequal magnifications count as their geometric mean.
        time = np.float32(image.size / total.size)
        side = self._block_side(len(down.steps) * len(across.steps))
        for rows, columns in itertools.product(*map(self._spans, image.shape[:2])):
            source = image[rows.seen, columns.seen] / np.float32(np.iinfo(image.dtype).max)
            encoding = np.asarray(_encode(self._model, source))
            for ys, xs in itertools.product(
                _split_range(rows.own, side), _split_range(columns.own, side)
            ):
                # A block at the edge is filled up by repeating its last row and column. All blocks
                # then have the same shape, and the decoder is compiled only once.
                y, x = (np.minimum(part.start + np.arange(side), part[-1]) for part in (ys, xs))
                block = np.ix_(y - rows.seen.start, x - columns.seen.start)
                offsets = down.starts[y], across.starts[x], down.steps, across.steps
                colours = _decode(self._model, source[block], encoding[block], *offsets, time)
                (to_y, from_y), (to_x, from_x) = down.outputs(ys), across.outputs(xs)
                total[to_y, to_x] += np.asarray(colours).take(from_y, 0).take(from_x, 1)
                done(len(ys) * len(xs))

    def _spans(self, size: int) -> list[Span]:
        """Divides an axis of `size` source pixels into overlapping tiles.

        The tiles have the same length as far as possible, since each new shape is compiled anew.
        All start at a multiple of the model's alignment.
        """
        side, unit, reach = self._tile_side, self._model.alignment, self._model.reach
        if size <= side:
            return [Span(slice(0, size), range(size))]
        margin = self._margin
        if side <= 2.5 * margin:
            margin = side // (4 * unit) * unit
            warnings.warn(
                f"The memory budget allows tiles of {side} pixels, but the model sees {reach} "
                "pixels far, so their borders are approximate. To avoid that, omit --megabytes.",
                et.EqtrainWarning,
                stacklevel=1,
            )
        count = math.ceil((size - 2 * margin) / (side - 2 * margin))
        stride = math.ceil((size - 2 * margin) / count / unit) * unit
        length = stride + 2 * margin
        last = math.ceil((size - length) / unit) * unit
        starts = [*range(0, last, stride), last]
        edges = [0, *(start + margin for start in starts[1:]), size]
        return [
            Span(slice(start, start + length), range(*own))
            for start, own in zip(starts, itertools.pairwise(edges), strict=True)
        ]

    def _largest_tile(self) -> int:
        """The side of the largest tile that can be encoded within the budget.

        It is extrapolated from the memory that the compiler reports for a small tile.
        """
        probe = np.zeros((_PROBE_SIDE, _PROBE_SIDE, 3), np.float32)
        used = _encode.lower(self._model, probe).compile().compiled.memory_analysis()
        per_pixel = (used.temp_size_in_bytes + 2 * used.output_size_in_bytes) / _PROBE_SIDE**2
        unit = self._model.alignment
        return max(4, int(math.sqrt(self._budget / per_pixel)) // unit) * unit

    def _block_side(self, outputs_per_pixel: int) -> int:
        """The side of a block of source pixels to decode, at about 64 bytes an output pixel."""
        return max(1, min(_LARGEST_BLOCK, int(math.sqrt(self._budget / 64 / outputs_per_pixel))))


def _split_range(pixels: range, length: int) -> list[range]:
    return [pixels[start : start + length] for start in range(0, len(pixels), length)]
