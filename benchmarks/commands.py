"""How long each command takes, cold and warm, and the functions that work through much data."""

import functools
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from PIL import Image

import eqtrain as et
from benchmarks.measuring import Figure, command_environment

SIZES = {"few": 100, "many": 5000}
BRIEFLY = "train --steps 20 --optimizer.warmup 2 --run-dir"
# One with `{}` runs on few images and on many. A warm run of `train` has a folder of its own.
COMMANDS = (
    *("--help", "classify --help", "classify train --help", "models"),
    *("inspect {}", "pack {} {}.h5 --overwrite"),
    f"classify {BRIEFLY} classify --data few",
    *("classify predict classify {}", "classify evaluate classify {}"),
    *("classify embed classify {}", "classify audit --data {} --pretrained classify --overwrite"),
    *("resume classify", "report classify", "plot classify", "export classify"),
    "export classify --output model.onnx",
    *(f"regress {BRIEFLY} regress", "regress predict regress"),
    *(f"vae {BRIEFLY} vae", "vae generate vae", "vae encode vae {} --overwrite"),
    *(f"superres {BRIEFLY} superres --data few", "superres upscale superres {}.png"),
    *(f"particles {BRIEFLY} particles", "particles rollout particles"),
)


def write_images(folder: Path) -> None:
    rng = np.random.default_rng(0)

    def picture(side: int) -> Image.Image:
        coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        return coarse.resize((side, side), Image.Resampling.BICUBIC)

    for name, count in SIZES.items():
        picture(round(10 * count**0.5)).save(folder / f"{name}.png")
        for number in range(count):
            (path := folder / name / str(number % 4)).mkdir(parents=True, exist_ok=True)
            picture(48).save(path / f"{number}.jpg")


def seconds(fn: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def cold_and_warm(line: str, folder: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        options = {"cwd": folder, "env": command_environment(cache), "capture_output": True}
        lines = line, line.replace("--run-dir ", "--run-dir warm_")
        commands = ([sys.executable, "-m", "eqtrain", *shlex.split(x)] for x in lines)
        return [
            seconds(functools.partial(subprocess.run, x, check=True, **options)) for x in commands
        ]


def functions(folder: Path, name: str) -> dict[str, Callable[[], object]]:
    width, file = round(50 * SIZES[name] ** 0.5), folder / "weights.h5"
    model = eqx.nn.MLP(width, width, width, 3, key=jax.random.key(0))
    images = et.data.open_images(folder / name).train
    return {
        "open_images": lambda: len(et.data.open_images(folder / name).train),
        "split": lambda: len(et.data.split(images, 0.1)),
        "save_weights": lambda: et.save_weights(file, model),
        "load_weights": lambda: et.load_weights(file, model),
    }


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        write_images(folder := Path(name))
        for command in COMMANDS:
            for line in dict.fromkeys(command.replace("{}", size) for size in SIZES):
                cold, warm = cold_and_warm(line, folder)
                title = line.replace(BRIEFLY, "train")
                yield Figure("Commands, cold", title, [cold], "s", f"warm {warm:.2g} s")
        for size in SIZES:
            for title, fn in functions(folder, size).items():
                cold, warm = seconds(fn), seconds(fn)
                yield Figure("Functions", f"{title}, {size}", [cold], "s", f"again {warm:.2g} s")
