"""Turning arrays with one row per image into labels, targets and groups."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Shaped

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import naming
from eqtrain.data.options import NeedsOption, Options

MAX_CLASSES = 1_000_000


class Column(NamedTuple):
    """An array with one row per image. `origin` is what error messages call it."""

    origin: str
    values: Shaped[np.ndarray, "size ..."]
    classes: Sequence[str] | None = None
    """The class names, if the values are labels and the data set provides names."""


def to_annotations(
    splits: Mapping[str, Mapping[str, Column]], options: Options
) -> dict[str, dict[str, Any]]:
    """For each split, the `labels`, `classes`, `targets` and `groups` arguments of `ImageSource`.

    `splits` gives each split's columns by role: "label", "target", "group" or "either". The last is
    a column such as `y`, which is a target if it holds floats that are not class numbers, and
    otherwise a label. All splits get the same classes.
    """
    either = [columns["either"].values for columns in splits.values() if "either" in columns]
    has_targets = any("target" in columns for columns in splits.values())
    role = "target" if any(map(_is_continuous, either)) and not has_targets else "label"
    annotations: dict[str, dict[str, Any]] = {split: {} for split in splits}
    labels, class_names = {}, None
    for split, columns in splits.items():
        columns = {role if name == "either" else name: x for name, x in columns.items()}
        if "target" in columns:
            annotations[split]["targets"] = _read_targets(columns["target"], options.target_range)
        if "group" in columns:
            annotations[split]["groups"] = _one_value_per_image(columns["group"])
        # TFDS and Hugging Face mark test sets without labels by -1.
        if "label" in columns and not (split == "test" and np.all(columns["label"].values == -1)):
            labels[split] = _read_labels(columns["label"])
            class_names = columns["label"].classes if class_names is None else class_names
    if any(values.dtype.kind == "U" for values in labels.values()):
        names = {split: values.astype(str).tolist() for split, values in labels.items()}
        classes = naming.sort_classes(name for part in names.values() for name in part)
        labels = {split: naming.to_labels(part, classes) for split, part in names.items()}
    else:
        count = 1 + max((values.max() for values in labels.values()), default=0)
        if class_names is None or len(class_names) < count:
            class_names = range(count)
        classes = tuple(map(str, class_names))
    for split, values in labels.items():
        annotations[split] |= {"labels": values, "classes": classes}
    return annotations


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
        raise InputError(f"{origin} has the shape {values.shape}, but needs one value per image.")
    values = values.reshape(-1)
    if values.dtype.kind in "SOT":  # Bytes, Python objects, or strings of variable length.
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in values.tolist()]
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
        _refuse_rows(column, ~is_one_hot, "is not one-hot", "Give each image one class")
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
