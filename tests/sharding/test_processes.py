"""Two real processes of two devices each. This file is also the script that they run."""

import sys
from pathlib import Path

if __name__ == "__main__":
    from tests.processes import join_pair

    join_pair(*sys.argv[2:])

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models, processes
from tests.models import KEY, assert_close, linear, points


class Watched:
    """Points that remember which of them were read."""

    def __init__(self):
        self.data, self.read = points(37), []

    def __len__(self):
        return 37

    def __getitem__(self, index):
        self.read.append(index)
        return {name: column[index] for name, column in self.data.items()}


def noisy(example, rng):
    return example | {"y": example["y"] + np.float32(rng.normal())}


def exercise(folder, layout):
    step = et.make_step(models.squared_error, optax.sgd(0.1), layout=layout)
    state, source, seen = step.init(linear(), key=KEY), Watched(), {}
    loader = et.Loader(source, 8, transform=noisy, workers=0)
    event = next(et.train(step, state, loader))
    seen["read"] = np.array(source.read)
    et.save_weights(folder / "batch.h5", event.batch)
    state, _ = step(event.state, points(8))
    seen["loss"] = np.array(et.evaluate(step, state, loader)["loss"])
    seen["rows"] = et.predict(step, state, loader, lambda m, batch, key: jax.vmap(m)(batch["x"]))

    bad = et.Loader(
        points() | {"y": np.where(np.arange(16) % 8 == 5, np.nan, 0).astype("f4")}, 8, shuffle=False
    )
    with pytest.raises(et.NonFiniteError, match="Non-finite examples: 13"):
        et.fit(step, state, bad, et.FitConfig(20, folder / "nan", max_nonfinite=2, quiet=True))
    # Only the first process looks at the folder, and none may be left waiting for it.
    with pytest.raises(et.InputError, match="is no eqtrain run"):
        et.fit(step, state, loader, et.FitConfig(1, folder))

    # The explicit mode, a batch from `collate`, and a check that fails in one process only.
    def checked(model, batch, key):
        x = jax.sharding.reshard(batch["x"] * batch["scale"], jax.P("data"))
        x = eqx.error_if(x, (batch["index"] == 11).any(), "The solver gave up.")
        return models.squared_error(model, batch | {"x": x}, key)

    def collate(examples):
        return jax.tree.map(lambda *rows: np.stack(rows), *examples) | {"scale": np.ones(3, "f4")}

    explicit = et.Layout(layout.mesh, explicit=True)
    step = et.make_step(checked, optax.sgd(0.1), layout=explicit, shared=["scale"])
    train, valid = (
        et.Loader(points(n) | {"index": np.arange(n)}, 8, shuffle=False, collate=collate)
        for n in (24, 11)
    )

    def run(**options):
        config = et.FitConfig(3, folder / "checked", log_every=1, quiet=True, **options)
        return et.fit(step, step.init(linear(), key=KEY), train, config, valid=valid)

    with pytest.raises(et.StepError, match=r"(?s)gave up.*saved after step 1"):
        run()
    result = run(skip_errors=True)
    seen["losses"] = np.append(result.history["train"]["loss"][::2], result.valid["loss"])
    return seen


@pytest.mark.slow
def test_two_processes_read_their_shares_and_agree_with_one(tmp_path):
    processes.finish(*processes.start_pair(__file__, tmp_path / "pair"))
    alone = exercise(tmp_path / "alone", et.data_parallel(1))
    batches = [
        et.load_weights(tmp_path / name / "batch.h5", points(8)) for name in ("pair", "alone")
    ]
    models.assert_identical(*batches)
    for process_id, share in enumerate(np.split(alone["read"], 2)):
        with np.load(tmp_path / "pair" / f"{process_id}.npz") as seen:
            assert_close(dict(seen), alone | {"read": share})


@pytest.mark.slow
def test_a_job_can_be_repeated_with_one_compilation_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("first", "again"):
        processes.finish(*processes.start_pair(__file__, tmp_path / name))
    with np.load(tmp_path / "first/0.npz") as first, np.load(tmp_path / "again/0.npz") as again:
        np.testing.assert_equal(dict(again), dict(first))


def test_an_impossible_process_id_is_refused_before_anything_starts():
    with pytest.raises(et.InputError, match="process_id must be 0 to 1, but is 2"):
        et.init_distributed("127.0.0.1:1", 2, 2, cluster_detection_method="deactivate")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    np.savez(folder / f"{jax.process_index()}.npz", **exercise(folder, et.data_parallel()))
