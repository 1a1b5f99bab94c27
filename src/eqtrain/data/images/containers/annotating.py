"""Checking the values that go with a container's images, and making columns of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain.data.combining import Subset
from eqtrain.data.images import labelling
from eqtrain.data.options import NeedsOption, Options
from eqtrain.data.source import Source

_MAX_TEXT_BYTES = 2**32
_LABEL_ROLES = ("label", "either")


class Split(NamedTuple):
    records: Source
    values: dict[str, list[Any]]
    """The value of each field that is read, for each record."""

    def select(self, rows: Int[np.ndarray, " subset"]) -> "Split":
        values = {name: [x[row] for row in rows.tolist()] for name, x in self.values.items()}
        return Split(Subset(self.records, rows), values)


def annotate(
    origin: str,
    part: Split,
    roles: Mapping[str, Sequence[str]],
    classes: Sequence[str],
    options: Options,
    *,
    is_test: bool,
) -> tuple[Source, dict[str, labelling.Column]]:
    """The usable records of `part`, and their columns for `labelling.to_annotations`."""
    is_bad, present = np.zeros(len(part.records), bool), {}
    for role, names in roles.items():
        is_missing = np.array([_is_missing(role, part.values[name]) for name in names])
        # The labels of test sets are often withheld, and any split may be unlabelled.
        if is_missing.all() and (is_test or (options.infers_annotations and role != "group")):
            continue
        present[role] = names
        # What an empty cell means for a tag depends on `true_values`, as in a table.
        if role not in ("labels", "tags"):
            for name, faulty in zip(names, is_missing, strict=True):
                is_bad |= _bad_rows(part, role, name, faulty, options)
    if is_bad.all():
        raise InputError(f"No example of {origin} has usable values. Choose other fields.")
    part = part.select(np.flatnonzero(~is_bad)) if is_bad.any() else part
    columns = {}
    for role, names in present.items():
        found = {x: _to_column(f"{x!r} in {origin}", part.values[x], role) for x in names}
        if role in options.column_sets:
            columns[role] = labelling.join(found)
        else:
            named = classes if classes and role in _LABEL_ROLES else None
            columns[role] = found[names[0]]._replace(classes=named)
    return part.records, columns


def _is_missing(role: str, values: Sequence[Any]) -> Bool[np.ndarray, " size"]:
    # Hugging Face and TFDS give an unlabelled example the label -1.
    is_label = role == "label" or (role == "either" and float not in set(map(type, values)))
    gaps = (None, "", -1) if is_label else (None, "")
    return np.array([x in gaps or (isinstance(x, float) and not math.isfinite(x)) for x in values])


def _bad_rows(
    part: Split, role: str, name: str, is_bad: Bool[np.ndarray, " size"], options: Options
) -> Bool[np.ndarray, " size"]:
    """The examples to leave out under `skip_bad_rows`. Without that option, any is an error."""
    fault = "missing, unlabelled or of no class" if role in _LABEL_ROLES else "missing"
    if role in ("target", "targets") and options.target_range:
        low, high = options.target_range
        outside = [isinstance(x, int | float) and not low <= x <= high for x in part.values[name]]
        is_bad, fault = is_bad | outside, f"missing or outside {low:g} to {high:g}"
    if len(rows := np.flatnonzero(is_bad)) > 0:
        examples = abridge(map(part.records.name, rows[:3].tolist()))
        message = f"{name!r} is {fault} for {len(rows):,} of the examples, first {examples}."
        if not options.skip_bad_rows:
            raise NeedsOption(f"{message} Leave them out with skip_bad_rows.", "skip_bad_rows")
        warn(f"{message} They are left out.")
    return is_bad


def _to_column(origin: str, values: list[Any], role: str) -> labelling.Column:
    if any(isinstance(x, list) for x in values) and not _is_matrix(values, role):
        return labelling.Column(origin, np.fromiter(values, object, len(values)))
    # NumPy pads every text to the longest, with four bytes for a character.
    longest = max((len(x) for x in values if isinstance(x, str)), default=0)
    if 4 * longest * len(values) > _MAX_TEXT_BYTES:
        raise InputError(f"{origin} has texts of {longest:,} characters. Choose another field.")
    return labelling.Column(origin, np.array(values))


def _is_matrix(rows: list[Any], role: str) -> bool:
    """Whether `rows` have a number for every class or target, as opposed to listing tags."""
    if not all(isinstance(row, list) and len(row) == len(rows[0]) > 0 for row in rows):
        return False
    items = {item for row in rows for item in row}
    return items <= {0, 1} if role == "tags" else all(isinstance(x, int | float) for x in items)
