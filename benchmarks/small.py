"""A model so small that the loop around it is what takes the time."""

import functools
from collections.abc import Iterator

from benchmarks import loops, tasks
from benchmarks.measuring import Figure


def figures() -> Iterator[Figure]:
    fused = {"eqtrain fit, fuse=50": functools.partial(loops.fit, fuse=50)}
    task = tasks.mlp(width=32, layers=32, batch_size=32, steps=600)
    return loops.compare(task, loops.OURS | fused | loops.USUAL, loops.PEERS)
