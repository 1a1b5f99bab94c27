"""Flax NNX modules. `nox -s peers` runs this."""

import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, assert_close

nnx = pytest.importorskip("flax.nnx")
X = np.random.default_rng(0).normal(3, 1, (16, 4)).astype("f4")


def build():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers)


def squares(model, x, key=None):
    return (model(x) ** 2).mean()


def test_a_module_that_changes_itself_is_refused_and_one_that_does_not_trains():
    step = et.make_step(squares, optax.sgd(0.1))
    with pytest.raises(et.InputError, match=r"nnx\.split"):
        step.init(build(), key=KEY)
    layer = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
    assert_close(step.gradients(step.init(layer, key=KEY), X), nnx.grad(squares)(layer, X))


def test_the_recipe_of_the_refusal_trains_as_nnx_does():
    model = build()
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss_fn(params, x, key, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return squares(model, x), {}, nnx.split(model, nnx.Param, ...)[2]

    step = et.make_step(loss_fn, optax.sgd(0.1))
    state = step.init(params, key=KEY, model_state=rest)
    state = et.fit(step, state, [X] * 3, et.FitConfig(3, quiet=True)).state

    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(squares)(model, X))
    assert_close((state.model, state.model_state), nnx.split(model, nnx.Param, ...)[1:])
