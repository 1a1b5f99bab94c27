"""Keeps each test from the developer's variables, home folder and untracked files."""

import gc
import importlib.metadata
import os
import signal
import site
from pathlib import Path

import pytest

CACHE = Path(__file__).absolute().parents[1] / ".cache"

# The variables that begin like this change what eqtrain or its libraries do. They go before any of
# those is imported, since most are read only then.
SETTINGS = (
    *("EQTRAIN_TYPECHECK", "JAX", "XLA_", "EQX_", "BEARTYPE_", "MALLOC_", "HDF5_", "XDG_"),
    *("SLURM_", "OMPI_", "KUBERNETES_"),  # From these, JAX finds the other processes of a job.
    *("WANDB_", "AWS_", "GOOGLE_", "FSSPEC_"),
    *("COLUMNS", "LINES", "FORCE_COLOR", "NO_COLOR", "TQDM_", "MPL", "PYTHONWARNINGS"),
)
for name in os.environ.keys() - {"JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR"}:
    if name.startswith(SETTINGS):
        del os.environ[name]

# These places must not move with each test's working directory and home. The caches only save time.
PLACES = {
    "JAX_COMPILATION_CACHE_DIR": CACHE / "jax",
    "HF_HOME": CACHE / "huggingface",
    "MPLCONFIGDIR": CACHE / "matplotlib",
    "PYTHONUSERBASE": site.getuserbase(),
    "EQTRAIN_REFERENCE": None,
    "EQTRAIN_NIH_TABLE": None,
}
for name, default in PLACES.items():
    if place := os.environ.get(name) or default:
        os.environ[name] = str(Path(place).absolute())

# Set through the environment, so that the processes which tests start inherit them.
os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# The models are tiny, so compiling them is what takes the time.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # Its older code generator halves that time. `nox -s newest` tests with the newer one.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
gc.set_threshold(50_000)  # Tracing makes many objects. Sweeping them often costs 5% of the time.
# A shell's `&` turns Ctrl-C off, here and in the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def isolation(scope):
    @pytest.fixture(autouse=True, scope=scope)
    def in_empty_folders(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("cwd"))
            patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
            yield

    return in_empty_folders


# Wider fixtures are set up before those of a test, so they need folders of their own.
isolated_session, isolated_module, isolated_test = map(isolation, ["session", "module", "function"])


@pytest.fixture
def reference():
    """The folder of values that the original programs computed."""
    if not (folder := os.environ.get("EQTRAIN_REFERENCE")):
        pytest.skip("EQTRAIN_REFERENCE does not name a folder of reference values")
    return Path(folder)


@pytest.fixture
def hang_ups():
    """Lets SIGHUP through, here and in child processes, even if the tests run under `nohup`."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)
