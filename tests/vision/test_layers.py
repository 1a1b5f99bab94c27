import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain.step.precision.casts import for_compute
from eqtrain.vision import Attention, BatchNorm, Branch, Conv, Dense, LayerNorm
from tests import models
from tests.models import KEY
from tests.vision import definitions as define

X = define.random(6, 8, 2)


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "pad"),
    [(3, 1, "same", (1, 1)), (3, 2, "same", (0, 1)), (3, 2, 1, (1, 1)), (1, 2, "same", (0, 0))],
)
def test_a_convolution_is_its_definition(size, stride, padding, pad, depthwise):
    conv = models.build(Conv, 2, 2, size, stride=stride, padding=padding, depthwise=depthwise)
    expected = define.conv(conv, X, stride, pad, depthwise)
    np.testing.assert_allclose(define.run(conv, X), expected, atol=1e-5)
    small = X[:2, :4]  # Smaller than the kernel.
    expected = define.conv(conv, small, stride, pad, depthwise)
    np.testing.assert_allclose(define.run(conv, small), expected, atol=1e-5)


@pytest.mark.parametrize("channels", [3, 5])
@pytest.mark.parametrize(("size", "stride"), [(7, 2), (4, 2), (4, 3), (2, 3)])
def test_a_strided_convolution_of_an_odd_image_is_its_definition(channels, size, stride):
    conv = models.build(Conv, channels, 2, size, stride=stride, padding=3)
    image = define.random(15, 16, channels)
    expected = define.conv(conv, image, stride, (3, 3), False)
    np.testing.assert_allclose(define.run(conv, image), expected, atol=1e-4)


def test_a_depthwise_convolution_gives_each_channel_several_kernels_or_all_one():
    double = models.build(Conv, 2, 4, 3, depthwise=True)
    # XLA's grouped convolution gives the order of the channels.
    expected = jax.lax.conv_general_dilated(
        X[None], double.weight, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 2
    )
    np.testing.assert_allclose(
        define.run(double, X), expected[0] + double.bias[None, None], atol=1e-5
    )
    with pytest.warns(et.EqtrainWarning, match="still gives 2 channels"):
        shared = Conv(2, 1, 3, depthwise=True, key=KEY)
    for platform in "cpu", "cuda", "tpu":
        traced = jax.jit(shared.__call__).trace(X)
        assert traced.lower(lowering_platforms=(platform,)).out_info.shape == X.shape
    with pytest.raises(et.InputError, match="4 channels out of 3"):
        double(jnp.ones((6, 8, 3)))


def test_batch_norm_uses_the_whole_batch_and_tracks_it():
    (norm, state), batch = define.build(BatchNorm, 2), 3 + define.random(4, 3, 3, 2)
    before = jax.device_get(state.get(norm.statistics))
    y, state = jax.jit(jax.vmap(norm.__call__, (0, None), (0, None), "batch"))(batch, state)
    mean, variance = batch.mean((0, 1, 2)), batch.var((0, 1, 2))
    expected = (batch - mean) / np.sqrt(variance + 1e-5) * norm.weight + norm.bias
    np.testing.assert_allclose(y, expected, atol=1e-5)
    after = state.get(norm.statistics)
    np.testing.assert_allclose(after["mean"], 0.9 * before["mean"] + 0.1 * mean, 1e-5)
    np.testing.assert_allclose(after["variance"], 0.9 * before["variance"] + 0.1 * variance, 1e-5)


def test_kernels_start_lecun_normal():
    assert np.std(Dense(400, 100, key=KEY).weight) == pytest.approx(1 / 20, rel=0.02)


def test_stochastic_depth_drops_whole_examples_and_keeps_the_mean():
    branch = Branch(3, drop_path=0.25)
    rows = jax.vmap(lambda key: branch(jnp.ones((2, 3)), key=key))(jax.random.split(KEY, 2000))
    assert np.ptp(rows, (1, 2)).max() == 0
    assert (np.mean(rows == 0), rows.mean()) == pytest.approx((0.25, 1), abs=0.04)


def test_any_norm_computes_in_float32_but_a_wrapper_of_that_name_does_not():
    class PreNorm(eqx.Module):
        norm: LayerNorm
        layer: Dense

    model = [PreNorm(LayerNorm(2), models.build(Dense, 2, 2)), define.build(BatchNorm, 2)[0]]
    cast, stateful = for_compute(et.Precision(compute="bf16"), model)
    assert (cast.norm.weight.dtype, cast.layer.weight.dtype) == ("float32", "bfloat16")
    assert stateful.weight.dtype == "float32"
    assert cast.norm(jnp.ones(2, jnp.bfloat16)).dtype == "bfloat16"


def test_attention_with_a_scale_of_zero_takes_the_mean():
    layer, x = models.build(Attention, 8, 2, scale=0.0), jnp.asarray(define.random(5, 8))
    expected = layer.output(layer.value(x).mean(0, keepdims=True)).repeat(5, 0)
    np.testing.assert_allclose(layer(x, x, x), expected, atol=1e-5)


def test_attention_over_many_tokens_is_the_same_in_less_memory():
    layer, x = models.build(Attention, 8, 2, scale=0.3), jnp.asarray(define.random(2048, 8))
    # A bias keeps the layer in the form that holds all the scores.
    forms = lambda x: layer(x, x, x), lambda x: layer(x, x, x, jnp.zeros((2, 2048, 2048)))
    lean, full = (
        jax.jit(jax.value_and_grad(lambda x, form=form: (form(x) ** 2).sum())).lower(x).compile()
        for form in forms
    )
    for ours, expected in zip(lean(x), full(x), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
    assert lean.memory_analysis().temp_size_in_bytes < full.memory_analysis().temp_size_in_bytes / 3


def test_one_pattern_freezes_statistics_as_it_freezes_weights():
    model = {"backbone": BatchNorm(2), "b": BatchNorm(2)}
    frozen = et.vision.freeze_statistics(model, "backbone")
    assert (frozen["backbone"].inference, frozen["b"].inference) == (True, False)
