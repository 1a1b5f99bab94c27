"""Plans for virtual devices, against counts by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import PartitionSpec as P

import eqtrain as et
from eqtrain.plans.traffic import count_traffic
from eqtrain.sharding.hardware import HARDWARE, hardware_of
from tests.run import planned
from tests.run.planned import DEPTH, LAYER_BYTES, PRODUCT_FLOPS

LAYER_KIB = LAYER_BYTES // 1024


@pytest.mark.parametrize("count", [1, 32])
@pytest.mark.parametrize("kind", [kind for kind in HARDWARE if "v8" not in kind])
def test_every_kind_exists_on_one_host_and_on_many(kind, count):
    devices = et.virtual_devices(kind, count)
    assert (len(devices), hardware_of(devices[0])) == (count, HARDWARE[kind])
    assert (len({device.process_index for device in devices}) > 1) == (count > 1)
    assert et.fsdp(devices) == et.fsdp(et.virtual_devices(kind, count))
    if kind.startswith("tpu"):
        assert HARDWARE[kind].memory == pytest.approx(devices[0].device_memory_bytes_limit, 1e-3)
    if count > 1:
        layout = et.data_parallel(devices)
        total = jax.jit(jnp.sum, in_shardings=layout.batch_sharding)
        assert "all-reduce" in total.lower(planned.BATCH).compile().as_text()


def test_a_slice_has_its_share_of_the_memory():
    plan = planned.plan(et.data_parallel(et.virtual_devices("h100-1g.10gb", 1)))
    assert 8 * 2**30 < plan.capacity < 10 * 2**30


@pytest.mark.parametrize("kind", ["h100", "tpu-v5e"])
def test_data_parallelism_equals_the_count_by_hand(kind):
    plan = planned.plan(et.data_parallel(et.virtual_devices(kind, 16)))
    assert plan.fits
    assert plan.flops == (3 * DEPTH - 1) * PRODUCT_FLOPS
    assert planned.large(plan.sent) == {"all-reduce": DEPTH * LAYER_KIB * 2 * 15 // 16}
    assert plan.memory["weights"] == DEPTH * LAYER_BYTES
    assert plan.seconds == sum(plan.sent.values()) / {"h100": 450e9, "tpu-v5e": 200e9}[kind]


def test_fsdp_gathers_each_layer_of_a_loop_forwards_and_backwards():
    plan = planned.plan(et.fsdp(et.virtual_devices("h100", 8)), planned.stacked)
    share = DEPTH * LAYER_KIB * 7 // 8
    assert planned.large(plan.sent) == {"all-gather": 2 * share, "reduce-scatter": share}
    assert plan.flops == 3 * DEPTH * PRODUCT_FLOPS
    assert plan.memory["weights"] == DEPTH * LAYER_BYTES // 8


def test_with_fsdp_inside_nodes_only_a_shard_of_the_gradients_goes_between_them():
    layout = et.fsdp(et.virtual_devices("h100", 16), within="node")
    assert [{device.process_index for device in row} for row in layout.mesh.devices] == [{0}, {1}]
    whole = DEPTH * LAYER_KIB
    expected = {"all-gather": whole * 7 // 8, "reduce-scatter": whole * 7 // 8}
    assert planned.large(planned.plan(layout).sent) == expected | {"all-reduce": whole // 8}


@pytest.mark.parametrize("kind", ["h100", "tpu-v5e"])
def test_nested_loops_count_by_their_trips(kind):
    layout = et.data_parallel(et.virtual_devices(kind, 8))

    @jax.shard_map(mesh=layout.mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def fn(x):
        def inner(_, x):
            return jax.lax.psum(jnp.sin(x), "data")

        return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.fori_loop(0, 3, inner, x), x)

    text = jax.jit(fn, in_shardings=layout.batch_sharding).lower(planned.BATCH).compile().as_text()
    shard = 4 * planned.BATCH.size // 8
    assert count_traffic(text, 8) == ({"all-reduce": 15 * shard * 2 * 7 // 8}, 0)


@pytest.mark.parametrize("kind", ["h100", "tpu-v5e"])
def test_activations_that_do_not_fit_are_told_not_raised(kind):
    batch = jax.ShapeDtypeStruct((2**23, planned.WIDTH), jnp.float32)
    plan = planned.plan(et.fsdp(et.virtual_devices(kind, 1)), planned.stacked, batch=batch)
    assert not plan.fits
    assert plan.memory["temporaries"] >= DEPTH * 4 * batch.size
    assert "accumulate=" in str(plan)


def test_a_state_that_does_not_fit_a_tpu_is_told_to_split():
    def build(key):
        return [jax.random.normal(key, (256, 2**23))]

    batch = jax.ShapeDtypeStruct((8, 256), jnp.float32)
    plan = planned.plan(et.data_parallel(et.virtual_devices("tpu-v5e", 8)), build, batch=batch)
    assert (plan.fits, plan.memory["weights"]) == (False, 2**33)
    assert "layout=fsdp()" in str(plan)


def test_a_mesh_of_tpus_is_a_ring_of_neighbours():
    ring = et.data_parallel(et.virtual_devices("tpu-v5e", 16)).mesh.devices
    places = np.array([device.coords for device in ring])
    assert (np.abs(places - np.roll(places, 1, axis=0)).sum(1) == 1).all()


def test_each_slice_of_tpus_holds_one_replica():
    devices = topologies.get_topology_desc("v5e:2x4", "tpu", num_slices=2).devices
    mesh = et.fsdp(devices, within="node").mesh
    assert [{device.slice_index for device in row} for row in mesh.devices] == [{0}, {1}]
    assert list(et.data_parallel(devices).mesh.devices) == list(mesh.devices.flat)
