import csv
import dataclasses
import functools
import json
import shlex
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import onnxruntime
import optax
import pytest

import eqtrain as et
from eqtrain import kit, vision
from eqtrain.optim.optimizer import decay_mask
from eqtrain.recipes.regress.config import PRESETS, Config
from eqtrain.recipes.regress.data import complete_config, open_data, turned_digits
from eqtrain.recipes.regress.model import Head, Regressor, load
from eqtrain.recipes.regress.review import by_range, review
from tests import models
from tests.recipes.commands import command, picture, refusal
from tests.run.job import read_csv
from tests.vision import definitions as define

TINY = """--preset original --model.name resnet4_v2 --image-size 8 --head-width 8 --batch-size 8
    --devices 1 --optimizer.learning-rate 0.1 --valid-fraction 0.25
    --augment.operations flip --eval-every 30"""
COUNTS = {
    4: (164_129, 164_129),
    6: (229_921, 230_049),
    8: (476_193, 476_577),
    10: (1_427_489, 1_428_385),
    18: (11_438_401, 11_440_193),
    34: (21_546_561, 21_548_353),
    50: (24_157_249, 24_164_929),
    101: (43_149_377, 43_157_057),
    152: (58_793_025, 58_800_705),
    200: (63_274_049, 63_281_729),
}


def outline(name):
    return kit.BackboneConfig(name=name).outline((256, 256, 3), Regressor)[0]


def predictions(run_dir, *paths):
    command("regress predict", run_dir, *paths)
    return read_csv(run_dir / "predictions.csv")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The NIH layout, with images as bright as their patients are old."""
    folder, rng = tmp_path_factory.mktemp("nih"), np.random.default_rng(0)
    lines = ["Image Index,Finding Labels,Patient ID,Patient Age,OriginalImage[Width,Height],"]
    for number in range(64):
        patient, visit = divmod(number, 2)
        age, name = 20 + 2 * patient + visit, f"{patient:08}_{visit:03}.png"
        pixels = rng.integers(0, 9, (12, 12)) + 2 * age
        et.save_image(folder / f"images_00{visit}" / "images" / name, pixels)
        lines.append(f"{name},Mass|Nodule,{patient:08},{age:03}Y,12,12")
    (folder / "Data_Entry_2017.csv").write_text("\r\n".join(lines))
    return folder / "Data_Entry_2017.csv"


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("regress") / "run"
    command("regress train --steps 150", TINY, "--data", table.parent, "--run-dir", folder)
    return folder


@pytest.mark.parametrize("depth", COUNTS)
def test_each_depth_has_its_parameters(depth):
    names = f"resnet{depth}_v2", f"resnet{depth}"
    assert tuple(models.count_parameters(outline(name)) for name in names) == COUNTS[depth]


def test_the_head_is_its_definition():
    (head, state), features = define.build(Head, 3, 5, 0.25, key=models.KEY), define.random(3)
    x = define.dense(head.projection, features)
    y = define.batch_norm(head.norm, x, state)
    for layer in head.layers:
        y = define.relu(define.dense(layer, y))
    actual, _ = eqx.nn.inference_mode(head)(jax.numpy.asarray(features), state, key=None)
    assert actual == pytest.approx(define.dense(head.output, x + y)[0], 1e-4)


def test_the_penalty_spares_every_batch_norm_and_nothing_else():
    model = eqx.filter(outline("resnet6_v2"), lambda leaf: hasattr(leaf, "shape"))
    mask = jax.tree.leaves_with_path(decay_mask(model, PRESETS["original"].optimizer.no_decay))
    decays = {jax.tree_util.keystr(path): value for path, value in mask}
    assert decays == {path: "norm" not in path for path in decays}
    assert ".head.norm.weight" in decays


def test_metrics_are_in_years_and_are_those_of_the_predictions(run_dir, table):
    command("regress predict", run_dir, table.parent, "--weights last")
    with (run_dir / "predictions.csv").open() as file:
        guesses = {row["image"]: float(row["prediction"]) for row in csv.DictReader(file)}
    train, valid, _ = open_data(Config.of_run(run_dir))
    assert not set(train.groups) & set(valid.groups)
    errors = [guesses[valid.name(n)] - valid.targets[n] for n in range(len(valid))]
    measured = json.loads((run_dir / "summary.json").read_text())["valid"]
    baseline = np.sqrt(np.mean((valid.targets - train.targets.mean()) ** 2))
    expected = np.sqrt(np.mean(np.square(errors))), np.abs(errors).mean(), baseline
    assert [measured[name] for name in ("rmse", "mae", "rmse_baseline")] == pytest.approx(
        expected, 1e-3
    )
    assert measured["rmse"] < baseline / 2
    assert 0 < measured["rmse"] - measured["gap"] < baseline / 2
    assert picture(run_dir / "samples" / "predictions_step0000150.png").std() > 0


def test_evaluate_and_export_use_the_best_weights(run_dir, capsys):
    command("regress evaluate", run_dir)
    best = min(float(row["rmse"]) for row in read_csv(run_dir / "valid.csv"))
    assert json.loads(capsys.readouterr().out)["rmse"] == pytest.approx(best, 1e-4)
    command("export", run_dir)
    exported = jax.export.deserialize(bytearray((run_dir / "model.jaxexport").read_bytes()))
    _, valid, _ = open_data(config := load(run_dir)[2])
    images = np.stack([config.model.preprocessing((8, 8, 3)).cut(x["image"]) for x in valid])
    assert np.sqrt(np.mean((exported.call(images) - valid.targets) ** 2)) == pytest.approx(
        best, 1e-3
    )


def test_predict_and_the_review_know_the_truth(run_dir):
    rows, sections = predictions(run_dir), review(run_dir).sections()
    _, valid, _ = open_data(config := Config.of_run(run_dir))
    assert list(rows[0]) == ["image", "prediction", "truth", "loss"]
    guesses, truths, losses = (np.array([float(x[k]) for x in rows]) for k in list(rows[0])[1:])
    np.testing.assert_array_equal(truths, valid.targets)
    np.testing.assert_allclose(losses, ((guesses - truths) / config.target_std) ** 2, 1e-3, 1e-7)
    assert sum(row["images"] for row in sections["Scores by range of Patient Age"]) == len(valid)
    worst = sections["Worst mistakes, and where the model looks"][0]
    assert (worst["file"], worst["truth"]) == (valid.name(losses.argmax()), truths[losses.argmax()])


def test_errors_are_grouped_between_round_targets():
    targets = np.array([3.0, 9, 10, 70])
    rows = by_range(targets + np.array([3, -4, 1, -2]), targets)
    assert [(row["range"], row["images"], row["mae"], row["bias"]) for row in rows] == [
        ("3 to 10", 2, 3.5, -0.5),
        ("10 to 20", 1, 1, 1),
        ("60 to 70", 1, 2, -2),
    ]
    assert by_range(np.zeros(2), np.ones(2))[0]["range"] == "1 to 1"


@pytest.mark.slow
def test_two_targets_in_different_units_both_beat_their_baselines(tmp_path, capsys):
    red, blue = np.random.default_rng(0).uniform(0, 1, (2, 64))
    images = (255 * np.stack([red, 0 * red, blue], 1))[:, None, None] * np.ones((8, 8, 1))
    np.savez(data := tmp_path / "a.npz", x=images.astype("u1"), kg=900 + 50 * red, mm=blue / 100)
    flags = """--target-columns kg mm --model.name resnet4_v2 --head-width 8 --batch-size 8
        --devices 1 --optimizer.learning-rate 0.1 --steps 200 --fold 2/4 --model.norm-decay 0.8"""
    command("regress train", flags, "--data", data, "--run-dir", run_dir := tmp_path / "my run")
    # The suggested command, as it is printed.
    command(*map(Path, shlex.split(capsys.readouterr().out.partition("with: eqtrain")[2])))
    rows = read_csv(run_dir / "predictions.csv")
    assert rows == [
        x for x in predictions(run_dir, data) if x["image"] in {y["image"] for y in rows}
    ]
    valid = json.loads((run_dir / "summary.json").read_text())["valid"]
    for name in ("kg", "mm"):
        errors = [float(x[f"prediction/{name}"]) - float(x[f"truth/{name}"]) for x in rows]
        assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(valid[f"rmse/{name}"], 1e-3)
        assert valid[f"rmse/{name}"] < valid[f"rmse_baseline/{name}"] / 2
    assert (len(rows), Config.of_run(run_dir).best_metric) == (16, "loss")
    command("report", run_dir)
    page = (run_dir / "report.html").read_text(encoding="utf-8")
    assert "Scores by range of kg" in page and "Scores by range of mm" in page
    command("export", run_dir, "--output", exported := tmp_path / "model.onnx")
    (outputs,) = onnxruntime.InferenceSession(exported).run(None, {"input": images.astype("u1")})
    rows = read_csv(run_dir / "predictions.csv")
    expected = [[float(row[f"prediction/{name}"]) for name in ("kg", "mm")] for row in rows]
    np.testing.assert_allclose(outputs, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("metric", ["rmse/age", "mae/psnr"])
def test_the_lowest_error_is_best_whatever_its_target_is_called(metric):
    assert Config(best_metric=metric).best_mode == "min"


def test_the_norm_decay_reaches_every_batch_norm_that_is_trained():
    def first_model(name, add_head):
        config = kit.BackboneConfig(name=name, norm_decay=0.5)
        step = et.make_step(lambda *_: 0.0, optax.identity())
        start = functools.partial(config.init, step, (16, 16, 3), add_head, freeze=())
        return eqx.filter_eval_shape(start, key=models.KEY).model

    def is_norm(node):
        return isinstance(node, vision.BatchNorm)

    nodes = jax.tree.leaves(first_model("resnet4_v2", Regressor), is_leaf=is_norm)
    assert [node.decay for node in nodes if is_norm(node)] == [0.5] * 4
    with pytest.raises(et.InputError, match="no BatchNorm"):
        first_model("mixer_s_patch16", functools.partial(vision.Classifier, outputs=2))


@pytest.mark.slow
def test_validation_stops_a_run_that_no_longer_improves(table, tmp_path):
    flags = "--steps 150 --eval-every 1 --patience 1 --data", table, "--run-dir", tmp_path
    command("regress train", TINY, *flags)
    errors = [float(row["rmse"]) for row in read_csv(tmp_path / "valid.csv")]
    assert json.loads((tmp_path / "summary.json").read_text())["stopped"] == "early stopping"
    assert errors[-1] >= errors[-2] == min(errors)


def test_the_demonstration_keeps_a_digits_copies_on_one_side():
    train, valid, _ = open_data(Config())
    assert not set(train.groups) & set(valid.groups)
    assert len(train) + len(valid) == len(turned_digits()) == 6 * 1797
    assert complete_config(Config(), train).target_std == pytest.approx(120 / 12**0.5, 0.02)


def test_data_without_usable_targets_is_refused(table, tmp_path, capsys):
    run = "--data", table.parent / "images_000", "--run-dir", tmp_path / "run"
    assert "--target-column" in refusal(capsys, "regress train", *run)
    images = turned_digits()
    with pytest.raises(et.InputError, match="Every training target is 3"):
        complete_config(Config(), dataclasses.replace(images, targets=0 * images.targets + 3))
