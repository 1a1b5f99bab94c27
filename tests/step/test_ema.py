"""`context.ema_model`, and which steps the EMA counts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, assert_close, linear, one_device, points


def bootstrapped(model, target, batch):
    aim = batch["y"] + 0.5 * jax.vmap(target)(batch["x"][:, ::-1])
    return ((jax.vmap(model)(batch["x"]) - aim) ** 2).mean()


def target_loss(model, batch, key, *, context):
    # The context stays a pytree of arrays, although the model holds functions.
    loss = jax.jit(lambda context: bootstrapped(model, context.ema_model, batch))
    return loss(context)


@pytest.mark.parametrize("options", [{}, {"accumulate": 4, "layout": et.fsdp(2, min_size=1)}])
def test_a_target_network_equals_a_plain_loop(options):
    step = et.make_step(target_loss, optax.sgd(0.1), ema=0.75, **options)
    state = step.init(models.mlp(), key=KEY)
    params, rest = eqx.partition(models.mlp(), eqx.is_array)
    target, gradient = params, eqx.filter_jit(eqx.filter_grad(bootstrapped))
    for n in range(3):
        state, _ = step(state, points(seed=n))
        grads = gradient(eqx.combine(params, rest), eqx.combine(target, rest), points(seed=n))
        params = jax.tree.map(lambda p, g: np.asarray(p) - 0.1 * np.asarray(g), params, grads)
        target = jax.tree.map(lambda t, p: 0.75 * np.asarray(t) + 0.25 * p, target, params)
    assert_close((state.model, state.ema_model), (params, target))
    measured = et.evaluate(step, state, et.Loader(points(), 16), ema=False)
    assert_close(np.array(measured["loss"]), bootstrapped(state.model, state.ema_model, points()))


def test_it_is_cast_like_the_model_and_is_in_its_mode():
    seen = []

    def loss_fn(model, batch, key, *, context):
        assert eqx.tree_equal(
            *(eqx.filter_eval_shape(lambda m=m: m) for m in (model, context.ema_model))
        )
        seen.append((context.ema_model[0].weight.dtype, context.ema_model[1].inference))
        return jax.vmap(model[0])(context.cast(batch["x"]))

    step = one_device(
        lambda *x, context: loss_fn(*x, context=context).mean(), ema=0.9, precision="bf16"
    )
    state = step.init((linear(), eqx.nn.Dropout()), key=KEY)
    step.lower(state, points())
    et.predict(step, state, et.Loader(points(), 16), loss_fn)
    assert seen == [(jnp.bfloat16, False), (jnp.bfloat16, True)]


def test_reading_it_without_an_ema_names_the_option():
    step = one_device(target_loss)
    with pytest.raises(et.InputError, match=r"ema=0\.99"):
        step(step.init(linear(), key=KEY), points())


def every_third():
    return optax.MultiSteps(optax.sgd(0.1), 3).gradient_transformation()


@pytest.mark.parametrize(
    ("optimizer", "periods"),
    [
        (every_third(), {"a": 3, "b": 3}),
        (optax.MultiSteps(every_third(), 2), {"a": 6, "b": 6}),
        (optax.chain(optax.sgd(0.1), optax.apply_every(3)), {"a": 3, "b": 3}),
        (
            optax.partition({0: every_third(), 1: optax.sgd(0.1)}, {"a": 0, "b": 1}),
            {"a": 3, "b": 1},
        ),
    ],
)
def test_the_ema_counts_real_updates_only(optimizer, periods):
    def loss_fn(model, batch, key, level):
        return model["a"] ** 2 + model["b"] ** 2, {}, level + 1

    # With this decay, the EMA is the plain mean of what it has seen.
    step = one_device(loss_fn, optimizer, ema=lambda count: count / (count + 1))
    state = step.init({"a": jnp.ones(()), "b": jnp.ones(())}, key=KEY, model_state=0.0)
    history = []
    for _ in range(13):
        state, _ = step(state, None)
        history.append(state.model | {"level": state.model_state})
    averages = state.ema_model | {"level": state.ema_state}
    for name, period in (periods | {"level": periods["a"]}).items():
        expected = np.mean([seen[name] for seen in history[period - 1 :: period]])
        np.testing.assert_allclose(averages[name], expected, rtol=1e-5)


def donating_jit(step):
    return jax.jit(step, donate_argnums=0)


def donating_filter_jit(step):
    swapped = eqx.filter_jit(lambda batch, state: step(state, batch), donate="all-except-first")
    return lambda state, batch: swapped(batch, state)


def scaled_loss(model, batch, key, *, context):
    return model["trained"] ** 2 * context.ema_model["frozen"] * model["integer"] * batch.mean()


def partly_averaged(**options):
    step = et.make_step(scaled_loss, optax.sgd(0.1), ema=0.75, freeze=["frozen"], **options)
    model = {"trained": jnp.ones(()), "frozen": jnp.float32(0.5), "integer": jnp.int32(2)}
    return step, step.init(model, key=KEY)


def assert_averaged_twice(state):
    # Each update multiplies the weight by 0.8, so the EMA goes from 1 to 0.95 and then to 0.8725.
    np.testing.assert_allclose(state.ema_model["trained"], 0.8725, rtol=1e-6)
    assert (state.ema_model["frozen"], state.ema_model["integer"]) == (0.5, 2)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("wrap", [donating_jit, donating_filter_jit])
def test_the_users_own_jit_can_donate_a_state_whose_ema_shares_arrays(wrap, devices):
    step, first = partly_averaged(layout=et.data_parallel(devices))
    assert first.ema_model["frozen"] is first.model["frozen"]
    state, own_step = first, wrap(step)
    for batch in (np.ones(2, "f4"), np.full(2, np.nan, "f4"), np.ones(2, "f4")):
        state, _ = own_step(state, batch)
    assert first.model["trained"].is_deleted()
    assert_averaged_twice(state)


def test_a_copy_of_such_a_state_can_be_donated_to_a_scan():
    step, state = partly_averaged(layout=et.data_parallel(1))
    state = jax.tree.map(lambda x: x.copy() if eqx.is_array(x) else x, state)
    own_steps = donating_jit(lambda state, batches: jax.lax.scan(step, state, batches))
    assert_averaged_twice(own_steps(state, np.ones((2, 2), "f4"))[0])
