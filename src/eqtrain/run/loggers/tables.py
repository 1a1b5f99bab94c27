"""Logs that need no special reader: CSV tables, and PNG files."""

import csv
import datetime
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from eqtrain.data.formats.spreadsheet import to_text
from eqtrain.run.pictures import Pixels, save_image
from eqtrain.store.folder import RunFolder


class FileLogger:
    """Writes a table for each split, with one row per logged step, and a file for each picture."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._columns: dict[str, list[str]] = {}

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        last = -1 if resumed_step is None else resumed_step
        for split, path in self._folder.tables.items():
            rows = [row for row in read_log(path) if int(row["step"]) <= last]
            if rows:
                self._rewrite(split, list(rows[0]), rows)
            else:
                self._folder.truncate(path, 0)
        self._folder.remove_samples_after(last)

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        row = {"step": step, "time": now} | {to_text(k): f"{v:.9g}" for k, v in values.items()}
        columns, path = self._columns.get(split, []), self._folder.tables[split]
        new_columns = [name for name in row if name not in columns]
        if new_columns:
            self._rewrite(split, columns + new_columns, [*read_log(path), row])
        else:
            self._folder.append(path, _as_csv(columns, [row]))

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        save_image(self._folder.sample_file(name, step), image)

    def close(self) -> None:
        pass

    def _rewrite(self, split: str, columns: list[str], rows: Iterable[Mapping[str, Any]]) -> None:
        header = {name: name for name in columns}
        self._folder.rewrite(self._folder.tables[split], _as_csv(columns, [header, *rows]))
        self._columns[split] = columns


def _as_csv(columns: list[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    csv.DictWriter(text, columns, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def read_log(path: Path) -> list[dict[str, str]]:
    """The rows of a log, less a last one that a kill or a full disk cut short."""
    if not path.exists():
        return []
    whole_lines = path.read_bytes().rpartition(b"\n")[0].decode("utf-8-sig", errors="replace")
    rows = csv.DictReader(io.StringIO(whole_lines, newline=""))
    return [row for row in rows if (row.get("step") or "").isdecimal()]
