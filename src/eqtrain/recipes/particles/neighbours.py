"""Pairs of particles within a radius, by a cell list, in time and memory linear in their number.

Cells have no capacity of their own: the particles are sorted by cell, and the candidates of all
are listed end to end. So a clump costs only as much as the pairs in it.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import eqtrain as et
from eqtrain.recipes.particles.space import Box

_LARGEST = 2**31 - 1
_GROWTH = 1.2
_MOST_CELLS_PER_PARTICLE = 16


class Sizes(NamedTuple):
    """The lengths of the two lists: capacities as integers, or what was needed as arrays."""

    edges: Any
    candidates: Any


def grown(capacity: Sizes, needs: Mapping[str, int]) -> Sizes:
    """`capacity`, times the least power of a fixed factor that leaves room for each need."""

    def grow(name: str, size: int) -> int:
        if (need := needs.get(name, 0)) <= size:
            return size
        if _GROWTH**2 * need > _LARGEST:
            raise et.InputError(
                f"The neighbour search needs {need:,} {name} or more, which is too many. "
                "Check the radius, and whether the particles have collapsed."
            )
        return math.ceil(size * _GROWTH ** math.ceil(math.log(1.05 * need / size, _GROWTH)))

    return Sizes(*itertools.starmap(grow, capacity._asdict().items()))


class Edges(NamedTuple):
    """Sorted by receiver. Unused places hold the number of particles."""

    receivers: Int[Array, " edges"]
    senders: Int[Array, " edges"]
    needed: Sizes
    """The edges are complete only if both are within their capacity."""


@et.typechecked
def find_edges(
    positions: Float[Array, "particles dim"],
    exists: Bool[Array, " particles"],
    box: Box,
    radius: float,
    capacity: Sizes,
) -> Edges:
    """All ordered pairs nearer than `radius`, each particle with itself included."""
    count = len(positions)
    exists &= jnp.isfinite(positions).all(-1)
    order, starts, lengths = _nearby_runs(positions, exists, box, radius)

    # Candidate c lies in some run, at the place `starts[run] + c - firsts[run]` of `order`.
    ends = jnp.cumsum(lengths.ravel(), dtype=jnp.int32)
    firsts = ends - lengths.ravel()
    runs = _run_of_each(firsts, capacity.candidates)
    places = jnp.arange(capacity.candidates, dtype=jnp.int32)
    receivers = runs // lengths.shape[1]
    senders = order.take((starts.ravel() - firsts)[runs] + places, mode="clip")

    apart = box.displacement(positions[receivers], positions[senders])
    is_edge = (places < ends[-1]) & (sum(axis**2 for axis in apart.T) < radius**2)
    ranks = jnp.cumsum(is_edge, dtype=jnp.int32)
    slots = jnp.where(is_edge, ranks - 1, capacity.edges)
    chosen = (
        jnp.full(capacity.edges, capacity.candidates, jnp.int32).at[slots].set(places, mode="drop")
    )
    receivers, senders = (x.take(chosen, fill_value=count) for x in (receivers, senders))
    wrapped_round = ends.min() < 0
    return Edges(receivers, senders, Sizes(ranks[-1], jnp.where(wrapped_round, _LARGEST, ends[-1])))


def _nearby_runs(
    positions: Float[Array, "particles dim"],
    exists: Bool[Array, " particles"],
    box: Box,
    radius: float,
) -> tuple[Int[Array, " particles"], Int[Array, "particles near"], Int[Array, "particles near"]]:
    """The particles by cell, and the start and length in that order of each one's nearby cells."""
    shape = _grid(box, radius, len(positions))
    total = math.prod(shape)
    scale, low = (np.asarray(x, positions.dtype) for x in (shape / box.sides, box.low))
    places = jnp.floor((positions - low) * scale)
    # Clipping brings no two particles further apart, so those outside an open box lose no edge.
    places = (places % shape if box.periodic else places.clip(0, shape - 1)).astype(jnp.int32)

    def cell_at(step: tuple[int, ...]) -> Int[Array, " particles"]:
        """Its number, or `total` where there is none."""
        cells, is_cell = jnp.int32(0), exists
        for place, size, change in zip(places.T, shape.tolist(), step, strict=True):
            place = (place + change) % size if box.periodic else place + change
            cells, is_cell = cells * size + place, is_cell & (place >= 0) & (place < size)
        return jnp.where(is_cell, cells, total)

    own = cell_at((0,) * len(shape))
    lengths = jnp.zeros(total + 1, jnp.int32).at[own].add(1).at[total].set(0)
    starts = jnp.cumsum(lengths, dtype=jnp.int32) - lengths
    steps = itertools.product(*((0,) if size == 1 else (-1, 0, 1) for size in shape))
    near = jnp.stack([cell_at(step) for step in steps], axis=1)
    return jnp.argsort(own).astype(jnp.int32), starts[near], lengths[near]


def _grid(box: Box, radius: float, particles: int) -> Int[np.ndarray, " dim"]:
    """Cells along each axis. They are a little wider than the radius, against rounding."""
    most = np.maximum(box.sides / (1.001 * radius), 1)
    while most.prod() > _MOST_CELLS_PER_PARTICLE * max(particles, 1):
        most = np.maximum(most / 1.25, 1)
    # With two cells on a periodic axis, the one before would also be the one after.
    return np.where(most < 3, 1, most).astype(np.int32)


def _run_of_each(firsts: Int[Array, " runs"], length: int) -> Int[Array, " length"]:
    marks = jnp.zeros(length, jnp.int32).at[firsts].add(1, mode="drop", indices_are_sorted=True)
    return jnp.cumsum(marks, dtype=jnp.int32) - 1
