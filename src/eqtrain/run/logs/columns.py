"""The names of a log's columns."""

from collections.abc import Collection


def column_order(name: str) -> tuple[bool, list[str]]:
    """Sorts the loss first, and `loss/2` before `loss/10`."""
    return name != "loss", [x.zfill(9) if x.isdecimal() else x for x in name.split("/")]


def numbered_parts(names: Collection[str]) -> dict[str, list[str]]:
    """For each name that has parts such as `loss/0` and `loss/1` beside it, those parts."""
    parts: dict[str, list[str]] = {}
    for name in names:
        whole, _, number = name.rpartition("/")
        if number.isdecimal() and whole in names:
            parts.setdefault(whole, []).append(name)
    return parts
