"""Telling a command's earlier output from a file that somebody else wrote or edited.

Each output's digest is kept in its run folder, or else in the user's cache. If that is lost, a
command only asks once more.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from eqtrain._base.errors import InputError
from eqtrain._base.files import is_run
from eqtrain._base.process import cache_folder


def require_own(path: Path) -> None:
    if not path.is_file():
        return
    with contextlib.suppress(OSError, RuntimeError):
        if _entry(path).read_bytes() == _digest(path):
            return
    raise InputError(
        f"{path} exists, and is not as eqtrain wrote it. Choose another name, or add --overwrite."
    )


def record(path: Path) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
        _entry(path).parent.mkdir(exist_ok=True)
        _entry(path).write_bytes(_digest(path))


def _entry(path: Path) -> Path:
    path = path.resolve()
    run = next(filter(is_run, path.parents[: min(2, len(path.parts) - 2)]), None)
    folder = cache_folder() / "outputs" if run is None else run / ".outputs"
    name = "/".join(path.parts[0 if run is None else len(run.parts) :])
    return folder / hashlib.sha256(os.fsencode(name)).hexdigest()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
