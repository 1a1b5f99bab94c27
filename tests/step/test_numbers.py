"""Numbers that could be wrong without an error, and the warnings about those that may be."""

import contextlib
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, assert_close, linear, one_device, points


@contextlib.contextmanager
def warns_once(match):
    with pytest.warns(et.EqtrainWarning, match=match) as caught:
        warnings.simplefilter("always")
        yield
    assert len(caught) == 1


def gated_loss(gate, batch, key):
    weights = jax.jit(jax.nn.sigmoid)(batch["x"] @ gate)
    return et.Mean((weights * batch["y"] ** 2).sum(), weights.sum()) + 0.1 * (gate**2).sum()


@pytest.mark.parametrize(
    ("options", "jit"),
    [
        ({"layout": et.data_parallel(1)}, True),
        pytest.param({"layout": et.data_parallel(1)}, False, marks=pytest.mark.slow),
        ({"layout": et.data_parallel(2), "loss_scale": 8.0}, True),
    ],
)
def test_a_count_that_depends_on_the_weights_is_differentiated_exactly(options, jit):
    gate, batch = np.array([0.5, -1, 2], "f4"), points()
    step = et.make_step(gated_loss, optax.sgd(0.1), accumulate=4, **options)
    state = step.init(gate, key=KEY)
    with jax.disable_jit(not jit):
        grads = step.gradients(state, batch)
    weights, errors = 1 / (1 + np.exp(-batch["x"] @ gate)), batch["y"] ** 2
    centred = errors - weights @ errors / weights.sum()
    assert_close(
        grads, (weights * (1 - weights) * centred) @ batch["x"] / weights.sum() + 0.2 * gate
    )


def test_a_count_that_gets_no_gradient_costs_no_second_pass():
    def loss_fn(gate, batch, key):
        chosen = (batch["x"] @ gate > 0).astype("f4")
        return et.Mean((chosen * (batch["x"] @ gate)).sum(), chosen.sum())

    def loops(loss_fn):
        step = one_device(loss_fn, accumulate=4)
        return step.lower(step.init(jnp.ones(3), key=KEY), points()).as_text().count(".while")

    assert loops(loss_fn) == loops(gated_loss) - 1


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_gradient_whose_square_overflows_is_finite(monkeypatch, platform):
    monkeypatch.setattr(et.Layout, "platform", property(lambda layout: platform))
    step = one_device(lambda m, x, key: m["a"] * x[0] + m["b"][0] @ x[1:], optax.sgd(1e-30))
    first = step.init({"a": jnp.zeros(()), "b": jnp.zeros((1, 2))}, key=KEY)
    for size in 1e-10, 1e19, 1e37:
        state, metrics = step(first, np.array([3, 4, 12], "f4") * size)
        assert (metrics["grad_norm"], state.skipped) == (pytest.approx(13 * size, rel=1e-6), 0)
    assert state.model["a"] == pytest.approx(-3e7)
    for bad in np.inf, np.nan:
        assert step(first, np.array([3, bad, 1e30], "f4"))[0].nonfinite == 1


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_an_example_draws_from_its_own_key_of_any_kind(kind):
    draw, x = et.per_example(lambda m, x, key: m * x * jax.random.normal(key)), np.arange(8.0)
    steps = [one_device(draw, accumulate=count) for count in (1, 4)]
    state = steps[0].init(jnp.ones(()), key=jax.random.key(0, impl=kind))
    assert_close(*(step.gradients(state, x) for step in steps))
    drawn = [et.predict(steps[0], state, et.Loader(np.ones(8), size), draw) for size in (8, 2)]
    assert_close(*drawn)
    assert len(set(drawn[0])) == 8


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_a_member_draws_as_a_separate_run_does_with_keys_of_any_kind(kind):
    step = one_device(lambda w, x, key: w * jax.random.normal(key))
    members, key = et.ensemble(step, 2), jax.random.key(0, impl=kind)
    together, _ = members(members.init_from(jax.random.normal, key=key), None)
    for index, own in enumerate(jax.random.split(key)):
        alone, _ = step(step.init_from(jax.random.normal, key=own), None)
        assert_close(et.member(together, index).inference_model(), alone.model)


def test_each_of_several_learning_rates_is_reported():
    sgd, adam = map(optax.inject_hyperparams, (optax.sgd, optax.adam))
    optimizer = optax.partition({"fast": sgd(0.5), "slow": adam(0.25)}, {"a": "fast", "b": "slow"})
    step = one_device(lambda model, batch, key: model["a"] * model["b"], optimizer)
    _, metrics = step(step.init({"a": jnp.ones(()), "b": jnp.ones(())}, key=KEY), None)
    rates = {name: x for name, x in metrics.items() if "learning_rate" in name}
    assert rates == {"learning_rate/fast": 0.5, "learning_rate/slow": 0.25}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_trained_weights_have_room_for_small_updates_unless_the_policy_says_otherwise(dtype):
    half = dict.fromkeys("ab", jnp.ones((), dtype))
    step = one_device(lambda w, x, key: w["a"] * x.mean(), optax.sgd(2.0**-14), freeze=["b"])
    model = step(step.init(half, key=KEY), np.ones(4))[0].model
    assert (model["a"], model["b"].dtype) == (1 - 2.0**-14, dtype)
    assert one_device().adopt(step.init(half, key=KEY)).model["b"].dtype == "float32"
    assert one_device(precision=f"p={dtype}").init(half, key=KEY).model["a"].dtype == dtype
    assert et.for_inference(half)[1].model["a"].dtype == dtype


def dropping_loss(model, batch, key):
    return jax.vmap(lambda x: model(x, key=key))(batch["x"]).mean()


def block(*, p=0.5, inference=True):
    layer = models.build(eqx.nn.Linear, 3, 3)
    return eqx.nn.Sequential([layer, eqx.nn.Dropout(p, inference=inference)])


def test_training_with_all_dropout_off_is_pointed_out():
    step = one_device(dropping_loss)
    state = step.init(eqx.nn.Sequential([block(), block(p=0, inference=False)]), key=KEY)
    et.evaluate(step, state, et.Loader(points(), 16))
    with warns_once(r"inference mode \(layers.0.layers.1\)"):
        step.lower(state, points())
        step.gradients(state, points())


def test_dropout_that_is_off_on_purpose_is_not():
    def turning_it_on(model, batch, key):
        return dropping_loss(eqx.nn.inference_mode(model, False), batch, key)

    for step, layers in [
        (one_device(dropping_loss), [block(p=0)]),
        (one_device(dropping_loss), [block(), block(inference=False)]),
        (one_device(dropping_loss, trainable=["layers.1"]), [block(), linear()]),
        (one_device(turning_it_on), [block()]),
    ]:
        step.lower(step.init(eqx.nn.Sequential(layers), key=KEY), points())


@pytest.mark.parametrize(
    ("model", "x"),
    [(models.mlp(), np.ones((16, 3))), (models.build(eqx.nn.Conv1d, 2, 2, 1), np.ones((16, 2, 4)))],
)
def test_a_forgotten_vmap_gets_a_hint(model, x):
    def notes(loss_fn, x):
        step = one_device(loss_fn)
        with pytest.raises((TypeError, ValueError)) as caught:
            step(step.init(model, key=KEY), x)
        return "".join(getattr(caught.value, "__notes__", ()))

    assert "jax.vmap(model)" in notes(lambda model, x, key: model(x).mean(), x)
    misshapen = np.ones((16, 16, *x.shape[2:]))
    assert "vmap(model)" not in notes(lambda model, x, key: jax.vmap(model)(x).mean(), misshapen)


@et.per_example
def strict_loss(model, example, key, level, *, context):
    x = context.cast(example["x"]).astype(model.weight.dtype)
    error = (model(x) - context.ema_model(x)).astype("f4") - example["y"]
    count, hits = jnp.int32(2), (example["y"] > 0).astype("i4")
    metrics = {
        "positive": et.Sum(example["y"] > 0),
        "classes": et.Mean(example["x"], hits, jnp.mean),
        "need": et.Demand(hits, 4),
    }
    return et.Mean(error**2, count) / count + et.Mean(abs(error), 1.0), metrics, level


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optax.adam(0.1), {"precision": "p=bf16,c=bf16", "accumulate": 2}),
        pytest.param(
            et.OptimizerConfig(learning_rate=0.1, clip_norm=1).build(10),
            {"precision": "f16", "accumulate": 2, "layout": et.fsdp(2, min_size=1)},
            marks=pytest.mark.slow,
        ),
        pytest.param(optax.lbfgs(), {}, marks=pytest.mark.slow),
        pytest.param(optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), {}, marks=pytest.mark.slow),
        pytest.param(optax.contrib.schedule_free_sgd(0.1), {}, marks=pytest.mark.slow),
    ],
)
def test_strict_promotion_changes_nothing(optimizer, options):
    def run():
        step = et.make_step(
            strict_loss, optimizer, ema=lambda n: n / (n + 1), per_layer_norms=True, **options
        )
        state = step.init(linear(), key=KEY, model_state=jnp.ones(2, jnp.bfloat16))
        state, metrics = step(state, points())
        measured = et.evaluate(step, state, et.Loader(points(), 16), ema=False)
        return state, metrics, np.array(measured["loss"])

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = run()
    models.assert_identical(strict, run())


def test_the_loss_stays_strict():
    step = one_device(lambda model, batch, key: (model * batch).mean())
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        step(step.init(jnp.ones(()), key=KEY), np.ones(2, "i4"))
