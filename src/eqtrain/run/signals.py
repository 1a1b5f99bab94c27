"""Stopping in good order on a signal, after the same step in every process."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Self

import jax

from eqtrain._base.forks import in_forked_children
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState

# Requests to stop. A second one means that the user will not wait for the save.
_STOP = (signal.SIGINT, signal.SIGTERM)
# A terminal that closes, and a scheduler's warning. Another signal usually follows these, which
# must not cut the save short. A program that handles them itself keeps its own handler.
_WARNINGS = tuple(getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name))

# A launcher such as `uv run` forwards a signal that the whole group has received already. The same
# signal within this time is taken for such an echo.
_ECHO_SECONDS = 0.4

# How often several processes compare notes. Each time, they wait for their devices. `mpirun` leaves
# only a second between SIGTERM and SIGKILL.
_POLL_SECONDS, _POLL_SECONDS_UNDER_MPIRUN = 1.0, 0.1


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `fit`, which finished its step and saved. `state` is where it got to.

    See also: `et.fit`.
    """

    def __init__(self, state: TrainState) -> None:
        super().__init__(f"interrupted after step {int(state.step)}")
        self.state = state


class Signals:
    """Within this block, a first signal is only noted in `received`. A second one acts at once."""

    def __init__(self, *, quiet: bool) -> None:
        self.received = 0
        self._quiet = quiet
        self._previous: dict[int, Any] = {}
        self._previous_wakeup: int | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            if not _is_interactive():
                self._start_watching()
            self._stack.enter_context(in_forked_children(self._restore))
            self._stack.callback(self._restore)
            for number in _STOP:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._install(number, self._note)
            for number in _WARNINGS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    self._install(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def act_on(self, number: int, state: TrainState) -> NoReturn:
        """Does what the signal would have done, had it not been held back."""
        if number == signal.SIGINT:
            raise Interrupted(state)
        handler = self._previous.get(number)
        if callable(handler):
            handler(number, None)
        raise SystemExit(128 + number)

    def _install(self, number: int, handler: Any) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._previous_wakeup is not None:
            signal.set_wakeup_fd(self._previous_wakeup)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received:
            return  # The watcher decides whether this is an echo.
        self.received = number
        # A signal to the whole group also kills a DataLoader's workers. PyTorch then raises an
        # error from its handler of SIGCHLD, wherever we are, even in the middle of the save.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._install(signal.SIGCHLD, lambda *_: None)
        if _is_interactive():
            # A second Ctrl-C should not take a notebook or a prompt down with it.
            self._install(signal.SIGINT, signal.default_int_handler)
        elif number in _STOP:
            for other in self._previous.keys() & set(_STOP) - {number}:
                self._install(other, signal.SIG_DFL)  # The other kind cannot be an echo.

    def _start_watching(self) -> None:
        """Python runs no handler while it waits for XLA, so a thread counts the signals too."""
        inbox, outbox = map(self._stack.enter_context, socket.socketpair())
        outbox.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=[inbox], name="eqtrain-signals")
        watcher.start()
        self._stack.callback(watcher.join)
        # Merely closing it would not end the stream, if a forked child has a copy.
        self._stack.callback(outbox.shutdown, socket.SHUT_WR)
        self._previous_wakeup = signal.set_wakeup_fd(outbox.fileno())

    def _watch(self, inbox: socket.socket) -> None:
        first_at = None
        for (number,) in iter(lambda: inbox.recv(1), b""):
            if number not in _STOP or number not in self._previous:
                continue
            if first_at is None:
                first_at = time.monotonic()
                if not self._quiet:
                    with contextlib.suppress(OSError):  # The signal may have killed a `| tee`.
                        message = "\nFinishing the step. Once more to exit without saving."
                        print(message, file=sys.stderr)
            elif time.monotonic() - first_at > _ECHO_SECONDS:
                os._exit(128 + number)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


class Poll:
    """Turns what each process sees alone, signals and the time, into one verdict for all.

    Agreeing waits for the devices, so several processes do it only about once a second. They count
    that time in steps, because they must all agree after the same step.

    Attributes:
        signal: The signal that all processes have agreed to stop for, or 0.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._alone = jax.process_count() == 1
        self._seconds = _POLL_SECONDS_UNDER_MPIRUN if processes.is_under_mpirun() else _POLL_SECONDS
        self._interval = self._countdown = 1
        self._polled = time.monotonic()

    def agree(self, signal: int, wants_to_save: bool, wait: Callable[[], None]) -> bool:
        """Counts a step, and says whether to save. `wait` waits for this process's devices."""
        if self._alone:
            self.signal = signal
            return wants_to_save
        self._countdown -= 1
        if self._countdown > 0:
            return False
        wait()
        seconds_per_step = (time.monotonic() - self._polled) / self._interval
        proposal = min(2 * self._interval, int(self._seconds / max(seconds_per_step, 1e-6)))
        own = [signal, wants_to_save, proposal]
        signals, saves, proposals = zip(*processes.gather(own), strict=True)
        self._interval = self._countdown = max(1, min(proposals))
        self._polled, self.signal = time.monotonic(), max(signals)
        return any(saves)
