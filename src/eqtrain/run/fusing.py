"""Whether steps share a compiled call, and how many.

The program decides whether, because a fused step may round differently. The time may decide how
many, because that changes no bit.
"""

import time
from typing import Any

import jax

from eqtrain._base import jaxprs
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout
from eqtrain.step.checks.flops import count_flops

SERIAL_FLOPS = 2**24

_MOST_STEPS, _BATCH_BYTES, _SECONDS_PER_CALL = 50, 2**26, 0.2
# Up to about a millisecond's work for each device: its operations, and its state's numbers.
_SMALL_ON_CPU, _SMALL_ELSEWHERE = (2**27, 2**20), (2**37, 2**26)


def usual_fuse(traced: Any, arrays: list[Any], batch: Batch, layout: Layout) -> int:
    """The most steps in a call, for the step that was `traced` on these arguments."""
    is_cpu = layout.platform == "cpu"
    most_flops, most_numbers = _SMALL_ON_CPU if is_cpu else _SMALL_ELSEWHERE
    devices = 1 if is_cpu else layout.mesh.size
    if (
        sum(x.size for x in arrays) > most_numbers
        or count_flops(traced.jaxpr, layout.platform) > most_flops * devices
        or traced.out_info[1].report.unmet
        # On CPU, XLA runs a convolution inside a loop many times slower.
        or (is_cpu and jaxprs.convolves(traced.jaxpr))
    ):
        return 1
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(batch))
    return max(1, min(_MOST_STEPS, _BATCH_BYTES // max(size, 1)))


class Pace:
    """Keeps calls short enough for signals and the progress bar, whatever a step waits for."""

    def __init__(self) -> None:
        self._is_shared = jax.process_count() > 1  # All must then take the same steps.
        self.steps = _MOST_STEPS if self._is_shared else 2
        self._last = time.monotonic()

    def count(self, steps: int) -> None:
        before, self._last = self._last, time.monotonic()
        if not self._is_shared:
            affordable = steps * _SECONDS_PER_CALL / max(self._last - before, 1e-6)
            self.steps = max(1, int(min(affordable, 4 * self.steps, _MOST_STEPS)))
