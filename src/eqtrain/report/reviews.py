"""The sections that a recipe adds about a trained model, such as its scores by class."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element

from PIL import Image

from eqtrain._base.errors import EqtrainError, warn
from eqtrain._base.sharing import shareable
from eqtrain.report.curves import is_score
from eqtrain.report.markup import breakable, format_value, note, section, table, tag
from eqtrain.report.pictures import embed
from eqtrain.report.runs import Run
from eqtrain.run.pictures import as_pixels

Row: TypeAlias = Mapping[str, Any]
Review: TypeAlias = Callable[[Path], Mapping[str, Sequence[Row]]]
"""Gives the rows of each section for a run folder. Rows with an `image` make a gallery."""

_LONGEST_SIDE = 224


def reviews(runs: Sequence[Run], review: Review) -> list[Element]:
    """A section for each title, with the runs side by side, and one for those that failed."""
    cards: dict[str, list[Element]] = {}
    for run in runs:
        if not run.curves["valid"]:
            continue  # A review is of the validation data, and this run has scored none.
        try:
            found = {title: _show(rows) for title, rows in review(run.folder.path).items()}
        except EqtrainError as error:
            warn(f"The report lacks the detailed scores and the mistakes of {run.folder}. {error}")
            found = {
                "Detailed scores and mistakes": tag(
                    "p", shareable(f"Missing. {error}"), kind="warning"
                )
            }
        for title, content in found.items():
            heading = tag("h3", run.label()) if len(runs) > 1 else None
            cards.setdefault(title, []).append(tag("div", heading, content))
    return [section(title, tag("div", *found, kind="cards")) for title, found in cards.items()]


def _show(rows: Sequence[Row]) -> Element:
    if not rows:
        return note("There are none.")
    if "image" in rows[0]:
        return tag("div", *map(_figure, rows), kind="gallery")
    titles = list(dict.fromkeys(title for row in rows for title in row))
    cells = ([_cell(title, row.get(title)) for title in titles] for row in rows)
    return table(titles, cells, kind="numbers review")


def _cell(title: str, value: Any) -> Element:
    if isinstance(value, float) and is_score(title) and 0 <= value <= 1:
        return tag("td", f"{value:.3f}", kind="share", style=f"--share:{value:.0%}")
    return tag("td", format_value(value), kind="text" if isinstance(value, str) else None)


def _figure(row: Row) -> Element:
    pixels = as_pixels(row["image"])
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    facts = (
        tag("div", tag("small", title), " ", format_value(value))
        for title, value in row.items()
        if title not in ("image", "file") and value is not None
    )
    caption = tag(
        "figcaption",
        *facts,
        tag("small", *breakable(shareable(str(row.get("file") or ""))), kind="file"),
    )
    return tag("figure", embed(image, "", longest_side=_LONGEST_SIDE), caption)
