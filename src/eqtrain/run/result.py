"""What `fit` returns."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain.step.state import TrainState


@dataclasses.dataclass(frozen=True)
class Result:
    """How a run ended. `fit` returns it.

    See also: `et.fit`, `et.TrainState`.
    """

    state: TrainState = dataclasses.field(repr=False)
    """The last state."""
    step: int
    """The steps taken, those before resuming included."""
    stopped: str
    """`"completed"`, `"stop_at"`, `"early stopping"`, `"data ended"` or a callback's reason."""
    train: dict[str, float]
    """The last row of the training log."""
    valid: dict[str, Any]
    """The validation metrics of `state`; empty without `valid`."""
    best_step: int | None
    """The step whose validation was best. `best_state` says when its state is kept."""
    best_score: float | None
    """The value of `best_metric` at that step."""
    run_dir: Path | None
    """Where the run is stored, if it is."""
    history: dict[str, dict[str, np.ndarray]] = dataclasses.field(repr=False, compare=False)
    """The logged rows as arrays, such as `history["train"]["loss"]` and `history["valid"]["step"]`.

    After resuming, it has the earlier rows too. Where a row lacks a metric, that is NaN.
    """
    _load_best: Callable[[], TrainState | None] = dataclasses.field(repr=False)
    test: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The scores of the best state on `test`; empty without that, or until the run has ended."""

    @functools.cached_property
    def best_state(self) -> TrainState | None:
        """The state of `best_step`, or `None` if it was not kept.

        With a `run_dir` it is read from its checkpoint. Without one it takes the memory of a second
        state, so it is kept only if the run has a `best_metric`, such as `"loss"`, or a `patience`.
        """
        return self.state if self.best_step == self.step else self._load_best()
