import json
import shutil

import jax
import numpy as np
import pytest

from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.verbs import serving
from tests.export import consumer, runs
from tests.processes import ROOT
from tests.recipes.commands import command, refusal

SHORT = "--steps 3 --batch-size 4 --devices 1 --valid-fraction 0 --image-size 8"
VIT = """--model.name vit_ti_patch16 --model.width 8 --model.depth 1 --model.heads 2
    --model.patch-size 4 --optimizer.warmup 1 --optimizer.learning-rate 0.1"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return runs.write_photos(tmp_path_factory.mktemp("photos"), 10)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("classify") / "run"
    options = VIT, "--read.pixel-range 0 249"
    command("classify train", SHORT, *options, "--data", files[0].parents[1], "--run-dir", folder)
    return folder


def test_a_classifier_gives_what_predict_does_from_its_description(run_dir, files, tmp_path):
    command("export", run_dir, "--output", tmp_path / "a.onnx")
    command("export", run_dir, "--output", tmp_path / "a.bin")
    about = consumer.description(tmp_path / "a.bin")
    assert about["classes"] == consumer.description(tmp_path / "a.onnx")["classes"]
    assert sorted(about["classes"]) == sorted(runs.CLASSES)
    expected = runs.probabilities(run_dir, files, about["classes"])
    assert expected.std(0).min() > 1e-3
    np.testing.assert_allclose(
        consumer.run_onnx(tmp_path / "a.onnx", files)[0], expected, atol=1e-5
    )
    exported = jax.export.deserialize(bytearray((tmp_path / "a.bin").read_bytes()))
    np.testing.assert_allclose(exported.call(consumer.pixels(files, about)), expected, atol=1e-5)


def test_only_an_earlier_export_is_replaced(run_dir, tmp_path, capsys):
    def refused(name, culprit):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert culprit in refusal(capsys, "export", run_dir, "--output", tmp_path / name)
        assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}

    refused("a.pt", "no export to .pt")
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        (tmp_path / name).write_text("{}")
        refused("model.safetensors", f"{name} exists")
        refused("other.safetensors", name)
        (tmp_path / name).unlink()
    for _ in range(2):
        command("export", run_dir, "--output", tmp_path / "model.safetensors")
    assert "from_pretrained" in capsys.readouterr().out
    config = json.loads((tmp_path / "config.json").read_text())
    assert sorted(config["id2label"].values()) == sorted(runs.CLASSES)
    refused("other.safetensors", "config.json exists")
    shutil.copy(tmp_path / "config.json", tmp_path / "a.onnx")
    refused("a.onnx", "a.onnx exists")
    shutil.copy(tmp_path / "config.json", tmp_path / "a.jaxexport")
    refused("a.jaxexport", "a.jaxexport exists")
    (tmp_path / "config.json").write_text(json.dumps(config | {"mine": 1}))
    refused("model.safetensors", "config.json exists")


def test_a_regressor_gives_the_targets_units(files, tmp_path, capsys):
    rows = "".join(f"{file},{1000 + 50 * number}\n" for number, file in enumerate(files))
    (tmp_path / "a.csv").write_text(f"image,target\n{rows}")
    run_dir, path = tmp_path / "run", tmp_path / "a.onnx"
    options = "--channels 1 --head-width 8 --model.name resnet4_v2 --model.crop resize_crop_0.8"
    command("regress train", SHORT, options, "--data", tmp_path / "a.csv", "--run-dir", run_dir)
    command("export", run_dir, "--output", path)
    expected = [float(row["prediction"]) for row in runs.predictions("regress", run_dir, files)]
    np.testing.assert_allclose(consumer.run_onnx(path, files)[0], expected, rtol=1e-6)
    assert consumer.description(path)["target_mean"] == 1275
    message = refusal(capsys, "export", run_dir, "--output", tmp_path / "model.safetensors")
    assert "only the runs of classify" in message


def test_particles_are_refused_as_onnx(tmp_path, capsys):
    run_dir = ROOT / "tests/promises/format_1/paused/particles"
    assert ".jaxexport" in refusal(capsys, "export", run_dir, "--output", tmp_path / "a.onnx")


def test_a_released_vae_encodes_and_reconstructs(files, tmp_path):
    run_dir = shutil.copytree(ROOT / "tests/promises/format_1/paused/vae", tmp_path / "run")
    path = tmp_path / "a.onnx"
    command("export", run_dir, "--output", path)
    config = Config.of_run(run_dir)
    images = np.stack([x["image"] for x in config.open_unlabelled(files).resized(config.size)])
    expected = jax.jit(serving(run_dir, "best")[0])(images)
    latent, reconstruction = consumer.run_onnx(path, files)
    np.testing.assert_allclose(latent, expected["latent"], atol=1e-5)
    # A value near a half may round either way.
    assert np.abs(reconstruction.astype(int) - expected["reconstruction"]).max() <= 1
