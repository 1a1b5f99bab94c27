"""The box that the particles are in."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float


def along_axes(values: Any, like: Float[Any, "*places dim"]) -> Float[np.ndarray, "*#places dim"]:
    """One of `values` for each axis of space, with the type and the rank of the vectors `like`."""
    return np.array(values, like.dtype, ndmin=like.ndim)


@dataclasses.dataclass(frozen=True)
class Box:
    """An axis-aligned box, which is periodic along all of its axes or none.

    Its methods take NumPy or JAX arrays, and return the same kind of array with the same dtype.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    periodic: bool

    @property
    def sides(self) -> Float[np.ndarray, " dim"]:
        return np.subtract(self.high, self.low, dtype=float)

    def displacement(
        self, to: Float[Any, "*#places dim"], start: Float[Any, "*#places dim"]
    ) -> Float[Any, "*places dim"]:
        """`to - start`. In a periodic box, it is the shortest way, which may cross the sides."""
        difference = to - start
        if not self.periodic:
            return difference
        # Subtracting whole sides leaves a small difference exact, where a modulo would round it.
        sides = along_axes(self.sides, difference)
        return difference - sides * (difference / sides).round()

    def shift(
        self, start: Float[Any, "*#places dim"], by: Float[Any, "*#places dim"]
    ) -> Float[Any, "*places dim"]:
        """`start + by`, wrapped back into the box if that is periodic."""
        moved = start + by
        if not self.periodic:
            return moved
        low, sides = along_axes(self.low, moved), along_axes(self.sides, moved)
        return moved - sides * ((moved - low) // sides)
