"""What 0.2.0 stored opens whole."""

import importlib.metadata
import json
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import eqtrain as et
from eqtrain._base import trees
from eqtrain.recipes.classify.model import load as load_classifier
from eqtrain.recipes.regress.model import load as load_regressor
from eqtrain.recipes.vae.model import load as load_vae
from eqtrain.run.logs.tables import read_log
from tests import models
from tests.promises import releases, stored, stored_2
from tests.promises.releases import NEWER, assert_ends_as_unbroken, contents, edit
from tests.recipes.commands import command, picture


@pytest.fixture
def release(tmp_path, monkeypatch):
    return releases.enter("format_2", tmp_path, monkeypatch)


def data_sets(path):
    with h5py.File(path) as file:
        return {name: data[...] for name, data in file.items()}


def test_a_run_with_phases_packs_and_a_callback_resumes(release):
    memory = stored_2.Memory()
    result = stored_2.tune("paused/tuned", memory)
    assert "Resuming after step 4" in Path("paused/tuned/log.txt").read_text()
    assert_ends_as_unbroken(release, "tuned")
    assert (memory.state["steps"], memory.state["plain"]) == ([1, 2, 3, 4, 5, 6], (b"\xff", {3}))
    np.testing.assert_array_equal(memory.state["numpy"], np.int16([0, 1]), strict=True)

    # The log's only row covers the steps before the pause too.
    seen = np.concatenate([np.roll(stored_2.POINTS, n, 0)[:4] for n in range(1, 7)])
    assert result.train["examples"] == len(seen)
    assert result.train["positive"] == pytest.approx(seen[seen[:, 0] > 0, 1].mean())


def test_a_callback_gets_its_arrays_back(release):
    memory = stored_2.Memory()
    result = stored_2.tune("paused/tuned", memory, stop_at=4)
    assert memory.state["steps"] == [1, 2, 3, 4]
    models.assert_identical(memory.state["key"], jax.random.key(7))
    models.assert_identical(memory.state["model"], result.state.model)


def test_partial_weights_are_completed_from_two_packs(release):
    _, step, first = stored_2.tuning()
    state = et.load_state("paused/tuned", step.adopt(first))
    assert len(list(Path("paused/tuned/frozen").iterdir())) == 2
    for which, file, model in ("raw", "raw", state.model), ("last", "model", state.ema_model):
        own = data_sets(f"paused/tuned/{file}.h5")
        assert own.keys() == {"lora_a", "lora_b"}
        loaded = et.load_weights("paused/tuned", first.model, which=which)
        expected = own | {"weight": stored_2.WEIGHT, "bias": np.asarray(model.bias)}
        for tree in loaded, model:
            np.testing.assert_equal(jax.device_get(dict(trees.named_arrays(tree))), expected)


def test_an_ensemble_finishes_the_step_that_an_error_cut_short(release):
    before = read_log(Path("paused/sweep/train.csv"))
    result = stored_2.sweep("paused/sweep")
    assert "Resuming after step 5" in Path("paused/sweep/log.txt").read_text()
    assert_ends_as_unbroken(release, "sweep")
    assert [result.train[f"learning_rate/{n}"] for n in range(2)] == [0.125 / 4, 0.25 / 4]
    assert read_log(Path("paused/sweep/train.csv"))[:4] == before
    for log in "train", "valid":
        steps = np.genfromtxt(f"paused/sweep/{log}.csv", delimiter=",", names=True)["step"]
        assert steps.tolist() == [1, 2, 3, 4, 5, 6]


def test_the_stored_digests_show_an_edit(release, monkeypatch):
    record = json.loads(Path("paused/tuned/checkpoints/4/record/metadata").read_text())
    # Digests are compared only under the versions that took them.
    versions, installed = record["probe"]["environment"], importlib.metadata.version
    monkeypatch.setattr("importlib.metadata.version", lambda x: versions.get(x) or installed(x))
    monkeypatch.setattr("platform.python_version", lambda: versions["python"])
    monkeypatch.setattr(stored_2, "loss_fn", lambda model, batch, key: model(batch[0]).sum())
    with pytest.raises(et.InputError, match="the loss function"):
        stored_2.tune("paused/tuned", stored_2.Memory(), stop_at=4)


@pytest.mark.parametrize(("name", "data"), [("classify", "tags.h5"), ("regress", "targets.h5")])
@pytest.mark.slow
def test_a_recipe_resumes_its_run(release, name, data):
    command("resume", f"paused/{name}", "--data", data)
    assert "Resuming after step 2" in Path(f"paused/{name}/log.txt").read_text()
    assert_ends_as_unbroken(release, name)


def test_a_classifier_merges_its_adapters_into_the_backbone_of_its_pack(release):
    model, _, config = load_classifier("paused/classify", "last")
    assert (config.classes, config.multilabel) == (("a", "b", "c"), True)
    own = data_sets("paused/classify/model.h5")
    (module,) = [name.removesuffix(".lora_a") for name in own if name.endswith(".lora_a")]
    update = 16 * own.pop(f"{module}.lora_b") @ own.pop(f"{module}.lora_a")
    expected = data_sets(stored_2.FORMAT_1 / "paused/classify/best.h5") | own
    expected[f"{module}.weight"] += update.T
    loaded = dict(trees.named_arrays(model))
    assert loaded.keys() == expected.keys()
    assert abs(update).max() > 1e-3
    for name, array in loaded.items():
        np.testing.assert_allclose(array, expected[name], 1e-5, 1e-6, err_msg=name)


def test_a_regressor_loads_with_its_targets(release):
    model, state, config = load_regressor("paused/regress", "last")
    assert (config.target_names, config.target_mean) == (("age", "weight"), (1.75, 8.375))
    loaded = dict(trees.named_arrays(model) + trees.named_arrays(state, "model_state"))
    np.testing.assert_equal(jax.device_get(loaded), data_sets("paused/regress/model.h5"))


def test_packed_stores_with_tags_and_with_several_targets_open(release):
    tagged, measured = (
        et.data.concatenate(et.data.open_images(path)[:2]) for path in ("tags.h5", "targets.h5")
    )
    assert (len(tagged), tagged.classes) == (12, ("a", "b", "c"))
    assert (len(measured), measured.target_names) == (12, ("age", "weight"))
    for n, (one, other) in enumerate(zip(tagged, measured, strict=True)):
        np.testing.assert_array_equal([one["image"], other["image"]], [stored.pixels(n)] * 2)
        assert one["tags"].tolist() == [tag in stored_2.tags(n) for tag in "abc"]
        assert other["target"].tolist() == [n / 2, 10 - n % 5]


def test_latents_are_decoded(release):
    run_dir = stored_2.FORMAT_1 / "paused/vae"
    command("vae decode", run_dir, "latents.npz --output decoded")
    with np.load("latents.npz") as latents:
        decoded = jax.jit(jax.vmap(load_vae(run_dir)[0].decode))(latents["mean"])
    pictures = [picture(f"decoded/000{n}_{n}.png") for n in range(2)]
    np.testing.assert_allclose(pictures, 127.5 * (np.asarray(decoded) + 1), atol=1)


def test_weights_in_safetensors_open(release):
    blank = trees.map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), stored.tree())
    loaded = et.load_weights("weights.safetensors", blank | {"n": 0})
    models.assert_identical(loaded, stored.tree())
    assert loaded["n"] == 3


def test_an_export_is_known_by_its_description_and_so_may_be_replaced(release):
    stored_2.export("model.onnx", 3.0)
    assert json.loads(Path("model.onnx.json").read_text())["scale"] == 3


def test_a_newer_checkpoint_is_refused_and_its_packs_are_left_as_they_are(release):
    edit("paused/tuned/checkpoints/4/record/metadata", '"format": 2', '"format": 99')
    before = contents()
    with pytest.raises(et.InputError, match=NEWER):
        stored_2.tune("paused/tuned", stored_2.Memory())
    assert contents() == before
