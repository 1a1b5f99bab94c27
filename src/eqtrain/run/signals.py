"""Stopping in good order on SIGTERM and Ctrl-C, on the same step in every process."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import jax

from eqtrain.sharding import processes
from eqtrain.step.state import TrainState

# How often several processes compare notes. Each time, they wait for their devices.
_POLL_SECONDS = 1.0


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `fit`, which finished its step and saved. `state` is where it got to."""

    def __init__(self, state: TrainState) -> None:
        super().__init__(f"interrupted after step {int(state.step)}")
        self.state = state


class Signals:
    """Within this context a first signal is only noted, and a second one acts at once."""

    def __init__(self, *, quiet: bool) -> None:
        self.received = 0
        self._quiet = quiet
        self._previous: dict[int, Any] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
                    self._stack.callback(signal.signal, number, self._previous[number])
            if not _is_interactive():
                self._start_watching()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def act_on(self, number: int, state: TrainState) -> NoReturn:
        """Does what the signal would have done, had it not been held back."""
        if number == signal.SIGINT:
            raise Interrupted(state)
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise SystemExit(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        for other in self._previous:
            signal.signal(other, signal.SIG_DFL)
        # A second Ctrl-C should not take a notebook or a prompt down with it.
        if _is_interactive():
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _start_watching(self) -> None:
        """Python runs no handler while it waits for XLA, so a thread counts the signals too."""
        inbox, outbox = socket.socketpair()
        outbox.setblocking(False)

        def watch() -> None:
            arrivals = (byte[0] for byte in iter(lambda: inbox.recv(1), b""))
            for count, number in enumerate(n for n in arrivals if n in self._previous):
                if count:
                    os._exit(128 + number)
                if not self._quiet:
                    print(
                        "\nFinishing the step. Once more to exit without saving.", file=sys.stderr
                    )

        watcher = threading.Thread(target=watch, name="eqtrain-signals")
        watcher.start()
        for cleanup in (inbox.close, watcher.join, outbox.close):
            self._stack.callback(cleanup)
        self._stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(outbox.fileno()))


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


class Verdict(NamedTuple):
    signal: int = 0
    save: bool = False


class Poll:
    """Turns what each process sees alone, signals and the time, into one verdict for all."""

    def __init__(self) -> None:
        self._alone = jax.process_count() == 1
        self._interval = self._countdown = 1
        self._polled = time.monotonic()

    def is_due(self) -> bool:
        """Counts a step, and says whether it is one on which to `agree`."""
        self._countdown -= 1
        return self._alone or self._countdown <= 0

    def agree(self, own: Verdict) -> Verdict:
        if self._alone:
            return own
        seconds_per_step = (time.monotonic() - self._polled) / self._interval
        proposal = min(2 * self._interval, int(_POLL_SECONDS / max(seconds_per_step, 1e-6)))
        signals, saves, proposals = zip(*processes.gather([*own, proposal]), strict=True)
        self._interval = self._countdown = max(1, min(proposals))
        self._polled = time.monotonic()
        return Verdict(max(signals), any(saves))
