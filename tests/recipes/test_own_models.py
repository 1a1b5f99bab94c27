"""Each recipe trains, resumes, predicts and exports with a model that is defined here."""

import dataclasses
import importlib
import json
import re
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from tests import models
from tests.recipes.commands import command, picture, refusal
from tests.run.job import read_csv

HERE = "tests.recipes.test_own_models"


class Normed(eqx.Module):
    linear: eqx.nn.Linear
    norm: et.vision.BatchNorm

    def __call__(self, image, state):
        return self.norm(self.linear(image.ravel()), state)


def backbone(image_shape, *, key):
    return Normed(eqx.nn.Linear(int(np.prod(image_shape)), 16, key=key), et.vision.BatchNorm(16))


def halves(image_shape, *, key):
    size = int(np.prod(image_shape))
    encoder = eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(size, 6, key=key)])
    return encoder, eqx.nn.Linear(3, size, key=key)


def encoder(*, key):
    return et.vision.Conv(3, 5, 3, key=key), 1


class Pushes(eqx.Module):
    linear: eqx.nn.Linear

    def __call__(self, graph):
        return graph.received(jax.vmap(self.linear)(graph.edge_features))


def simulator(graph, *, key):
    return Pushes(eqx.nn.Linear(graph.edge_features.shape[1], graph.offsets.shape[1], key=key))


CASES = {
    "classify": (backbone, "--batch-size 16", "predict", "predictions.csv"),
    "regress": (backbone, "--batch-size 16 --head-width 4", "predict", "predictions.csv"),
    "vae": (halves, "--batch-size 16 --image-size 7", "generate", "samples/generated.png"),
    "superres": (
        encoder,
        "--batch-size 2 --patch.size 6 --valid-patches 2",
        "evaluate --scales 30 --no-ensemble",
        "evaluation.csv",
    ),
    "particles": (
        simulator,
        "--rollout.count 1 --rollout.frames 2",
        "rollout --count 1 --frames 2",
        "rollouts/valid/summary.json",
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")
@pytest.mark.parametrize("recipe", CASES)
def test_a_model_of_ones_own_has_the_whole_recipe(recipe, tmp_path, capsys):
    build, flags, verb, output = CASES[recipe]
    config, train, model = (
        importlib.import_module(f"eqtrain.recipes.{recipe}.{x}")
        for x in ("config", "train", "model")
    )
    flags += " --steps 6 --devices 1 --optimizer.warmup 0 --quiet"
    builder, run = f"--model.builder {HERE}:{build.__name__}", tmp_path / "run"
    given = et.parse_config(config.Config, flags.split())
    whole = train.train(dataclasses.replace(given, run_dir=tmp_path / "whole"), model=build)

    command(recipe, "train", flags, builder, "--stop-at 3 --run-dir", run)
    paused = model.load(run, "last", model=build)[0]
    for without in ["resume", run], [recipe, "train", flags, "--run-dir", run], ["export", run]:
        assert "--model.builder" in refusal(capsys, *without)
    command("resume", run, builder)
    resumed, unbroken = (model.load(x, "last", model=build)[0] for x in (run, tmp_path / "whole"))
    models.assert_identical(*map(jax.tree.leaves, eqx.filter([resumed, unbroken], eqx.is_array)))
    assert not eqx.tree_equal(paused, resumed)

    name, *options = verb.split()
    command(recipe, name, run, *options, builder)
    command("export", run, builder)
    command("report", run, builder)
    assert (run / output).stat().st_size
    assert json.loads((run / "model.jaxexport.json").read_text())
    assert "Missing" not in (run / "report.html").read_text()
    if recipe == "classify":
        right = [row["class"] == row["truth"] for row in read_csv(run / output)]
        assert np.mean(right) == pytest.approx(whole.valid["top1"])
    if recipe == "vae":
        assert picture(run / output).std() > 0
        np.save(tmp_path / "flat.npy", latents := np.float32([[0, 1, 2]]))
        command("vae decode", run, tmp_path / "flat.npy", "--weights last", builder)
        expected = 127.5 * (1 + np.asarray(resumed.decode(jnp.asarray(latents[0]))))
        np.testing.assert_allclose(
            picture(run / "decoded/0000.png").ravel(), expected.ravel(), atol=1
        )


class Stock(eqx.Module):
    norm: eqx.nn.BatchNorm

    def __call__(self, image, state):
        return self.norm(image.ravel(), state)


def stock(image_shape, *, key):
    return Stock(eqx.nn.BatchNorm(image_shape[0] * image_shape[1], "batch", mode="batch"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")
def test_the_backbone_of_such_a_run_is_audited_with_and_started_from(tmp_path, capsys):
    from eqtrain.recipes.classify.model import load

    np.savez(data := tmp_path / "data.npz", **et.data.digits().take(np.arange(100)))
    builder, first = f"--model.builder {HERE}:stock", tmp_path / "first"
    train = "classify train --batch-size 16 --devices 1 --data", data, builder
    command(*train, "--steps 2 --run-dir", first)
    command(*train, "--steps 0 --model.pretrained", first, "--run-dir", tmp_path / "second")
    states = [jax.tree.leaves(load(tmp_path / x, model=stock)[1]) for x in ("first", "second")]
    models.assert_identical(*states)
    assert any(x.ndim == 0 and x == 2 for x in states[1])  # It counts its batches.

    audit = "classify audit --data", data, "--pretrained", first, "--output", tmp_path
    assert "imports no code" in refusal(capsys, *audit)
    command(*audit, builder)
    assert (tmp_path / "audit.csv").exists()
    assert "dropout has no effect" in refusal(capsys, *train, "--model.dropout 0.1")


def test_neither_a_run_nor_a_file_imports_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("loud.py").write_text("open('ran', 'w').close()\nraise ImportError('stopped')")
    Path("settings.yaml").write_text("model: {builder: 'loud:build'}")
    assert "imports no code" in refusal(capsys, "classify train --config settings.yaml")
    assert not Path("ran").exists()
    path = list(sys.path)
    assert "stopped" in refusal(capsys, "classify train --model.builder loud.py:build")
    assert Path("ran").exists()
    assert sys.path == path
    for name in "json.loads", "json:__name__":
        assert "names no function" in refusal(capsys, "classify train --model.builder", name)


def test_a_wrong_result_of_a_builder_is_explained():
    from eqtrain.recipes.vae.config import Config
    from eqtrain.recipes.vae.train import train

    config = Config(run_dir=None, devices=1)
    with pytest.raises(et.InputError, match="must return a pair"):
        train(config, model=backbone)
    with pytest.raises(et.InputError, match="function that builds one, but is a Linear"):
        train(config, model=models.linear())
    with pytest.raises(et.InputError, match=r"decoder must put out \(8, 8, 1\)"):
        train(config, model=lambda shape, key: (halves(shape, key=key)[0], eqx.nn.Identity()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")
@pytest.mark.parametrize("recipe", CASES)
def test_the_model_on_each_recipes_page_trains(recipe, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / f"{recipe}.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(# my_models\.py\n.*?)```", page, re.DOTALL)
    assert len(code.splitlines()) < 30
    monkeypatch.chdir(tmp_path)
    Path(f"{recipe}_models.py").write_text(code)
    flags = CASES[recipe][1].replace("--image-size 7", ""), "--steps 2 --devices 1 --run-dir run"
    command(recipe, "train", *flags, f"--model.builder {recipe}_models:build")
    assert np.isfinite(json.loads(Path("run/summary.json").read_text())["valid"]["loss"])
