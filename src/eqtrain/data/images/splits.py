"""The splits that data declares for itself: in a field, in its paths, or in lists beside it.

Each is followed or refused. Merging them would train on images that were meant for testing.
"""

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from eqtrain._base.errors import InputError, abridge
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data import naming
from eqtrain.data.formats import contents
from eqtrain.data.images import tags
from eqtrain.data.images.fields import Part, Values, refuse
from eqtrain.data.options import Options

NAMES = "train", "valid", "test"

_FIELD_WORDS = frozenset({"split", "splits", "partition", "subset", "fold", "folds", "kfold"})
_FILLERS = frozenset({"set", "split", "data", "image", "images", "img", "list", "files"})
_PHRASES = {"publictest": "valid", "privatetest": "test", "holdout": "test", "heldout": "test"}
_FOR_TRAINING = "trainval", "trainvalid", "traindev", "restval"
_PARTITIONS = {"0": "train", "1": "valid", "2": "test"}  # As CelebA numbers them.
_OPT_OUT = 'If all are meant for training, set split_column to "".'
_MOST_VALUES = 50


def find(
    part: Part,
    fields: Mapping[str, Values],
    paths: Sequence[str],
    others: Collection[str],
    options: Options,
) -> Shaped[np.ndarray, " size"] | None:
    """The split of each training example, "" where it is missing, or `None` if none is declared.

    `fields` are the `candidates`, and `others` the splits that have parts of their own.
    """
    found = of_fields(part, fields, is_chosen=bool(options.split_column))
    found = found or _of_paths(part.origin, paths, is_nested=bool(others))
    found = found or (None if others else _of_lists(part, paths))
    if not found:
        return None
    # Beside a test split, whatever the training part holds out is for validation.
    inner = set(found) - {""}
    places = {x: "valid" if x != "train" and "test" in others else x for x in inner}
    has_room = len(set(places.values()) - set(others)) == len(inner)
    if not has_room or (begun_before_0_3.value and "valid" in others):
        refuse(
            f"{part.origin} declares the splits {abridge(sorted(inner))}, but other files give "
            f"{abridge(sorted(others))}. Open it alone. {_OPT_OUT}",
            "split_column",
        )
        return None
    return np.array([places.get(x, "") for x in found])


def split_named(text: str) -> str | None:
    """The split that text such as `val`, `Training set` or `train2017` names, if any."""
    words = naming.words(re.sub(r"(?<=\D)\d+$", "", text))
    phrase = "".join(word for word in words if word not in _FILLERS)
    if phrase in _FOR_TRAINING and not begun_before_0_3.value:
        return "train"
    return naming.canonical_split(phrase) or _PHRASES.get(phrase)


def of_folders(names: Collection[str]) -> dict[str, str | None]:
    """The split of each of several folders, such as `holdout`, or `seg_test` beside `seg_train`."""
    family = naming.split_family(sorted(names))
    related = {name: split for split, name in family.items() if len(family) > 1}
    return {name: related.get(name) or split_named(name) for name in names}


# In fields.


def candidates(part: Part, taken: Collection[str], options: Options) -> list[str]:
    """The fields that could declare splits: any of text, and those that are called so."""
    if options.split_column is not None:
        return part.require(options.split_column)
    return [
        name
        for name, (kind, classes, role) in part.fields.items()
        if name not in taken and role is None and kind in ("text", "number")
        if kind == "text" or is_named_so(name) or mention_splits(classes or ())
    ]


def is_named_so(name: str) -> bool:
    return bool(_FIELD_WORDS & set(naming.words(name))) or _flagged_split(name) is not None


def mention_splits(names: Collection[str]) -> bool:
    """Whether the distinct values of a field are a few, and mention different splits."""
    return len(names) <= 10 and len(set(map(_splits_mentioned, names)) - {frozenset()}) > 1


def of_fields(part: Part, fields: Mapping[str, Values], *, is_chosen: bool) -> list[str] | None:
    usable, doubtful = {}, []
    for name, values in fields.items():
        if (classes := part.fields[name].classes) and any(map(split_named, classes)):
            values = list(map(dict(enumerate(classes)).get, values))
        is_certain = is_chosen or naming.simplified(name) == "split"
        if not is_certain and len(set(values)) > _MOST_VALUES:
            continue
        cells = tags.to_text(values)
        split_of = _interpret(name, cells, is_chosen)
        found = set(split_of.values())
        if None in found and (is_chosen or (is_certain and "train" in found)):
            row = next(row for row, cell in enumerate(cells) if split_of[cell] is None)
            refuse(
                f"{part.place(row).capitalize()} of {part.origin} has the split {cells[row]!r}. "
                f"Use train, valid or test, or rename the {part.noun}. {_OPT_OUT}",
                "split_column",
            )
        elif is_chosen and "train" not in found:
            raise InputError(
                f"The {part.noun} {name!r} of {part.origin} leaves nothing to train on."
            )
        elif is_certain and "train" in found:
            return [split_of[cell] or "" for cell in cells]
        elif "train" in found and len(found) > 1 and found <= set(NAMES):
            usable[name] = [split_of[cell] or "" for cell in cells]
        elif len(split_of) > 1 and found != {"train"} and _seems_meant(name, split_of):
            shown = abridge(sorted(x or "empty" for x in split_of), limit=5)
            doubtful.append(f"{name!r} ({shown})")
    if len(set(map(tuple, usable.values()))) == 1:
        return next(iter(usable.values()))
    if usable:
        refuse(
            f"The {part.noun}s {abridge(map(repr, usable))} of {part.origin} declare different "
            f"splits. Choose one with split_column. {_OPT_OUT}",
            "split_column",
        )
    elif doubtful:
        refuse(
            f"{part.origin} seems to declare splits in {abridge(doubtful)}, but not clearly. Give "
            f"split_column a {part.noun} of train, valid and test, or of true and false under a "
            f"name like is_valid. {_OPT_OUT} Numbered folds can also be the group_column.",
            "split_column",
        )
    return None


def _interpret(name: str, cells: Sequence[str], is_chosen: bool) -> dict[str, str | None]:
    """The split that each distinct cell means: "" if it is empty, and `None` if it is unclear."""
    present = set(cells) - naming.MISSING
    meaning = {cell: split_named(cell) for cell in present}
    flagged, truths = _flagged_split(name), {cell: tags.truth(cell) for cell in present}
    if flagged and None not in truths.values():
        # `valid`, or an `is_valid` that holds for most rows, may just mean that a row is sound.
        is_rare = sum(bool(truths.get(cell)) for cell in cells) <= len(cells) / 2
        is_clear = naming.words(name)[0] == "is" and (flagged != "valid" or is_rare)
        if is_chosen or is_clear:
            other = "test" if flagged == "train" else "train"
            meaning = {cell: flagged if truths[cell] else other for cell in present}
    elif is_chosen and "partition" in naming.words(name) and present <= _PARTITIONS.keys():
        meaning = {cell: _PARTITIONS[cell] for cell in present}
    return {cell: meaning.get(cell, "") for cell in set(cells)}


def _flagged_split(name: str) -> str | None:
    """The split whose rows a field like `is_valid` or `is_training_image` marks."""
    return split_named(" ".join(word for word in naming.words(name) if word not in ("is", "in")))


def _splits_mentioned(cell: str) -> frozenset[str]:
    """The splits in a name like `trainval` or `val_seen`. Sentences and paths mention none."""
    words = naming.words(re.sub(r"(?i)^train(?=val|dev)", "train ", cell))
    is_name = len(cell) < 30 and len(words) <= 3 and not re.search(r"[./\\]", cell)
    return frozenset(filter(None, map(split_named, [cell, *words] if is_name else [cell])))


def _seems_meant(name: str, split_of: Mapping[str, str | None]) -> bool:
    """Whether a field that cannot be followed is about splits, unlike one of vehicles."""
    return (
        bool(_FIELD_WORDS & set(naming.words(name)))
        or (_flagged_split(name) is not None and len(split_of) <= 3)
        or len(set(split_of.values()) & set(NAMES)) > 1
        or mention_splits(split_of)
    )


# In paths, and in lists beside the data.


def _of_paths(origin: object, paths: Sequence[str], *, is_nested: bool) -> list[str] | None:
    """Each file's split, if at some depth all lie in folders such as `train` and `val`."""
    parents = sorted({path.rpartition("/")[0] for path in paths if path})
    levels = itertools.zip_longest(*(parent.split("/") for parent in parents), fillvalue="")
    for depth, names in enumerate(level for level in levels if len(set(level)) > 1):
        split_of = of_folders(set(names))
        if len(set(split_of.values()) - {None}) < 2 or (depth and begun_before_0_3.value):
            continue
        if None not in split_of.values() and "train" in split_of.values():
            of_parent = dict(zip(parents, map(split_of.get, names), strict=True))
            return [of_parent.get(path.rpartition("/")[0]) or "train" for path in paths]
        if not is_nested:  # Within one split's folder, `train` and `test` may be classes.
            refuse(
                f"{origin} has images in the folders {abridge(sorted(set(names)))}, of which only "
                "some are splits, or none is for training. Put all images below train, val and "
                f"test, or give a table a column called split. {_OPT_OUT}",
                "split_column",
            )
    return None


def _of_lists(part: Part, paths: Sequence[str]) -> list[str] | None:
    """Each file's split, if files like `test_list.txt` name them. The others are for training."""
    lists = [x for x in part.files_beside() if mentions_split(x.name)]
    if not lists or begun_before_0_3.value:
        return None
    rows: dict[str, list[int]] = {}
    for row, path in enumerate(paths):
        parts = os.path.splitext(path)[0].split("/")  # noqa: PTH122 (faster)
        for start in range(len(parts)):
            rows.setdefault("/".join(parts[start:]), []).append(row)
    found, unclear = [""] * len(paths), []
    for path in lists:
        named = [own for name in _names_in(path) if (own := _longest_end(name, rows))]
        mentioned = {x for word in naming.words(path.stem) if (x := split_named(word))}
        split = split_named(path.stem) or (mentioned.pop() if len(mentioned) == 1 else None)
        is_table = _FIELD_WORDS & set(naming.words(path.stem)) and not split_named(path.stem)
        if split is None or is_table or any(len(own) > 1 for own in named):
            unclear.append(path)
            continue
        for (row,) in named:  # One that is in two lists is kept out of training.
            found[row] = max(found[row], split, key=["", *NAMES].index)
    if set(found) <= {"", "train"} and not unclear:
        return None
    if unclear or ("" in found and "train" in found) or not {"", "train"} & set(found):
        refuse(
            f"{abridge(unclear or lists)} may declare splits of {part.origin}, but it is unclear "
            f"which. Give a table a column called split. {_OPT_OUT}",
            "split_column",
        )
    return [split or "train" for split in found]


def mentions_split(name: str) -> bool:
    return any(word in _FIELD_WORDS or split_named(word) for word in naming.words(name))


def _names_in(path: Path) -> list[str]:
    """The first word of each line, or every text of a JSON file, without any suffix."""
    pattern = (
        r'"([^"]+)"'
        if path.suffix.lower().startswith(".json")
        else r'(?m)^"?(.+?\.\w{3,4}\b|[^\s,;"]+)'
    )
    names = re.findall(pattern, contents.read_text(path))
    return [re.sub(r"\.[A-Za-z]\w{1,4}$", "", name).replace("\\", "/") for name in names]


def _longest_end(name: str, rows: Mapping[str, list[int]]) -> list[int]:
    parts = name.split("/")
    return next((rows[end] for n in range(len(parts)) if (end := "/".join(parts[n:])) in rows), [])
