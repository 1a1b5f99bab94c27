"""The values of options: to and from plain data, such as YAML holds, and durations as steps."""

import dataclasses
import enum
import functools
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Union

from eqtrain._base.errors import InputError, suggest
from eqtrain._base.paths import as_path

COLLECTIONS = {tuple: tuple, list: list, set: set, frozenset: frozenset, Sequence: tuple}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) *(ep|epochs?)|(\d+) *(steps?)?")

ASKED = "_asked"
"""The field in which a configuration remembers which options the user has set."""


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A number or truth value from a YAML file, together with how it was written.

    The field that receives it decides which counts: for a `str`, `007` and `off` stay text. One in
    quotes is text wherever text will do.
    """

    value: bool | int | float
    text: str
    is_quoted: bool = False

    def __repr__(self) -> str:
        return self.text


def parsed_values(data: Any) -> Any:
    """`data` with every `Scalar` replaced by its number or truth value."""
    if isinstance(data, dict):
        return {parsed_values(key): parsed_values(item) for key, item in data.items()}
    if isinstance(data, list):
        return [parsed_values(item) for item in data]
    if isinstance(data, Scalar):
        return data.text if data.is_quoted else data.value
    return data


def options_of(config: Any) -> list[dataclasses.Field[Any]]:
    """The fields of a dataclass that can be set, and that are stored."""
    return [field for field in dataclasses.fields(config) if field.init and field.name != ASKED]


def to_plain(value: Any) -> Any:
    """`value` as data that YAML and JSON can hold. Paths become absolute."""
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        unstored = getattr(value, "launch_only", ())
        names = [field.name for field in options_of(value) if field.name not in unstored]
        return {name: to_plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {
            key if type(key) is int else str(key): to_plain(item) for key, item in value.items()
        }
    if isinstance(value, set | frozenset):
        return sorted(map(to_plain, value), key=str)
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return str(as_path(value).absolute())
    if value is None or type(value) in (bool, int, float, str):
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    # The text of a function or a bare object holds its address, which differs from run to run.
    text = getattr(value, "__qualname__", None) or str(value)
    return type(value).__qualname__ if " at 0x" in text else text


@functools.cache
def field_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in options_of(cls)}


def recipe_of(cls: Any) -> str | None:
    """The class attribute `recipe` of a configuration. A *field* of that name does not count."""
    is_field = dataclasses.is_dataclass(cls) and any(
        f.name == "recipe" for f in dataclasses.fields(cls)
    )
    return None if is_field else getattr(cls, "recipe", None)


def check_fields(config: Any) -> None:
    """Checks each field of a frozen dataclass against its annotation, using `conform`."""
    for name, hint in field_types(type(config)).items():
        object.__setattr__(config, name, conform(getattr(config, name), hint, name))


def conform(value: Any, hint: Any, name: str) -> Any:
    """`value` as the type `hint`: a path from text, a tuple from a list, a float from 1."""
    origin: Any = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin in (Union, types.UnionType):
        return _conform_to_any(value, hint, name)
    if isinstance(value, Scalar):
        is_text = origin in (str, Path) or (origin is Literal and value.text in arguments)
        if value.is_quoted and origin not in (bool, int, float):
            is_text = not (origin is Literal and value.value in arguments) or is_text
        return conform(value.text if is_text else value.value, hint, name)
    if origin is Literal and value not in arguments:
        raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), map(str, arguments))}")
    if origin in (int, float):
        if _is_number(value) and (origin is float or value % 1 == 0):
            return origin(value)
    elif origin is Path and isinstance(value, str | os.PathLike):
        return as_path(value)
    elif origin in COLLECTIONS and isinstance(value, tuple | list | set | frozenset):
        has_one_item_type = origin is not tuple or not arguments or arguments[-1] is ...
        hints = (
            [arguments[0] if arguments else Any] * len(value) if has_one_item_type else arguments
        )
        if len(hints) == len(value):
            return COLLECTIONS[origin](
                conform(x, kind, name) for x, kind in zip(value, hints, strict=True)
            )
    elif origin in (dict, Mapping) and isinstance(value, Mapping):
        keys, items = arguments or (Any, Any)
        return {conform(k, keys, name): conform(v, items, f"{name}.{k}") for k, v in value.items()}
    elif isinstance(origin, enum.EnumMeta) and not isinstance(value, origin):
        return _enum_member(origin, value, name)
    elif dataclasses.is_dataclass(origin) and isinstance(value, Mapping):
        return _dataclass_from(origin, value, name)
    elif origin is Any or not isinstance(origin, type) or isinstance(value, origin):
        return parsed_values(value)
    raise _mismatch(value, hint, name)


def _conform_to_any(value: Any, union: Any, name: str) -> Any:
    """Tries the value's own type first. For a number text comes last, as any passes as text."""
    own, errors = type(parsed_values(value)), []

    def rank(option: Any) -> tuple[bool, bool]:
        return option is not own, (option in (str, Path)) != (own is str)

    for option in sorted(typing.get_args(union), key=rank):
        try:
            return conform(value, option, name)
        except InputError as error:
            if option is not type(None):
                errors.append(error)
    raise errors[0] if len(errors) == 1 else _mismatch(value, union, name)


def _enum_member(kind: Any, value: Any, name: str) -> enum.Enum:
    for member in kind:
        if value in (member.name, member.value):
            return member
    raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), kind.__members__)}")


def _dataclass_from(cls: Any, values: Mapping[Any, Any], name: str) -> Any:
    """Builds a dataclass that sits in a list or a union, and so has no default to start from."""
    hints = field_types(cls)
    fields = {k: conform(v, hints.get(k, Any), f"{name}.{k}") for k, v in values.items()}
    try:
        return cls(**fields)
    except TypeError as error:
        raise InputError(f"{name} is no {cls.__name__}: {error}.") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _mismatch(value: Any, hint: Any, name: str) -> InputError:
    expected = hint.__name__ if type(hint) is type else str(hint).replace("typing.", "")
    return InputError(f"{name} must be of the type {expected}, but is {value!r}.")


def in_steps(name: str, duration: int | str | None, steps_per_epoch: int | None) -> int | None:
    """The duration in steps, rounded, but never from above 0 down to 0. Errors call it `name`.

    >>> in_steps("warmup", "2.5ep", 100), in_steps("warmup", 7, None)
    (250, 7)
    """
    if duration is None:
        return None
    if isinstance(duration, int) and duration < 0:
        raise InputError(f"{name} must be at least 0, but is {duration}.")
    match = _DURATION.fullmatch(str(duration).strip())
    if not match:
        raise InputError(f"{name} is {duration!r}. Give steps, as 100, or epochs, as 5ep.")
    if match[3] is not None:
        return int(match[3])
    if steps_per_epoch is None:
        raise InputError(
            f"{name} is given in epochs, which needs a Loader's steps_per_epoch. Give it in steps."
        )
    epochs = float(match[1])
    return max(round(epochs * steps_per_epoch), int(epochs > 0))
