import dataclasses
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import (
    KEY,
    RUN_KEY,
    assert_close,
    assert_identical,
    linear,
    mlp,
    one_device,
    points,
)


def test_a_step_is_the_closed_form_update():
    model, batch = linear(), points()
    step = et.make_step(models.squared_error, optax.sgd(0.1))
    state, metrics = step(step.init(model, key=KEY), batch)

    weight, bias = np.asarray(model.weight[0], "f8"), float(model.bias[0])
    residual = batch["x"] @ weight + bias - batch["y"]
    grads = 2 * residual @ batch["x"] / 16, 2 * residual.mean()
    np.testing.assert_allclose(state.model.weight[0], weight - 0.1 * grads[0], atol=1e-6)
    np.testing.assert_allclose(state.model.bias[0], bias - 0.1 * grads[1], atol=1e-6)
    assert float(metrics["loss"]) == pytest.approx(np.mean(residual**2), rel=1e-5)
    assert float(metrics["grad_norm"]) == pytest.approx(np.linalg.norm(np.append(*grads)), rel=1e-5)
    assert (int(state.step), bool(metrics["skipped"])) == (1, False)


def test_gradients_are_those_of_the_loss_and_change_nothing():
    step = et.make_step(models.squared_error, optax.sgd(0.1), loss_scale=1024, donate=True)
    state = step.init(mlp(), key=KEY)
    expected = eqx.filter_grad(models.squared_error)(mlp(), points(), KEY)
    assert_close(step.gradients(state, points()), expected)
    assert_identical(state.model, mlp())


def test_the_step_is_pure():
    step = one_device()
    state = step.init(linear(), key=KEY)
    assert_identical(step(state, points()), step(state, points()))
    assert_identical(state.model, linear())


def test_the_state_that_was_just_returned_is_not_kept_alive():
    step = one_device()
    state = step.init(linear(), key=KEY)
    after, _ = step(state, points())
    weight = weakref.ref(after.model.weight)
    del after
    assert weight() is None


@pytest.mark.parametrize("kind", [list, dict])
def test_a_change_in_place_to_the_state_that_was_just_returned_counts(kind):
    step = one_device(lambda model, batch, key: model[0][0] ** 2)
    inner = [jnp.ones(())] if kind is list else {0: jnp.ones(())}
    state, _ = step(step.init((inner,), key=KEY), None)
    state.model[0][0] = np.float32(10)
    assert step(state, None)[0].model[0][0] == pytest.approx(10 - 0.1 * 2 * 10)


@pytest.mark.parametrize("devices", [1, 8])
def test_donating_hands_the_state_over_but_never_the_callers_model(devices):
    shared = jnp.ones(3)
    model = {"a": shared, "b": shared}

    def loss_fn(model, batch, key):
        return jnp.mean((batch["x"] @ (model["a"] + model["b"])) ** 2)

    layout, optimizer = et.data_parallel(devices), optax.contrib.schedule_free_sgd(0.1)
    step = et.make_step(loss_fn, optimizer, layout=layout, ema=0.9, donate=True)
    first = step.init(model, key=KEY)
    second, _ = step(first, points())
    assert first.model["a"].is_deleted()
    third, _ = step(dataclasses.replace(second, ema_model=second.model), points())
    assert int(third.step) == 2
    np.testing.assert_array_equal(shared, 1)


def test_the_step_works_under_the_callers_jit_and_scan():
    step = et.make_step(models.squared_error, optax.sgd(0.1))
    state = step.init(linear(), key=KEY)
    once, _ = step(state, points())
    assert_close(eqx.filter_jit(step)(state, points())[0], once)
    twice, _ = jax.lax.scan(step, state, jax.tree.map(lambda x: np.stack([x, x]), points()))
    assert_close(twice, step(once, points())[0])


def test_each_step_has_its_own_key_and_context():
    def loss_fn(model, batch, key, *, context):
        draws = {"own": jax.random.uniform(key), "shared": jax.random.uniform(context.key)}
        seen = {"step": context.step, "training": context.training}
        return models.squared_error(model, batch, key), draws | seen

    step = one_device(loss_fn)
    state = step.init(linear(), key=KEY)
    shared = set()
    for n in range(3):
        state, metrics = step(state, points())
        assert metrics["own"] == jax.random.uniform(jax.random.fold_in(RUN_KEY, n))
        assert (metrics["step"], metrics["training"]) == (n, 1)
        shared |= {float(metrics["shared"]), float(metrics["own"])}
    assert len(shared) == 6
    assert et.evaluate(step, state, et.Loader(points(), 16))["training"] == 0


@pytest.mark.parametrize("how", ["trainable", "freeze"])
def test_frozen_leaves_get_no_update_no_decay_and_no_state(how):
    model = mlp()
    spec = eqx.tree_at(lambda m: m.layers[0], jax.tree.map(lambda _: True, model), False)
    options = {"trainable": spec} if how == "trainable" else {"freeze": ["layers.0"]}
    step = one_device(optimizer=optax.adamw(0.01, weight_decay=0.5), ema=0.9, **options)
    config = et.FitConfig(100, quiet=True)
    state = et.fit(step, step.init(model, key=KEY), et.Loader(points(), 16), config).state
    assert_identical(state.model.layers[0], model.layers[0])
    assert_identical(state.ema_model.layers[0], model.layers[0])
    assert not jax.tree.leaves(state.opt_state[0].mu.layers[0])
    assert not np.allclose(state.model.layers[1].weight, model.layers[1].weight)


def test_a_layer_in_inference_mode_keeps_its_statistics():
    model, model_state = models.conv_net()
    step = one_device(models.conv_loss)
    state, _ = step(step.init(model, key=KEY, model_state=model_state), models.pictures())
    frozen = eqx.tree_at(lambda m: m.norm, state.model, replace_fn=eqx.nn.inference_mode)
    later, _ = step(step.init(frozen, key=KEY, model_state=state.model_state), models.pictures())
    assert_identical(later.model_state, state.model_state)
    assert not np.allclose(later.model.conv.weight, state.model.conv.weight)


def test_init_from_is_init_with_the_model_born_sharded():
    def build(key):
        return eqx.nn.Linear(64, 32, key=key)

    step = et.make_step(models.squared_error, optax.adam(0.1), layout=et.fsdp(), ema=0.9)
    born = step.init_from(build, key=KEY)
    assert_close(born, step.init(build(KEY), key=KEY), 1e-7)
    for weight in (born.model.weight, born.ema_model.weight, born.opt_state[0].nu.weight):
        assert weight.addressable_shards[0].data.shape == (32, 8)


def test_init_from_takes_a_model_with_layer_state():
    state = one_device(models.conv_loss).init_from(lambda key: models.conv_net(), key=KEY)
    assert_identical((state.model, state.model_state), models.conv_net())


def test_init_can_be_traced_for_an_outline_or_an_ensemble():
    step = one_device()
    outline = eqx.filter_eval_shape(step.init, linear(), key=KEY)
    assert outline.model.weight == jax.ShapeDtypeStruct((1, 3), "f4")
    states = eqx.filter_vmap(lambda key: step.init(linear(), key=key))(jax.random.split(KEY))
    assert states.model.weight.shape == (2, 1, 3)


def test_options_may_be_numpy_scalars():
    options = {"accumulate": np.int64(2), "ema": np.float32(0.5), "loss_scale": np.float32(8)}
    layout = et.data_parallel(np.int64(1))
    step = et.make_step(
        models.squared_error, optax.sgd(0.1), layout=layout, precision=jnp.float32, **options
    )
    states = [s(s.init(linear(), key=KEY), points())[0] for s in (step, one_device())]
    assert_close(states[0].model, states[1].model)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_layer_state_may_be_any_pytree(tmp_path, accumulate):
    def loss_fn(model, batch, key, state, context=None):
        loss = (
            models.squared_error(model, batch, key) + jax.vmap(state["teacher"])(batch["x"]).mean()
        )
        return loss, {}, state | {"calls": state["calls"] + 1, "at": context.step + 0.5}

    step = one_device(loss_fn, accumulate=accumulate)
    first = step.init(linear(), key=KEY, model_state={"teacher": mlp(), "calls": 0, "at": 0.0})
    loader = et.Loader(points(), 16)
    state = et.fit(step, first, loader, et.FitConfig(2, tmp_path, quiet=True)).state
    assert (state.model_state["calls"], state.model_state["at"]) == (2 * accumulate, 1.5)
    for like in (state.model, (state.model, state.model_state)):
        assert_identical(et.load_weights(tmp_path / "model.h5", like), like)
    for tail in (lambda x, state: x, lambda x, state: state):
        rows = et.predict(
            step, state, loader, lambda m, b, k, s, f=tail: (b["x"], b["y"], f(b["x"], s))
        )
        assert len(rows) == (3 if tail(True, False) else 2)
    with pytest.raises(et.InputError, match=r"model_state\.at is int32.*Start it as a float"):
        step(step.init(linear(), key=KEY, model_state=first.model_state | {"at": 0}), points())


def test_an_old_style_key_is_accepted():
    assert_identical(one_device().init(linear(), key=jax.random.PRNGKey(0)).key, RUN_KEY)


def test_layer_norms_are_reported_on_request():
    step = one_device(per_layer_norms=True)
    state = step.init(mlp(), key=KEY)
    _, metrics = step(state, points())
    for name, tree in [("grad_norm", step.gradients(state, points())), ("weight_norm", mlp())]:
        expected = np.linalg.norm(np.append(tree.layers[1].weight, tree.layers[1].bias))
        assert float(metrics[f"{name}/layers.1"]) == pytest.approx(expected, rel=1e-5)


def returning(make):
    return lambda model, batch, key: make(jax.vmap(model)(batch["x"]))


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (returning(lambda y: y), r"loss must be a scalar, but has the shape \(16,\)"),
        (returning(lambda y: None), "loss must be a scalar, but is None"),
        (returning(lambda y: et.Mean(y, 3)), r"its Mean holds the shape \(16,\)"),
        (returning(lambda y: et.Sum(y.sum())), "Sum and `finish` are for metrics"),
        (returning(lambda y: (y.sum(), {"y": y})), "metric 'y' must be a scalar"),
        (returning(lambda y: (y.sum(), y)), "Metrics must be a dict"),
        (returning(lambda y: (y.sum(), {}, None)), "pass model_state to `init`"),
        (returning(lambda y: (y.sum(), {"grad_norm": 0.0})), "itself reports 'grad_norm'"),
        (et.per_example(lambda model, example, key: example["x"]), "loss must be a scalar"),
        (lambda model, batch: 0.0, r"cannot be called with \(model, batch, key\)"),
    ],
)
def test_a_malformed_loss_is_explained(loss_fn, message):
    step = one_device(loss_fn)
    with pytest.raises(et.InputError, match=message):
        step(step.init(linear(), key=KEY), points())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (points(20), "20 does not divide over 8 devices.* 16 or 24"),
        (points() | {"y": np.zeros(8)}, "batch.x has 16, batch.y has 8"),
        (points() | {"rate": np.float32(1)}, r"batch.rate is float32\[\]"),
        (points() | {"name": np.array(["a"] * 16)}, "batch.name has the type <U1"),
        ({}, "holds no arrays"),
    ],
)
def test_a_malformed_batch_is_explained(batch, message):
    step = et.make_step(models.squared_error, optax.sgd(0.1))
    with pytest.raises(et.InputError, match=message):
        step(step.init(linear(), key=KEY), batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate must be at least 1"),
        ({"ema": 1.5}, "ema is a decay"),
        ({"precision": "fp16"}, "Did you mean 'f16'"),
        ({"precision": "p=f32,x=f16"}, "unknown part 'x'"),
        ({"loss_scale": "dynamc"}, "Did you mean 'dynamic'"),
        ({"precision": "f16", "skip_nonfinite": False}, "needs skip_nonfinite=True"),
        ({"precision": "f64"}, "jax_enable_x64"),
        ({"trainable": False}, "selects no floating-point array"),
        ({"freeze": ["wieght"]}, "Did you mean 'weight'"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(et.InputError, match=message):
        one_device(**options).init(linear(), key=KEY)


def test_mixing_up_model_and_state_is_explained():
    with pytest.raises(et.InputError, match="Expected a TrainState, not a Linear"):
        one_device()(linear(), points())
    with pytest.raises(et.InputError, match="model_state=model_state"):
        one_device().init(models.conv_net(), key=KEY)
    model, model_state = models.conv_net()
    step = one_device(lambda *arguments: models.conv_loss(*arguments)[:2])
    with pytest.raises(et.InputError, match=r"must return \(loss, metrics, model_state\)"):
        step(step.init(model, key=KEY, model_state=model_state), models.pictures())
