"""What concerns the whole process: its settings, which only the command changes, and its exit."""

import contextlib
import ctypes
import faulthandler
import os
import platform
import sys
from pathlib import Path

from eqtrain._base import machine

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_CACHE_BYTES = 2 * 2**30

_is_failing = False


def note_failure() -> None:
    """Records that the process is exiting because of an error that was reported without raising."""
    global _is_failing
    _is_failing = True


def is_failing() -> bool:
    """During the exit, whether an error is its cause."""
    return _is_failing or hasattr(sys, "last_traceback")


def exit_within(seconds: float) -> None:
    """Ends the process with the status 1 if it is still there after this time, whatever it does."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    # Unlike a thread of Python's, this timer also works while the interpreter shuts down.
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eqtrain"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cache_compilations() -> None:
    """Makes a repeated command reuse compiled programs. Call it before JAX is imported."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
        folder = cache_folder()
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
        _trim_cache(folder)


def _trim_cache(folder: Path) -> None:
    """Removes the programs that have gone unused for longest, until the others are small enough.

    JAX could do so itself, but only with a lock that needs another package. No lock is needed
    here: a command whose program has just been removed compiles it again.
    """
    programs = []
    for path in folder.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            programs.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(programs, reverse=True):
        total += size
        if total > _CACHE_BYTES:
            path.unlink(missing_ok=True)


def leave_accelerators_alone() -> None:
    """Keeps JAX off any real GPU or TPU, which a plan does not need. Call it before the import."""
    os.environ["JAX_PLATFORMS"] = "cpu"


def keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back to the system.

    On CPU, XLA allocates a step's working memory anew each time. Faulting it in again page by page
    can take as long as the step itself. With an accelerator this does nothing: there is no such
    memory, and the threads that read data would queue for the one arena.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned and machine.runs_on_cpu():
        for option, value in {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
            ctypes.CDLL(None).mallopt(option, value)
