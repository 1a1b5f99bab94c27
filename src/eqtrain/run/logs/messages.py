"""Warnings as lines of `log.txt`, which a report reads back."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

WARNING_PREFIX = "Warning: "


@contextlib.contextmanager
def keeping_warnings(lines: list[str]) -> Iterator[None]:
    """Shows warnings as usual, and also adds them to `lines`, for a log that is not yet open."""
    show = warnings.showwarning

    def keep(message: Warning | str, *details: Any, **options: Any) -> None:
        lines.append(f"{WARNING_PREFIX}{message}")
        show(message, *details, **options)

    warnings.showwarning = keep
    try:
        yield
    finally:
        warnings.showwarning = show
