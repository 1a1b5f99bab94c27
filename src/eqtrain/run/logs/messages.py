"""Warnings as lines of `log.txt`, which a report reads back."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

WARNING_PREFIX = "Warning: "


@contextlib.contextmanager
def recording_warnings(
    record: Callable[[str], None],
    *,
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Iterator[None]:
    """Gives `record` a line for each warning, which is then shown as usual within `around()`."""
    # This hook sees what passes the user's filters, from any library and thread. `catch_warnings`
    # would hold the warnings back until its end, and make Python repeat those that it has shown.
    show = warnings.showwarning

    def record_and_show(message: Warning | str, *details: Any, **options: Any) -> None:
        record(f"{WARNING_PREFIX}{message}")
        with around():
            show(message, *details, **options)

    warnings.showwarning = record_and_show
    try:
        yield
    finally:
        warnings.showwarning = show
