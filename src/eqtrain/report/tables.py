"""The tables that compare runs: how they ended, and their scores, speed and settings."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from eqtrain._base.errors import abridge
from eqtrain._base.sharing import shareable
from eqtrain._base.units import in_bytes, with_prefix
from eqtrain.report.curves import is_of_a_layer, without_targets
from eqtrain.report.markup import ABSENT, breakable, format_value, note, section, table, tag
from eqtrain.report.runs import Run
from eqtrain.run.config import usual_mode
from eqtrain.run.logs.columns import column_order
from eqtrain.run.logs.messages import WARNING_PREFIX

_MOST_WARNINGS = 5


def overview(runs: Sequence[Run]) -> Element:
    """What the runs are, how they ended, and what they warned of, the latest first."""
    warnings = []
    for run in runs:
        if said := dict.fromkeys(reversed(run.said(f"{WARNING_PREFIX}(.*)"))):
            text = abridge(said, limit=_MOST_WARNINGS, separator="\n")
            warnings.append(tag("p", run.label(), " warned: ", text, kind="warning"))
    facts = list(map(_facts, runs))
    names = _names(facts)
    rows = (
        [tag("td", run.label()), *(tag("td", *breakable(known.get(x, ABSENT))) for x in names)]
        for run, known in zip(runs, facts, strict=True)
    )
    return tag("section", table(["run", *names], rows, kind="words"), *warnings)


def scores(runs: Sequence[Run]) -> Element:
    """The best and the last validation. If a run has none, also the last row of training."""
    best = [run.best_step if run.row("valid", run.best_step) else None for run in runs]
    last, trained = ([run.last_step(split) for run in runs] for split in ("valid", "train"))
    criteria = {str(run.settings.get("best_metric") or "loss") for run in runs}
    criterion = criteria.pop() if len(criteria) == 1 else "each run's best_metric"
    parts = [(f"Best validation, by {criterion}", "valid", best)]
    if last != best:
        parts.append(("Last validation", "valid", last))
    if None in last:
        parts.append(("Last row of training", "train", trained))
    cards = [
        tag("div", tag("h3", title), _scores_at(runs, split, steps))
        for title, split, steps in parts
        if set(steps) != {None}
    ]
    return section("Scores", tag("div", *cards, kind="cards") if cards else note("None is logged."))


def speed(runs: Sequence[Run]) -> Element:
    return _comparison(runs, list(map(_speed, runs)))


def settings(runs: Sequence[Run]) -> Element:
    """The settings in which the runs differ, and then those that they share."""
    first = runs[0].settings
    shared = {
        name: value
        for name, value in first.items()
        if all(name in run.settings and _is_same(run.settings[name], value) for run in runs)
    }
    items = (tag("div", tag("dt", k), tag("dd", _setting(v))) for k, v in shared.items())
    listing = tag("dl", *items, kind="settings")
    if len(runs) == 1:
        return section("Settings", listing)
    own = [{k: _setting(v) for k, v in run.settings.items() if k not in shared} for run in runs]
    return section(
        "Settings",
        _comparison(runs, own, kind="words") if any(own) else note("The runs differ in none."),
        tag("details", tag("summary", f"{len(shared)} settings are the same in all"), listing),
    )


def _comparison(
    runs: Sequence[Run], columns: Sequence[Mapping[str, str]], *, kind: str = "numbers"
) -> Element:
    rows = (
        [_heading(name), *(tag("td", tag("div", x.get(name, ABSENT))) for x in columns)]
        for name in _names(columns)
    )
    return table(["", *(run.label() for run in runs)], rows, kind=kind)


def _facts(run: Run) -> dict[str, str]:
    step = run.summary.get("step", run.last_step("train"))
    facts = {
        "recipe": run.settings["recipe"] or "none",
        "status": str(run.summary.get("stopped", "unfinished" if step else "not trained")),
        "steps": format_value(step),
    }
    for name in ("Parameters", "Devices"):
        if said := run.said(f"{name}: (.*)"):
            facts[name.lower()] = said[-1].replace(", 0 frozen", "")
    return shareable(facts | {"folder": str(run.folder)})


def _scores_at(runs: Sequence[Run], split: str, steps: Sequence[int | None]) -> Element:
    """A table of each run's row at its step. Among runs on the same task, the best is bold."""
    columns = [run.row(split, step) for run, step in zip(runs, steps, strict=True)]
    tasks = {(run.settings["recipe"], run.settings.get("data fingerprint")) for run in runs}
    rows = [[_heading("step"), *(tag("td", format_value(step)) for step in steps)]]
    metric_of = without_targets(_names(columns))
    for name in sorted(metric_of, key=column_order):
        if not is_of_a_layer(name):
            values = [column.get(name) for column in columns]
            best = _best(metric_of[name], values) if len(tasks) == 1 else None
            cells = (
                tag("td", format_value(x), kind="best" if x is not None and x == best else None)
                for x in values
            )
            rows.append([_heading(name), *cells])
    return table(["", *(run.label() for run in runs)], rows)


def _best(metric: str, values: Iterable[float | None]) -> float | None:
    """The best value, if they differ and the metric's name says which end is best."""
    finite = {value for value in values if value is not None and math.isfinite(value)}
    mode = usual_mode(metric)
    if mode is None or len(finite) < 2:
        return None
    return min(finite) if mode == "min" else max(finite)


def _speed(run: Run) -> dict[str, str]:
    formats: dict[str, Callable[[float], str]] = {
        "flops_per_second": lambda value: with_prefix(value, "FLOP"),
        "utilization": "{:.0%}".format,
    }
    column = {}
    for name, curve in run.curves["speed"].items():
        values, title = list(curve.values()), name.replace("_", " ")
        if name == "peak_memory_bytes":
            column["peak memory"] = in_bytes(max(values))
        elif name.startswith("seconds_"):
            column[title] = f"{values[-1]:,.1f}"
        else:
            column[title] = formats.get(name, format_value)(statistics.median(values))
    return column


def _setting(value: Any) -> str:
    return f"[{', '.join(map(_setting, value))}]" if isinstance(value, list) else str(value)


def _is_same(one: Any, other: Any) -> bool:
    return one == other or repr(one) == repr(other)  # NaN does not equal itself.


def _names(columns: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for column in columns for name in column))


def _heading(name: str) -> Element:
    return tag("th", name, scope="row")
