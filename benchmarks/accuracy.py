"""The wall time from a command to 90% on Fashion-MNIST's test split.

Each command starts cold, reads the files, trains, and tests once. The scripts train `resnet8` with
AdamW, as one usually would. One more trains our default model with our optimiser, in PyTorch.
"""

import functools
import importlib.util
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.fashion.shared import FOLDER
from benchmarks.measuring import ROUNDS, Figure, command_environment, race

GOAL = 0.9
SCRIPTS = {
    "PyTorch script": "with_torch",
    "PyTorch, our model": "quick_with_torch",
    "Keras 3 on JAX script": "with_keras",
}


def run(*arguments: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        return subprocess.check_output(
            [sys.executable, "-m", *arguments], env=command_environment(cache), text=True
        )


def with_eqtrain() -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        run("eqtrain", "classify", "train", "--data", str(FOLDER), "--run-dir", run_dir, "--quiet")
        return json.loads(Path(run_dir, "summary.json").read_text())["test"]["top1"]


def with_peer(script: str) -> float:
    return float(run(f"benchmarks.fashion.{script}").split()[-1])


def figures() -> Iterator[Figure]:
    case = f"From the command to {GOAL:.0%} on Fashion-MNIST"
    if not FOLDER.exists():
        yield Figure(case, "eqtrain", [], note="needs Debian's package dataset-fashion-mnist")
        return
    commands = {"eqtrain": with_eqtrain} | {
        name: functools.partial(with_peer, script)
        for name, script in SCRIPTS.items()
        if importlib.util.find_spec(script.rpartition("_")[2])
    }
    scores: dict[str, list[float]] = {name: [] for name in commands}

    def contend(name: str) -> None:
        scores[name].append(commands[name]())

    seconds = race(
        {x: functools.partial(contend, x) for x in commands}, math.ceil(ROUNDS / 3), warm=True
    )
    for name in ("eqtrain", *SCRIPTS):
        worst = min(scores.get(name, [0]))
        note = f"top-1 {worst:.3f}" + ("" if worst >= GOAL else ", SHORT of the goal")
        yield Figure(case, name, seconds.get(name, []), "s", note if name in scores else "")
