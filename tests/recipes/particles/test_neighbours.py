import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import eqtrain as et
from eqtrain.recipes.particles.neighbours import Sizes, find_edges, grow_capacity
from eqtrain.recipes.particles.space import Box

COUNT = 48
AMPLE = Sizes(COUNT**2, COUNT**2)
# Each setting is compiled, so these are fixed, and Hypothesis draws the particles.
SETTINGS = {
    "offset": (Box((0.1, -7.0), (0.9, -5.0), True), 0.145),
    "open": (Box((100.0, -1.0), (101.0, 0.0), False), 0.25),
    "over half the box": (Box((0.0, 0.0, -1.0), (5.0, 5.0, 4.0), True), 3.0),
    "two cells on an axis": (Box((0.0, 0.0, 0.0), (1.0, 2.0, 0.5), True), 0.24),
    "sparse": (Box((0.0, 0.0, 0.0), (1e3, 1e3, 1.0), False), 0.05),
}


@functools.cache
def search(box, radius, capacity):
    return jax.jit(lambda positions, exists: find_edges(positions, exists, box, radius, capacity))


@st.composite
def particles(draw, box, radius):
    """Clumps of any spread, from coinciding to far outside the box, and some on its lattice."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    centres = rng.uniform(box.low, box.high, (draw(st.integers(1, COUNT)), len(box.low)))
    if draw(st.booleans()):
        centres = box.low + box.sides * rng.integers(0, 5, centres.shape) / 4
    spread = radius * draw(st.sampled_from([0, 0.1, 1, 3, 20]))
    positions = rng.normal(rng.choice(centres, COUNT), spread).astype("f4")
    return positions, rng.random(COUNT) < draw(st.sampled_from([0, 0.7, 1]))


@pytest.mark.parametrize("name", SETTINGS)
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(data=st.data())
def test_the_cell_list_finds_what_brute_force_does(name, data):
    box, radius = SETTINGS[name]
    positions, exists = data.draw(particles(box, radius))
    edges = jax.device_get(search(box, radius, AMPLE)(positions, exists))
    apart = positions[:, None].astype(float) - positions
    apart = (apart + box.sides / 2) % box.sides - box.sides / 2 if box.periodic else apart
    distances = np.where(exists[:, None] & exists, np.linalg.norm(apart, axis=-1), np.inf)
    found = np.zeros((COUNT + 1, COUNT + 1), int)
    np.add.at(found, (edges.receivers, edges.senders), 1)
    is_clear = np.abs(distances - radius) > 1e-5 * radius
    np.testing.assert_array_equal(found[:-1, :-1][is_clear], (distances < radius)[is_clear])
    assert found[-1, -1] == COUNT**2 - edges.needed.edges
    assert (np.diff(edges.receivers) >= 0).all()


def test_the_radius_itself_is_too_far_and_a_lost_particle_has_no_edges():
    box, radius = SETTINGS["open"]
    positions = np.full((COUNT, 2), np.nan, "f4")
    positions[:2] = [100.25, -0.5], [100.5, -0.5]
    edges = search(box, radius, AMPLE)(positions, np.ones(COUNT, bool))
    assert (edges.needed.edges, edges.senders[:3].tolist()) == (2, [0, 1, COUNT])


@pytest.mark.parametrize("capacity", [Sizes(50, COUNT**2), Sizes(COUNT**2, 50)])
def test_an_overflow_of_either_list_is_reported(capacity):
    needed = search(*SETTINGS["offset"], capacity)(
        np.zeros((COUNT, 2), "f4"), np.ones(COUNT, bool)
    ).needed
    assert [need for need, room in zip(needed, capacity, strict=True) if need > room] == [COUNT**2]


def test_memory_is_linear_in_the_particles():
    def memory(side):
        box, count = Box((0.0, 0.0), (side, side), True), side**2
        shapes = jax.ShapeDtypeStruct((count, 2), "f4"), jax.ShapeDtypeStruct((count,), bool)
        compiled = search(box, 1.45, Sizes(8 * count, 24 * count)).lower(*shapes).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(500) / memory(50) < 110


def test_capacity_grows_in_few_steps_and_refuses_the_absurd():
    sizes = {need: grow_capacity(Sizes(1000, 7), {"edges": need}) for need in range(1, 3000)}
    assert all(size.edges >= need and size.candidates == 7 for need, size in sizes.items())
    assert len(set(sizes.values())) == 8
    with pytest.raises(et.InputError, match="collapsed"):
        grow_capacity(Sizes(1, 1), {"candidates": 2**31 - 1})
