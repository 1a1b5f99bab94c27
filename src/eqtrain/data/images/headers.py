"""Reading a table of images up to its header, and telling from that which column is what."""

import fnmatch
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import directories, naming
from eqtrain.data.formats import delimited
from eqtrain.data.options import NeedsOption, Options

_FILE_WORDS = frozenset({"image", "img", "file", "filename", "filepath", "path", "id"})


def read_table(path: Path, options: Options) -> delimited.Table:
    """The table at `path`. Spaces separate its cells only if that makes more sense of it."""
    named = [options.image_column, options.split_column, *options.columns.values()]
    named += itertools.chain(*options.column_sets.values())
    expected = [name for name in named if name and "*" not in name]
    table = delimited.read_table(path, expected, _looks_like_header, options.decimal)
    if table.is_converted or (sum(map(bool, table.header)) > 1 and _lists_images(table)):
        return table

    def sense(table: delimited.Table) -> tuple[int, bool, int]:
        named = sum(bool(table.positions(name)) for name in expected)
        usual = sum(bool(table.positions(name)) for name in ("label", "class", "target", "split"))
        return named, _lists_images(table), usual

    spaced = delimited.split_at_spaces(table, expected, _looks_like_header)
    return spaced if spaced and sense(spaced) > sense(table) else table


def find_columns(table: delimited.Table, options: Options) -> dict[str, int]:
    """The positions of the "image" column, and of any "label", "target" and "group" column."""
    named = {"image": options.image_column} if options.image_column is not None else {}
    positions = {role: table.position(name) for role, name in (named | options.columns).items()}
    if options.infers_annotations:
        for role, words in {"label": ["label", "class"], "target": ["target"]}.items():
            if len(found := [i for word in words for i in table.positions(word)]) == 1:
                positions[role] = found[0]
    if "image" not in positions:
        taken = {*positions.values(), *table.positions("split")}
        positions["image"] = _find_image_column(table, taken)
    return positions


def find_column_sets(
    table: delimited.Table, options: Options, taken: Collection[int]
) -> dict[str, list[int]]:
    """The positions of any "labels", "tags" and "targets" columns."""
    sets: dict[str, list[int]] = {}
    # Columns that are named outright come first, so that a `*` elsewhere leaves them out.
    for role, names in sorted(options.column_sets.items(), key=lambda x: "*" in "".join(x[1])):
        sets[role] = _find_named(table, names, {*taken, *itertools.chain(*sets.values())})
    return sets


def _find_named(table: delimited.Table, names: Sequence[str], taken: Collection[int]) -> list[int]:
    """The positions of the columns `names`. A name with `*` stands for all free ones that fit."""
    positions = []
    for name in names:
        fitting = [
            i
            for i, cell in enumerate(table.header)
            if cell and i not in taken and fnmatch.fnmatchcase(cell.casefold(), name.casefold())
        ]
        is_pattern = "*" in name and fitting and not table.positions(name)
        found = [table.header[i] for i in fitting] if is_pattern else [name]
        positions += map(table.position, found)
    return list(dict.fromkeys(positions))


def _looks_like_header(cells: list[str], below: list[str]) -> bool:
    """Whether a row could be the header, given the row `below` it.

    A header names no image itself. It stands above a row that does, or else has a cell like "file"
    and at least as many filled cells as the next row, which a title rarely has.
    """
    if any(map(directories.is_image_name, cells)):
        return False
    return any(map(directories.is_image_name, below)) or (
        any(map(_is_file_column_name, cells)) and sum(map(bool, cells)) >= sum(map(bool, below))
    )


def _lists_images(table: delimited.Table) -> bool:
    return any(directories.is_image_name(cell) for row in table.first_rows() for cell in row)


def _is_file_column_name(name: str) -> bool:
    """Whether `name` is like "file" or "Image Index". A longer phrase is more likely a title."""
    return bool(_FILE_WORDS & set(naming.words(name))) and len(naming.words(name)) <= 2


def _find_image_column(table: delimited.Table, taken: set[int]) -> int:
    """The one column outside `taken` whose cells are image names, or else whose name says so."""
    if any(map(directories.is_image_name, table.header)):
        raise InputError(f"{table.path} has no header. Add a first row that names the columns.")
    sample = [cells for _, cells in itertools.islice(table.rows(), 100)]
    free = [i for i in range(len(table.header)) if i not in taken]
    cells = {i: [delimited.clean(x[i]).lower() for x in sample] for i in free}
    images = {i: list(filter(directories.is_image_name, cells[i])) for i in free}
    # A column of DICOM files gives way to one of the copies that were made from them.
    found = [i for i in free if any(not x.endswith((".dcm", ".dicom")) for x in images[i])]
    found = found or [i for i in free if images[i]]
    found = found or [i for i in free if _is_file_column_name(table.header[i])]
    if len(found) != 1:
        choices = abridge(repr(table.header[i]) for i in found or free)
        raise NeedsOption(
            f"It is unclear which column of {table.path} names the images. "
            f"Set image_column to one of: {choices}.",
            "image_column",
        )
    return found[0]
