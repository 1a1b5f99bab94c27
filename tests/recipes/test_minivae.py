"""Arriving from MiniVAE, and the verbs on a run that came from there."""

import json
import os
import pickle
import shlex
import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import yaml

import eqtrain as et
from eqtrain.cli import main
from eqtrain.recipes.vae.config import PRESETS, Config
from eqtrain.recipes.vae.loss import make_loss
from eqtrain.recipes.vae.model import load
from tests import models
from tests.data.container_files import npz, write_lmdb
from tests.recipes.commands import command, picture, refusal
from tests.run.job import read_csv

SHIPPED = yaml.safe_load("""{
    batch_size: 512, use_half_precision: false, loss_scale_period: 100, initial_loss_scale_log2: 15,
    peak_learning_rate: 2e-4, end_learning_rate: 2e-5, warmup_steps: 100, total_steps: 10000,
    weight_decay: 0.01, alpha: 0.8, encoder_sizes: [32, 32, 32], decoder_sizes: [32, 32, 32],
    encoder_strides: [2, 2, 2], decoder_strides: [2, 2, 2], latent_size: 4, dropout: 0,
    dataset_path: ./data/mnist/, shape: [16, 16, 1], num_workers: 3}""")
TINY = SHIPPED | {"encoder_sizes": [3], "decoder_sizes": [4, 5], "latent_size": 2}
TINY |= {"encoder_strides": [2], "decoder_strides": [2, 1], "shape": [4, 6, 3], "batch_size": 2}
TINY |= {"warmup_steps": 1, "total_steps": 3}
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 4, 6, 3), np.uint8)


def parameters():
    """Random weights for `TINY`, with MiniVAE's names and axes."""

    def norm(name, width):
        return {name: {"scale": (width,), "offset": (width,)}}

    def ends(grid, inputs, last, outputs):
        return norm("/layer_norm", last) | {
            "": {"pos_embedding": grid},
            "/conv_in": {"w": (1, 1, inputs, grid[2]), "b": grid[2:]},
            "/conv_out": {"w": (1, 1, last, outputs), "b": (outputs,)},
        }

    def block(number, norms, inputs, width):
        first, second = (f"/block_{number}/{name}" for name in norms)
        convs = {"conv_1": inputs, "skip_conv": inputs, "conv_2": width}
        kernels = {f"/block_{number}/{k}": {"w": (3, 3, width, n)} for k, n in convs.items()}
        return norm(first, inputs) | norm(second, width) | kernels

    norms, rng = ("layer_norm", "layer_norm_1"), np.random.default_rng(0)
    encoder = ends((4, 6, 3), 3, 3, 4) | block(0, ("ln1", "ln2"), 3, 3)
    decoder = ends((2, 3, 4), 2, 5, 3) | block(0, norms, 4, 4) | block(1, norms, 4, 5)
    return {
        root + module: {k: rng.normal(0, 0.4, shape).astype("f4") for k, shape in shapes.items()}
        for root, half in [("vae/~encode/encoder", encoder), ("vae/~decode/decoder", decoder)]
        for module, shapes in half.items()
    }


def write_checkpoint(folder, settings=TINY, content=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    (folder / "params.pkl").write_bytes(pickle.dumps(content or parameters(), 4))
    return folder


def read(folder, settings):
    (folder / "a.yaml").write_text(yaml.safe_dump(settings))
    return et.load_config(Config, folder / "a.yaml")


def autoencode(model, images):
    @eqx.filter_jit
    def both(model, images):
        mean, log_std = jax.vmap(model.encode)(images)
        return mean, log_std, jax.vmap(model.decode)(mean)

    return jax.device_get(both(model, images))


def run_hint(capsys):
    """Runs the command with which the last one ended."""
    main(shlex.split(capsys.readouterr().out.rpartition(": eqtrain ")[2]))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minivae")
    write_lmdb(folder / "data" / "mnist", [npz(image) for image in IMAGES])
    command("vae import", write_checkpoint(folder / "zoo" / "a"), folder / "run")
    return folder


@pytest.mark.reference
def test_vae_import_computes_what_the_original_did(reference, tmp_path):
    checkpoint = reference.parent / "originals" / "minivae" / "checkpoint"
    command("vae import", checkpoint, tmp_path / "run")
    with np.load(checkpoint / "expected.npz") as file:
        expected = dict(file)
    mean, log_std, decoded = autoencode(load(tmp_path / "run")[0], expected["x"])
    ours = {"mean": mean, "std": np.exp(log_std), "log_variance": 2 * log_std, "decoded": decoded}
    for name, values in ours.items():
        assert values.shape == expected[name].shape
        assert abs(values - expected[name]).max() <= 1e-4 * abs(expected[name]).max(), name


@pytest.mark.slow
@pytest.mark.reference
@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")  # One step is no sensible run.
def test_vae_import_trains_on_from_the_originals_settings_and_store(
    reference, tmp_path, monkeypatch
):
    monkeypatch.chdir(reference.absolute().parent / "originals" / "minivae")
    command("vae import checkpoint", tmp_path / "run")
    flags = "--config checkpoint/config.yaml --data store --devices 1 --steps 1 --batch-size 2"
    flags += " --valid-fraction 0 --optimizer.warmup 1"  # The first update has a rate of 0.
    command("vae train", flags, "--init-weights", tmp_path / "run", "--run-dir", tmp_path / "more")
    models.assert_close(load(tmp_path / "more")[0], load(tmp_path / "run")[0], 0)


@pytest.mark.slow
@pytest.mark.reference
@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")
def test_an_imported_run_goes_on_with_its_step_and_its_moments(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(reference.absolute().parent / "originals" / "minivae")
    command("vae import checkpoint", run := tmp_path / "run")
    model, _, config = load(run)
    step = config.make_step(make_loss(config), config.make_loader(range(config.batch_size)))
    state = et.load_state(run, step.init(model, key=models.KEY))
    steps = Config.of_run(run, as_given=True).steps
    count, mean, square = et.kit.unpickle_adam(Path("checkpoint/opt_state.pkl"), dict)
    adam, name = state.opt_state.inner_state[1], ("vae/~encode/encoder/conv_in", "w")
    assert (count, state.step, adam.count, state.opt_state.count) == (4, 4, 4, 4)
    np.testing.assert_array_equal(adam.mu.encoder.conv_in.weight, mean[name])
    np.testing.assert_array_equal(adam.nu.encoder.conv_in.weight, square[name])
    flags = "--data store --devices 1 --steps 5 --batch-size 2 --valid-fraction 0 --accept-changes"
    command("resume", run, flags)
    (row,) = read_csv(run / "train.csv")
    peak, final = config.optimizer.learning_rate, config.optimizer.final_rate
    cosine = (1 + np.cos(np.pi * 2 / (steps - 2))) / 2
    assert config.optimizer.warmup == 2
    assert row["step"] == "5"
    assert float(row["learning_rate"]) == pytest.approx(final + (peak - final) * cosine, 1e-4)


def test_the_shipped_settings_are_the_preset(tmp_path):
    config, preset = read(tmp_path, SHIPPED), PRESETS["original"]
    for name in "model", "optimizer", "loss_scale", "image_shape", "steps", "batch_size", "alpha":
        assert getattr(config, name) == getattr(preset, name)
    assert (config.data.as_posix(), config.workers, config.precision) == ("data/mnist", 3, "f32")


def test_absent_optional_keys_and_numbers_in_quotes(tmp_path):
    changes = {"use_half_precision": "True", "initial_loss_scale_log2": "3", "shape": ["8", 16, 3]}
    settings = SHIPPED | changes | {"loss_scale_period": None}
    del settings["total_steps"]
    config = read(tmp_path, settings)
    assert (config.steps, config.optimizer.schedule, config.precision) == (None, "constant", "f16")
    assert (config.loss_scale.initial, config.image_shape) == (8, (8, 16, 3))


def test_each_key_without_a_counterpart_is_named(tmp_path):
    with pytest.warns(et.EqtrainWarning, match="ignored: beta, notes"):
        assert read(tmp_path, SHIPPED | {"beta": 2, "notes": {"a": 1}}).alpha == 0.8


def test_our_own_files_are_not_taken_for_minivaes(tmp_path, project):
    config = read(tmp_path, {"batch_size": 8, "alpha": 0.5})
    assert (config.batch_size, config.steps) == (8, 500)
    with pytest.raises(et.InputError, match=r"Did you mean 'optimizer\.weight_decay'"):
        read(tmp_path, {"batch_size": 8, "alpha": 0.5, "weight_decay": 0.1})
    for run in project / "run", project / "run" / "config.yaml":
        config = et.parse_config(Config, ["--config", str(run)])
        assert (config.steps, config.devices, config.data) == (3, None, project / "data" / "mnist")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder_strides": [4], "decoder_strides": [4, 1]}, "strides of only 1 or 2"),
        ({"shape": [4, 6, 4]}, "only grey or RGB"),
        ({"shape": "4 6 3"}, "shape must be a list"),
        ({"latent_size": 2.5}, "latent_size must be a whole number"),
        ({"latent_size": None}, "no value for latent_size"),
        (
            {"latent_size": 3},
            "encoder.conv_out.weight: stored float32[1,1,3,4], given float32[1,1,3,6]",
        ),
        (
            {"decoder_sizes": [4, 5, 5], "decoder_strides": [2, 1, 1]},
            "decoder.blocks.2.conv1.weight: stored nothing",
        ),
    ],
)
def test_an_import_that_cannot_be_right_says_why(tmp_path, capsys, changes, message):
    write_checkpoint(tmp_path, TINY | changes)
    assert message in refusal(capsys, "vae import", tmp_path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_import_runs_no_pickle_and_loses_nothing(tmp_path, project, capsys):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def refused(extra):
        write_checkpoint(tmp_path, content=parameters() | {"extra": {"w": extra}})
        return refusal(capsys, "vae import", tmp_path, tmp_path / "run")

    assert "mkdir, which is not allowed" in refused(Marker())
    assert "extra.weight: stored float64[1], given nothing" in refused(np.ones(1))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "params.pkl"]
    assert "has no params.pkl" in refusal(capsys, "vae import", project / "run", tmp_path / "run")
    assert "exists already" in refusal(capsys, "vae import", project / "zoo/a", project / "run")


def test_an_import_swaps_the_axes_of_the_decoders_kernels_alone(project):
    model, theirs = load(project / "run")[0], parameters()
    for ours, name, axes in [
        (model.encoder.blocks[0].conv1, "~encode/encoder/block_0/conv_1", (2, 2)),
        (model.decoder.blocks[0].shortcut, "~decode/decoder/block_0/skip_conv", (2, 3)),
        (model.decoder.blocks[1].conv2, "~decode/decoder/block_1/conv_2", (2, 3)),
        (model.decoder.conv_out, "~decode/decoder/conv_out", (2, 2)),
    ]:
        np.testing.assert_array_equal(ours.weight, theirs[f"vae/{name}"]["w"].swapaxes(*axes))


@pytest.mark.slow
def test_images_become_named_latents_and_images_again(project, tmp_path, capsys):
    names = [tmp_path / "in" / name for name in ("a.png", "b/a.png", "é 1.png")]
    for name, image in zip(names, IMAGES, strict=False):
        et.save_image(name, image)
    run, latents, out = project / "run", tmp_path / "z.npz", tmp_path / "out"
    command("vae encode", run, tmp_path / "in", "--output", latents)
    mean, log_std, decoded = autoencode(load(run)[0], np.float32(IMAGES[:3] / 127.5 - 1))
    with np.load(latents, allow_pickle=False) as file:
        assert file["name"].tolist() == list(map(str, names))
        np.testing.assert_allclose([file["mean"], file["log_std"]], [mean, log_std], atol=1e-5)
    command("vae decode", run, latents, "--output", out)
    written = sorted(out.iterdir())
    assert [path.name for path in written] == ["0000_a.png", "0001_a.png", "0002_é-1.png"]
    np.testing.assert_allclose(list(map(picture, written)), 127.5 * decoded + 127.5, atol=0.51)

    assert "--overwrite" in refusal(capsys, "vae encode", run, names[0], "--output", latents)
    assert "--overwrite" in refusal(capsys, "vae decode", run, latents, "--output", out)
    again = "--output", latents, "--overwrite"
    assert "also an input" in refusal(capsys, "vae encode", run, latents, *again)
    np.savez(latents, mean=mean[::-1], name=["../../a.png", "C:\\x\\a.jpg", ""])
    command("vae decode", run, latents, "--overwrite --output", out)
    assert {path.name for path in out.iterdir()} - {x.name for x in written} == {"0002.png"}
    np.testing.assert_allclose(picture(written[0]), 127.5 * decoded[2] + 127.5, atol=0.51)
    for bad, message in [(mean[..., :1], "shape [2, 3, 2]"), (mean * np.nan, "Row 0")]:
        np.save(tmp_path / "own.npy", bad)
        assert message in refusal(capsys, "vae decode", run, tmp_path / "own.npy")


@pytest.mark.slow
def test_an_import_works_with_every_command_and_its_hint(project, tmp_path, capsys):
    command("vae import", project / "zoo" / "a", run := tmp_path / "Ann's run")
    run_hint(capsys)
    command("vae reconstruct", run)
    command("vae interpolate", run, project / "data" / "mnist")
    command("vae encode", run)
    command("vae decode", run, run / "latents.npz")
    assert len([*run.glob("samples/*.png"), *run.glob("decoded/*.png")]) == 4
    command("export", run)
    exported = jax.export.deserialize(bytearray((run / "model.jaxexport").read_bytes()))
    mean, _, _ = autoencode(load(run)[0], np.float32(IMAGES[:3] / 127.5 - 1))
    np.testing.assert_allclose(exported.call(IMAGES[:3])["latent"], mean, atol=1e-5)


@pytest.mark.slow
def test_an_import_trains_on_by_resuming_or_as_first_weights(project, tmp_path, capsys):
    flags = "--devices 1 --log-every 1"
    command("resume", resumed := shutil.copytree(project / "run", tmp_path / "a"), flags)
    rates = [float(row["learning_rate"]) for row in read_csv(resumed / "train.csv")]
    assert rates == pytest.approx([0, 2e-4, 1.1e-4])
    settings = "--config", project / "zoo" / "a" / "config.yaml", "--init-weights", project / "run"
    command("vae train", *settings, flags, "--run-dir", fresh := tmp_path / "my run")
    run_hint(capsys)
    assert json.loads((fresh / "summary.json").read_text())["step"] == 3
    start = load(project / "run")[0].decoder.positions
    for run in resumed, fresh:  # Adam moves a weight by about the rate in each step.
        assert 1e-4 < abs(load(run, "last")[0].decoder.positions - start).max() < 4e-4
