"""Plans for real CPU devices, which need no other compiler."""

import dataclasses
import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import eqtrain as et
from eqtrain._base import machine, trees
from eqtrain.config.values import to_plain
from eqtrain.plans.traffic import count_traffic
from eqtrain.sharding import hardware
from eqtrain.step.checks.flops import count_flops
from tests import models
from tests.run import planned
from tests.run.planned import DEPTH, LAYER_BYTES, PRODUCT_FLOPS


@pytest.mark.parametrize("make_layout", [et.data_parallel, functools.partial(et.fsdp, min_size=8)])
def test_the_memory_of_the_state_is_what_a_run_holds(make_layout):
    def build(key):
        return eqx.nn.MLP(8, 8, 32, 1, key=key)

    def loss_fn(model, batch, key):
        return (jax.vmap(model)(batch) ** 2).mean()

    step = et.make_step(loss_fn, optax.adam(1e-3), layout=make_layout(4), ema=0.9, donate=True)
    loader = et.Loader(np.ones((32, 8)), 16)
    plan = et.plan(step, build, loader)
    state = et.fit(step, step.init_from(build, key=models.KEY), loader, et.FitConfig(2)).state

    def held(tree):
        return sum(trees.to_bits(x).addressable_shards[0].data.nbytes for x in trees.split(tree)[0])

    found = [plan.memory[kind] for kind in ("weights", "optimizer", "ema")]
    assert found == [held(state.model), held(state.opt_state), held(state.ema_model)]
    assert sum(found) + plan.memory["counters"] == held(state)
    assert plan.memory["batch"] == 4 * 8 * 4  # The loader's float64 becomes float32.
    assert plan.fits


def test_the_compiled_program_takes_the_step_that_fit_takes():
    step, loader = models.one_device(), et.Loader(models.points(), 16)
    state = step.init(models.linear(), key=models.KEY)
    plan = et.plan(step, lambda key: models.linear(), loader)
    expected = et.fit(step, state, loader, et.FitConfig(1, quiet=True)).state
    arrays, skeleton = trees.split(state)
    arrays, _ = plan.compiled(arrays, jax.device_put(loader.batch(0), step.layout.batch_sharding))
    models.assert_identical(skeleton.fill(arrays).model, expected.model)
    assert plan.memory["initial_state"] > plan.memory["weights"] > 0


def test_an_unrolled_mlp_equals_the_count_by_hand():
    plan = planned.plan(et.data_parallel(8))
    # Each layer has a product forwards and two backwards, but the batch needs no gradient.
    assert plan.flops == (3 * DEPTH - 1) * PRODUCT_FLOPS
    assert planned.large(plan.sent) == {"all-reduce": DEPTH * LAYER_BYTES * 2 * 7 // 8 // 1024}


def test_a_loop_over_layers_counts_by_its_trips():
    plan = planned.plan(et.data_parallel(4), planned.stacked)
    assert plan.flops == 3 * DEPTH * PRODUCT_FLOPS
    assert planned.large(plan.sent) == {"all-reduce": DEPTH * LAYER_BYTES * 2 * 3 // 4 // 1024}


def test_microbatches_and_fused_steps_leave_the_operations_of_a_step_as_they_are():
    plan = planned.plan(et.data_parallel(1), accumulate=4, config=et.FitConfig(9, fuse=3))
    assert plan.flops == (3 * DEPTH - 1) * PRODUCT_FLOPS
    assert (plan.sent, plan.memory["batch"]) == ({}, 3 * 4 * planned.BATCH.size)


def test_a_model_that_is_too_large_is_planned_without_being_built():
    def build(key):
        return [jnp.ones((2**15, 2**15))] * 32

    batch = jax.ShapeDtypeStruct((2, 2**15), jnp.float32)
    plan = planned.plan(et.data_parallel(2), build, batch=batch, donate=False)
    assert (plan.fits, plan.memory["weights"]) == (False, 128 * 2**30)
    for words in ("does not fit", "128 GiB", "layout=fsdp()", "donate=True"):
        assert words in str(plan)
    assert "--" not in str(plan)


def flops(fn, *shapes, platform="cpu"):
    return count_flops(jax.make_jaxpr(fn)(*map(jnp.zeros, shapes)), platform)


def test_convolutions_count_by_hand_with_strides_groups_and_gradients():
    def convolve(image, kernel):
        return jax.lax.conv_general_dilated(image, kernel, (2, 2), "SAME", feature_group_count=2)

    shapes, forwards = [(5, 4, 8, 8), (6, 2, 3, 3)], 2 * (5 * 6 * 4 * 4) * (2 * 3 * 3)
    assert flops(convolve, *shapes) == forwards
    # The gradient of a sum does not need the forward pass.
    assert flops(jax.grad(lambda *x: convolve(*x).sum(), (0, 1)), *shapes) == 2 * forwards


def test_only_the_branch_of_the_platform_counts():
    def fn(x):
        return jax.lax.platform_dependent(x, tpu=lambda x: x @ x @ x, default=lambda x: x @ x)

    assert [flops(fn, (4, 4), platform=name) for name in ("tpu", "cuda")] == [256, 128]


def test_nested_loops_of_collectives_count_with_or_without_the_compilers_notes():
    mesh = et.data_parallel(4).mesh

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def fn(x):
        def inner(_, x):
            return jax.lax.psum(x @ x, "data")

        return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.fori_loop(0, 3, inner, x), x)

    assert flops(fn, (32, 8)) == 15 * 4 * 2 * 8**3
    text = jax.jit(fn).lower(jnp.zeros((32, 8))).compile().as_text()
    for version in (text, text.replace("known_trip_count", "")):
        assert count_traffic(version, 4) == ({"all-reduce": 15 * 256 * 2 * 3 // 4}, 0)


def test_a_loop_that_the_data_ends_is_named():
    def loss_fn(model, x, key):
        scaled = jax.lax.while_loop(lambda x: x[0, 0] > 1, lambda x: x / x.sum(), x)
        return planned.loss_fn(model, scaled, key)

    assert "counted as one trip" in str(planned.plan(et.data_parallel(2), loss_fn=loss_fn))


@pytest.mark.parametrize(
    ("kind", "count", "message"),
    [
        ("h1000", 8, "no hardware called 'h1000'.* h100"),
        ("h100", 12, "multiple of 8"),
        ("h100", 0, "count must be at least 1"),
        ("tpu-v5e", 24, "power of two"),
        ("tpu-v5e", 512, "up to 256"),
    ],
)
def test_hardware_that_does_not_exist_is_refused(kind, count, message):
    with pytest.raises(et.InputError, match=message):
        et.virtual_devices(kind, count)


def test_a_missing_compiler_names_its_extra(monkeypatch):
    monkeypatch.setattr(machine, "cuda_plugins", list)
    monkeypatch.setitem(sys.modules, "libtpu", None)
    for kind, extra in {"a100": "plan-cuda", "tpu-v4": "plan-tpu"}.items():
        with pytest.raises(et.EqtrainError, match=rf"eqtrain\[{extra}\]"):
            et.virtual_devices(kind, 2048)


@pytest.mark.parametrize(
    ("device_kind", "kind"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("TPU7", "tpu-v7"),
        ("TPU8t", "tpu-v8t"),
        ("NVIDIA H100 PCIe", None),
        ("TPU v5", "tpu-v5p"),
        ("TPU v5 lite", "tpu-v5e"),
        ("cpu", None),
    ],
)
def test_real_devices_are_recognised(device_kind, kind):
    device = dataclasses.make_dataclass("Device", ["device_kind"])(device_kind)
    assert hardware.hardware_of(device) is hardware.HARDWARE.get(kind)


@pytest.mark.parametrize(
    ("name", "cores", "memory", "bandwidth"),  # As XLA has recorded them from the devices.
    [("H100 80GB HBM3 MIG 1g.10gb", 16, 10.2e9, 419e9), ("B200 MIG 1g.23gb", 18, 22.0e9, 917e9)],
)
def test_a_mig_slice_has_its_share_of_the_card(name, cores, memory, bandwidth):
    device = dataclasses.make_dataclass("Device", ["device_kind"])(f"NVIDIA {name}")
    found, card = hardware.hardware_of(device), hardware.HARDWARE[name[:4].lower()]
    assert found.peak_flops == card.peak_flops * cores / card.cores
    assert (found.memory, found.memory_bandwidth) == pytest.approx((memory, bandwidth), 0.05)
    assert et.TrainConfig(1, plan="rtx4090x2").plan


def test_the_flag_is_checked_at_once_and_never_ignored(tmp_path):
    for text, message in {"h100": "such as h100x8", "v100x8": "no hardware called"}.items():
        with pytest.raises(et.InputError, match=message):
            et.TrainConfig(1, plan=text)
    step, config = models.one_device(), et.TrainConfig(1, tmp_path / "run", plan="h100x8")
    with pytest.raises(et.InputError, match="this machine's own devices"):
        et.fit(step, step.init(models.linear(), key=models.KEY), [models.points()], config)
    assert not list(tmp_path.iterdir())
    assert "plan" not in to_plain(config)
