"""Turning the values of fields into labels, tags, targets and groups."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float64

from eqtrain._base.errors import InputError, abridge
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data import naming
from eqtrain.data.formats import numerals
from eqtrain.data.images import tags
from eqtrain.data.images.fields import Part, Values, refuse
from eqtrain.data.images.roles import Roles
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.options import NeedsOption, Options

MAX_CLASSES = 1_000_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?")

Mask = Bool[np.ndarray, " size"]


@dataclasses.dataclass
class Annotations:
    """What the fields of one part say about each of its examples, usable or not.

    Attributes:
        found: Any of the `labels`, `tags`, `targets` and `groups` of an `ImageSource`.
        faults: For each of those, why a row has none that is valid.
        is_missing: For each of those, the rows that do not even have an invalid one.
    """

    part: Part
    values: Mapping[str, Values]
    options: Options
    training: "Annotations | None" = None
    """Those of the training part, whose guesses the others follow."""
    settled: str | None = None
    """What a field that is only called like a label has turned out to hold."""
    are_owners_idle: bool = False
    """Whether the owners that were found are no groups, since they tell nothing new."""
    found: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    is_numbered: bool = False
    """Whether the classes are only the labels' numbers, up to the highest in this part."""
    target_names: tuple[str, ...] | None = None
    faults: dict[str, list[tuple[int, str]]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    is_missing: dict[str, Mask] = dataclasses.field(default_factory=dict)

    def read(self, roles: Roles, images: StoredImages, split: str) -> None:
        if self.training is not None:
            self.settled = self.training.settled
            self.are_owners_idle = self.training.are_owners_idle
        for role, names in roles.items():
            match role:
                case "answer" | "marks":
                    self._guess(role, names, has_target="target" in roles)
                case "label":
                    self._label(names[0], is_chosen=True)
                case "labels" | "tags":
                    self._marks(names, role)
                case "target" | "targets":
                    self._targets(names, are_several=role == "targets")
                case "group":
                    self._groups(names[0])
        is_open = "groups" not in self.found and self.options.group_column is None
        if is_open and not (self.are_owners_idle or begun_before_0_3.value):
            self._owners(roles.get("owner"), images, split)

    def _guess(self, role: str, names: Sequence[str], *, has_target: bool) -> None:
        before = set(self.found)
        if self.settled == "targets":
            self._targets(names, are_several=False)
        elif role == "marks" or self.settled == "tags":
            self._marks(names, "marks")
        else:
            self._answer(names[0], has_target=has_target or self.settled == "labels")
        (self.settled,) = self.found.keys() - before

    def _answer(self, name: str, *, has_target: bool) -> None:
        """A field that is only called like a label."""
        values, field = self.values[name], self.part.fields[name]
        if field.kind == "list":
            items = {item for row in values if row is not None for item in np.ravel(row).tolist()}
            if not (field.classes or items <= {0, 1} or all(isinstance(x, str) for x in items)):
                raise NeedsOption(
                    f"{self._called(name)} has several numbers for each image, and is not one-hot. "
                    "Read it as tag_columns or target_columns, or leave it with images_only.",
                    *("tag_columns", "target_columns", "images_only"),
                )
            return self._marks([name], "marks")
        if field.kind == "text":
            cells = set(tags.to_text(values)) - naming.MISSING
            if any(map(tags.is_list, cells)):
                return self._marks([name], "marks")
            is_target = any(map(_FRACTION.fullmatch, cells)) and all(
                x[-1].isdigit() and not x[0].isalpha() for x in cells
            )
        else:
            numbers = _floats(values)
            is_target = _has_floats(values) and not _is_class(numbers[~np.isnan(numbers)]).all()
        if is_target and not has_target:
            return self._targets([name], are_several=False)
        return self._label(name, is_chosen=False)

    def _label(self, name: str, *, is_chosen: bool) -> None:
        values, field = self.values[name], self.part.fields[name]
        if field.kind == "list":
            return self._marks([name], "labels")
        if field.kind == "number":
            numbers = _floats(values)
            # TFDS and Hugging Face give an unlabelled example the label -1.
            is_missing = np.isnan(numbers) | (numbers == -1)
            is_valid = _is_class(numbers, len(field.classes or ()) or MAX_CLASSES)
            cause = "no class number. Number the classes from 0, or read it as target_column"
            self.is_numbered = not field.classes
            # But -1 beside 1 may as well be the other class.
            is_unclear = self.is_numbered and not is_missing.all() and (numbers == -1)
            self._note("labels", name, is_missing & np.logical_not(is_unclear), ~is_valid, cause)
            labels = np.where(is_valid, numbers, 0).astype(np.int32)
            self.classes = tuple(field.classes or map(str, range(labels.max(initial=0) + 1)))
        else:
            cells = tags.to_text(values)
            gaps = {""} if field.role == "folder" else naming.MISSING
            if field.role != "folder" and not begun_before_0_3.value:
                if any(map(tags.is_list, set(cells))):
                    return self._marks([name], "labels")
                if not is_chosen and (lists := tags.likely_lists(set(cells) - gaps)):
                    refuse(
                        f"{self._called(name)} seems to list tags, as in "
                        f"{abridge(map(repr, lists), limit=3)}. Read it as tag_columns, or as "
                        "label_column if each of those is one class.",
                        *("tag_columns", "label_column"),
                    )
            given = (x for x in cells if x not in gaps)
            spelling = naming.spellings(given, of_folders=field.role == "folder")
            self.classes = naming.sort_classes(spelling.values())
            number = {name: n for n, name in enumerate(self.classes)}
            label_of = {cell: number[own] for cell, own in spelling.items()}
            labels = np.fromiter((label_of.get(x, -1) for x in cells), np.int32, len(cells))
            self._note("labels", name, labels < 0)
        self.found["labels"] = labels
        return None

    def _marks(self, names: Sequence[str], role: str) -> None:
        """Tags, or labels if they must be or if they are "marks" of which each image has one."""
        columns = self._columns(names, lists_are_rows=tags.is_matrix)
        cells = list(map(tags.to_text, columns.values()))
        kind = "labels" if role == "labels" else "tags"
        if tags.are_lists(cells, self.options):
            separator = self.options.tag_separator or ("|" if role != "tags" else None)
            self.classes, marks = tags.read_lists(self._called(names[0]), cells[0], separator)
        else:
            self.classes, signs = tuple(columns), tags.read_marks(cells, self.options.true_values)
            marks, unclear = signs > 0, np.argwhere(signs < 0).tolist()
            self._require_clear(unclear, cells)
            for row, i in unclear:
                cause = f"{self.classes[i]} is {cells[i][row]!r}, not yes or no"
                self.faults[kind].append((row, cause))
        counts = marks.sum(1)
        is_several = self.settled == "tags" or (self.settled is None and (counts != 1).any())
        if role == "tags" or (role == "marks" and is_several):
            self.found["tags"] = marks
            return
        self.found["labels"] = marks.argmax(1).astype(np.int32)
        for row in np.flatnonzero(counts != 1).tolist():
            cause = f"it has {counts[row]} classes, not one. For several, set tag_columns"
            self.faults[kind].append((row, cause))

    def _require_clear(self, unclear: list[list[int]], cells: list[list[str]]) -> None:
        # Leaving out such rows would lose most of CheXpert, where an empty cell means no.
        if unclear and not self.options.skip_bad_rows:
            (row, i), doubts = unclear[0], {cells[i][row] for row, i in unclear}
            raise NeedsOption(
                f"{self.part.place(row).capitalize()} of {self.part.origin} has {cells[i][row]!r} "
                f"under {(self.classes or ())[i]!r}, which is neither yes nor no. {len(unclear):,} "
                f"cells are like that: {abridge(map(repr, sorted(doubts)))}. Set true_values to "
                "all that mean yes, or skip_bad_rows.",
                *("true_values", "skip_bad_rows"),
            )

    def _targets(self, names: Sequence[str], *, are_several: bool) -> None:
        if not are_several and self.part.fields[names[0]].kind == "list":
            raise NeedsOption(
                f"{self._called(names[0])} has several numbers for each image. Read it as "
                "target_columns.",
                "target_columns",
            )
        low, high = self.options.target_range or (-_FLOAT32_MAX, _FLOAT32_MAX)
        columns, read = self._columns(names, lists_are_rows=lambda _: True), []
        for name, values in columns.items():
            if name in self.part.fields and self.part.fields[name].kind == "text":
                cells = tags.to_text(values)
                numbers = numerals.parse_numbers(
                    cells,
                    self.part.place,
                    self._called(name),
                    self.options.decimal,
                    self.part.delimiter,
                )
                is_missing = np.array([cell in naming.MISSING for cell in cells])
            else:
                is_missing = np.isnan(numbers := _floats(values))
            is_outside = (numbers < low) | (numbers > high)
            self._note("targets", name, is_missing, np.isnan(numbers), "no number", values)
            self._note("targets", name, None, is_outside, f"outside {low:g} to {high:g}", values)
            read.append(np.where(is_outside, np.nan, numbers))
        self.found["targets"] = np.stack(read, 1) if are_several else read[0]
        self.target_names = tuple(columns) if are_several else None

    def _groups(self, name: str) -> None:
        values, field = self.values[name], self.part.fields[name]
        if field.kind == "list":
            raise InputError(f"{self._called(name)} needs one value for each image to be a group.")
        cells = tags.to_text(values)
        is_missing = np.array([cell in naming.MISSING for cell in cells])
        self._note("groups", name, is_missing)
        # The order of the groups decides a split, so earlier runs keep theirs.
        if not begun_before_0_3.value or self.part.noun == "column":
            self.found["groups"] = _group_names(cells)
        elif field.kind == "number":
            self.found["groups"] = np.array([0 if x is None else x for x in values])
        else:
            self.found["groups"] = np.array(cells)

    def _owners(self, names: Sequence[str] | None, images: StoredImages, split: str) -> None:
        """Groups that no option has named, from a field or from the images themselves."""
        if not (cells := tags.to_text(self.values[names[0]]) if names else images.owners()):
            return
        # An image whose owner is not known is in a group of its own.
        unknown = f"unknown in {split} of {self.part.origin}"
        groups = _group_names(
            [f"{unknown} {n}" if x in naming.MISSING else x for n, x in enumerate(cells)]
        )
        if self.training is None:  # A small test split may have one patient for each class.
            pairs = set(zip(groups.tolist(), self.found.get("labels", ()), strict=False))
            are_classes = 0 < len(pairs) == len(set(groups)) == len({x for _, x in pairs})
            is_anonymous = not names and len(set(cells) - naming.MISSING) == 1
            self.are_owners_idle = are_classes or is_anonymous
        if not self.are_owners_idle:
            self.found["groups"] = groups

    def _columns(self, names: Sequence[str], lists_are_rows: Any) -> dict[str, Values]:
        """The fields, in which a `box` of two numbers has become `box[0]` and `box[1]`."""
        columns: dict[str, Values] = {}
        for name in names:
            values, field = self.values[name], self.part.fields[name]
            widths = {len(row) for row in values if row is not None} if field.kind == "list" else ()
            is_array = isinstance(values, np.ndarray) or not field.classes
            if len(widths) == 1 and is_array and lists_are_rows(values):
                (width,), own = widths, field.classes or ()
                own = own if len(own) == width else [f"{name}[{i}]" for i in range(width)]
                rows = (
                    values
                    if isinstance(values, np.ndarray)
                    else np.array([[np.nan] * width if x is None else x for x in values])
                )
                columns.update(zip(own, rows.T, strict=True))
            elif field.kind == "list":
                name_of = dict(enumerate(field.classes or ()))
                columns[name] = [
                    [name_of.get(x, x) for x in ([] if row is None else np.ravel(row).tolist())]
                    for row in values
                ]
            else:
                columns[name] = values
        return columns

    def _note(
        self,
        kind: str,
        name: str,
        is_missing: Mask | None,
        is_invalid: Mask | None = None,
        cause: str = "",
        values: Values | None = None,
    ) -> None:
        if is_missing is not None:
            self.is_missing[kind] = is_missing & self.is_missing.get(kind, True)
            self.faults[kind] += [(row, f"{name} is missing") for row in _rows(is_missing)]
        if is_invalid is not None:
            values = self.values[name] if values is None else values
            rows = _rows(is_invalid if is_missing is None else is_invalid & ~is_missing)
            cells = zip(rows, tags.to_text([values[row] for row in rows]), strict=True)
            self.faults[kind] += [(row, f"{name} is {x!r}, which is {cause}") for row, x in cells]

    def _called(self, name: str) -> str:
        return f"The {self.part.noun} {name!r} of {self.part.origin}"


def _rows(mask: Mask) -> list[int]:
    return np.flatnonzero(mask).tolist()


def _floats(values: Values) -> Float64[np.ndarray, " size"]:
    """NaN for whatever is no number."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "buif":
        return values.astype(np.float64)
    return np.array(
        [x if isinstance(x, int | float | np.number) else np.nan for x in values], float
    )


def _has_floats(values: Values) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.kind == "f"
    return any(isinstance(x, float | np.floating) for x in values)


def _is_class(numbers: Float64[np.ndarray, " size"], count: int = MAX_CLASSES) -> Mask:
    return (numbers >= 0) & (numbers < count) & (numbers == np.floor(numbers))


def _group_names(cells: Sequence[str]) -> np.ndarray:
    """One spelling for each group, so that `007` and `7.0` are the same patient.

    This errs on the safe side: merging two groups leaks nothing, but dividing one does.
    """
    names = {x: re.sub(r"^0+(?=\d)|\.0$", "", naming.normalized(x).casefold()) for x in set(cells)}
    # NumPy pads every text to the longest, with four bytes for a character.
    if 4 * (longest := max(map(len, names.values()))) * len(cells) > 2**32:
        raise InputError(f"The groups have names of {longest:,} characters. Choose another field.")
    return np.array([names[cell] for cell in cells])
