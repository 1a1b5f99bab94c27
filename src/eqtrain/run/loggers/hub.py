"""All the loggers of a run, as one."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from eqtrain._base.errors import InputError, warn
from eqtrain.run.config.fit import FitConfig
from eqtrain.run.loggers.console import Console
from eqtrain.run.loggers.protocol import Logger
from eqtrain.run.loggers.tables import FileLogger
from eqtrain.run.pictures import Pixels
from eqtrain.sharding import processes

_METHODS = ("open", "log_scalars", "log_image", "close")


class Hub:
    """Passes everything on, in the first process. A user's logger may fail; the run goes on."""

    def __init__(
        self, config: FitConfig, steps: int | None, log: TextIO | None, extra: Sequence[Logger]
    ) -> None:
        for logger in extra:
            if missing := [name for name in _METHODS if not hasattr(logger, name)]:
                raise InputError(f"{type(logger).__name__} is no Logger: it lacks {missing}.")
        first = processes.is_first()
        self.console = Console(log, steps=steps, quiet=config.quiet or not first)
        self._own: list[Logger] = [self.console]
        self._extra = list(extra) if first else []
        self._failed: set[int] = set()
        if first and config.run_dir is not None:
            from eqtrain.run.loggers.tensorboard import TensorBoardLogger

            run_dir = Path(config.run_dir)
            self._own += [FileLogger(run_dir), TensorBoardLogger(run_dir / "tensorboard")]

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        self._send("open", resumed_step, config)

    def log_row(self, step: int, epoch: int, split: str, values: Mapping[str, Any]) -> None:
        row = {"epoch": float(epoch)}
        for name, value in values.items():
            if np.ndim(value) == 0:
                row[f"metric/{name}" if name in ("step", "time", "epoch") else name] = float(value)
        self.log_scalars(step, split, row)

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._send("log_scalars", step, split, values)

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        self._send("log_image", step, name, image)

    def close(self) -> None:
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
