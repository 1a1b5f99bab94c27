"""Which field is the image, the label, the tags, the target or the group, in every format alike.

An option decides. Otherwise the format's own word does, and then the field's name. What remains
ambiguous is refused. `splits.py` finds the split, which shows in a field's values.
"""

import itertools
import re
from collections.abc import Collection, Sequence

from eqtrain._base.errors import InputError, abridge, suggest
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data import naming
from eqtrain.data.images import splits
from eqtrain.data.images.fields import Part, refuse
from eqtrain.data.options import NeedsOption, Options

Roles = dict[str, list[str]]
"""The fields of each role: "image", "label", "target", "group", "labels" (one-hot), "tags" and
"targets". Three are guesses that the values will settle: "answer" may be a label, a target or tags,
"marks" one-hot labels or tags, and "owner" a group.
"""


def assign(part: Part, options: Options, *, is_test: bool = False) -> Roles:
    """The roles of a part's fields. A test split may lack those that the options name."""
    roles = _named(part, options, is_test)
    taken = set(part.require(options.split_column, is_optional=True)).union(*roles.values())
    if options.infers_annotations:
        roles |= _annotations(part, taken)
    if options.group_column is None and not begun_before_0_3.value:
        roles |= _owner(part, taken.union(*roles.values()))
    column = None if "image_column" in part.unused_options else options.image_column
    roles["image"] = [_image(part, column, taken.union(*roles.values()))]
    # Among the tags that `*` stands for, a field called `train` is the vehicle.
    splitting = {x for x in part.fields if splits.is_named_so(x) and x.casefold() != "train"}
    for role, patterns in options.column_sets.items():
        if any("*" in x for x in patterns):
            own = roles.pop(role, [])
            others = taken.union(*roles.values(), splitting) - set(own)
            roles[role] = _expand(part, patterns, others, is_test)
    if "marks" in roles:
        roles["marks"] = [x for x in roles["marks"] if x not in roles["image"]]
    return {role: names for role, names in roles.items() if names}


def _named(part: Part, options: Options, is_test: bool) -> Roles:
    """The fields that the options name outright."""
    roles = {}
    for role, name in options.columns.items():
        roles[role] = part.require(name, is_optional=is_test)
    for role, names in options.column_sets.items():
        plain = [name for name in names if "*" not in name]
        roles[role] = [x for name in plain for x in part.require(name, is_optional=is_test)]
    for name in itertools.chain(*roles.values()):
        if part.fields[name].kind in ("image", "other"):
            raise InputError(f"{name!r} in {part.origin} is not one value or list per image.")
    return roles


def _expand(
    part: Part, patterns: Sequence[str], taken: Collection[str], is_test: bool
) -> list[str]:
    """The fields that `patterns` match, in which `*` stands for any text."""
    free = [
        x for x, y in part.fields.items() if x not in taken and y.kind not in ("image", "other")
    ]
    names = []
    for pattern in patterns:
        expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
        is_pattern = "*" in pattern and pattern not in part.fields
        found = list(filter(expression.fullmatch, free)) if is_pattern else []
        names += found or part.require(pattern, is_optional=is_test)
    return list(dict.fromkeys(names))


def _image(part: Part, column: str | None, taken: Collection[str]) -> str:
    images = [x for x, y in part.fields.items() if "image" in (y.kind, y.role) and x not in taken]
    if column is not None:
        found = part.require(column, is_optional=part.noun != "column")
        if found and (found[0] in images or part.noun == "column"):
            return found[0]
        raise InputError(
            f"{part.origin} has no images called {column!r}. {suggest(column, images)}"
        )
    names = _named_like(images, naming.IMAGE_WORDS) or images
    if len(names) == 1:
        return names[0]
    if not names and part.noun != "column":
        raise InputError(
            f"{part.origin} has no {part.noun} that holds images. It has: "
            f"{abridge(part.fields) or 'nothing'}. Store the images in it, or open their folder."
        )
    choices = abridge(map(repr, names or [x for x in part.fields if x not in taken]))
    raise NeedsOption(
        f"It is unclear which {part.noun} of {part.origin} has the images. "
        f"Set image_column to one of: {choices}.",
        "image_column",
    )


def _annotations(part: Part, taken: Collection[str]) -> Roles:
    fields = {x: y for x, y in part.fields.items() if x not in taken}
    roles: Roles = {}
    for name, field in fields.items():
        if field.role not in (None, "image", "group", "folder"):
            roles.setdefault(field.role, []).append(name)
    if roles:
        return roles
    free = [x for x, y in fields.items() if y.kind in ("text", "number", "list") and not y.role]
    typed = [x for x in free if (own := fields[x].classes) and not splits.mention_splits(own)]
    # Beside an `x` that is no image, `y` is a coordinate.
    words = naming.LABEL_WORDS - {"y"} if _named_like(free, {"x"}) else naming.LABEL_WORDS
    single = [x for x in free if fields[x].kind != "list"]
    images = [_words(x) for x, field in fields.items() if field.kind == "image"]
    is_old_array = begun_before_0_3.value and part.noun == "array"
    # `set_y` goes with the images `set_x`, and any such name did in the arrays of earlier runs.
    twins = [
        x
        for x in free
        if "y" in _words(x)
        and (is_old_array or ["x" if w == "y" else w for w in _words(x)] in images)
    ]
    tiers = *(_named_like(x, words) for x in (typed, single, free)), twins
    roles["answer"] = next(filter(None, tiers), [x for x in typed if x in single])
    roles["target"] = _named_like(set(single) - set(roles["answer"]), naming.TARGET_WORDS)
    if begun_before_0_3.value and part.noun == "column":
        found = {"label": part.find("label") + part.find("class"), "target": part.find("target")}
        roles = {role: names for role, names in found.items() if len(names) == 1}
    for names in roles.values():
        if len(names) > 1:
            raise NeedsOption(
                f"Several {part.noun}s of {part.origin} could go with the images: "
                f"{abridge(names)}. Choose one with label_column or target_column, or none with "
                "images_only.",
                "label_column",
                "target_column",
                "images_only",
            )
    if not (roles.get("answer") or roles.get("label")):
        roles["label"] = [x for x, field in fields.items() if field.role == "folder"]
    return roles


def _owner(part: Part, taken: Collection[str]) -> Roles:
    free = {x: y for x, y in part.fields.items() if x not in taken and y.kind in ("text", "number")}
    if declared := [name for name, field in free.items() if field.role == "group"]:
        return {"group": declared}
    for kind in naming.OWNERS:
        names = [name for name in free if naming.names_owner(name, kind)]
        if len(names) > 1:
            refuse(
                f"{abridge(map(repr, names))} of {part.origin} could each say whose an image is. "
                'Choose the one to keep on one side with group_column, or none with "".',
                "group_column",
            )
        if names:
            return {"owner": names}
    return {}


def _named_like(names: Collection[str], words: Collection[str]) -> list[str]:
    """The names that are one of `words`, or else those that contain one."""
    exact = [x for x in names if len(own := _words(x)) == 1 and own[0] in words]
    # As parts of a name, as in `centre_y`, these two are coordinates.
    return sorted(exact or [x for x in names if (set(words) - {"x", "y"}) & set(_words(x))])


def _words(name: str) -> list[str]:
    """Those after any slash, and without that of a split: `y` for `data/y_train`."""
    return naming.separate_split(name.rpartition("/")[2])[1]
