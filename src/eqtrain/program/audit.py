"""`audit`: the images of a data set that a person should look at, as a table and as a page."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from eqtrain.data.formats.spreadsheet import write_csv
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.pixels import shrink
from eqtrain.program import suspects
from eqtrain.report.page import write_page
from eqtrain.store.outputs import Output

_TITLES = {"label": "Likely wrong", "duplicate": "Near-duplicates", "outlier": "Outliers"}
_PICTURED, _UNUSUAL = 40, 3.0
_NEAR = 0.45
"""A near-duplicate is closer than this share of the distance to an image's other neighbours."""


class Suspect(NamedTuple):
    row: int
    score: float
    suggested: Any = None
    other: int | None = None


class Audit:
    """Finds the suspects among `splits`. `features` has a row for each of their images, in turn."""

    def __init__(
        self, splits: Sequence[ImageSource], features: Float[np.ndarray, "images width"]
    ) -> None:
        self._splits, self._starts = splits, [0, *itertools.accumulate(map(len, splits))]
        suspects.normalize(features)
        nearest, distance, spacing = suspects.neighbours(features)
        usual = np.maximum(spacing, np.median(spacing)).clip(1e-3)
        nearness, strangeness = 1 - distance / usual, suspects.deviations(spacing)
        found = {
            "label": self._wrong(features),
            "duplicate": (
                Suspect(row, nearness[row], other=nearest[row])
                for row in np.flatnonzero(nearness > 1 - _NEAR).tolist()
            ),
            "outlier": (
                Suspect(row, strangeness[row])
                for row in np.flatnonzero(strangeness > _UNUSUAL).tolist()
            ),
        }
        if not splits[0].columns:
            del found["label"]
        self.found = {name: sorted(x, key=lambda x: -x.score) for name, x in found.items()}

    def write(self, table: Output, page: Output) -> None:
        rows = (
            self._cells(problem, suspect)
            for problem, found in self.found.items()
            for suspect in found
        )
        with table as path:
            write_csv(path, ["file", "problem", "label", "suggested", "other_file", "score"], rows)
        sections = {}
        for problem, found in self.found.items():
            count = f"the first {_PICTURED} of " * (len(found) > _PICTURED) + f"{len(found):,}"
            sections[f"{_TITLES[problem]}: {count}"] = list(map(self._pictured, found[:_PICTURED]))
        with page as path:
            write_page(path, f"Audit of {self._starts[-1]:,} images", sections)

    def _wrong(self, features: Float[np.ndarray, "images width"]) -> Iterator[Suspect]:
        """The images whose labels, tags or targets are far from what the other images predict."""
        first = self._splits[0]
        kind = next(iter(first.columns))
        known = {n: x.columns[kind] for n, x in enumerate(self._splits) if kind in x.columns}
        rows = np.concatenate([np.arange(*self._starts[n : n + 2]) for n in known])
        truth, classes = np.concatenate(list(known.values())), np.array(first.classes or (), object)
        if kind == "target":
            truth = truth.reshape(len(rows), -1).astype(float)
            mean, std = truth.mean(0), truth.std(0).clip(1e-12)
            blocks = suspects.left_out_predictions(
                features, rows, lambda x: (truth[x] - mean) / std
            )
            guesses = mean + std * np.concatenate([x for _, x in blocks])
            scores = np.abs(suspects.deviations((truth - guesses) / std)).max(1)
            for k in np.flatnonzero(scores > _UNUSUAL):
                yield Suspect(rows[k], scores[k], _numbers(guesses[k]))
            return

        def marks(block: slice) -> np.ndarray:
            some = truth[block]
            return (some if kind == "tags" else some[:, None] == np.arange(len(classes))) * 1.0

        for block, guesses in suspects.left_out_predictions(features, rows, marks):
            if kind == "tags":
                said = guesses > 0.5
                scores = np.where(truth[block], 1 - 2 * guesses, 2 * guesses - 1).max(1)
            else:
                said = guesses.argmax(1)[:, None]
                scores = guesses.max(1) - (guesses * marks(block)).sum(1)
            for k in np.flatnonzero(scores > 0):
                yield Suspect(rows[block][k], scores[k], "|".join(classes[said[k]]))

    def _locate(self, row: int) -> tuple[ImageSource, int]:
        number = bisect.bisect(self._starts, row) - 1
        return self._splits[number], int(row) - self._starts[number]

    def _name(self, row: int) -> str:
        images, index = self._locate(row)
        return images.name(index)

    def _image(self, row: int) -> np.ndarray:
        images, index = self._locate(row)
        return images.image(index)

    def _truth(self, row: int) -> Any:
        images, index = self._locate(row)
        if images.labels is not None:
            return (images.classes or ())[images.labels[index]]
        if images.tags is not None:
            return "|".join(itertools.compress(images.classes or (), images.tags[index]))
        return None if images.targets is None else _numbers(images.targets[index])

    def _cells(self, problem: str, suspect: Suspect) -> list[Any]:
        row, score, suggested, other = suspect
        copy = None if other is None else self._name(other)
        return [self._name(row), problem, self._truth(row), suggested, copy, round(float(score), 4)]

    def _pictured(self, suspect: Suspect) -> dict[str, Any]:
        row, score, suggested, other = suspect
        facts = {"label": self._truth(row), "suggested": suggested, "score": float(score)}
        shown = {"image": shrink(self._image(row), 224), "file": self._name(row)} | facts
        if other is None:
            return shown
        copy = {"other image": shrink(self._image(other), 224), "other file": self._name(other)}
        return shown | copy | {"other label": self._truth(other)}


def outputs(path: Path, data: Path, *, overwrite: bool) -> tuple[Output, Output]:
    """The table and the page, for a name without a suffix or for a folder."""
    if path.is_dir():
        path = path / "audit"
    stem = path.stem if path.suffix in (".csv", ".html") else path.name
    table, page = (
        Output(path.with_name(stem + suffix), inputs=[data], overwrite=overwrite)
        for suffix in (".csv", ".html")
    )
    return table, page


def _numbers(values: Float[np.ndarray, "*targets"]) -> float | str:
    rounded = [float(f"{x:.6g}") for x in np.ravel(values)]
    return rounded[0] if len(rounded) == 1 else "|".join(map(str, rounded))
