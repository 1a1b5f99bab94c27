"""Logs that need no special reader: CSV tables, and PNG files."""

import csv
import datetime
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from eqtrain._base import files
from eqtrain.data.formats.spreadsheet import to_text
from eqtrain.run.pictures import Pixels, save_image

SPLITS = ("train", "valid", "speed")


class FileLogger:
    """Writes `SPLIT.csv` with one row per logged step, and `samples/NAME_stepN.png`."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._columns: dict[str, list[str]] = {}

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        last = -1 if resumed_step is None else resumed_step
        for split in SPLITS:
            rows = [row for row in read_log(self._path(split)) if int(row["step"]) <= last]
            if rows:
                self._rewrite(split, list(rows[0]), rows)
            else:
                self._path(split).unlink(missing_ok=True)
        for path in self._run_dir.glob("samples/*.png"):
            if (match := re.search(r"_step(\d{7,})$", path.stem)) and int(match[1]) > last:
                path.unlink()

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        row = {"step": step, "time": now} | {to_text(k): f"{v:.9g}" for k, v in values.items()}
        columns, path = self._columns.get(split, []), self._path(split)
        if new := [name for name in row if name not in columns]:
            self._rewrite(split, columns + new, [*read_log(path), row])
        else:
            with files.writing(path), path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, columns, lineterminator="\n").writerow(row)

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        stem = re.sub(r"[^\w-]+", "-", name)
        save_image(self._run_dir / "samples" / f"{stem}_step{step:07d}.png", image)

    def close(self) -> None:
        pass

    def _path(self, split: str) -> Path:
        return self._run_dir / f"{split}.csv"

    def _rewrite(self, split: str, columns: list[str], rows: Iterable[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        files.replace_text(self._path(split), text.getvalue())
        self._columns[split] = columns


def read_log(path: Path) -> list[dict[str, str]]:
    """The rows of a log, less a last one that a kill or a full disk cut short."""
    if not path.exists():
        return []
    whole_lines = path.read_bytes().rpartition(b"\n")[0].decode("utf-8-sig", errors="replace")
    rows = csv.DictReader(io.StringIO(whole_lines, newline=""))
    return [row for row in rows if (row.get("step") or "").isdecimal()]
