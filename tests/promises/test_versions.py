"""Every version of every format has a committed file, and its place in the manual."""

import json
import re

import h5py
import pytest
import yaml

from eqtrain.data.formats import hdf5
from eqtrain.exports import export_files
from eqtrain.recipes.particles import outputs
from eqtrain.store import checkpoints, folder, postmortem, weights_hdf5
from tests.processes import ROOT
from tests.promises.releases import FOLDER

NEWEST = {
    "Run folder": folder.FORMAT,
    "Checkpoint": checkpoints.FORMAT,
    "Weights": weights_hdf5.FORMAT,
    "Post-mortem": postmortem.FORMAT,
    "Packed store": hdf5.NEWEST["eqtrain.images"],
    "Rollouts": max(hdf5.NEWEST["eqtrain.rollouts"], outputs.FORMAT),
    "Export": export_files._VERSION,
}


@pytest.fixture(scope="module")
def committed():
    """The versions that the releases' files have, by format."""

    def files(pattern, parse=json.loads):
        return [parse(path.read_text()) for path in FOLDER.glob(f"format_*/**/{pattern}")]

    attributes = []
    for path in FOLDER.glob("format_*/**/*.h5"):
        with path.open("rb") as stream, h5py.File(stream) as file:
            attributes.append(dict(file.attrs))

    def data(kind):
        return {x["format_version"] for x in attributes if x.get("format") == kind}

    return {
        "Run folder": {x["eqtrain_run"] for x in files("config.yaml", yaml.safe_load)},
        "Checkpoint": {x["format"] for x in files("checkpoints/*/record/metadata")},
        "Weights": {x["eqtrain_weights"] for x in attributes if "eqtrain_weights" in x},
        "Post-mortem": {x["format"] for x in files("postmortem/report.json")},
        "Packed store": data("eqtrain.images"),
        "Rollouts": data("eqtrain.rollouts"),
        "Export": {x["eqtrain_export"]["version"] for x in files("*.onnx.json")},
    }


@pytest.mark.parametrize("name", NEWEST)
def test_every_version_of_a_format_has_a_committed_file(committed, name):
    advice = 'Add a folder with one. See "Keeping the promises" in docs/contributing.md.'
    assert committed[name] == set(range(1, NEWEST[name] + 1)), advice


@pytest.mark.parametrize("name", NEWEST)
def test_the_manual_has_the_newest_version_of_a_format(name):
    page = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8")
    (cell,) = re.findall(rf"(?m)^\| \[?{name}\b[^|]*\| (\d[^|]*)\|", page)
    assert max(map(int, re.findall(r"\b\d+\b", cell))) == NEWEST[name]
