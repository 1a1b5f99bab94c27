"""A configuration from its defaults, then a file, then flags."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from eqtrain._base.errors import InputError
from eqtrain._base.files import require_format
from eqtrain.run import folder
from eqtrain.run.config.drafts import Drafter
from eqtrain.run.config.fit import FitConfig
from eqtrain.run.config.plain import field_types, recipe_of, unspell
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
    early.add_argument("--config", type=Path, action="append", default=[])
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
    if taken := [field[0] for field in fields if field[0] in field_types(cls)]:
        raise InputError(
            f"--{taken[0]} is parse_config's own flag. Rename that field of {cls.__name__}."
        )
    drafter = Drafter(cls, tyro.MISSING)
    try:
        if len(chosen.config) > 1:
            raise InputError("--config is given more than once. Give one file.")
        draft = _draft(drafter, default, *chosen.config)
        own = Annotated[cls, tyro.conf.arg(name="")]
        fields.append(("options", own, dataclasses.field(default_factory=lambda: draft)))
        command = dataclasses.make_dataclass("Command", fields)
        parsed = tyro.cli(command, args=args, prog=prog, description=cls.__doc__, registry=_pairs())
        return drafter.finish(parsed.options)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _pairs() -> Any:
    """Makes a `dict[str, str]` one flag. With a default, tyro would make a flag of each key."""
    from tyro import constructors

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
    registry = constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: pairs if info.type == dict[str, str] else None)
    return registry


def load_config(cls: type[T], path: str | os.PathLike[str], *, as_given: bool = False) -> T:
    """The dataclass `cls` from a YAML file, or from a run folder.

    A `FitConfig` is the run's `config`, and any other class its `metadata`. With
    `as_given`, a run's options are as they were before `TrainConfig.settle`.
    """
    drafter = Drafter(cls, dataclasses.MISSING)
    return drafter.finish(_draft(drafter, None, Path(path), as_given=as_given))


def _draft(
    drafter: Drafter, default: Any, file: Path | None = None, *, as_given: bool = True
) -> Any:
    values = {}
    if file is not None:
        values = folder.read_config(file) if file.is_dir() else read_yaml(file)
    if file is not None and folder.FORMAT_KEY in values:
        require_format(file, unspell(values[folder.FORMAT_KEY]), folder.FORMAT)
        if (recipe := recipe_of(drafter.root)) not in (None, values.get("recipe")):
            raise InputError(f"{file} is not a run of the recipe {recipe}.")
        if issubclass(drafter.root, FitConfig):
            values = (as_given and values.get("given")) or values["config"]
            values |= {"run_dir": file} if file.is_dir() else {}  # It may have been moved.
        elif (values := values.get("metadata")) is None:
            raise InputError(f"{file} has no metadata. Give `fit` the configuration as that.")
    try:
        return drafter.draft(drafter.root, default, values)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
