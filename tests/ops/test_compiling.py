import threading
import warnings

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.ops.compiler import compiler_options
from tests.models import KEY

ROWS = np.arange(40, dtype="f4").reshape(20, 2) / 40


def squares(model, batch, key):
    return (jax.vmap(model)(batch) ** 2).mean()


def outputs(model, batch, key):
    return jax.vmap(model)(batch)


@pytest.fixture
def step_and_state():
    step = et.make_step(squares, optax.sgd(0.1), layout=et.data_parallel(2))
    return step, step.init(eqx.nn.Linear(2, 1, key=KEY), key=KEY)


def test_accelerators_get_no_options():
    assert compiler_options("cuda", is_brief=True) == compiler_options("tpu") == {}


def test_a_step_works_inside_a_jit_that_passes_it_no_tracer(step_and_state):
    step, state = step_and_state
    inside = jax.jit(lambda: step(step.adopt(state), ROWS)[1]["loss"])()
    np.testing.assert_allclose(inside, step(state, ROWS)[1]["loss"], 1e-6)


def test_validation_and_declared_predictions_are_compiled_once_and_on_another_thread(
    step_and_state,
):
    (step, state), threads, predicted = step_and_state, [], []
    few = et.Loader(ROWS[:4], 4)

    def note(event, seconds, fun_name="", **_):
        if "backend_compile" in event and "infer" in fun_name:
            threads.append(threading.current_thread().name)

    def callback(event):
        predicted.append(et.predict(step, event.state, few, outputs))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        result = et.fit(
            *(step, state, et.Loader(ROWS, 4), et.FitConfig(4, eval_every=2, quiet=True)),
            valid=et.Loader(ROWS[:11], 4),  # Batches of 4, 4 and 3.
            callbacks=[et.every("validation", callback, predicts=(few, outputs))],
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert threads == 3 * ["eqtrain-compiler"]
    expected = ROWS @ np.asarray(result.state.model.weight).T + np.asarray(result.state.model.bias)
    np.testing.assert_allclose(predicted[-1], expected[:4], atol=1e-6)
    assert result.valid["loss"] == pytest.approx(np.mean(expected[:11] ** 2), 1e-5)


def test_an_option_in_xla_flags_is_not_overruled(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    ours = compiler_options("cpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=x --xla_cpu_prefer_vector_width=256")
    assert compiler_options("cpu").keys() == ours.keys() - {"xla_cpu_prefer_vector_width"}


def test_a_run_validates_even_if_the_compilers_thread_cannot_start(step_and_state, monkeypatch):
    def refuse(thread, start=threading.Thread.start):
        if thread.name == "eqtrain-compiler":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    loader = et.Loader(ROWS, 4)
    result = et.fit(*step_and_state, loader, et.FitConfig(2, quiet=True), valid=loader)
    np.testing.assert_allclose(result.valid["loss"], squares(result.state.model, ROWS, None), 1e-5)


def test_reading_ahead_swallows_no_warning_that_is_an_error(step_and_state):
    unsaid = ["This is said once."]

    def complain(row, rng):
        while unsaid:
            warnings.warn(unsaid.pop(), stacklevel=1)
        return row

    valid = et.Loader(ROWS, 4, transform=complain, workers=0)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="said once"):
        et.fit(*step_and_state, et.Loader(ROWS, 4), et.FitConfig(2, quiet=True), valid=valid)
