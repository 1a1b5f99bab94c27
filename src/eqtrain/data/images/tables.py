"""Tables that list image files, with a label or a target for each."""

import collections
import dataclasses
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain.data import directories, naming
from eqtrain.data.formats import delimited, numerals
from eqtrain.data.images import file_lookup, folders
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import NeedsOption, Options

_FILE_WORDS = frozenset({"image", "img", "file", "filename", "filepath", "path", "id"})
_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Fault(NamedTuple):
    """Why a row cannot be used. `row` is its number as a spreadsheet shows it."""

    row: int
    cause: str

    def __str__(self) -> str:
        return f"row {self.row}: {self.cause}"


@dataclasses.dataclass(frozen=True)
class Listing:
    """The parsed rows of a table, including the unusable ones, and their faults.

    `rows` holds the row numbers, and `files` each row's image relative to `root`, or "" if it was
    not found.
    """

    root: Path
    rows: list[int]
    files: list[str]
    text: dict[str, list[str]]
    """The cells under the roles `"label"`, `"group"` and `"split"`, for those that exist."""
    targets: Float64[np.ndarray, " rows"] | None
    """NaN where a row has no valid target."""
    faults: list[Fault]

    def usable_rows(self) -> dict[str, list[int]]:
        """The positions of the rows without a fault, by split."""
        faulty = {fault.row for fault in self.faults}
        splits: dict[str, list[int]] = {}
        for position, row in enumerate(self.rows):
            if row not in faulty:
                split = self.text["split"][position] if "split" in self.text else "train"
                splits.setdefault(split, []).append(position)
        return splits


def open_table(path: Path, options: Options) -> dict[str, ImageSource]:
    """The images that a table lists, by split. Bad rows are an error unless `skip_bad_rows`."""
    listing = read_listing(path, options)
    if listing.faults:
        faults = abridge(listing.faults, separator="\n  ")
        count = f"{len({fault.row for fault in listing.faults}):,} of the {len(listing.rows):,}"
        if not (options.skip_bad_rows and "train" in listing.usable_rows()):
            raise NeedsOption(
                f"{count} rows of {path} cannot be used:\n  {faults}\nMend them, or set "
                f"skip_bad_rows. Images are looked for in {listing.root}, or in image_folder. "
                "`eqtrain inspect --json` lists every row.",
                "skip_bad_rows",
                "image_folder",
            )
        warn(f"Left out {count} rows of {path}:\n  {faults}")
    return to_sources(listing, options.channels)


def to_sources(listing: Listing, channels: int | None) -> dict[str, ImageSource]:
    """The usable rows of `listing`, by split."""
    splits = listing.usable_rows()
    usable = sorted(itertools.chain(*splits.values()))
    found = channels or folders.count_channels(listing.root, [listing.files[i] for i in usable])
    names, groups = listing.text.get("label", []), listing.text.get("group", [])
    classes = naming.sort_classes(names[i] for i in usable) if names else None
    return {
        split: folders.open_files(
            listing.root,
            [listing.files[i] for i in kept],
            requested=channels,
            channels=found,
            classes=classes,
            labels=naming.to_labels((names[i] for i in kept), classes) if classes else None,
            targets=None if listing.targets is None else listing.targets[kept].astype(np.float32),
            groups=np.array([_normalize_group(groups[i]) for i in kept]) if groups else None,
        )
        for split, kept in splits.items()
    }


def read_listing(path: Path, options: Options) -> Listing:
    """Reads a table and finds its images. Faults of single rows are collected, and not raised."""
    named = {"image": options.image_column} if options.image_column is not None else {}
    named |= options.columns
    table = delimited.read_table(path, list(named.values()), _looks_like_header)
    positions = _columns_named_by_convention(table, options)
    positions |= {role: table.position(name) for role, name in named.items()}
    if "image" not in positions:
        positions["image"] = _find_image_column(table, taken=set(positions.values()))
    rows, cells = table.columns(positions)
    if not rows:
        raise InputError(f"The table {path} is empty below its header. Add a row per example.")

    root = path.parent if options.image_folder is None else Path(options.image_folder).expanduser()
    if not root.is_dir():
        raise NeedsOption(f"The image_folder {root} is no folder. Check the path.", "image_folder")
    files, faults = _find_files(root, rows, cells.pop("image"))
    targets = None
    if "target" in cells:
        targets, invalid = _read_targets(
            table, positions["target"], rows, cells.pop("target"), options
        )
        faults += invalid
    if "split" in cells:
        cells["split"] = _read_splits(path, rows, cells["split"])
    faults += [
        Fault(row, f"{table.header[positions[role]]} is missing")
        for role, texts in cells.items()
        for row, text in zip(rows, texts, strict=True)
        if text in _MISSING
    ]
    if "label" in cells:
        cells["label"] = _class_names(path, cells["label"])
    _warn_of_repeats(path, rows, files)
    return Listing(root, rows, files, cells, targets, sorted(faults))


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


def _is_file_column_name(name: str) -> bool:
    """Whether `name` is like "file" or "Image Index". A longer phrase is more likely a title."""
    return bool(_FILE_WORDS & set(naming.words(name))) and len(naming.words(name)) <= 2


def _columns_named_by_convention(table: delimited.Table, options: Options) -> dict[str, int]:
    """The positions, by role, of the columns `split`, `label` or `class`, and `target`."""
    names = {"split": ["split"]}
    if not (options.images_only or options.label_column or options.target_column):
        names |= {"label": ["label", "class"], "target": ["target"]}
    found = {role: [i for x in words for i in table.positions(x)] for role, words in names.items()}
    return {role: positions[0] for role, positions in found.items() if len(positions) == 1}


def _find_image_column(table: delimited.Table, taken: set[int]) -> int:
    """The one column outside `taken` whose cells are image names, or else whose name says so."""
    if any(map(directories.is_image_name, table.header)):
        raise InputError(f"{table.path} has no header. Add a first row that names the columns.")
    sample = [cells for _, cells in itertools.islice(table.rows(), 100)]
    free = [i for i in range(len(table.header)) if i not in taken]
    found = [
        i for i in free if any(directories.is_image_name(delimited.clean(x[i])) for x in sample)
    ]
    found = found or [i for i in free if _is_file_column_name(table.header[i])]
    if len(found) != 1:
        choices = abridge(repr(table.header[i]) for i in found or free)
        raise NeedsOption(
            f"It is unclear which column of {table.path} names the images. "
            f"Set image_column to one of: {choices}.",
            "image_column",
        )
    return found[0]


def _find_files(root: Path, rows: list[int], cells: list[str]) -> tuple[list[str], list[Fault]]:
    """The image file of each row, or "" and a fault where there is not exactly one."""
    lookup, files, faults = file_lookup.FileLookup(root), [], []
    for row, cell in zip(rows, cells, strict=True):
        found = lookup.find(cell) if cell else []
        files.append(found[0] if len(found) == 1 else "")
        if len(found) > 1:
            faults.append(Fault(row, f"{cell!r} could be any of {abridge(sorted(found), limit=3)}"))
        elif not found:
            cause = f"there is no image {cell!r}" if cell else "no image is named"
            faults.append(Fault(row, cause))
    return files, faults


def _read_targets(
    table: delimited.Table, position: int, rows: list[int], cells: list[str], options: Options
) -> tuple[Float64[np.ndarray, " rows"], list[Fault]]:
    """The number in each row, or NaN and a fault where it is missing, invalid or out of range."""
    column, faults = table.header[position], []
    origin = f"The column {column!r} of {table.path}"
    targets = numerals.parse_numbers(
        cells, rows, origin, decimal=options.decimal, delimiter=table.delimiter
    )
    low, high = options.target_range or (-_FLOAT32_MAX, _FLOAT32_MAX)
    for i in np.flatnonzero(~((targets >= low) & (targets <= high))).tolist():
        cause = "no number" if np.isnan(targets[i]) else f"outside {low:g} to {high:g}"
        cause = "missing" if cells[i] in _MISSING else f"{cells[i]!r}, which is {cause}"
        faults.append(Fault(rows[i], f"{column} is {cause}"))
        targets[i] = np.nan
    return targets, faults


def _read_splits(path: Path, rows: list[int], cells: list[str]) -> list[str]:
    """Each row's split as "train", "valid" or "test", or "" where the cell is empty."""
    split_of = {cell: naming.canonical_split(cell) for cell in set(cells)}
    if "train" not in split_of.values():
        # The column numbers folds, or the table lists only test images. Either is one split.
        return ["train"] * len(cells)
    for row, cell in zip(rows, cells, strict=True):
        if split_of[cell] is None and cell not in _MISSING:
            raise InputError(
                f"Row {row} of {path} has the split {cell!r}. Use train, valid or test, "
                "or rename the column."
            )
    return [split_of[cell] or "" for cell in cells]


def _class_names(path: Path, cells: list[str]) -> list[str]:
    """The cells as class names, with a warning about names that differ only in case or spacing."""
    # One empty cell makes pandas write a whole column of integers as 1.0, 2.0, ...
    name_of = {cell: re.sub(r"^(-?\d+)\.0$", r"\1", naming.normalized(cell)) for cell in set(cells)}
    spellings = collections.Counter(map(naming.simplified, set(name_of.values())))
    alike = sorted({name for name in name_of.values() if spellings[naming.simplified(name)] > 1})
    if alike:
        warn(f"These classes of {path} are spelt almost alike, and stay apart: {abridge(alike)}.")
    return [name_of[cell] for cell in cells]


def _normalize_group(cell: str) -> str:
    """One spelling of a group's name, so that `007` and `7.0` are the same patient.

    This errs on the safe side: merging two groups leaks nothing between splits, but dividing one
    does.
    """
    return re.sub(r"^0+(?=\d)|\.0$", "", naming.normalized(cell).casefold())


def _warn_of_repeats(path: Path, rows: list[int], files: list[str]) -> None:
    # `setdefault` below records the first row of each file, and returns it for the later ones.
    first_row: dict[str, int] = {}
    repeats = [
        f"{file} (rows {first_row[file]} and {row})"
        for row, file in zip(rows, files, strict=True)
        if file and first_row.setdefault(file, row) != row
    ]
    if repeats:
        warn(f"{path} lists some images more than once, and each row counts: {abridge(repeats)}.")
