"""What a run remembers besides its state: the open log window, the best score, how it ended.

Checkpoints store the fields of `Progress` by name.
"""

import base64
import dataclasses
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, suggest
from eqtrain.run.config import FitConfig, best_mode
from eqtrain.run.logs.columns import numbered_parts
from eqtrain.run.logs.window import Window

_LARGEST_AS_LIST = 1000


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
    best_loss: float = math.inf
    """The validation loss at `best_step`, which decides between equal scores. ∞ if unknown."""
    stale: int = 0
    """Validations since the score last improved."""
    ended: str | None = None
    """Why the run ended, if it has."""
    limits: list[int | None] = dataclasses.field(default_factory=list)
    """Its `steps`, `patience` and phases' starts then. Launching it with others lets it go on."""
    needs: dict[str, int] = dataclasses.field(default_factory=dict)
    """What `retry` has been told."""

    def record_validation(
        self,
        step: int,
        valid: dict[str, Any],
        config: FitConfig,
        *,
        default_metric: str,
        is_scheduled: bool,
        is_ensemble: bool,
    ) -> None:
        """Records a validation, and whether it is the best so far. NaN never is.

        Of equal scores, the one with the lower loss is best. It does not renew the patience, or a
        run whose accuracy has reached 1 would go on for as long as its loss creeps down.

        The extra validation at the end of a run is not scheduled. It uses up no patience, which
        a run that is extended later would lack.
        """
        self.valid, self.valid_step = valid, step
        name = config.best_metric or default_metric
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
            self.forget_best()
            self.criterion = criterion
        score, sign = valid[name], 1 if mode == "min" else -1
        if is_ensemble and config.best_metric is None and name in (parts := numbered_parts(valid)):
            # The mean would let one member that diverges end the run for all.
            score = sign * float(np.fmin.reduce([sign * valid[part] for part in parts[name]]))
        loss = _loss_beside(name, valid)
        is_better = not math.isnan(score) and (
            self.best_score is None or sign * score < sign * self.best_score
        )
        self.stale = 0 if is_better else self.stale + is_scheduled
        if is_better or (score == self.best_score and loss < self.best_loss):
            self.best_step, self.best_score, self.best_loss = step, score, loss

    def forget_validations(self) -> None:
        """Drops the scores so far, and with them a stop for lack of progress."""
        self.valid, self.valid_step = {}, None
        self.forget_best()
        if self.ended == "early stopping":
            self.ended = None

    def to_json(self) -> dict[str, Any]:
        valid = {name: _pack(np.asarray(value)) for name, value in self.valid.items()}
        fields = dataclasses.asdict(dataclasses.replace(self, window=None, valid=None))
        return fields | {"window": self.window.to_json(), "valid": valid}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Progress":
        valid = {name: _unpack(value) for name, value in data["valid"].items()}
        return Progress(**{**data, "window": Window.from_json(data["window"]), "valid": valid})

    def forget_best(self) -> None:
        self.criterion, self.best_step, self.best_score = None, None, None
        self.best_loss, self.stale = math.inf, 0


def _pack(value: np.ndarray) -> Any:
    """A large array, such as a confusion matrix, is mostly zeros."""
    if value.size <= _LARGEST_AS_LIST or value.dtype.kind not in "biuf":
        return value.tolist()
    data = base64.b64encode(zlib.compress(value.tobytes(), 1)).decode()
    return {"type": value.dtype.name, "shape": value.shape, "zlib": data}


def _unpack(value: Any) -> Any:
    if isinstance(value, dict):
        data = bytearray(zlib.decompress(base64.b64decode(value["zlib"])))
        return np.frombuffer(data, value["type"]).reshape(value["shape"])
    return np.array(value) if isinstance(value, list) else value


def _loss_beside(metric: str, valid: Mapping[str, Any]) -> float:
    """The loss of the same set and member as `metric`: `a/loss/0` for `a/top1/0`. ∞ for none."""
    own = re.sub(r"[^/]+(?=(/\d+)?$)", "loss", metric, count=1)
    for name in (own, f"{metric.partition('/')[0]}/loss", "loss"):
        if name in valid and np.ndim(valid[name]) == 0:
            return math.inf if math.isnan(valid[name]) else valid[name]
    return math.inf
