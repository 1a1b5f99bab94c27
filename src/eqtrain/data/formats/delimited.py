"""Tables of text, as spreadsheets save them and people type them."""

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

_HEADER_WITHIN = 100
_NAME = re.compile(r"\.(csv|tsv|tab)(\.gz)?$", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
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
        return exact or [i for i, cell in enumerate(self.header) if _key(cell) == _key(name)]

    def position(self, name: str) -> int:
        positions = self.positions(name)
        if not positions:
            known = filter(None, self.header)
            raise InputError(f"{self.path} has no column {name!r}. {suggest(name, known)}")
        if len(positions) > 1:
            raise InputError(f"{self.path} has {len(positions)} columns {name!r}. Rename them.")
        return positions[0]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The number and raw cells of each row below the header that says anything."""
        width = len(self.header)
        if self.delimiter == ",":  # Then a cell under no name may be the end of a decimal comma.
            width = max(i for i, cell in enumerate(self.header) if cell) + 1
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
                if any(map(clean, cells)) and not self._is_header(cells):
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

    def _is_header(self, cells: Sequence[str]) -> bool:
        """Files that were joined end to end repeat their header."""
        return all(clean(cell) == name for cell, name in zip(cells, self.header, strict=False))


def is_table(path: Path) -> bool:
    return _NAME.search(path.name) is not None


def clean(cell: str) -> str:
    return spreadsheet.from_text(cell.strip(_INVISIBLE).strip())


def read_table(
    path: Path, expected: Sequence[str], heads: Callable[[list[str], list[str]], bool]
) -> Table:
    """Reads the file, and finds its separator and its header among any titles.

    The header is the row with most of the `expected` names. Among equals, it is one for which
    `heads(row, next_row)` holds, then the fullest, then the first.
    """
    text = _read_text(path)
    keys = set(map(_key, expected))
    candidates = []
    for delimiter in ",;\t|":
        rows = []
        with contextlib.suppress(csv.Error):  # The wrong separator may leave a quote open.
            for number, cells in enumerate(_records(text, delimiter), 1):
                if any(cells := list(map(clean, cells))):
                    rows.append((number, cells))
                if len(rows) > _HEADER_WITHIN:
                    break
        for (number, cells), (_, below) in itertools.pairwise([*rows, (0, [])]):
            found = len(keys & set(map(_key, cells)))
            score = found, heads(cells, below), sum(map(bool, cells))
            candidates.append((score, delimiter, number, cells))
    if not candidates:
        raise InputError(f"The table {path} is empty. It needs a header, and a row per example.")
    _, delimiter, number, header = max(candidates, key=lambda candidate: candidate[0])
    # To the csv module, a space after a closing quote is as bad as a missing quote.
    padded = rf'(?<!")" +(?=[{delimiter}\r\n]|$)'
    return Table(
        path, re.sub(padded, '"', text) if '" ' in text else text, delimiter, number, header
    )


def _key(name: str) -> str:
    return naming.gist(name).replace("-", "").lstrip("#")


def _records(text: str, delimiter: str, skip_lines: int = 0, strict: bool = False) -> Any:
    lines = itertools.islice((line[0] for line in _LINE.finditer(text)), skip_lines, None)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _read_bytes(path: Path) -> bytearray:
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
