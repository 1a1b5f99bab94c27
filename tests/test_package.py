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
from eqtrain.config.values import options_of, to_plain
from eqtrain.config.yaml import dump_yaml
from eqtrain.run.resume import record
from tests import processes
from tests.docs.pages import PAGES
from tests.docs.tables import API_ROW


@pytest.mark.parametrize("package", ["", "data", "ops", "vision"])
def test_type_checkers_see_the_names_of_the_manual(package):
    """A stub exports only what it imports as `name as name`, although more works when run."""
    stub = Path(et.__file__).parent / package / "__init__.pyi"
    aliases = [x for x in ast.walk(ast.parse(stub.read_text())) if isinstance(x, ast.alias)]
    rows = API_ROW.findall(PAGES["api"].read_text(encoding="utf-8"))
    listed = {name for where, _, name in (x.rpartition(".") for x in rows) if where == package}
    assert listed and listed <= {alias.name for alias in aliases if alias.asname == alias.name}


def test_a_compiler_without_a_card_leaves_jax_on_the_cpu_and_no_import_hook(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    script = f"""
import os, sys
os.environ.pop("JAX_PLATFORMS", None)
sys.path.append({str(tmp_path)!r})
def hooks():
    return [x for x in sys.meta_path if type(x).__module__.startswith("eqtrain")]
import eqtrain
if eqtrain._base.machine.runs_on_cpu():
    waiting = len(hooks())
    import jax
    print(waiting, jax.config.jax_platforms, hooks())
"""
    if not (printed := processes.run("-c", script).strip()):
        pytest.skip("This machine has an accelerator.")
    assert printed == "1 cpu []"


def test_importing_starts_no_device_and_changes_no_setting():
    script = """
import sys, eqtrain
assert "jax" not in sys.modules
import jax, equinox, optax
settings = dict(jax.config.values)
from eqtrain import *
assert dict(jax.config.values) == settings
assert not any(type(finder).__module__.startswith("eqtrain") for finder in sys.meta_path)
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
    assert not re.search(r"\| +(jax|bs4|filelock)\n", printed)

    def flags(cls, prefix):
        for field in options_of(cls):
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
        texts = [record._as_json(dict(record._settings(x, ""))) for x in (config, loaded)]
        assert texts[0] == texts[1]
