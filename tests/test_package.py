import ast
import dataclasses
import importlib
import re
from pathlib import Path

import jax.numpy as jnp
import jaxtyping
import pytest

import eqtrain as et
from eqtrain._base.errors import import_extra
from eqtrain.cli import RECIPES, TOOLS, main
from eqtrain.config.values import to_plain
from eqtrain.config.yaml import dump_yaml
from eqtrain.run import identity
from tests import processes


def test_type_checkers_see_the_names_that_are_exported():
    tree = ast.parse(Path(et.__file__).with_suffix(".pyi").read_text())
    declared = {
        node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname
    }
    assert declared == set(et.__all__)
    assert all(getattr(et, name).__doc__ for name in et.__all__)


def test_importing_starts_no_device_and_changes_no_setting():
    script = """
import sys, eqtrain
assert "jax" not in sys.modules
import jax, equinox, optax
settings, finders = dict(jax.config.values), list(sys.meta_path)
from eqtrain import *
assert dict(jax.config.values) == settings and sys.meta_path == finders
assert not jax._src.xla_bridge.backends_are_initialized()
heavy = "eqtrain.recipes", "orbax", "tensorboardX", "wandb"
print([name for name in sys.modules if name.startswith(heavy)])
"""
    assert processes.run("-c", script).strip() == "[]"


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_explains_every_option_without_loading_jax(recipe, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    script = processes.ROOT / "examples" / f"train_{recipe}.py"
    printed = processes.run("-X", "importtime", script, "--help")
    assert not re.search(r"\| +jax\n", printed)

    def flags(cls, prefix):
        for field in (field for field in dataclasses.fields(cls) if field.init):
            name = prefix + field.name.replace("_", "-")
            yield from (
                flags(field.type, f"{name}.") if dataclasses.is_dataclass(field.type) else [name]
            )

    entries = re.findall(r"(?m)^  --.*(?:\n   .*)*", printed)
    explained = {x.split()[0].rstrip(",") for x in entries if re.search(r"  .*[^.]\.(\s|$)", x[2:])}
    module = importlib.import_module(f"eqtrain.recipes.{recipe}.config")
    config = module.Config
    assert explained >= set(flags(config, "--"))
    opening = printed[printed.index("usage:") :].splitlines()[:25]
    assert any(line.startswith("  --data PATH") for line in opening)
    examples = [line.split()[3:] for line in opening if line.startswith("    eqtrain")]
    assert examples
    for example in examples:
        et.parse_config(config, example, presets=module.PRESETS)


@pytest.mark.parametrize(
    "args",
    ["", "vae", "vae generate", "superres import", *TOOLS],
)
def test_every_command_has_help(args, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*args.split(), "--help"])
    assert f"usage: eqtrain {args}" in capsys.readouterr().out


@pytest.mark.parametrize("checking", ["1", "0"])
def test_shapes_are_checked_unless_that_is_turned_off(monkeypatch, checking):
    monkeypatch.setenv("EQTRAIN_TYPECHECK", checking)

    @et.typechecked
    def scale(x: jaxtyping.Float[jaxtyping.Array, " n"], factor: float):
        return x * factor

    assert scale(jnp.ones(2), 3).tolist() == [3, 3]
    if checking == "0":
        assert scale(jnp.ones((1, 1)), 3).tolist() == [[3]]
    else:
        with pytest.raises(jaxtyping.TypeCheckError, match=r"(?s)parameter 'x'.*f32\[1,1\]"):
            scale(jnp.ones((1, 1)), 3)


def test_a_shape_error_names_the_argument_and_the_shapes_before_it():
    @et.typechecked
    def dot(a: jaxtyping.Float[jaxtyping.Array, " n"], b: jaxtyping.Float[jaxtyping.Array, " n"]):
        return a @ b

    with pytest.raises(jaxtyping.TypeCheckError, match=r"'b' of dot .* is f32\[1\].*a is f32\[3\]"):
        dot(jnp.ones(3), jnp.ones(1))


def test_no_package_touches_the_private_attributes_of_another():
    """A private name that a package uses on anything but `self` must be one that it defines."""
    root, used, defined = Path(et.__file__).parent, set(), set()
    for path in root.rglob("*.py"):
        package = path.relative_to(root).parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                (defined if isinstance(node.ctx, ast.Store) else used).add((package, node.attr))
            elif isinstance(node, ast.FunctionDef | ast.Name):
                defined.add((package, getattr(node, "name", None) or node.id))
    of_python = {"_replace", "_asdict", "_fields", "_exit"}
    assert {use for use in used - defined if use[1] not in of_python} == set()


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(et.EqtrainError, match=r'needs no_such_module.*install "eqtrain\[plot\]"'):
        import_extra("no_such_module", extra="plot")


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_preset_comes_back_from_its_file_as_the_same_run(recipe, tmp_path):
    module = importlib.import_module(f"eqtrain.recipes.{recipe}.config")
    for config in [module.Config(), *module.PRESETS.values()]:
        (tmp_path / "config.yaml").write_text(dump_yaml(to_plain(config)))
        loaded = et.load_config(module.Config, tmp_path / "config.yaml")
        assert loaded == dataclasses.replace(config, run_dir=config.run_dir.absolute())
        # A resumed run compares the settings as text, where 1 and True would differ.
        texts = [identity._as_json(dict(identity._settings(x, ""))) for x in (config, loaded)]
        assert texts[0] == texts[1]
