"""Combining a dataclass's defaults with the values from a file.

The result is a *draft*: an instance whose `__post_init__` has not run. It cannot be validated yet,
because flags may still fill in or correct its values.
"""

import dataclasses
import difflib
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from eqtrain._base.errors import InputError, suggest
from eqtrain.config.plain import conform, field_types


@dataclasses.dataclass(frozen=True)
class Drafter:
    root: Any
    """The outermost dataclass. Any of its options, at any depth, may be suggested for a typo."""
    missing: Any
    """The placeholder for a field that has no value yet."""
    drafts: list[Any] = dataclasses.field(default_factory=list)

    def draft(self, cls: Any, default: Any, values: Any, prefix: str = "") -> Any:
        """A draft with these `values`. The rest come from `default`, or else from `cls`."""
        if not isinstance(values, Mapping | None):
            raise InputError(f"{prefix[:-1]} is a group of options, but is given as {values!r}.")
        values = _nested(values or {})
        hints = field_types(cls)
        for key in values:
            if key not in hints:
                raise InputError(
                    f"there is no option {prefix + key!r}. {self._suggest_option(prefix, key)}"
                )
        draft = object.__new__(cls)
        self.drafts.append(draft)
        for field in (field for field in dataclasses.fields(cls) if field.init):
            name, hint = field.name, hints[field.name]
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

    def finish(self, config: Any) -> Any:
        """Replaces each draft in `config` with a real instance, whose `__post_init__` has run."""
        if not dataclasses.is_dataclass(config) or isinstance(config, type):
            return config
        values = {name: self.finish(getattr(config, name)) for name in field_types(type(config))}
        absent = [name for name, value in values.items() if value is self.missing]
        if absent:
            raise InputError(f"The configuration lacks {absent[0]!r}, which has no default.")
        if any(config is draft for draft in self.drafts):
            return type(config)(**values)
        for name, value in values.items():
            object.__setattr__(config, name, value)
        return config

    def _default(self, field: dataclasses.Field[Any]) -> Any:
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return self.missing if field.default is dataclasses.MISSING else field.default

    def _suggest_option(self, prefix: str, key: str) -> str:
        """Suggests the option with the most similar name, even if it is in another group."""
        paths = list(_paths(self.root, ""))
        by_name = {path.rpartition(".")[2]: path for path in paths}
        if close := difflib.get_close_matches(key, by_name, n=1):
            own = prefix + close[0]
            return f"Did you mean {own if own in paths else by_name[close[0]]!r}?"
        return suggest(prefix + key, paths)


def _nested(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Accepts keys that are spelt like flags: `optimizer.learning-rate` moves into its group."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        name, _, rest = str(key).replace("-", "_").partition(".")
        value = {rest: value} if rest else value
        if name in nested:
            old = nested[name]
            if not (isinstance(old, dict) and isinstance(value, dict)) or old.keys() & value.keys():
                raise InputError(f"{key!r} is set twice. Keep one.")
            value = old | value
        nested[name] = value
    return nested


def _group(hint: Any) -> Any:
    """The dataclass `Group` if `hint` is `Group` or `Group | None`, and otherwise `None`."""
    options = set(typing.get_args(hint))
    if len(options) == 2 and type(None) in options:
        (hint,) = options - {type(None)}
    return hint if dataclasses.is_dataclass(hint) else None


def _paths(cls: Any, prefix: str) -> Iterator[str]:
    for name, hint in field_types(cls).items():
        yield prefix + name
        if group := _group(hint):
            yield from _paths(group, f"{prefix}{name}.")
