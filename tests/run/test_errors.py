"""An error in the user's code loses no step, and changes nothing about the finished run."""

import json

import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import assert_identical, points, squared_error
from tests.run import job
from tests.run.killing import saved_steps
from tests.run.test_fit import small_fit
from tests.run.test_resume import Counting, Stateful


def fail_at(step, error=RuntimeError):
    def callback(event):
        if event.step == step:
            raise error("out of luck")

    return callback


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job.run(folder := tmp_path_factory.mktemp("unbroken"), callbacks=[job.draw])
    return folder


def test_after_errors_in_callbacks_the_run_ends_as_an_unbroken_one(tmp_path, unbroken):
    # These steps have nothing due, a best score, a row and a picture, and the end.
    for step in (1, 5, 5, 12, 20):
        with pytest.raises(RuntimeError, match=f"(?s)out of luck.*saved after step {step},"):
            job.run(tmp_path, callbacks=[job.draw, fail_at(step)])
        assert saved_steps(tmp_path)[-1] == step
        assert json.loads((tmp_path / "summary.json").read_text())["stopped"] == "error"
    assert job.run(tmp_path, callbacks=[job.draw]).stopped == "completed"
    job.assert_same_run(tmp_path, unbroken)


def test_an_error_in_the_last_validation_keeps_the_finished_run(tmp_path):
    def too_large(state):
        raise MemoryError

    with pytest.raises(MemoryError):
        small_fit(6, tmp_path, fit={"valid": too_large})
    expected = small_fit(6)
    assert_identical(et.load_weights(tmp_path, expected.state.model), expected.state.model)
    for _ in range(2):
        result = small_fit(6, tmp_path, fit={"valid": lambda state: {"loss": state.step}})
        assert (result.valid, result.train, result.best_step) == ({"loss": 6}, expected.train, 6)
    assert [row["step"] for row in job.read_csv(tmp_path / "valid.csv")] == ["6"]
    assert (tmp_path / "best.h5").exists()


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
@pytest.mark.parametrize("make", [Counting, Stateful, lambda: et.Loader(points(48), 16)])
def test_the_failed_step_is_called_back_again_with_its_batch_and_metrics(tmp_path, make, error):
    def run(run_dir, seen, *more):
        def look(event):
            seen.append((event.step, event.batch, event.metrics))

        return small_fit(5, run_dir, batches=make(), fit={"callbacks": [*more, look]})

    expected, actual = [], []
    with pytest.raises(error):
        run(tmp_path, actual, fail_at(3, error))
    assert_identical(run(tmp_path, actual).state, run(None, expected).state)
    assert_identical(actual, expected)


def test_a_batch_that_the_loss_cannot_take_loses_no_step(tmp_path):
    batches = [points()] * 3 + [{"x": np.zeros((16, 7), "f4"), "y": np.zeros(16, "f4")}]
    step = et.make_step(squared_error, optax.sgd(0.1), layout=et.data_parallel(1))
    with pytest.warns(et.EqtrainWarning, match="recompiled"), pytest.raises(TypeError):
        small_fit(4, tmp_path, step=step, batches=batches)
    assert saved_steps(tmp_path) == [3]
    batches[3] = points(seed=1)
    assert_identical(*(small_fit(4, x, batches=batches).state for x in (tmp_path, None)))


def test_a_state_that_a_callback_destroyed_is_not_saved(tmp_path):
    def destroy(event):
        event.state.model.weight.delete()
        raise RuntimeError("out of luck")

    with pytest.raises(RuntimeError, match=r"(?s)out of luck.*could not be saved"):
        small_fit(2, tmp_path, fit={"callbacks": [destroy]})
    assert saved_steps(tmp_path) == []
