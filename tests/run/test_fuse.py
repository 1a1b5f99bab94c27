import functools

import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.run import test_retry
from tests.run.job import read_csv

DATA = models.points(64)


@functools.cache
def make_step(devices):
    optimizer = optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 50))
    return et.make_step(models.squared_error, optimizer, layout=et.data_parallel(devices), ema=0.9)


def fit(run_dir=None, *, fuse, devices=1, data=DATA, callbacks=(), **options):
    options = {"log_every": 7, "eval_every": 10, "checkpoint_every": 13, "quiet": True} | options
    config = et.FitConfig(30, run_dir, fuse=fuse, keep_checkpoints=99, **options)
    step, loader = make_step(devices), et.Loader(data, 4, shuffle=False, workers=0)
    state = step.init(models.linear(), key=models.KEY)
    return et.fit(step, state, loader, config, valid=et.Loader(DATA, 64), callbacks=callbacks)


@pytest.mark.parametrize("devices", [1, 4])
def test_everything_falls_on_the_same_steps(tmp_path, devices):
    def run(fuse):
        seen, folder = [], tmp_path / str(fuse)

        def look(event):
            facts = event.step, event.state.step, event.batch["y"][0], event.metrics["loss"]
            seen.append(list(map(float, facts)))

        callbacks = [et.every(9, look), et.every("validation", look)]
        state = fit(folder, fuse=fuse, devices=devices, callbacks=callbacks).state
        logs = [read_csv(folder / f"{split}.csv") for split in ("train", "valid")]
        saved = sorted(int(path.name) for path in folder.glob("checkpoints/*"))
        return state, [seen, saved, *([list(map(float, x.values())) for x in log] for log in logs)]

    (single, expected), (fused, actual) = run(1), run(5)
    models.assert_close(fused, single, 1e-5)
    assert [row[0] for row in actual[0]] == [9, 10, 18, 20, 27, 30]
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)


def test_a_pause_within_a_call_changes_no_bit(tmp_path):
    assert fit(tmp_path / "a", fuse=5, stop_at=3).step == 3
    models.assert_identical(*(fit(tmp_path / name, fuse=5).state for name in "ab"))
    assert read_csv(tmp_path / "a" / "train.csv") == read_csv(tmp_path / "b" / "train.csv")


def test_the_post_mortem_is_of_the_step_that_failed():
    data = DATA | {"y": np.where(np.arange(64) == 9, np.nan, DATA["y"])}
    with pytest.raises(et.NonFiniteError, match=r"(?s)At step 3 .*Non-finite examples: 9\."):
        fit(fuse=5, data=data, max_nonfinite=1)


def test_the_steps_before_an_unreadable_batch_are_kept(tmp_path):
    class Source:
        def __len__(self):
            return 64

        def __getitem__(self, index):
            if index == 13:
                raise OSError("bad sector")
            return {name: rows[index] for name, rows in DATA.items()}

    with pytest.raises(OSError, match="bad sector"):
        fit(tmp_path, fuse=5, data=Source())
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["3"]


def test_what_cannot_be_fused_is_named():
    steps = []
    with pytest.warns(et.EqtrainWarning, match="eqtrain.every"):
        fit(fuse=5, callbacks=[lambda event: steps.append(event.step)])
    assert steps == list(range(1, 31))
    step = make_step(1)
    with pytest.raises(et.InputError, match="needs a Loader"):
        et.fit(step, step.init(models.linear(), key=models.KEY), [DATA], et.FitConfig(1, fuse=2))
    with pytest.raises(et.InputError, match="Set fuse to 1"):
        test_retry.fit(9, fuse=2)
