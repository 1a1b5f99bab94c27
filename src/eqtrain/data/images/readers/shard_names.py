"""Telling from the names of shards which split each belongs to."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain.data import naming
from eqtrain.data.images.fields import refuse
from eqtrain.data.images.readers.shards import partitions_of

T = TypeVar("T")

# A shard's number, and what writers put after it: `-00003-of-00008-9f2c41d07be35a66`.
_NUMBERING = re.compile(r"[-_.]?(\d+)(?:-of-(\d+))?(?:-[0-9a-f]{8}[-.\w]*)?$")


def group_files(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The shards `files` below `root` by split, each in the order of their numbers."""
    families: dict[str, list[Path]] = {}
    for path in sorted(files, key=_in_natural_order):
        folders = [
            part
            for part in path.relative_to(root).parts[:-1]
            if not part.isdigit() and "=" not in part
        ]
        # Writers of partitioned data give their files random names.
        stem = (
            "*" if partitions_of(path.relative_to(root)) else _NUMBERING.sub("", path.stem) or "*"
        )
        families.setdefault("/".join([*folders, stem]), []).append(path)
    splits = choose(root, families)
    for paths in (
        paths for paths in families.values() if any(paths[0] in x for x in splits.values())
    ):
        _require_all_shards(paths)
    return splits


def choose(root: Path, parts: Mapping[str, list[T]]) -> dict[str, list[T]]:
    """Those of the named `parts` that are "train", "valid" and "test". Others get a warning."""
    if len(parts) == 1:  # A lone split is the training data, even if it is called `test`.
        return {"train": next(iter(parts.values()))}
    names: dict[str | None, list[str]] = {}
    for name in parts:
        # The last word decides, since a data set's own name may hold one too: `dev-set-train`.
        splits = filter(None, map(naming.canonical_split, reversed(naming.words(name))))
        names.setdefault(next(splits, None), []).append(name)
    if names.keys() == {None} and len({name.rpartition("/")[0] for name in parts}) == 1:
        warn(f"No part of {root} is named as a split, so all are training data: {abridge(parts)}.")
        return {"train": [item for part in parts.values() for item in part]}
    if len(names.get("train", ())) != 1:
        raise InputError(
            f"{root} has the parts {abridge(parts)}, of which exactly one must be for training. "
            "Open the folder of one data set, or a single file."
        )
    chosen, family = {}, naming.separate_split(names["train"][0])[1]
    for split in "train", "valid", "test":
        found = names.get(split, [])
        if len(found) > 1:  # Of `test` and `test_hard`, the first goes with `train`.
            found = [name for name in found if naming.separate_split(name)[1] == family]
        if len(found) == 1:
            chosen[split] = found[0]
    if others := [name for name in parts if name not in chosen.values()]:
        warn(
            f"Left out the parts {abridge(others)} of {root}, and read {abridge(chosen.values())}."
        )
    return {split: parts[name] for split, name in chosen.items()}


def _in_natural_order(path: Path) -> list[str | int]:
    pieces = re.split(r"([0-9]+)", naming.normalized(path.as_posix()))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _require_all_shards(paths: Sequence[Path]) -> None:
    matches = [_NUMBERING.search(path.stem) for path in paths]
    totals = {int(match[2]) for match in matches if match and match[2]}
    if len(totals) > 1:
        raise InputError(
            f"{paths[0].parent} mixes shards of several versions of one split: "
            f"{abridge(path.name for path in paths)}. Remove the older ones."
        )
    if totals and len(paths) < max(totals):
        refuse(
            f"Only {len(paths):,} of the {max(totals):,} shards that go with {paths[0]} are there. "
            "Download the others. To use only these, take the -of- out of their names."
        )
