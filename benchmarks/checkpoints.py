"""What a checkpoint of 100 MB takes from training, writing in the background included."""

import functools
import tempfile
from collections.abc import Iterator

import jax

import eqtrain as et
from benchmarks import loops, tasks
from benchmarks.measuring import Figure, race

STEPS, EXTRA, INTERVAL_SECONDS = 40, 4, 10


def figures() -> Iterator[Figure]:
    task, step = tasks.mlp(width=1024, layers=8, batch_size=64, steps=STEPS), loops.make_step()
    state = step.init(task.model, key=jax.random.key(tasks.KEY))
    megabytes = sum(x.nbytes for x in jax.tree.leaves(state) if hasattr(x, "nbytes")) / 1e6

    def fit(checkpoint_every: int | None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            config = et.FitConfig(STEPS, folder, checkpoint_every=checkpoint_every, quiet=True)
            et.fit(step, state, task.loader, config)

    # Every run saves at its end, so the cost is that of the checkpoints before.
    periods = {"few": None, "many": STEPS // (EXTRA + 1)}
    seconds = race({name: functools.partial(fit, every) for name, every in periods.items()})
    costs = [(many - few) / EXTRA for few, many in zip(*seconds.values(), strict=True)]
    shares = [100 * cost / INTERVAL_SECONDS for cost in costs]
    case = f"A checkpoint of {megabytes:.0f} MB every {INTERVAL_SECONDS} s"
    yield Figure(case, "share of the time", shares, "%")
