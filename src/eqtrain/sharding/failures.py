"""Ending all processes of a job when one of them fails.

The others would wait for it in their next collective, perhaps for ever, and Python cannot interrupt
that. So a failure is announced through the key-value store of JAX's coordinator, which needs no
device, and a thread in each process watches for such announcements.
"""

import contextlib
import itertools
import json
import os
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import Any, Self

import jax

from eqtrain._base import process
from eqtrain.sharding.processes import coordinator

_POLL_SECONDS = 0.25
_SECONDS_TO_JOIN = 8.0
"""An error counts as shared if every process has it within this time of the first."""
_SECONDS_TO_UNWIND = 5.0
"""The time that a process which failed alone then gets to close its logs and print its error."""

# All processes enter their watches in the same order, so the same number names the same watch.
_watch_numbers = itertools.count()


class FailureWatch:
    """Within this block, an error in some processes but not in all ends the whole job.

    An error that every process raises, such as a refused setting, is an ordinary exception, which
    the program may catch. With one process, this does nothing.
    """

    def __init__(self) -> None:
        self._is_alone = jax.process_count() == 1
        self._prefix = f"eqtrain/failures/{0 if self._is_alone else next(_watch_numbers)}/"
        self._is_shared: bool | None = None
        self._notes: list[Any] = []
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="eqtrain-failures", daemon=True)

    def __enter__(self) -> Self:
        if not self._is_alone:
            self._watcher.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None:
            self.announce(error)
        if not self._is_alone:
            self._closing.set()
            self._watcher.join()

    def announce(self, error: BaseException, note: Any = None) -> bool:
        """Tells the others of `error`, and says whether all have failed too, with the same `note`.

        If so, they can still act together. If some have not failed, this process has only a few
        seconds left. Only the first call announces anything.
        """
        if self._is_alone:
            return True
        if self._is_shared is None:
            self._is_shared = False
            cause = "".join(traceback.format_exception_only(error)).strip()
            with contextlib.suppress(RuntimeError):  # The coordinator may be the one that died.
                announcement = json.dumps({"cause": cause, "note": note})
                coordinator().key_value_set(f"{self._prefix}{jax.process_index()}", announcement)
                self._is_shared = self._wait_for_all(_SECONDS_TO_JOIN)
            if not self._is_shared:
                print(f"error: Process {jax.process_index()} failed: {cause}", file=sys.stderr)
                error.add_note("The other processes did not fail alike, or one of them has died.")
                process.exit_within(_SECONDS_TO_UNWIND)
        return self._is_shared and all(other == note for other in self._notes)

    def _announcements(self) -> dict[str, Any]:
        entries = coordinator().key_value_dir_get(self._prefix)
        return {key.rpartition("/")[2]: json.loads(value) for key, value in entries}

    def _wait_for_all(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            announced = self._announcements()
            if len(announced) == jax.process_count():
                self._notes = [entry["note"] for entry in announced.values()]
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _watch(self) -> None:
        # If the coordinator dies, JAX itself ends this process, and says why.
        with contextlib.suppress(RuntimeError):
            while not self._announcements():
                if self._closing.wait(4 * _POLL_SECONDS):
                    return
            # The cause is printed early, because the failed process may take the coordinator down.
            if self._wait_for_all(_SECONDS_TO_JOIN - 3) or self._is_shared is not None:
                return
            for index, entry in self._announcements().items():
                print(f"error: Process {index} failed: {entry['cause']}", file=sys.stderr)
            if not self._wait_for_all(3 + _SECONDS_TO_UNWIND):
                os._exit(1)
