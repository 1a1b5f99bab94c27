"""Drawing the logs of runs."""

import contextlib
import math
from pathlib import Path
from typing import Any

from eqtrain._base import files
from eqtrain._base.errors import InputError, import_extra, suggest
from eqtrain.run.columns import numbered_parts
from eqtrain.run.loggers.tables import read_log
from eqtrain.store.folder import RunFolder

_STYLES = {"train": "-", "valid": "o--"}


def plot(
    runs: tuple[Path, ...], /, *, metrics: tuple[str, ...] = (), output: Path | None = None
) -> None:
    """Draws the training and validation curves of one or more runs.

    The members of an ensemble are faint, numbered lines beside their mean.

    Args:
        runs: The run folders.
        metrics: The columns to draw. By default all, except the norms of single layers.
        output: The picture to write. By default curves.png in the first run's folder.
    """
    figures = import_extra("matplotlib.figure", extra="plot")
    if not runs:
        raise InputError("Name at least one run folder.")
    folders = [RunFolder(run) for run in runs]
    for folder in folders:
        folder.require_known_format()
    logs = {run: {split: read_log(run.tables[split]) for split in _STYLES} for run in folders}
    for run, splits in logs.items():
        if not any(splits.values()):
            raise InputError(f"{run} has no rows in train.csv or valid.csv. Is it a run folder?")
    headers = (rows[0] for splits in logs.values() for rows in splits.values() if rows)
    columns = [
        name for header in headers for name in header if name not in ("step", "time", "epoch")
    ]
    tables = [rows for splits in logs.values() for rows in splits.values()]
    known = [name for name in dict.fromkeys(columns) if any(_curve(x, name) for x in tables)]
    unknown = [name for name in metrics if name not in known]
    if unknown:
        raise InputError(f"No run logged {unknown[0]!r}. {suggest(unknown[0], known)}")
    members = numbered_parts(known)
    folded = {part for parts in members.values() for part in parts}
    names = metrics or [name for name in known if "_norm/" not in name and name not in folded]

    across = min(3, len(names))
    down = math.ceil(len(names) / across)
    figure = figures.Figure(figsize=(4.5 * across, 3.2 * down), layout="constrained")
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(down, across, position, title=name, xlabel="step")
        drawn = []
        for number, (run, splits) in enumerate(logs.items()):
            for split, rows in splits.items():
                curve = _curve(rows, name)
                if curve:
                    style = {"color": f"C{number % 10}", "markersize": 4, "label": f"{run} {split}"}
                    axes.plot(list(curve), list(curve.values()), _STYLES[split], **style)
                    drawn += filter(math.isfinite, curve.values())
                for part in members.get(name, ()):
                    drawn += _draw_member(axes, rows, part, _STYLES[split], f"C{number % 10}")
        if drawn and min(drawn) > 0 and max(drawn) > 3 * min(drawn):
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
        if position == 1:
            axes.legend(fontsize="small")
    output = output or folders[0].curves_file
    format = output.suffix[1:].lower()
    if format not in figure.canvas.get_supported_filetypes():
        raise InputError(
            f"The name {output} gives no picture format. End it in .png, .svg or .pdf."
        )
    with files.replacing(output) as scratch:
        figure.savefig(scratch, format=format)
    print(f"Wrote {output}")


def _draw_member(
    axes: Any, rows: list[dict[str, str]], name: str, style: str, color: str
) -> list[float]:
    """Draws a faint curve with the member's number at its end, and returns the values drawn."""
    curve = {step: value for step, value in _curve(rows, name).items() if math.isfinite(value)}
    if curve:
        steps, values = list(curve), list(curve.values())
        axes.plot(steps, values, style.lstrip("o"), color=color, alpha=0.4, linewidth=0.7)
        axes.annotate(name.rpartition("/")[2], (steps[-1], values[-1]), color=color, size=7)
    return list(curve.values())


def _curve(rows: list[dict[str, str]], name: str) -> dict[int, float]:
    """A column's numbers by step. Its other cells are empty, or notes that a user has added."""
    curve = {}
    for row in sorted(rows, key=lambda row: int(row["step"])):
        with contextlib.suppress(KeyError, ValueError):
            curve[int(row["step"])] = float(row[name])
    return curve
