"""The box that the particles are in."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class Box:
    """Its methods take NumPy or JAX arrays, and keep their type."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    periodic: bool

    @property
    def sides(self) -> Float[np.ndarray, " dim"]:
        return np.subtract(self.high, self.low, dtype=float)

    def displacement(
        self, to: Float[Any, "*#places dim"], start: Float[Any, "*#places dim"]
    ) -> Float[Any, "*places dim"]:
        """In a periodic box, to the nearest image."""
        difference = to - start
        if not self.periodic:
            return difference
        # Unlike a modulo, this leaves small differences exact.
        sides = self.sides.astype(difference.dtype)
        return difference - sides * (difference / sides).round()

    def shift(
        self, start: Float[Any, "*#places dim"], by: Float[Any, "*#places dim"]
    ) -> Float[Any, "*places dim"]:
        moved = start + by
        if not self.periodic:
            return moved
        low, sides = np.array(self.low, moved.dtype), self.sides.astype(moved.dtype)
        return moved - sides * ((moved - low) // sides)
