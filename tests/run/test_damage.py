"""Whichever file of a run is damaged or deleted, it ends as an unbroken one, or says what to do."""

import json
import random
import shutil
import warnings

import numpy as np
import pytest

import eqtrain as et
from tests import models
from tests.run import killing
from tests.run.test_frozen import HEAD, MODEL, fit

SCORES = {2: 3.0, 4: 2.0, 6: 2.5, 8: 2.2}


def run(run_dir, scores=SCORES, **config):
    config = {"eval_every": 2} | config
    return fit(run_dir, config, valid=lambda state: {"loss": scores.get(int(state.step), 9.0)})


@pytest.mark.slow
@pytest.mark.parametrize("how", killing.HARMS)
def test_no_damage_is_silent(tmp_path, how):
    expected, rng = run(tmp_path / "unbroken"), random.Random(0)
    paused = run(tmp_path / "paused", stop_at=7).run_dir
    for file in killing.files_of(paused):
        copy = shutil.copytree(paused, tmp_path / "copy")
        killing.harm(copy / file.relative_to(paused), how, rng)
        with warnings.catch_warnings(action="ignore", category=et.EqtrainWarning):
            try:
                result = run(copy)
            except et.InputError as error:
                killing.follow_advice(error, copy / file.relative_to(paused))
                result = run(copy)
        models.assert_identical(result.state, expected.state)
        assert result.best_step == 4, file
        for which in "last", "best", "raw":
            found = (et.load_weights(x, MODEL, which=which) for x in (copy, expected.run_dir))
            models.assert_identical(*found)
        shutil.rmtree(copy)


def test_going_back_past_the_best_returns_to_the_best_before(tmp_path):
    run(tmp_path, {2: 2.0, 8: 1.0})
    shutil.rmtree(tmp_path / "checkpoints/8")
    result = run(tmp_path, {8: 3.0})
    assert (result.best_step, result.best_score, result.best_state.step) == (2, 2.0, 2)
    models.assert_identical(et.load_weights(tmp_path, MODEL), result.best_state.inference_model())


def test_a_best_that_is_lost_is_forgotten(tmp_path):
    run(tmp_path, stop_at=7)
    shutil.rmtree(tmp_path / "checkpoints/4")
    (tmp_path / "best.h5").unlink()
    with pytest.warns(et.EqtrainWarning, match="of step 4, are lost"):
        assert run(tmp_path).best_step == 8


def test_a_flipped_bit_in_weights_is_noticed(tmp_path):
    et.save_weights(path := tmp_path / "a.h5", MODEL)
    data = bytearray(path.read_bytes())
    data[data.index(MODEL["table"][5].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(et.InputError, match="'table' has the wrong checksum"):
        et.load_weights(path, MODEL)


def test_a_large_metric_takes_little_room(tmp_path):
    confusion = np.eye(1000, dtype=int)
    options = {"steps": 1, "valid": lambda state: {"loss": 1.0, "confusion": confusion}}
    for _ in range(2):
        np.testing.assert_array_equal(fit(tmp_path, **options).valid["confusion"], confusion)
    assert (tmp_path / "checkpoints/1/record/metadata").stat().st_size < 100_000
    assert json.loads((tmp_path / "summary.json").read_text())["valid"] == {"loss": 1.0}


def test_an_array_file_that_is_saved_again_pauses_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("eqtrain.data.formats.stored._IN_MEMORY", 0)
    np.savez(path := tmp_path / "a.npz", x=np.ones((4000, 3), "f4"), y=np.ones(4000, "f4"))
    loader, state = et.Loader(et.data.open_arrays(path), 8), HEAD.init(MODEL, key=models.KEY)
    callbacks = [lambda event: event.step == 3 and np.savez(path, x=0)]
    config = et.FitConfig(99, tmp_path / "run", quiet=True)
    with pytest.raises(et.InputError, match="was changed while it was in use"):
        et.fit(HEAD, state, loader, config, callbacks=callbacks)
    assert et.load_state(config.run_dir, state).step >= 3
