"""Reading a column of numbers whose decimal mark is not known in advance."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float64

from eqtrain._base.errors import InputError
from eqtrain.data.options import NeedsOption


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """Matches a number with these marks. Spaces and apostrophes may also group thousands."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+"
    number = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+]?(?:{number})(?:[eE][-+]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
# Full-width characters, the typographic minus, and the spaces and apostrophe that group digits.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_TO_ASCII = _FULL_WIDTH | str.maketrans("\N{MINUS SIGN}\xa0\u202f\u2009\u2019", "-   '")
# DICOM writes an age as three digits and a unit.
_AGE = re.compile(r"(\d{1,3}) ?([YMWD])", re.ASCII)
_UNITS_PER_YEAR = {"Y": 1, "M": 12, "W": 365.25 / 7, "D": 365.25}


def parse_numbers(
    cells: Sequence[str],
    place: Callable[[int], str],
    origin: str,
    decimal: str | None,
    delimiter: str,
) -> Float64[np.ndarray, " rows"]:
    """The numbers in `cells`, with NaN for what is none. Ages such as `018M` become years.

    >>> parse_numbers(["1.234", "0,5", "?"], str, "a", decimal=None, delimiter=";").tolist()
    [1234.0, 0.5, nan]
    """
    cells = [cell if cell.isascii() else cell.translate(_TO_ASCII) for cell in cells]
    decimal = decimal or _infer_decimal(cells, place, origin, delimiter)
    # Without a year or a leading zero anywhere, `5M` is more likely five million.
    has_ages = any(_AGE.fullmatch(x) and (x[-1] == "Y" or x[0] == "0") for x in cells)
    thousands_marks = " '." if decimal == "," else " ',"
    to_python = str.maketrans(decimal, ".", thousands_marks)

    def parse(cell: str) -> float:
        if _NUMBER[decimal].fullmatch(cell):
            return float(cell.translate(to_python))
        if has_ages and (age := _AGE.fullmatch(cell)):
            return int(age[1]) / _UNITS_PER_YEAR[age[2]]
        return math.nan

    return np.fromiter(map(parse, cells), np.float64, len(cells))


def _infer_decimal(
    cells: Sequence[str], place: Callable[[int], str], origin: str, delimiter: str
) -> str:
    """The decimal mark of a column, "." or ",".

    A cell such as `0,5` is a number under only one mark, and decides it. A cell such as `1,234` is
    a number under both, and is an error unless something else decides.
    """
    # For each mark, the first cell that shows it, for the error messages.
    certain: dict[str, str] = {}
    ambiguous: dict[str, str] = {}
    for row, cell in enumerate(cells):
        if "." not in cell and "," not in cell:
            continue
        marks = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
        if len(marks) == 1:
            certain.setdefault(marks[0], f"{cell} in {place(row)}")
        elif marks:
            ambiguous.setdefault("," if "," in cell else ".", f"{cell} in {place(row)}")
    if len(certain) == 2:
        raise InputError(
            f"{origin} mixes decimal points ({certain['.']}) and decimal commas ({certain[',']}). "
            "Use one of them throughout."
        )
    if certain:
        return next(iter(certain))
    # `1.234` has a decimal point in a comma-separated file, since locales that group thousands by
    # points separate cells by semicolons. With tabs or bars, it has one unless the column also has
    # integers, which would suggest a count like 987 beside 1.234.
    if delimiter == "," or (delimiter != ";" and not any(cell.isdigit() for cell in cells)):
        ambiguous.pop(".", None)
    if ambiguous:
        mark, example = next(iter(ambiguous.items()))
        raise NeedsOption(
            f"{origin} has {example}, whose {mark!r} could mark decimals or thousands. "
            'Set decimal to "." or ",".',
            "decimal",
        )
    return "."
