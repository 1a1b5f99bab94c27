"""The paths, shapes and types of stored arrays, by which they are matched on loading."""

import collections
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge


def by_path(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named = list(named)
    for path, count in collections.Counter(path for path, _ in named).items():
        if count > 1:
            raise InputError(f"{count} leaves have the path {path!r}. Rename keys that hold dots.")
    return dict(named)


def manifest(arrays: Mapping[str, Any]) -> dict[str, str]:
    return {path: trees.describe(array) for path, array in arrays.items()}


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}: stored {stored.get(name, 'nothing')}, given {given.get(name, 'nothing')}"
        for name in {**stored, **given}
        if name not in stored or name not in given or stored[name] != given[name]
    ]


def listing(lines: Iterable[str]) -> str:
    return "\n  " + abridge(lines, limit=20, separator="\n  ") + "\n"


def require_same_arrays(where: Path, stored: Mapping[str, str], given: Mapping[str, str]) -> None:
    if found := differences(stored, given):
        raise InputError(
            f"The arrays in {where} are not those of the given tree:{listing(found)}"
            "Build it with the settings that it was saved with."
        )
