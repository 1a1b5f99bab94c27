"""Merging the metrics of the steps since the last row of the log, as evaluation would."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from eqtrain.run.logs.columns import column_order
from eqtrain.step.metrics import Demand, Latest, Mean, Metric, Sum, Terms, accumulate, final_value
from eqtrain.step.tally import Tally

# Tallies are read some calls late and many at a time, so that the log never waits for the devices.
_MOST_PENDING = 64
_KINDS = {Mean: "mean", Terms: "mean", Sum: "sum", Demand: "max", Latest: "latest"}


@dataclasses.dataclass
class Window:
    """The scalar metrics since the last row of the log, each over the steps that produced it."""

    steps: int = 0
    totals: dict[str, Metric] = dataclasses.field(default_factory=dict)
    inherited: dict[str, float] = dataclasses.field(default_factory=dict)
    """Metrics of the first steps of which a checkpoint has only the sum of each step's value."""
    inherited_steps: int = 0
    _pending: list[tuple[Tally, int]] = dataclasses.field(default_factory=list)

    def add(self, tally: Tally, steps: int) -> None:
        """Adds the tally of a call that took so many `steps`."""
        self.steps += steps
        self._pending.append((tally, steps))
        if len(self._pending) >= _MOST_PENDING:
            self._collect(_MOST_PENDING // 2)

    def row(self, summarize: Callable[..., dict[str, Any]]) -> dict[str, float]:
        """The values, with the loss first. `summarize` is that of the step's `Definition`."""
        self._collect()
        row = {name: float(final_value(total)) for name, total in self.totals.items()}
        row = summarize(row, of_losses=True)
        row |= {name: self._with_inherited(name, row) for name in self.inherited}
        return {name: row[name] for name in sorted(row, key=column_order)}

    def to_json(self) -> dict[str, Any]:
        self._collect()
        return {
            "steps": self.steps,
            "running": {name: _to_json(total) for name, total in self.totals.items()},
            "inherited": {"totals": self.inherited, "applied": self.inherited_steps},
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Window":
        totals = {name: _from_json(*fields) for name, fields in data["running"].items()}
        inherited = data["inherited"]
        return Window(data["steps"], totals, inherited["totals"], inherited["applied"])

    def _collect(self, count: int | None = None) -> None:
        """Takes in the oldest `count` calls, or all."""
        # The calls of one compiled program share their `columns`, and are read together.
        for _, calls in itertools.groupby(self._pending[:count], lambda x: id(x[0].columns)):
            for name, rows in Tally.rows(list(calls)):
                self.totals[name] = accumulate(self.totals.get(name), rows)
        del self._pending[:count]

    def _with_inherited(self, name: str, row: Mapping[str, float]) -> float:
        earlier, later = self.inherited[name], row.get(name, math.nan)
        if isinstance(self.totals.get(name), Sum):
            return earlier + later
        if isinstance(self.totals.get(name), Demand):
            return later
        # The earlier counts are unknown, so each part of the mean is weighted by its steps.
        steps = self.steps - row.get("skipped", 0) - self.inherited_steps
        if math.isnan(later):
            later = steps = 0
        return (earlier + steps * later) / (self.inherited_steps + steps or math.nan)


def _to_json(metric: Metric) -> list[Any]:
    total, count, *_ = *jax.tree.leaves(metric), np.zeros(())
    return [_KINDS[type(metric)], total.tolist(), count.tolist(), final_value(metric)]


def _from_json(kind: str, total: Any, count: Any, value: float) -> Metric:
    total = np.array(total)
    return {
        # A function cannot be stored. Its result serves until the next step brings it again.
        "mean": Mean(total, np.array(count), lambda _: value),
        "sum": Sum(total),
        "max": Demand(total, 0),
        "latest": Latest(total),  # pyright: ignore[reportArgumentType]
    }[kind]
