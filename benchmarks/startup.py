"""How long a user waits before anything happens."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.measuring import ROUNDS, Figure

IMPORTS = "import eqtrain", "from eqtrain import make_step, fit"


def seconds_to_import(statement: str) -> float:
    timed = f"t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    script = f"import time, equinox, optax; {timed}"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def seconds_to_first_step(cache: str) -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        command = f"-m eqtrain vae train --log-every 1 --run-dir {run_dir}".split()
        environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        environment["XDG_CACHE_HOME"], start = cache, time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *command], env=environment, stderr=subprocess.PIPE
        ) as run:
            stepped = any(line.startswith(b"step 1/") for line in run.stderr)
            seconds = time.perf_counter() - start
            run.kill()
    assert stepped, "The run failed."
    return seconds


def figures() -> Iterator[Figure]:
    for statement in IMPORTS:
        seconds = [seconds_to_import(statement) for _ in range(1 + ROUNDS)][1:]
        yield Figure("After equinox and optax", statement, seconds, "s")
    pairs = []
    for _ in range(min(ROUNDS, 3)):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([seconds_to_first_step(cache) for _ in range(2)])
    for name, times in zip(("first time", "on a repeat"), zip(*pairs, strict=True), strict=True):
        yield Figure("From `eqtrain vae train` to its first step", name, times, "s")
