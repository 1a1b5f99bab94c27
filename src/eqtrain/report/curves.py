"""The curves of runs, and which of them to draw on what axis. `plot` and `report` share this."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from eqtrain._base.errors import InputError, suggest
from eqtrain.run.config import usual_mode
from eqtrain.run.logs.columns import numbered_parts
from eqtrain.run.logs.tables import read_log

Curve: TypeAlias = dict[int, float]
"""Values by step, in the order of the steps."""
Logs: TypeAlias = Mapping[str, Mapping[str, Curve]]
"""A run's curves, by split and then by metric."""


class Line(NamedTuple):
    run: int
    """The run's place among those that are compared."""
    split: str
    role: Literal["metric", "member", "baseline"]
    column: str
    curve: Curve


@dataclasses.dataclass(frozen=True)
class Panel:
    """One metric of all runs, with the members of ensembles and any baseline."""

    name: str
    metric: str
    """The name without any target's, such as `rmse` for `rmse/age`."""
    lines: list[Line]

    def values(self) -> list[float]:
        return [value for line in self.lines for value in line.curve.values()]

    def is_zero(self) -> bool:
        return not any(self.values())

    def is_logarithmic(self) -> bool:
        """Whether the values are positive, span a factor of three, and are no bounded score."""
        values = list(filter(math.isfinite, self.values()))
        if not values or min(values) <= 0 or max(values) <= 3 * min(values):
            return False
        looks_like_a_share = 0.1 < max(values) <= 1 and not _is_magnitude(self.metric)
        return not (is_score(self.metric) or looks_like_a_share)


def read_curves(table: Path) -> dict[str, Curve]:
    """The metrics in a log. Cells without a number are empty, or notes that a user has added."""
    rows = sorted(read_log(table), key=lambda row: int(row["step"]))
    names = [name for row in rows[:1] for name in row if name not in ("step", "time", "epoch")]
    curves: dict[str, Curve] = {name: {} for name in names}
    for row in rows:
        for name, curve in curves.items():
            with contextlib.suppress(ValueError):
                curve[int(row["step"])] = float(row[name])
    return {name: curve for name, curve in curves.items() if curve}


def panels_of(runs: Sequence[Logs], metrics: Sequence[str] = ()) -> list[Panel]:
    """A panel for each of `metrics`. By default they are all but the norms of single layers."""
    known = dict.fromkeys(name for logs in runs for curves in logs.values() for name in curves)
    for name in metrics:
        if name not in known:
            raise InputError(f"No run logged {name!r}. {suggest(name, known)}")
    members, metric_of = numbered_parts(known), without_targets(known)
    baselines = {x: f"{metric}_baseline{x.removeprefix(metric)}" for x, metric in metric_of.items()}

    def lines(name: str) -> Iterator[Line]:
        for run, logs in enumerate(runs):
            for split, curves in logs.items():
                for column in members.get(name, ()):
                    yield Line(run, split, "member", column, curves.get(column, {}))
                baseline = baselines[name]
                yield Line(run, split, "baseline", baseline, curves.get(baseline, {}))
                yield Line(run, split, "metric", name, curves.get(name, {}))

    folded = {part for parts in members.values() for part in parts}
    folded |= set(baselines.values())
    names = metrics or [name for name in known if not is_of_a_layer(name) and name not in folded]
    return [Panel(x, metric_of[x], [line for line in lines(x) if line.curve]) for x in names]


def without_targets(columns: Collection[str]) -> dict[str, str]:
    """Each column's name without that of its target, which is a user's word and names no metric.

    A target is known by having a baseline.

    >>> list(without_targets(["mae/psnr", "rmse_baseline/psnr", "test/top1"]).values())
    ['mae', 'rmse_baseline', 'test/top1']
    """
    targets = {column.partition("_baseline/")[2] for column in columns} - {""}
    endings = sorted((f"/{target}" for target in targets), key=len, reverse=True)
    return {x: x.removesuffix(next(filter(x.endswith, endings), "")) for x in columns}


def is_of_a_layer(metric: str) -> bool:
    return "_norm/" in metric and not metric.rpartition("_norm/")[2].isdecimal()


def is_score(metric: str) -> bool:
    """Whether this is the name of an accuracy or the like, of which more is better.

    >>> is_score("balanced_top1"), is_score("test/mAP"), is_score("dice_loss")
    (True, True, False)
    """
    name = metric.replace(" ", "_").removesuffix("_baseline")  # A review's titles have spaces.
    return usual_mode(name) == "max" and not _is_magnitude(name)


def _is_magnitude(metric: str) -> bool:
    """Whether this is the name of a loss, an error, or one of the step's norms and rates."""
    return usual_mode(metric) == "min" or "_norm" in metric or "learning_rate" in metric
