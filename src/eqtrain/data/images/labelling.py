"""Turning arrays with one row per image into labels, tags, targets and groups."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Shaped

from eqtrain._base.errors import InputError, abridge
from eqtrain._base.text import decode_value
from eqtrain.data import naming
from eqtrain.data.images import tags
from eqtrain.data.images.classes import with_unseen
from eqtrain.data.options import NeedsOption, Options

MAX_CLASSES = 1_000_000

_NOT_ONE_HOT = "Give each image one class, or read it as tag_columns or target_columns"


class Column(NamedTuple):
    """An array with one row per image. `origin` is what error messages call it."""

    origin: str
    values: Shaped[np.ndarray, "size ..."]
    classes: Sequence[str] | None = None
    """The class names, if the values are labels and the data set provides names."""


def join(columns: Mapping[str, Column]) -> Column:
    """Several columns side by side, whose `classes` are their names.

    An array `box` with two numbers for each image gives `box[0]` and `box[1]`.
    """
    names = []
    for name, (origin, values, classes) in columns.items():
        if values.ndim > 2:
            raise InputError(f"{origin} has the shape {values.shape}, but needs a row per image.")
        if values.ndim == 1:
            names.append(name)
        else:
            has_names = classes is not None and len(classes) == values.shape[1]
            names += (
                classes or () if has_names else [f"{name}[{i}]" for i in range(values.shape[1])]
            )
    origin = " and ".join(column.origin for column in columns.values())
    return Column(origin, np.column_stack([x.values for x in columns.values()]), names)


def require_one_candidate(what: str, names: Sequence[str]) -> None:
    """Refuses to guess which of several `names`, such as "arrays of a.npz", holds the labels."""
    if len(names) > 1:
        raise NeedsOption(
            f"Several {what} could go with the images: {abridge(names)}. "
            "Choose one with label_column or target_column, or none with images_only.",
            "label_column",
            "target_column",
            "images_only",
        )


def to_annotations(
    splits: Mapping[str, Mapping[str, Column]], options: Options
) -> dict[str, dict[str, Any]]:
    """For each split, the `labels`, `classes`, `targets` and `groups` arguments of `ImageSource`.

    `splits` gives each split's columns by role: "label", "target", "group" or "either". The last is
    a column such as `y`, which is a target if it holds floats that are not class numbers, and
    otherwise a label. The roles "labels", "tags" and "targets" take the result of `join`. All
    splits get the same classes.
    """
    either = [columns["either"].values for columns in splits.values() if "either" in columns]
    has_targets = any("target" in columns for columns in splits.values())
    role = "target" if any(map(_is_continuous, either)) and not has_targets else "label"
    annotations: dict[str, dict[str, Any]] = {split: {} for split in splits}
    labels, class_names = {}, {}
    for split, columns in splits.items():
        columns = {role if name == "either" else name: x for name, x in columns.items()}
        if "target" in columns:
            annotations[split]["targets"] = _read_targets(columns["target"], options.target_range)
        if "targets" in columns:
            annotations[split] |= _read_several_targets(columns["targets"], options.target_range)
        if "labels" in columns:
            names, marks = _read_tags(columns["labels"], options)
            columns["label"] = Column(columns["labels"].origin, marks, names)
        if "group" in columns:
            annotations[split]["groups"] = _one_value_per_image(columns["group"])
        # TFDS and Hugging Face mark test sets without labels by -1.
        if "label" in columns and not (split == "test" and np.all(columns["label"].values == -1)):
            labels[split] = _read_labels(columns["label"])
            if columns["label"].classes is not None:
                class_names[split] = tuple(map(str, columns["label"].classes))
    if any(values.dtype.kind == "U" for values in labels.values()):
        names = {split: values.astype(str).tolist() for split, values in labels.items()}
        classes = naming.sort_classes(name for part in names.values() for name in part)
        labels = {split: naming.to_labels(part, classes) for split, part in names.items()}
        tags.warn_if_tags(f"The value of {_label_origin(splits)}", classes)
    else:
        labels, classes = _match_classes(labels, class_names)
    for split, values in labels.items():
        annotations[split] |= {"labels": values, "classes": classes}
    tagged = {x: _read_tags(y["tags"], options) for x, y in splits.items() if "tags" in y}
    for split, (names, marks) in tagged.items():
        annotations[split] |= {"tags": marks, "classes": names}
    return annotations


def _label_origin(splits: Mapping[str, Mapping[str, Column]]) -> str:
    return next(
        x[role].origin for x in splits.values() for role in ("label", "either") if role in x
    )


def _match_classes(
    labels: Mapping[str, np.ndarray], names: Mapping[str, tuple[str, ...]]
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Class numbers that index the same classes, from splits that may each name their own."""
    classes, labels = next(iter(names.values()), ()), dict(labels)
    others = {x: own for x, own in names.items() if own != classes and labels[x].max() < len(own)}
    shown = [own[label] for x, own in others.items() for label in np.unique(labels[x])]
    classes = with_unseen(classes, shown)
    position = {name: i for i, name in enumerate(classes)}
    for split, own in others.items():
        labels[split] = np.array([position.get(name, -1) for name in own], np.int32)[labels[split]]
    count = 1 + max((values.max() for values in labels.values()), default=0)
    return labels, classes if len(classes) >= count else tuple(map(str, range(count)))


def _read_tags(
    column: Column, options: Options
) -> tuple[tuple[str, ...], Bool[np.ndarray, "size classes"]]:
    names = tuple(column.classes or ())
    if column.values.dtype == bool:
        return names, column.values
    cells = [tags.to_text(values) for values in column.values.T]
    if tags.are_lists(cells, options):
        return tags.read_lists(f"The value of {column.origin}", cells[0], options.tag_separator)
    marks = tags.read_marks(cells, options.true_values)
    fix = "Set true_values to all that mean yes"
    _refuse_rows(column, marks.min(1) < 0, "is neither yes nor no", fix, "true_values")
    return names, marks > 0


def _read_several_targets(column: Column, allowed: tuple[float, float] | None) -> dict[str, Any]:
    names = tuple(column.classes or ())
    targets = [
        _read_targets(Column(f"the target {name!r}", values), allowed)
        for name, values in zip(names, column.values.T, strict=True)
    ]
    return {"targets": np.stack(targets, 1), "target_names": names}


def _is_continuous(values: np.ndarray) -> bool:
    return (
        values.dtype.kind == "f"
        and values.size == len(values)
        and not _is_class_number(values).all()
    )


def _is_class_number(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values < MAX_CLASSES) & (values == np.floor(values))


def _one_value_per_image(column: Column) -> Shaped[np.ndarray, " size"]:
    """The column as a flat array of numbers or of text."""
    origin, values, _ = column
    if values.size != len(values):
        raise InputError(
            f"{origin} has the shape {values.shape}, but needs one value per image. Several "
            "numbers are read with target_columns."
        )
    values = values.reshape(-1)
    if values.dtype.kind in "SOT":  # Bytes, Python objects, or strings of variable length.
        texts = [decode_value(x) if isinstance(x, bytes) else x for x in values.tolist()]
        _refuse_rows(column, np.array([x is None for x in texts]), "is missing", "Fill them in")
        return np.array(texts, str)
    if values.dtype.kind not in "buifU":
        raise InputError(f"{origin} holds {values.dtype}, which is neither numbers nor text.")
    return values


def _read_labels(column: Column) -> Shaped[np.ndarray, " size"]:
    """Class numbers or class names. One-hot rows become class numbers."""
    values = column.values
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "buif":
        is_one_hot = ((values == 1).sum(1) == 1) & ((values != 0).sum(1) == 1)
        _refuse_rows(
            column, ~is_one_hot, "is not one-hot", _NOT_ONE_HOT, "tag_columns", "target_columns"
        )
        return values.argmax(1).astype(np.int32)
    values = _one_value_per_image(column)
    if values.dtype.kind == "U":
        return values
    _refuse_rows(
        column,
        ~_is_class_number(values.astype(np.float64)),
        "is no class number",
        "Number the classes from 0, or read the array as target_column",
        "target_column",
    )
    return values.astype(np.int32)


def _read_targets(
    column: Column, allowed: tuple[float, float] | None
) -> Float32[np.ndarray, " size"]:
    values = _one_value_per_image(column)
    if values.dtype.kind == "U":
        raise NeedsOption(
            f"{column.origin} holds text, not targets. Read it as label_column.", "label_column"
        )
    with np.errstate(over="ignore"):
        targets = values.astype(np.float32)
    _refuse_rows(column, ~np.isfinite(targets), "is not finite", "Mend or remove those examples")
    if allowed is not None:
        outside = (values < allowed[0]) | (values > allowed[1])
        _refuse_rows(column, outside, f"is outside {allowed[0]:g} to {allowed[1]:g}", "Mend them")
    return targets


def _refuse_rows(
    column: Column, is_bad: Bool[np.ndarray, " size"], fault: str, fix: str, *options: str
) -> None:
    """Raises an error that lists the first bad rows, if any. `fix` names the `options`."""
    rows = np.flatnonzero(is_bad)
    if len(rows) > 0:
        shown = abridge((f"{row} ({column.values[row]})" for row in rows[:5]), limit=5)
        message = (
            f"The value of {column.origin} {fault} for {len(rows):,} of the images, "
            f"first at the index {shown}. {fix}."
        )
        raise NeedsOption(message, *options) if options else InputError(message)
