"""Reading CSV and similar tables, with the quirks that spreadsheets and people give them."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from eqtrain._base.errors import InputError, abridge, suggest
from eqtrain._base.text import decode
from eqtrain.data import naming
from eqtrain.data.formats import spreadsheet, stored, typed_tables

MAX_TABLE_BYTES = 2**30

_MAX_ROWS_BEFORE_HEADER = 100
_ROWS_TO_SEARCH_FOR_A_LATE_HEADER = 10_000
_JSON_LINES_SUFFIX = re.compile(r"\.(jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
_WORKBOOK_SUFFIX = re.compile(r"\.xls[xm]$", re.IGNORECASE)
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|tab)(\.gz)?$", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Byte order marks, zero-width spaces, direction marks, and the end-of-file character of DOS.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\x1a"

HeaderTest: TypeAlias = Callable[[list[str], list[str]], bool]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table whose header has been found. Its rows are numbered as a spreadsheet shows them."""

    path: Path
    text: str = dataclasses.field(repr=False)
    delimiter: str
    header_row: int
    header: list[str]
    is_converted: bool = False
    """Whether `text` was written from a workbook or JSON Lines, and so has no stray separators."""
    first_number: int = 1
    """The number of the first row. It is 0 for JSON Lines, whose header is on no line."""
    has_unnamed_first: bool = False
    """Whether the file's header lacks the first of these names, as R and CelebA write it."""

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
        if self.delimiter == "," and not self.is_converted:
            # An unquoted decimal comma splits "1,5" into two cells. To notice that, values in
            # unnamed columns at the end count as surplus.
            width = max(i for i, cell in enumerate(self.header) if cell) + 1
        # Titles may hold stray quotes, so the rows up to the header are parsed leniently, just to
        # count their lines. The data rows are parsed strictly.
        reader = _records(self.text, self.delimiter)
        for _ in range(self.header_row):
            next(reader)
        reader = _records(self.text, self.delimiter, skip_lines=reader.line_num, strict=True)
        first = self.header_row + self.first_number
        number = first - 1
        try:
            for number, cells in enumerate(reader, first):
                if not any(map(clean, cells)) or self._repeats_header(cells):
                    continue
                if self.delimiter == " " and len(cells) != width:
                    raise InputError(
                        f"Row {number} of {self.path} has {len(cells)} cells between spaces, but "
                        f"the header has {width}. Put quotes around any value that is empty or "
                        "holds spaces."
                    )
                if not self.is_converted and any(map(clean, cells[width:])):
                    raise InputError(
                        f"Row {number} of {self.path} has {len(cells)} cells, but the header "
                        f"names {width}. Put quotes around any value that holds a "
                        f"{self.delimiter!r}."
                    )
                yield number, cells + [""] * (len(self.header) - len(cells))
        except csv.Error as error:
            fix = (
                "Shorten the cell." if self.is_converted else "Look for a quote that is not closed."
            )
            raise InputError(
                f"Row {number + 1} of {self.path} is malformed ({error}). {fix}"
            ) from error

    def first_rows(self) -> list[list[str]]:
        """The cleaned cells of the header and some rows below it, whether they fit it or not."""
        rows = _first_rows(self.text, self.delimiter, self.header_row + 20)
        return [cells for number, cells in rows if number >= self.header_row]

    def _repeats_header(self, cells: Sequence[str]) -> bool:
        """Whether a row is the header again, as in files that were joined end to end."""
        header = self.header[self.has_unnamed_first :]
        return all(map(operator.eq, map(clean, cells), header))


class _Header(NamedTuple):
    """A row that could be the header. The one with the highest `score` is."""

    score: tuple[int, bool, int]
    delimiter: str
    number: int
    cells: list[str]


def is_delimited(path: Path) -> bool:
    return _TABLE_SUFFIX.search(path.name) is not None


def is_table(path: Path) -> bool:
    return any(x.search(path.name) for x in (_TABLE_SUFFIX, _JSON_LINES_SUFFIX, _WORKBOOK_SUFFIX))


def clean(cell: str) -> str:
    """`cell` without surrounding space, invisible marks, or a spreadsheet's text protection."""
    return spreadsheet.from_text(cell.strip(_INVISIBLE).strip())


def read_table(
    path: Path, expected: Sequence[str], looks_like_header: HeaderTest, decimal: str | None = None
) -> Table:
    """Reads a table, and finds its delimiter and its header, which may come after title rows.

    Each of the first rows is tried as the header, with each delimiter. The row with most of the
    `expected` column names wins. Ties go to a row for which `looks_like_header(row, next_row)`
    holds, then to the one with most filled cells, then to the first.

    A workbook or JSON Lines file is read as the CSV file with its values and the mark `decimal`.
    """
    if _WORKBOOK_SUFFIX.search(path.name):
        return _read_workbook(path, expected, looks_like_header, decimal)
    text = decode(_read_bytes(path), path)
    if _JSON_LINES_SUFFIX.search(path.name):
        rows = typed_tables.read_json_lines(path, (line[0] for line in _LINE.finditer(text)))
        text = _to_csv(path, rows, decimal)
        if not (header := next(_records(text, ","), [])):
            raise InputError(f"The table {path} is empty. It needs a line per example.")
        return Table(path, text, ",", 1, list(map(clean, header)), True, first_number=0)
    header = _find_header(path, text, ",;\t|", expected, looks_like_header)
    if '" ' in text:
        # The strict csv reader refuses spaces after a closing quote, so they are removed.
        text = re.sub(rf'(?<!")" +(?=[{header.delimiter}\r\n]|$)', '"', text)
    return Table(path, text, *header[1:])


def split_at_spaces(
    table: Table, expected: Sequence[str], looks_like_header: HeaderTest
) -> Table | None:
    """The same text with runs of spaces as its delimiter, unless its header has another one."""
    lines = _LINE.findall(re.sub("[\t\xa0]", " ", table.text))
    text = "\n".join(line.strip(_INVISIBLE).strip() for line in lines)
    header = _best_header(text, " ", expected, looks_like_header, _MAX_ROWS_BEFORE_HEADER)
    if header is None or re.search("[,;|]", "".join(header.cells)):
        return None
    spaced = Table(table.path, text, *header[1:])
    if {len(row) for row in spaced.first_rows()[1:]} == {len(header.cells) + 1}:
        return dataclasses.replace(spaced, header=["file", *header.cells], has_unnamed_first=True)
    return spaced


def _read_workbook(
    path: Path, expected: Sequence[str], looks_like_header: HeaderTest, decimal: str | None
) -> Table:
    """The one sheet that has most of the `expected` columns, under what looks like a header."""
    with typed_tables.open_workbook(path, MAX_TABLE_BYTES) as sheets:
        texts: dict[str, str] = {}
        for name, rows in sheets.items():
            texts[name] = _to_csv(path, rows, decimal, used=sum(map(len, texts.values())))
    scores = {
        name: header.score[:2]
        for name, text in texts.items()
        if (header := _best_header(text, ",", expected, looks_like_header, _MAX_ROWS_BEFORE_HEADER))
    }
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise InputError(
            f"Several sheets of {path} could list the images: {abridge(map(repr, best))}. "
            "Hide all but one, or save that as CSV."
        )
    text = texts[best[0]] if best else ""
    header = _find_header(path, text, ",", expected, looks_like_header)
    return Table(path, text, *header[1:], is_converted=True)


def _to_csv(path: Path, rows: Iterable[Sequence[Any]], decimal: str | None, used: int = 0) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in rows:
        used += writer.writerow([typed_tables.to_cell(value, decimal) for value in row])
        if used > MAX_TABLE_BYTES:  # A small file of sparse rows can make a huge table.
            raise typed_tables.too_large(path, MAX_TABLE_BYTES)
    return buffer.getvalue()


def _find_header(
    path: Path, text: str, delimiters: str, expected: Sequence[str], looks_like_header: HeaderTest
) -> _Header:
    search = functools.partial(_best_header, text, delimiters, expected, looks_like_header)
    header = search(_MAX_ROWS_BEFORE_HEADER)
    if header is None:
        raise InputError(f"The table {path} is empty. It needs a header, and a row per example.")
    if header.score < (len(set(map(_comparable_name, expected))), True, 2):
        late = search(_ROWS_TO_SEARCH_FOR_A_LATE_HEADER) or header
        is_better = late.score[:2] > header.score[:2] or header.score[2] < 2
        if late != header and any(late.score[:2]) and is_better:
            raise InputError(
                f"The header of {path} seems to be row {late.number}, but the limit is "
                f"{_MAX_ROWS_BEFORE_HEADER} rows before it. Remove some of those."
            )
    return header


def _best_header(
    text: str, delimiters: str, expected: Sequence[str], looks_like_header: HeaderTest, limit: int
) -> _Header | None:
    """The likeliest header with at most `limit` filled rows before it."""
    expected_names = set(map(_comparable_name, expected))
    candidates = []
    for delimiter in delimiters:
        rows = _first_rows(text, delimiter, limit + 2)
        pairs = itertools.islice(itertools.pairwise([*rows, (0, [])]), limit + 1)
        for (number, cells), (_, below) in pairs:
            found = len(expected_names & set(map(_comparable_name, cells))) if expected else 0
            score = found, looks_like_header(cells, below), sum(map(bool, cells))
            candidates.append(_Header(score, delimiter, number, cells))
    return max(candidates, key=lambda candidate: candidate.score, default=None)


def _first_rows(text: str, delimiter: str, count: int) -> list[tuple[int, list[str]]]:
    """The number and the cleaned cells of the first `count` rows that are not empty."""
    rows = []
    with contextlib.suppress(csv.Error):  # The wrong delimiter may leave a quote open.
        for number, cells in enumerate(_records(text, delimiter), 1):
            if any(map(clean, cells)):
                rows.append((number, [clean(cell) for cell in cells]))
            if len(rows) >= count:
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
        raise typed_tables.too_large(path, MAX_TABLE_BYTES)
    return data
