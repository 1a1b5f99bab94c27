"""What 0.1.0 stored opens whole, and what a later version stored is refused."""

import importlib
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import eqtrain as et
from eqtrain._base import trees
from eqtrain.run.logs.tables import read_log
from tests import models
from tests.promises import releases, stored
from tests.promises.releases import NEWER, assert_ends_as_unbroken, contents, edit
from tests.recipes.commands import command, refusal


@pytest.fixture
def release(tmp_path, monkeypatch):
    return releases.enter("format_1", tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def program():
    return stored.program()


def test_a_program_resumes_its_run(release, program):
    assert int(et.load_state("paused/own", program[1]).step) == 3
    before = read_log(Path("paused/own/train.csv"))
    stored.fit(*program, "paused/own")
    assert_ends_as_unbroken(release, "own")
    assert read_log(Path("paused/own/train.csv"))[:1] == before
    assert "Resuming after step 3" in Path("paused/own/log.txt").read_text()


@pytest.mark.parametrize("name", stored.RECIPES)
@pytest.mark.slow
def test_a_recipe_loads_every_weight_of_its_run_and_resumes_it(release, name):
    run_dir = Path("paused", name)
    model, state, _ = importlib.import_module(f"eqtrain.recipes.{name}.model").load(run_dir, "last")
    loaded = dict(trees.named_arrays(model) + trees.named_arrays(state, "model_state"))
    with h5py.File(run_dir / "model.h5") as file:
        np.testing.assert_equal(jax.device_get(loaded), {k: x[...] for k, x in file.items()})

    command("resume", run_dir, "" if name == "particles" else "--data images.h5")
    assert "Resuming after step 2" in (run_dir / "log.txt").read_text()
    assert_ends_as_unbroken(release, name)


def test_weights_open(release):
    blank = trees.map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), stored.tree())
    loaded = et.load_weights("weights.h5", blank | {"n": 0})
    models.assert_identical(loaded, stored.tree())
    assert loaded["n"] == 3


def test_the_large_models_still_have_the_arrays_of_their_weights_files(release):
    assert dict(stored.architectures()).items() >= release["architectures"].items()


def test_a_packed_store_opens(release):
    train, valid, _ = et.data.open_images("images.h5")
    images = et.data.concatenate([train, valid])
    assert (len(train), len(valid), images.classes) == (8, 4, ("a", "b"))
    for n, example in enumerate(images):
        np.testing.assert_array_equal(example["image"], stored.pixels(n))
        assert (example["label"], example["target"]) == (n % 2, n / 2)
        assert (images.name(n), images.groups[n]) == (f"{n}.png", f"g{n // 2}")


def test_a_post_mortem_replays(release, program):
    report = et.replay(program[0], "failed", program[1])
    assert (report.step, report.stage, len(report.indices)) == (1, "batch", 4)


def test_rollouts_open(release):
    arrays = et.data.read_arrays("rollouts.h5")
    predicted, truth = (arrays[f"00000/{name}"][:] for name in ("position", "truth"))
    error = (predicted[6] - truth[6] + 0.5) % 1 - 0.5
    np.testing.assert_allclose(arrays["00000/metrics/mse"][:], [np.mean(error**2)], 1e-2)


@pytest.mark.parametrize(
    "args",
    [
        "resume paused/vae",
        "export paused/vae",
        "plot paused/vae",
        "report paused/vae",
        "vae generate paused/vae",
        "vae train --config paused/vae",
        "vae train --config paused/vae/config.yaml",
        "vae train --init-weights paused/vae",
    ],
)
def test_a_newer_run_is_refused_by_every_command(release, capsys, args):
    edit("paused/vae/config.yaml", "eqtrain_run: 1", "eqtrain_run: 99")
    assert "config.yaml has format version 99" in refusal(capsys, args)


@pytest.mark.parametrize(
    ("path", "key"),
    [("config.yaml", "eqtrain_run: "), ("checkpoints/3/record/metadata", '"format": ')],
)
def test_a_newer_run_or_checkpoint_is_refused_and_left_as_it_is(release, program, path, key):
    edit(f"paused/own/{path}", f"{key}1", f"{key}99")
    before = contents()
    with pytest.raises(et.InputError, match=NEWER):
        stored.fit(*program, "paused/own")
    with pytest.raises(et.InputError, match=NEWER):
        et.load_state("paused/own", program[1])
    assert contents() == before


@pytest.mark.parametrize(
    ("path", "attribute", "read"),
    [
        ("weights.h5", "eqtrain_weights", lambda path: et.load_weights(path, stored.tree())),
        ("images.h5", "format_version", et.data.open_images),
        ("images.h5", "format_version", et.data.open_arrays),
        ("rollouts.h5", "format_version", et.data.read_arrays),
    ],
)
def test_a_newer_file_is_refused(release, path, attribute, read):
    with h5py.File(path, "r+") as file:
        file.attrs[attribute] = 99
    with pytest.raises(et.InputError, match=f"{path} has {NEWER}"):
        read(path)


def test_a_newer_post_mortem_is_refused(release, program):
    edit("failed/postmortem/report.json", '"format": 1', '"format": 99')
    with pytest.raises(et.InputError, match=NEWER):
        et.replay(program[0], "failed", program[1])
