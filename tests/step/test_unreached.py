"""An array that can get no gradient is left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, assert_close, assert_identical

MODEL = {name: np.full(3, 2, "f4") for name in ("weight", "table", "unused", "flat")}
MODEL["stack"] = {"weight": np.ones((2, 3), "f4"), "table": np.ones((2, 3), "f4")}
X = np.random.default_rng(0).normal(size=(8, 3)).astype("f4")


def loss_fn(model, x, key):
    def layer(x, own):
        return x * own["weight"] * jax.lax.stop_gradient(own["table"]), None

    x, _ = jax.lax.scan(layer, x * jax.lax.stop_gradient(model["table"]), model["stack"])
    # This gradient is 0 too, but only by its value. So the array decays, as it does in PyTorch.
    return ((x @ model["weight"]) ** 2).mean() + jax.nn.relu(-model["flat"]).sum()


def trained(optimizer, **options):
    step = et.make_step(loss_fn, optimizer, layout=et.data_parallel(2), **options)
    state = step.init(MODEL, key=KEY)
    for _ in range(3):
        state, _ = step(state, X)
    return state


def unreached(model):
    return model["table"], model["unused"], model["stack"]["table"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_weight_decay_passes_it_by_as_if_it_were_frozen(accumulate):
    adamw = optax.adamw(0.1, weight_decay=0.5)
    model = trained(adamw, accumulate=accumulate).model
    assert_identical(unreached(model), unreached(MODEL))
    assert_close(model, trained(adamw, freeze=["table", "unused"]).model)
    assert_close(model["flat"], np.full(3, 2 * 0.95**3))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(optax.adamw(0.1, weight_decay=0.5), 2, 0.5),
        optax.contrib.schedule_free_adamw(0.1, weight_decay=0.5),
    ],
    ids=["lookahead", "schedule-free"],
)
def test_so_do_the_weights_that_an_optimiser_keeps(optimizer):
    assert_close(unreached(trained(optimizer).inference_model()), unreached(MODEL), 1e-6)


def test_a_weight_may_be_named_like_the_optimisers_count():
    step = et.make_step(lambda model, x, key: model["weight"] ** 2, optax.adam(0.1))
    state = step.init({"count": jnp.ones(()), "weight": jnp.ones(())}, key=KEY)
    assert step(state, None)[0].opt_state[0].count == 1
