"""Neither the layout nor accumulation changes the result."""

import functools
import sys

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

if __name__ == "__main__":
    from tests.processes import join_pair

    join_pair(*sys.argv[2:])

import eqtrain as et
from tests import models, processes
from tests.models import KEY, RUN_KEY, assert_close

OPTIMIZERS = {"sgd": (optax.sgd(0.1), 1, 1e-5), "adam": (optax.adam(1e-2), 20, 1e-4)}
CASES = [("conv", 1), ("tokens", 1), ("tokens", 4)]
RULES = {
    "conv": {"conv.weight": P("model"), "head.weight": P(None, "model")},
    "tokens": {"up.*": P("model"), "down.weight": P(None, "model")},
}
LAYOUTS = {
    "1 device": lambda name: et.data_parallel(1),
    "8 devices": lambda name: et.data_parallel(8),
    "fsdp": lambda name: et.fsdp(min_size=16),
    "data x tensor": lambda name: et.Layout(jax.make_mesh((4, 2), ("data", "model")), RULES[name]),
}


def task(name):
    if name == "conv":
        return *models.conv_net(), models.conv_loss, et.Loader(models.pictures(64), 32)
    loader = et.Loader(models.sentences(64), 32, shuffle=False)
    return models.TokenModel(), None, models.token_loss, loader


@functools.cache
def plain_training(name, optimizer_name):
    """The same training as the Equinox tutorials would write it, on one device."""
    model, model_state, _, loader = task(name)
    optimizer, steps, _ = OPTIMIZERS[optimizer_name]

    def loss_fn(model, model_state, batch, key):
        if name == "conv":
            loss, _, model_state = models.conv_loss(model, batch, key, model_state)
            return loss, model_state
        totals = jax.vmap(functools.partial(models.token_total, model))
        return totals(batch, jax.random.split(key, 32)).sum() / batch["mask"].sum(), None

    @eqx.filter_jit
    def update(model, model_state, opt_state, batch, key):
        differentiate = eqx.filter_value_and_grad(loss_fn, has_aux=True)
        (loss, model_state), grads = differentiate(model, model_state, batch, key)
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(model, updates), model_state, opt_state, loss

    opt_state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []
    for n in range(steps):
        inputs = loader.batch(n), jax.random.fold_in(RUN_KEY, n)
        model, model_state, opt_state, loss = update(model, model_state, opt_state, *inputs)
        losses.append(loss)
    return model, model_state, np.array(losses)


def our_training(name, optimizer_name, layout, accumulate):
    model, model_state, loss_fn, loader = task(name)
    optimizer, steps, _ = OPTIMIZERS[optimizer_name]
    step = et.make_step(loss_fn, optimizer, layout=layout, accumulate=accumulate)
    losses = []
    for event in et.train(step, step.init(model, key=KEY, model_state=model_state), loader):
        losses.append(event.metrics["loss"])
        if event.step == steps:
            return event.state.model, event.state.model_state, np.array(losses)


@pytest.fixture(scope="module")
def from_two_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    processes.finish(*processes.start_pair(__file__, folder))
    return folder


@pytest.mark.parametrize("optimizer", ["sgd", pytest.param("adam", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "accumulate"), CASES)
@pytest.mark.parametrize("layout", [*LAYOUTS, pytest.param("2 processes", marks=pytest.mark.slow)])
def test_training_matches_a_plain_loop_on_one_device(request, layout, name, accumulate, optimizer):
    expected = plain_training(name, optimizer)
    if layout == "2 processes":
        folder = request.getfixturevalue("from_two_processes")
        actual = et.load_weights(folder / f"{name}{accumulate}{optimizer}.h5", expected)
    else:
        actual = our_training(name, optimizer, LAYOUTS[layout](name), accumulate)
    assert_close(actual, expected, OPTIMIZERS[optimizer][2])
    assert_close(actual[2], expected[2], 1e-5)


@pytest.mark.parametrize(("name", "accumulate"), CASES)
def test_the_data_parallel_step_gathers_nothing(name, accumulate):
    model, model_state, loss_fn, loader = task(name)
    step = et.make_step(loss_fn, optax.adam(1e-2), accumulate=accumulate)
    state = step.init(model, key=KEY, model_state=model_state)
    program = step.lower(state, loader.batch(0)).compile().as_text()
    assert "all-reduce" in program
    assert "all-gather" not in program
    assert "all-to-all" not in program


if __name__ == "__main__":
    for name, accumulate in CASES:
        for optimizer, layout in [("sgd", et.data_parallel()), ("adam", et.fsdp(min_size=16))]:
            result = our_training(name, optimizer, layout, accumulate)
            et.save_weights(f"{sys.argv[1]}/{name}{accumulate}{optimizer}.h5", result)
