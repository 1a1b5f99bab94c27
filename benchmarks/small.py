"""A model so small that the loop around it is what takes the time."""

import functools
from collections.abc import Iterator

from benchmarks import loops, tasks
from benchmarks.measuring import ROUNDS, Figure, ratios


def figures() -> Iterator[Figure]:
    shallow = tasks.mlp(width=64, layers=3, batch_size=64, steps=1000)
    yield from ratios(shallow.name, loops.compare(shallow, loops.OURS, {}), shallow.steps)
    task = tasks.mlp(width=32, layers=32, batch_size=32, steps=1000)
    more = {
        "eqtrain fit, fuse=1": functools.partial(loops.fit, fuse=1),
        "eqtrain fit, custom_step": loops.fit_custom,
        "eqtrain step": loops.own_loop,
        "eqtrain step, donate=True": functools.partial(loops.own_loop, donate=True),
    }
    yield from ratios(task.name, loops.compare(task, loops.OURS | more, {}), task.steps)
    others = loops.compare(task, {"floor": loops.floor} | loops.USUAL, loops.PEERS, ROUNDS)
    yield from (x for x in ratios(task.name, others, task.steps) if x.name != "floor")
