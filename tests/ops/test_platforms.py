"""Every platform's form of a layer, run on CPU against XLA's plain operation."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.ops import convolution, pooling, target
from eqtrain.step.checks.flops import count_flops
from eqtrain.vision import conv_transpose, map_pixels
from tests.models import KEY
from tests.ops import definitions as define

PLATFORMS = "cpu", "cuda", "tpu"


def on(platform, fn):
    """`fn`, as a step for that platform traces it."""

    def traced(*args):
        with target._target(target._Target(Pretended(platform=platform), frozenset())):
            return fn(*args)

    return traced


class Pretended(types.SimpleNamespace):
    def __hash__(self):
        return hash(self.platform)


def convolutions(stride):
    return lambda x, w: convolution.conv(x, w, stride, "same"), define.conv(stride)


LAYERS = {
    "max-pool": (lambda x: pooling.max_pool(x, 3, 2, 1), define.max_pool, [(6, 7, 2)]),
    "depthwise": (
        lambda x, w: convolution.depthwise_conv(x, w, 2, "same"),
        define.conv(2),
        [(6, 7, 2), (3, 3, 1, 2)],
    ),
    "stem": (*convolutions(2), [(9, 10, 3), (3, 3, 3, 2)]),
    "small image": (*convolutions(1), [(2, 2, 3), (3, 3, 3, 2)]),
    "one pixel": (*convolutions(1), [(1, 1, 3), (3, 3, 3, 2)]),
    "strided 1×1": (*convolutions(2), [(5, 4, 3), (1, 1, 3, 2)]),
    "transposed": (
        lambda x, w: conv_transpose(x, w, 2),
        define.conv_transpose(2),
        [(3, 4, 3), (3, 3, 3, 2)],
    ),
}


def batched(fn):
    return lambda images, *weights: jax.vmap(lambda image: fn(image, *weights))(images)


def case(name):
    ours, plain, (image, *weights) = LAYERS[name]
    return batched(ours), batched(plain), define.random((2, *image), *weights)


@pytest.mark.parametrize("name", LAYERS)
def test_each_form_has_the_values_and_gradients_of_the_plain_operation(name):
    ours, plain, args = case(name)
    expected = define.value_and_gradients(plain, *args)
    for fn in [ours, *(on(platform, ours) for platform in PLATFORMS)]:
        define.assert_close(define.value_and_gradients(fn, *args), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_the_choice_holds_under_second_derivatives_and_in_an_export(name):
    ours, plain, args = case(name)
    expected = define.curvature(plain, *args)
    define.assert_close(define.curvature(on("tpu", ours), *args), expected)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *args[0].shape[1:]), "f4")
    fn = jax.jit(lambda *args: define.curvature(ours, *args))
    exported = jax.export.export(fn, platforms=PLATFORMS)(images, *args[1:])
    define.assert_close(exported.call(*args), expected)


@pytest.mark.parametrize(
    ("name", "operation", "platforms"),
    [
        ("max-pool", "reduce_window", {"tpu"}),
        ("depthwise", "convolution", {"cuda", "tpu"}),
        ("small image", "convolution", {"cuda", "tpu"}),
        ("strided 1×1", "convolution", {"cuda"}),
        ("one pixel", "convolution", {"cuda", "tpu"}),
        ("transposed", "reverse", {"cpu"}),
    ],
)
def test_a_program_has_only_the_form_of_its_platform(name, operation, platforms):
    ours, _, args = case(name)
    for platform in PLATFORMS:
        for fn in (ours, on(platform, ours)):
            text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
            assert (f"stablehlo.{operation}" in text) == (platform in platforms)


def test_a_step_traces_no_other_form_even_if_a_jitted_layer_was_traced_before():
    ours, _, (images, weight) = case("depthwise")
    layer = jax.jit(ours)
    assert "conv_general_dilated" in str(jax.make_jaxpr(layer)(images, weight))
    step = et.make_step(lambda w, x, key: layer(x, w).sum(), optax.sgd(1.0), layout=et.fsdp(1))
    jaxpr = jax.make_jaxpr(step.gradients)(step.init(weight, key=KEY), images)
    assert "conv_general_dilated" not in str(jaxpr)


def test_the_choice_works_without_jit():
    ours, plain, args = case("max-pool")
    with jax.disable_jit(), jax.debug_nans():
        define.assert_close(ours(jnp.asarray(args[0])), plain(*args))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_mixed_types_are_promoted_on_every_platform(platform):
    for name in ("depthwise", "small image", "transposed"):
        ours, _, (images, weight) = case(name)
        assert jax.eval_shape(on(platform, ours), images, weight.astype("f2")).dtype == "f4"


@pytest.mark.parametrize(("platform", "trips"), [("cpu", 3), ("tpu", 1)])
def test_mapping_pixels_is_vmap_in_the_platforms_chunks(platform, trips):
    ours = on(platform, lambda x: map_pixels(jnp.cumsum, x, width=2**16))
    (pixels,) = define.random((7, 3))
    define.assert_same_function(ours, jax.vmap(jnp.cumsum), pixels)
    assert f"length={trips}" in str(jax.make_jaxpr(ours)(pixels))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_sum_of_neighbours_is_its_definition(platform):
    plane = np.random.default_rng(0).integers(256, size=(4, 5), dtype="u1")
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(plane, 1), (3, 3))
    total = jax.jit(on(platform, pooling.add_neighbours))(np.ones((4, 5), "f4"), plane)
    np.testing.assert_array_equal(total, 1 + windows.sum((2, 3)))


@pytest.mark.parametrize(
    ("size", "stride"), [(1, 1), (3, 1), (1, 2), (2, 2), (4, 2), (2, 3), (5, 3)]
)
def test_a_transposed_convolution_of_any_size_and_stride_is_that_of_jax(size, stride):
    args = define.random((3, 4, 2), (size, size, 2, 3))
    ours = jax.jit(lambda x, w: conv_transpose(x, w, stride))(*args)
    define.assert_close(ours, jax.jit(define.conv_transpose(stride))(*args))


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [((2, 2), 3, 1, 1), ((2, 4), 5, 2, 2), ((3, 1), 4, 3, 3), ((1, 1), 2, 3, 2), ((1, 1), 3, 1, 2)],
)
def test_skipping_the_padding_changes_no_value_or_gradient(shape, size, stride, padding):
    args = define.random((*shape, 2), (size, size, 2, 3))
    ours, plain = (
        functools.partial(form, stride=stride, padding=padding)
        for form in (convolution._conv_by_taps, convolution._conv_by_xla)
    )
    define.assert_close(*(define.value_and_gradients(form, *args) for form in (ours, plain)))


def test_a_wide_layer_on_a_tiny_image_multiplies_no_padding():
    shapes = (jax.ShapeDtypeStruct(shape, "f4") for shape in [(2, 2, 128), (3, 3, 128, 128)])
    traced = jax.make_jaxpr(convolutions(1)[0])(*shapes)
    assert count_flops(traced, "cpu") == 2 * 4 * 4 * 128 * 128  # Each pixel meets each other.
