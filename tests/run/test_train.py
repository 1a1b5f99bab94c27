import gc
import itertools
import threading

import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, assert_identical, linear, one_device, points

STEP = et.make_step(models.squared_error, optax.adam(0.1))


def test_events_are_the_steps_of_the_pure_function():
    loader = et.Loader(points(40), 16)
    state = first = STEP.init(linear(), key=KEY)
    kept = []
    for n, event in enumerate(itertools.islice(et.train(STEP, first, loader), 6)):
        state, metrics = STEP(state, loader.batch(n))
        assert (event.step, event.epoch) == (n + 1, n // 2)
        assert_identical((event.batch, event.metrics), (loader.batch(n), metrics))
        if n % 3:
            kept.append((event.state, state))
    assert_identical(*zip(*kept, strict=True))
    assert_identical(first.model, linear())


def test_a_loader_continues_at_the_states_step():
    loader = et.Loader(points(40), 16)
    state, _ = STEP(STEP.init(linear(), key=KEY), loader.batch(0))
    event = next(et.train(STEP, state, loader))
    assert event.step == 2
    assert_identical(event.batch, loader.batch(1))


def test_an_iterable_is_gone_through_once_and_a_stale_state_is_explained():
    events = list(et.train(STEP, STEP.init(linear(), key=KEY), (points(seed=n) for n in range(3))))
    assert int(events[-1].state.step) == 3
    with pytest.raises(et.InputError, match=r"step 1 is gone.*Read `event\.state` before"):
        _ = events[0].state


def test_a_donating_step_works_on_the_callers_state():
    step = one_device(donate=True)
    state = step.init(linear(), key=KEY)
    next(et.train(step, state, [points()]))
    assert state.model.weight.is_deleted()


def test_no_thread_outlives_an_abandoned_iterator():
    before = set(threading.enumerate())
    events = et.train(STEP, STEP.init(linear(), key=KEY), et.Loader(points(64), 16, workers=3))
    event = next(events)
    assert set(threading.enumerate()) > before
    gc.disable()
    try:
        del events
        assert set(threading.enumerate()) <= before
    finally:
        gc.enable()
    assert int(event.state.step) == 1


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (et.Loader(points(40), 12), "12 does not divide over 8 devices.* 8 or 16"),
        (et.Loader(points(10), 16), "16 exceeds the 10 examples"),
        (tuple(points().values()), r"Wrap a data set as Loader"),
        (points(), r"Wrap a data set as Loader"),
        (np.zeros((16, 3)), r"Wrap a data set as Loader"),
    ],
)
def test_unusable_batches_are_refused_at_once(batches, message):
    with pytest.raises(et.InputError, match=message):
        et.train(STEP, STEP.init(linear(), key=KEY), batches)
