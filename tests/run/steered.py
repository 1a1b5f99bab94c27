"""A small regression, and the means to compare a steered run with a plain loop and with itself."""

import functools

import equinox as eqx
import jax
import optax

import eqtrain as et
from tests import models
from tests.run.job import read_csv

LOADER = et.Loader(models.points(32), 8)
VALID = et.Loader(models.points(8, seed=1), 8)


@functools.cache
def adam(rate=0.05, **options):
    optimizer = optax.inject_hyperparams(optax.adam)(learning_rate=rate)
    return models.one_device(optimizer=optimizer, **options)


def start(step):
    return step.init(models.mlp(), key=models.KEY)


def fit(run_dir=None, *, step=None, state=None, batches=LOADER, steps=8, config=None, **options):
    step = step or adam()
    config = {"log_every": 3, "eval_every": 2, "quiet": True} | (config or {})
    state = start(step) if state is None else state
    options.setdefault("valid", VALID)
    return et.fit(step, state, batches, et.FitConfig(steps, run_dir, **config), **options)


def plain_loop(model, optimizer, batches, opt_state=None, trainable=eqx.is_inexact_array):
    """The model and the optimiser's state after these batches, without eqtrain."""
    params, rest = eqx.partition(model, trainable)
    opt_state = optimizer.init(params) if opt_state is None else opt_state

    @jax.jit
    def update(params, opt_state, batch):
        grads = jax.grad(lambda x: models.squared_error(eqx.combine(x, rest), batch, None))(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return eqx.apply_updates(params, updates), opt_state

    for batch in batches:
        params, opt_state = update(params, opt_state, batch)
    return eqx.combine(params, rest), opt_state


def assert_pauses_change_nothing(tmp_path, run, pauses):
    """`run(run_dir, config)` must make all its callbacks anew, as another process would."""
    unbroken = run(tmp_path / "unbroken", {})
    for stop_at in (*pauses, None):
        resumed = run(tmp_path / "paused", {"stop_at": stop_at})
    assert_same_runs(resumed, unbroken)
    return resumed


def assert_same_runs(actual, expected):
    models.assert_identical(actual.state, expected.state)
    assert (actual.best_step, actual.best_score) == (expected.best_step, expected.best_score)
    for log in expected.run_dir.glob("[tv]*.csv"):
        assert read_csv(actual.run_dir / log.name) == read_csv(log)
