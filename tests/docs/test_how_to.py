"""Each how-to runs with nothing but the page's set-up, and does what its text says."""

import copy
import dataclasses
import json
import shlex
import signal
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import scipy.special

import eqtrain as et
from tests import models
from tests.docs import pages

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def set_up():
    return pages.run("how-to", "")


@pytest.fixture
def follow(set_up, request):
    """Runs the section that the test is named after."""
    (title,) = (x for x in pages.sections("how-to") if name_of_test(x) == request.node.name)
    fresh = set_up | {"rng": copy.deepcopy(set_up["rng"])}
    return lambda **names: pages.run("how-to", title, fresh | names)


def name_of_test(title):
    return "test_" + title.lower().replace("-", "_").replace(" ", "_")


def logits(model, x):
    first, last = jax.device_get([(layer.weight, layer.bias) for layer in model.layers])
    return np.maximum(x @ first[0].T + first[1], 0) @ last[0].T + last[1]


def losses(model, data):
    log_probabilities = scipy.special.log_softmax(logits(model, data["x"]), axis=1)
    return -log_probabilities[np.arange(len(data["x"])), data["label"]]


def balanced_accuracy(model, data):
    is_right = logits(model, data["x"]).argmax(1) == data["label"]
    return np.mean([is_right[data["label"] == n].mean() for n in (0, 1)])


def test_every_section_has_a_test(set_up):
    assert {name_of_test(title) for title in pages.sections("how-to") if title} <= globals().keys()
    assert set_up["valid"]["label"].mean() == pytest.approx(0.1, abs=0.02)


def test_use_a_target_network(follow):
    """A reward of 1 at every move, discounted by a half, is worth 2."""
    names = follow()
    assert logits(names["online"], names["x"]).mean() == pytest.approx(2, abs=0.15)

    step = names["copying_step"]
    state = step.init_from(names["build"], key=names["key"])
    target = state.model
    for event in et.train(step, state, et.Loader(names["moves"], 32)):
        if event.step == 100:
            target = event.state.model
        if event.step >= 99:
            bias = event.state.ema_model.layers[1].bias
            np.testing.assert_allclose(bias, target.layers[1].bias, atol=1e-6)
        if event.step == 101:
            break


def resumed(names, step, loader, stop_at, **options):
    """The section's run again, in two parts."""
    config = dataclasses.replace(names["config"], run_dir=Path("runs/again"))
    et.fit(step, names["start"], loader, dataclasses.replace(config, stop_at=stop_at), **options)
    return et.fit(step, names["start"], loader, config, **options).state


def test_truncate_backpropagation_through_time(follow):
    names = follow()
    step, loader, state = names["rnn_step"], names["chunk_loader"], names["result"].state
    models.assert_identical(resumed(names, step, loader, stop_at=13), state)

    @eqx.filter_jit
    def unroll(model, hidden, xs):
        outputs = []
        for x in xs.swapaxes(0, 1):
            hidden = jax.vmap(model["cell"])(x, hidden)
            outputs.append(jax.vmap(model["head"])(hidden))
        return jax.numpy.stack(outputs, 1), hidden

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def gradient(model, hidden, xs, ys):
        outputs, hidden = unroll(model, hidden, xs)
        return ((outputs - ys) ** 2).mean(), hidden

    # A plain loop over slices of the sequences, into the second epoch.
    xs, ys = (np.split(names[name], 10, axis=1) for name in ["signal", "echo"])
    model, optimizer, zeros = names["rnn"], names["optimizer"], np.zeros((16, 16), "float32")
    moments, hidden, ours = optimizer.init(model), zeros, names["start"]
    for n in range(12):
        gradients, hidden = gradient(model, hidden if n % 10 else zeros, xs[n % 10], ys[n % 10])
        updates, moments = optimizer.update(gradients, moments)
        model, (ours, _) = optax.apply_updates(model, updates), step(ours, loader.batch(n))
    np.testing.assert_allclose(ours.model_state, hidden, atol=1e-5)
    np.testing.assert_allclose(ours.model["cell"].weight_hh, model["cell"].weight_hh, atol=1e-5)

    # The first two targets of a chunk are inputs of the one before. A guess has an error of 1.
    outputs, _ = unroll(state.model, unroll(state.model, zeros, xs[0])[1], xs[1])
    assert np.mean((outputs - ys[1])[:, :2] ** 2) < 0.05


def test_train_a_flax_nnx_module(follow):
    pytest.importorskip("flax")
    names = follow()
    step, result, valid = names["nnx_step"], names["result"], names["valid"]
    again = resumed(names, step, names["loader"], stop_at=13, valid=names["valid_loader"])
    models.assert_identical(again, result.state)

    first, norm, _, dropout, last = names["trained"].layers
    assert dropout.rngs.count[...] == 60  # Each step has drawn a mask of its own.
    hidden = valid["x"] @ np.asarray(first.kernel[...]) + np.asarray(first.bias[...])
    mean, var, scale, bias = (
        np.asarray(x[...]) for x in [norm.mean, norm.var, norm.scale, norm.bias]
    )
    np.testing.assert_allclose(var, hidden.var(0), rtol=0.3)
    hidden = np.maximum((hidden - mean) / np.sqrt(var + norm.epsilon) * scale + bias, 0)
    scores = hidden @ np.asarray(last.kernel[...]) + np.asarray(last.bias[...])
    loss = -scipy.special.log_softmax(scores, axis=1)[np.arange(320), valid["label"]].mean()
    assert result.valid["loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < 0.25


def test_balance_rare_classes(follow):
    names = follow()
    result, train, valid = names["result"], names["train"], names["valid"]
    score = balanced_accuracy(result.state.model, valid)
    assert result.valid["balanced_accuracy"] == pytest.approx(score)
    plain = et.fit(names["step"], names["state"], names["loader"], et.FitConfig(60))
    assert score > balanced_accuracy(plain.state.model, valid) + 0.05

    each = losses(result.state.model, train)
    expected = np.mean([each[train["label"] == n].mean() for n in (0, 1)])
    weighted = et.evaluate(names["step"], result.state, names["loader"], names["weighted_loss"])
    assert weighted["loss"] == pytest.approx(expected, rel=1e-5)


def test_batch_sequences_of_different_lengths(follow):
    names = follow()
    loader, state = names["padded_loader"], names["result"].state
    assert {loader.batch(n)["mask"].shape[1] for n in range(16)} == {8, 16}
    tokens = jax.tree.map(lambda *x: np.concatenate(x), *names["sequences"])
    measured = et.evaluate(names["token_step"], state, loader)
    assert measured["loss"] == pytest.approx(losses(state.model, tokens).mean(), rel=1e-5)


def test_read_your_own_data(follow):
    names = follow()
    loader = names["file_loader"]
    noise = loader.batch(3)["x"] - names["x"][loader.indices(3)]
    assert noise.std() == pytest.approx(0.1, rel=0.3)
    np.testing.assert_array_equal(loader.batch(3)["x"], loader.batch(3)["x"])
    assert (loader.source.fingerprint, names["result"].step) == ("recordings-v1", 10)


def test_search_with_optuna(follow):
    trials = follow()["study"].trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    complete = [trial for trial in trials if trial.state.name == "COMPLETE"]
    assert all(trial.value == min(trial.intermediate_values.values()) for trial in complete)
    complete.sort(key=lambda trial: trial.params["learning_rate"])
    assert complete[-1].value < 0.75 * complete[0].value


def test_validate_with_auroc(follow):
    names = follow()
    result, valid = names["result"], names["valid"]
    scores = np.diff(logits(result.state.model, valid["x"]))[:, 0]
    wins = scores[valid["label"] == 1, None] > scores[valid["label"] == 0]
    assert result.valid["auroc"] == pytest.approx(wins.mean())
    assert result.valid["loss"] == pytest.approx(losses(result.state.model, valid).mean(), rel=1e-5)
    assert result.best_score >= result.valid["auroc"] > 0.85


def test_look_at_the_gradients(follow):
    """Backpropagation in NumPy, from the state before step 21 and the batch that it took."""
    names = follow()
    for event in et.train(names["step"], names["state"], names["loader"]):
        if event.step == 20:
            before = event.state
        if event.step == 21:
            batch, used_norm = jax.device_get((event.batch, event.metrics["grad_norm"]))
            break
    first, last = jax.device_get([(layer.weight, layer.bias) for layer in before.model.layers])
    errors = scipy.special.softmax(logits(before.model, batch["x"]), 1) - np.eye(2)[batch["label"]]
    is_active = batch["x"] @ first[0].T + first[1] > 0
    expected = (errors @ last[0] * is_active).T @ batch["x"] / 32
    assert len(names["largest"]) == 3
    assert names["largest"][0] == pytest.approx(abs(expected).max(), rel=1e-5)
    assert names["result"].history["train"]["next_idle_units"][0] == np.sum(~is_active.any(0))
    gradients = names["step"].gradients(before, batch)
    assert float(optax.tree.norm(gradients)) == pytest.approx(used_norm, rel=1e-5)


def test_write_your_own_logger(follow):
    def steps(split):
        rows = map(json.loads, Path("log.jsonl").read_text().splitlines())
        return [row["step"] for row in rows if row["split"] == split]

    names = follow()
    assert (steps("train"), steps("valid")) == ([20, 40, 60], [60])
    names["JsonLogger"]("log.jsonl").open(40, {})
    assert (steps("train"), steps("valid")) == ([20, 40], [])


def test_work_in_a_notebook(follow, set_up):
    def batches(start=0, interrupt_at=None):
        for n in range(start, 100):
            if n == interrupt_at:
                signal.raise_signal(signal.SIGINT)
            yield set_up["loader"].batch(n)

    stopped = follow(loader=batches(interrupt_at=10))["state"]
    assert 0 < stopped.step < 100
    continued = follow(state=stopped, loader=batches(int(stopped.step)))["state"]
    unbroken = follow(loader=batches())["state"]
    assert continued.step == 100
    np.testing.assert_array_equal(continued.model.layers[0].weight, unbroken.model.layers[0].weight)


def test_fit_a_run_into_memory(follow):
    names = follow()
    plain, lean = names["plain"].memory, names["lean"].memory
    assert lean["temporaries"] < plain["temporaries"] / 2
    assert plain["initial_state"] > 0 == lean.get("initial_state", 0)


def test_give_your_program_flags(follow, monkeypatch):
    (commands,) = pages.blocks("how-to", "sh", "Give your program flags")
    for command in commands.splitlines():
        monkeypatch.setattr("sys.argv", shlex.split(command)[1:])
        names = follow()
    config = names["Config"].of_run("runs/wide-again")
    assert (config.width, config.optimizer.learning_rate, config.seed) == (32, 0.01, 1)
    assert json.loads(Path("runs/wide-again/summary.json").read_text())["valid"]["loss"] < 0.25
