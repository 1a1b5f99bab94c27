"""These tests compile for GPUs and TPUs that are not there. `nox -s plan` runs them."""

import importlib.util
import os

import pytest

from eqtrain._base import machine

HAS_COMPILERS = importlib.util.find_spec("libtpu") is not None and bool(machine.cuda_plugins())

if HAS_COMPILERS:
    # Without these, libtpu asks a cloud's metadata server as it loads, and takes a lock.
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


@pytest.fixture(autouse=True, scope="package")
def compilers():
    """Skips without the compilers. With them, a test may call `.lower().compile()` itself."""
    if not HAS_COMPILERS:
        pytest.skip("The extras plan-cuda and plan-tpu are not installed")
    from eqtrain.sharding.virtual import compiling_offline

    with compiling_offline():
        yield
