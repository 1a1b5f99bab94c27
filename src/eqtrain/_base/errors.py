"""The exceptions that eqtrain raises on purpose. Each message names a culprit and a fix."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


class EqtrainError(Exception):
    """A problem that the user can mend. The command line prints it without a traceback."""


class InputError(EqtrainError, ValueError):
    """An argument, a configuration or a file is not what it has to be."""


class StorageError(EqtrainError, OSError):
    """A file could not be written, for example because the disk is full."""


class EqtrainWarning(UserWarning):
    """Training goes on, but probably not as intended."""


def warn(message: str) -> None:
    warnings.warn(message, EqtrainWarning, stacklevel=2)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {abridge(known, limit=20)}."


def abridge(items: Iterable[object], *, limit: int = 8, separator: str = ", ") -> str:
    """Joins the first few items, and counts the rest."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words[limit:] = [f"and {len(words) - limit:,} more"]
    return separator.join(words)


def require_at_least(minimum: float, **values: float | None) -> None:
    """Refuses, by its name, any value below `minimum`. `None` passes; NaN does not."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, but is {value}.")


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        checkout = Path(__file__).parents[3]
        where = checkout if (checkout / "pyproject.toml").exists() else "<eqtrain's checkout>"
        raise EqtrainError(
            f'This needs {error.name}, which is not installed: pip install -e "{where}[{extra}]"'
        ) from error
