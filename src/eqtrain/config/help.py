"""The text of `--help`: what a command does, its main options, and then the rest in groups.

tyro's own help follows the order of the fields, which would bury a program's few options under the
many that it inherits.
"""

import dataclasses
import enum
import functools
import inspect
import re
import shlex
import shutil
import textwrap
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import docstring_parser

from eqtrain.config.flags import REQUIRED, Option, alternatives

_COLUMN = 28  # Where the words about each option begin.
_NO_BREAK = "\xa0"  # `textwrap` does not break at it, so "default:" stays with its value.
_BY_TYPE = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH", bool: "True|False"}


@dataclasses.dataclass(frozen=True)
class Outline:
    """The order of a command's help. Any name that the command lacks is passed over."""

    main: Sequence[str] = ()
    """The options that come first, after those whose flags the description mentions."""
    sections: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """The titles that come last, each with the names of its options and groups."""


def asks_for_help(args: Sequence[str]) -> bool:
    flags = args[: args.index("--")] if "--" in args else args
    return "-h" in flags or "--help" in flags


def format_help(prog: str, description: str, options: Sequence[Option], outline: Outline) -> str:
    """In `description`, indented lines stay as they are, and the others are wrapped."""
    width = max(60, min(shutil.get_terminal_size().columns, 100))
    blocks = [_usage(prog, options), _reflow(description, width)]
    for title, summary, members in _sections(description, options, outline):
        entries = (_entry(option, width) for option in members)
        heading = f"{title}:\n{_wrap(summary, width, '  ')}" if summary else f"{title}:"
        blocks.append("\n".join([heading, *entries]))
    blocks.append(_wrap(" ".join(_legend(options)), width))
    return "\n\n".join(filter(None, blocks)).replace(_NO_BREAK, " ")


def _usage(prog: str, options: Sequence[Option]) -> str:
    words = [
        _placeholder(option) if option.default is REQUIRED else f"[{_placeholder(option)}]"
        for option in options
        if option.is_positional
    ]
    return " ".join(["usage:", prog, *words, *["[OPTIONS]"] * (len(words) < len(options))])


def _sections(
    description: str, options: Sequence[Option], outline: Outline
) -> Iterator[tuple[str, str, list[Option]]]:
    """The title, the summary and the options of each section. Each option is in one."""
    left = {option.name: option for option in options}

    def take(names: Sequence[str]) -> list[Option]:
        found = (x for name in names for x in list(left) if f"{x}.".startswith(f"{name}."))
        return [left.pop(name) for name in found]

    arguments = take([option.name for option in options if option.is_positional])
    by_flag = {flag: x.name for x in options for flag in (x.off_flag, x.flag)}
    mentioned = [by_flag.get(x, "") for x in re.findall(r"--[\w.-]*\w", description)]
    main = take([*mentioned, *outline.main])
    last = [(title, take(names)) for title, names in outline.sections.items()]
    ungrouped = take([name for name, option in left.items() if not option.group])
    groups: dict[str, list[Option]] = {}
    for option in left.values():
        groups.setdefault(re.sub(r"[._]", " ", option.group).capitalize(), []).append(option)

    first = [("Arguments", arguments), ("Main options", main)]
    first.append(("More options" if main else "Options", ungrouped))
    for title, members in [*first, *groups.items(), *last]:
        if members:
            yield title, "" if members is main else _summary(members), members


def _summary(options: Sequence[Option]) -> str:
    """The first paragraph about the group, if the options are all of one."""
    is_one_group = options[0].group and len({option.group for option in options}) == 1
    return description_of(options[0].owner).partition("\n\n")[0] if is_one_group else ""


def _entry(option: Option, width: int) -> str:
    if option.is_switch:
        label = f"  {option.flag}, {option.off_flag}"
    else:
        label = f"  {'' if option.is_positional else option.flag + ' '}{_placeholder(option)}"
    words = f"{option.help or help_of(option.owner, option.field)} {_default(option)}"
    text = _wrap(words, width, " " * _COLUMN)
    return label + text[len(label) :] if len(label) + 2 <= _COLUMN else f"{label}\n{text}".rstrip()


def _default(option: Option) -> str:
    """Nothing for an option that is off, empty or None unless it is given."""
    if option.default is REQUIRED:
        return "" if option.is_positional else "(required)"
    if option.is_switch:
        return f"(default:{_NO_BREAK}on)" if option.default else ""
    words = [] if option.default is None else _words(option.default)
    return f"(default:{_NO_BREAK}{shlex.join(words)})" if words else ""


def _words(value: Any) -> list[str]:
    """`value` as one would type it."""
    if isinstance(value, Mapping):
        return _words(list(value.items()))
    if isinstance(value, tuple | list | set | frozenset):
        return [word for item in value for word in _words(item)]
    return [value.name if isinstance(value, enum.Enum) else str(value)]


def _legend(options: Sequence[Option]) -> Iterator[str]:
    flags = [option for option in options if not option.is_positional]
    if any(_placeholder(option) == "DURATION" for option in flags):
        yield "A DURATION is in steps (1000) or in epochs (5ep)."
    for option in flags:
        may_be_none = type(None) in getattr(option.hint, "__args__", ())
        if may_be_none and option.default not in (None, REQUIRED):
            yield f"The value None unsets an option, as in {option.flag}{_NO_BREAK}None."
            break


def _reflow(text: str, width: int) -> str:
    """Wraps each run of lines that are not indented. An item of a list begins a new run."""
    run = r"(?m)^\S.*(\n(?![-*] |\d+\. )\S.*)*"
    return re.sub(run, lambda found: _wrap(found[0], width), text)


def _wrap(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(
        re.sub(r"[ \n]+", " ", text).strip(),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def description_of(owner: Any) -> str:
    """The docstring, without its list of arguments and what is meant for Python's users."""
    text = inspect.cleandoc(owner.__doc__ or "")
    if text.startswith(f"{owner.__name__}("):  # What `dataclass` gives a class that has none.
        return ""
    # docstring_parser would also take out the section "Example:", which the help opens with.
    text = re.sub(r"(?m)^(?:Args|Attributes):\n(?: +.*\n?|\n)*", "", text)
    return re.split(r"(?m)^ *>>>|^See also:", text)[0].strip()


def help_of(owner: Any, field: str) -> str:
    """The words about one field or argument. A subclass that has none keeps those of its base."""
    found = (_documented(base).get(field) for base in _lineage(owner))
    return " ".join(next(filter(None, found), "").split())


@functools.cache
def _documented(owner: Any) -> dict[str, str | None]:
    try:
        docstring = docstring_parser.parse_from_object(owner)
    except (TypeError, SyntaxError):  # Its source is missing, as at a prompt, or cannot be cut out.
        docstring = docstring_parser.parse(owner.__doc__)
    return {entry.arg_name: entry.description for entry in docstring.params}


def _lineage(owner: Any) -> Sequence[Any]:
    return owner.__mro__[:-1] if isinstance(owner, type) else [owner]


def _placeholder(option: Option) -> str:
    """What help calls an option's value, such as the PATH of `--data PATH`.

    A subclass that repeats a field's type, only to change its default, keeps its base's `metavar`.
    """
    for base in _lineage(option.owner):
        hint = typing.get_type_hints(base, include_extras=True).get(option.field)
        if typing.get_origin(hint) is Annotated:
            hint, note, *_ = typing.get_args(hint)
            metavar = getattr(note, "metavar", None)
            if metavar is not None and alternatives(hint) == alternatives(option.hint):
                return metavar
    name = _of_type(option.hint)
    if option.is_positional:
        return option.name.upper() + (" ..." if name.endswith("...") else "")
    return name


def _of_type(hint: Any) -> str:
    """`None` is never mentioned, since the end of the help explains it once for all options."""
    return "|".join(map(_of_alternative, alternatives(hint)))


def _of_alternative(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return "|".join(str(getattr(part, "name", part)) for part in parts)
    if isinstance(hint, enum.EnumMeta):
        return "|".join(hint.__members__)
    if origin is dict:
        return "KEY VALUE ..."
    if origin is tuple and ... not in parts:
        return " ".join(map(_of_type, parts))
    return f"{_of_type(parts[0])} ..." if parts else _BY_TYPE.get(hint, "None")
