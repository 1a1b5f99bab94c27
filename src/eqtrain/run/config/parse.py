"""A configuration from its defaults, then a file, then flags."""

import argparse
import dataclasses
import difflib
import os
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from eqtrain._base.errors import InputError, suggest
from eqtrain.run import folder
from eqtrain.run.config.plain import conform, field_types
from eqtrain.run.config.yaml_file import read_yaml

T = TypeVar("T")


def parse_config(
    cls: type[T],
    args: Sequence[str] | None = None,
    *,
    default: T | None = None,
    presets: Mapping[str, T] | None = None,
    prog: str | None = None,
) -> T:
    """Parses the command line into the dataclass `cls`. A field's docstring is its help.

    Later sources win: the defaults, `--preset NAME`, `--config FILE` (YAML), the flags.
    Bad input prints one message, and exits with status 2.

    >>> @dataclasses.dataclass(frozen=True)
    ... class Config:
    ...     width: int = 32
    >>> parse_config(Config, ["--width", "64"])
    Config(width=64)
    """
    import tyro

    args = list(sys.argv[1:] if args is None else args)
    early = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    early.add_argument("--config", type=Path)
    if presets:
        early.add_argument("--preset", choices=list(presets))
    chosen, _ = early.parse_known_args(args)
    if presets and chosen.preset:
        default = presets[chosen.preset]

    def option(hint: Any, help: str) -> Any:
        return Annotated[hint | None, tyro.conf.arg(help=help)]

    fields = [("config", option(Path, "A YAML file of these options, or a run folder."), None)]
    if presets:
        names: Any = Literal[tuple(presets)]  # pyright: ignore[reportInvalidTypeForm]
        fields.append(("preset", option(names, "Start from these named settings."), None))
    try:
        values = _read(chosen.config) if chosen.config else {}
        draft = _draft(cls, default, values, chosen.config, tyro.MISSING)
        own = Annotated[cls, tyro.conf.arg(name="")]
        fields.append(("own", own, dataclasses.field(default_factory=lambda: draft)))
        command = dataclasses.make_dataclass("Command", fields)
        parsed = tyro.cli(command, args=args, prog=prog, description=cls.__doc__)
        return _finish(parsed.own)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def load_config(cls: type[T], path: str | os.PathLike[str]) -> T:
    """The dataclass `cls` from a YAML file, or from the `metadata` stored in a run folder."""
    return _finish(_draft(cls, None, _read(Path(path)), Path(path), dataclasses.MISSING))


def _read(path: Path) -> Mapping[Any, Any]:
    values = folder.read_config(path) if path.is_dir() else read_yaml(path)
    return values.get("config") or values["fit"] if folder.FORMAT_KEY in values else values


def _draft(
    cls: Any, default: Any, values: Mapping[Any, Any], file: Path | None, missing: Any
) -> Any:
    """An instance with `values` in it. It is not yet checked, because flags may still mend it."""

    def fill(cls: Any, default: Any, values: Any, prefix: str) -> Any:
        if not isinstance(values, Mapping | None):
            raise InputError(f"{prefix[:-1]} is a group of options, but is given as {values!r}.")
        values = {str(key).replace("-", "_"): value for key, value in (values or {}).items()}
        hints = field_types(cls)
        if unknown := [key for key in values if key not in hints]:
            raise InputError(
                f"there is no option {prefix + unknown[0]!r}. " + nearest(prefix, unknown[0])
            )
        draft = object.__new__(cls)
        for field in dataclasses.fields(cls):
            name = field.name
            value = _default(field, missing) if default is None else getattr(default, name)
            group = _group(hints.get(name))
            if group and (
                values.get(name) is not None or (value is missing and name not in values)
            ):
                value = fill(
                    group, None if value is missing else value, values.get(name), f"{prefix}{name}."
                )
            elif name in values and hints[name] is not group:
                value = conform(values[name], hints[name], prefix + name)
            object.__setattr__(draft, name, value)
        return draft

    def nearest(prefix: str, key: str) -> str:
        paths = list(_paths(cls, ""))
        if close := difflib.get_close_matches(
            key, [path.rpartition(".")[2] for path in paths], n=1
        ):
            paths = [path for path in paths if f".{path}".endswith(f".{close[0]}")]
            return f"Did you mean {max(paths, key=lambda path: path == prefix + close[0])!r}?"
        return suggest(prefix + key, paths)

    try:
        return fill(cls, default, values, "")
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _finish(draft: Any) -> Any:
    """Builds the draft properly, so that every `__post_init__` has its say."""
    if not dataclasses.is_dataclass(draft) or isinstance(draft, type):
        return draft
    values = {name: _finish(getattr(draft, name)) for name in field_types(type(draft))}
    if absent := [name for name, value in values.items() if value is dataclasses.MISSING]:
        raise InputError(f"The configuration lacks {absent[0]!r}, which has no default.")
    return type(draft)(**values)


def _default(field: dataclasses.Field[Any], missing: Any) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return missing if field.default is dataclasses.MISSING else field.default


def _group(hint: Any) -> Any:
    """The dataclass that `hint` names, alone or as an optional."""
    options = [option for option in typing.get_args(hint) if option is not type(None)]
    optional = len(options) == 1 and len(typing.get_args(hint)) == 2
    candidate = options[0] if optional else hint
    return candidate if dataclasses.is_dataclass(candidate) else None


def _paths(cls: Any, prefix: str) -> Iterator[str]:
    for name, hint in field_types(cls).items():
        yield prefix + name
        if group := _group(hint):
            yield from _paths(group, f"{prefix}{name}.")
