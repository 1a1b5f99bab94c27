"""The rows of a run's logs as arrays, for `Result.history`."""

import array
import math
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Num

from eqtrain.data.formats.spreadsheet import to_text

_SPLITS = "train", "valid"


class History:
    """Holds each value as the CSV files do, so that a resumed run has the very same."""

    def __init__(self) -> None:
        self._columns = {split: {"step": array.array("d")} for split in _SPLITS}

    def add(self, step: int, split: str, values: Mapping[str, float]) -> None:
        cells = {to_text(name): f"{value:.9g}" for name, value in values.items()}
        self.add_stored(split, [{"step": str(step)} | cells])

    def add_stored(self, split: str, rows: Iterable[Mapping[str, str]]) -> None:
        columns = self._columns[split]
        for row in rows:
            earlier = len(columns["step"])
            for name in row:
                if name not in columns and name != "time":
                    columns[name] = array.array("d", [math.nan]) * earlier
            for name, column in columns.items():
                column.append(_number(row.get(name, "")))

    def to_json(self) -> dict[str, dict[str, list[float]]]:
        return {
            split: {k: x.tolist() for k, x in own.items()} for split, own in self._columns.items()
        }

    def load(self, stored: Mapping[str, Mapping[str, list[float]]]) -> None:
        for split, own in stored.items():
            self._columns[split] = {name: array.array("d", x) for name, x in own.items()}

    def arrays(self) -> dict[str, dict[str, Num[np.ndarray, " rows"]]]:
        return {
            split: {name: np.array(x, int if name == "step" else float) for name, x in own.items()}
            for split, own in self._columns.items()
        }


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:  # The row lacks this metric, or a user has added a column of remarks.
        return math.nan
