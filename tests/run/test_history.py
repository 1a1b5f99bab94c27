"""`result.history`, and `save_state` for a loop of one's own."""

import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, assert_close, assert_identical, linear, points
from tests.run.job import read_csv
from tests.run.test_fit import small_fit


def test_the_history_has_the_logged_rows_and_is_whole_after_resuming(tmp_path):
    def run(run_dir, **options):
        callbacks = [et.every(3, lambda event: event.log(triple=3 * event.step))]
        given = {"valid": lambda state: {"loss": 1 / state.step}, "callbacks": callbacks}
        return small_fit(8, run_dir, log_every=2, eval_every=4, fit=given, **options).history

    unbroken = run(None)
    assert unbroken["train"]["step"].tolist() == [2, 3, 4, 6, 8]
    np.testing.assert_equal(unbroken["train"]["triple"], [np.nan, 9, np.nan, 18, np.nan])
    assert unbroken["valid"]["loss"].tolist() == [1 / 4, 1 / 8]
    run(tmp_path, stop_at=5)
    for _ in "resumed", "ended already":
        np.testing.assert_equal(run(tmp_path), unbroken)
    logged = [float(row["loss"] or "nan") for row in read_csv(tmp_path / "train.csv")]
    np.testing.assert_equal(unbroken["train"]["loss"], logged)


@pytest.mark.parametrize("name", ["", "new/state"])
def test_a_saved_state_goes_on_as_it_was_and_on_other_devices(tmp_path, name):
    def make(layout):
        options = {"layout": layout, "ema": 0.5, "freeze": ["layers.0"], "loss_scale": "dynamic"}
        step = et.make_step(models.squared_error, optax.adam(0.1), **options)
        return step, step.init(models.mlp(), key=KEY)

    (step, first), (other, like) = make(et.fsdp(4, min_size=1)), make(et.data_parallel(1))
    state = step(first, points())[0]
    for each in step(state, points())[0], state:  # The later call replaces the earlier.
        et.save_state(tmp_path / name, each)
    loaded = et.load_state(tmp_path / name, first)
    assert_identical(step(loaded, points()), step(state, points()))
    assert_close(other(et.load_state(tmp_path / name, like), points()), step(state, points()))
    with pytest.raises(et.InputError, match="step 1, not of 'best'"):
        et.load_state(tmp_path / name, first, step="best")


def test_a_state_is_not_saved_into_a_run(tmp_path):
    state = small_fit(1, tmp_path).state
    with pytest.raises(et.InputError, match="folder of a run"):
        et.save_state(tmp_path, models.one_device().init(linear(), key=KEY))
    assert_identical(et.load_state(tmp_path, state), state)
