"""Settings of the whole process. The `eqtrain` command changes them; the library never does."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def cache_compilations() -> None:
    """Makes a repeated command reuse compiled programs. Call it before JAX is imported."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eqtrain"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


def keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back to the system.

    On CPU, XLA allocates a step's working memory anew each time. Faulting it in again page by page
    can take as long as the step itself.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for option, value in {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
            ctypes.CDLL(None).mallopt(option, value)
