"""These tests compile for GPUs and TPUs that are not there. `nox -s plan` runs them."""

import importlib.util
import os

import pytest

from eqtrain._base import machine

HAS_TPU_COMPILER = importlib.util.find_spec("libtpu") is not None

if HAS_TPU_COMPILER:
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
    if not machine.cuda_plugins():
        pytest.skip("The extra plan-cuda is not installed")
    from eqtrain.sharding.virtual import compiling_offline

    with compiling_offline():
        yield


@pytest.fixture(autouse=True)
def tpu_compiler(request):
    """A test that needs it has "tpu" in its name or in its parameters."""
    if "tpu" in request.node.name and not HAS_TPU_COMPILER:
        pytest.skip("The extra plan-tpu is not installed")
