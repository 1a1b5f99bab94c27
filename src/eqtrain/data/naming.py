"""Interpreting the names of folders, arrays, columns and classes."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int32

from eqtrain._base.errors import abridge, warn

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "x", "data", "pixel", "pixels"})
LABEL_WORDS = frozenset({"label", "labels", "y", "class", "classes"})
TARGET_WORDS = frozenset({"target", "targets"})
MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "valid"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


def normalized(name: str) -> str:
    """`name` in Unicode's composed form (NFC), so that it compares equal on every system.

    macOS stores `é` as two code points, and under an ASCII locale Python lists it as two escaped
    bytes. Both become the single character.
    """
    if name.isascii():
        return name
    unescaped = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", unescaped)


def simplified(name: str) -> str:
    """`name` without case, spaces, underscores or a final full stop, for loose comparison.

    >>> simplified("Patient_Age."), simplified("patient age")
    ('patientage', 'patientage')
    """
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold()).rstrip(".")


def words(name: str) -> list[str]:
    """The lower-case words of `name`: `["x", "train"]` for `X_train`, `xTrain` or `x/train`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalized(name))
    return re.findall(r"[^\W_]+", spaced.casefold())


def canonical_split(name: str) -> str | None:
    """The split that a word like `val` or `Testing` means: "train", "valid", "test" or `None`."""
    return _SPLITS.get(name.strip().casefold())


def separate_split(name: str) -> tuple[str | None, list[str]]:
    """The split that a name like `x_train` mentions, if any, and its other words."""
    splits = [_SPLITS[word] for word in words(name) if word in _SPLITS]
    return (splits[0] if splits else None), [word for word in words(name) if word not in _SPLITS]


def class_name(cell: str) -> str:
    """The class that a table's cell names."""
    # One empty cell makes pandas write a whole column of integers as 1.0, 2.0, ...
    return re.sub(r"^(-?\d+)\.0$", r"\1", normalized(cell))


def warn_of_alike(origin: object, classes: Iterable[str]) -> None:
    """Warns of classes whose names differ only in case or spacing."""
    names = set(classes)
    spellings = collections.Counter(map(simplified, names))
    if alike := sorted(name for name in names if spellings[simplified(name)] > 1):
        warn(f"These classes of {origin} are spelt almost alike, and stay apart: {abridge(alike)}.")


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct `names` in the order of their labels.

    Whole numbers are sorted by value, so that class "10" comes after "9" and not after "1".
    """
    distinct = sorted(set(names))
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct):
        distinct.sort(key=int)
    return tuple(distinct)


def to_labels(names: Iterable[str], classes: Sequence[str]) -> Int32[np.ndarray, " size"]:
    """The index of each of `names` in `classes`."""
    label_of = {name: label for label, name in enumerate(classes)}
    return np.fromiter((label_of[name] for name in names), np.int32)
