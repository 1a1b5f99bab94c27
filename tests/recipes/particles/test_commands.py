import dataclasses
import json
import pickle
import shlex
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.cli import main
from eqtrain.recipes.particles.config import Config, ModelConfig, PushforwardConfig, RolloutConfig
from eqtrain.recipes.particles.data import complete_config, make_case
from eqtrain.recipes.particles.model import load
from eqtrain.recipes.particles.train import train
from tests import models
from tests.recipes.commands import command, picture, refusal
from tests.recipes.particles import scenes
from tests.run.job import read_csv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenes.write_folder(tmp_path_factory.mktemp("falling"))


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("particles") / "run"
    flags = """--model.name linear --steps 300 --batch-size 4 --devices 1 --features.noise 0
        --optimizer.learning-rate 0.1 --rollout.save h5 --scene.force 0 -1 --pushforward.after -1
        --pushforward.unrolls 0 --pushforward.weights 1"""
    command("particles train", flags, "--data", data, "--run-dir", folder)
    return folder


def test_validation_beats_its_baseline_and_leaves_rollouts(run_dir):
    valid = json.loads((run_dir / "summary.json").read_text())["valid"]
    assert valid["mse20"] == valid["loss"] < valid["mse20_baseline"] / 10
    assert picture(run_dir / "samples" / "rollout_step0000300.png").std() > 0
    with h5py.File(run_dir / "rollouts" / "step0000300" / "rollouts.h5") as file:
        errors = [np.mean((x["position"][6:] - x["truth"][6:]) ** 2) for x in file.values()]
    assert np.mean(errors) == pytest.approx(valid["loss"], 1e-3)


@pytest.mark.parametrize("split", ["train", "valid"])
def test_resuming_notices_one_corrected_position(split, tmp_path, capsys):
    data, run = scenes.write_folder(tmp_path), tmp_path / "run"
    flags = "--model.name linear --steps 4 --devices 1 --features.history 2 --rollout.frames 2"
    flags += " --pushforward.after -1 --pushforward.unrolls 0 --pushforward.weights 1"
    command("particles train", flags, "--stop-at 1 --data", data, "--run-dir", run)
    with h5py.File(data / f"{split}.h5", "r+") as file:
        next(iter(file.values()))["position"][5, 0, 0] += 0.01
    assert "contents: stored" in refusal(capsys, "resume", run)


def test_rollouts_are_written_in_every_format(run_dir, tmp_path):
    flags = "--frames -1 --beyond 3 --save h5 vtk pkl gif --output", tmp_path
    command("particles rollout", run_dir, *flags)
    with h5py.File(tmp_path / "rollouts.h5") as file:
        predicted, errors = file["00001/position"][:], [x["metrics/mse"][:] for x in file.values()]
    assert predicted.shape == (33, 12, 2)
    loss = json.loads((tmp_path / "summary.json").read_text())["loss"]
    assert loss == pytest.approx({"mean": np.mean(errors), "std": np.mean(errors, 1).std()})

    pickled = pickle.loads((tmp_path / "rollout_1.pkl").read_bytes())
    np.testing.assert_array_equal(pickled["predicted_rollout"], predicted)
    np.testing.assert_array_equal(pickled["ground_truth_rollout"], scenes.falling(3, count=12)[0])
    metrics = pickle.loads((tmp_path / "metrics.pkl").read_bytes())["rollout_1"]
    assert metrics["e_kin"].keys() == {"predicted", "target", "mse"}

    content = (tmp_path / "rollout_1_32.vtk").read_bytes()
    points = np.frombuffer(content.partition(b"POINTS 12 float\n")[2], ">f4", 36).reshape(12, 3)
    np.testing.assert_array_equal(points, np.pad(predicted[32], [(0, 0), (0, 1)]))
    tags = np.frombuffer(content.partition(b"LOOKUP_TABLE default\n")[2], ">i4", 12)
    assert (tags.tolist(), len(list(tmp_path.glob("rollout_1_ref_*")))) == ([1, 2, 3] + [0] * 9, 30)

    def field(name, header, count):
        return np.frombuffer((tmp_path / name).read_bytes().partition(header)[2], ">f4", count)

    truth = pickled["ground_truth_rollout"]
    for name, path in {"rollout_1_29.vtk": predicted, "rollout_1_ref_29.vtk": truth}.items():
        velocity = field(name, b"velocity 3 12 float\n", 36).reshape(12, 3)
        np.testing.assert_array_equal(velocity, np.pad(path[29] - path[28], [(0, 0), (0, 1)]))
    error = field("rollout_1_29.vtk", b"error 1 12 float\n", 12)
    np.testing.assert_allclose(error, np.hypot(*(predicted[29] - truth[29]).T), 1e-6)
    assert np.isnan(field("rollout_1_30.vtk", b"error 1 12 float\n", 12)).all()
    with Image.open(tmp_path / "rollout_0.gif") as animation:
        assert animation.n_frames == 33


def test_a_new_scene_falls_from_rest(run_dir, tmp_path):
    np.savez(tmp_path / "scene.npz", position=(start := scenes.falling(5)[0][0]))
    command("particles simulate", run_dir, tmp_path / "scene.npz", "--frames 5")
    with h5py.File(run_dir / "simulations" / "scene" / "rollouts.h5") as file:
        moved = file["00000/position"][-1] - start
    np.testing.assert_allclose(moved.mean(0), 15 * scenes.GRAVITY, atol=2e-3)


def test_other_data_brings_its_own_force_and_spoils_no_results(run_dir, tmp_path, capsys):
    def loss(*args):
        command("particles rollout", run_dir, *args)
        folder = capsys.readouterr().out.split("Wrote ")[1].strip()
        return json.loads(Path(folder, "summary.json").read_text())["loss"]["mean"]

    own = loss("--save h5 pkl")
    assert loss(scenes.write_folder(tmp_path / "sideways", force=[5, 0])) > 10 * own
    assert len(list(run_dir.glob("rollouts/valid/*.pkl"))) == 3
    loss("--count 1")
    assert {x.name for x in run_dir.glob("rollouts/valid/*")} == {"rollouts.h5", "summary.json"}
    assert len(list(run_dir.glob("rollouts/valid.1/*.pkl"))) == 3
    assert (
        json.loads((run_dir / "rollouts/valid.1/summary.json").read_text())["loss"]["mean"] == own
    )
    loss("--count 1 --overwrite")
    assert not (run_dir / "rollouts/valid.2").exists()
    again = "--output", run_dir / "rollouts" / "valid"
    assert "--overwrite" in refusal(capsys, "particles rollout", run_dir, *again)
    np.savez(tmp_path / "far.npz", position=10 * scenes.falling(5)[0][:2])
    with pytest.warns(et.EqtrainWarning, match="100% of the particles start outside"):
        command("particles simulate", run_dir, tmp_path / "far.npz", "--frames 5 --save h5")


def test_a_rollout_that_fails_keeps_what_it_was_to_overwrite(
    run_dir, tmp_path, monkeypatch, capsys
):
    def lacking(*_):
        raise et.InputError("The extra is missing.")

    monkeypatch.setattr("eqtrain.recipes.particles.metrics.sinkhorn_divergence", lacking)
    (earlier := tmp_path / "rollouts.h5").write_bytes(b"earlier")
    flags = "--count 1 --metrics sinkhorn --overwrite --output", tmp_path
    assert "extra is missing" in refusal(capsys, "particles rollout", run_dir, *flags)
    assert earlier.read_bytes() == b"earlier"


def test_export_takes_one_step(run_dir):
    command("export", run_dir)
    exported = jax.export.deserialize(bytearray((run_dir / "model.jaxexport").read_bytes()))
    path, types = scenes.falling(2)
    result = exported.call({"position": path[None, :6], "types": types[None].astype("i4")})
    np.testing.assert_allclose(result["position"][0, :, 2:], path[1:7, 2:], atol=1.5e-4)
    assert result["complete"].all()


def test_a_final_test_scores_the_best_weights_with_their_batch_norm(tmp_path, capsys):
    data, run_dir = scenes.write_folder(tmp_path / "data"), tmp_path / "run"
    flags = """--model.name segnn --model.depth 1 --model.width 4 --model.batch-norm --steps 2
        --batch-size 2 --devices 1 --pushforward.after -1 --pushforward.unrolls 1
        --pushforward.weights 1 --rollout.frames 2 --rollout.count 1 --test.split test"""
    arguments = "particles train", flags, "--data", data, "--run-dir", run_dir
    assert "test.h5 to test on" in refusal(capsys, *arguments)
    scenes.write_split(data / "test.h5", [scenes.falling(4, frames=16)])
    command(*arguments)
    assert "step 2 on the test split: 2 rollouts" in capsys.readouterr().out
    model, state, _ = load(run_dir)
    assert np.all(state.get(model.layers[0].norm.running)["variance"] != 1)
    command("particles rollout", run_dir, "--split test --frames 2")
    after, again = (
        json.loads((run_dir / "rollouts" / name / "summary.json").read_text())
        for name in ("test.1", "test")
    )
    assert after["loss"] == pytest.approx(again["loss"], 1e-4)


def test_without_validation_data_the_suggested_commands_still_work(tmp_path, capsys):
    def follow(text):
        main(shlex.split(text.partition("with: eqtrain ")[2]))

    scenes.write_split(tmp_path / "my data" / "train.h5", [scenes.falling(0, frames=9)])
    flags = (
        "--model.name linear --steps 0 --data",
        tmp_path / "my data",
        "--run-dir",
        tmp_path / "a b",
    )
    follow(refusal(capsys, "particles train", *flags))
    command("particles train", *flags)
    follow(capsys.readouterr().out)
    assert (tmp_path / "a b" / "rollouts" / "train" / "rollout_0.gif").exists()


@pytest.mark.endurance
def test_neither_overflow_nor_devices_nor_a_pause_change_a_run(data, tmp_path):
    config = Config(
        data=data,
        model=ModelConfig(depth=1, width=4, embedding=2),
        pushforward=PushforwardConfig(after=(-1, 1), unrolls=(0, 2), weights=(1, 2)),
        rollout=RolloutConfig(frames=3, count=4, batch_size=4),
        optimizer=et.OptimizerConfig(name="sgd", learning_rate=0.01),
        steps=9,
        log_every=1,
        batch_size=4,
        devices=1,
        quiet=True,
    )

    def run(name, **options):
        return train(dataclasses.replace(config, run_dir=tmp_path / name, **options))

    tight, ample = run("tight", spare_capacity=-0.5), run("ample", spare_capacity=1, devices=4)
    models.assert_close(tight.state.model, ample.state.model, 1e-5)
    assert tight.valid == pytest.approx(ample.valid, 1e-3)
    logs = [read_csv(tmp_path / name / "train.csv") for name in ("tight", "ample")]
    assert [row["edges"] for row in logs[0]] == [row["edges"] for row in logs[1]]
    assert {row["unrolls"] for row in logs[0]} == {"0", "2"}
    record = json.loads(next(tmp_path.glob("tight/checkpoints/9/record/metadata")).read_text())
    assert record["progress"]["needs"].keys() == {"edges", "candidates"}

    run("paused", spare_capacity=-0.5, stop_at=2)
    command("resume", tmp_path / "paused")
    models.assert_identical(load(tmp_path / "paused")[0], tight.state.model)


def test_positions_can_be_float64_beside_a_float32_network(data, tmp_path):
    flags = "--float64 --model.name linear --steps 2 --rollout.frames 2 --rollout.save h5"
    command("particles train", flags, "--data", data, "--run-dir", tmp_path)
    with h5py.File(next(tmp_path.glob("rollouts/*/rollouts.h5"))) as file:
        assert file["00000/position"].dtype == "float64"
    assert load(tmp_path)[0].dense.weight.dtype == "float32"
    assert not jax.config.jax_enable_x64


def test_the_force_file_runs_only_when_a_flag_allows_it_each_time(tmp_path, capsys):
    data, marker = scenes.write_folder(tmp_path / "data"), tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').close()\ndef force_fn(x):\n    return -x\n"
    (data / "force.py").write_text(code)
    flags = "--model.name linear --steps 0 --devices 1 --data", data, "--run-dir", tmp_path / "run"
    assert "--run-force-file" in refusal(capsys, "particles train", *flags)
    constant = dataclasses.replace(Config().scene, force=(0, -2))
    case = make_case(complete_config(Config(data=data, scene=constant)))
    assert case.force(None).tolist() == [0, -2]
    assert not marker.exists()
    command("particles train", *flags, "--run-force-file")
    marker.unlink()
    for verb in ("resume", "particles rollout"):
        assert "--run-force-file" in refusal(capsys, verb, tmp_path / "run")
    assert not marker.exists()
    (data / "force.py").write_text(code.replace("-x", "x"))
    scenes.write_split(data / "valid.h5", [scenes.falling(9)])
    changes = refusal(capsys, "resume", tmp_path / "run", "--run-force-file")
    assert "scene.force_file" in changes
    assert "valid.fingerprint" in changes


def test_metadata_comes_from_all_but_the_walls_of_the_training_split(tmp_path, capsys):
    paths = [scenes.falling(seed, frames=frames)[0] for seed, frames in [(0, 203), (1, 9)]]
    paths = [1 + (path - 1) % 1 for path in paths]
    scenes.write_split(tmp_path / "train.h5", [(path, scenes.TYPES) for path in paths])
    (tmp_path / "valid.h5").write_text("It is never opened.")
    assert "--periodic" in refusal(capsys, "particles metadata", tmp_path)
    command("particles metadata", tmp_path, "--periodic --bounds 1 2 1 2 --force 0 -1")
    assert "--overwrite" in refusal(capsys, "particles metadata", tmp_path)
    scene = complete_config(Config(data=tmp_path)).scene
    moves = [(np.diff(path[:, 2:].astype(float), axis=0) + 0.5) % 1 - 0.5 for path in paths]
    velocities = np.concatenate(moves).reshape(-1, 2)
    np.testing.assert_allclose(scene.velocity_mean, velocities.mean(0), 1e-6)
    np.testing.assert_allclose(scene.velocity_std, velocities.std(0), 1e-6)
    np.testing.assert_allclose(scene.acceleration_mean, scenes.GRAVITY, atol=1e-8)
    assert (scene.periodic, scene.force) == (True, (0, -1))


def test_the_example_folder_is_the_built_in_data(tmp_path):
    command("particles example", tmp_path)
    scene = complete_config(Config(data=tmp_path)).scene
    assert scene == complete_config(Config()).scene
    assert scene.spacing == pytest.approx(1 / 20, 0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vel_std": None}, "lacks vel_std"),
        ({"acc_std": [1, 0]}, "acceleration_std .* above 0"),
        ({"vel_mean": [0, 0, 0]}, "one value for each of the 2 axes"),
        ({"bounds": [[2, 1], [1, 2]]}, "The high from"),
        ({"bounds": [[0, 1], [1]]}, "bounds in .* a list of pairs"),
        ({"periodic_boundary_conditions": ["false"]}, "must be a list of numbers"),
        ({"default_connectivity_radius": float("nan")}, "The radius from"),
    ],
)
def test_bad_metadata_is_named(changes, message, tmp_path):
    with pytest.raises(et.InputError, match=message):
        complete_config(Config(data=scenes.write_folder(tmp_path, **changes)))


@pytest.mark.parametrize(
    ("position", "types", "message"),
    [
        (np.ones((9, 3, 2)), [0, 0], "particle_type of"),
        (np.ones((9, 3, 2)), [0, 0, 9], "from -1 to 8"),
        (np.ones((9, 3, 4)), [0, 0, 0], "must be (frames, particles, 2 or 3)"),
        (np.ones((9, 3, 3)), [0, 0, 0], "has 3 axes"),
        (np.ones((5, 3, 2)), [0, 0, 0], "A window has 8 frames"),
        (np.full((9, 3, 2), np.nan), [0, 0, 0], "Frame 0 of"),
    ],
)
def test_bad_trajectories_are_named(position, types, message, tmp_path, capsys):
    scenes.write_split(scenes.write_folder(tmp_path) / "train.h5", [(position, types)])
    printed = refusal(capsys, "particles train --data", tmp_path, "--run-dir", tmp_path / "run")
    assert message in printed
    assert "train.h5:00000" in printed
