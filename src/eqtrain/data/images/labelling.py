"""Making labels, targets and groups of arrays that have one row per image."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Shaped

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import naming
from eqtrain.data.errors import NeedsOption
from eqtrain.data.images.options import Options

MAX_CLASSES = 1_000_000


class Column(NamedTuple):
    origin: str
    values: Shaped[np.ndarray, "size ..."]
    classes: Sequence[str] | None = None
    """What the values are called, if they are labels and the data says."""


def interpret(
    splits: Mapping[str, Mapping[str, Column]], options: Options
) -> dict[str, dict[str, Any]]:
    """From each split's columns by role, the arguments of its `ImageSource`.

    The role `"either"` is a target if it holds one fraction per image, and otherwise a label.
    """
    either = [columns["either"].values for columns in splits.values() if "either" in columns]
    has_targets = any("target" in columns for columns in splits.values())
    role = "target" if any(map(_is_continuous, either)) and not has_targets else "label"
    known: dict[str, dict[str, Any]] = {split: {} for split in splits}
    labels, given = {}, None
    for split, columns in splits.items():
        columns = {role if name == "either" else name: x for name, x in columns.items()}
        if "target" in columns:
            known[split]["targets"] = _targets(columns["target"], options.target_range)
        if "group" in columns:
            known[split]["groups"] = _vector(columns["group"])
        # TFDS and Hugging Face mark test sets without labels by -1.
        if "label" in columns and not (split == "test" and np.all(columns["label"].values == -1)):
            labels[split] = _labels(columns["label"])
            given = columns["label"].classes if given is None else given
    if any(values.dtype.kind == "U" for values in labels.values()):
        names = {split: values.astype(str).tolist() for split, values in labels.items()}
        classes = naming.sort_classes(name for part in names.values() for name in part)
        labels = {split: naming.to_labels(part, classes) for split, part in names.items()}
    else:
        count = 1 + max((values.max() for values in labels.values()), default=0)
        classes = tuple(map(str, range(count) if given is None or len(given) < count else given))
    for split, values in labels.items():
        known[split] |= {"labels": values, "classes": classes}
    return known


def _is_continuous(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and values.size == len(values) and not _is_label(values).all()


def _is_label(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values < MAX_CLASSES) & (values == np.floor(values))


def _vector(column: Column) -> Shaped[np.ndarray, " size"]:
    origin, values, _ = column
    if values.size != len(values):
        raise InputError(f"{origin} has the shape {values.shape}, but needs one value per image.")
    values = values.reshape(-1)
    if values.dtype.kind in "SOT":
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in values.tolist()]
        _refuse(column, np.array([x is None for x in texts]), "is missing", "Fill them in")
        return np.array(texts, str)
    if values.dtype.kind not in "buifU":
        raise InputError(f"{origin} holds {values.dtype}, which is neither numbers nor text.")
    return values


def _labels(column: Column) -> Shaped[np.ndarray, " size"]:
    """Integers as they are, one-hot rows as their index, and text as text."""
    values = column.values
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "buif":
        is_one_hot = ((values == 1).sum(1) == 1) & ((values != 0).sum(1) == 1)
        _refuse(column, ~is_one_hot, "is not one-hot", "Give each image one class")
        return values.argmax(1).astype(np.int32)
    values = _vector(column)
    if values.dtype.kind == "U":
        return values
    fix = "Number the classes from 0, or read the array as target_column"
    _refuse(
        column, ~_is_label(values.astype(np.float64)), "is no class number", fix, "target_column"
    )
    return values.astype(np.int32)


def _targets(column: Column, allowed: tuple[float, float] | None) -> Float32[np.ndarray, " size"]:
    values = _vector(column)
    if values.dtype.kind == "U":
        raise NeedsOption(
            f"{column.origin} holds text, not targets. Read it as label_column.", "label_column"
        )
    with np.errstate(over="ignore"):
        targets = values.astype(np.float32)
    _refuse(column, ~np.isfinite(targets), "is not finite", "Mend or remove those examples")
    if allowed is not None:
        outside = (values < allowed[0]) | (values > allowed[1])
        _refuse(column, outside, f"is outside {allowed[0]:g} to {allowed[1]:g}", "Mend them")
    return targets


def _refuse(
    column: Column, is_bad: Bool[np.ndarray, " size"], fault: str, fix: str, *options: str
) -> None:
    """Raises an error that lists the first bad rows, if any. `options` are those that `fix` names."""
    rows = np.flatnonzero(is_bad)
    if len(rows) > 0:
        shown = abridge((f"{row} ({column.values[row]})" for row in rows[:5]), limit=5)
        message = (
            f"The value of {column.origin} {fault} for {len(rows):,} of the images, "
            f"first at the index {shown}. {fix}."
        )
        raise NeedsOption(message, *options) if options else InputError(message)
