"""What the TPU's and the GPU's compilers say of the layers, and of a large language model."""

import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import SingleDeviceSharding

import eqtrain as et
from eqtrain import ops
from eqtrain.ops import convolution, pooling
from eqtrain.recipes.superres import field
from eqtrain.recipes.superres.config import ModelConfig
from eqtrain.vision import conv_transpose
from examples import plan_llama
from tests.ops import definitions as define


def convolutions(stride, form=convolution.conv):
    return lambda x, weight: form(x, weight, stride, "same"), define.conv(stride)


LAYERS = {
    "max-pool": (lambda x: pooling.max_pool(x, 3, 2, 1), define.max_pool, [(112, 112, 64)]),
    "depthwise": (*convolutions(1, convolution.depthwise_conv), [(56, 56, 96), (7, 7, 1, 96)]),
    "stem": (*convolutions(2), [(224, 224, 3), (7, 7, 3, 64)]),
    "small image": (*convolutions(1), [(2, 2, 512), (3, 3, 512, 512)]),
    "1×1": (*convolutions(1), [(56, 56, 64), (1, 1, 64, 256)]),
    "strided 1×1": (*convolutions(2), [(56, 56, 256), (1, 1, 256, 512)]),
    "transposed": (
        lambda x, weight: conv_transpose(x, weight, 2),
        define.conv_transpose(2),
        [(16, 16, 128), (3, 3, 128, 64)],
    ),
}


def compile_both(name, hardware):
    """The layer and the plain operation: forward and backward, in bfloat16, for 128 images."""
    *forms, (image, *weights) = LAYERS[name]
    sharding = SingleDeviceSharding(et.virtual_devices(hardware, 8)[0])
    shapes = [(128, *image), *weights]
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes]
    for form in forms:

        def loss(args, form=form):
            outputs = jax.vmap(lambda image: form(image, *args[1:]))(args[0])
            return (outputs.astype("f4") ** 2).sum()

        yield jax.jit(jax.value_and_grad(loss)).lower(args).compile()


def cycles(compiled):
    return sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', compiled.as_text())))


@pytest.mark.parametrize("name", LAYERS)
def test_on_a_tpu_a_layer_takes_no_more_cycles_than_the_plain_operation(name):
    ours, plain = map(cycles, compile_both(name, "tpu-v5e"))
    assert 0 < ours <= 1.05 * plain


@pytest.mark.parametrize("name", LAYERS)
def test_on_a_gpu_a_layer_takes_no_more_memory_than_the_plain_operation(name):
    ours, plain = (x.memory_analysis().temp_size_in_bytes for x in compile_both(name, "h100"))
    assert 0 < ours <= (0.5 if name == "max-pool" else 1.05) * plain


def test_on_a_tpu_the_heat_field_takes_no_more_cycles_than_with_plain_operations(monkeypatch):
    shapes = eqx.filter_eval_shape(field.HeatField, 64, ModelConfig(), key=jax.random.key(0))
    args = shapes, *(jax.ShapeDtypeStruct(s, "f4") for s in [(4096, 64), (4096, 2), (16, 2)])
    sharding = SingleDeviceSharding(et.virtual_devices("tpu-v5e", 8)[0])

    def compile_field():
        fn = jax.jit(lambda layer, *args: layer.on_grid(*args, 0.1), in_shardings=sharding)
        return fn.lower(*args).compile()

    ours = compile_field()
    assert " while(" not in ours.as_text()  # A loop's cycles would count only once.
    monkeypatch.setattr(field, "map_pixels", lambda fn, pixels, width: jax.vmap(fn)(pixels))
    monkeypatch.setattr(field, "sin", jnp.sin)
    monkeypatch.setattr(field, "cos", jnp.cos)
    assert 0 < cycles(ours) <= 1.05 * cycles(compile_field())


def test_an_8b_model_on_8_h100s_is_lean_and_sends_little_more_than_its_weights():
    shapes = eqx.filter_eval_shape(plan_llama.build, jax.random.key(0))
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
    assert count == 8_030_261_248
    plan = plan_llama.plan(et.virtual_devices("h100", 8))
    assert plan.fits
    assert plan.memory["temporaries"] <= 10 * 2**30
    # Each weight is gathered for both passes, and its gradient is scattered. The embedding is left
    # out, since only some of its rows are needed. A device sends 7/8 of each, at 2 bytes a number.
    least = 3 * (count - math.prod(shapes.embedding.weight.shape)) * 2 * 7 / 8
    assert least <= sum(plan.sent.values()) <= 1.2 * least
    assert "all-to-all" not in plan.compiled.as_text()


def test_attention_on_tpus_is_a_kernel_that_each_device_runs_on_its_own_examples():
    @et.per_example
    def loss_fn(scales, x, key):
        def layer(scale, x):
            return ops.attention(x * scale, x[:, :1], x[:, :1], causal=True)

        return ops.scan_layers(jax.tree_util.Partial(layer, scales), x).astype("f4").mean()

    layout = et.fsdp(et.virtual_devices("tpu-v5e", 8))
    step = et.make_step(loss_fn, optax.sgd(1.0), layout=layout)
    batch = jax.ShapeDtypeStruct((8, 1024, 2, 128), jnp.bfloat16)
    plan = et.plan(step, lambda key: jnp.ones(2, jnp.bfloat16), batch)
    assert "splash_mha" in plan.compiled.as_text()
    assert sum(plan.sent.values()) < 1024  # The gradients of two numbers, and the metrics.
