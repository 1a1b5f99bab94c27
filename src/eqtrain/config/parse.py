"""A configuration from its defaults, then a file, then flags.

The defaults and the file make a *draft*: an instance whose `__post_init__` has not run. It cannot
be validated yet, because flags may still fill in or correct its values. tyro takes the draft as its
default.
"""

import argparse
import dataclasses
import difflib
import os
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro
from tyro import constructors

from eqtrain._base.errors import InputError, suggest
from eqtrain._base.paths import as_path
from eqtrain.config.flags import (
    Option,
    naming_flags,
    options_of_class,
    options_of_function,
    warn_of_repeats,
)
from eqtrain.config.help import Outline, asks_for_help, description_of, format_help
from eqtrain.config.values import conform, field_types, options_of

T = TypeVar("T")


def parse_flags(
    cls: type[T],
    args: Sequence[str] | None,
    *,
    default: T | None,
    presets: Mapping[str, T] | None,
    prog: str | None,
    description: str,
    outline: Outline,
    read: Callable[[Path], Mapping[str, Any]],
) -> T:
    """Does the work of `eqtrain.parse_config`. `read` gives the values of a `--config` file."""
    args = list(sys.argv[1:] if args is None else args)
    # These two flags decide the defaults that tyro shows and parses with, so they are read first.
    early = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    early.add_argument("--config", type=as_path, action="append", default=[])
    if presets:
        early.add_argument("--preset", choices=list(presets))
    chosen, _ = early.parse_known_args(args)
    if presets and chosen.preset:
        default = presets[chosen.preset]

    def option(hint: Any, help: str) -> Any:
        return Annotated[hint | None, tyro.conf.arg(help=help)]

    fields = [("config", option(Path, "Take options from this YAML file or run folder."), None)]
    if presets:
        names: Any = Literal[tuple(presets)]  # pyright: ignore[reportInvalidTypeForm]
        fields.append(("preset", option(names, "Start from a named set of options."), None))
    taken = [name for name, *_ in fields if name in field_types(cls)]
    if taken:
        raise InputError(
            f"--{taken[0]} is parse_config's own flag. Rename that field of {cls.__name__}."
        )
    drafter = _Drafter(cls, tyro.MISSING)
    try:
        if len(chosen.config) > 1:
            raise InputError("--config is given more than once. Give one file.")
        file = chosen.config[0] if chosen.config else None
        draft = _draft(drafter, default, read(file) if file else {}, file)
        # tyro parses one class, so ours has `--config` and `--preset` beside the user's options.
        own_flags = dataclasses.make_dataclass("Flags", fields)
        unprefixed = Annotated[cls, tyro.conf.arg(name="")]
        fields.append(("options", unprefixed, dataclasses.field(default_factory=lambda: draft)))
        command = dataclasses.make_dataclass("Command", fields)
        options = [*options_of_class(cls, draft), *options_of_class(own_flags)]
        _help_or_warn(args, prog or early.prog, description, options, outline)
        with naming_flags(options, args):
            parsed = tyro.cli(
                command, args=args, prog=prog, description=description, registry=_flag_types()
            )
            return drafter.finish(parsed.options)
    except InputError as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        raise SystemExit(2) from None


def call_with_flags(
    fn: Callable[..., None], args: Sequence[str], prog: str, *, also: Sequence[Option] = ()
) -> None:
    """Calls `fn` with the arguments that `args` give. Its docstring is the help.

    That `also` lists the options which the caller has taken out of `args`.
    """
    options = [*options_of_function(fn), *also]
    _help_or_warn(args, prog, description_of(fn), options, Outline())
    with naming_flags(options, args):
        tyro.cli(fn, args=args, prog=prog, registry=_flag_types())


def _help_or_warn(
    args: Sequence[str], prog: str, description: str, options: list[Option], outline: Outline
) -> None:
    """Prints the help and exits, if that is asked for. Otherwise, warns of repeated flags.

    Where the types make more than plain flags, such as subcommands, the help is left to tyro.
    """
    if not asks_for_help(args):
        warn_of_repeats(args, options)
    elif all(option.is_plain for option in options):
        print(format_help(prog, description, options, outline))
        raise SystemExit(0)


def _flag_types() -> Any:
    """How tyro is to parse two types that it would otherwise get wrong for us.

    A `Path` may be a URL. A `dict[str, str]` is one flag that takes pairs of words, where tyro
    would make a flag of each key of its default.
    """

    def parse(words: list[str]) -> dict[str, str]:
        if len(words) % 2:
            raise ValueError(f"it takes pairs, but {words[-1]!r} has no value")
        return dict(zip(words[::2], words[1::2], strict=True))

    pairs = constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="[KEY VALUE ...]",
        instance_from_str=parse,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [word for pair in value.items() for word in pair],
    )
    path = constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="PATH",
        instance_from_str=lambda words: as_path(words[0]),
        is_instance=lambda value: isinstance(value, os.PathLike),
        str_from_instance=lambda value: [str(value)],
    )
    registry = constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: pairs if info.type == dict[str, str] else None)
    registry.primitive_rule(lambda info: path if info.type is Path else None)
    return registry


def from_values(cls: type[T], values: Mapping[str, Any], file: Path) -> T:
    """The dataclass `cls` with the `values` from `file`, and its defaults for the rest."""
    drafter = _Drafter(cls, dataclasses.MISSING)
    return drafter.finish(_draft(drafter, None, values, file))


@dataclasses.dataclass(frozen=True)
class _Drafter:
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
        for field in options_of(cls):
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


def _draft(drafter: _Drafter, default: Any, values: Mapping[str, Any], file: Path | None) -> Any:
    try:
        return drafter.draft(drafter.root, default, values)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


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
