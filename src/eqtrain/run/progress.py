"""What a run remembers besides its state: the open log window, the best score, how it ended.

Checkpoints store the fields of `Window` and `Progress` by name.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, suggest
from eqtrain.run.config import FitConfig, best_mode
from eqtrain.sharding import processes
from eqtrain.step.metrics import Metric
from eqtrain.step.program import StepOutput

# These are settings, not measurements, so the log shows their latest value.
_LATEST = ("learning_rate", "loss_scale")
_MOST_PENDING = 64


def _loss_first(name: str) -> tuple[bool, str]:
    """The order of a log's columns."""
    return name != "loss", name


def on_host(valid: Any) -> dict[str, Any]:
    """What a validation returned, as floats and NumPy arrays."""
    if not isinstance(valid, Mapping):
        raise InputError(f"`valid` must return a dict of metrics, not a {type(valid).__name__}.")

    def convert(name: str, given: Any) -> Any:
        value = np.asarray(processes.to_host(given.value if isinstance(given, Metric) else given))
        if value.dtype.kind in "OSU":
            raise InputError(f"The metric {name!r} must be a number or an array, but is {given!r}.")
        return float(value) if value.ndim == 0 else value

    named = {str(name): value for name, value in valid.items()}
    return {name: convert(name, named[name]) for name in sorted(named, key=_loss_first)}


@dataclasses.dataclass
class Window:
    """The scalar metrics since the last row of the log. A skipped step enters no mean."""

    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    applied: int = 0
    """How many of the window's steps were not skipped."""

    def __post_init__(self) -> None:
        self._pending: list[tuple[StepOutput, int]] = []

    def add(self, output: StepOutput, steps: int) -> None:
        """Adds the metrics of a call that took so many `steps`, without waiting for the devices."""
        self._pending.append((output, steps))
        if len(self._pending) >= _MOST_PENDING:
            self.collect(_MOST_PENDING // 2)

    def collect(self, count: int | None = None) -> None:
        """Adds the metrics of the oldest `count` calls, or of all, to the totals."""
        for output, steps in self._pending[:count]:
            if output.rows is None:
                values = zip(output.metrics, map(np.asarray, output.metrics.values()), strict=True)
                self._count({name: x.item() for name, x in values if x.ndim == 0})
            else:
                columns = {name: x.tolist() for name, x in output.rows.items() if x.ndim == 1}
                for row in range(steps):
                    self._count({name: column[row] for name, column in columns.items()})
        del self._pending[:count]

    def _count(self, scalars: dict[str, float]) -> None:
        applied = not scalars["skipped"]
        self.applied += applied
        for name, value in scalars.items():
            kind = name.rpartition("/")[2]
            before = 0.0 if kind in _LATEST else self.totals.get(name, 0.0)
            counts = applied or kind == "skipped" or kind in _LATEST
            self.totals[name] = before + value if counts else before

    def drain(self) -> dict[str, float]:
        """The window's means, with the loss first. A new window begins."""
        self.collect()
        row = {}
        for name in sorted(self.totals, key=_loss_first):
            is_mean = name.rpartition("/")[2] not in (*_LATEST, "skipped")
            row[name] = self.totals[name] / ((self.applied or math.nan) if is_mean else 1)
        self.totals, self.applied = {}, 0
        return row


@dataclasses.dataclass
class Progress:
    window: Window = dataclasses.field(default_factory=Window)
    train: dict[str, float] = dataclasses.field(default_factory=dict)
    """The latest row of the training log."""
    valid: dict[str, Any] = dataclasses.field(default_factory=dict)
    valid_step: int | None = None
    criterion: str | None = None
    """What `best_score` measures, such as `"min loss"`."""
    best_step: int | None = None
    best_score: float | None = None
    stale: int = 0
    """Validations since the best one."""
    ended: str | None = None
    """Why the run ended, if it has."""
    limits: list[int | None] = dataclasses.field(default_factory=list)
    """Its `steps` and `patience` at that time. Launching it with others lets it go on."""
    needs: dict[str, int] = dataclasses.field(default_factory=dict)
    """What `retry` has been told."""

    def record_validation(
        self, step: int, valid: dict[str, Any], config: FitConfig, *, is_scheduled: bool
    ) -> None:
        """Records a validation, and whether it is the best so far. NaN never is.

        The extra validation at the end of a run is not scheduled. It uses up no patience, so that
        a run which is extended later stops where a longer one would have.
        """
        self.valid, self.valid_step = valid, step
        name = config.best_metric or "loss"
        scalars = [name for name, value in valid.items() if np.ndim(value) == 0]
        if name not in scalars:
            if config.best_metric is None and config.patience is None:
                return
            raise InputError(
                f"best_metric is {name!r}, but validation reports no such scalar. "
                + suggest(name, scalars)
            )
        mode = best_mode(config)
        criterion = f"{mode} {name}"
        if self.criterion != criterion:
            self.criterion, self.best_step, self.best_score, self.stale = criterion, None, None, 0
        score, sign = valid[name], 1 if mode == "min" else -1
        if math.isnan(score) or (
            self.best_score is not None and sign * score >= sign * self.best_score
        ):
            self.stale += is_scheduled
        else:
            self.best_step, self.best_score, self.stale = step, score, 0

    def forget_validations(self) -> None:
        """Drops the scores so far, and with them a stop for lack of progress."""
        self.valid, self.valid_step = {}, None
        self.criterion, self.best_step, self.best_score, self.stale = None, None, None, 0
        if self.ended == "early stopping":
            self.ended = None

    def to_json(self) -> dict[str, Any]:
        self.window.collect()
        valid = {name: np.asarray(value).tolist() for name, value in self.valid.items()}
        return dataclasses.asdict(self) | {"valid": valid}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Progress":
        valid = {k: np.array(v) if isinstance(v, list) else v for k, v in data["valid"].items()}
        return Progress(**{**data, "window": Window(**data["window"]), "valid": valid})
