"""Matching stored arrays to those of a pytree, by their paths.

Checkpoints, weights files and published models are all loaded this way. A *manifest* maps the path
of each array to a description of it, such as `{"layers.0.weight": "float32[8,3]"}`.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge


def by_path(named_leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The leaves as a dict. Refuses two leaves with one path, since one would replace the other."""
    named_leaves = list(named_leaves)
    for path, count in collections.Counter(path for path, _ in named_leaves).items():
        if count > 1:
            raise InputError(f"{count} leaves have the path {path!r}. Rename keys that hold dots.")
    return dict(named_leaves)


def manifest(arrays: Mapping[str, Any]) -> dict[str, str]:
    """The type and shape of each array."""
    return {path: trees.describe(array) for path, array in arrays.items()}


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """A line of text for each name whose values differ, or that only one side has."""
    return {
        name: f"{name}: stored {stored.get(name, 'nothing')}, given {given.get(name, 'nothing')}"
        for name in {**stored, **given}
        if name not in stored or name not in given or stored[name] != given[name]
    }


def listing(lines: Iterable[str]) -> str:
    """`lines` as an indented block within a message."""
    return "\n  " + abridge(lines, limit=20, separator="\n  ") + "\n"


def require_same_arrays(
    origin: object,
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    advice: str = "Build it with the settings that it was saved with.",
) -> None:
    """Refuses two manifests that differ, and names each difference."""
    found = differences(stored, given)
    if found:
        lines = listing(found.values())
        raise InputError(f"The arrays in {origin} are not those of the given tree:{lines}{advice}")
