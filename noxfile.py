"""`nox` lints, checks types and tests. `nox --list` shows the other sessions."""

import functools
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import nox
import nox.command

nox.needs_version = ">=2025.5.1"
nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "uv|virtualenv"

PYTEST = "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"
# The tests that lean most on what differs between versions of jax. The workflow runs the others.
CORE_TESTS = (
    *(f"tests/step/test_{name}.py" for name in ("step", "update", "equivalence", "precision")),
    *(f"tests/step/test_{name}.py" for name in ("batches", "custom", "unreached")),
    *(f"tests/run/test_{name}.py" for name in ("fit", "resume", "evaluate", "fuse", "plan")),
    "tests/run/test_checks.py",
    *("tests/ops/test_compiling.py", "tests/sharding", "tests/data/test_loader.py"),
    *("tests/optim/test_lora.py", "tests/promises", "tests/export/test_files.py"),
    "tests/recipes/particles/test_reference.py::test_particles_metrics",  # It rests on ott-jax.
)
TORCH = "torch==2.13.0"
# uv does not read pip's settings, which may offer a small CPU build of PyTorch.
WITH_PIP = "virtualenv"
EMULATORS = "gcp-storage-emulator", "moto[s3]", "flask", "flask-cors"
RECIPES = "vae", "classify", "regress", "superres", "particles"


def newer_python() -> str | None:
    """An installed Python 3.12 or later, which the newest jax needs."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in range(15, 11, -1):
        for python in [
            shutil.which(f"python3.{minor}"),
            *pyenv.glob(f"versions/3.{minor}.*/bin/python"),
        ]:
            # A pyenv shim exists even where it cannot run.
            if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return str(python)
    return None


NEWER_PYTHON = newer_python()


def install(session: nox.Session, *requirements: str) -> None:
    # Most of what is installed is never imported. The rest must be compiled once, not each time.
    session.install("--no-compile", *requirements)
    session.env["PYTHONDONTWRITEBYTECODE"] = None


def run_on_loopback(session: nox.Session, *command: str, **options: Any) -> None:
    """Runs a command where no network but loopback exists, if the system can arrange that."""
    isolated = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        isolated = ()
    session.run(*isolated, *command, external=True, **options)


@nox.session
def lint(session: nox.Session) -> None:
    """Checks style, formatting and the direction of imports."""
    install(session, "ruff", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", env={"PYTHONPATH": "src"})


@nox.session
def types(session: nox.Session) -> None:
    """Runs pyright on the source."""
    install(session, "-e", ".", "pyright[nodejs]")
    session.run("pyright")


@nox.session
def tests(session: nox.Session) -> None:
    """Runs all but the slow tests. Arguments after `--` go to pytest, as in `-- -m slow`."""
    install(session, "-e", ".[all,dev]")
    session.run(*PYTEST, "-m", "not slow and not download", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Builds the manual into `site`, and fails on a broken link. `-- serve` shows it instead."""
    install(session, *nox.project.dependency_groups(nox.project.load_toml(), "docs"))
    session.run("mkdocs", *session.posargs or ("build", "--strict"))


@nox.session(name="install", reuse_venv=False, venv_backend=WITH_PIP)
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def clean_install(session: nox.Session, source: str) -> None:
    """Installs as a user does, and trains the defaults. Arguments after `--` go to each of them.

    The wheel is built from the working tree. Git gives the last commit.
    """
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        if source == "wheel":
            session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", checkout)
            url = next(Path(folder).glob("*.whl")).as_uri()
        else:
            url = f"git+{checkout.as_uri()}"
        session.run("python", "-m", "venv", "env")
        pip, eqtrain = (Path(folder, "env", "bin", name) for name in ("pip", "eqtrain"))
        clean = dict.fromkeys(["PYTHONPATH", "PYTHONDONTWRITEBYTECODE"]) | {
            "XDG_CACHE_HOME": folder
        }
        run = functools.partial(session.run, env=clean, external=True)
        for requirement, recipes in {url: ["vae"], "eqtrain[all]": RECIPES}.items():
            run(pip, "install", "--quiet", "--no-compile", requirement)
            for recipe in recipes:
                run(eqtrain, recipe, "train", *session.posargs)
                run_dir = Path("runs", recipe)
                summary = json.loads((run_dir / "summary.json").read_text())
                if not (math.isfinite(summary["valid"]["loss"]) and any(run_dir.glob("samples/*"))):
                    session.error(f"{recipe} left no finite loss or no pictures: {summary}")
                shutil.rmtree(run_dir)


@nox.session(python=NEWER_PYTHON or False)
def newest(session: nox.Session) -> None:
    """Runs the core tests on the newest jax."""
    if NEWER_PYTHON is None:
        session.skip(
            "The newest jax was NOT tested: it needs Python 3.12 or later, and none is installed."
        )
    install(session, "--upgrade", "-e", ".[dev,export,onnx,plot,safetensors,sinkhorn]", "jax")
    session.run("python", "-c", "import jax; print('jax', jax.__version__)")
    session.run(*PYTEST, "-m", "not slow and not endurance", *session.posargs or CORE_TESTS)
    if not session.posargs:  # Of the slow tests, these have shown the most differences.
        tests = "tests/sharding", "tests/promises", "tests/test_language_model.py"
        session.run(*PYTEST, "-m", "slow", *tests)


@nox.session(venv_backend="uv", reuse_venv=False)
def lowest(session: nox.Session) -> None:
    """Runs the quick tests on the lowest version that is declared for each dependency."""
    project = nox.project.load_toml()["project"]
    extras = project["optional-dependencies"]
    names = re.findall(r"\w+", extras["all"][0])[1:]
    declared = [*project["dependencies"], *(x for name in names for x in extras[name])]
    pins = [x.replace(">=", "==") for x in declared]
    # The tests' later tensorboard needs a later protobuf than it declares.
    install(session, "-e", ".[all,dev]", "tensorboard<2.21", *pins)
    session.run(*PYTEST, "-m", "not slow and not download", *session.posargs)


@nox.session(venv_backend=WITH_PIP)
def peers(session: nox.Session) -> None:
    """Tests with the data of PyTorch, Hugging Face, TFDS and Grain, and with Flax NNX modules."""
    others = TORCH, "torchdata", "datasets", "grain", "tensorflow-datasets", "importlib_resources"
    install(session, "-e", ".", "hypothesis", "pytest", "tensorboard", "flax", *others)
    tests = "tests/data/test_peers.py", "tests/run/test_torch.py", "tests/step/test_nnx.py"
    session.run("pytest", *tests, *session.posargs, env={"HF_HUB_OFFLINE": "1"})


@nox.session(venv_backend=WITH_PIP)
def pretrained(session: nox.Session) -> None:
    """Checks published models against their own libraries, also fine-tuned and exported."""
    others = TORCH, "transformers", "peft", "onnxruntime", "scikit-image", "scikit-learn"
    install(session, "-e", ".[export,onnx,pretrained]", "pytest", "tensorboard", *others)
    # torchvision would replace a CPU build of PyTorch with one of several gigabytes.
    install(session, "--no-deps", "timm", "torchvision==0.28.*")
    tests = (
        *("tests/vision/test_pretrained.py", "tests/vision/test_libraries.py"),
        "tests/recipes/test_trust.py",
        "tests/optim/test_finetune_example.py",
        "tests/export",
    )
    session.run("pytest", *tests, "-m", "download", *session.posargs)


@nox.session
def buckets(session: nox.Session) -> None:
    """Tests run folders on GCS and S3, against emulators that the tests start."""
    install(
        session,
        "-e",
        ".[gcs,plot,s3,safetensors]",
        "pytest-xdist",
        "psutil",
        "tensorboard",
        *EMULATORS,
    )
    tests = "tests/buckets", "-m", "not endurance"  # Those are part of `soak`.
    run_on_loopback(session, *PYTEST, "--dist=load", *tests, *session.posargs)


@nox.session
def plan(session: nox.Session) -> None:
    """Compiles for GPUs and TPUs with their real compilers, and checks what those report."""
    install(session, "-e", ".[plan-cuda,plot,superres]", "pytest-xdist")
    try:
        install(session, "-e", ".[plan-tpu]")
    except nox.command.CommandFailed:
        # Not every package mirror carries libtpu.
        if os.environ.get("EQTRAIN_REQUIRE_TPU"):
            raise
        session.warn("Nothing is tested for TPUs, because libtpu could NOT be installed.")
    run_on_loopback(session, *PYTEST, "--dist=worksteal", "tests/plan", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Kills runs 500 times, damages their files, and compares them with unbroken runs."""
    install(session, "-e", ".[gcs,s3]", "pytest-xdist", "psutil", "tensorboard", *EMULATORS)
    tests = "tests/run/test_signals.py", "tests/buckets", "-m", "endurance", "-rP"
    command = *PYTEST, "--dist=worksteal", *tests, *session.posargs
    run_on_loopback(session, *command, env={"EQTRAIN_KILLS": "500"})


@nox.session(venv_backend=WITH_PIP)
def bench(session: nox.Session) -> None:
    """Runs the benchmarks. `-- --help` lists the cases and the options."""
    install(session, "-e", ".[export,lmdb,onnx,parquet,plot,tfds]", TORCH, "flax", "keras")
    session.run("python", "-m", "benchmarks", *session.posargs)
