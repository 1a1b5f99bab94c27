"""The peak memory of training, beside the floor's. Each is measured in a process of its own."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import equinox as eqx
import jax

import eqtrain as et
from benchmarks import loops, tasks
from benchmarks.measuring import Figure, in_new_process

WIDTH, LAYERS, BATCH_SIZE, STEPS = 4096, 8, 64, 6


def peak_bytes() -> int:
    """Of an accelerator, or else of the whole process, which needs Linux."""
    if statistics := jax.devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_of(name: str) -> int:
    loader, key = tasks.mlp_loader(WIDTH, BATCH_SIZE), jax.random.key(tasks.KEY)
    build, before = functools.partial(tasks.make_mlp, WIDTH, LAYERS), peak_bytes()
    if name == "floor":
        trained = eqx.filter_jit(lambda key: loops.start(build(key), None))(key)
        step, leaves, _ = loops.flat_step(trained)
        for n in range(STEPS):
            leaves, _ = step(leaves, loader.batch(n))
        jax.block_until_ready(leaves)
    else:
        step = loops.make_step(donate=True)
        et.fit(step, step.init_from(build, key=key), loader, et.FitConfig(STEPS, quiet=True))
    return peak_bytes() - before


def figures() -> Iterator[Figure]:
    peaks = {name: in_new_process(peak_of, name) for name in ("floor", "eqtrain fit, donate=True")}
    for name, peak in peaks.items():
        case = f"Peak memory, MLP {WIDTH} wide, {LAYERS} layers"
        yield Figure(case, name, [peak / peaks["floor"]], note=f"{peak / 1e6:,.0f} MB")
