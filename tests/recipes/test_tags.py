"""`classify` with several labels for each image."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import eqtrain as et
from eqtrain.recipes.classify.calibration import Calibration
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import complete_config, open_data
from eqtrain.recipes.classify.loss import make_loss
from eqtrain.recipes.classify.metrics import scores
from eqtrain.recipes.classify.train import train
from tests import models
from tests.recipes.commands import command, refusal
from tests.run.job import read_csv

FINDINGS = "Edema", "Mass", "Pleural_Thickening"
TAGS = *FINDINGS[:2], "No Finding", FINDINGS[2]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The NIH layout, in which each finding lights up one colour."""
    folder, rng = tmp_path_factory.mktemp("nih"), np.random.default_rng(0)
    lines = ["Image Index,Finding Labels,Patient ID,Patient Age,OriginalImage[Width,Height],"]
    for number in range(64):
        has, name = rng.random(3) < 0.4, f"{number // 2:08}_{number % 2:03}.png"
        et.save_image(folder / "images" / name, rng.integers(0, 50, (8, 8, 3)) + 200 * has)
        findings = "|".join(np.array(FINDINGS)[has]) or "No Finding"
        lines.append(f"{name},{findings},{number // 2:08},058Y,8,8")
    (folder / "Data_Entry_2017.csv").write_text("\r\n".join(lines))
    return folder / "Data_Entry_2017.csv"


@pytest.fixture(scope="module")
def run_dir(table):
    flags = """--model.name resnet4 --batch-size 8 --devices 1 --optimizer.warmup 2 --steps 120
        --optimizer.learning-rate 0.2 --fold 1/4 --balance --data"""
    config = et.parse_config(Config, [*flags.split(), str(table)])
    read = dataclasses.replace(config.read, group_column="Patient ID")
    folder = table.parent.with_name(f"{table.parent.name}-run")
    train(dataclasses.replace(config, tag_columns=("Finding Labels",), read=read, run_dir=folder))
    return folder


def test_a_table_in_nihs_form_trains_on_its_findings(run_dir, capsys):
    valid = json.loads((run_dir / "summary.json").read_text())["valid"]
    assert min(valid["map"], valid["macro_f1"]) > 0.9 > 2 * valid["map_baseline"]
    config = Config.of_run(run_dir)
    assert (config.classes, config.multilabel, config.best_metric) == (TAGS, True, "map")
    command("classify evaluate", run_dir)
    assert json.loads(capsys.readouterr().out) == pytest.approx(valid | {"examples": 16}, 1e-4)
    command("report", run_dir)
    by_tag = (run_dir / "report.html").read_text(encoding="utf-8").partition("Scores by tag")[2]
    assert all(f">{tag}</td>" in by_tag for tag in TAGS)


def test_predict_and_export_give_a_probability_for_each_tag(run_dir, table):
    command("classify predict", run_dir, table)
    rows = read_csv(run_dir / "predictions.csv")
    assert [row["truth"] for row in rows] == [row["Finding Labels"] for row in read_csv(table)]
    found = np.array([[float(row[f"probability/{tag}"]) for tag in TAGS] for row in rows])
    truth = np.array([[tag in row["truth"] for tag in TAGS] for row in rows])
    losses = -np.log(np.where(truth, found, 1 - found)).mean(1)
    np.testing.assert_allclose([float(row["loss"]) for row in rows], losses, 1e-3)
    assert [row["tags"] for row in rows] == ["|".join(np.array(TAGS)[x > 0.5]) for x in found]
    command("export", run_dir, "--output", exported := run_dir / "model.onnx")
    images = np.stack([et.data.read_image(row["image"]) for row in rows])
    (outputs,) = onnxruntime.InferenceSession(exported).run(None, {"input": images})
    np.testing.assert_allclose(outputs, found, atol=1e-5)


def test_a_table_with_one_tag_an_image_is_scored_although_it_shows_no_separator(table, tmp_path):
    files, tags = sorted(table.parent.glob("images/*"))[:2], ["No Finding", "Mass"]
    et.data.write_csv(short := tmp_path / "a.csv", ["file", "tags"], zip(files, tags, strict=True))
    config = Config(tag_columns=("tags",))
    assert config.open_test_data(short, **config.label_options).classes == ("Mass", "No Finding")
    found = config.read_truth([short], config.open_unlabelled([short]), **config.label_options)
    assert found == [{"tags": (tag,)} for tag in tags]


def test_what_has_no_meaning_for_tags_is_refused(run_dir, tmp_path, capsys):
    assert "Leave out --top" in refusal(capsys, "classify predict", run_dir, "--top 2")
    said = refusal(capsys, "classify evaluate", run_dir, "--confusion", tmp_path / "a.csv")
    assert "Leave out --confusion" in said


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_head_for_tags_is_kept_for_tags_alone(run_dir, multilabel):
    data = {"x": np.zeros((20, 8, 8, 3), "u1"), "label": np.array(TAGS * 5)}
    config = Config(init_weights=run_dir, run_dir=None, multilabel=multilabel).inherit()
    config = complete_config(config, open_data(config, data)[0])
    assert (config.classes, config.init_only) == (TAGS, () if multilabel else ("backbone",))


def test_the_loss_smooths_each_tag():
    config = Config(image_size=1, channels=3, classes=("a", "b", "c"), multilabel=True)
    batch = {"image": np.uint8([[[[255, 0, 90]]]]), "tags": np.array([[True, False, True]])}
    context = et.Context(jnp.int32(0), models.KEY, True, lambda x: x)
    identity = lambda x, state, key: (x.ravel(), state)  # noqa: E731
    loss, *_ = make_loss(config)(identity, batch, models.KEY, {"a": jnp.ones(())}, context=context)
    logits = (batch["image"][0, 0, 0] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    targets = 0.9 * batch["tags"] + 0.1 / 3
    assert loss == pytest.approx(np.mean(np.logaddexp(0, logits) - targets * logits), 1e-5)


def test_the_scores_take_ties_together_and_leave_out_absent_tags():
    # The tags are: ranked with a tie; scored alike for all images; only predicted; neither.
    logits = np.array([[3, 1, 1, -2], [-1, -1, -1, -1], [1, -1, -1, -1], [-1, -1, -1, -1]], float).T
    tags = np.array([[1, 1, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]], bool).T
    measured = scores(logits, tags, Calibration())
    assert measured["map"] == pytest.approx(((1 + 2 / 3 + 3 / 4) / 3 + 1 / 4) / 2)
    assert measured["map_baseline"] == (3 / 4 + 1 / 4) / 2
    assert (measured["macro_f1"], measured["micro_f1"]) == pytest.approx((4 / 6 / 3, 4 / 8))
    assert np.isnan(scores(np.nan * logits, tags, Calibration())["map"])
