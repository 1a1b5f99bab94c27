"""Reading a column of numbers whose decimal mark is not known in advance."""

import math
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float64

from eqtrain._base.errors import InputError
from eqtrain.data.errors import NeedsOption


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+"
    number = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+]?(?:{number})(?:[eE][-+]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_PLAIN = _FULL_WIDTH | str.maketrans("\N{MINUS SIGN}\xa0\u202f\u2009\u2019", "-   '")
# DICOM writes an age as three digits and a unit.
_AGE = re.compile(r"(\d{1,3}) ?([YMWD])", re.ASCII)
_PER_YEAR = {"Y": 1, "M": 12, "W": 365.25 / 7, "D": 365.25}


def parse_numbers(
    cells: Sequence[str], rows: Sequence[int], origin: str, *, decimal: str | None, delimiter: str
) -> Float64[np.ndarray, " rows"]:
    """The numbers in `cells`, with NaN for what is none. Ages such as `018M` become years.

    >>> parse_numbers(["1.234", "0,5", "?"], [2, 3, 4], "a", decimal=None, delimiter=";").tolist()
    [1234.0, 0.5, nan]
    """
    cells = [cell if cell.isascii() else cell.translate(_PLAIN) for cell in cells]
    decimal = decimal or _infer_decimal(cells, rows, origin, delimiter)
    # Without a year or a leading zero anywhere, `5M` is more likely five million.
    has_ages = any(_AGE.fullmatch(x) and (x[-1] == "Y" or x[0] == "0") for x in cells)
    to_python = str.maketrans(decimal, ".", " '" + ",."[decimal == ","])

    def parse(cell: str) -> float:
        if _NUMBER[decimal].fullmatch(cell):
            return float(cell.translate(to_python))
        if has_ages and (age := _AGE.fullmatch(cell)):
            return int(age[1]) / _PER_YEAR[age[2]]
        return math.nan

    return np.fromiter(map(parse, cells), np.float64, len(cells))


def _infer_decimal(cells: Sequence[str], rows: Sequence[int], origin: str, delimiter: str) -> str:
    proofs: dict[str, str] = {}
    doubts: dict[str, str] = {}
    has_bare = False
    for row, cell in zip(rows, cells, strict=True):
        if "." not in cell and "," not in cell:
            has_bare = has_bare or cell.isdigit()
            continue
        marks = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
        if len(marks) == 1:
            proofs.setdefault(marks[0], f"{cell} in row {row}")
        elif marks:
            doubts.setdefault("," if "," in cell else ".", f"{cell} in row {row}")
    if len(proofs) == 2:
        raise InputError(
            f"{origin} mixes decimal points ({proofs['.']}) and decimal commas ({proofs[',']}). "
            "Use one of them throughout."
        )
    if proofs:
        return next(iter(proofs))
    # Spreadsheets that group thousands by points do not separate their cells by commas.
    if delimiter == "," or (delimiter != ";" and not has_bare):
        doubts.pop(".", None)
    for mark, doubt in doubts.items():
        raise NeedsOption(
            f"{origin} has {doubt}, whose {mark!r} could mark decimals or thousands. "
            'Set decimal to "." or ",".',
            "decimal",
        )
    return "."
