"""One of each thing that 0.3.0 stores and 0.2.0 did not, as small as it can be.

`python -m tests.promises.stored_3 FOLDER` writes them with this version of eqtrain. Those of the
release are in `format_3`. The programs here must go on resuming them, so do not edit those either.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import eqtrain as et
from tests.promises.stored_2 import POINTS, WEIGHT


def loss_fn(model, x, key):
    errors = (x @ model["weight"] + model["bias"] - x[:, ::-1]) ** 2
    return et.Mean(errors.sum(where=x > 0), (x > 0).sum()) + errors.mean()


def unfreeze(run_dir, **options):
    """A run on a generator, with weights that join Adam late and a loss of two terms."""
    adam, layout = optax.adam(0.1), et.data_parallel(1)
    head, whole = (et.make_step(loss_fn, adam, layout=layout, freeze=x) for x in (["weight"], []))
    state = head.init({"weight": WEIGHT, "bias": np.zeros(2, "f4")}, key=jax.random.key(0))
    config = et.FitConfig(6, run_dir, keep_checkpoints=1, quiet=True, **options)
    batches = (np.roll(POINTS, n, 0)[:4] for n in range(6))
    return et.fit(head, state, batches, config, phases={2: et.Phase(whole)})


def write(folder):
    """Works in a scratch folder, because runs record where they were."""
    folder = Path(folder).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        unfreeze("paused/unfrozen", stop_at=4)
        end = {"step": 6, "train": unfreeze(None).train, "valid": {}}
        Path("expected.json").write_text(json.dumps({"ends": {"unfrozen": end}}, indent=1) + "\n")
        shutil.copytree(".", folder, ignore=shutil.ignore_patterns("tensorboard"))


if __name__ == "__main__":
    write(sys.argv[1])
