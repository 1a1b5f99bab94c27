"""Non-finite steps, the EMA, and optimisers with special needs."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, assert_close, assert_identical, learned, linear, one_device, points


def sabotaged_loss(model, batch, key, model_state):
    """Goes bad in the loss, only in the gradient, or only in the layer state, as the batch says."""
    loss, metrics, model_state = models.conv_loss(model, batch, key, model_state)
    fault = batch["fault"][0]
    loss += jnp.where(fault == 1, jnp.nan, 0) + jnp.sqrt(0 * loss + (fault != 2))
    spoil = jnp.where(fault == 3, jnp.inf, 0)
    model_state = jax.tree.map(lambda x: x + spoil if x.dtype == "f4" else x, model_state)
    return loss, metrics, model_state


def test_a_nonfinite_step_changes_nothing_and_is_counted():
    model, model_state = models.conv_net()
    step = et.make_step(sabotaged_loss, optax.adamw(0.01), ema=0.9)

    def take(state, fault):
        return step(state, models.pictures() | {"fault": np.full(32, fault)})

    state = good = take(step.init(model, key=KEY, model_state=model_state), 0)[0]
    for fault in (1, 2, 3):
        state, metrics = take(state, fault)
        assert metrics["skipped"]
        assert_identical(learned(state), learned(good))
        assert (state.step, state.skipped, state.nonfinite_streak) == (1 + fault, fault, fault)
    state, metrics = take(state, 0)
    assert (metrics["skipped"], state.nonfinite, state.nonfinite_streak) == (False, 3, 0)


def test_a_nonfinite_update_from_finite_gradients_is_skipped_too():
    step = one_device(optimizer=optax.sgd(lambda count: 1 / jnp.sqrt(count)))
    with pytest.raises(et.NonFiniteError, match="the update went bad first, in weight") as stop:
        list(et.train(step, step.init(linear(), key=KEY), [points()], max_nonfinite=1))
    assert_identical(stop.value.report.state.model, linear())


def overflowing_state():
    """Its updates are those of SGD, but it also keeps a total, which overflows."""

    def update(grads, total, params=None):
        return jax.tree.map(jnp.negative, grads), total + 3e38 * jnp.sign(grads["large"])

    return optax.GradientTransformation(lambda params: jnp.zeros(6), update)


def only_for_the_large_leaf(optimizer):
    labels = {"large": "own", "small": "usual", "twin": "usual"}
    return optax.partition({"own": optimizer, "usual": optax.sgd(0.1)}, labels)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("optimizer", "culprit"),
    [
        (only_for_the_large_leaf(optax.sgd(lambda n: jnp.sqrt(0.5 - n))), "update .* in large"),
        (only_for_the_large_leaf(optax.sgd(-3e38)), "new state .* in large"),
        (overflowing_state(), "new state .* in opt_state"),
    ],
)
def test_a_fault_in_any_leaf_is_skipped_on_any_platform(monkeypatch, platform, optimizer, culprit):
    monkeypatch.setattr(et.Layout, "platform", property(lambda layout: platform))

    def loss_fn(model, batch, key):
        # The slope is 0.9 and the value 0, so that the loss itself never overflows.
        large = model["large"][3] - jax.lax.stop_gradient(model["large"][3])
        return large * 0.9 + model["small"] * batch.mean()

    step = et.make_step(loss_fn, optimizer, layout=et.data_parallel(1))
    model = {"large": jnp.zeros(6), "small": jnp.zeros(()), "twin": jnp.zeros(6)}
    good, metrics = step(step.init(model, key=KEY), np.ones(2, "f4"))
    assert not metrics["skipped"]
    assert good.model["small"] < 0
    state, metrics = step(good, np.ones(2, "f4"))
    assert (metrics["skipped"], state.nonfinite) == (True, 1)
    assert_identical(learned(state), learned(good))
    with pytest.raises(et.NonFiniteError, match=culprit):
        list(et.train(step, good, [np.ones(2, "f4")], max_nonfinite=1))


def test_an_infinity_that_the_layer_state_starts_with_is_no_fault():
    def loss_fn(model, batch, key, lowest):
        loss = models.squared_error(model, batch, key)
        return loss, {}, lowest.at[0].min(loss)

    step = one_device(loss_fn)
    state, metrics = step(step.init(linear(), key=KEY, model_state=jnp.full(2, jnp.inf)), points())
    assert state.model_state.tolist() == [float(metrics["loss"]), np.inf]


def test_without_skipping_a_nonfinite_step_is_applied_but_counted():
    step = one_device(skip_nonfinite=False)
    state, _ = step(step.init(linear(), key=KEY), points() | {"y": np.full(16, np.nan, "f4")})
    assert np.isnan(state.model.weight).all()
    assert (state.skipped, state.nonfinite) == (0, 1)


@pytest.mark.parametrize("ema", [0.75, lambda updates: updates / (updates + 1)])
def test_the_ema_follows_its_recurrence_over_applied_updates(ema):
    step = one_device(ema=ema)
    state = step.init(linear(), key=KEY)
    average = np.asarray(linear().weight)
    for updates in range(4):
        state, _ = step(state, points() | {"y": np.full(16, np.nan, "f4")})
        state, _ = step(state, points())
        decay = ema(updates) if callable(ema) else ema
        average = decay * average + (1 - decay) * np.asarray(state.model.weight)
    np.testing.assert_allclose(state.inference_model().weight, average, atol=1e-6)
    assert_identical(state.inference_model(ema=False), state.model)


def test_averaged_weights_are_evaluated_with_averaged_layer_state():
    def loss_fn(model, batch, key, state):
        moved = {"level": state["level"] + 2, "count": state["count"] + 1}
        return models.squared_error(model, batch, key), {"level": state["level"]}, moved

    step = one_device(loss_fn, ema=0.6)
    state = step.init(linear(), key=KEY, model_state={"level": 0.0, "count": 0})
    for _ in range(3):
        state, _ = step(state, points())
    levels = [
        et.evaluate(step, state, et.Loader(points(), 16), ema=x)["level"] for x in (True, False)
    ]
    assert levels == pytest.approx([0.6 * (2 + 4) / 2 + 0.4 * 6, 6])
    assert state.inference_state()["count"] == 3


def test_skipping_needs_no_second_copy_of_the_optimisers_state():
    step, model = (
        one_device(optimizer=optax.adam(0.1), donate=True),
        models.build(eqx.nn.MLP, 3, "scalar", 256, 4),
    )
    memory = step.lower(step.init(model, key=KEY), points()).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.3 * 4 * models.count_parameters(model)


def test_no_kernel_of_the_guard_grows_with_the_depth():
    """XLA's time for one kernel grows much faster than its size."""

    def widest_kernel(depth):
        step = one_device(lambda model, x, key: sum(w @ w for w in model), optax.adam(0.1))
        state = step.init([np.ones(3, "f4")] * depth, key=KEY)
        kernels = re.findall(r" fusion\((.*?)\), kind", step.lower(state, None).compile().as_text())
        # The loss itself adds one scalar for each layer.
        return max(len(operands.split(",")) for operands in kernels) - depth

    assert widest_kernel(48) <= widest_kernel(16)


def test_the_ema_of_bfloat16_weights_still_moves():
    def loss_fn(model, batch, key, *, context):
        return models.squared_error(model, context.cast(batch), key)

    step = one_device(loss_fn, precision="p=bf16,c=bf16", ema=0.9999)
    first = step.init(linear(), key=KEY)
    state, _ = step(first, points())
    assert (state.ema_model.weight != first.ema_model.weight).all()
    assert state.inference_model().weight.dtype == state.model.weight.dtype == jnp.bfloat16


def masked_decay():
    mask = jax.tree.map(lambda x: x.ndim > 1, eqx.filter(models.mlp(), eqx.is_array))
    assert callable(mask)
    return optax.adamw(0.01, weight_decay=0.5, mask=mask)


def on_plateau():
    return optax.chain(optax.sgd(0.05), optax.contrib.reduce_on_plateau(patience=1, rtol=0.9))


def schedule_free():
    return optax.contrib.schedule_free_adamw(0.01)


def multi_steps():
    return optax.MultiSteps(optax.adam(0.01), 2)


@pytest.mark.parametrize("make", [masked_decay, on_plateau, schedule_free, multi_steps])
def test_optimisers_that_need_more_than_gradients_match_optax(make):
    optimizer = optax.with_extra_args_support(make())
    step = one_device(optimizer=make())
    state, (params, rest) = (
        step.init(models.mlp(), key=KEY),
        eqx.partition(models.mlp(), eqx.is_array),
    )

    @jax.jit
    def update(params, opt_state):
        model = eqx.combine(params, rest)
        loss, grads = eqx.filter_value_and_grad(models.squared_error)(model, points(), KEY)
        updates, opt_state = optimizer.update(grads, opt_state, params, value=loss)
        return optax.apply_updates(params, updates), opt_state

    opt_state = optimizer.init(params)
    for _ in range(5):
        state, _ = step(state, points())
        params, opt_state = update(params, opt_state)
    assert_close((state.model, state.opt_state), (params, opt_state))
    if isinstance(opt_state, optax.contrib.ScheduleFreeState):
        averaged = optax.contrib.schedule_free_eval_params(opt_state, params)
        assert_close(state.inference_model(), averaged)
