"""The run folder: who may write to it, and its two descriptive files."""

import contextlib
import importlib.metadata
import json
import math
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from eqtrain._base import files
from eqtrain._base.errors import InputError, abridge
from eqtrain.run.config.plain import unspell
from eqtrain.run.config.yaml_file import dump_yaml, read_yaml

FORMAT = 1
CONFIG, FORMAT_KEY = files.RUN_CONFIG, files.RUN_FORMAT_KEY
LOG, SUMMARY = "log.txt", "summary.json"


@contextlib.contextmanager
def claim(run_dir: Path) -> Iterator[TextIO]:
    """Opens and locks the run's log, after making sure that the folder is a run's or empty.

    The lock is the operating system's, so it ends with the process, however that ends.
    """
    if files.is_run(run_dir):
        refuse_newer(run_dir)
    elif run_dir.exists() and not run_dir.is_dir():
        raise InputError(f"The run folder {run_dir} is a file. Choose another run_dir.")
    elif contents := sorted(p.name for p in run_dir.glob("*") if not _is_litter(p)):
        raise InputError(
            f"{run_dir} is no eqtrain run, but holds {abridge(contents, limit=4)}. "
            "Choose an empty or new run_dir."
        )
    with files.writing(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        log = (run_dir / LOG).open("a", encoding="utf-8")
    try:
        if not _lock(log):
            raise InputError(
                f"Another run is live in {run_dir}. Stop it, or choose another run_dir."
            )
        yield log
    finally:
        with contextlib.suppress(OSError):  # A failed write has been reported already.
            log.close()


def _lock(file: TextIO) -> bool:
    """False if another holds the lock. Windows and some cluster file systems have no such locks."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def read_config(run_dir: Path) -> dict[str, Any]:
    if not files.is_run(run_dir):
        raise InputError(f"{run_dir} is no run folder: it has no {CONFIG} that eqtrain wrote.")
    stored = unspell(read_yaml(run_dir / CONFIG))
    files.require_format(run_dir / CONFIG, stored[FORMAT_KEY], FORMAT)
    return stored


def refuse_newer(folder: Path) -> None:
    """Refuses a run of a later format, whose files may no longer mean the same."""
    if files.is_run(folder):
        read_config(folder)


def write_config(run_dir: Path, sections: Mapping[str, Any]) -> None:
    packages = ("eqtrain", "jax", "jaxlib", "equinox", "optax", "orbax-checkpoint", "numpy")
    versions = {"python": platform.python_version()} | {name: _version(name) for name in packages}
    content = {FORMAT_KEY: FORMAT, **sections, "versions": versions}
    files.replace_text(run_dir / CONFIG, dump_yaml(content))


def write_summary(run_dir: Path, summary: Mapping[str, Any]) -> None:
    files.replace_text(run_dir / SUMMARY, json.dumps(_strict_json(summary), indent=2) + "\n")


def _is_litter(path: Path) -> bool:
    """Whether a file browser, or a run killed before it wrote its configuration, left this."""
    if path.name == LOG:
        return not path.stat().st_size
    return path.name in (".DS_Store", "Thumbs.db") or path.name.endswith(files.PARTIAL_SUFFIX)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _strict_json(value: Any) -> Any:
    """JSON has neither arrays nor NaN."""
    if isinstance(value, Mapping):
        return {key: _strict_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _strict_json(value.tolist())
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
