"""What the names of folders, arrays, columns and classes say."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int32

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "x", "data", "pixel", "pixels"})
LABEL_WORDS = frozenset({"label", "labels", "y", "class", "classes"})
TARGET_WORDS = frozenset({"target", "targets"})

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "valid"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


def composed(name: str) -> str:
    """One spelling of a name, whatever the system and its locale.

    macOS stores `é` as two code points, and an ASCII locale lists it as two escaped bytes.
    """
    if name.isascii():
        return name
    unescaped = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", unescaped)


def gist(name: str) -> str:
    """What is left of `name` without its case, width, spacing and full stop."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold()).rstrip(".")


def words(name: str) -> list[str]:
    """`["x", "train"]` for `X_train`, `xTrain` or `x/train`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", composed(name))
    return re.findall(r"[^\W_]+", spaced.casefold())


def split_called(name: str) -> str | None:
    """`"train"`, `"valid"` or `"test"`, if `name` is a word for one of them."""
    return _SPLITS.get(name.strip().casefold())


def separate_split(name: str) -> tuple[str | None, list[str]]:
    """The split that a name like `x_train` mentions, if any, and its other words."""
    splits = [split for word in words(name) if (split := split_called(word))]
    return (splits[0] if splits else None), [w for w in words(name) if not split_called(w)]


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct `names`: by value if all are whole numbers, so that class "10" is label 10."""
    distinct = sorted(set(names))
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct):
        distinct.sort(key=int)
    return tuple(distinct)


def to_labels(names: Iterable[str], classes: Sequence[str]) -> Int32[np.ndarray, " size"]:
    label_of = {name: label for label, name in enumerate(classes)}
    return np.fromiter((label_of[name] for name in names), np.int32)
