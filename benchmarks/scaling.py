"""Ten times the leaves, or the steps. `loading` has ten times the examples."""

import time
from collections.abc import Iterator

import jax

import eqtrain as et
from benchmarks import loops, tasks
from benchmarks.measuring import Figure, in_new_process
from benchmarks.memory import peak_bytes

SIZES = {"base": (8, 2000), "leaves": (80, 2000), "steps": (8, 20_000)}


def cost_of(layers: int, steps: int) -> dict[str, float]:
    task, step = tasks.mlp(32, layers, batch_size=32, steps=steps), loops.make_step()
    before, costs = peak_bytes(), {}
    state = step.init(task.model, key=jax.random.key(tasks.KEY))
    for name, count in {"time to compile": 1, "time to train": steps}.items():
        start = time.perf_counter()
        et.fit(step, state, task.loader, et.FitConfig(count, quiet=True))
        costs[name] = time.perf_counter() - start
    return costs | {"added memory": peak_bytes() - before}


def figures() -> Iterator[Figure]:
    costs = {name: in_new_process(cost_of, *size) for name, size in SIZES.items()}
    base = costs.pop("base")
    for what, cost in costs.items():
        for name in base:
            yield Figure(f"Ten times the {what}", name, [cost[name] / base[name]], "times")
