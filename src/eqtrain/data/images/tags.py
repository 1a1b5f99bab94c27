"""Tags: any number of classes for one image, listed in a cell or marked in a column each."""

import ast
import json
import re
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Int8, Shaped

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


def to_text(values: Shaped[np.ndarray, " size"]) -> list[str]:
    """The values of an array, as the cells of a table would have them."""

    def spell(value: object) -> str:
        if isinstance(value, bytes):
            return decode_value(value)
        return json.dumps(value) if isinstance(value, list) else "" if value is None else str(value)

    return list(map(spell, values.tolist()))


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
    lists = {cell: _parse_list(cell) for cell in distinct}
    plain = [cell for cell, names in lists.items() if names is None]
    separator = separator or _infer_separator(origin, plain)
    lists |= {cell: re.split(rf"{re.escape(separator)}|[\r\n]", cell) for cell in plain}
    names = [{naming.class_name(x.strip()) for x in lists[cell] or ()} - {""} for cell in distinct]
    classes = naming.sort_classes(name for some in names for name in some)
    if not classes:
        raise InputError(f"{origin} lists no tags. Name another column.")
    if len(cells) * len(classes) > MAX_TAG_CELLS:
        raise InputError(
            f"{origin} has {len(classes):,} tags for {len(cells):,} images, which is over the "
            f"limit of {MAX_TAG_CELLS:,} pairs. Leave out the rare tags."
        )
    naming.warn_of_alike(origin, classes)
    position = {name: i for i, name in enumerate(classes)}
    marks = np.zeros((len(distinct), len(classes)), bool)
    for row, some in enumerate(names):
        marks[row, [position[name] for name in some]] = True
    return classes, marks[[distinct[cell] for cell in cells]]


def _parse_list(cell: str) -> list[str] | None:
    """The items of a list as JSON or pandas writes it, or `None` if `cell` is no such list."""
    if cell in naming.MISSING:
        return []
    if cell.startswith("[") and cell.endswith("]"):
        # NumPy prints no commas between the items, and Python would join such strings into one.
        text = re.sub(r"""(?<=['"\d])\s+(?=['"\d])""", ",", cell) if "," not in cell else cell
        try:
            return [str(item) for item in ast.literal_eval(text)]
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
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


def warn_if_tags(origin: str, classes: Collection[str]) -> None:
    """Warns if some of `classes` look like lists of the others."""
    known = set(classes)

    def is_list(name: str) -> bool:
        if "|" in name or _parse_list(name):
            return True
        # "tench, Tinca tinca" and "great white shark" are names, since their parts are no classes.
        parts = ([x.strip() for x in name.split(mark)] for mark in ";, " if mark in name)
        return any(set(some) <= known for some in parts)

    lists = sorted(filter(is_list, known))
    # Where no tag ever stands alone, the same ones still recur in few and short combinations.
    for mark in ";, ":
        parts = [x.strip() for name in known if mark in name for x in name.split(mark)]
        if not lists and len(known) > len(set(parts)) > 0 and len(parts) > 4 * len(set(parts)):
            lists = sorted(name for name in known if mark in name)
    if lists:
        warn(
            f"{origin} seems to list tags, as in {abridge(map(repr, lists), limit=3)}, but each "
            "combination is read as a class of its own. To read tags, set tag_columns."
        )
