"""Help, and what a command says about its flags."""

import dataclasses
import enum
import re
import shlex
import warnings
from pathlib import Path
from typing import Annotated, Literal

import pytest
import tyro

import eqtrain as et
from eqtrain.config.parse import call_with_flags


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Net:
    """The network.

    Attributes:
        use_bias: Add a bias.
    """

    depth: int = 2
    """Its number
    of blocks."""
    use_bias: bool = True

    def __post_init__(self):
        et.kit.require_at_least(1, depth=self.depth)


@dataclasses.dataclass(frozen=True)
class Config:
    """Paints
    things:
    - walls
    - doors

    Example:
        paint --text a.txt --net.no-use-bias
    """

    rate: float
    """How fast."""
    net: Net = Net(depth=3)
    size: int | tuple[int, int] | None = (8, 9)
    colour: Colour = Colour.RED
    kinds: tuple[Literal["a", "b"], ...] = ()
    title: Annotated[str, tyro.conf.arg(metavar="WORDS", help="What it is called.")] = "a b"
    text: Path | None = None
    """What to read."""


def verb(run_dir: Path, images: tuple[Path, ...] = (), /, *, top_k: int = 5, flip: bool = False):
    """Applies a run.

    Args:
        run_dir: The run
            folder.
        top_k: How many.
    """
    et.kit.require_at_least(1, top_k=top_k)


@pytest.fixture
def help_of(capsys, monkeypatch):
    def help_of(parse, *args, **options):
        monkeypatch.setenv("COLUMNS", "80")
        with pytest.raises(SystemExit, match="0"):
            parse(*args, **options)
        return capsys.readouterr().out

    return help_of


EXPECTED = """\
usage: paint [OPTIONS]

Paints things:
- walls
- doors

Example:
    paint --text a.txt --net.no-use-bias

Main options:
  --text PATH               What to read.
  --net.use-bias, --net.no-use-bias
                            Add a bias. (default: on)

More options:
  --rate NUMBER             How fast. (required)
  --size N|N N              (default: 8 9)
  --colour RED|BLUE         (default: RED)
  --kinds a|b ...
  --title WORDS             What it is called. (default: 'a b')
  --config PATH             Take options from this YAML file or run folder.

Net:
  The network.
  --net.depth N             Its number of blocks. (default: 3)

The value None unsets an option, as in --size None.
"""


def test_the_help_of_any_dataclass_opens_with_the_flags_of_its_example(help_of):
    assert help_of(et.parse_config, Config, ["-h"], prog="paint") == EXPECTED


def test_the_help_of_a_function_names_its_arguments(help_of):
    printed = help_of(call_with_flags, verb, ["--help"], "apply")
    assert printed.startswith(
        "usage: apply RUN_DIR [IMAGES ...] [OPTIONS]\n\nApplies a run.\n\nArg"
    )
    assert re.search(r"RUN_DIR +The run folder\.\n.*--top-k N +How many\. \(def", printed, re.S)


@pytest.mark.parametrize("cls", [Config, et.kit.BackboneTrainConfig])
def test_help_lists_the_flags_that_are_parsed(help_of, cls):
    def flags(text):
        return set(re.findall(r"(?m)(?:^[│ ] |, )(--\w[\w.-]*)", text)) - {"--help", "--config"}

    assert flags(help_of(et.parse_config, cls, ["-h"])) == flags(
        help_of(tyro.cli, cls, args=["-h"])
    )


def test_help_shows_the_values_of_the_chosen_preset(help_of):
    presets = {"deep": Config(0.5, Net(depth=70))}
    printed = help_of(et.parse_config, Config, ["--preset", "deep", "-h"], presets=presets)
    assert "blocks. (default: 70)" in printed


def test_a_new_default_keeps_the_help_and_the_placeholder_unless_the_type_changes(help_of):
    @dataclasses.dataclass(frozen=True)
    class Short(et.FitConfig):
        steps: int | str = "1ep"
        eval_every: int = 7

    printed = help_of(et.parse_config, Short, ["-h"])
    assert re.search(r"--steps DURATION +How long to train", printed)
    assert re.search(r"--eval-every N +Steps or epochs between", printed)


def test_a_class_without_a_source_file_has_help(help_of):
    namespace = {"__doc__": "Counts.\n\nArgs:\n    n: How many."}
    cls = dataclasses.make_dataclass("Made", [("n", int, 1)], namespace=namespace)
    assert re.search(r"--n N +How many", help_of(et.parse_config, cls, ["-h"]))


def test_subcommands_keep_their_help(help_of):
    @dataclasses.dataclass
    class Either:
        net: Net | None = None

    assert "net:net" in help_of(et.parse_config, Either, ["--help"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--rate 2", "--rate is given more than once, so --rate 2 counts and --rate 1 is dropped"),
        ("--rate=2 --rate 3", "--rate 3 counts and --rate 1 --rate 2 is dropped"),
        ("--net.use_bias --net.no-use-bias", "no-use-bias counts and --net.use-bias is dropped"),
        ("--kinds a --kinds b", "--kinds a is dropped. Put several values after one flag"),
        ("--size 2 3 --size 2 4", "--size 2 3 is dropped"),
        ("--preset a --preset b", "--preset a is dropped"),
    ],
)
def test_a_repeated_flag_that_drops_a_value_says_so(args, message):
    presets = {"a": Config(0), "b": Config(0)}
    with pytest.warns(et.EqtrainWarning, match=message) as caught:
        et.parse_config(Config, ["--rate", "1", *args.split()], presets=presets)
    assert len(caught) == 1


def test_a_repeat_is_judged_by_the_values_that_the_flag_takes():
    with warnings.catch_warnings(action="error"):
        call_with_flags(
            verb, shlex.split("--top_k=2 --flip --top-k 2 run --flip a -- --top-k 3"), ""
        )
    with pytest.warns(et.EqtrainWarning, match="--top-k 3 counts and --top-k 2 is dropped"):
        call_with_flags(verb, shlex.split("--top-k 2 run --top-k 3"), "")


def test_an_error_about_an_argument_also_names_its_flag(capsys):
    with pytest.raises(SystemExit, match="2"):
        et.parse_config(Config, ["--rate", "1", "--net.depth", "0"])
    assert capsys.readouterr().err.endswith("\nOn the command line, depth is --net.depth.\n")
    with pytest.raises(et.InputError, match="On the command line, top_k is --top-k"):
        call_with_flags(verb, ["run", "--top-k", "0"], "")


@pytest.mark.parametrize(
    ("message", "is_named"),
    [
        ("Lower `top_k`, or flip it.", True),
        ("It does not fit (top_k=9).", True),
        ("Lower top_k (--top-k).", False),
        ("Cannot read runs/top_k, top_k.csv or the column 'top_k'.", False),
    ],
)
def test_only_a_word_that_is_an_arguments_name_gets_its_flag(message, is_named):
    def failing(*, top_k: int = 5, flip: bool = False):
        raise et.InputError(message)

    with pytest.raises(et.InputError) as caught:
        call_with_flags(failing, [], "")
    notes = getattr(caught.value, "__notes__", [])
    assert notes == ["On the command line, top_k is --top-k."] * is_named


def test_help_leaves_out_what_a_docstring_says_to_pythons_users(capsys):
    with pytest.raises(SystemExit):
        et.parse_config(et.TrainConfig, ["--help"])
    text = capsys.readouterr().out
    assert ("--batch-size" in text, ">>>" in text, "See also" in text) == (True, False, False)


def test_a_wandb_flag_without_a_project_gets_a_warning():
    with pytest.warns(et.EqtrainWarning, match="wandb.name has no effect without --wandb.project"):
        et.parse_config(et.TrainConfig, ["--steps", "1", "--wandb.name", "first"])
