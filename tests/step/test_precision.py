import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, assert_close, assert_identical, learned, linear, one_device, points


def casting_loss(model, batch, key, *, context):
    return jnp.mean((jax.vmap(model)(context.cast(batch["x"])) - batch["y"]) ** 2)


class Spy(eqx.Module):
    """Records the types of its weight and its input."""

    weight: jax.Array
    record: object = eqx.field(static=True)

    def __call__(self, x, *, key=None):
        self.record((self.weight.dtype.name, x.dtype.name))
        return self.weight @ x


def types_seen(precision):
    seen = []

    def spy():
        return Spy(jnp.eye(3), seen.append)

    def loss_fn(model, batch, key, *, context):
        outputs = jax.vmap(model)(context.cast(batch["x"]))
        seen.extend([model.layers[1].weight.dtype.name, outputs.dtype.name, batch["y"].dtype.name])
        assert isinstance(model.layers[1], eqx.nn.LayerNorm)
        return outputs.mean()

    step = one_device(loss_fn, precision=precision)
    model = eqx.nn.Sequential([spy(), eqx.nn.LayerNorm(3), spy(), spy()])
    state, _ = step(step.init(model, key=KEY), points())
    return seen, [layer.weight.dtype.name for layer in state.model.layers]


F32, F16, BF16 = "float32", "float16", "bfloat16"


@pytest.mark.parametrize(
    ("precision", "spies", "norm", "output", "stored"),
    [
        ("f32", [F32] * 3, F32, F32, [F32] * 4),
        ("bf16", [BF16] * 3, F32, F32, [F32] * 4),
        ("p=f32,c=f16,o=f16", [F16] * 3, F32, F16, [F32] * 4),
        ("params=bfloat16, compute=bfloat16", [BF16] * 3, F32, F32, [BF16, F32, BF16, BF16]),
        (et.Precision(compute=jnp.bfloat16, norm="bf16"), [BF16] * 3, BF16, F32, [F32] * 4),
        (et.Precision(compute="f16", overrides={"2": "f32"}), [F16, F32, F16], F32, F32, [F32] * 4),
        (et.Precision(overrides={Spy: "bf16"}), [BF16] * 3, F32, F32, [F32] * 4),
    ],
    ids=str,
)
def test_every_part_has_the_type_that_the_policy_says(precision, spies, norm, output, stored):
    expected = [*((dtype, dtype) for dtype in spies), norm, output, F32]
    assert types_seen(precision) == (expected, stored)


def test_tied_tupled_and_spectrally_normalised_models_run_in_half_precision():
    def make(key):
        tied = eqx.nn.Shared(
            models.build(eqx.nn.MLP, 3, 3, 3, 1),
            lambda m: m.layers[1].bias,
            lambda m: m.layers[0].bias,
        )
        conv = eqx.nn.SpectralNorm(models.build(eqx.nn.Conv1d, 3, 1, 1), "weight", key=key)
        return tied, conv, linear()

    def loss_fn(model, batch, key, state, *, context):
        tied, conv, head = model
        x = jax.vmap(tied())(context.cast(batch["x"]))
        y, state = conv(x.T, state)
        assert (x.dtype, jax.vmap(head)(x).dtype) == (jnp.bfloat16, jnp.float32)
        return y.mean(), {}, state

    model, model_state = eqx.nn.make_with_state(make)(KEY)
    step = one_device(loss_fn, precision="bf16")
    _, metrics = step(step.init(model, key=KEY, model_state=model_state), points())
    assert 0 < metrics["grad_norm"] < np.inf


def test_float64_is_float64_throughout():
    with jax.enable_x64(True):
        seen, stored = types_seen("f64")
    assert (seen[:-1], stored) == ([("float64",) * 2] * 3 + ["float64"] * 2, ["float64"] * 4)


def test_an_override_that_matches_nothing_is_refused():
    step = one_device(precision=et.Precision(overrides={"layer.1": "f32"}))
    with pytest.raises(et.InputError, match=r"Did you mean 'layers\.1'"):
        step.init(models.mlp(), key=KEY)


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_batch_norm_and_convolutions_train_in_half_precision(precision):
    def train(precision):
        model, model_state = models.conv_net()
        step = et.make_step(models.conv_loss, optax.sgd(0.1), precision=precision, loss_scale=64)
        state, _ = step(step.init(model, key=KEY, model_state=model_state), models.pictures())
        return state.model, state.model_state

    half, full = train(precision), train("f32")
    assert_close(half, full, 5e-3)
    assert [x.dtype for x in models.host_arrays(half)] == [
        x.dtype for x in models.host_arrays(full)
    ]


def test_gradients_cross_devices_in_the_compute_type():
    step = et.make_step(casting_loss, optax.sgd(0.1), precision="f16")
    program = step.lower(step.init(models.mlp(), key=KEY), points()).compile().as_text()
    reductions = [line for line in program.splitlines() if " all-reduce(" in line]
    assert any("f16[8,3]" in line or "f16[3,8]" in line for line in reductions), reductions


def test_half_precision_that_nothing_uses_is_pointed_out():
    step = one_device(precision="bf16")
    with pytest.warns(et.EqtrainWarning, match=r"no matrix product or convolution.*context.cast"):
        step(step.init(linear(), key=KEY), points())


def test_a_convolution_that_gets_an_uncast_batch_names_the_fix():
    model, model_state = models.conv_net()
    step = one_device(lambda *arguments: models.conv_loss(*arguments), precision="bf16")
    with pytest.raises(TypeError, match=r"context\.cast"):
        step(step.init(model, key=KEY, model_state=model_state), models.pictures())


@pytest.mark.parametrize("loss_scale", ["none", "static", "dynamic", None])
def test_gradients_that_underflow_in_float16_need_a_loss_scale(loss_scale):
    def tiny_loss(model, batch, key, *, context):
        return 1e-8 * casting_loss(model, batch, key, context=context)

    step = one_device(tiny_loss, optax.sgd(1e7), precision="f16", loss_scale=loss_scale)
    state = step.init(linear(), key=KEY)
    for _ in range(40):
        state, _ = step(state, points())
    if loss_scale == "none":
        assert_identical(state.model, linear())
    else:
        np.testing.assert_allclose(state.model.weight[0], [1, -2, 0.5], atol=0.05)


def test_an_overflow_halves_the_scale_and_changes_nothing_else():
    scaling = et.LossScale(2.0**20)
    step = one_device(casting_loss, optax.adam(0.1), precision="f16", loss_scale=scaling, ema=0.9)
    before = step.init(linear(), key=KEY)
    after, metrics = step(before, points())
    assert (metrics["skipped"], metrics["loss_scale"]) == (True, 2.0**20)
    assert (after.loss_scale.value, after.nonfinite, after.nonfinite_streak) == (2.0**19, 1, 0)
    assert_identical(learned(after), learned(before))


def test_a_dynamic_scale_grows_by_its_period_and_stops_at_its_minimum():
    step = one_device(loss_scale=et.LossScale(8, period=2, minimum=4))
    state, scales = step.init(linear(), key=KEY), []
    for y in (0, 0, 0, np.nan, 0, np.nan, np.nan, 0, 0):
        state, _ = step(state, points() | {"y": np.full(16, y, "f4")})
        scales.append(float(state.loss_scale.value))
    assert scales == [8, 16, 16, 8, 8, 4, 4, 4, 8]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_large_count_does_not_overflow_float16(accumulate):
    def loss_fn(model, batch, key, *, context):
        return et.Mean(jax.vmap(model)(context.cast(batch)).sum(), len(batch))

    step = one_device(loss_fn, precision="f16", loss_scale=2.0**10, accumulate=accumulate)
    model = models.build(eqx.nn.Linear, 3, "scalar", use_bias=False)
    grads = step.gradients(step.init(model, key=KEY), np.ones((2**18, 3), "f4"))
    np.testing.assert_allclose(grads.weight, 1, rtol=1e-2)
