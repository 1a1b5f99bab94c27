"""Laying a file's values over a dataclass's defaults.

The result is a draft: an instance that skipped `__post_init__`, since flags may yet complete it.
"""

import dataclasses
import difflib
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from eqtrain._base.errors import InputError, suggest
from eqtrain.run.config.plain import conform, field_types


@dataclasses.dataclass(frozen=True)
class Drafter:
    root: Any
    """The outermost dataclass, all of whose options are offered for a misspelt key."""
    missing: Any
    """What stands in a field that has no value yet."""

    def draft(self, cls: Any, default: Any, values: Any, prefix: str = "") -> Any:
        """`default`, or without one the defaults of `cls`, with `values` in their places."""
        if not isinstance(values, Mapping | None):
            raise InputError(f"{prefix[:-1]} is a group of options, but is given as {values!r}.")
        values = {str(key).replace("-", "_"): value for key, value in (values or {}).items()}
        hints = field_types(cls)
        for key in values:
            if key not in hints:
                raise InputError(f"there is no option {prefix + key!r}. {self._offer(prefix, key)}")
        draft = object.__new__(cls)
        for field in dataclasses.fields(cls):
            name, hint = field.name, hints.get(field.name)
            value = self._default(field) if default is None else getattr(default, name)
            group = _group(hint)
            if group is not None and (hint is group or values.get(name) is not None):
                inner = None if value is self.missing else value
                value = self.draft(
                    type(inner) if inner else group, inner, values.get(name), f"{prefix}{name}."
                )
            elif name in values:
                value = conform(values[name], hint, prefix + name)
            object.__setattr__(draft, name, value)
        return draft

    def _default(self, field: dataclasses.Field[Any]) -> Any:
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return self.missing if field.default is dataclasses.MISSING else field.default

    def _offer(self, prefix: str, key: str) -> str:
        """The nearest option by its last word, so that one in another group is found too."""
        paths = list(_paths(self.root, ""))
        by_name = {path.rpartition(".")[2]: path for path in paths}
        if close := difflib.get_close_matches(key, by_name, n=1):
            own = prefix + close[0]
            return f"Did you mean {own if own in paths else by_name[close[0]]!r}?"
        return suggest(prefix + key, paths)


def finish(draft: Any) -> Any:
    """Builds a draft properly, so that every `__post_init__` has its say."""
    if not dataclasses.is_dataclass(draft) or isinstance(draft, type):
        return draft
    values = {name: finish(getattr(draft, name)) for name in field_types(type(draft))}
    if absent := [name for name, value in values.items() if value is dataclasses.MISSING]:
        raise InputError(f"The configuration lacks {absent[0]!r}, which has no default.")
    return type(draft)(**values)


def _group(hint: Any) -> Any:
    """The dataclass that `hint` names, alone or as an optional."""
    options = set(typing.get_args(hint))
    if len(options) == 2 and type(None) in options:
        (hint,) = options - {type(None)}
    return hint if dataclasses.is_dataclass(hint) else None


def _paths(cls: Any, prefix: str) -> Iterator[str]:
    for name, hint in field_types(cls).items():
        yield prefix + name
        if group := _group(hint):
            yield from _paths(group, f"{prefix}{name}.")
