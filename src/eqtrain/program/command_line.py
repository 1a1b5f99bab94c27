"""Configurations from the command line, from YAML files and from earlier runs."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from eqtrain._base.errors import warn
from eqtrain._base.paths import as_path
from eqtrain.config.flags import as_flag
from eqtrain.config.help import Outline, description_of
from eqtrain.config.parse import from_values, parse_flags
from eqtrain.config.values import ASKED, parsed_values
from eqtrain.data.options import Reading
from eqtrain.program.groups import WandbConfig
from eqtrain.program.train_config import TrainConfig
from eqtrain.run.config import Asked, FitConfig
from eqtrain.store.folder import is_runs_config, read_options

T = TypeVar("T")

# The order in which `--help` lists the options that training programs share.
_MAIN = "data", "steps", "batch_size", "optimizer.learning_rate", "run_dir", "preset"
_SECTIONS = {
    "Data": "valid_data valid_fraction image_size channels workers",
    "Reading the data": "read",
    "Optimiser": "optimizer find_rate",
    "Validation and early stopping": """eval_every eval_at_start best_metric best_mode patience
        ema use_ema""",
    "Checkpoints and resuming": """checkpoint_every checkpoint_seconds keep_checkpoints
        partial_weights stop_at accept_changes""",
    "Fine-tuning": "init_weights init_only freeze unfreeze_at lora lora_rank lora_alpha",
    "Repeating a run": "config seed",
    "Speed and memory": "precision precision_overrides accumulate exact fuse",
    "Loss scale": "loss_scale",
    "Devices": "devices layout fsdp_within model_axis_size sharding_rules plan",
    "Processes": "distributed",
    "Logging": "log_every rate_of per_layer_norms quiet",
    "Weights & Biases": "wandb",
    "Finding faults": "skip_nonfinite skip_errors max_nonfinite debug profile",
}


def parse_config(
    cls: type[T],
    args: Sequence[str] | None = None,
    *,
    default: T | None = None,
    presets: Mapping[str, T] | None = None,
    prog: str | None = None,
) -> T:
    """Parses the command line into the dataclass `cls`. A field's docstring is its help.

    Use it to give a training script the same flags and `--help` as the recipes. Values come from
    the defaults, then `--preset NAME`, then `--config FILE` (YAML), then the flags, and later ones
    win. Bad input prints one message, and exits with status 2. If a flag is repeated, the last one
    counts, and there is a warning.

    `--help` opens with the docstring of `cls`, and lists first the flags that it mentions. So give
    it an example of the command, on an indented line.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True)
    ... class Config(et.TrainConfig):
    ...     width: int = 32
    >>> config = et.parse_config(Config, ["--steps", "5ep", "--width", "64"])
    >>> config.steps, config.width, config.batch_size
    ('5ep', 64, 128)

    See also: `et.load_config`, `et.TrainConfig`, `et.kit.exit_on_error`.
    """
    return parse_command(
        cls, args, description_of(cls), default=default, presets=presets, prog=prog
    )


def parse_command(
    cls: type[T],
    args: Sequence[str] | None,
    description: str,
    *,
    default: T | None = None,
    presets: Mapping[str, T] | None = None,
    prog: str | None = None,
    main: Sequence[str] = _MAIN,
) -> T:
    """`parse_config` for a command whose help has its own description and `main` options."""
    sections = {title: names.split() for title, names in _SECTIONS.items()}
    args = _with_reading_prefixed(cls, sys.argv[1:] if args is None else args)
    in_file: list[str] = []

    def read(path: Path) -> Mapping[str, Any]:
        values = _read(cls, path, as_given=True)
        in_file.extend(() if is_runs_config(path) else _key_names(values))
        return values

    config = parse_flags(
        cls,
        args,
        default=default,
        presets=presets,
        prog=prog,
        description=description,
        outline=Outline(main, sections) if issubclass(cls, FitConfig) else Outline(),
        read=read,
    )
    if not isinstance(config, FitConfig):
        return config
    flags = _flag_names(args)
    if isinstance(wandb := getattr(config, "wandb", None), WandbConfig) and wandb.project is None:
        for name, value in vars(wandb).items():
            if value is not None and f"wandb.{name}" in flags:
                warn(f"{as_flag(f'wandb.{name}')} has no effect without --wandb.project.")
    object.__setattr__(config, ASKED, Asked(tuple(sorted(flags)), tuple(in_file)))
    return config


def load_config(cls: type[T], path: str | os.PathLike[str], *, as_given: bool = False) -> T:
    """Reads the dataclass `cls` from a YAML file, or from a run folder.

    Use it to rebuild a trained model with the settings of its run. From a run folder, a subclass of
    `FitConfig` is filled from the `config` that `fit` was given, and any other class from its
    `metadata`. With `as_given`, the options are as they were before `TrainConfig.settle` completed
    them from the data.

    >>> from pathlib import Path
    >>> _ = Path("settings.yaml").write_text("{steps: 500, optimizer: {learning_rate: 1e-4}}")
    >>> config = et.load_config(et.TrainConfig, "settings.yaml")
    >>> config.steps, config.optimizer.learning_rate
    (500, 0.0001)

    See also: `et.parse_config`, `et.FitConfig`.
    """
    return from_values(cls, _read(cls, as_path(path), as_given=as_given), as_path(path))


def _flag_names(args: Sequence[str]) -> set[str]:
    """The options that `args` set, such as `model.add_mean` for `--model.no-add-mean`."""
    names = {arg[2:].partition("=")[0].replace("-", "_") for arg in args if arg.startswith("--")}
    return names | {re.sub(r"(^|\.)no_", r"\1", name) for name in names}


def _key_names(values: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    """The options that a file's `values` set."""
    for key, value in values.items():
        yield (name := prefix + str(key).replace("-", "_"))
        if isinstance(value, Mapping):
            yield from _key_names(value, f"{name}.")


def _read(cls: type, path: Path, *, as_given: bool) -> Mapping[str, Any]:
    if not issubclass(cls, FitConfig):
        return read_options(path, cls, "metadata")
    values = read_options(path, cls, "given" if as_given else "config")
    translated = (
        cls.translate(parsed_values(values), path) if issubclass(cls, TrainConfig) else None
    )
    return values if translated is None else translated


def _with_reading_prefixed(cls: Any, args: Sequence[str]) -> list[str]:
    """Lets `--group-column` stand for `--read.group-column`, as `inspect` and `pack` spell it."""
    group = getattr(cls, "read", None)
    names = {x for x in vars(group) if not hasattr(cls, x)} if isinstance(group, Reading) else ()

    def prefixed(word: str) -> str:
        name = word.removeprefix("--").removeprefix("no-").partition("=")[0].replace("-", "_")
        return f"--read.{word[2:]}" if word.startswith("--") and name in names else word

    return list(map(prefixed, args))
