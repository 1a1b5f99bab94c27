"""Resuming with other settings: changes are noticed, take effect, and void what they must."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.step.checks.digests import digest
from eqtrain.step.state import run_key
from tests import models
from tests.models import KEY, assert_identical, linear, points
from tests.run.job import read_csv
from tests.run.test_fit import small_fit


def make_step(optimizer=None, scale=1.0, devices=1, metrics=False, **options):
    def loss_fn(model, batch, key):
        loss = scale * models.squared_error(model, batch, key)
        return (loss, {"extra": 3 * loss}) if metrics else loss

    layout = et.data_parallel(devices)
    return et.make_step(loss_fn, optimizer or optax.sgd(0.1), layout=layout, **options)


def inject(rate):
    return optax.inject_hyperparams(optax.sgd)(learning_rate=rate)


def test_metadata_may_mix_numbers_and_words_as_keys(tmp_path):
    small_fit(1, tmp_path, fit={"metadata": {"rates": {10: 0.1, "rest": 0.2, 2: 0.3}}})
    small_fit(2, tmp_path, fit={"metadata": {"rates": {"rest": 0.2, 2: 0.3, 10: 0.1}}})
    with pytest.raises(et.InputError, match="rates: stored"):
        small_fit(3, tmp_path, fit={"metadata": {"rates": {"rest": 0.2, 2: 0.4, 10: 0.1}}})


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"optimizer": optax.sgd(0.01)}, "the optimiser"),
        ({}, {"scale": 2.0}, "the loss function"),
        ({"accumulate": 2}, {"scale": 2.0, "devices": 8, "accumulate": 2}, "the loss function"),
        (
            {"optimizer": optax.sgd(optax.piecewise_constant_schedule(0.1, {500: 0.1}))},
            {"optimizer": optax.sgd(optax.piecewise_constant_schedule(0.1, {900: 0.1}))},
            "the optimiser",
        ),
        ({"optimizer": inject(0.1)}, {"optimizer": inject(0.5)}, "rate: stored 0.1, given 0.5"),
    ],
)
def test_a_change_that_no_setting_shows_must_be_accepted_once(tmp_path, before, after, message):
    small_fit(2, tmp_path, step=make_step(**before))
    with pytest.raises(et.InputError, match=f"(?s){message}.*accept_changes"):
        small_fit(4, tmp_path, step=make_step(**after))
    small_fit(4, tmp_path, step=make_step(**after), accept_changes=True)
    assert small_fit(6, tmp_path, step=make_step(**after)).step == 6


def test_a_finished_run_is_not_taken_for_that_of_an_edited_cell(tmp_path):
    small_fit(2, tmp_path)
    with pytest.raises(et.InputError, match="the optimiser: edited"):
        small_fit(2, tmp_path, step=make_step(optax.sgd(0.5)))


def test_a_callback_whose_state_cannot_be_stored_is_refused_at_the_start(tmp_path):
    class Counter:
        def __call__(self, event): ...
        def state_dict(self):
            return {"seen": range(3)}

        def load_state_dict(self, state): ...

    with pytest.raises(et.InputError, match="Counter holds a range"):
        small_fit(2, tmp_path / "run", fit={"callbacks": [Counter()]})
    assert not (tmp_path / "run").exists()
    assert small_fit(2, fit={"callbacks": [Counter()]}).step == 2


@pytest.mark.parametrize(
    "options",
    [{"stop_at": 0}, {"batches": [], "steps": None}, {"steps": 1}, {"steps": 5, "stop_at": 2}],
)
def test_a_fit_that_trains_nothing_says_so_even_if_quiet(tmp_path, capsys, options):
    run_dir = tmp_path if options.get("steps") else None
    if run_dir:
        small_fit(5, run_dir, stop_at=2)
        assert capsys.readouterr().err == ""
    small_fit(run_dir=run_dir, **options)
    assert capsys.readouterr().err.startswith("Nothing was trained")


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("other", [{"devices": 8}, {"accumulate": 4}, {"metrics": True}])
def test_the_same_training_raises_no_alarm(tmp_path, accumulate, other):
    other = {"accumulate": accumulate} | other
    schedule = optax.cosine_decay_schedule(0.1, 10)
    first = small_fit(2, tmp_path, step=make_step(inject(schedule), accumulate=accumulate))
    step, config = make_step(inject(schedule), **other), et.FitConfig(4, tmp_path, quiet=True)
    assert et.fit(step, first.state, et.Loader(points(48), 16), config).step == 4
    assert "changed" not in (tmp_path / "log.txt").read_text()


def test_a_resumed_run_may_begin_with_a_batch_of_another_shape(tmp_path):
    batches = [points(16)] * 2 + [points(8)] * 2
    small_fit(2, tmp_path, step=make_step(), batches=batches)
    assert small_fit(4, tmp_path, step=make_step(), batches=batches).step == 4


def test_under_other_versions_no_digest_is_compared(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("importlib.metadata.version", lambda name: "0.0.1")
        small_fit(2, tmp_path, step=make_step())
    # Another version might trace the same loss like this.
    assert small_fit(4, tmp_path, step=make_step(scale=2.0)).step == 4


class Pair(eqx.Module):
    x: jax.Array
    y: jax.Array

    def as_dict(self):
        return {"x": self.x, "y": self.y}


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda batch: Pair(**batch), lambda batch: batch.as_dict()),
        (lambda batch: {(k,): v for k, v in batch.items()}, lambda b: {k: b[k,] for k in "xy"}),
        (
            lambda batch: {k.encode(): v for k, v in batch.items()},
            lambda b: {k: b[k.encode()] for k in "xy"},
        ),
    ],
)
def test_an_unusual_batch_raises_no_alarm_and_is_traced_no_more_often(tmp_path, wrap, unwrap):
    traces = []

    def loss_fn(model, batch, key):
        traces.append(1)
        return models.squared_error(model, unwrap(batch), key)

    step = models.one_device(loss_fn)
    for steps in (5, 10):
        small_fit(steps, tmp_path, step=step, batches=[wrap(points())] * 10)
    assert len(traces) == 1


def test_a_fingerprint_follows_the_mathematics_and_nothing_else():
    def of(fn):
        return digest(fn, jax.ShapeDtypeStruct((4,), "f4"))

    def reordered(x):
        second, first, _ = jnp.cos(x), jnp.sin(x), jnp.exp(x)
        return first - second

    def scanned(factor):
        return lambda x: jax.lax.scan(lambda total, y: (factor * total + y, None), 0.0, x)[0]

    same = [lambda x: jnp.sin(x) - jnp.cos(x), reordered, jax.jit(reordered), jax.remat(reordered)]
    assert len(set(map(of, same))) == 1
    weights = np.arange(4, dtype="f4")
    assert of(lambda x: x * weights) == of(lambda x: x * np.nextafter(weights * 1.0, weights * 2))
    different = [
        *(reordered, lambda x: jnp.cos(x) - jnp.sin(x), lambda x: x**2, lambda x: x**3),
        *(lambda x: x * weights, lambda x: x * weights[::-1], lambda x: x * jnp.array(-weights)),
        *(scanned(0.5), scanned(0.9), lambda x: x + 1e-8, lambda x: x + 1e-6),
    ]
    assert len(set(map(of, different))) == len(different)


def test_an_accepted_rate_is_used_from_the_next_step_on(tmp_path):
    loader = et.Loader(points(48), 16)
    expected = make_step(inject(0.1)).init(linear(), key=KEY).model
    for rate, steps in [(0.1, 2), (0.001, 4)]:
        options = {"accept_changes": True, "fit": {"metadata": {"rate": rate}}}
        result = small_fit(steps, tmp_path, step=make_step(inject(rate)), **options)
        for n in (steps - 2, steps - 1):
            grads = jax.grad(models.squared_error)(expected, loader.batch(n), KEY)
            expected = jax.tree.map(lambda x, grad, rate=rate: x - rate * grad, expected, grads)
    models.assert_close(result.state.model, expected, 1e-6)


def test_accepted_settings_that_live_in_the_state_take_effect(tmp_path):
    def fit(steps, seed, scale, schedule):
        optimizer = et.OptimizerConfig(schedule=schedule, learning_rate=0.1).build(steps)
        step = make_step(optimizer, loss_scale=scale)
        config = et.FitConfig(steps, tmp_path, accept_changes=True, quiet=True)
        return et.fit(step, step.init(linear(), key=jax.random.key(seed)), [points()] * 4, config)

    fit(2, 0, 8.0, "constant")
    result = fit(4, 1, 2.0, "cosine")
    assert_identical(result.state.key, run_key(jax.random.key(1)))
    assert result.train["loss_scale"] == 2
    assert result.train["learning_rate"] == pytest.approx(0.1 * (1 + np.cos(np.pi * 3 / 4)) / 2)


def scores(offset):
    return lambda state: {"loss": offset + state.step}


HARDER = et.Loader(points() | {"y": points()["y"] + 100}, 16)


@pytest.mark.parametrize(
    ("first", "then", "is_reset"),
    [
        ({"valid": et.Loader(points(), 16)}, {"valid": HARDER}, True),
        ({"valid": HARDER}, {"valid": HARDER, "step": make_step(scale=3.0)}, True),
        (
            {"valid": scores(0), "metadata": {"a": 1}},
            {"valid": scores(9), "metadata": {"a": 2}},
            True,
        ),
        (
            {"valid": scores(0), "metadata": {"rate": 0.1}},
            {"valid": scores(0), "metadata": {"rate": 0.2}, "step": make_step(optax.sgd(0.2))},
            False,
        ),
        ({"valid": scores(0)}, {"valid": scores(0), "batches": et.Loader(points(48), 8)}, False),
    ],
)
def test_scores_that_no_longer_compare_are_reset(tmp_path, first, then, is_reset):
    def fit(steps, given):
        own = {name: given[name] for name in ("step", "batches") if name in given}
        others = {name: value for name, value in given.items() if name not in own}
        own.setdefault("step", make_step())
        return small_fit(steps, tmp_path, accept_changes=True, fit=others, **own)

    old = fit(2, first)
    new = fit(4, then)
    assert new.best_step == (4 if is_reset else 2)
    assert_identical(et.load_weights(tmp_path, linear()), (new if is_reset else old).state.model)
    kept = [et.load_weights(path, linear()) for path in tmp_path.glob("replaced/*/best.h5")]
    assert len(kept) == is_reset
    for weights in kept:
        assert_identical(weights, old.state.model)


def test_a_row_of_the_log_never_mixes_two_losses(tmp_path):
    losses = []
    small_fit(4, tmp_path, step=make_step(), stop_at=2)
    look = {"callbacks": [lambda event: losses.append(event.metrics["loss"])]}
    small_fit(4, tmp_path, step=make_step(scale=0.5), accept_changes=True, fit=look)
    assert float(read_csv(tmp_path / "train.csv")[0]["loss"]) == pytest.approx(np.mean(losses))


def test_resuming_with_donation_needs_room_for_one_state(tmp_path, monkeypatch):
    from eqtrain.store import orbax_io

    size, copies = 1009, []
    step = et.make_step(
        lambda model, batch, key: (model**2).sum() * batch.mean(),
        optax.adam(0.1),
        layout=et.data_parallel(1),
        donate=True,
    )

    def count(*_):
        copies.append(sum(array.shape == (size,) for array in jax.live_arrays()))

    def read_arrays(*args, read=orbax_io.read_arrays):
        arrays = read(*args)
        count()
        return arrays

    monkeypatch.setattr(orbax_io, "read_arrays", read_arrays)
    config = et.FitConfig(2, tmp_path, quiet=True)
    for stop_at in (1, None):
        state = step.init(np.ones(size, "f4"), key=KEY)
        config = dataclasses.replace(config, stop_at=stop_at)
        et.fit(step, state, [np.ones(2, "f4")] * 2, config, callbacks=[count])
    assert copies == [3, 3, 3]  # The weights and Adam's two moments.
