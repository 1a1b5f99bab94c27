"""The `eqtrain` command. It imports only what the chosen command needs.

A recipe is a package with three modules: `config` has `Config` and `PRESETS`, `train` has
`train(config)`, and `verbs` has `VERBS`, `serving(run_dir, weights)` and
`describe(config, weights)`. It may also have `review`, whose `review(run_dir)` is a `Review`.
"""

import argparse
import ast
import dataclasses
import importlib
import importlib.resources
import importlib.util
import inspect
import math
import shlex
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import eqtrain as et
from eqtrain import kit
from eqtrain._base import process
from eqtrain._base.errors import suggest, warn
from eqtrain._base.paths import as_path
from eqtrain.config.flags import Option, as_flag, naming_flags, options_of_class
from eqtrain.config.parse import call_with_flags
from eqtrain.program import own_model
from eqtrain.program.command_line import parse_command
from eqtrain.run.config import with_provenance
from eqtrain.store.folder import RunFolder

RECIPES = {
    "vae": "Train a variational autoencoder on images, and draw from it.",
    "classify": "Train an image classifier, and apply it.",
    "regress": "Train a model from an image to a number, and apply it.",
    "superres": "Train a model that enlarges images by any factor, and apply it.",
    "particles": "Train a simulator of particles, and roll it out.",
}
TOOLS = {
    "resume": "Continue a recipe's run.",
    "export": "Write a recipe's trained model for JAX, ONNX or PyTorch.",
    "report": "Write one HTML page that shows and compares runs.",
    "plot": "Draw and compare the curves of runs.",
    "inspect": "Say what a data set holds, and what is wrong with it.",
    "pack": "Convert images into one store that is fast to read.",
    "models": "List the names of the image models.",
    "check": "Check the promises and the speed on this machine's devices.",
}

_RESUME = """\
Continues a recipe's run with the options that it has stored. Flags override
those, such as --steps to train for longer, or --data if the data has moved.
A change that alters the result also needs --accept-changes.

Examples:
    eqtrain resume runs/vae
    eqtrain resume runs/vae --steps 5000
    eqtrain resume runs/vae --data moved/photos --devices 1"""


def main(args: Sequence[str] | None = None) -> None:
    """Runs a command. A problem that the user can fix is one message, without a traceback."""
    with kit.exit_on_error():
        _dispatch(list(sys.argv[1:] if args is None else args))


def _dispatch(args: list[str]) -> None:
    if args == ["--version"]:
        return print(et.__version__)
    if not args or args[0] not in RECIPES | TOOLS:
        _list_commands("eqtrain", RECIPES | TOOLS, args)
    command, *rest = args
    if command != "resume" and rest[:1] != ["train"]:  # Those first look at their configuration.
        process.cache_compilations()
    match command:
        case "resume":
            _resume(rest)
        case "export":
            _call(export, command, rest)
        case "report":
            _call(report, command, rest)
        case "plot":
            _call(importlib.import_module("eqtrain.report.plot").plot, command, rest)
        case "inspect" | "pack":
            _call(getattr(importlib.import_module("eqtrain.data.commands"), command), command, rest)
        case "models":
            _call(models, command, rest)
        case "check":
            process.keep_freed_memory()
            _call(importlib.import_module("eqtrain.check.command").check, command, rest)
        case _:
            _recipe(command, rest)


def _recipe(name: str, args: list[str]) -> None:
    if args[:1] == ["train"]:
        module = _module(name, "config")
        prog = f"eqtrain {name} train"
        config = et.parse_config(module.Config, args[1:], presets=module.PRESETS, prog=prog)
        _prepare_process(config)
        _train(name, config, args)
        return
    summaries = _summaries_of_verbs(name)
    if not args or args[0] not in summaries:
        _list_commands(
            f"eqtrain {name}", {"train": "Trains, or resumes training.", **summaries}, args
        )
    verbs = {verb.__name__.rstrip("_"): verb for verb in _module(name, "verbs").VERBS}
    _call(verbs[args[0]], f"{name} {args[0]}", args[1:])


def _summaries_of_verbs(recipe: str) -> dict[str, str]:
    """They are read from the source, since importing it would import JAX."""
    source = importlib.resources.files(f"eqtrain.recipes.{recipe}").joinpath("verbs.py")
    nodes = ast.parse(source.read_bytes()).body
    docs = {x.name: ast.get_docstring(x) or "" for x in nodes if isinstance(x, ast.FunctionDef)}
    listed = next(
        x for x in nodes if isinstance(x, ast.Assign) and ast.unparse(x).startswith("VERBS")
    )
    names = [x.id for x in ast.walk(listed.value) if isinstance(x, ast.Name)]
    return {name.rstrip("_"): docs[name].partition("\n")[0] for name in names}


def _resume(args: list[str]) -> None:
    if not args or args[0].startswith("-"):
        more = "`eqtrain resume RUN_DIR --help` lists all of a run's options, with their values."
        print("usage: eqtrain resume RUN_DIR [OPTIONS]", _RESUME, more, sep="\n\n")
        raise SystemExit(0 if _asks_for_help(args) else 2)
    run_dir = as_path(args[0])
    recipe = _recipe_of(run_dir)
    cls = _module(recipe, "config").Config
    stored = cls.of_run(run_dir, as_given=True)
    prog = shlex.join(["eqtrain", "resume", str(run_dir)])
    config = parse_command(cls, args[1:], _RESUME, default=stored, prog=prog, main=())
    _prepare_process(config)
    _train(recipe, config if config.plan else _within_this_machine(config, stored), args)


def _train(recipe: str, config: et.TrainConfig, args: list[str]) -> None:
    with naming_flags(list(options_of_class(type(config))), args):
        _module(recipe, "train").train(config)


def _prepare_process(config: et.TrainConfig) -> None:
    if config.plan is None:
        process.cache_compilations()
        process.keep_freed_memory()
    else:
        process.leave_accelerators_alone()


def _within_this_machine(config: et.TrainConfig, stored: et.TrainConfig) -> et.TrainConfig:
    """`config`, asking for no more devices than there are, so that a run resumes anywhere.

    Only a value that differs from the `stored` one was asked for now, and so gets a warning.
    """
    import jax

    config.distributed.start()
    usable = range(jax.process_count(), jax.device_count() + 1, jax.process_count())
    devices = config.devices if config.devices in usable else None
    model_axis_size = math.gcd(config.model_axis_size, devices or jax.device_count())
    within = config.fsdp_within
    if isinstance(within, int) and within > 0:
        within = math.gcd(within, devices or jax.device_count())
    possible = {"devices": devices, "model_axis_size": model_axis_size, "fsdp_within": within}
    for name, value in possible.items():
        if (asked := getattr(config, name)) not in (value, getattr(stored, name)):
            warn(
                f"{as_flag(name)} {asked} does not suit the devices here, "
                f"so the run goes on with {value or jax.device_count()}."
            )
    return with_provenance(dataclasses.replace(config, **possible), config.provenance)


def export(
    run_dir: Path,
    /,
    *,
    output: Path | None = None,
    weights: kit.Weights = "best",
    overwrite: bool = False,
) -> None:
    """Writes a recipe's trained model, and beside it its classes and preprocessing.

    Args:
        run_dir: The run folder.
        output: The file to write. Its suffix chooses the format: .jaxexport, .onnx, or for a
            classifier that PyTorch is to load, .safetensors. By default model.jaxexport in the run
            folder.
        weights: The best weights by validation, the last, or the last without their EMA.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    from eqtrain.exports import export_files, pytorch
    from eqtrain.exports.export import format_of, import_writer

    output = output or RunFolder(run_dir).export_file
    format, recipe = format_of(output), _recipe_of(run_dir)
    if format == "safetensors" and recipe != "classify":
        raise et.InputError(
            f"PyTorch's libraries have no model like that of {recipe}, so only the runs of "
            "classify are written as .safetensors. Export it as .onnx or .jaxexport."
        )
    if format == "onnx" and recipe == "particles":
        raise et.InputError(
            "The search for neighbours cannot be written as ONNX. Export the run as .jaxexport."
        )
    import_writer(format)
    export_files.require_replaceable(output, [] if overwrite else [output.name])
    verbs, config = _module(recipe, "verbs"), _module(recipe, "config").Config.of_run(run_dir)
    metadata = {"recipe": recipe, "weights": weights, **verbs.describe(config, weights)}
    if format == "safetensors":
        pytorch.require_own_folder(output)
        model, state, _ = _module(recipe, "model").load(run_dir, weights)
        advice = [pytorch.export_classifier(output, model, state, metadata)]
    else:
        et.export(output, *verbs.serving(run_dir, weights), metadata=metadata)
        advice = []
    description = export_files.description_of(output)
    print(f"Wrote {output} ({format}), which {description.name} describes.", *advice, sep="\n")


def report(
    runs: tuple[Path, ...],
    /,
    *,
    output: Path | None = None,
    review: bool = True,
    overwrite: bool = False,
) -> None:
    """Writes one HTML page with the settings, scores, curves, pictures and speed of runs.

    Args:
        runs: The run folders.
        output: The file to write. By default report.html in the first run's folder.
        review: For classify and regress, score the best weights in detail, and show mistakes.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    from eqtrain.report.page import write_report

    write_report(runs, output, _review if review else lambda run_dir: None, overwrite=overwrite)


def _review(run_dir: Path) -> Any:
    recipe = RunFolder(run_dir).recipe()
    if recipe not in RECIPES or not importlib.util.find_spec(f"eqtrain.recipes.{recipe}.review"):
        return None
    print(f"Applying {run_dir} to its validation data. --no-review skips this.", file=sys.stderr)
    return _module(recipe, "review").review(run_dir)


def models() -> None:
    """Lists the names that --model.name of classify and regress takes, family by family."""
    from eqtrain.vision.catalogue import FAMILIES

    for family, names in FAMILIES.items():
        label = f"{family.__name__:<9}"
        print(
            textwrap.fill(
                " ".join(names),
                80,
                initial_indent=label,
                subsequent_indent=" " * 9,
                break_on_hyphens=False,
            )
        )


def _recipe_of(run_dir: Path) -> str:
    recipe = RunFolder(run_dir).recipe()
    if recipe not in RECIPES:
        raise et.InputError(
            f"{run_dir} is not the run of a recipe, so only the program that made it knows its "
            "model. Run that program again to resume, or call eqtrain.export from it."
        )
    return recipe


def _module(recipe: str, name: str) -> Any:
    return importlib.import_module(f"eqtrain.recipes.{recipe}.{name}")


def _call(fn: Callable[..., None], name: str, args: list[str]) -> None:
    """Runs a command. One that loads a run's model also takes `--model.builder`."""
    prog, names = f"eqtrain {name}", list(inspect.signature(fn).parameters)
    if fn is not report and names[:1] != ["run_dir"] and "pretrained" not in names:
        return call_with_flags(fn, args, prog)
    early = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    early.add_argument("--model.builder", dest="builder")
    own, args = early.parse_known_args(args)
    help = "The function that built the run's model, if that is your own, as MODULE:FUNCTION."
    listed = Option("model.builder", str | None, None, kit.ModelOptions, "builder", help=help)
    with own_model.naming(own.builder):
        call_with_flags(fn, args, prog, also=[listed])


def _list_commands(prog: str, commands: Mapping[str, str], args: list[str]) -> NoReturn:
    if args and not _asks_for_help(args):
        raise et.InputError(f"`{prog}` has no command {args[0]!r}. {suggest(args[0], commands)}")
    lines = (f"  {name:<13}{summary}" for name, summary in commands.items())
    print(f"usage: {prog} COMMAND [--help]\n", *lines, sep="\n")
    raise SystemExit(0 if args else 2)


def _asks_for_help(args: list[str]) -> bool:
    return args[:1] in (["-h"], ["--help"])
