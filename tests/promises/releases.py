"""Working with the files that a release stored."""

import json
import shutil
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
NEWER = r"format version 99, and this eqtrain reads up to \d+\. Upgrade eqtrain"


def enter(name, tmp_path, monkeypatch):
    """Works in a copy of a release's files, and gives what is expected of them."""
    monkeypatch.chdir(shutil.copytree(FOLDER / name, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def assert_ends_as_unbroken(release, name):
    end = json.loads(Path(f"paused/{name}/summary.json").read_text())
    expected = release["ends"][name]
    assert (end["step"], end["stopped"]) == (expected["step"], "completed")
    for split in ("train", "valid"):
        for metric, value in expected[split].items():
            if metric != "top5":  # Of five classes or fewer, it is no longer reported.
                np.testing.assert_allclose(end[split][metric], value, 2e-3, 1e-7, err_msg=metric)


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
