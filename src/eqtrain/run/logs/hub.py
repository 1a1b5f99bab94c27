"""All the loggers of a run, as one."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, warn
from eqtrain.run.clock import Clock
from eqtrain.run.logs.console import Console, above_the_bar
from eqtrain.run.logs.history import History
from eqtrain.run.logs.messages import recording_warnings
from eqtrain.run.logs.protocol import Logger
from eqtrain.run.logs.tables import FileLogger
from eqtrain.run.logs.tensorboard import TensorBoardLogger
from eqtrain.run.pictures import Pixels
from eqtrain.sharding import processes
from eqtrain.store.folder import RunFolder

_METHODS = ("open", "log_scalars", "log_image", "close")


class Hub:
    """Passes everything on to each logger, in the first process only.

    If one of eqtrain's own loggers fails, so does the run. A user's logger only causes a warning.
    """

    def __init__(
        self, folder: RunFolder | None, extra: Sequence[Logger], *, steps: int | None, quiet: bool
    ) -> None:
        for logger in extra:
            missing = [name for name in _METHODS if not hasattr(logger, name)]
            if missing:
                raise InputError(f"{type(logger).__name__} is no Logger: it lacks {missing}.")
        if not processes.is_first():
            folder, extra, quiet = None, [], True
        self._console = Console(folder, steps=steps, quiet=quiet)
        self.say, self.record, self.tick = (
            self._console.say,
            self._console.record,
            self._console.tick,
        )
        self._own: list[Logger] = [self._console]
        self.history, self._files = History(), folder and FileLogger(folder)
        if folder and self._files:
            self._own += [self._files, TensorBoardLogger(folder)]
        self._extra = extra
        self._failed: set[int] = set()
        self._has_hinted = False

    @contextlib.contextmanager
    def opened(
        self, resumed_step: int | None, config: Mapping[str, Any], notes: list[str]
    ) -> Iterator[None]:
        """Keeps the loggers open, and meanwhile copies every warning to the run's log.

        The `notes` from before the run begin that log. They are taken out of their list, so that
        another run of the same configuration does not repeat them.
        """
        # The warnings come first and go last, since a user's logger may fail to open or to close.
        with recording_warnings(self.record, around=above_the_bar):
            try:
                self._send("open", resumed_step, config)
                if resumed_step is not None:
                    self.history.load(processes.on_first(self._stored_history))
                for note in dict.fromkeys(notes):  # A program may open its data more than once.
                    self.record(note)
                notes.clear()
                yield
            finally:
                self._close()

    def log_row(self, step: int, epoch: int, split: str, values: Mapping[str, Any]) -> None:
        """Logs the scalars among `values`. Those named like the log's own columns are renamed."""
        row = {"epoch": float(epoch)}
        for name, value in values.items():
            if np.ndim(value) == 0:
                row[f"metric/{name}" if name in ("step", "time", "epoch") else name] = float(value)
        self.history.add(step, split, row)
        self._send("log_scalars", step, split, row)

    def log_speed(self, step: int, speed: Mapping[str, float], clock: Clock) -> None:
        """Logs a row of speeds, and points out slow data once."""
        self._send("log_scalars", step, "speed", speed)
        waiting = clock.seconds["waiting_for_data"]
        if not self._has_hinted and waiting > max(clock.training / 2, 0.5):
            self._has_hinted = True
            self.say(
                f"Hint: {waiting / clock.training:.0%} of the time goes to waiting for data. "
                "If cores are idle, give the loader more workers (--workers). Image files are "
                "faster to read from a store, which `eqtrain pack IMAGES STORE.h5` makes."
            )

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        self._send("log_image", step, name, image)

    def _stored_history(self) -> dict[str, Any]:
        stored = History()
        assert self._files is not None  # Only a run with a folder resumes.
        for split in "train", "valid":
            stored.add_stored(split, self._files.rows(split))
        return stored.to_json()

    def _close(self) -> None:
        # Each of our own loggers is closed, even if another fails to, and after the user's.
        with contextlib.ExitStack() as stack:
            for logger in self._own:
                stack.callback(logger.close)
            self._own = []
            self._send("close")

    def _send(self, method: str, *arguments: Any) -> None:
        for logger in self._own:
            getattr(logger, method)(*arguments)
        for logger in self._extra:
            try:
                getattr(logger, method)(*arguments)
            except Exception as error:
                if id(logger) not in self._failed:
                    self._failed.add(id(logger))
                    warn(f"{type(logger).__name__} failed, and the run goes on: {error!r}")
