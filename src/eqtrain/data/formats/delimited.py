"""Reading CSV and similar tables, with the quirks that spreadsheets and people give them."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from eqtrain._base.errors import InputError, suggest
from eqtrain._base.text import decode
from eqtrain.data import naming
from eqtrain.data.formats import spreadsheet, stored

MAX_TABLE_BYTES = 2**30

_MAX_ROWS_BEFORE_HEADER = 100
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|tab)(\.gz)?$", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Byte order marks, zero-width spaces, direction marks, and the end-of-file character of DOS.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\x1a"


@dataclasses.dataclass(frozen=True)
class Table:
    """A table whose header has been found. Its rows are numbered as a spreadsheet shows them."""

    path: Path
    text: str = dataclasses.field(repr=False)
    delimiter: str
    header_row: int
    header: list[str]

    def positions(self, name: str) -> list[int]:
        """The columns called `name`; failing that, those whose names differ in case or spacing."""
        exact = [i for i, cell in enumerate(self.header) if cell == name]
        return exact or [
            i
            for i, cell in enumerate(self.header)
            if _comparable_name(cell) == _comparable_name(name)
        ]

    def position(self, name: str) -> int:
        """The index of the one column called `name`. None or several are an error."""
        positions = self.positions(name)
        if not positions:
            known = [cell for cell in self.header if cell]
            raise InputError(f"{self.path} has no column {name!r}. {suggest(name, known)}")
        if len(positions) > 1:
            raise InputError(f"{self.path} has {len(positions)} columns {name!r}. Rename them.")
        return positions[0]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields the number and the raw cells of each data row, padded to the header's length.

        Empty rows and repetitions of the header are skipped.
        """
        width = len(self.header)
        if self.delimiter == ",":
            # An unquoted decimal comma splits "1,5" into two cells. To notice that, values in
            # unnamed columns at the end count as surplus.
            width = max(i for i, cell in enumerate(self.header) if cell) + 1
        # Titles may hold stray quotes, so the rows up to the header are parsed leniently, just to
        # count their lines. The data rows are parsed strictly.
        number = self.header_row
        records = _records(self.text, self.delimiter)
        for _ in range(number):
            next(records)
        records = _records(self.text, self.delimiter, skip_lines=records.line_num, strict=True)
        try:
            for number, cells in enumerate(records, self.header_row + 1):
                if any(map(clean, cells[width:])):
                    raise InputError(
                        f"Row {number} of {self.path} has {len(cells)} cells, but the header "
                        f"names {width}. Put quotes around any value that holds a "
                        f"{self.delimiter!r}."
                    )
                if any(map(clean, cells)) and not self._repeats_header(cells):
                    yield number, cells + [""] * (len(self.header) - len(cells))
        except csv.Error as error:
            raise InputError(
                f"Row {number + 1} of {self.path} is malformed ({error}). "
                "Look for a quote that is not closed."
            ) from error

    def columns(self, positions: Mapping[str, int]) -> tuple[list[int], dict[str, list[str]]]:
        """The row numbers, and the cleaned cells of the columns at `positions`."""
        numbers, columns = [], {role: [] for role in positions}
        for number, cells in self.rows():
            numbers.append(number)
            for role, position in positions.items():
                columns[role].append(clean(cells[position]))
        return numbers, columns

    def _repeats_header(self, cells: Sequence[str]) -> bool:
        """Whether a row is the header again, as in files that were joined end to end."""
        return all(clean(cell) == name for cell, name in zip(cells, self.header, strict=False))


def is_table(path: Path) -> bool:
    return _TABLE_SUFFIX.search(path.name) is not None


def clean(cell: str) -> str:
    """`cell` without surrounding space, invisible marks, or a spreadsheet's text protection."""
    return spreadsheet.from_text(cell.strip(_INVISIBLE).strip())


def read_table(
    path: Path, expected: Sequence[str], looks_like_header: Callable[[list[str], list[str]], bool]
) -> Table:
    """Reads a table, and finds its delimiter and its header, which may come after title rows.

    Each of the first rows is tried as the header, with each delimiter. The row with most of the
    `expected` column names wins. Ties go to a row for which `looks_like_header(row, next_row)`
    holds, then to the one with most filled cells, then to the first.
    """
    text = _read_text(path)
    expected_names = set(map(_comparable_name, expected))
    candidates = []
    for delimiter in ",;\t|":
        rows = _first_rows(text, delimiter)
        for (number, cells), (_, below) in itertools.pairwise([*rows, (0, [])]):
            found = len(expected_names & set(map(_comparable_name, cells)))
            score = found, looks_like_header(cells, below), sum(map(bool, cells))
            candidates.append((score, delimiter, number, cells))
    if not candidates:
        raise InputError(f"The table {path} is empty. It needs a header, and a row per example.")
    _, delimiter, number, header = max(candidates, key=lambda candidate: candidate[0])
    if '" ' in text:
        # The strict csv reader refuses spaces after a closing quote, so they are removed.
        text = re.sub(rf'(?<!")" +(?=[{delimiter}\r\n]|$)', '"', text)
    return Table(path, text, delimiter, number, header)


def _first_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The number and the cleaned cells of each row that could be the header."""
    rows = []
    with contextlib.suppress(csv.Error):  # The wrong delimiter may leave a quote open.
        for number, cells in enumerate(_records(text, delimiter), 1):
            if any(map(clean, cells)):
                rows.append((number, [clean(cell) for cell in cells]))
            if len(rows) > _MAX_ROWS_BEFORE_HEADER:
                break
    return rows


def _comparable_name(name: str) -> str:
    return naming.simplified(name).replace("-", "").lstrip("#")


def _records(text: str, delimiter: str, skip_lines: int = 0, strict: bool = False) -> Any:
    """A `csv.reader` of `text`. It gets one line at a time, so that a large text is not copied."""
    lines = itertools.islice((line[0] for line in _LINE.finditer(text)), skip_lines, None)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _read_bytes(path: Path) -> bytearray:
    """The file's contents, unzipped in blocks so that a zip bomb stops at the size limit."""
    data = bytearray()
    with stored.reading(path), stored.open_maybe_gzipped(path) as file:
        too_large = path.stat().st_size > MAX_TABLE_BYTES
        while not too_large and (block := file.read(2**22)):
            data += block
            too_large = len(data) > MAX_TABLE_BYTES
    if too_large:
        raise InputError(
            f"The table {path} is over the limit of {MAX_TABLE_BYTES:,} bytes. "
            "Remove the columns that are not needed."
        )
    return data


def _read_text(path: Path) -> str:
    text = decode(_read_bytes(path))
    if text is None:
        raise InputError(
            f"{path} is no text in UTF-8, UTF-16 or Windows-1252. Save the table as CSV in UTF-8."
        )
    if "\0" in text:
        line = len(_LINE.findall(text, 0, text.index("\0") + 1))
        raise InputError(f"Line {line} of {path} has a zero byte. Save the table again, as CSV.")
    return text
