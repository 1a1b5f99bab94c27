"""Joining a job, on mocks of what needs a cluster."""

import sys
from unittest import mock

import jax
import pytest

import eqtrain as et


@pytest.fixture
def joined(monkeypatch):
    """The calls to JAX, in the second of four processes that Open MPI 5 has started on GPUs."""
    for name, value in {"SIZE": "4", "RANK": "1", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr("atexit.register", id)
    fake = mock.Mock(process_count=lambda: 4, default_backend=lambda: "gpu", Array=jax.Array)
    fake.distributed.is_initialized.return_value = False
    monkeypatch.setattr("eqtrain.sharding.processes.jax", fake)
    return fake


def test_open_mpi_5_needs_only_an_address(joined, monkeypatch):
    with pytest.raises(et.InputError, match="HOST:PORT\\), or install mpi4py"):
        et.init_distributed()
    et.init_distributed("node0:7777")
    assert joined.distributed.initialize.call_args.args[:5] == ("node0:7777", 4, 1, 1, "deactivate")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4")
    et.init_distributed()
    assert joined.distributed.initialize.call_args.args[0].startswith("127.0.0.1:")


def test_gpu_processes_do_not_use_the_compilation_cache(joined):
    et.init_distributed("node0:7777")
    joined.config.update.assert_any_call("jax_enable_compilation_cache", False)
