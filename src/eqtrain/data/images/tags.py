"""Tags: any number of classes for one image, listed in a cell or marked in a column each."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int8

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.text import decode_value
from eqtrain.data import naming
from eqtrain.data.options import NeedsOption, Options

MAX_TAG_CELLS = 2**31
"""Tags take a byte for each image and class."""

_SEPARATORS = "|;,"
_TRUTHS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
}


def to_text(values: Sequence[Any] | np.ndarray) -> list[str]:
    """The values of a field, as the cells of a table would have them."""

    def spell(value: Any) -> str:
        if isinstance(value, bytes):
            return decode_value(value)
        return json.dumps(value) if isinstance(value, list) else "" if value is None else str(value)

    values = values.tolist() if isinstance(values, np.ndarray) else values
    return [x if type(x) is str else spell(x) for x in values]


def is_matrix(rows: Sequence[Any] | np.ndarray) -> bool:
    """Whether lists of one length say yes or no to each class, as opposed to listing tags."""
    if isinstance(rows, np.ndarray):
        return rows.dtype.kind in "buif"
    return all(row is not None and set(row) <= {0, 1} for row in rows) and len(rows[0]) > 1


def _spelling(cell: str) -> str:
    return re.sub(r"(?<=\d)[.,]0+$", "", cell.casefold().replace("\N{MINUS SIGN}", "-")).lstrip("+")


def truth(cell: str) -> bool | None:
    """Whether `cell` says yes or no, or `None` if it says neither."""
    return _TRUTHS.get(_spelling(cell))


def are_lists(columns: Sequence[Sequence[str]], options: Options) -> bool:
    """Whether `columns` are one that lists tags, as opposed to each saying yes or no to one."""
    if len(columns) > 1 and options.tag_separator:
        raise NeedsOption("tag_separator is for one column that lists tags.", "tag_separator")
    if len(columns) > 1 or options.true_values:
        return False
    cells = set(columns[0]) - naming.MISSING
    are_marks = cells and set(map(_spelling, cells)) <= {*_TRUTHS, "-1"}
    return bool(options.tag_separator) or not are_marks


def read_marks(
    columns: Sequence[Sequence[str]], true_values: Collection[str]
) -> Int8[np.ndarray, "size classes"]:
    """1 for each cell that says yes, 0 for no, and -1 for one that is unclear.

    -1 means no where no cell is 0, as in CelebA. Beside 0 it means doubt, as in CheXpert.
    """
    spellings = {cell: _spelling(cell) for column in columns for cell in set(column)}
    if true_values:
        wanted = set(map(_spelling, true_values))
        if not wanted & set(spellings.values()):
            warn(f"No cell has any of the true_values {abridge(true_values)}.")
        marks = {cell: int(spelling in wanted) for cell, spelling in spellings.items()}
    else:
        truths = _TRUTHS if "0" in spellings.values() else _TRUTHS | {"-1": False}
        marks = {cell: int(truths.get(spelling, -1)) for cell, spelling in spellings.items()}
    return np.stack([np.fromiter(map(marks.get, x), np.int8, len(x)) for x in columns], axis=1)


def read_lists(
    origin: str, cells: Sequence[str], separator: str | None
) -> tuple[tuple[str, ...], Bool[np.ndarray, "size classes"]]:
    """The classes that cells like `a|b` or `["a", "b"]` list, and which each image has."""
    distinct = {cell: row for row, cell in enumerate(dict.fromkeys(cells))}
    lists = {cell: _parse_list(origin, cell) for cell in distinct}
    plain = [cell for cell, names in lists.items() if names is None]
    separator = separator or _infer_separator(origin, plain)
    lists |= {cell: re.split(rf"{re.escape(separator)}|[\r\n]", cell) for cell in plain}
    spelling = naming.spellings(x.strip() for cell in cells for x in lists[cell] or ())
    names = [{spelling[x.strip()] for x in lists[cell] or ()} - {""} for cell in distinct]
    classes = naming.sort_classes(name for some in names for name in some)
    if not classes:
        raise InputError(f"{origin} lists no tags. Name another column.")
    if len(cells) * len(classes) > MAX_TAG_CELLS:
        raise InputError(
            f"{origin} has {len(classes):,} tags for {len(cells):,} images, which is over the "
            f"limit of {MAX_TAG_CELLS:,} pairs. Leave out the rare tags."
        )
    position = {name: i for i, name in enumerate(classes)}
    marks = np.zeros((len(distinct), len(classes)), bool)
    for row, some in enumerate(names):
        marks[row, [position[name] for name in some]] = True
    return classes, marks[[distinct[cell] for cell in cells]]


def is_list(cell: str) -> bool:
    """Whether a cell lists several things beyond doubt, or is a piece of JSON."""
    return "|" in cell or isinstance(_literal(cell), list | dict)


def _literal(cell: str) -> Any:
    """What JSON, Python or NumPy wrote as `cell`, if it is in brackets."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        # NumPy prints no commas between the items, and Python would join such strings into one.
        text = re.sub(r"""(?<=['"\d])\s+(?=['"\d])""", ",", cell) if "," not in cell else cell
        for parse, source in (json.loads, cell), (ast.literal_eval, text):
            with contextlib.suppress(Exception):  # Deep nesting raises all kinds of errors.
                return parse(source)
    return None


def _parse_list(origin: str, cell: str) -> list[str] | None:
    """The items of a list, also of one inside `{"choices": ...}`, or `None` for plain text."""
    found = [] if cell in naming.MISSING else _literal(cell)
    if isinstance(found, dict) and len(found) == 1:
        (found,) = found.values()
        found = [found] if isinstance(found, str) else found if isinstance(found, list) else {}
    if isinstance(found, list) and not any(isinstance(x, dict | list) for x in found):
        return list(map(str, found))
    if isinstance(found, list | dict):
        raise InputError(
            f"{origin} has JSON that is no list of classes: {cell[:80]!r}. Export the classes "
            "alone, or name another column."
        )
    return None


def _infer_separator(origin: str, cells: Sequence[str]) -> str:
    found = [mark for mark in _SEPARATORS if any(mark in cell for cell in cells)]
    if found[:1] == ["|"] or len(found) == 1:
        return found[0]
    # Spaces separate the tags of some data sets, and the words of one tag in others.
    if unclear := next((cell for cell in cells if re.search(r"[ ;,]", cell)), None):
        raise NeedsOption(
            f"{origin} has {unclear!r}, and it is unclear what separates its tags. "
            'Set tag_separator, such as to " " or ";".',
            "tag_separator",
        )
    return "|"


def likely_lists(classes: set[str]) -> list[str]:
    """Those of `classes` that look like lists of the others, between commas or spaces."""

    def joins_others(name: str) -> bool:
        # "tench, Tinca tinca" and "great white shark" are names, since their parts are no classes.
        parts = ([x.strip() for x in name.split(mark)] for mark in ";, " if mark in name)
        return any(set(some) <= classes for some in parts)

    lists = sorted(filter(joins_others, classes))
    # Where no tag ever stands alone, the same ones still recur in few and short combinations.
    for mark in ";, ":
        parts = [x.strip() for name in classes if mark in name for x in name.split(mark)]
        if not lists and len(classes) > len(set(parts)) > 0 and len(parts) > 4 * len(set(parts)):
            lists = sorted(name for name in classes if mark in name)
    return lists
