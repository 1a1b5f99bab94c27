"""Tables that list image files. Every column is a field of text."""

import functools
import itertools
import operator
from collections.abc import Sequence
from pathlib import Path

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.paths import local_path
from eqtrain.data import directories, naming, prefetch
from eqtrain.data.formats import delimited
from eqtrain.data.images import splits
from eqtrain.data.images.fields import Field, Part, Values
from eqtrain.data.images.readers import file_lookup
from eqtrain.data.images.readers.folders import ImageFiles
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.options import NeedsOption, Options

_FOLDER = "the folder"
_FILE_WORDS = frozenset({"image", "img", "file", "filename", "filepath", "path", "id"})


class Table(Part):
    """The rows of a table. That of the images `beside` it may leave the labels to folders."""

    noun = "column"
    unused_options = ()

    def __init__(self, path: Path, options: Options, beside: Sequence[str] = ()) -> None:
        self.origin, self._table = path, _read_table(path, options)
        # Only a file that was written with commas between its cells is sure of its decimal point.
        self.delimiter = "\t" if self._table.is_converted else self._table.delimiter
        self._beside = beside
        self.class_of = _classes_by_folder(beside)
        self.lists_images = _lists_images(self._table)
        folder = options.image_folder
        self.root = path.parent if folder is None else local_path(folder)
        images = _image_columns(self._table)
        # Roboflow writes a column of 0 and 1 for each class.
        others = "marks" if path.name == "_classes.csv" else None
        self.fields = {
            name: Field("text", role="image" if name in images else others)
            for name in self._table.header
            if name or name in images
        }
        if self.class_of:
            self.fields[_FOLDER] = Field("text", role="folder")

    def find(self, name: str) -> list[str]:
        return [self._table.header[i] for i in self._table.positions(name)]

    def place(self, row: int) -> str:
        return f"row {self._rows[0][row]}"

    def column(self, name: str) -> list[str]:
        cells = list(map(operator.itemgetter(self._table.header.index(name)), self._rows[1]))
        changed = {x: clean for x in set(cells) if (clean := delimited.clean(x)) != x}
        return list(map(changed.get, cells, cells)) if changed else cells

    def read(self, image: str, names: Sequence[str]) -> tuple[StoredImages, dict[str, Values]]:
        if not self._rows[0]:
            raise InputError(f"The table {self.origin} is empty below its header. Add rows to it.")
        if not self.root.is_dir():
            raise NeedsOption(
                f"The image_folder {self.root} is no folder. Check it.", "image_folder"
            )
        files, faults = _find_files(self.root, self.column(image))
        images = ImageFiles(self.root, files)
        images.faults = faults
        self._warn_of_repeats(files)
        if (unlisted := len(self._beside) - len(set(files))) > 0:
            warn(f"Left out {unlisted:,} images of {self.root}, which its metadata lacks.")
        values: dict[str, Values] = {x: self.column(x) for x in names if x != _FOLDER}
        if _FOLDER in names:
            values[_FOLDER] = [self.class_of.get(file, "") for file in files]
        return images, values

    def files_beside(self) -> list[Path]:
        # `train.csv` is one split by its own account, whatever lies beside it.
        path = self._table.path
        return [] if splits.mentions_split(path.name) else directories.text_files([path.parent])

    @functools.cached_property
    def _rows(self) -> tuple[list[int], list[tuple[str, ...]]]:
        """The number of each row as a spreadsheet shows it, and its cells."""
        numbers, rows = [], []
        for number, cells in self._table.rows():
            numbers.append(number)
            rows.append(tuple(cells))  # Unlike lists, the garbage collector soon ignores these.
        return numbers, rows

    def _warn_of_repeats(self, files: list[str]) -> None:
        first: dict[str, int] = {}  # `setdefault` records a file's first row, and returns it later.
        repeats = [
            f"{file} (rows {first[file]} and {row})"
            for row, file in zip(self._rows[0], files, strict=True)
            if file and first.setdefault(file, row) != row
        ]
        if repeats:
            listed = abridge(repeats)
            warn(f"{self.origin} lists some images more than once, and each row counts: {listed}.")


def _read_table(path: Path, options: Options) -> delimited.Table:
    """The table at `path`. Spaces separate its cells only if that makes more sense of it."""
    expected = [name for name in options.named_columns if "*" not in name]
    table = delimited.read_table(path, expected, _looks_like_header, options.decimal)
    if table.is_converted or (sum(map(bool, table.header)) > 1 and _lists_images(table)):
        return table

    def sense(table: delimited.Table) -> tuple[int, bool, int]:
        named = sum(bool(table.positions(name)) for name in expected)
        usual = sum(bool(table.positions(name)) for name in ("label", "class", "target", "split"))
        return named, _lists_images(table), usual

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


def _lists_images(table: delimited.Table) -> bool:
    return any(directories.is_image_name(cell) for row in table.first_rows() for cell in row)


def _is_file_column_name(name: str) -> bool:
    """Whether `name` is like "file" or "Image Index". A longer phrase is more likely a title."""
    return bool(_FILE_WORDS & set(naming.words(name))) and len(naming.words(name)) <= 2


def _image_columns(table: delimited.Table) -> list[str]:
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
        name
        for name, own in images.items()
        if any(not x.endswith(directories.DICOM_SUFFIXES) for x in own)
    ]
    found = found or [name for name, own in images.items() if own]
    return found or [
        x for x in table.header if _is_file_column_name(x) and not naming.names_owner(x)
    ]


def _classes_by_folder(paths: Sequence[str]) -> dict[str, str]:
    """Each image's first folder in which the paths differ, and which is no split."""
    parents = [path.split("/")[:-1] for path in paths]
    for level in zip(*parents, strict=False):
        if len(names := set(level)) > 1 and None in splits.of_folders(names).values():
            return dict(zip(paths, map(naming.normalized, level), strict=True))
    return {}


def _find_files(root: Path, cells: list[str]) -> tuple[list[str], dict[int, str]]:
    """The image file of each row, or "" and a fault where there is not exactly one."""
    lookup, distinct = file_lookup.FileLookup(root), list(dict.fromkeys(cells))

    def find(cell: str) -> tuple[str, str]:
        found = lookup.find(cell) if cell else []
        if len(found) > 1:
            return "", f"{cell!r} could be any of {abridge(sorted(found), limit=3)}"
        if not found:
            return "", f"there is no image {cell!r}" if cell else "no image is named"
        return found[0], ""

    results = prefetch.map_with_progress(find, distinct, "Finding the images")
    outcomes = dict(zip(distinct, results, strict=True))
    faults = {row: outcomes[cell][1] for row, cell in enumerate(cells) if outcomes[cell][1]}
    return [outcomes[cell][0] for cell in cells], faults
