"""What `speed.csv` and the console show. The tests compare rates, so that times cancel out."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.run.logs import speed
from eqtrain.sharding.hardware import HARDWARE
from tests.models import KEY
from tests.run.job import read_csv

# A product with 3 × 5 weights, and its gradient.
FLOPS_PER_EXAMPLE = 2 * 2 * 3 * 5


def run(run_dir, batches=None, **options):
    """Returns the rows of `speed.csv`, and how often the loss was traced."""
    traces = []

    def loss_fn(model, batch, key):
        traces.append(None)
        return ((batch @ model) ** 2).mean(), {"tokens": et.Sum(7 * len(batch))}

    step = et.make_step(loss_fn, optax.sgd(0.1), layout=et.data_parallel(2))
    batches = batches or et.Loader(np.ones((16, 3), np.float32), 8)
    config = et.FitConfig(4, run_dir, log_every=2, **options)
    et.fit(step, step.init(jnp.ones((3, 5)), key=KEY), batches, config)
    return run_dir and read_csv(run_dir / "speed.csv"), len(traces)


def per_example(row, name):
    return float(row[name]) / float(row["examples_per_second"])


@pytest.mark.parametrize("fuse", [1, 2])
def test_the_rates_of_operations_and_of_a_sum(tmp_path, capsys, fuse):
    rows, _ = run(tmp_path, rate_of="tokens", fuse=fuse)
    assert [per_example(row, "tokens_per_second") for row in rows] == pytest.approx([7, 7])
    assert per_example(rows[0], "flops_per_second") == pytest.approx(FLOPS_PER_EXAMPLE)
    assert not {"utilization", "peak_memory_bytes"} & rows[0].keys()
    printed = capsys.readouterr().err
    assert " tokens/s" in printed and "FLOP/s" in printed
    assert not any("per_second" in name for name in read_csv(tmp_path / "train.csv")[0])


def test_batches_of_several_sizes_count_each_by_its_own(tmp_path):
    with pytest.warns(et.EqtrainWarning, match="recompiled"):
        rows, _ = run(tmp_path, [np.ones((size, 3), np.float32) for size in (2, 8, 8, 2)])
    found = [per_example(row, "flops_per_second") for row in rows]
    assert found == pytest.approx([FLOPS_PER_EXAMPLE] * 2)


@pytest.mark.parametrize("fuse", [1, 2])
def test_counting_traces_and_compiles_nothing_again(fuse, caplog):
    with jax.log_compiles():
        assert run(None, fuse=fuse)[1] == 1
    assert caplog.text.count("Compiling jit(train_step") == 1


def test_known_hardware_adds_its_utilisation_and_memory(tmp_path, capsys, monkeypatch):
    known = dataclasses.replace(HARDWARE["h100"], peak_flops=1e6)
    cards = [
        types.SimpleNamespace(memory_stats=lambda size=size: {"peak_bytes_in_use": size})
        for size in (2**20, 3 * 2**20)
    ]
    monkeypatch.setattr(speed, "hardware_of", lambda device: known)
    monkeypatch.setattr(speed, "_reporting_devices", lambda mesh: cards)
    (row, _), _ = run(tmp_path)
    assert float(row["utilization"]) == pytest.approx(float(row["flops_per_second"]) / 2e6)
    assert float(row["peak_memory_bytes"]) == 3 * 2**20
    assert "of the peak)  memory 3 MiB" in capsys.readouterr().err


def test_the_rate_may_change_on_resuming_and_must_name_a_metric(tmp_path):
    run(tmp_path, stop_at=2)
    with pytest.raises(et.InputError, match="Did you mean 'tokens'"):
        run(tmp_path, rate_of="token")
    rows, _ = run(tmp_path, rate_of="tokens")
    assert [bool(row["tokens_per_second"]) for row in rows] == [False, True]
