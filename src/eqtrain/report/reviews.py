"""The sections that a recipe adds about a trained model, such as its scores by class."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from eqtrain._base.errors import EqtrainError, warn
from eqtrain._base.sharing import shareable
from eqtrain.config.values import to_plain
from eqtrain.report.curves import is_score
from eqtrain.report.markup import breakable, format_value, note, section, table, tag
from eqtrain.report.pictures import embed
from eqtrain.report.runs import Run
from eqtrain.run.pictures import as_pixels

Row: TypeAlias = Mapping[str, Any]
Review: TypeAlias = Callable[[Path], Any]
"""Applies a run to its validation data, and gives `None` or a result with these members.

- `sections()`: the rows of each section, by its title. Rows with an `image` make a gallery.
- `config`: that of the run.
- `scores(*others)`: the metrics of its images together with those of other results.
"""

_LONGEST_SIDE = 224


def reviews(runs: Sequence[Run], review: Review) -> list[Element]:
    """A section for each title, with the runs side by side, and one for those that failed."""
    cards: dict[str, list[Element]] = {}
    results = []
    for run in runs:
        if not run.curves["valid"]:
            continue  # A review is of the validation data, and this run has scored none.
        try:
            if (result := review(run.folder.path)) is None:
                continue
            found = {title: show(rows) for title, rows in result.sections().items()}
            results.append(result)
        except EqtrainError as error:
            warn(f"The report lacks the detailed scores and the mistakes of {run.folder}. {error}")
            missing = tag("p", shareable(f"Missing. {error}"), kind="warning")
            found = {"Detailed scores and mistakes": missing}
        for title, content in found.items():
            heading = tag("h3", run.label()) if len(runs) > 1 else None
            cards.setdefault(title, []).append(tag("div", heading, content))
    if pooled := [show(rows) for rows in out_of_fold(results)]:
        cards = {"Out-of-fold scores": pooled} | cards
    return [section(title, tag("div", *found, kind="cards")) for title, found in cards.items()]


def out_of_fold(results: Sequence[Any]) -> Iterator[list[Row]]:
    """For the runs that differ only in their fold: the scores of each, and of all their images."""
    groups: dict[str, dict[str, Any]] = {}
    for result in results:
        if fold := (config := result.config).fold:
            ignored = config.free_on_resume - {"data", "steps"} | {"fold"}
            given = to_plain(type(config).of_run(config.run_dir, as_given=True))
            kept = {name: value for name, value in given.items() if name not in ignored}
            groups.setdefault(repr([config.recipe, fold.partition("/")[2], kept]), {})[fold] = (
                result
            )
    for folds in groups.values():
        first, *others = folds.values()
        if others:
            title = f"{len(folds)} of {first.config.fold.partition('/')[2]}, pooled"
            rows = [{"fold": name} | x.scores() for name, x in sorted(folds.items())]
            yield [*rows, {"fold": title} | first.scores(*others)]


def show(rows: Sequence[Row]) -> Element:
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
    pictures, facts, files = [], [], []
    for title, value in row.items():
        if isinstance(value, np.ndarray):
            pixels = as_pixels(value)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
            pictures.append(embed(image, title, longest_side=_LONGEST_SIDE))
        elif title.endswith("file"):
            files.append(tag("small", *breakable(shareable(str(value or ""))), kind="file"))
        elif value is not None:
            facts.append(tag("div", tag("small", title), " ", format_value(value)))
    caption = tag("figcaption", *facts, *files)
    return tag("figure", *pictures, caption, kind="pair" if pictures[1:] else None)
