"""Reading a table of images up to its header, and telling which columns name files."""

import itertools
from pathlib import Path

from eqtrain._base.errors import InputError
from eqtrain.data import directories, naming
from eqtrain.data.formats import delimited
from eqtrain.data.options import Options

_FILE_WORDS = frozenset({"image", "img", "file", "filename", "filepath", "path", "id"})


def read_table(path: Path, options: Options) -> delimited.Table:
    """The table at `path`. Spaces separate its cells only if that makes more sense of it."""
    named = [options.image_column, options.split_column, *options.columns.values()]
    named += itertools.chain(*options.column_sets.values())
    expected = [name for name in named if name and "*" not in name]
    table = delimited.read_table(path, expected, _looks_like_header, options.decimal)
    if table.is_converted or (sum(map(bool, table.header)) > 1 and lists_images(table)):
        return table

    def sense(table: delimited.Table) -> tuple[int, bool, int]:
        named = sum(bool(table.positions(name)) for name in expected)
        usual = sum(bool(table.positions(name)) for name in ("label", "class", "target", "split"))
        return named, lists_images(table), usual

    spaced = delimited.split_at_spaces(table, expected, _looks_like_header)
    return spaced if spaced and sense(spaced) > sense(table) else table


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


def lists_images(table: delimited.Table) -> bool:
    return any(directories.is_image_name(cell) for row in table.first_rows() for cell in row)


def _is_file_column_name(name: str) -> bool:
    """Whether `name` is like "file" or "Image Index". A longer phrase is more likely a title."""
    return bool(_FILE_WORDS & set(naming.words(name))) and len(naming.words(name)) <= 2


def image_columns(table: delimited.Table) -> list[str]:
    """The columns whose first cells name images, or else those whose own names say so."""
    if any(map(directories.is_image_name, table.header)):
        raise InputError(f"{table.path} has no header. Add a first row that names the columns.")
    sample = [cells for _, cells in itertools.islice(table.rows(), 100)]
    images = {
        name: [
            x for row in sample if directories.is_image_name(x := delimited.clean(row[i]).lower())
        ]
        for i, name in enumerate(table.header)
    }
    # A column of DICOM files gives way to one of the copies that were made from them.
    found = [
        name for name, own in images.items() if any(not x.endswith((".dcm", ".dicom")) for x in own)
    ]
    found = found or [name for name, own in images.items() if own]
    return found or [
        x for x in table.header if _is_file_column_name(x) and not naming.names_owner(x)
    ]
