"""The whole page, and the file that holds it."""

import importlib.resources
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from eqtrain._base import files
from eqtrain._base.errors import InputError, abridge
from eqtrain._base.paths import as_path
from eqtrain.report import tables
from eqtrain.report.chart import chart
from eqtrain.report.curves import panels_of
from eqtrain.report.markup import note, section, tag
from eqtrain.report.pictures import pictures
from eqtrain.report.reviews import Review, Row, reviews, show
from eqtrain.report.runs import Run, read_runs
from eqtrain.store.outputs import Output

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    paths: Sequence[Path], output: Path | None, review: Review, *, overwrite: bool
) -> None:
    if not paths:
        raise InputError("Name at least one run folder.")
    runs = read_runs(paths)
    output = as_path(output or runs[0].folder.report_file)
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is a web page, so {output} is no name for it. End it in .html.")
    title = f"Report on {abridge((run.name for run in runs), limit=3)}"
    verb = "Replaced" if output.exists() else "Wrote"
    with Output(output, overwrite=overwrite):
        _write(output, title, _sections(runs, review))
    print(f"{verb} {output}")


def write_page(path: Path, title: str, sections: Mapping[str, Sequence[Row]]) -> None:
    """A page of tables and galleries alone."""
    _write(path, title, [section(name, show(rows)) for name, rows in sections.items()])


def _write(path: Path, title: str, sections: Sequence[Element | None]) -> None:
    style = importlib.resources.files("eqtrain.report").joinpath("style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    )
    page = tag("html", head, tag("body", tag("h1", title), *sections), lang="en")
    text = f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"
    with files.replacing(path) as scratch:
        # A file's name need not be valid Unicode.
        scratch.write_bytes(text.encode(errors="backslashreplace"))


def _sections(runs: Sequence[Run], review: Review) -> list[Element | None]:
    settings = tables.settings(runs)
    results = [tables.scores(runs), *reviews(runs, review), _curves(runs), pictures(runs)]
    results.append(_speed(runs))
    # What sets runs apart is needed to read their results. One run's settings are for reference.
    return [tables.overview(runs), *([settings, *results] if runs[1:] else [*results, settings])]


def _curves(runs: Sequence[Run]) -> Element | None:
    panels = panels_of([{split: run.curves[split] for split in ("train", "valid")} for run in runs])
    if not panels:
        return None
    drawn = [panel for panel in panels if not panel.is_zero()]
    drawn.sort(key=lambda panel: all(line.split == "train" for line in panel.lines))
    zero = [panel.name for panel in panels if panel.is_zero()]
    kinds = {x.split if x.role == "metric" else x.role for panel in drawn for x in panel.lines}
    meanings = {
        "train": "training",
        "valid": "validation",
        "baseline": "baseline",
        "member": "member of an ensemble",
    }
    keys = (
        tag("span", text, kind=f"key {kind}") for kind, text in meanings.items() if kind in kinds
    )
    return section(
        "Curves",
        tag("p", *(run.label() for run in runs), *keys, tag("small", "by step"), kind="legend"),
        tag("div", *(chart(panel, [run.name for run in runs]) for panel in drawn), kind="charts"),
        note(f"Always zero: {', '.join(zero)}.") if zero else None,
    )


def _speed(runs: Sequence[Run]) -> Element | None:
    panels = panels_of([{"speed": run.curves["speed"]} for run in runs])
    if not panels:
        return None
    rates = [x for x in panels if x.name.endswith("_per_second") and not x.is_zero()][:1]
    charts = (chart(panel, [run.name for run in runs]) for panel in rates)
    return section(
        "Speed",
        tag("div", tables.speed(runs), *charts, kind="cards speed"),
        note(
            "Rates are medians over the log. Seconds count from the latest launch to its last row."
        ),
    )
