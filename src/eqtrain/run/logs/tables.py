"""Logs that need no special reader: CSV tables, and PNG files."""

import csv
import datetime
import io
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from eqtrain._base import files
from eqtrain._base.errors import InputError, warn
from eqtrain._base.text import decode_value
from eqtrain.data.formats import delimited
from eqtrain.data.formats.spreadsheet import to_text
from eqtrain.run.pictures import Pixels, save_image
from eqtrain.store.folder import RunFolder

_OWN_ROW = re.compile(rb'(\d+),[^\r"\0]*\n')
_WHOLE_NUMBER = re.compile(r"(\d+)([.,]0{1,2})?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")


class FileLogger:
    """Writes a table for each split, with one row per logged step, and a file for each picture.

    Whatever it takes out of a table on resuming is kept in the run's folder `replaced`.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._columns: dict[Path, list[str]] = {}
        self._pictures: dict[int, dict[str, Path]] = {}

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        last = -1 if resumed_step is None else resumed_step
        for log in self._folder.tables.values():
            path = self._folder.working_copy(log)
            if path.exists() and not self._trim(log, path, last):
                self._repair(log, path, last)
        self._folder.set_aside_samples_after(last)

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        row = {"step": step, "time": now} | {to_text(k): f"{v:.9g}" for k, v in values.items()}
        log = self._folder.tables[split]
        columns = self._columns.get(log, [])
        new_columns = [name for name in row if name not in columns]
        if new_columns:
            columns = columns + new_columns
            self._rewrite(log, columns, _own_rows(self._folder.working_copy(log)))
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(row.get(name, "") for name in columns)
        self._folder.append(log, line.getvalue().encode())

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        # Only the pictures of one step compete for names, so a resumed run picks the same ones.
        self._pictures = {step: (paths := self._pictures.get(step, {}))}
        if name not in paths:
            paths[name] = self._folder.sample_file(name, step, paths.values())
        save_image(paths[name], image)

    def close(self) -> None:
        pass

    def rows(self, split: str) -> Iterator[dict[str, str]]:
        """The rows that a table has so far, one at a time."""
        log = self._folder.tables[split]
        for row in _own_rows(self._folder.working_copy(log)):
            yield dict(zip(self._columns[log], row, strict=False))

    def _trim(self, log: Path, path: Path, last: int) -> bool:
        """Cuts off the rows after step `last`, in one pass that holds one line at a time.

        It returns False, and changes nothing, unless the table has our layout and encoding.
        """
        with path.open("rb") as file:
            header = file.readline()
            if not re.fullmatch(rb"step,time,[^\r]*\n", header) or _text(header).encode() != header:
                return False
            size, previous = len(header), 0
            for line in file:
                row = _OWN_ROW.fullmatch(line) if _text(line).encode() == line else None
                if row is None and not _is_cut_short(line, last):
                    return False
                step = int(row[1]) if row else last + 1
                if row and step < previous:
                    return False
                previous = step
                size += len(line) if step <= last else 0
            if size < file.tell():
                with files.replacing(self._folder.kept_path(log)) as kept, kept.open("wb") as tail:
                    tail.write(header)
                    file.seek(size)
                    shutil.copyfileobj(file, tail)
        if size == len(header):
            self._folder.truncate(log, 0)
        else:
            self._folder.truncate(log, size)
            self._columns[log] = next(csv.reader([_text(header)]))
        return True

    def _repair(self, log: Path, path: Path, last: int) -> None:
        """Writes a table in our own layout again, after an editor or a spreadsheet has saved it."""
        self._folder.keep_copy(log)
        kept = self._folder.kept_path(log)
        try:
            columns, rows, others = _read_any_table(path)
        except InputError as error:
            warn(f"{log} starts anew, and the old table is now {kept}. {error}")
            columns, rows, others = [], [], 0
        if others:
            warn(f"{others:,} rows of {log} have no step. They are now only in {kept}.")
        rows = sorted((row for row in rows if int(row[0]) <= last), key=lambda row: int(row[0]))
        if rows:
            self._rewrite(log, list(map(to_text, columns)), rows)
        else:
            self._folder.truncate(log, 0)

    def _rewrite(self, log: Path, columns: list[str], rows: Iterable[Sequence[str]]) -> None:
        with (
            self._folder.rewriting(log) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            writer.writerows([*row, *[""] * (len(columns) - len(row))] for row in rows)
        self._columns[log] = columns


def read_log(path: Path) -> list[dict[str, str]]:
    """The rows of a log, as we wrote it or as a spreadsheet saved it."""
    if not path.exists() or not path.stat().st_size:
        return []
    columns, rows, _ = _read_any_table(path, is_live=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _own_rows(path: Path) -> Iterator[list[str]]:
    """The rows below the header of a table in our own layout, one at a time."""
    if path.exists():
        with path.open("rb") as file:
            rows = csv.reader(map(_text, file))
            next(rows, None)
            yield from rows


def _text(line: bytes) -> str:
    return line.decode() if line.isascii() else decode_value(line)  # That is slow for a long log.


def _is_cut_short(line: bytes, last: int) -> bool:
    """Whether a kill or a full disk cut this line off. That cannot happen to a saved step's row."""
    step, comma, _ = line.partition(b",")
    return not line.endswith(b"\n") and step.isdigit() and (not comma or int(step) > last)


def _read_any_table(path: Path, *, is_live: bool = False) -> tuple[list[str], list[list[str]], int]:
    """The columns with `step` first, the rows that have a step, and the number of other rows.

    If a run may still be writing the table, a last row without a line break is left out.
    """
    table = delimited.read_table(path, ["step", "time"], lambda row, below: True)
    first = table.position("step")
    order = [first, *(n for n, name in enumerate(table.header) if n != first and name)]
    rows, others = [], 0
    for _, cells in table.rows():
        step = _WHOLE_NUMBER.fullmatch(delimited.clean(cells[first]))
        if step is None:
            others += 1
        else:
            rows.append([step[1], *(_as_written(cells[n]) for n in order[1:])])
    if is_live and rows and table.text.startswith("step,time,") and not table.text.endswith("\n"):
        rows.pop()
    return ["step", *(table.header[n] for n in order[1:])], rows, others


def _as_written(cell: str) -> str:
    """A cell with a decimal point, where a spreadsheet has put a comma."""
    cell = cell.strip()
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
