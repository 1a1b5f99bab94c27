"""Keeping what a run has set up out of the processes that it forks.

A forked child, such as a worker of PyTorch's `DataLoader`, has copies of its parent's signal
handlers and open files. It would answer signals as if it were the run, and keep the run's lock.
"""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator

_cleanups: list[Callable[[], object]] = []
_forking = threading.local()


@contextlib.contextmanager
def in_forked_children(cleanup: Callable[[], object]) -> Iterator[None]:
    """Within this block, each child that is forked calls `cleanup` before anything else."""
    _register_once()
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A child has emptied its list already.
            _cleanups.remove(cleanup)


@functools.cache
def _register_once() -> None:
    # Python cannot unregister these, so they do nothing while there are no cleanups.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_clean_up
        )


def _block_signals() -> None:
    """A signal that is sent to the new child must wait until the child has its own handlers."""
    if _cleanups:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _unblock_signals() -> None:
    mask = vars(_forking).pop("mask", None)
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _clean_up() -> None:
    try:
        while _cleanups:
            _cleanups.pop()()
    finally:
        _unblock_signals()
