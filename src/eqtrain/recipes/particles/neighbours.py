"""Finds the pairs of particles within a radius, in time and memory linear in their number.

It uses a cell list. The box is divided into cells at least as wide as the radius, so a particle's
neighbours all lie in its own cell or an adjacent one. The particles in those cells are its
candidates, and the candidates that are near enough become edges.

Cells have no capacity of their own. The particles are sorted by cell, which makes each cell a
contiguous run of that order, and the candidates of all particles go into one flat list. So a dense
clump costs only as much as the pairs in it.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import eqtrain as et
from eqtrain.recipes.particles.space import Box, along_axes

_INT32_MAX = 2**31 - 1
_GROWTH = 1.2
_MOST_CELLS_PER_PARTICLE = 16


class Sizes(NamedTuple):
    """The lengths of the list of edges and the list of candidates.

    As integers they are capacities, which fix array shapes. As arrays they are what a search
    needed.
    """

    edges: Any
    candidates: Any


def grow_capacity(capacity: Sizes, needs: Mapping[str, int]) -> Sizes:
    """Enlarges each size in `capacity` that is less than its entry in `needs`.

    A size grows by a whole power of a fixed factor. Similar needs thus lead to the same capacity,
    and share one compiled program.
    """

    def grow(name: str, size: int) -> int:
        need = needs.get(name, 0)
        if need <= size:
            return size
        if _GROWTH**2 * need > _INT32_MAX:
            raise et.InputError(
                f"The neighbour search needs {need:,} {name} or more, which is too many. "
                "Check the radius, and whether the particles have collapsed."
            )
        return math.ceil(size * _GROWTH ** math.ceil(math.log(1.05 * need / size, _GROWTH)))

    return Sizes(grow("edges", capacity.edges), grow("candidates", capacity.candidates))


class Edges(NamedTuple):
    """Pairs of neighbours, sorted by receiver. Unused entries hold the number of particles."""

    receivers: Int[Array, " edges"]
    senders: Int[Array, " edges"]
    needed: Sizes
    """The capacity that the search needed. If either size exceeds the capacity that it had,
    edges are missing."""


@et.typechecked
def find_edges(
    positions: Float[Array, "particles dim"],
    exists: Bool[Array, " particles"],
    box: Box,
    radius: float,
    capacity: Sizes,
) -> Edges:
    """All ordered pairs of particles nearer than `radius`, including each particle with itself.

    Particles that do not exist, or whose position is not finite, have no edges.
    """
    count = len(positions)
    exists &= jnp.isfinite(positions).all(-1)
    order, starts, lengths = _nearby_runs(positions, exists, box, radius)

    # List the candidates: for each particle, the runs of its nearby cells, end to end. `firsts` is
    # where each run begins in this list, and `starts` where it begins in `order`. So candidate c is
    # the particle `order[starts[run] + c - firsts[run]]`.
    ends = jnp.cumsum(lengths.ravel(), dtype=jnp.int32)
    firsts = ends - lengths.ravel()
    runs = _run_of_each(firsts, capacity.candidates)
    places = jnp.arange(capacity.candidates, dtype=jnp.int32)
    receivers = runs // lengths.shape[1]
    senders = order.take((starts.ravel() - firsts)[runs] + places, mode="clip")

    # Keep the candidates within the radius, and pack them at the front of the list of edges.
    offsets = box.displacement(positions[receivers], positions[senders])
    is_edge = (places < ends[-1]) & (sum(axis**2 for axis in offsets.T) < radius**2)
    ranks = jnp.cumsum(is_edge, dtype=jnp.int32)
    slots = jnp.where(is_edge, ranks - 1, capacity.edges)
    chosen = (
        jnp.full(capacity.edges, capacity.candidates, jnp.int32).at[slots].set(places, mode="drop")
    )
    receivers, senders = (x.take(chosen, fill_value=count) for x in (receivers, senders))
    # If the count of candidates overflowed int32, report the largest need that it can hold.
    overflowed = ends.min() < 0
    return Edges(receivers, senders, Sizes(ranks[-1], jnp.where(overflowed, _INT32_MAX, ends[-1])))


def _nearby_runs(
    positions: Float[Array, "particles dim"],
    exists: Bool[Array, " particles"],
    box: Box,
    radius: float,
) -> tuple[Int[Array, " particles"], Int[Array, "particles near"], Int[Array, "particles near"]]:
    """Sorts the particles by cell, and finds each one's nearby cells in that order.

    Returns the sorted indices, and for each particle and each of its own and adjacent cells, where
    that cell's run starts and how long it is.
    """
    shape = _grid(box, radius, len(positions))
    total = math.prod(shape)
    counts, scale, low = (along_axes(x, positions) for x in (shape, shape / box.sides, box.low))
    places = jnp.floor((positions - low) * scale)
    # Particles outside a box that is not periodic go into its border cells. Clipping moves no two
    # particles further apart, so they lose no edges.
    places = (places % counts if box.periodic else places.clip(0, counts - 1)).astype(jnp.int32)

    def cell_at(step: tuple[int, ...]) -> Int[Array, " particles"]:
        """The index of the cell `step` away from each particle's, or `total` if there is none."""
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
    """The number of cells along each axis.

    Cells are a little wider than the radius, so that rounding loses no pair. They are wider still
    if a sparse scene would otherwise have many more cells than particles.
    """
    most = np.maximum(box.sides / (1.001 * radius), 1)
    while most.prod() > _MOST_CELLS_PER_PARTICLE * max(particles, 1):
        most = np.maximum(most / 1.25, 1)
    # With two cells on a periodic axis, the cell before would also be the cell after, and pairs
    # would be found twice. Such an axis gets a single cell.
    return np.where(most < 3, 1, most).astype(np.int32)


def _run_of_each(firsts: Int[Array, " runs"], length: int) -> Int[Array, " length"]:
    """For each entry of a list of `length`, the index of the run that it lies in."""
    marks = jnp.zeros(length, jnp.int32).at[firsts].add(1, mode="drop", indices_are_sorted=True)
    return jnp.cumsum(marks, dtype=jnp.int32) - 1
