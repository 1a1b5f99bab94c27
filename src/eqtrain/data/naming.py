"""Interpreting the names of folders, arrays, columns and classes."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence

from eqtrain._base.stored_runs import begun_before_0_3

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "x", "data", "pixel", "pixels"})
LABEL_WORDS = frozenset({"label", "labels", "y", "class", "classes", "cls"})
TARGET_WORDS = frozenset({"target", "targets"})
MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})

# A person has several studies or lesions, so the first kind that data has counts.
OWNERS = (
    r"(patient|subject|person|participant|individual)s?",
    r"groups|(group|case|study|lesion|slide|video) \w+",
)

_IDENTIFIERS = frozenset({"id", "ids", "uid", "no", "nr", "num", "number", "code", "name"})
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


def split_family(names: Sequence[str]) -> dict[str, str]:
    """The name of each split, such as `train` and `val`, or `seg_train` and `seg_test`.

    Names that differ only in the split's word and a trailing number form a family, and the largest
    family is chosen.
    """
    families: dict[tuple[str, ...], dict[str, str]] = {(): {}}
    for name in names:
        split, others = separate_split(re.sub(r"\d+$", "", name))
        if split:
            families.setdefault(tuple(others), {})[split] = name
    return max(families.values(), key=len)


def names_owner(name: str, kind: str = OWNERS[0]) -> bool:
    """Whether a field says whose an image is, as `Patient ID` does and `Patient Age` does not."""
    spaced = re.sub(r"(?i)(?<=[a-z]{4})(id)$", r"_\1", name.rpartition("/")[2])
    first, *others = separate_split(spaced)[1] or [""]
    phrases = first, " ".join([first, *others[:1]])
    return set(others) <= _IDENTIFIERS and any(re.fullmatch(kind, x) for x in phrases)


def class_key(name: str) -> str:
    """What the spellings of one class share. In a symbol, such as `a` or `Co`, case counts."""
    key = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(" .")
    return key if len(key) > 2 and not begun_before_0_3.value else name


def spellings(cells: Iterable[str], *, of_folders: bool = False) -> dict[str, str]:
    """The class that each distinct cell names. Of `Cat` and `cat`, that is the commoner one."""
    counts, usual, found = collections.Counter(cells), {}, {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell.swapcase())):
        # One empty cell makes pandas write a whole column of integers as 1.0, 2.0, ...
        name = normalized(cell) if of_folders else re.sub(r"^(-?\d+)\.0$", r"\1", normalized(cell))
        found[cell] = usual.setdefault(class_key(name), name)
    return found


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct `names` in the order of their labels.

    Whole numbers are sorted by value, so that class "10" comes after "9" and not after "1".
    """
    distinct = sorted(set(names))
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct):
        distinct.sort(key=int)
    return tuple(distinct)
