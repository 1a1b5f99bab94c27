"""Importing checkpoints that the tests write in LagrangeBench's layout."""

import dataclasses
import functools
import json
import os
import pickle
import shlex
import types

import equinox as eqx
import h5py
import jax
import numpy as np
import pytest

from eqtrain.cli import main
from eqtrain.recipes.particles.model import load
from eqtrain.recipes.particles.neighbours import Sizes
from tests import models
from tests.recipes.commands import command, refusal
from tests.recipes.particles import lagrangebench, scenes
from tests.recipes.particles.lagrangebench import Weights

PATH, TYPES = scenes.falling(2)
CASE = scenes.case(force=lambda x: 2 * x, magnitudes=True, history=3)
FEATURES = {"input_seq_length": 3, "magnitude_features": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project") / "the data"
    scenes.write_folder(folder, default_connectivity_radius=CASE.radius)
    (folder / "force.py").write_text("def force_fn(x):\n    return 2 * x\n")
    return folder


@functools.cache
def graphs():
    """A graph for our models, and the same in NumPy without its unused edges."""
    graph = eqx.filter_jit(CASE.graph)(PATH[:3], TYPES, Sizes(256, 256))[0]

    @jax.jit
    def arrays(graph):
        derived = "node_features", "edge_features", "distances"
        return vars(graph) | {name: getattr(graph, name) for name in derived}

    values = jax.device_get(arrays(graph))
    used = values["senders"] < len(TYPES)
    plain = {k: x[used] if len(x) == len(used) else x for k, x in values.items()}
    return graph, types.SimpleNamespace(**plain)


def write_linear(folder, seed=0, **settings):
    expected = lagrangebench.linear(weights := Weights(seed), graphs()[1])
    usual = {"model": {"name": "linear", **FEATURES}, "train": {"noise_std": 0}}
    weights.write(folder, **usual | settings)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depth"), [("gns", 6), ("egnn", 2), ("painn", 2)])
def test_an_imported_model_computes_the_originals_function(name, depth, data, tmp_path):
    (graph, plain), weights, velocity = graphs(), Weights(), PATH[2] - PATH[1]
    options = {"egnn": {"x": PATH[2], "velocity": velocity}, "painn": {"cutoff": 1.5 * CASE.radius}}
    expected = getattr(lagrangebench, name)(weights, plain, depth, 5, **options.get(name, {}))
    expected = (expected - PATH[2]) / 0.01 if name == "egnn" else expected
    sizes = {"num_mp_steps": depth, "latent_dim": 5, "num_mlp_layers": 3}
    weights.write(
        tmp_path / "theirs", model={"name": name, **sizes, **FEATURES}, train={"noise_std": 0}
    )
    command("particles import", tmp_path / "theirs", tmp_path / "run", "--data", data)
    actual = eqx.filter_jit(load(tmp_path / "run")[0])(graph)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_an_imported_run_is_rolled_out_exported_and_fine_tuned(data, tmp_path, capsys):
    checkpoint, run_dir = data.parent / "ckp" / "linear", tmp_path / "my run"
    last = write_linear(checkpoint, dataset={"src": data.name})
    best = write_linear(checkpoint / "best", seed=1)
    command("particles import", checkpoint, run_dir)
    hint = capsys.readouterr().out.partition("Simulate with: eqtrain ")[2]
    np.testing.assert_allclose(load(run_dir, "last")[0](graphs()[0]), last, atol=1e-5)

    expected = (2 * PATH[2] - PATH[1] + 4e-4 * best)[2:]
    main(shlex.split(hint))
    with h5py.File(run_dir / "rollouts" / "valid" / "rollouts.h5") as file:
        np.testing.assert_allclose(file["00000/position"][3, 2:], expected, atol=1e-6)

    command("export", run_dir)
    exported = jax.export.deserialize(bytearray((run_dir / "model.jaxexport").read_bytes()))
    inputs = {"position": PATH[:3], "types": TYPES.astype("i4"), "force": 2 * PATH[2]}
    result = exported.call({name: x[None] for name, x in inputs.items()})
    np.testing.assert_allclose(result["position"][0, -1, 2:], expected, atol=1e-6)

    flags = "--steps 0 --run-force-file --data", data, "--init-weights", run_dir
    command("particles train", *flags, "--run-dir", tmp_path / "tuned")
    (tuned, _, config), (source, _, theirs) = load(tmp_path / "tuned"), load(run_dir, "last")
    models.assert_identical(tuned, source)
    assert dataclasses.astuple(config.features) == dataclasses.astuple(theirs.features)


def test_what_cannot_be_imported_is_refused_unrun_and_leaves_nothing(data, tmp_path, capsys):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def refused(name, flags=("--data", data)):
        return refusal(capsys, "particles import", tmp_path / name, tmp_path / "run", *flags)

    assert "There is no" in refused("absent")
    write_linear(tmp_path / "a", dataset={"src": "lost"})
    assert str(tmp_path / "lost") in refused("a", flags=())
    forceless = scenes.write_folder(tmp_path / "forceless")
    assert "dense.weight: stored float32[13,2], given float32[11,2]" in refused(
        "a", ("--data", forceless)
    )
    write_linear(tmp_path / "a" / "best")
    content = (arrays := tmp_path / "a" / "best" / "params_array.npy").read_bytes()
    for damaged in (content[:-4], content + content):
        arrays.write_bytes(damaged)
        assert "does not hold the 2 arrays" in refused("a")
    (tmp_path / "a" / "params_tree.pkl").write_bytes(pickle.dumps({"linear": {"w": Marker()}}))
    assert "mkdir, which is not allowed" in refused("a")
    for name, reason in {"segnn": "tensor product", "gns": "lacks gns/~/embed"}.items():
        write_linear(tmp_path / name, model={"name": name, **FEATURES})
        assert reason in refused(name)
    assert {"run", "ran"}.isdisjoint(path.name for path in tmp_path.iterdir())


def test_metadata_covers_every_type_that_is_predicted(tmp_path):
    frames = np.arange(5.0)[:, None, None] * np.array([[0.01, 0], [0.03, 0], [0.5, 0]]) + np.eye(
        3, 2
    )
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["0/position"], file["0/particle_type"] = frames, [5, 6, 2]
    command("particles metadata", tmp_path)
    assert json.loads((tmp_path / "metadata.json").read_text())["vel_mean"] == pytest.approx(
        [0.02, 0]
    )
