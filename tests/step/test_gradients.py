"""Accumulation."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st

import eqtrain as et
from tests import models
from tests.models import KEY, assert_close, assert_identical, learned, linear, one_device, points


def masked_loss(model, batch, key):
    residual, weights = jax.vmap(model)(batch["x"]) - batch["y"], batch["mask"]
    squares = et.Mean((weights * residual**2).sum(), weights.sum())
    metrics = {"rmse": et.Mean(squares.total, squares.count, jnp.sqrt), "n": et.Sum(weights.sum())}
    return 0.5 * squares + 0.1 * (model.weight**2).sum(), metrics


@functools.cache
def masked_step(accumulate):
    return one_device(masked_loss, optax.sgd(1.0), accumulate=accumulate)


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(data=st.data(), size=st.sampled_from([4, 12]), accumulate=st.sampled_from([1, 2, 4]))
@pytest.mark.slow
def test_any_mask_gives_the_closed_form_update(data, size, accumulate):
    weight = st.sampled_from([0, 0, 0, 0.125, 1, 3])
    mask = np.array(data.draw(st.lists(weight, min_size=size, max_size=size)), "f4")
    batch, model = points(size, data.draw(st.integers(0, 99))) | {"mask": mask}, linear()
    step = masked_step(accumulate)
    state, metrics = step(step.init(model, key=KEY), batch)

    assert (metrics["n"], metrics["skipped"], state.nonfinite) == (mask.sum(), not mask.any(), 0)
    if not mask.any():
        return assert_identical(state.model, model)
    w, b = np.asarray(model.weight[0], "f8"), float(model.bias[0])
    residual, share = batch["x"] @ w + b - batch["y"], mask / mask.sum()
    np.testing.assert_allclose(metrics["rmse"], np.sqrt(share @ residual**2), rtol=1e-5)
    np.testing.assert_allclose(metrics["loss"], share @ residual**2 / 2 + 0.1 * w @ w, rtol=1e-5)
    expected = w - (share * residual) @ batch["x"] - 0.2 * w, b - share @ residual
    np.testing.assert_allclose(state.model.weight[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(state.model.bias[0], expected[1], atol=1e-5)


@pytest.mark.parametrize("accumulate", [1, 4])
def test_schedules_count_updates_not_microbatches_or_empty_batches(accumulate):
    optimizer = optax.inject_hyperparams(optax.adam)(lambda count: 0.01 * (count + 1))
    step = one_device(masked_loss, optimizer, accumulate=accumulate, ema=0.5)
    state, rates = step.init(linear(), key=KEY), []
    for weight in (1, 0, 1, 1):
        before = state
        state, metrics = step(state, points() | {"mask": np.full(16, weight, "f4")})
        if weight:
            rates.append(float(metrics["learning_rate"]))
        else:
            assert_identical(learned(state), learned(before))
    assert rates == pytest.approx([0.01, 0.02, 0.03])
    assert (state.step, state.skipped, state.nonfinite) == (4, 1, 0)


@pytest.mark.parametrize("has_effects", [False, True])
def test_uneven_masks_on_several_devices_give_the_whole_batchs_gradient(has_effects, capsys):
    calls = []

    def loss_fn(model, batch, key):
        if has_effects:
            jax.debug.callback(lambda: calls.append(1))
            jax.debug.print("once")
        return masked_loss(model, batch, key)

    mask = np.array([3, 0, 1, 0, 0.125, 0, 0, 0] * 2, "f4")  # Two microbatches are empty.
    batch, whole = points() | {"mask": mask}, masked_step(1)
    expected = whole.gradients(whole.init(linear(), key=KEY), batch)
    options = {"layout": et.data_parallel(2), "accumulate": 4, "loss_scale": 8.0}
    step = et.make_step(loss_fn, optax.sgd(1.0), **options)
    assert_close(step.gradients(step.init(linear(), key=KEY), batch), expected, 1e-6)
    jax.effects_barrier()
    assert len(calls) == capsys.readouterr().out.count("once") == (4 if has_effects else 0)


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_half_precision_gradients_are_summed_in_float32_and_stay_in_range(precision):
    """Each example adds a power of two to each gradient, so a float32 sum is exact."""

    def loss_fn(model, batch, key, *, context):
        x = context.cast(batch["x"])
        hidden = jax.remat(jax.vmap(model["linear"]))(x) + model["table"][batch["row"]]
        hidden += jax.jit(jax.lax.conv, static_argnums=(2, 3))(
            x[:, None, :1], model["kernel"], (1,), "VALID"
        )[:, 0]
        return et.Mean((batch["mask"] * hidden[:, 0].astype("f4")).sum(), batch["tokens"].sum())

    model = {
        "linear": models.build(eqx.nn.Linear, 2, 1),
        "table": jnp.ones((3, 1)),
        "kernel": jnp.ones((1, 1, 1)),
    }
    # One microbatch outweighs each other by 4,096, which neither half type can resolve.
    mask = np.where(np.arange(16) % 8 == 0, 1, 2.0**-12).astype("f4")
    batch = {"x": np.ones((16, 2), "f4"), "row": np.ones(16, int), "mask": mask}
    batch["tokens"] = np.full(16, 2.0**14, "f4")
    options = {"layout": et.data_parallel(2), "accumulate": 8, "loss_scale": 2.0**30}
    step = et.make_step(loss_fn, optax.sgd(1.0), precision=precision, **options)
    grads = step.gradients(step.init(model, key=KEY), batch)
    expected = mask.sum() / 2**18
    for grad in (grads["linear"].weight, grads["linear"].bias, grads["table"][1], grads["kernel"]):
        np.testing.assert_array_equal(grad, np.full(grad.shape, expected, "f4"))


def test_microbatches_share_the_context_key_but_not_their_own():
    def loss_fn(model, batch, key, *, context):
        draws = {"own": jax.random.uniform(key), "shared": jax.random.uniform(context.key)}
        squares = {f"{name}²": draw**2 for name, draw in draws.items()}
        return models.squared_error(model, batch, key), draws | squares

    whole, split = (one_device(loss_fn, accumulate=accumulate) for accumulate in (1, 4))
    _, expected = whole(whole.init(linear(), key=KEY), points())
    _, metrics = split(split.init(linear(), key=KEY), points())
    assert float(metrics["shared"]) == pytest.approx(float(expected["shared"]))
    assert metrics["own²"] - metrics["own"] ** 2 > 1e-3


def test_a_per_example_loss_is_recognised_with_options_bound():
    @et.per_example
    def loss_fn(model, example, key, *, noise, context):
        return (model(example["x"]) + noise * jax.random.normal(key) + context.step) ** 2

    steps = [one_device(functools.partial(loss_fn, noise=2), accumulate=n) for n in (1, 2)]
    assert_close(*(step(step.init(linear(), key=KEY), points()) for step in steps))


def test_layer_state_passes_through_every_microbatch():
    model, model_state = models.conv_net()
    step = et.make_step(models.conv_loss, optax.sgd(0.1), accumulate=2, exact=False)
    state, _ = step(step.init(model, key=KEY, model_state=model_state), models.pictures())
    for first in range(2):
        part = jax.tree.map(lambda x, first=first: x[first::2], models.pictures())
        _, _, model_state = eqx.filter_jit(models.conv_loss)(model, part, KEY, model_state)
    assert_close(state.model_state, model_state)


def stack(kind):
    if kind == "dense":
        return models.build(eqx.nn.MLP, 32, 32, 32, 6, jnp.tanh), np.ones((4096, 32), "f4")
    conv = models.build(eqx.nn.Conv2d, 8, 8, 3, padding=1)
    return eqx.nn.Sequential([conv, eqx.nn.Lambda(jnp.tanh)] * 4), np.ones((64, 8, 16, 16), "f4")


def sum_of_squares(model, batch, key):
    return jnp.mean(jax.vmap(model)(batch) ** 2)


@pytest.mark.parametrize("kind", ["dense", "convolutional"])
def test_accumulation_cuts_temporary_memory(kind):
    model, batch = stack(kind)

    def compiled(accumulate):
        step = one_device(sum_of_squares, accumulate=accumulate)
        state = step.init(model, key=KEY)
        return step.lower(state, batch).compile(), step.gradients(state, batch)

    (whole, expected), (split, grads) = compiled(1), compiled(4)
    temporary = [program.memory_analysis().temp_size_in_bytes for program in (whole, split)]
    assert temporary[1] < 0.45 * temporary[0]
    assert_close(grads, expected, 1e-4)
    # A loop keeps the program small, but makes convolutions slow on CPU.
    assert ('known_trip_count":{"n":"4"}' in split.as_text()) == (kind == "dense")


def test_a_batch_that_devices_and_microbatches_do_not_divide_is_refused():
    step = et.make_step(models.squared_error, optax.sgd(0.1), accumulate=4)
    with pytest.raises(et.InputError, match=r"8 devices × 4 microbatches.* such as 32"):
        step(step.init(linear(), key=KEY), points(16))
