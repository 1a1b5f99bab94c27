"""A configuration from its defaults, then a file, then flags."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from eqtrain._base.errors import InputError
from eqtrain.run import folder
from eqtrain.run.config.drafts import Drafter, finish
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
        draft = _draft(cls, default, chosen.config, tyro.MISSING)
        own = Annotated[cls, tyro.conf.arg(name="")]
        fields.append(("own", own, dataclasses.field(default_factory=lambda: draft)))
        command = dataclasses.make_dataclass("Command", fields)
        parsed = tyro.cli(command, args=args, prog=prog, description=cls.__doc__)
        return finish(parsed.own)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def load_config(cls: type[T], path: str | os.PathLike[str]) -> T:
    """The dataclass `cls` from a YAML file, or from the `metadata` stored in a run folder."""
    return finish(_draft(cls, None, Path(path), dataclasses.MISSING))


def _draft(cls: Any, default: Any, file: Path | None, missing: Any) -> Any:
    values = {}
    if file is not None:
        values = folder.read_config(file) if file.is_dir() else read_yaml(file)
    if folder.FORMAT_KEY in values:
        values = values.get("config") or values["fit"]
    try:
        return Drafter(cls, missing).draft(cls, default, values)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
