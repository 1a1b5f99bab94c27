"""The code on each page of the reference runs, and does what the page says."""

import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors

import eqtrain as et
from eqtrain import cli
from tests.docs.pages import PAGES, blocks, run
from tests.export import consumer
from tests.processes import ROOT
from tests.recipes.commands import command
from tests.run.job import read_csv
from tests.vision import published


def test_every_page_with_python_has_a_test_and_every_block_a_known_language():
    for page, path in PAGES.items():
        fences = re.findall(r"(?m)^```(.*)", path.read_text(encoding="utf-8"))
        assert set(fences[::2]) <= {"python", "sh", "yaml", "text"}, page
        test = f"test_{page.lower().replace('-', '_')}"
        is_tested = test in globals() or Path(__file__).with_stem(test).exists()
        is_tested |= page in cli.RECIPES  # In test_own_models.py.
        assert is_tested or "python" not in fences, page


def test_readme():
    """Its only block is the quickstart, which has a test of its own."""
    (block,) = blocks("README", "python")
    assert (ROOT / "examples" / "quickstart.py").read_text().endswith(block)


@pytest.mark.slow
def test_the_walkthrough_of_a_folder_of_photos():
    """A folder of the hub's name is read in the hub's place."""
    (folder := Path("timm/resnet18.a1_in1k")).mkdir(parents=True)
    published.write_resnet18(folder)
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": {"input_size": [3, 32, 32]}}))
    rng = np.random.default_rng(0)
    for number in range(44):
        where = "new-photos" if number >= 40 else f"photos/{('cat', 'dog')[number % 2]}"
        pixels = rng.integers(0, 100, (36, 40, 3)) + 150 * np.eye(3)[number % 2]
        et.save_image(f"{where}/{number}.png", pixels.astype(np.uint8))
    for block in blocks("photos", "sh"):
        command(block.removeprefix("eqtrain "), "--devices 1" * (" train " in block))
    assert Path("audit.html").exists() and Path("runs/photos/report.html").exists()
    rows = read_csv("runs/photos/predictions.csv")
    (exported,) = consumer.run_onnx(Path("pets.onnx"), [row["image"] for row in rows])
    np.testing.assert_allclose(exported.max(1), [float(x["probability"]) for x in rows], atol=1e-4)


def test_step():
    names = run("step")
    assert names["logits"].shape == (len(names["data"]["x"]), 3)
    assert names["measured"]["accuracy"] == np.mean(names["logits"].argmax(1) == names["data"]["y"])
    assert {"critic/loss", "generator/loss"} <= names["both"].keys()
    assert 0 < names["contrasted"]["loss"] < np.log(32)
    ts = names["ts"]
    assert names["fitted"]["loss"] == pytest.approx(
        np.mean((np.exp(-ts) - np.exp(-2 * ts)) ** 2), 1e-5
    )
    np.testing.assert_allclose(names["found"].state.model, 3, atol=0.02)


@pytest.mark.slow
def test_steering():
    names = run("steering")
    assert abs(names["clipped"].state.model.layers[1].weight).max() <= 1
    assert names["lowered"].train["learning_rate"] < 0.05
    assert names["unfrozen"].state.opt_state.inner_state[0].mu.layers[0].weight.any()
    assert names["grown"].step == 20
    assert names["winner"].opt_state.hyperparams["learning_rate"] == np.float32(0.1)


def test_finetuning():
    names = run("finetuning")
    base, theirs, data = names["base"], names["theirs"], names["data"]
    np.testing.assert_allclose(base.layers[0].weight, theirs["net.fc.kernel"].T, atol=1e-6)
    before, tuned, merged, again = (
        np.asarray(jax.jit(lambda x, name=name: jax.vmap(names[name])(x))(data["x"]))
        for name in ("base", "tuned", "merged", "again")
    )
    assert np.mean((tuned - data["y"]) ** 2) < np.mean((before - data["y"]) ** 2) / 10
    np.testing.assert_allclose(merged, tuned, atol=1e-5)
    np.testing.assert_array_equal(again, tuned)
    with safetensors.safe_open("adapters.safetensors", "np") as file:
        assert sorted(file.keys()) == [f"layers.{n}.lora_{x}" for n in "01" for x in "ab"]


def test_sampling():
    names = run("sampling")
    assert names["balanced"].batch(0)["label"].mean() == pytest.approx(0.5, abs=0.1)
    assert names["mixed"].batch(0).mean() == pytest.approx(0.25, abs=0.1)


def test_export():
    names = run("export")
    np.testing.assert_allclose(names["from_onnx"], names["from_jax"], atol=1e-6)
    assert json.loads(Path("model.onnx.json").read_text())["classes"] == ["cat", "dog"]


def test_sharding():
    names = run("sharding")
    weight, up = names["state"].model.layers[0].weight, names["typed"].model["up"]
    assert up.sharding.shard_shape(up.shape) == (8, 128)
    assert weight.sharding.shard_shape(weight.shape) == (len(weight) // 2, weight.shape[1])


def test_data():
    for number in range(150):
        et.save_image(f"photos/{number % 2}/{number}.png", np.full((4, 6, 3), number, np.uint8))
    rows = [(f"{number}.png", number, number // 3) for number in range(30)]
    et.data.write_csv("Data_Entry_2017.csv", ["Image Index", "Patient Age", "Patient ID"], rows)
    names = run("data")
    assert names["loader"].batch(0)["image"].shape == (128, 64, 64, 3)
    assert (len(names["train"]), len(names["valid"])) == (27, 3)


def test_runs():
    names = run("runs")
    assert json.loads(Path("runs/a/summary.json").read_text())["valid"]["loss"] < 1e-3
    assert list(Path("runs/b/samples").glob("weights_*.png"))
    outputs = jax.vmap(names["result"].state.model)(names["x"][:5])
    np.testing.assert_allclose(outputs, names["data"]["y"][:5], atol=0.1)


def test_configuration(monkeypatch):
    (text,) = blocks("configuration", "yaml")
    Path("settings.yaml").write_text(text)
    monkeypatch.setattr("sys.argv", shlex.split("x --config settings.yaml --steps 2 --width 8"))
    names = run("configuration")
    assert (names["config"].optimizer.learning_rate, names["result"].step) == (1e-4, 2)
    assert names["result"].state.model.layers[0].out_features == 8


@pytest.mark.slow
def test_vision():
    """A folder of the hub's name is read in the hub's place."""
    (folder := Path("timm/resnet18.a1_in1k")).mkdir(parents=True)
    published.write_resnet18(folder)
    et.save_image("cat.jpg", np.zeros((40, 50, 3), np.uint8))
    names = run("vision")
    assert np.isfinite(names["logits"]).all()
    assert (names["mine"].head.weight.shape[1], names["mine"].backbone.norm.inference) == (37, True)


@pytest.mark.slow
def test_ops():
    names = run("ops")
    model, tokens = names["state"].model, names["batch"][0]
    hidden = model.embedding.weight[tokens[:-1]]
    for block in model.blocks:
        hidden = block(hidden)
    assert ((hidden @ model.embedding.weight.T).argmax(1) == tokens[1:]).all()


@pytest.mark.slow
def test_porting():
    names = run("porting")
    before, after = (names["loss_fn"](names[x], names["data"], None) for x in ("trained", "ported"))
    assert max(before, after) < 0.01 * names["data"]["y"].var()
