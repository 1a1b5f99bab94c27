import csv
import dataclasses
import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes._answers import outputs_of
from eqtrain.recipes.classify.calibration import Calibration
from eqtrain.recipes.classify.config import PRESETS, AugmentConfig, Config
from eqtrain.recipes.classify.data import (
    complete_config,
    open_data,
    training_loader,
    validation_images,
)
from eqtrain.recipes.classify.loss import make_loss
from eqtrain.recipes.classify.metrics import scores
from eqtrain.recipes.classify.model import load
from eqtrain.recipes.classify.review import review
from eqtrain.recipes.classify.train import train
from tests import models
from tests.recipes.commands import command, picture, refusal
from tests.run.job import read_csv
from tests.vision import definitions as define, published

TINY = """--model.name resnet4 --image-size 8 --batch-size 8 --devices 1 --optimizer.warmup 2
    --optimizer.learning-rate 0.2 --valid-fraction 0.2"""
COLOURS = {"=red": (220, 30, 30), "blå": (30, 30, 220), "green": (30, 220, 30)}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(40):
        name = list(COLOURS)[number % 3]
        noise = rng.integers(-30, 30, (10 + number % 5, 12, 3))
        et.save_image(folder / name / f"{number}.png", (noise + COLOURS[name]).astype("u1"))
    return folder


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("classify") / "run"
    command(
        "classify train --steps 10ep --eval-every 5ep", TINY, "--data", photos, "--run-dir", folder
    )
    return folder


def test_training_reports_accuracy_and_confusion(run_dir):
    assert [row["step"] for row in read_csv(run_dir / "valid.csv")] == ["20", "40"]
    valid = json.loads((run_dir / "summary.json").read_text())["valid"]
    assert (valid["top1"], np.trace(valid["confusion"])) == (1, 8)
    with (run_dir / "confusion.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.reader(file))[1:] == ["'=red", "blå", "green"]
    for name in ("inputs_step0000040", "confusion_step0000040"):
        assert picture(run_dir / "samples" / f"{name}.png").std() > 0


def test_predict_names_the_classes_of_files_and_folders(run_dir, photos, tmp_path):
    et.save_image(single := tmp_path / "single.JPG", np.full((30, 9, 3), COLOURS["blå"], "u1"))
    command("classify predict", run_dir, photos / "green", single, "--top 9")
    with (run_dir / "predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == ["green"] * 13 + ["blå"]
    assert rows[-1]["image"] == str(single)
    shares = [float(rows[0][f"probability{rank}"]) for rank in ("", "_2", "_3")]
    assert (sum(shares), sorted(shares, reverse=True)) == (pytest.approx(1, abs=1e-5), shares)


def test_evaluate_matches_classes_by_name(run_dir, photos, tmp_path, capsys):
    table = tmp_path / "test.csv"
    rows = [(str(path), "green") for path in [*photos.glob("green/*"), photos / "blå" / "1.png"]]
    et.data.write_csv(table, ["file", "label"], rows)
    command("classify evaluate", run_dir, table)
    measured = json.loads(capsys.readouterr().out)
    assert (measured["examples"], measured["top1"]) == (14, pytest.approx(13 / 14))
    assert (measured["top1_baseline"], measured["macro_f1"]) == pytest.approx((1, 26 / 27 / 2))
    assert "also an input" in refusal(capsys, "classify predict", run_dir, table, "--output", table)
    own = run_dir / "train.csv"
    assert "run's own files" in refusal(capsys, "classify predict", run_dir, table, "--output", own)
    et.data.write_csv(table, ["file", "label"], [(rows[0][0], "pink")])
    assert "no class 'pink'" in refusal(capsys, "classify evaluate", run_dir, table)


def test_predict_writes_the_truth_and_the_loss_where_they_are_known(
    run_dir, photos, tmp_path, capsys
):
    def predicted(*paths):
        command("classify predict", run_dir, *paths, "--top 9 --weights last")
        with (run_dir / "predictions.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    rows, valid = predicted(), json.loads((run_dir / "summary.json").read_text())["valid"]
    assert "8 images, with the weights of step 40" in capsys.readouterr().out
    assert list(rows[0])[:4] == ["image", "class", "probability", "class_2"]
    assert [row["truth"].lstrip("'") for row in rows] == [
        Path(x["image"]).parent.name for x in rows
    ]
    losses, chances = ([float(row[name]) for row in rows] for name in ("loss", "probability"))
    assert valid["top1"] == 1
    np.testing.assert_allclose(losses, -np.log(chances), atol=1e-5)

    files, labels = sorted(photos.glob("green/*"))[:8], ["", "pink", "blå", *["green"] * 5]
    et.data.write_csv(tmp_path / "a.csv", ["file", "label"], zip(files, labels, strict=True))
    rows = predicted(tmp_path / "a.csv")
    assert [row["truth"] for row in rows] == labels
    assert [row["loss"] for row in rows[:2]] == ["", ""]
    assert float(rows[2]["loss"]) > np.log(2)
    assert float(rows[3]["loss"]) == pytest.approx(-np.log(float(rows[3]["probability"])), 1e-3)


def test_the_review_finds_an_image_with_the_wrong_label(run_dir, photos):
    images = validation_images(load(run_dir)[2])
    true, labels = images.labels[3], images.labels.copy()
    labels[3] = wrong = (true + 1) % 3
    relabelled = dataclasses.replace(images, labels=labels)
    with mock.patch("eqtrain.recipes.classify.review.validation_images", return_value=relabelled):
        sections = review(run_dir).sections()
    names, count = (images.classes[wrong], images.classes[true]), (labels == wrong).sum()
    (row,) = (row for row in sections["Scores by class"] if row["times"])
    assert (row["class"], row["most often mistaken for"]) == names
    assert (row["images"], row["recall"]) == (count, pytest.approx(1 - 1 / count))
    (mistake,) = sections["Worst mistakes, and where the model looks"]
    assert (mistake["file"], mistake["truth"], mistake["prediction"]) == (images.name(3), *names)
    assert (mistake["image"].shape, mistake["image"].dtype) == ((8, 8, 3), np.uint8)


def test_export_gives_probabilities(run_dir):
    command("export", run_dir)
    exported = jax.export.deserialize(bytearray((run_dir / "model.jaxexport").read_bytes()))
    images = np.uint8(list(COLOURS.values()))[:, None, None] * np.ones((8, 8, 1), "u1")
    assert exported.call(images).argmax(1).tolist() == [0, 1, 2]


def test_a_packed_store_and_a_paused_run_give_the_same_weights(run_dir, photos, tmp_path):
    command("pack", photos, store := tmp_path / "photos.h5")
    flags = "--steps 10ep --stop-at 7", TINY, "--data", store, "--run-dir", tmp_path / "run"
    command("classify train", *flags)
    command("resume", tmp_path / "run")
    models.assert_identical(*(load(x, "last")[:2] for x in (run_dir, tmp_path / "run")))


@pytest.mark.slow
def test_devices_do_not_change_an_augmented_run(photos):
    augment = AugmentConfig(policy="cutmix_mixup", crop_area=(0.5, 1), flip=True, erase=0.5)
    config = Config(
        steps=3,
        run_dir=None,
        quiet=True,
        data=photos,
        image_size=8,
        batch_size=8,
        valid_fraction=0,
        best_metric=None,
        augment=augment,
        model=kit.BackboneConfig(name="resnet4"),
        optimizer=et.OptimizerConfig(name="sgd", learning_rate=0.1),
    )
    one, four = (train(dataclasses.replace(config, devices=n)).state for n in (1, 4))
    models.assert_close(one, four, 1e-5)


def test_whole_images_go_to_the_device_with_their_aspect(photos):
    config = Config(image_size=8, channels=3, augment=AugmentConfig(crop_area=(0.5, 1)))
    loader = training_loader(
        dataclasses.replace(config, batch_size=40), et.data.open_images(photos).train
    )
    assert loader.batch(0)["image"].shape == (40, 12, 12, 3)
    np.testing.assert_allclose(np.unique(loader.batch(0)["aspect"]), 12 / np.arange(14, 9, -1))


def test_the_loss_smooths_the_target():
    config = Config(image_size=1, channels=3, classes=("a", "b", "c"))
    batch = {"image": np.uint8([[[[255, 0, 90]]], [[[9, 200, 0]]]]), "label": np.array([0, 2])}
    context = et.Context(jnp.int32(0), models.KEY, True, lambda x: x)
    identity = lambda x, state, key: (x.ravel(), state)  # noqa: E731
    loss, metrics, _ = make_loss(config)(
        identity, batch, models.KEY, {"a": jnp.ones(())}, context=context
    )
    logits = (batch["image"][:, 0, 0] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    targets = 0.9 * np.eye(3)[[0, 2]] + 0.1 / 3
    assert loss == pytest.approx(-(targets * np.log(define.softmax(logits))).sum(1).mean(), 1e-5)
    assert metrics["top1"] == 0.5


def test_top_k_counts_neither_ties_nor_nan_as_right():
    logits, labels = define.random(64, 8), np.arange(64) % 8
    ranks = (np.argsort(-logits, 1) == labels[:, None]).argmax(1)
    for given, top1, top5 in [
        (logits, np.mean(ranks < 1), np.mean(ranks < 5)),
        (0 * logits, 1 / 8, 5 / 8),
        (np.nan * logits, 0, 0),
    ]:
        measured = scores(given, labels, Calibration())
        assert (measured["top1"], measured["top5"]) == (top1, top5)
    expected = np.eye(8)[labels].T @ np.eye(8)[logits.argmax(1)]
    np.testing.assert_array_equal(scores(logits, labels, Calibration())["confusion"], expected)


def test_scores_by_class():
    # Class 3 is predicted but never true, and class 4 is neither.
    logits = define.random(61, 5) - [0, 0, 0, 0, 99]
    labels = np.digitize(np.arange(61), [40, 57])
    measured = scores(logits, labels, Calibration())
    matrix = np.eye(4)[labels].T @ np.eye(4)[logits.argmax(1)]
    hits, shown = matrix.diagonal(), matrix.sum(1)
    expected = np.mean(hits[:3] / shown[:3]), np.mean(2 * hits / (shown + matrix.sum(0))), 40 / 61
    names = "balanced_top1", "macro_f1", "top1_baseline"
    assert [measured[name] for name in names] == pytest.approx(expected, 1e-6)


def test_a_flip_averages_the_logits_of_an_image_and_its_mirror_image():
    config = Config(image_size=(1, 2), channels=1, model=kit.BackboneConfig(mean=(0,), std=(1,)))
    for flip, expected in [(False, [1, 0]), (True, [0.5, 0.5])]:
        image = jnp.uint8([[[[255], [0]]]])
        logits = outputs_of(config, lambda x, s: (x.ravel() ** 2, s), None, image, flip=flip)
        np.testing.assert_allclose(logits, [expected])


def test_the_original_schedule_scales_with_the_batch_and_spans_the_run():
    config = PRESETS["original"]
    optimizer = config.optimizer.build(3000, steps_per_epoch=10, batch_size=1024)

    def advance(state, _):
        state = optimizer.update(jnp.ones(1), state, jnp.ones(1))[1]
        return state, state.hyperparams["learning_rate"]

    rates = jax.lax.scan(advance, optimizer.init(jnp.ones(1)), length=3001)[1]
    np.testing.assert_allclose(rates[np.array([0, 50, 1525, 3000])], [0, 1e-3, 5.05e-4, 1e-5], 1e-4)


@pytest.mark.slow
def test_a_frozen_backbone_keeps_its_weights_and_statistics(photos, tmp_path):
    tensors = published.write_resnet18(tmp_path)
    flags = "--model.pretrained", tmp_path, "--freeze backbone --steps 3 --data", photos
    with pytest.warns(et.EqtrainWarning, match="resnet18, which is used in place of resnet4"):
        command("classify train", TINY, *flags, "--run-dir", tmp_path / "run")
    (tmp_path / "model.safetensors").unlink()  # The run needs it no more.
    model, state, config = load(tmp_path / "run")
    assert (config.model.name, config.model.crop) == ("resnet18", "timm_center_0.875")
    running = state.get(model.backbone.norm.statistics)
    np.testing.assert_array_equal(running["mean"], tensors["bn1.running_mean"])
    np.testing.assert_array_equal(model.backbone.norm.weight, tensors["bn1.weight"])
    assert np.any(model.head.weight)


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_a_published_model_predicts_classes_or_tags_as_it_was_trained_to(kind, tmp_path):
    tensors = published.write_vit(tmp_path)
    settings = {"num_attention_heads": 2, "problem_type": f"{kind}_label_classification"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    et.save_image(photo := tmp_path / "white.png", np.full((9, 9, 3), 255, "u1"))
    command("classify predict", tmp_path, photo, "--output", tmp_path / "a.csv")
    (row,) = read_csv(tmp_path / "a.csv")
    logits = published.vit_logits(tensors, np.ones((8, 8, 3)))
    expected = 1 / (1 + np.exp(-logits)) if kind == "multi" else -np.sort(-define.softmax(logits))
    found = [float(x) for name, x in row.items() if name.startswith("probability")]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_fine_tuning_in_bf16_moves_the_whole_model(photos, tmp_path):
    stored = published.write_vit(tmp_path)["vit.layernorm.weight"]
    flags = "--model.pretrained", tmp_path, "--precision bf16 --steps 4 --data", photos
    command("classify train", TINY, "--model.name resnet8", *flags, "--run-dir", tmp_path / "run")
    moved = np.abs(load(tmp_path / "run")[0].backbone.norm.weight - stored)
    assert 0 < moved.min() <= moved.max() < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.name vgg", "There is no model 'vgg'"),
        ("--model.heads 2", "resnet4 has no option heads"),
        ("--model.mean 0.5 0.5", "Give each one value, or one for each channel"),
        ("--augment.policy trivial", "cannot be 'trivial'"),
        ("--classes green blå", "no class '=red'"),
        ("--steps 5years", "Give steps, as 100, or epochs"),
        ("--label-smoothing 1", "label_smoothing must lie"),
        ("--fold 0/5", "K from 1 to N"),
        ("--fold 1/5", "--fold and --valid-fraction"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(flags, message, photos, tmp_path, capsys):
    run = "--data", photos, "--run-dir", tmp_path / "run"
    assert message in refusal(capsys, "classify train", TINY, flags, *run)
    assert not (tmp_path / "run").exists()


def test_what_was_measured_follows_the_data_unless_weights_depend_on_it(run_dir, photos, tmp_path):
    for number in range(12):
        shape = (3, 40, 3) if number == 0 else (20, 24, 3)
        et.save_image(tmp_path / ["blå", "green"][number % 2] / f"{number}.png", np.ones(shape))
    images, stored = et.data.open_images(tmp_path).train, Config.of_run(run_dir)
    given = et.parse_config(Config, ["--config", str(run_dir), "--image-size", "None"])
    fresh = complete_config(given, images)
    assert (fresh.image_size, fresh.model.mean, fresh.classes) == (
        (20, 24),
        (1, 1, 1),
        images.classes,
    )
    tuned = dataclasses.replace(
        given, init_weights=run_dir, run_dir=tmp_path / "run", data=tmp_path
    )
    train(dataclasses.replace(tuned, steps=0))
    inherited = Config.of_run(tmp_path / "run")
    assert (inherited.model, inherited.classes) == (stored.model, stored.classes)


def test_evaluate_uses_no_other_data_for_the_runs_own(run_dir, photos, tmp_path, capsys):
    given = dataclasses.replace(Config.of_run(run_dir, as_given=True), steps=0)
    digits = {"x": np.zeros((20, 8, 8, 3), "u1"), "y": np.arange(20) % 10}
    train(dataclasses.replace(given, data=None, run_dir=tmp_path / "a"), digits)
    assert "was given in Python" in refusal(capsys, "classify evaluate", tmp_path / "a")
    train(dataclasses.replace(given, valid_fraction=0, run_dir=tmp_path / "b"))
    assert "held no data out" in refusal(capsys, "classify evaluate", tmp_path / "b")


def test_training_introduces_the_classes_and_warns_if_it_learns_nothing(photos, capsys):
    config = et.parse_config(Config, [*TINY.split(), "--data", str(photos), "--steps", "1"])
    # The one step has the rate 0, so all logits stay 0.
    with pytest.warns(et.EqtrainWarning, match="no better than always answering"):
        train(dataclasses.replace(config, run_dir=None))
    first, header, *rows = capsys.readouterr().err.splitlines()[:5]
    assert first == "32 images for training, and 8 images for validation."
    assert header.split() == ["3", "classes", "train", "valid"]
    counts = {name: int(a) + int(b) for name, a, b in map(str.split, rows)}
    assert counts == {"=red": 14, "blå": 13, "green": 13}


def test_one_of_a_kind_is_introduced_in_the_singular(capsys):
    images = et.data.open_images({"x": np.zeros((2, 8, 8), "u1"), "y": np.arange(2)}).train
    Config().introduce(images, images.select(np.arange(1)))
    assert capsys.readouterr().err.startswith("2 images for training, and 1 image for validation.")


def test_of_many_classes_the_commonest_and_the_rarest_are_introduced(capsys):
    labels = np.array([*range(1, 1000), 700])
    images = et.data.open_images({"x": np.zeros((1000, 8, 8), "u1"), "y": labels}).train
    Config().introduce(images, None)
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert (len(lines), lines[2], lines[7], lines[12]) == (
        14,
        ["700", "2"],
        ["(990", "more)"],
        ["0", "0"],
    )


@pytest.mark.parametrize("groups", [np.arange(60), np.sqrt(3 * np.arange(60)).astype(int)])
def test_the_folds_partition_the_data_by_group_whatever_the_seed(groups):
    data = {"x": np.zeros((60, 8, 8), "u1"), "y": np.arange(60) // 54, "who": groups}
    read = kit.ReadConfig(group_column="who")
    folds = [open_data(Config(fold=f"{k}/3", seed=k, read=read), data)[:2] for k in (1, 2, 3)]
    names = [valid.name(n) for _, valid in folds for n in range(len(valid))]
    assert len(names) == len(set(names)) == 60
    for rest, valid in folds:
        assert len(rest) + len(valid) == 60 and abs(len(valid) - 20) <= 1
        assert not set(rest.groups) & set(valid.groups)
    if len(set(groups)) == 60:
        assert [valid.labels.sum() for _, valid in folds] == [2, 2, 2]
    with pytest.raises(et.InputError, match="61 folds need as many"):
        open_data(Config(fold="1/61", read=read), data)


def test_balance_draws_every_class_equally_often():
    data = {"x": np.zeros((200, 8, 8), "u1"), "y": np.arange(200) // 190}
    config = Config(image_size=1, channels=1, model=kit.BackboneConfig(mean=(0,), std=(1,)))
    config = dataclasses.replace(config, balance=True, batch_size=200)
    loader = training_loader(config, et.data.open_images(data).train)
    assert loader.batch(0)["label"].mean() == pytest.approx(0.5, abs=0.1)


def test_images_without_labels_are_refused(photos, tmp_path, capsys):
    run = "--data", photos / "green", "--run-dir", tmp_path / "run"
    assert "have no labels" in refusal(capsys, "classify train", TINY, *run)
