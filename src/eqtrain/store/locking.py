"""Keeping a second live run out of a folder, with no lock to remove after the first has died."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from eqtrain._base import files
from eqtrain._base.errors import InputError


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the operating system's lock on the file `path`, which ends when the process does."""
    with files.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    with file:
        if _is_held_by_another(file):
            raise InputError(
                f"Another run is live in {path.parent}. Stop it, or choose another run_dir."
            )
        yield


def _is_held_by_another(file: IO[bytes]) -> bool:
    """Tries to lock `file`. Windows and some cluster file systems have no locks, and so say no."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
