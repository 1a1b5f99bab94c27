"""`fit` in two real processes that disagree, fail or die. This file is also their script."""

import os
import re
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    from tests.processes import join_pair

    join_pair(*sys.argv[3:])

import jax
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.store import orbax_io
from eqtrain.store.weights_hdf5 import Snapshot
from tests import processes
from tests.models import KEY, assert_identical


def make_step(rate=0.1):
    def loss_fn(model, batch, key):
        return ((model["sharded"].mean() + model["small"] - batch) ** 2).mean()

    return et.make_step(loss_fn, optax.sgd(rate), layout=et.fsdp(min_size=8))


def fit(run_dir=None, *, step=None, start=0.0, batches=None, fit=None, **options):
    step = step or make_step()
    state = step.init({"sharded": np.zeros(8, "f4"), "small": np.float32(start)}, key=KEY)
    batches = et.Loader(np.arange(32, dtype="f4"), 8) if batches is None else batches
    config = et.FitConfig(**{"steps": 6, "quiet": True, "run_dir": run_dir} | options)
    return et.fit(step, state, batches, config, **fit or {})


class OwnFiles:
    """Each process streams other data."""

    def __init__(self, step):
        self.at, self.read, self.sharding = (
            1000 * jax.process_index(),
            [],
            step.layout.batch_sharding,
        )

    def __iter__(self):
        return self

    def __next__(self):
        self.read.append(self.at)
        self.at += 1
        return jax.make_array_from_process_local_data(self.sharding, np.ones(8, "f4"))

    def get_state(self):
        return self.at

    def set_state(self, at):
        self.at = at


def disagree(folder, index):
    step = make_step()
    for message, options in {
        "rate: 0 in process 0, 1 in process 1": {"fit": {"metadata": {"rate": index}}},
        "steps: 6 in process 0, 7 in process 1": {"steps": 6 + index},
        "loader.fingerprint": {"batches": et.Loader(np.arange(32, dtype="f4") + index, 8)},
        r"initial states:\s+model.small": {"start": index},
        "the optimiser's fingerprint": {"step": make_step(0.1 + index)},
        "has a run_dir": {"run_dir": folder / "one" if index else None},
        r"not that of process 1 \(.*own1\)": {"run_dir": folder / f"own{index}"},
    }.items():
        with pytest.raises(et.InputError, match=message):
            fit(**{"step": step} | options)
    assert not list(folder.glob("*/config.yaml"))


def resume(folder, index):
    step = make_step()
    expected = fit(step=step).state

    # Each process goes on from its own position.
    fit(folder / "own", step=step, batches=OwnFiles(step), stop_at=3)
    fit(folder / "own", step=step, batches=(files := OwnFiles(step)), stop_at=4)
    assert files.read == [1000 * index + 3, 1000 * index + 4]

    # An error in all processes is an ordinary one, and they save together.
    with pytest.raises(ZeroDivisionError, match="saved after step 3"):
        fit(folder / "run", step=step, fit={"callbacks": [lambda event: 1 / (event.step - 3)]})
    fit(folder / "run", step=step, stop_at=5)

    # A checkpoint that only one of them cannot read is passed over by both.
    def read_arrays(path, wanted, read=orbax_io.read_arrays):
        if index == 1 and path.name == "5":
            raise ValueError("a shard is missing")
        return read(path, wanted)

    orbax_io.read_arrays = read_arrays
    with pytest.warns(et.EqtrainWarning, match="a shard is missing.*Falling back to step 3"):
        state = fit(folder / "run", step=step).state
    assert_identical(*(x.model["small"] for x in (state, expected)))

    on_host = jax.tree.leaves(Snapshot.of(state.model).arrays)
    assert [array.shape for array in on_host] == ([] if index else [(8,), ()])


def fail_alone(folder, index, *, who, how):
    def callback(event):
        if event.step == 3 and index == who:
            how()

    fit(folder, steps=1000, fit={"callbacks": [callback]})


def fail_outside_fit(folder, index):
    with et.kit.exit_on_error():
        if index == 1:
            raise et.InputError("The data is not on this host.")
        fit()


def raise_error():
    raise RuntimeError("in one process only")


SCRIPTS = {
    "disagree and resume": lambda *args: (disagree(*args), resume(*args)),
    "error in 0": lambda *args: fail_alone(*args, who=0, how=raise_error),
    "error in 1": lambda *args: fail_alone(*args, who=1, how=raise_error),
    "death of 0": lambda *args: fail_alone(*args, who=0, how=lambda: os._exit(9)),
    "death of 1": lambda *args: fail_alone(*args, who=1, how=lambda: os._exit(9)),
    "freeze of 1": lambda *args: fail_alone(
        *args, who=1, how=lambda: signal.raise_signal(signal.SIGSTOP)
    ),
    "error outside fit": fail_outside_fit,
}


@pytest.mark.slow
def test_two_processes_refuse_to_disagree_and_resume_together(tmp_path):
    processes.finish(*processes.start_pair(__file__, "disagree and resume", tmp_path, devices=1))
    step = make_step()
    with pytest.raises(et.InputError, match="each of its 2 processes had a position of its own"):
        fit(tmp_path / "own", step=step, batches=OwnFiles(step))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "first_says", "second_says"),
    [
        ("error in 0", "in one process only", "Process 0 failed: RuntimeError: in one process"),
        ("error in 1", "Process 1 failed: RuntimeError: in one process", "in one process only"),
        ("death of 0", "", "(?i)died|connection|terminating"),
        ("death of 1", "(?i)died|connection|terminating", ""),
        ("error outside fit", "(?i)died|connection|terminating", "The data is not on this host"),
    ],
)
def test_trouble_in_one_process_ends_both(tmp_path, script, first_says, second_says):
    pair = processes.start_pair(__file__, script, tmp_path, devices=1)
    # Left to themselves, they would wait for five minutes or more.
    first, second = processes.finish(*pair, expect="failure", timeout=120)
    assert re.search(first_says, first), first
    assert re.search(second_says, second), second


@pytest.mark.slow
def test_a_process_that_falls_silent_ends_the_other(tmp_path):
    first, frozen = processes.start_pair(__file__, "freeze of 1", tmp_path, devices=1)
    with frozen:
        try:
            assert "heartbeat" in processes.finish(first, expect="failure", timeout=90)[0]
        finally:
            frozen.kill()


if __name__ == "__main__":
    SCRIPTS[sys.argv[1]](Path(sys.argv[2]), jax.process_index())
