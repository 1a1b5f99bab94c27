"""`custom_step`: any pure function gets all that `fit` offers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import eqtrain as et
from eqtrain.step.state import run_key
from tests import models
from tests.models import KEY, assert_close, assert_identical, linear, points

ONE = et.data_parallel(1)
DATA = np.random.default_rng(0).normal(size=32).astype("f4")


def walk(carry, x, key):
    """A random walk that drifts towards the batch's mean."""
    error = x.mean() - carry["at"]
    carry["at"] += error / 2 + jax.random.normal(key) / 8  # In place, as under `jit`.
    return carry | {"count": carry["count"] + 1}, {"loss": error**2, "seen": et.Sum(len(x))}


def by_hand(steps, key=KEY):
    at, loader, key = 0.0, et.Loader(DATA, 8), run_key(key)
    for n in range(steps):
        at += (loader.batch(n).mean() - at) / 2 + jax.random.normal(jax.random.fold_in(key, n)) / 8
    return float(at)


def fit(step, steps=6, run_dir=None, given=(), **options):
    state = step.init({"at": 0.0, "count": 0, "name": "walk"}, key=KEY)
    config = et.FitConfig(steps, run_dir, log_every=4, eval_every=3, quiet=True, **options)
    return et.fit(step, state, et.Loader(DATA, 8), config, **dict(given))


@pytest.mark.parametrize(("devices", "fuse"), [(1, 1), (8, 1), (1, 4)])
def test_it_equals_a_plain_loop(devices, fuse):
    result = fit(et.custom_step(walk, layout=et.data_parallel(devices)), fuse=fuse)
    assert_close(result.state.model["at"], np.array(by_hand(6)))
    assert (result.state.model["count"], result.state.model["name"]) == (6, "walk")
    assert result.history["train"]["seen"].tolist() == [32, 16]


def test_it_resumes_bit_for_bit_and_notices_an_edit(tmp_path):
    step = et.custom_step(walk, layout=ONE, donate=True)

    def distance(carry, x, key):
        return {"loss": ((x - carry["at"]) ** 2).mean()}

    given = {"valid": et.Loader(DATA, 5), "valid_fn": distance}
    unbroken = fit(step, given=given)
    assert unbroken.valid["loss"] == pytest.approx(np.mean((DATA - by_hand(6)) ** 2), 1e-5)
    fit(step, 6, tmp_path, given, stop_at=5)
    resumed = fit(et.custom_step(walk, layout=ONE), 6, tmp_path, given)
    assert_identical(resumed.state, unbroken.state)
    np.testing.assert_equal(resumed.history, unbroken.history)
    with pytest.raises(et.InputError, match="edited"):
        fit(et.custom_step(lambda c, x, key: walk(c, 2 * x, key), layout=ONE), 7, tmp_path, given)


def test_the_members_of_an_ensemble_walk_alone():
    result = fit(et.ensemble(et.custom_step(walk, layout=ONE), 2))
    expected = [by_hand(6, key) for key in jax.random.split(KEY)]
    assert_close(result.state.model["at"], np.array(expected))


def test_it_can_be_planned():
    step = et.custom_step(walk, layout=ONE)
    plan = et.plan(step, lambda key: {"at": 0.0, "count": 0}, DATA)
    assert (plan.fits, plan.memory["weights"]) == (True, 8)


def twice(inner):
    def update(state, batch, key):
        state, metrics = jax.lax.scan(lambda state, _: inner(state, batch), state, length=2)
        return state, jax.tree.map(lambda rows: rows[-1], metrics)

    return update


@pytest.mark.parametrize("kind", ["one", "rules", "explicit", "set"])
def test_it_may_scan_another_step(kind):
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    layout = {
        "one": ONE,
        "rules": et.Layout(mesh, {"weight": P("model")}),
        "explicit": et.Layout(mesh, {"weight": P("model")}, explicit=True),
        "set": et.Layout(mesh),
    }[kind]

    def loss_fn(model, x, key):
        return ((x @ model["weight"].T - 1) ** 2).mean()

    inner, x = et.make_step(loss_fn, optax.adam(0.1), layout=layout, ema=0.5), points()["x"]
    step = et.custom_step(twice(inner), layout=layout)
    with jax.set_mesh(mesh if kind == "set" else None):
        model = {"weight": np.ones((2, 3), "f4")}
        first = expected = inner.init(model, key=KEY)
        for _ in range(4):
            expected, metrics = inner(expected, x)
        built = step.init_from(lambda key: inner.init(model, key=KEY), key=KEY)
        for state in step.init(first, key=KEY), built:
            result = et.fit(step, state, [x] * 2, et.FitConfig(2, log_every=1, quiet=True))
            assert_close(result.state.model, expected)
    assert result.train["loss"] == pytest.approx(float(metrics["loss"]), 1e-5)
    assert result.state.model.opt_state[0].mu["weight"].sharding == first.model["weight"].sharding


def test_a_rate_in_the_carry_can_be_swept_and_lowered():
    inner = models.one_device(optimizer=optax.inject_hyperparams(optax.sgd)(learning_rate=0.5))
    step = et.custom_step(lambda state, batch, key: inner(state, batch), layout=ONE)
    step = et.ensemble(step, 2, hyperparams={"learning_rate": [0.125, 0.25]})
    state = step.init(inner.init(linear(), key=KEY), key=KEY)
    given = {"valid": lambda state: {"loss": 1}, "callbacks": [et.ReduceOnPlateau("loss", 0.5, 1)]}
    config = et.FitConfig(3, eval_every=1, quiet=True)
    train = et.fit(step, state, [points()] * 3, config, **given).train
    assert (train["learning_rate/0"], train["learning_rate/1"]) == (0.0625, 0.125)


def test_a_carry_that_is_not_finite_is_skipped_and_then_explained():
    step = et.custom_step(lambda c, x, key: ({"low": c["low"], "a": c["a"] / x[0]}, {}), layout=ONE)
    first = step.init({"a": 1.0, "low": jnp.inf}, key=KEY)
    state, metrics = step(first, np.zeros(1))
    assert (metrics["skipped"], state.step, state.nonfinite, state.model["a"]) == (True, 1, 1, 1)
    assert step(state, np.full(1, 2.0))[0].model["a"] == 0.5
    with pytest.raises(et.NonFiniteError, match=r"At step 3 the carry went bad first, in a\."):
        list(et.train(step, first, [np.ones(1)] + [np.zeros(1)] * 9, max_nonfinite=2))


@pytest.mark.parametrize("passes_metrics_on", [False, True])
def test_an_inner_step_that_is_not_finite_is_counted_and_goes_on(passes_metrics_on):
    inner = models.one_device(lambda weight, x, key: (weight * x).sum())

    def update(carry, x, key):
        state, metrics = inner(carry["learner"], x)
        return {"learner": state}, metrics if passes_metrics_on else {"loss": x[0]}

    step, good, bad = et.custom_step(update, layout=ONE), np.ones(1), np.full(1, np.nan)
    state = step.init({"learner": inner.init(jnp.ones(()), key=KEY)}, key=KEY)
    result = et.fit(step, state, [good, bad, good], et.FitConfig(3, quiet=True))
    assert (result.train["skipped"], result.state.model["learner"].step) == (1, 3)
    assert result.train["loss"] == pytest.approx(0.95 if passes_metrics_on else 1)
    with pytest.raises(et.NonFiniteError, match="2 steps in a row"):
        list(et.train(step, state, [bad] * 5, max_nonfinite=2))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda c, x, key: c, r"return \(carry, metrics\)"),
        (lambda c, x, key: (c + 0.5, {}), r"carry: int32\[\] would become float32"),
        (lambda c, x, key: ([c], {}), "same structure"),
        (lambda c, x, key: (c, {"all": jnp.ones(2)}), "must be a scalar"),
    ],
)
def test_a_wrong_update_is_explained(update, message):
    step = et.custom_step(update, layout=ONE)
    with pytest.raises(et.InputError, match=message):
        step(step.init(0, key=KEY), None)
