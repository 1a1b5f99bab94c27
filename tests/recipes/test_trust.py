"""Calibration, audits, pooled folds, the range test, and damaged files."""

import dataclasses
import json
import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.program import suspects
from eqtrain.recipes import _answers
from eqtrain.recipes.classify.calibration import Calibration, calibration_error
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.metrics import scores
from eqtrain.recipes.classify.model import load
from eqtrain.recipes.classify.train import train
from tests import models
from tests.recipes.commands import command, refusal
from tests.run.job import read_csv
from tests.vision import definitions as define

FASHION = Path("/usr/share/datasets/fashion-mnist")
SMALL = (
    "--model.name resnet4 --image-size 8 --batch-size 16 --devices 1 --optimizer.warmup 2 --quiet"
)


def drawn(classes, temperature, count=20_000, *, tags=False):
    """Logits that are calibrated at this temperature, and labels or tags that follow them."""
    rng = np.random.default_rng(0)
    true = (2 * rng.normal(size=(count, classes)) - 2 * tags).astype("f4")
    noisy = true + (rng.logistic if tags else rng.gumbel)(size=true.shape)
    return true * temperature, noisy > 0 if tags else noisy.argmax(1)


@pytest.mark.parametrize(("temperature", "tags"), [(0.4, False), (3, False), (2, True)])
def test_the_true_temperature_is_found(temperature, tags):
    logits, truth = drawn(4, temperature, tags=tags)
    fitted = Calibration.fitted(logits, truth)
    assert fitted.temperature == pytest.approx(temperature, rel=0.03)
    measured = scores(logits, truth, fitted)
    assert measured["ece_calibrated"] < 0.015 < 0.05 < measured["ece"]


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits, labels = np.float32([[1, 0], [0, 1]] * 4), np.array([0, 1] * 4)
    chances = Calibration.fitted(logits, labels).probabilities(logits, of_tags=False)
    assert chances.max() == pytest.approx(9 / 10, abs=1e-3)
    assert Calibration.fitted(logits * np.nan, labels) == Calibration()


def test_no_threshold_has_a_better_f1_than_the_fitted_one():
    logits, tags = drawn(2, 1, 300, tags=True)
    tags[3:, 1] = False
    fitted = Calibration.fitted(logits, tags)

    def f1(said):
        return 2 * (said & tags[:, 0]).sum() / (said.sum() + tags[:, 0].sum())

    assert f1(fitted.tags(logits)[:, 0]) == max(f1(logits[:, 0] >= x) for x in logits[:, 0])
    assert fitted.thresholds[1] == 0.5


def test_the_calibration_error_by_hand():
    chances = np.array([[0.9, 0.1], [0.9, 0.1], [0.38, 0.62]])
    expected = (abs(1.8 - 1) + abs(0.62 - 1)) / 3
    assert calibration_error(chances, np.array([0, 1, 1])) == pytest.approx(expected)


@pytest.mark.download
def test_the_scores_are_those_of_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    from sklearn.calibration import calibration_curve

    logits, labels = drawn(2, 2, 500)
    logits = logits.round()  # For ties.
    found, guesses = scores(logits, labels, Calibration()), logits.argmax(1)
    expected = {
        "auroc": metrics.roc_auc_score(labels, logits[:, 1] - logits[:, 0]),
        "loss": metrics.log_loss(labels, define.softmax(logits.astype(float))),
        "macro_f1": metrics.f1_score(labels, guesses, average="macro"),
        "balanced_top1": metrics.balanced_accuracy_score(labels, guesses),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    logits, tags = drawn(3, 2, 500, tags=True)
    found, chances = scores(logits, tags, Calibration()), 1 / (1 + np.exp(-logits.ravel()))
    right, sure = calibration_curve(tags.ravel(), chances, n_bins=15)
    expected = {
        "auroc": metrics.roc_auc_score(tags, logits),
        "map": metrics.average_precision_score(tags, logits),
        "micro_f1": metrics.f1_score(tags, logits > 0, average="micro"),
        "ece": np.average(abs(right - sure), weights=np.histogram(chances, 15, (0, 1))[0]),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("digits") / "digits.npz", et.data.digits()
    batch = source.take(np.arange(len(source)))
    split = np.array(["train", "train", "valid", "test"])[np.arange(len(source)) % 4]
    np.savez(path, **batch, split=split)
    return path


@pytest.fixture(scope="module")
def run_dir(digits):
    flags = "--steps 150 --eval-every 75 --optimizer.learning-rate 0.05 --data"
    command("classify train", SMALL, flags, digits, "--run-dir", digits.with_name("run"))
    return digits.with_name("run")


def test_calibration_halves_the_error_on_a_test_split_and_is_used(run_dir):
    summary = json.loads((run_dir / "summary.json").read_text())
    assert summary["test"]["ece_calibrated"] < summary["test"]["ece"] / 2
    fitted = json.loads((run_dir / "calibration.json").read_text())[str(summary["best_step"])]
    calibrated, state, config = load(run_dir)
    trained = eqx.nn.inference_mode(et.load_weights(run_dir, (calibrated, state))[0])
    images = et.data.digits().take(np.arange(2, 14, 4))["image"]
    inputs = config.model.preprocessing(config.image_shape).normalize(images)
    apply = eqx.filter_jit(lambda model: jax.vmap(lambda x: model(x, state)[0])(inputs))
    expected = define.softmax(np.array(apply(trained)) / fitted["temperature"])
    np.testing.assert_allclose(define.softmax(np.array(apply(calibrated))), expected, atol=1e-5)

    command("classify predict", run_dir)
    listed = [float(row["probability"]) for row in read_csv(run_dir / "predictions.csv")[:3]]
    np.testing.assert_allclose(listed, expected.max(1), atol=1e-5)
    command("export", run_dir)
    exported = jax.export.deserialize(bytearray((run_dir / "model.jaxexport").read_bytes()))
    np.testing.assert_allclose(exported.call(images), expected, atol=1e-5)


def test_embed_writes_what_the_head_reads(run_dir, digits):
    command("classify embed", run_dir, digits)
    command("classify predict", run_dir, digits, "--output", run_dir / "all.csv")
    with np.load(run_dir / "features.npz") as file:
        stored, head = dict(file), load(run_dir)[0].head
    rows = read_csv(run_dir / "all.csv")
    assert stored["name"].tolist() == [row["image"] for row in rows]
    guesses = (stored["features"] @ np.array(head.weight) + np.array(head.bias)).argmax(1)
    assert guesses.tolist() == [int(row["class"].lstrip("'")) for row in rows]


def test_left_out_predictions_are_those_of_fits_without_the_row(monkeypatch):
    monkeypatch.setattr(suspects, "_PENALTIES", [0.7])
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(1100, 5)), rng.normal(size=(1100, 2))
    blocks = suspects.left_out_predictions(features, np.arange(1100), targets.__getitem__)
    found, x = np.concatenate([x for _, x in blocks]), np.c_[features, np.full(1100, 30)]
    for row in 0, 1099:
        a, b = np.delete(x, row, 0), np.delete(targets, row, 0)
        weights = np.linalg.solve(a.T @ a + 0.7 * np.eye(6), a.T @ b)
        np.testing.assert_allclose(found[row], x[row] @ weights, rtol=1e-6)


def test_neighbours_in_blocks_are_those_of_all_pairs(monkeypatch):
    monkeypatch.setattr(suspects, "_COMPARED_AT_ONCE", 700)
    features = np.random.default_rng(0).normal(size=(2500, 6))
    suspects.normalize(features)
    products = np.where(np.tri(2500, k=-1), features @ features.T, -np.inf)
    np.testing.assert_array_equal(suspects.neighbours(features).nearest, products.argmax(1))


def planted(images, labels, count):
    wrong, labels = np.random.default_rng(0).permutation(len(labels))[:count], labels.copy()
    labels[wrong] = (labels[wrong] + np.random.default_rng(1).integers(1, 10, count)) % 10
    return {"image": images.copy(), "label": labels}, set(wrong.tolist())


def audited(path, problem):
    rows = [row for row in read_csv(path) if row["problem"] == problem]
    assert [float(x["score"]) for x in rows] == sorted(
        (float(x["score"]) for x in rows), reverse=True
    )
    return [int(row["file"].split()[1]) for row in rows], rows


def test_an_audit_finds_what_was_planted(run_dir, tmp_path, capsys):
    clean = et.data.digits().take(np.arange(600))
    data, wrong = planted(clean["image"], clean["label"], 20)
    data["image"][500] = np.minimum(data["image"][7], 250)
    np.savez(tmp_path / "data.npz", **data)
    flags = "--data", tmp_path / "data.npz", "--pretrained", run_dir, "--output", tmp_path / "audit"
    command("classify audit", *flags)
    found, rows = audited(tmp_path / "audit.csv", "label")
    assert list(rows[0]) == ["file", "problem", "label", "suggested", "other_file", "score"]
    assert len(wrong & set(found[:40])) >= 18
    assert rows[0]["suggested"].lstrip("'") == str(clean["label"][found[0]])
    found, rows = audited(tmp_path / "audit.csv", "duplicate")
    assert (found[0], rows[0]["other_file"].split()[1]) == (500, "7")
    assert "<img" in (tmp_path / "audit.html").read_text()

    targets = (clean["label"] == 0) * 10.0
    targets[[3, 44]] += 50
    np.savez(tmp_path / "data.npz", **clean, target=targets)
    command("regress audit", *flags)
    assert set(audited(tmp_path / "audit.csv", "label")[0][:2]) == {3, 44}
    assert "No labels" not in capsys.readouterr().out
    np.savez(tmp_path / "data.npz", image=clean["image"], age=targets)
    command("regress audit", *flags)
    assert "No labels or targets were checked" in capsys.readouterr().out


@pytest.mark.download
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_an_audit_of_fashion_mnist(tmp_path):
    clean = et.data.open_images(FASHION).train.take(np.arange(2000))
    data, wrong = planted(clean["image"], clean["label"], 100)
    data["image"][5] = np.random.default_rng(0).integers(0, 256, (28, 28, 1))
    np.savez(tmp_path / "data.npz", **data)
    command("classify audit --data", tmp_path / "data.npz", "--output", tmp_path)
    assert len(wrong & set(audited(tmp_path / "audit.csv", "label")[0][:200])) >= 85
    assert 5 in audited(tmp_path / "audit.csv", "outlier")[0][:3]


def test_the_heat_is_where_a_model_looks():
    def corner(x, state):
        return (x[:5, -5:] ** 2).sum(keepdims=True), state

    config = Config().settle_model(et.data.digits().resized((20, 20)))
    (shown,) = _answers.pictures_of(config, corner, None, et.data.digits(), [0], np.ones((1, 1)))
    redness = shown["where it looks"] @ np.array([1, 0, -1])
    assert redness[:4, -4:].min() > 30
    assert redness[12:].max() < 3


@pytest.mark.slow
def test_the_report_pools_folds_and_leads_with_mistakes(tmp_path):
    runs, right = [tmp_path / "1", tmp_path / "2"], []
    for run in runs:
        command("classify train", SMALL, f"--steps 40 --fold {run.name}/3 --run-dir", run)
        command("classify predict", run)
        right += [x["class"] == x["truth"] for x in read_csv(run / "predictions.csv")]
    command("report", *runs)
    page = (runs[0] / "report.html").read_text()
    cells = re.findall(r">([^<]+)</td>", page[page.index(">2 of 3, pooled") :])
    assert (cells[1], cells[3]) == (f"{len(right):,}", f"{np.mean(right):.3f}")
    assert page.index("Out-of-fold") < page.index("Worst mistakes") < page.index("<h2>Curves")


def test_the_range_test_finds_where_a_quadratic_diverges(tmp_path, capsys):
    def loss_fn(model, x, key):  # Plain descent diverges from a rate of 1 / 50.
        return 50 * (model**2).sum() + 1

    sgd = et.OptimizerConfig(name="sgd", momentum=0.0)
    config = et.TrainConfig(9, tmp_path / "run", batch_size=8, optimizer=sgd, find_rate=True)
    loader = config.make_loader(np.zeros(8, "f4"))
    step = config.make_step(loss_fn, loader)
    with pytest.raises(SystemExit, match="0"):
        config.fit(step, step.init(jax.numpy.ones(2), key=models.KEY), loader)
    printed = capsys.readouterr().out
    assert 5e-4 <= float(printed.split()[-1]) <= 1 / 50
    assert printed.count("*") > 20
    assert not (tmp_path / "run").exists()
    step = et.make_step(loss_fn, sgd.build())
    with pytest.raises(et.InputError, match="the configuration's make_step"):
        config.fit(step, step.init(jax.numpy.ones(2), key=models.KEY), loader)


@pytest.mark.slow
def test_the_range_test_suggests_nothing_for_a_head_that_learns_at_any_rate(capsys):
    with pytest.raises(SystemExit, match="0"):  # Its loss is lowest at 4e-6, and 1e-2 trains best.
        command("regress train --find-rate --devices 1")
    assert "suggests no rate" in capsys.readouterr().out


def damaged_folder(folder):
    for number in range(24):
        path = folder / ("train" if number < 16 else "val") / "ab"[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 256, (40, 40, 3), "u1")
        Image.fromarray(noise).save(path)
    path.write_bytes(path.read_bytes()[:700])
    return path


@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")
def test_a_damaged_image_is_never_scored(tmp_path, capsys):
    bad, run = damaged_folder(tmp_path / "data"), tmp_path / "run"
    flags = "classify train --steps 2", SMALL, "--data", tmp_path / "data", "--run-dir", run
    assert "add --read.replace-unreadable" in refusal(capsys, *flags)
    command(*flags, "--read.replace-unreadable")
    valid = json.loads((run / "summary.json").read_text())["valid"]
    assert (np.sum(valid["confusion"]), "top5" in valid) == (7, False)
    command("classify predict", run, bad.parent)
    assert [Path(x["image"]).stem for x in read_csv(run / "predictions.csv")] == ["17", "19", "21"]
    assert "add --skip-unreadable" in refusal(capsys, "classify evaluate", run, bad.parents[1])
    command("classify evaluate", run, bad.parents[1], "--skip-unreadable")
    assert json.loads(capsys.readouterr().out)["examples"] == 7

    images = et.data.open_images(tmp_path / "data", replace_unreadable=True).valid
    step, state = et.for_inference(models.linear())
    counted = et.evaluate(
        step, state, et.Loader(images, 8), lambda m, x, key: {"n": et.Sum(len(x["label"]))}
    )
    assert counted["n"] == 7


@pytest.mark.slow
def test_a_frozen_backbone_runs_once_and_gives_the_same_run(run_dir, digits, tmp_path, monkeypatch):
    flags = f"{SMALL} --model.pretrained {run_dir} --freeze backbone --steps 3ep --eval-every 1ep"
    config = et.parse_config(Config, [*flags.split(), "--data", str(digits)])
    seen, read = [], et.data.ImageSource.take

    def counting(self, indices):
        seen.append(len(indices))
        return read(self, indices)

    monkeypatch.setattr(et.data.ImageSource, "take", counting)
    cached = train(dataclasses.replace(config, run_dir=tmp_path / "whole"))
    assert sum(seen) < 1.2 * len(et.data.digits())
    train(dataclasses.replace(config, run_dir=tmp_path / "paused", stop_at=70))
    resumed = train(dataclasses.replace(config, run_dir=tmp_path / "paused"))
    models.assert_identical(resumed.state.model, cached.state.model)
    monkeypatch.setattr(Config, "with_features", lambda self, step, state, *images: images)
    plain = train(dataclasses.replace(config, run_dir=None))
    models.assert_close(plain.state.model, cached.state.model, 1e-4)
