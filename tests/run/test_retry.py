"""Work with a static capacity: each example sums its first `count` values, if there is room."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.run.job import read_csv

DATA = {"values": models.points(24)["x"].reshape(8, 9), "count": np.array([1, 2, 1, 2, 5, 1, 9, 2])}
MODEL = {"w": jnp.ones(())}


@functools.cache
def make_step(capacity, devices=1, accumulate=1):
    @et.per_example
    def loss_fn(model, example, key):
        total = jnp.sum(example["values"][:capacity], where=jnp.arange(capacity) < example["count"])
        return (model["w"] - total) ** 2, {"values": et.Demand(example["count"], capacity)}

    options = {"layout": et.data_parallel(devices), "accumulate": accumulate, "ema": 0.5}
    return et.make_step(loss_fn, optax.adam(0.1), **options)


def start(step):
    return step.init(MODEL, key=models.KEY)


def fit(capacity, run_dir=None, told=None, valid=None, **options):
    def retry(needs):
        (told if told is not None else []).append(needs)
        return make_step(needs["values"])

    step, loader = make_step(capacity), et.Loader(DATA, 2, shuffle=False)
    config = et.FitConfig(**{"steps": 6, "log_every": 1, "quiet": True} | options, run_dir=run_dir)
    return et.fit(step, start(step), loader, config, retry=retry, valid=valid)


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 2)])
def test_a_step_that_is_too_small_changes_nothing_and_says_so(devices, accumulate):
    step = make_step(2, devices, accumulate)
    state, metrics = step(before := start(step), DATA)
    models.assert_identical(state, before)
    assert [metrics[name] for name in ("retry", "retry/values", "values")] == [True, 9, 9]


def test_one_overflow_voids_all_alternating_updates():
    step = et.alternate(make_step(9), make_step(2))
    state, metrics = step(before := start(step), DATA)
    models.assert_identical(state, before)
    assert (metrics["retry/a/values"], metrics["retry/b/values"]) == (0, 9)


def test_a_retried_run_is_the_run_with_ample_room(tmp_path):
    told = []
    models.assert_close(fit(2, tmp_path / "a", told).state, fit(9, tmp_path / "b").state)
    assert told == [{"values": 5}, {"values": 9}]
    tight, ample = (read_csv(tmp_path / name / "train.csv") for name in "ab")
    assert [row["values"] for row in tight] == ["2", "2", "5", "9", "2", "2"]
    assert [(x["step"], x.keys()) for x in tight] == [(x["step"], x.keys()) for x in ample]


def test_a_resumed_run_has_the_room_that_it_had_grown_to(tmp_path):
    told = []
    fit(2, tmp_path, stop_at=3)
    models.assert_identical(fit(2, tmp_path, told).state, fit(2).state)
    assert told == [{"values": 5}, {"values": 9}]


def test_validation_grows_the_step_too():
    result = fit(2, steps=1, valid=et.Loader(DATA, 3))
    totals = [row[:count].sum() for row, count in zip(*DATA.values(), strict=True)]
    weight = float(result.state.inference_model()["w"])
    assert result.valid["loss"] == pytest.approx(np.mean((weight - np.array(totals)) ** 2), 1e-5)
    assert result.valid["values"] == 9


def test_every_event_of_train_is_a_step_that_counted():
    step, batches = make_step(2), [et.Loader(DATA, 2, shuffle=False).batch(n) for n in range(4)]
    events = et.train(step, start(step), batches, retry=lambda needs: make_step(9))
    assert [(event.step, int(event.state.step)) for event in events] == [
        (n, n) for n in (1, 2, 3, 4)
    ]


def test_an_overflow_that_nothing_mends_is_an_error():
    step = make_step(2)
    with pytest.raises(et.CapacityError, match=r"values needs 9.*`retry`"):
        list(et.train(step, start(step), [DATA]))
    with pytest.raises(et.CapacityError, match="the step that it made is too small"):
        list(et.train(step, start(step), [DATA], retry=lambda needs: step))
    with pytest.raises(et.CapacityError, match="values needs 9"):
        et.evaluate(step, start(step), et.Loader(DATA, 3))
