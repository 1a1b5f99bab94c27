"""The options that a dataclass or a function offers on the command line, as a flat list.

tyro parses the flags, but has no public list of them. The help needs one, and so do the messages
here: that a flag is repeated, or which flag an error means.
"""

import collections
import contextlib
import dataclasses
import enum
import inspect
import shlex
import sys
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union

import tyro

from eqtrain._base.errors import EqtrainError, warn
from eqtrain.config.values import COLLECTIONS, options_of

REQUIRED: Any = dataclasses.MISSING


@dataclasses.dataclass(frozen=True)
class Option:
    """A flag or a positional argument."""

    name: str
    """With its groups, as in `optimizer.learning_rate`."""
    hint: Any
    default: Any
    owner: Any
    """The dataclass or the function that declares it."""
    field: str
    """What `owner` calls it."""
    group: str = ""
    """The name of the field that holds `owner`, with its own groups."""
    is_positional: bool = False
    help: str | None = None
    """What a `tyro.conf.arg` says, if there is one."""
    is_plain: bool = True
    """False if tyro may make something other than this one argument of it, such as subcommands."""

    @property
    def flag(self) -> str:
        return as_flag(self.name)

    @property
    def is_switch(self) -> bool:
        """Whether it takes no value, and has a second flag that turns it off."""
        return self.hint is bool and isinstance(self.default, bool) and not self.is_positional

    @property
    def off_flag(self) -> str:
        group, dot, name = self.name.rpartition(".")
        return as_flag(f"{group}{dot}no_{name}")


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def alternatives(hint: Any) -> list[Any]:
    """The members of a union other than `None`, or else the one type."""
    is_union = typing.get_origin(hint) in (Union, types.UnionType)
    return [x for x in typing.get_args(hint) if x is not type(None)] if is_union else [hint]


def options_of_class(
    cls: Any, default: Any = REQUIRED, prefix: str = "", group: str = ""
) -> Iterator[Option]:
    """The fields of a dataclass and of its groups. The defaults are those of `default`, if any."""
    hints = typing.get_type_hints(cls, include_extras=True)
    is_plain = not hasattr(cls, "__tyro_markers__")  # `tyro.conf.configure` may change any flag.
    for field in options_of(cls):
        value = field.default
        if isinstance(default, cls):
            value = getattr(default, field.name)
        elif field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        value = REQUIRED if value is tyro.MISSING else value
        option = Option(field.name, hints[field.name], value, cls, field.name, group)
        yield from _expand(dataclasses.replace(option, is_plain=is_plain), prefix)


def options_of_function(fn: Callable[..., Any]) -> Iterator[Option]:
    hints = typing.get_type_hints(fn, include_extras=True)
    for name, parameter in inspect.signature(fn).parameters.items():
        default = REQUIRED if parameter.default is parameter.empty else parameter.default
        is_positional = parameter.kind is parameter.POSITIONAL_ONLY
        option = Option(name, hints.get(name), default, fn, name, is_positional=is_positional)
        yield from _expand(option, "")


def _expand(option: Option, prefix: str) -> Iterator[Option]:
    """`option` with its full name, or if it is a group, the options in it."""
    option = _without_annotation(option)
    hint, name = option.hint, prefix + option.name
    if option.is_plain and dataclasses.is_dataclass(hint):
        cls = type(option.default) if dataclasses.is_dataclass(option.default) else hint
        inner_prefix = f"{name}." if option.name else prefix
        yield from options_of_class(cls, option.default, inner_prefix, prefix + option.field)
    else:
        is_plain = option.is_plain and _is_plain(hint) and not option.name.startswith("_")
        yield dataclasses.replace(option, name=name, is_plain=is_plain)


def _without_annotation(option: Option) -> Option:
    """Moves what a `tyro.conf.arg` says from the type into the option."""
    if typing.get_origin(option.hint) is not Annotated:
        return option
    hint, *notes = typing.get_args(option.hint)
    name, metavar, help = (getattr(notes[0], x, None) for x in ("name", "metavar", "help"))
    if notes != [tyro.conf.arg(name=name, metavar=metavar, help=help)]:
        return dataclasses.replace(option, is_plain=False)
    name = option.name if name is None else name
    return dataclasses.replace(option, name=name, hint=hint, help=help)


def _is_plain(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    parts: Sequence[Any] = [part for part in typing.get_args(hint) if part is not ...]
    if origin in (Union, types.UnionType, *COLLECTIONS):
        return bool(parts) and all(map(_is_plain, parts))
    simple = bool, int, float, str, Path, type(None), dict[str, str]
    return origin is Literal or hint in simple or isinstance(hint, enum.EnumMeta)


def warn_of_repeats(args: Sequence[str], options: Sequence[Option]) -> None:
    """Warns of each option that is given different values, since only the last one counts."""
    for option, uses in _uses(args, options):
        if dropped := [words for words in uses if words != uses[-1]]:
            advice = " Put several values after one flag." if _takes_any_number(option) else ""
            warn(
                f"{option.flag} is given more than once, so {shlex.join(uses[-1])} counts and "
                f"{' '.join(map(shlex.join, dropped))} is dropped.{advice}"
            )


@contextlib.contextmanager
def naming_flags(options: Sequence[Option], args: Sequence[str]) -> Iterator[None]:
    """Tells the user of a command which flags an error is about, where it names only arguments."""
    try:
        yield
    except EqtrainError as error:
        if note := _note_on_flags(error, options, args):
            error.add_note(note)
        if ending := getattr(error, "avoided_by", None):
            for option in (x for x in options if x.name.endswith(ending)):
                error.add_note(f"To go on without such files, add {option.flag}.")
        raise
    except SystemExit as stop:
        # tyro prints an error from a `__post_init__` by itself, and exits while it handles it.
        cause = stop.__context__
        while cause is not None and not isinstance(cause, EqtrainError):
            cause = cause.__context__
        if cause is not None and (note := _note_on_flags(cause, options, args)):
            print(note, file=sys.stderr)
        raise


def _note_on_flags(error: EqtrainError, options: Sequence[Option], args: Sequence[str]) -> str:
    """Spells the flags of the options that an error names.

    The code that raised it, which may be a user's, knows arguments but no flags. So the names can
    only come from its words. One counts if it has an underscore, or is the subject with which the
    message begins. Elsewhere, `data` or `steps` may be ordinary words.
    """
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    words = [word.partition("=")[0].strip('()[]`",.;?') for word in text.split()]
    names = [word for word in words if "_" in word]
    match words:
        case [subject, "is" | "must" | "cannot" | "needs", *_]:
            names.insert(0, subject)
    given = {option.flag for option, _ in _uses(args, options)}
    spelt = []
    for name in dict.fromkeys(names):
        flags = [x.flag for x in options if x.field == name and x.is_plain and not x.is_positional]
        # Several groups may have an option of this name.
        flags = [flag for flag in flags if flag in given] or flags
        if len(flags) == 1 and flags[0] not in text:
            spelt.append(f"{name} is {flags[0]}")
    return f"On the command line, {', and '.join(spelt)}." if spelt else ""


def _uses(args: Sequence[str], options: Sequence[Option]) -> list[tuple[Option, list[list[str]]]]:
    """Each option that `args` set, with the flag and the values of every time that they do."""
    # An option that is not plain may well collect what its repeats give.
    known = {option.flag: option for option in options if option.is_plain}
    known |= {option.off_flag: option for option in known.values() if option.is_switch}
    given: list[list[str]] = [[""]]
    for arg in args[: args.index("--")] if "--" in args else args:
        if arg.startswith("--"):
            flag, *value = arg.split("=", 1)
            given.append([flag.replace("_", "-"), *value])
        else:
            given[-1].append(arg)
    uses = collections.defaultdict(list)
    for flag, *words in given:
        if option := known.get(flag):
            # The words beyond those that it takes are positional arguments.
            uses[option.flag].append([flag, *words[: _most_words(option)]])
    return [(known[flag], found) for flag, found in uses.items()]


def _most_words(option: Option) -> int | None:
    if _takes_any_number(option):
        return None
    tuples = [hint for hint in alternatives(option.hint) if typing.get_origin(hint) is tuple]
    return 0 if option.is_switch else max((len(typing.get_args(x)) for x in tuples), default=1)


def _takes_any_number(option: Option) -> bool:
    def is_open_ended(hint: object) -> bool:
        origin = typing.get_origin(hint)
        return ... in typing.get_args(hint) if origin is tuple else origin in (dict, *COLLECTIONS)

    return any(map(is_open_ended, alternatives(option.hint)))
