import dataclasses
import functools
import io
import json
import math
import sys
import threading
import time

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

import eqtrain as et
from tests import models
from tests.models import KEY, assert_identical, linear, one_device, points
from tests.run import job

STEP = one_device()


def small_fit(steps=10, run_dir=None, *, step=STEP, batches=None, fit=None, **options):
    config = et.FitConfig(steps, run_dir, **{"quiet": True} | options)
    batches = et.Loader(points(48), 16) if batches is None else batches
    return et.fit(step, step.init(linear(), key=KEY), batches, config, **fit or {})


def scripted(scores):
    return lambda state: {"score": scores[int(state.step) - 1], "matrix": np.eye(2)}


def test_without_a_run_folder_fit_is_the_loop_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state, loader = STEP.init(linear(), key=KEY), et.Loader(points(48), 16)
    result = et.fit(STEP, state, loader, et.FitConfig(5), valid=loader)
    for n in range(5):
        state, _ = STEP(state, loader.batch(n))
    assert_identical(result.state, state)
    assert (result.step, result.stopped) == (5, "completed")
    assert result.valid == et.evaluate(STEP, state, loader)
    assert not list(tmp_path.iterdir())


def test_the_run_folder_holds_what_the_run_did(tmp_path):
    losses, threads = [], set(threading.enumerate())
    callbacks = [job.draw, lambda event: losses.append(float(event.metrics["loss"]))]
    result = job.run(str(tmp_path), steps=11, callbacks=callbacks, fit={"metadata": {"rate": 0.01}})
    assert set(threading.enumerate()) <= threads

    train, valid = (job.read_csv(tmp_path / f"{split}.csv") for split in ("train", "valid"))
    assert (tmp_path / "train.csv").read_text().startswith("step,time,epoch,loss,")
    assert [(row["step"], row["epoch"]) for row in train] == [
        ("3", "0"),
        ("6", "1"),
        ("9", "1"),
        ("11", "2"),
    ]
    means = [np.mean(losses[start : start + 3]) for start in range(0, 11, 3)]
    assert [float(row["loss"]) for row in train] == pytest.approx(means)
    assert float(train[0]["learning_rate"]) == pytest.approx(
        0.001 + 0.0045 * (1 + math.cos(math.pi * 0.02))
    )
    assert [row["step"] for row in valid] == ["5", "10", "11"]
    for split, rows in [("train", train), ("valid", valid)]:
        curve = [(int(row["step"]), pytest.approx(float(row["loss"]))) for row in rows]
        assert job.read_tensorboard(tmp_path, split)["loss"] == curve
    step, png = job.read_tensorboard(tmp_path, "train")["batch"][-1]
    for file in (io.BytesIO(png), tmp_path / "samples" / "batch_step0000008.png"):
        with Image.open(file) as picture:
            assert step == np.asarray(picture).max() == 8

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["step"], summary["stopped"], summary["valid"]) == (
        11,
        "completed",
        result.valid,
    )
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["metadata"], config["config"]["steps"]) == ({"rate": 0.01}, 11)
    assert config["versions"]["jax"] == jax.__version__
    log = (tmp_path / "log.txt").read_text()
    assert "Parameters: 676 trainable, 0 frozen" in log
    assert "step 9/11  train  loss" in log
    speed = job.read_csv(tmp_path / "speed.csv")[-1]
    assert min(float(speed["examples_per_second"]), float(speed["seconds_validating"])) > 0

    with h5py.File(tmp_path / "model.h5") as file, h5py.File(tmp_path / "raw.h5") as raw:
        assert_identical(file["head.weight"][...], result.state.ema_model.head.weight)
        assert_identical(raw["head.weight"][...], result.state.model.head.weight)
        assert file["model_state.norm.batch_counter"][...] == 11
    assert_identical(et.load_state(tmp_path, result.state), result.state)


def test_callbacks_come_after_validation_and_before_the_checkpoint(tmp_path):
    seen = []

    def callback(event):
        seen.append(
            (event.step, event.valid, (tmp_path / "checkpoints" / str(event.step)).exists())
        )
        event.log({"-extra": event.step}, epoch=7)
        if event.step == 6:
            event.stop("enough")

    fit = {"callbacks": [et.every(2, callback)], "valid": lambda state: {"at": state.step}}
    result = small_fit(20, tmp_path, eval_every=4, log_every=4, checkpoint_every=2, fit=fit)
    assert seen == [(2, None, False), (4, {"at": 4}, False), (6, None, False)]
    assert (result.step, result.stopped, result.valid) == (6, "enough", {"at": 6})
    rows = job.read_csv(tmp_path / "train.csv")
    assert [(r["step"], r["'-extra"], r["metric/epoch"], bool(r["loss"])) for r in rows] == [
        ("2", "2", "7", False),
        ("4", "4", "7", True),
        ("6", "6", "7", True),
    ]
    assert small_fit(20, tmp_path, fit=fit).step == 6
    assert small_fit(8, tmp_path, fit=fit).step == 8


@pytest.mark.parametrize("pause_at", [None, 3, 5])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_best_and_the_patience_survive_resuming(tmp_path, pause_at, mode):
    scores = np.array([np.nan, 5, 3, np.nan, 3, 4, 0, 0, 0, 0]) * (1 if mode == "min" else -1)
    options = {"best_metric": "score", "best_mode": mode, "patience": 3, "keep_checkpoints": 2}
    options |= {"eval_every": 1, "checkpoint_every": 1, "fit": {"valid": scripted(scores)}}
    if pause_at:
        assert small_fit(10, tmp_path, stop_at=pause_at, **options).stopped == "stop_at"
    result = small_fit(10, tmp_path, **options)
    assert (result.step, result.stopped, result.best_step) == (6, "early stopping", 3)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["3", "5", "6"]
    best = small_fit(3).state
    assert_identical(result.best_state, best)
    assert_identical(et.load_weights(tmp_path / "best.h5", linear()), best.model)
    assert_identical(small_fit(10, **options).best_state, best)


TIES = [(0.5, 1), (0.9, 5), (0.9, 3), (0.9, 4), (0.8, 0), (0.9, np.nan), (0.9, 3), (0.9, 1)]


@pytest.mark.parametrize(("pause_at", "is_old"), [(None, False), (3, False), (3, True), (5, True)])
def test_of_equal_scores_the_lower_loss_wins_but_renews_no_patience(tmp_path, pause_at, is_old):
    def own(state):
        return dict(zip(("top1", "loss"), TIES[int(state.step) - 1], strict=True))

    valid = {"other": lambda state: {"loss": -state.step}, "own": own}
    options = {"best_metric": "own/top1", "patience": 5, "eval_every": 1, "fit": {"valid": valid}}
    if pause_at:
        small_fit(8, tmp_path, stop_at=pause_at, **options)
    for checkpoint in tmp_path.glob("checkpoints/*") if is_old else ():
        job.store_as_format_1(checkpoint)
    result = small_fit(8, tmp_path, **options)
    assert (result.step, result.stopped, result.best_step) == (7, "early stopping", 3)
    assert_identical(et.load_weights(tmp_path / "best.h5", linear()), small_fit(3).state.model)
    small_fit(8, tmp_path, **options)
    assert "raise patience (--patience)" in (tmp_path / "log.txt").read_text()


def test_a_training_row_comes_at_least_as_often_as_a_validation(tmp_path):
    def rows(name, pauses=(), fit={"valid": lambda state: {"loss": 1}}, **options):  # noqa: B006
        for pause in (*pauses, None):
            small_fit(
                7, tmp_path / name, log_every=5, eval_every=2, stop_at=pause, fit=fit, **options
            )
        table = job.read_csv(tmp_path / name / "train.csv")
        return {int(row["step"]): float(row["loss"]) for row in table}

    unbroken = rows("unbroken")
    assert list(unbroken) == [2, 4, 5, 6, 7]
    assert rows("paused", pauses=(2, 3)) == unbroken
    assert rows("fused", fuse=4) == pytest.approx(unbroken)
    assert list(rows("unvalidated", fit=None)) == [5, 7]


def test_validation_can_come_before_the_first_step(tmp_path):
    valid = {"valid": lambda state: {"loss": state.step}}
    for stop_at in (2, None):
        result = small_fit(4, tmp_path, eval_at_start=True, stop_at=stop_at, fit=valid)
    assert [row["step"] for row in job.read_csv(tmp_path / "valid.csv")] == ["0", "4"]
    assert_identical(result.best_state.model, linear())


def test_checkpoints_can_go_by_the_clock(tmp_path):
    small_fit(3, tmp_path, checkpoint_seconds=0, fuse=1)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["1", "2", "3"]


def test_a_new_run_can_start_from_old_weights(tmp_path):
    old = job.run(tmp_path / "old", steps=5).state
    new = job.run(tmp_path / "new", steps=0, init_weights=tmp_path / "old").state
    assert_identical(
        (new.model, new.ema_model, new.model_state), (old.ema_model, old.ema_model, old.ema_state)
    )
    assert_identical(new.opt_state, job.first_state(job.make_step()).opt_state)
    assert not new.model.dropout.inference


def test_skipped_steps_are_counted_in_the_log_and_spoil_no_mean(tmp_path):
    bad = points() | {"y": np.full(16, np.nan, "f4")}
    result = small_fit(None, tmp_path, batches=[bad, points(), bad])
    expected = float(models.squared_error(linear(), points(), KEY))
    assert (result.train["loss"], result.train["skipped"]) == (pytest.approx(expected), 2)
    assert result.stopped == "data ended"


def test_batches_that_run_out_early_are_pointed_out(tmp_path):
    with pytest.warns(et.EqtrainWarning, match="ran out after step 2 of 10"):
        assert small_fit(10, tmp_path, batches=[points()] * 2).step == 2
    assert "ran out" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_a_bar_and_anything_else_plain_lines(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    small_fit(4, log_every=2, quiet=False)
    printed = capsys.readouterr().err
    assert ("\r" in printed, "100%" in printed, "step 2/4" not in printed) == (terminal,) * 3


def test_slow_data_gets_a_hint(tmp_path):
    def slowly():
        for _ in range(4):
            time.sleep(0.3)
            yield points()

    small_fit(None, tmp_path, batches=slowly())
    assert "goes to waiting for data" in (tmp_path / "log.txt").read_text()


class Recorder:
    def __init__(self, failing):
        self.calls, self.failing = [], failing

    def open(self, resumed_step, config):
        self.calls.append(resumed_step)

    def log_scalars(self, step, split, values):
        self.calls.append((step, split))
        if self.failing:
            raise ConnectionError("the network is down")

    def log_image(self, step, name, image):
        self.calls.append((step, image.shape))

    def close(self):
        self.calls.append("closed")


def test_a_failing_logger_does_not_end_the_run():
    loggers = [Recorder(failing=True), Recorder(failing=False)]
    assert isinstance(loggers[0], et.Logger)
    with pytest.warns(et.EqtrainWarning, match=r"Recorder failed.*the network is down") as caught:
        small_fit(4, log_every=4, fit={"loggers": loggers, "callbacks": [job.draw]})
    assert len(caught) == 1
    for logger in loggers:
        assert logger.calls == [None, (4, "speed"), (4, "train"), (4, (2, 2, 1)), "closed"]


def test_the_profiler_records_a_range_of_steps(tmp_path):
    small_fit(6, tmp_path, profile=(2, 3))
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"train_step" in trace.read_bytes()


def test_a_profile_of_steps_that_this_launch_does_not_take_gets_a_warning(tmp_path):
    with pytest.warns(et.EqtrainWarning, match="starts at step 3, and the run ends after step 2"):
        small_fit(2, tmp_path, profile=(3, 4))
    with pytest.warns(et.EqtrainWarning, match="starts at step 2, and the run has taken 2"):
        small_fit(3, tmp_path, profile=(2, 3))
    assert not list(tmp_path.glob("tensorboard/plugins"))


def test_debug_mode_runs_python_each_step_and_stops_at_the_first_nan():
    seen = []

    def loss_fn(model, batch, key):
        seen.append(float(batch["y"][0]))
        return models.squared_error(model, batch, key) + jnp.log(batch["y"][0])

    batches = [points() | {"y": np.full(16, y, "f4")} for y in (1, 2, -1, 3)]
    with pytest.raises(FloatingPointError, match=r"encountered in .*log"):
        small_fit(4, step=one_device(loss_fn), batches=batches, debug=True)
    assert seen == [1, 2, -1]


@pytest.mark.endurance
@pytest.mark.slow
def test_memory_is_flat(tmp_path):
    samples = []

    def measure(event):
        samples.append((psutil.Process().memory_info().rss, len(jax.live_arrays())))

    small_fit(100_000, tmp_path, log_every=5000, fit={"callbacks": [et.every(20_000, measure)]})
    (first_bytes, first_arrays), (last_bytes, last_arrays) = samples[0], samples[-1]
    assert last_bytes - first_bytes < 4 * 2**20
    assert last_arrays - first_arrays < 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "needs `valid`"),
        (
            {"best_mode": "max", "best_metric": "scor", "fit": {"valid": scripted([0] * 10)}},
            "Did you mean 'score'",
        ),
        ({"fit": {"valid": lambda state: 0.5}}, "must return a dict of metrics"),
        ({"fit": {"valid": lambda state: {"a": {"b": 1}}}}, "'a' must be a number or an array"),
        ({"fit": {"callbacks": [lambda event: event.log(a="x")]}}, "Only scalars can be logged"),
        ({"fit": {"loggers": [print]}}, "is no Logger"),
        ({"fit": {"metadata": 3}}, "metadata is a dataclass or a mapping"),
        ({"log_every": 0}, "log_every must be at least 1"),
        ({"log_every": "often"}, "log_every must be of the type int"),
        ({"best_mode": "maximum"}, "best_mode cannot be 'maximum'"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(et.InputError, match=message):
        small_fit(**options)


@pytest.mark.parametrize(
    ("name", "best"),
    [("valid/top1_accuracy", 20), ("balanced_accuracy", 20), ("auroc", 20), ("rmse", 10)],
)
def test_a_usual_metric_is_judged_in_its_own_direction(name, best):
    valid = {"valid": lambda state: {name: state.step}}
    assert small_fit(20, eval_every=10, best_metric=name, fit=valid).best_step == best


@pytest.mark.parametrize("name", ["score", "neg_loss", "error_free_rate", "one_minus_iou"])
def test_the_direction_of_any_other_metric_is_never_guessed(name):
    with pytest.raises(et.InputError, match=f"{name}.*Set best_mode"):
        et.FitConfig(1, best_metric=name)


def test_a_run_that_has_ended_says_that_nothing_was_trained(tmp_path):
    for steps, count in [(2, 0), (2, 1), (3, 1)]:
        small_fit(steps, tmp_path)
        assert (tmp_path / "log.txt").read_text().count("Nothing was trained") == count


@pytest.mark.parametrize("metadata", [None, {"commit": "abc"}])
def test_a_configuration_of_ones_own_is_stored_and_compared(tmp_path, metadata):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(et.FitConfig):
        rate: float

    step = models.one_device()
    run = functools.partial(et.fit, step, step.init(models.linear(), key=models.KEY), [points()])
    run(Config(1, tmp_path, rate=0.1), metadata=metadata)
    assert Config.of_run(tmp_path).rate == 0.1
    with pytest.raises(et.InputError, match=r"rate: stored 0\.1, given 0\.2"):
        run(Config(1, tmp_path, rate=0.2), metadata=metadata)


def test_a_project_can_be_moved_but_not_started_from_other_weights(tmp_path):
    for name in ("a", "b"):
        small_fit(1, tmp_path / "old" / name)
    small_fit(1, tmp_path / "old/run", init_weights=tmp_path / "old/a/model.h5")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert et.parse_config(et.FitConfig, ["--config", str(new / "run")]).run_dir == new / "run"
    assert small_fit(2, new / "run", init_weights=new / "a/model.h5", best_mode="min").step == 2
    with pytest.raises(et.InputError, match=r"init_weights: stored .a/model\.h5., given .b/"):
        small_fit(3, new / "run", init_weights=new / "b/model.h5")


def test_the_console_shows_training_before_validation_and_the_log_keeps_its_order(tmp_path, capsys):
    def rows(text):
        return [" ".join(x.split()[1:3]) for x in text.splitlines() if x.startswith("step ")]

    small_fit(4, tmp_path, quiet=False, log_every=2, eval_every=3, fit={"valid": [points()]})
    printed = capsys.readouterr().err
    assert rows(printed) == ["2/4 train", "3/4 valid", "4/4 train", "4/4 valid"]
    assert rows((tmp_path / "log.txt").read_text())[-2:] == ["4/4 valid", "4/4 train"]
    assert "Memory: 40 B of state" in printed


def test_weights_that_do_not_fit_can_be_loaded_in_part(tmp_path):
    et.save_weights(tmp_path / "other.h5", models.mlp())
    with pytest.raises(et.InputError, match="set init_only"):
        small_fit(1, init_weights=tmp_path / "other.h5")
    et.save_weights(tmp_path / "part.h5", {"bias": np.full(1, 7, "f4"), "other": np.zeros(2)})
    model = small_fit(0, init_weights=tmp_path / "part.h5", init_only=("bias",)).state.model
    assert_identical((model.weight, model.bias), (linear().weight, np.full(1, 7, "f4")))


@pytest.mark.parametrize("name", ["", "params.pkl"])
def test_another_programs_checkpoint_is_to_be_imported(tmp_path, name):
    (tmp_path / "config.yaml").write_text("lr: 0.1\n")
    (tmp_path / "params.pkl").write_bytes(b"\x80\x04N.")
    with pytest.raises(et.InputError, match="eqtrain RECIPE import"):
        small_fit(1, init_weights=tmp_path / name)
