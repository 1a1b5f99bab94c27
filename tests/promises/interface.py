"""What the manual and `--help` show, as facts, such that a compatible change only adds some.

`interface.yaml` has one YAML document for each release.
`python -m tests.promises.interface` writes what has been added since into `unreleased.yaml`, and
with `--release` moves that to the end of `interface.yaml`.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import itertools
import os
import re
import sys
import typing
from pathlib import Path
from unittest import mock

import yaml

import eqtrain as et
from eqtrain import cli
from eqtrain.check.command import check
from eqtrain.config.values import options_of
from eqtrain.data import commands
from eqtrain.program.image_model import ImageModelConfig
from eqtrain.report.plot import plot
from eqtrain.vision.catalogue import _BUILDERS
from tests.docs.pages import PAGES

SNAPSHOT = Path(__file__).with_name("interface.yaml")
UNRELEASED = SNAPSHOT.with_name("unreleased.yaml")
NAMESPACES = "eqtrain", "eqtrain.data", "eqtrain.vision", "eqtrain.kit", "eqtrain.ops"
FAMILIES = "resnet18", "vit_s_patch16", "mixer_s_patch16", "cait_xxs_24", "ceit_t", "cvt-13"
FAMILIES += "tnt_s_patch16", "botnet_t3"
OPERATORS = [f"__{name}__" for name in ("call", "len", "iter", "getitem", "neg", "truediv")]
OPERATORS += [f"__{side}{name}__" for name in ("add", "sub", "mul") for side in ("", "r")]
MODEL_METHODS = {
    "vae": ("VAE", "__call__", "encode", "decode", "generate"),
    "regress": ("Regressor", "__call__"),
    "superres": ("Thera", "magnify"),
}
# Only eqtrain makes these, so their constructors are no promise.
RETURNED = et.Step, et.Event, et.Result, et.Context, et.TrainState, et.PostMortem
RETURNED += et.NonFiniteError, et.Interrupted, et.Plan, et.data.ImageSource


def public_names():
    for namespace in NAMESPACES:
        module = importlib.import_module(namespace)
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{namespace}.{name}", value


@functools.cache
def manual():
    """The pages for users, and the docstrings that the API page adds."""
    pages = [x.read_text(encoding="utf-8") for name, x in PAGES.items() if name != "contributing"]
    return "\n".join([*pages, *(value.__doc__ or "" for _, value in public_names())])


def is_mentioned(name):
    """Whether the manual has `name` as code, or as an entry in a docstring's list."""
    return re.search(rf"(?m)((?<!nnx)[`.]|def ){name}\b|^ +{name}:", manual()) is not None


def is_shown(cls, name):
    """Whether the API page lists this member, which takes a docstring, or the manual uses it."""
    if name.startswith("_"):
        return name in OPERATORS
    public = [ImageModelConfig, *(value for _, value in public_names())]  # A base of public ones.
    source = "".join(inspect.getsource(base) for base in cls.__mro__ if base in public)
    has_docstring = name in documented_attributes(source) or any(
        is_routine(member := inspect.getattr_static(base, name, None)) and member.__doc__
        for base in cls.__mro__
        if base in public and name in vars(base)
    )
    is_argument = cls not in RETURNED and name in getattr(cls, "__match_args__", ())
    return bool(has_docstring) or is_argument or is_mentioned(name)


@functools.cache
def documented_attributes(source):
    """The names that are declared or assigned right above a string."""
    bodies = [
        x.body for x in ast.walk(ast.parse(source)) if isinstance(x, ast.ClassDef | ast.FunctionDef)
    ]
    return {
        re.match(r"(self\.)?(\w+)", ast.unparse(first))[2]
        for body in bodies
        for first, second in itertools.pairwise(body)
        if isinstance(first, ast.Assign | ast.AnnAssign)
        and isinstance(getattr(second, "value", None), ast.Constant)
        and isinstance(second, ast.Expr)
    }


def is_routine(member):
    return inspect.isroutine(member) or isinstance(member, property)


def spell(value):
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}()"
    return value.as_posix() if isinstance(value, Path) else getattr(value, "__name__", repr(value))


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in choices(part)]


def signature(fn):
    """A new option with a default adds a fact. A new one without changes the first."""
    parameters = [x for x in inspect.signature(fn).parameters.values() if x.name[0] != "_"]
    required = [x.name for x in parameters if x.default is x.empty and "VAR" not in x.kind.name]
    facts = [f"needs {' '.join(required) or 'nothing'}"]
    for place, x in enumerate(parameters):
        form = {"POSITIONAL_ONLY": f"{place}/", "POSITIONAL_OR_KEYWORD": f"{place}."}
        form |= {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ""}
        default = "" if x.default is x.empty else f"={spell(x.default)}"
        facts.append(f"{form[x.kind.name]}{x.name}{default}")
        facts += [f"{x.name} takes {choice}" for choice in choices(x.annotation)]
        if dataclasses.is_dataclass(x.default):
            facts += settings(x.default, f"{x.name}.")
    return facts


def members(path, cls):
    """A class's constructor, bases and attributes, and then each method that it defines."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("eqtrain")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    with contextlib.suppress(AttributeError, TypeError, OSError):  # It has no `__init__` of ours.
        names |= set(re.findall(r"self\.(\w+)(?=[,:]| =)", inspect.getsource(cls.__init__)))
    facts = [f"has {name}" for name in sorted(names) if is_shown(cls, name)]
    facts += [f"free_on_resume has {x}" for x in sorted(getattr(cls, "free_on_resume", ()))]
    if cls is et.Logger or issubclass(cls, tuple):  # Users implement or unpack all of these.
        facts.append(f"only {' '.join(getattr(cls, '_fields', None) or sorted(facts))}")
    if issubclass(cls, BaseException):
        facts += [f"is {base.__name__}" for base in cls.__mro__[1:-2]]
    if cls not in RETURNED and cls is not et.Logger and not inspect.isabstract(cls):
        with contextlib.suppress(ValueError):  # A plain exception has no signature.
            facts += signature(cls)
    yield path, facts
    for name in sorted(names):
        method = getattr(cls, name, None)
        is_public = name == "__call__" or (name[0] != "_" and is_shown(cls, name))
        if is_public and (inspect.isfunction(method) or inspect.ismethod(method)):
            yield f"{path}.{name}", signature(method)


def settings(config, prefix=""):
    for field in options_of(config):
        name, value = prefix + field.name, getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from settings(value, f"{name}.")
        else:
            yield f"{name}={spell(value)}"
            yield from (f"{name} takes {choice}" for choice in choices(field.type))


def flags(command):
    """Those that the command's help lists."""
    with (
        mock.patch.dict(os.environ, COLUMNS="80"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command.split(), "--help"])
    entries = re.findall(r"(?m)^[│ ] (--\w[\w.-]*)(?:, (--[\w.-]+))?", printed.getvalue())
    return [flag for entry in entries for flag in entry if flag]


def recipe(name):
    config, model, train, verbs = (
        importlib.import_module(f"eqtrain.recipes.{name}.{module}")
        for module in ("config", "model", "train", "verbs")
    )
    defaults = list(settings(config.Config()))
    yield f"eqtrain {name} train", flags(f"{name} train") + defaults
    for preset, values in config.PRESETS.items():
        yield f"eqtrain {name} train --preset {preset}", [x for x in settings(values) if "=" in x]
    for verb in verbs.VERBS:
        command = f"{name} {verb.__name__.rstrip('_')}"
        yield f"eqtrain {command}", flags(command) + signature(verb)
    yield config.__name__, [x for x in vars(config) if x.endswith("Config") or x == "PRESETS"]
    yield f"{model.__name__}.load", signature(model.load)
    cls, *methods = MODEL_METHODS.get(name, [None])
    for method in methods:
        yield f"{model.__name__}.{cls}.{method}", signature(getattr(getattr(model, cls), method))
    yield f"{train.__name__}.train", signature(train.train)


def current():
    found = {}
    for path, value in public_names():
        if inspect.isclass(value):
            found.update(members(path, value))
        elif isinstance(value, tuple | float):
            found[path] = list(value) if isinstance(value, tuple) else [value]
        else:
            found[path] = choices(value) or signature(value)
    for family in FAMILIES:
        options = [x for x in signature(_BUILDERS[family]) if re.match(r"\w+(=| takes)", x)]
        shown = [x for x in options if is_mentioned(re.split("[= ]", x)[0])]
        found[f"eqtrain.vision.create_model({family})"] = shown
    found["eqtrain"] = [*cli.RECIPES, *cli.TOOLS]
    for tool in (cli.export, cli.models, cli.report, plot, commands.inspect, commands.pack, check):
        found[f"eqtrain {tool.__name__}"] = flags(tool.__name__) + signature(tool)
    for name in cli.RECIPES:
        found.update(recipe(name))
    return found


def read(*paths):
    merged = {}
    for path in paths:
        for document in yaml.safe_load_all(path.read_text(encoding="utf-8")):
            for name, facts in document.items():
                merged.setdefault(name, []).extend(facts)
    return merged


def released():
    return read(SNAPSHOT)


def recorded():
    return read(SNAPSHOT, UNRELEASED)


def lacking(facts, others):
    """What is in `facts` and not in `others`."""
    gone = [name for name in facts if name not in others]
    kept = (name for name in facts if name in others)
    return gone + [f"{name}: {x}" for name in kept for x in facts[name] if x not in others[name]]


if __name__ == "__main__":
    old, added = released(), {}
    for name, facts in current().items():
        new = [fact for fact in facts if fact not in old.get(name, ())]
        if new or name not in old:
            added[name] = new
    text = yaml.safe_dump(added, default_flow_style=None, width=96, allow_unicode=True)
    if sys.argv[1:] == ["--release"]:
        with SNAPSHOT.open("a", encoding="utf-8") as file:
            file.write(f"---\n{text}")
        text = "{}\n"
    UNRELEASED.write_text(text, encoding="utf-8")
