"""Combining the metrics of the steps since the last row of the log, as evaluation would."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from eqtrain.run.logs.columns import column_order
from eqtrain.step.tally import Column, Rule, Summary, Tally

_MOST_PENDING = 64


def quotient(total: Any, count: Any, finish: Callable[[Any], Any] | None) -> np.ndarray:
    """The value of a `Mean` with this total and count. Where the count is 0, it is NaN."""
    value = total / np.where(count == 0, np.nan, count)
    return np.asarray(value if finish is None else finish(jnp.asarray(value)))


def with_summaries(values: Mapping[str, Any], summaries: Iterable[Summary]) -> dict[str, Any]:
    """`values` and their summaries. A mean leaves out the parts that are not finite."""
    values = dict(values)
    for name, rule, names in summaries:
        parts = np.array([values[part] for part in names])
        if rule == "sum":
            value = parts.sum(0)
        else:
            is_finite = np.isfinite(parts)
            value = quotient(np.where(is_finite, parts, 0).sum(0), is_finite.sum(0), None)
        values[name] = float(value) if value.ndim == 0 else value
    return values


@dataclasses.dataclass
class _Running:
    """One metric over the steps so far, in 64 bits."""

    rule: Rule
    total: Float[np.ndarray, "..."]
    count: Float[np.ndarray, "..."]
    """The denominator, if it is a mean."""
    finish: Callable[[Any], Any] | None = None

    @staticmethod
    def empty(column: Column) -> "_Running":
        total = np.full(column.shape, -np.inf if column.rule == "max" else 0.0)
        return _Running(column.rule, total, np.zeros(column.shape))

    def add(self, terms: Float[np.ndarray, "steps ... 3"]) -> None:
        match self.rule:
            case "mean":
                self.total = _add_in_order(self.total, terms[..., 0])
                self.count = _add_in_order(self.count, terms[..., 1])
            case "sum":
                self.total = _add_in_order(self.total, terms.sum(-1))
            case "max":
                self.total = np.maximum(self.total, terms[:, 0].max())
            case "latest":
                self.total = terms[-1, 0]

    @property
    def value(self) -> float:
        if self.rule == "mean":
            return float(quotient(self.total, self.count, self.finish))
        return math.nan if self.rule == "max" and self.total == -np.inf else float(self.total)

    def to_json(self) -> list[Any]:
        return [self.rule, self.total.tolist(), self.count.tolist(), self.value]

    @staticmethod
    def from_json(rule: Rule, total: Any, count: Any, value: float) -> "_Running":
        # A function cannot be stored. Its result serves until the next step brings it again.
        return _Running(rule, np.array(total), np.array(count), lambda _: value)


def _add_in_order(start: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A sum whose rounding does not depend on how the rows were grouped into calls."""
    return np.add.accumulate(np.concatenate([np.asarray(start)[None], rows]))[-1]


class Window:
    """The scalar metrics since the last row of the log, each over the steps that produced it."""

    def __init__(self) -> None:
        self.steps = 0
        self._pending: list[tuple[Tally, int]] = []
        self._running: dict[str, _Running] = {}
        self._summaries: dict[str, Summary] = {}
        self._inherited = _Format1Window({}, 0)

    def add(self, tally: Tally | None, steps: int) -> None:
        """Adds the tally of a call that took so many `steps`, without waiting for the devices."""
        assert tally is not None
        self.steps += steps
        self._pending.append((tally, steps))
        if len(self._pending) >= _MOST_PENDING:
            self._collect(_MOST_PENDING // 2)

    def drain(self) -> dict[str, float]:
        """The window's row, with the loss first. A new window begins."""
        self._collect()
        values = {name: running.value for name, running in self._running.items()}
        row = self._inherited.combine(with_summaries(values, self._summaries.values()))
        self.__init__()
        return {name: row[name] for name in sorted(row, key=column_order)}

    def to_json(self) -> dict[str, Any]:
        self._collect()
        return {
            "steps": self.steps,
            "running": {name: running.to_json() for name, running in self._running.items()},
            "summaries": list(self._summaries.values()),
            "inherited": dataclasses.asdict(self._inherited),
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Window":
        window = Window()
        window._inherited = _Format1Window(**data.get("inherited", data))
        window.steps = data.get("steps", window._inherited.applied)
        window._running = {k: _Running.from_json(*x) for k, x in data.get("running", {}).items()}
        window._summaries = {x[0]: Summary(*x) for x in data.get("summaries", ())}
        return window

    def _collect(self, count: int | None = None) -> None:
        """Takes in the oldest `count` calls, or all."""
        # The calls of one compiled program share their `columns`, and are read together.
        for _, group in itertools.groupby(self._pending[:count], lambda x: id(x[0].columns)):
            calls = list(group)
            tally = calls[0][0]
            shape = -1, *tally.numbers.shape[-2:]
            rows = [np.asarray(x.numbers).reshape(shape)[:steps] for x, steps in calls]
            for column, terms in tally.split(np.concatenate(rows, dtype=np.float64)):
                self._running_for(column).add(terms)
                self._inherited.note(column, terms)
            self._summaries |= {summary.name: summary for summary in tally.summaries}
        del self._pending[:count]

    def _running_for(self, column: Column) -> _Running:
        running = self._running.get(column.name)
        # A new phase may report another kind of metric under an old name.
        if running is None or (running.rule, running.total.shape) != (column.rule, column.shape):
            running = self._running[column.name] = _Running.empty(column)
        self._summaries.pop(column.name, None)
        running.finish = column.finish
        return running


@dataclasses.dataclass
class _Format1Window:
    """The open window of a checkpoint of format 1, which added up each step's finished values."""

    totals: dict[str, float]
    applied: int
    """How many of its steps were not skipped."""
    applied_since: int = 0
    rules: dict[str, Rule] = dataclasses.field(default_factory=dict)

    def note(self, column: Column, terms: Float[np.ndarray, "steps ... 3"]) -> None:
        if self.totals:
            self.rules[column.name] = column.rule
            if column.name == "skipped":
                self.applied_since += len(terms) - int(terms.sum())

    def combine(self, row: dict[str, float]) -> dict[str, float]:
        """The row of the whole window, given that of the steps since the checkpoint."""
        return row | {name: self._value(name, row.get(name)) for name in self.totals}

    def _value(self, name: str, since: float | None) -> float:
        known = {"skipped": "sum", "learning_rate": "latest", "loss_scale": "latest"}
        rule = self.rules.get(name) or known.get(name.rpartition("/")[2], "mean")
        total = self.totals[name]
        if rule == "sum":
            return total + (since or 0)
        if rule != "mean":
            return total if since is None else since
        steps = 0 if since is None or math.isnan(since) else self.applied_since
        return (total + (steps and steps * (since or 0))) / (self.applied + steps or math.nan)
