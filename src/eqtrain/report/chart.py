"""A panel of curves as SVG, whose size does not grow with the length of the logs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

import numpy as np
from jaxtyping import Float

from eqtrain.report.curves import Line, Panel
from eqtrain.report.markup import colour_of, tag

Values: TypeAlias = Float[np.ndarray, " points"]

_WIDTH, _HEIGHT = 360, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 342, 10, 194
_POINTS_OF_A_LINE, _POINTS_OF_A_PANEL, _MOST_DOTS = 150, 3000, 40
_LARGEST = 1e300  # Sums and differences of such values are still finite.


@dataclasses.dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = False

    def place(self, values: Values) -> Values:
        scale = np.log10 if self.is_logarithmic else np.asarray
        low, high = scale([self.low, self.high])
        return self.start + (scale(values) - low) / (high - low) * (self.end - self.start)

    def ticks(self) -> Values:
        """Two to seven round values."""
        if self.is_logarithmic and self.high > 10 * self.low:
            first, last = math.floor(math.log10(self.low)), math.floor(math.log10(self.high))
            powers = 10.0 ** np.arange(first, last + 1, math.ceil((last - first) / 6))
            ticks = np.outer(powers, [1, 2, 5] if self.high < 200 * self.low else [1]).ravel()
        else:
            least = (self.high - self.low) / 6
            spacings = 10.0 ** math.floor(math.log10(least)) * np.array([1, 2, 5, 10])
            spacing = spacings[spacings >= least][0]
            ticks = spacing * (math.floor(self.low / spacing) + np.arange(8))
        return ticks[(self.low <= ticks) & (ticks <= self.high)]


def chart(panel: Panel, run_names: Sequence[str]) -> Element:
    """A figure of the panel. A cross at its top marks a value that is not finite."""
    last_step = max(max(line.curve) for line in panel.lines)
    x, y = Axis(0, max(last_step, 4), _LEFT, _RIGHT), _value_axis(panel)
    points = min(_POINTS_OF_A_LINE, max(10, _POINTS_OF_A_PANEL // len(panel.lines)))
    lines = (
        tag(
            "g",
            tag("title", f"{run_names[line.run]}: {line.split} {line.column}"),
            *_marks(line, x, y, points),
            kind=f"{colour_of(line.run)} {line.split} {line.role}",
        )
        for line in sorted(panel.lines, key=lambda line: line.split == "valid")
    )
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    drawing = tag("svg", *_grid(x, y), *lines, viewBox=box, role="img", aria_label=panel.name)
    remarks = ["log scale"] if y.is_logarithmic else []
    if count := sum(not math.isfinite(value) for value in panel.values()):
        remarks.append(f"× {count:,} not finite")
    caption = tag("figcaption", tag("b", panel.name), " ", tag("small", ", ".join(remarks)))
    return tag("figure", caption, drawing)


def _value_axis(panel: Panel) -> Axis:
    finite = np.clip(list(filter(math.isfinite, panel.values())) or [0], -_LARGEST, _LARGEST)
    low, high = float(finite.min()), float(finite.max())
    is_logarithmic = panel.is_logarithmic() and 1 / _LARGEST < low < high / 3
    if high - low <= max(1e-5 * abs(high), 1 / _LARGEST):  # A constant, up to rounding.
        margin = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1
        low, high = low - margin, high + margin
    return Axis(low, high, _BOTTOM - 6, _TOP + 6, is_logarithmic)


def _grid(x: Axis, y: Axis) -> Iterator[Element]:
    for step, across in zip(x.ticks(), x.place(x.ticks()), strict=True):
        yield tag("path", d=f"M{across:.1f} {_TOP}V{_BOTTOM}", kind="grid")
        yield tag("text", _tick_label(step), x=f"{across:.1f}", y=_BOTTOM + 16, kind="step")
    for value, down in zip(y.ticks(), y.place(y.ticks()), strict=True):
        yield tag("path", d=f"M{_LEFT} {down:.1f}H{_RIGHT}", kind="grid")
        yield tag("text", _tick_label(value), x=_LEFT - 6, y=f"{down + 4:.1f}", kind="value")


def _tick_label(value: float) -> str:
    for suffix, unit in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.7g}{suffix}"
    return f"{value:.7g}"


def _marks(line: Line, x: Axis, y: Axis, points: int) -> Iterator[Element]:
    """The line. If it has too many points, it joins their means, and a band shows their range."""
    values = np.array(list(line.curve.values()))
    groups = np.arange(0, len(values), math.ceil(len(values) / points))
    steps = np.array(list(line.curve), float)
    across = x.place(np.add.reduceat(steps, groups) / np.diff(groups, append=len(steps)))
    is_finite = np.isfinite(values)
    values = np.where(is_finite, values, np.nan).clip(y.low, y.high)
    counts = np.add.reduceat(is_finite, groups, dtype=int)
    totals = np.add.reduceat(np.nan_to_num(values), groups)
    down = y.place(totals / np.where(counts, counts, np.nan))
    if len(groups) < len(values) and line.role == "metric" and counts.any():
        lows, highs = (y.place(end.reduceat(values, groups)) for end in (np.fmin, np.fmax))
        there, back = _points(across, lows), _points(across, highs)[::-1]
        yield tag("path", d="M" + " ".join(there + back) + "Z", kind="band")
    yield tag("path", d=_path(across, down), kind="line")
    drawn = _points(across, down)
    if len(drawn) <= (_MOST_DOTS if (line.split, line.role) == ("valid", "metric") else 1):
        yield tag("path", d="".join(f"M{point}h0" for point in drawn), kind="dots")
    if line.role == "member" and drawn:
        end_x, end_y = drawn[-1].split(",")
        yield tag("text", line.column.rpartition("/")[2], x=end_x, y=end_y, dx=3, dy=3)
    if not is_finite.all():
        marked = across[np.logical_or.reduceat(~is_finite, groups)]
        crosses = "".join(f"M{place - 3:.1f} {_TOP - 6}l6 6m-6 0l6-6" for place in marked)
        yield tag("path", d=crosses, kind="crosses")


def _points(across: Values, down: Values) -> list[str]:
    return [f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True) if not math.isnan(y)]


def _path(across: Values, down: Values) -> str:
    """A path through the points, which breaks where one is NaN."""
    gaps = np.flatnonzero(np.isnan(down))
    pieces = map(_points, np.split(across, gaps), np.split(down, gaps))
    return "".join(f"M{' '.join(piece)}h0" for piece in pieces if piece)
