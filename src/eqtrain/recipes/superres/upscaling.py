"""Enlarging an image of any size, tile by tile."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float, UInt8

import eqtrain as et
from eqtrain.recipes.superres.model import Thera, locate

_LARGEST_BLOCK, _PROBE_SIDE, _MOST_PIXELS = 64, 64, 10**9
_encode: Any = eqx.filter_jit(Thera.encode)
_decode: Any = eqx.filter_jit(Thera.decode)


class Span(NamedTuple):
    """The source pixels that a tile encodes along one axis, and those of them that it decodes."""

    seen: slice
    own: range


class Axis:
    """How the output's pixels lie in the source's, along one axis."""

    def __init__(self, source_size: int, size: int) -> None:
        self.cells, offsets = locate(np.arange(size), size, source_size)
        self.firsts = np.searchsorted(self.cells, np.arange(source_size + 1))
        """Each source pixel's first output pixel."""
        self.starts = offsets[self.firsts.clip(max=size - 1)]
        self.steps = np.arange(math.ceil(size / source_size), dtype="f4") * (source_size / size)

    def outputs(self, own: range) -> tuple[slice, np.ndarray]:
        """The output pixels in these source pixels, and where `decode` puts each."""
        span = slice(self.firsts[own.start], self.firsts[own.stop])
        cells = self.cells[span]
        ranks = np.arange(span.start, span.stop) - self.firsts[cells]
        return span, (cells - own.start) * len(self.steps) + ranks


class Upscaler:
    """Runs a model in tiles that overlap by its reach, so that they leave no trace.

    Args:
        model: In inference mode.
        megabytes: The memory for the work on one tile. The result takes 15 bytes a pixel besides.
        ensemble: Whether to average the results for the image's four rotations.
    """

    def __init__(self, model: Thera, *, megabytes: float = 512, ensemble: bool = True) -> None:
        if not 0 < megabytes < math.inf:
            raise et.InputError(f"The memory budget must be a positive number, but is {megabytes}.")
        self._model, self._budget, self._turns = model, megabytes * 2**20, 4 if ensemble else 1
        self._tile_side = self._largest_tile()

    @et.typechecked
    def __call__(
        self,
        image: UInt8[np.ndarray, "h w 3"],
        size: tuple[int, int],
        progress: Callable[[float], Any] = lambda share: None,
    ) -> Float[np.ndarray, "height width 3"]:
        """`image` at `size`, in [0, 1]. `progress` hears of each share of the work that is done."""
        if min(size) < 1 or math.prod(size) > _MOST_PIXELS:
            raise et.InputError(
                f"The result would be {size[0]}×{size[1]}, but needs from 1 to {_MOST_PIXELS:,} "
                "pixels. Choose another scale or size."
            )
        total = np.zeros((*size, 3), np.float32)
        share = 1 / (self._turns * math.prod(image.shape[:2]))
        for turn in range(self._turns):
            self._add(np.rot90(image, turn), np.rot90(total, turn), lambda n: progress(n * share))
        total /= self._turns
        return total.clip(0, 1, out=total)

    def _add(self, image: np.ndarray, total: np.ndarray, done: Callable[[int], Any]) -> None:
        down, across = (Axis(image.shape[axis], total.shape[axis]) for axis in range(2))
        # Two unequal magnifications count as their geometric mean.
        time = np.float32(image.size / total.size)
        side = self._block_side(len(down.steps) * len(across.steps))
        for rows, columns in itertools.product(*map(self._spans, image.shape[:2])):
            source = image[rows.seen, columns.seen] / np.float32(255)
            encoding = np.asarray(_encode(self._model, source))
            for ys, xs in itertools.product(_cut(rows.own, side), _cut(columns.own, side)):
                # Repeating the last row and column gives every block one shape, and one program.
                y, x = (np.minimum(part.start + np.arange(side), part[-1]) for part in (ys, xs))
                block = np.ix_(y - rows.seen.start, x - columns.seen.start)
                offsets = down.starts[y], across.starts[x], down.steps, across.steps
                colours = _decode(self._model, source[block], encoding[block], *offsets, time)
                (to_y, from_y), (to_x, from_x) = down.outputs(ys), across.outputs(xs)
                total[to_y, to_x] += np.asarray(colours).take(from_y, 0).take(from_x, 1)
                done(len(ys) * len(xs))

    def _spans(self, size: int) -> list[Span]:
        """Tiles of nearly one length, since each other shape costs a compilation."""
        side, unit, reach = self._tile_side, self._model.alignment, self._model.reach
        if size <= side:
            return [Span(slice(0, size), range(size))]
        margin = math.ceil(reach / unit) * unit
        if side <= 2.5 * margin:
            margin = side // (4 * unit) * unit
            warnings.warn(
                f"The memory budget allows tiles of {side} pixels, but the model sees {reach} "
                "pixels far, so their borders are approximate. Raise the budget to avoid that.",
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
        """From what the compiler says that a small one takes."""
        probe = np.zeros((_PROBE_SIDE, _PROBE_SIDE, 3), np.float32)
        used = _encode.lower(self._model, probe).compile().compiled.memory_analysis()
        per_pixel = (used.temp_size_in_bytes + 2 * used.output_size_in_bytes) / _PROBE_SIDE**2
        unit = self._model.alignment
        return max(4, int(math.sqrt(self._budget / per_pixel)) // unit) * unit

    def _block_side(self, outputs_per_pixel: int) -> int:
        """The source pixels that are decoded at once, at some 64 bytes for each output pixel."""
        return max(1, min(_LARGEST_BLOCK, int(math.sqrt(self._budget / 64 / outputs_per_pixel))))


def _cut(pixels: range, length: int) -> list[range]:
    return [pixels[start : start + length] for start in range(0, len(pixels), length)]
