"""Drawing the logs of runs."""

import math
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import arg

from eqtrain._base import files
from eqtrain._base.errors import InputError, import_extra
from eqtrain._base.sharing import shareable
from eqtrain.report.curves import Line, panels_of, read_curves
from eqtrain.store.folder import RunFolder
from eqtrain.store.outputs import Output

_STYLES = {"train": "-", "valid": "o--"}


def plot(
    runs: tuple[Path, ...],
    /,
    *,
    metrics: Annotated[tuple[str, ...], arg(metavar="NAME ...")] = (),
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Draws the training and validation curves of one or more runs.

    The members of an ensemble are faint, numbered lines beside their mean. A baseline is dotted.

    Args:
        runs: The run folders.
        metrics: The columns to draw. By default all, except the norms of single layers and what is
            always zero.
        output: The picture to write. By default curves.png in the first run's folder.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    figures = import_extra("matplotlib.figure", extra="plot")
    if not runs:
        raise InputError("Name at least one run folder.")
    folders = [RunFolder(run) for run in runs]
    for folder in folders:
        folder.require_known_format()
    logs = [{split: read_curves(run.tables[split]) for split in _STYLES} for run in folders]
    for run, splits in zip(folders, logs, strict=True):
        if not any(splits.values()):
            raise InputError(f"{run} has no rows in train.csv or valid.csv. Is it a run folder?")
    panels = panels_of(logs, metrics)
    if not metrics:
        panels = [panel for panel in panels if not panel.is_zero()] or panels

    names = [shareable(str(folder)) for folder in folders]
    across = min(3, len(panels))
    down = math.ceil(len(panels) / across)
    figure = figures.Figure(figsize=(4.5 * across, 3.2 * down), layout="constrained")
    for position, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, position, xlabel="step")
        axes.set_title(panel.name, parse_math=False)
        for line in panel.lines:
            _draw(axes, line, label=f"{names[line.run]} {line.split}")
        if panel.is_logarithmic():
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
        if position == 1:
            for text in axes.legend(fontsize="small").get_texts():
                text.set_parse_math(False)
    output = output or folders[0].curves_file
    format = output.suffix[1:].lower()
    if format not in figure.canvas.get_supported_filetypes():
        raise InputError(
            f"The name {output} gives no picture format. End it in .png, .svg or .pdf."
        )
    with Output(output, overwrite=overwrite), files.replacing(output) as scratch:
        figure.savefig(scratch, format=format)
    print(f"Wrote {output}")


def _draw(axes: Any, line: Line, *, label: str) -> None:
    steps, values = list(line.curve), list(line.curve.values())
    style, color = _STYLES[line.split], f"C{line.run % 10}"
    match line.role:
        case "metric":
            axes.plot(steps, values, style, color=color, markersize=4, label=label)
        case "baseline":
            axes.plot(steps, values, "_:", color=color, linewidth=1)
        case "member":
            axes.plot(steps, values, style.lstrip("o"), color=color, alpha=0.4, linewidth=0.7)
            finite = [point for point in line.curve.items() if math.isfinite(point[1])]
            if finite:
                axes.annotate(line.column.rpartition("/")[2], finite[-1], color=color, size=7)
