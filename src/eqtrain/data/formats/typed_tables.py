"""The rows of tables whose cells have types: JSON Lines files and Excel workbooks."""

import contextlib
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from eqtrain._base.errors import InputError, import_extra


def read_json_lines(path: Path, lines: Iterable[str]) -> Iterator[list[Any]]:
    """Yields the keys of all objects as a header, and then a row for each line."""
    records = [_parse_line(path, number, line) for number, line in enumerate(lines, 1)]
    header = list(dict.fromkeys(key for record in records for key in record))
    yield header
    for record in records:
        yield [record.get(key) for key in header] if record else []


def _parse_line(path: Path, number: int, line: str) -> dict[str, Any]:
    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"the key {max(keys, key=keys.count)!r} stands twice")
        return record

    # Files that were joined end to end have a byte order mark in the middle.
    line = line.strip().strip("\ufeff\x1a")
    try:
        if isinstance(record := json.loads(line or "{}", object_pairs_hook=to_dict), dict):
            return record
        cause = ""
    except (ValueError, RecursionError) as error:
        cause = f" ({getattr(error, 'msg', error)})"
    raise InputError(
        f"Line {number} of {path} is no JSON object{cause}. Each line needs one, such as "
        '{"file_name": "1.png", "label": "cat"}.'
    )


@contextlib.contextmanager
def open_workbook(path: Path, max_bytes: int) -> Iterator[dict[str, Iterator[list[Any]]]]:
    """Yields the rows of each visible sheet, by its name. A formula gives its saved result."""
    openpyxl = import_extra("openpyxl", extra="xlsx")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            # openpyxl warns of styles and extensions that it would lose on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > max_bytes:
                raise too_large(path, max_bytes)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield {x.title: _rows(x) for x in book.worksheets if x.sheet_state == "visible"}
    except InputError:
        raise
    except Exception as error:  # A damaged workbook can make openpyxl raise nearly anything.
        raise InputError(
            f"Could not read the workbook {path}: {str(error).rstrip('.')}. "
            "Save it again as .xlsx without a password, or as CSV."
        ) from error


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be lost.
    for row in sheet.iter_rows():
        yield [_as_shown(cell) for cell in row]


def _as_shown(cell: Any) -> Any:
    """A cell's value, with the leading zeros that a format such as `0000` gives a file's name."""
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def to_cell(value: Any, decimal: str | None) -> str:
    """`value` as a CSV file with this decimal mark would hold it. Lists are written as JSON."""
    if isinstance(value, float):
        # A fourth decimal sets the number 1.125 apart from text in which a point groups thousands.
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(value)).replace(".", decimal or ".")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def too_large(path: Path, max_bytes: int) -> InputError:
    return InputError(
        f"The table {path} is over the limit of {max_bytes:,} bytes. "
        "Remove the columns that are not needed."
    )
