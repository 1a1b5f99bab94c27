"""`--plan` on whole programs, and what the compilers do to a process."""

import functools
import os
import runpy
import sys

import equinox as eqx
import jax
import optax
import pytest

import eqtrain as et
from eqtrain.plans.traffic import count_traffic
from examples import language_model as lm
from tests import models, processes
from tests.recipes.commands import command
from tests.test_language_model import plain_step

RECIPES = {
    "vae": """--model.encoder-widths 8 --model.encoder-strides 2 --model.decoder-widths 8
        --model.decoder-strides 2""",
    "classify": "--model.name resnet4 --image-size 8",
    "regress": "--model.name resnet4 --image-size 8 --head-width 8",
    "superres": "--model.width 4 --model.depth 1 --model.components 6 --patch.size 8",
    "particles": "--model.width 8 --model.depth 1",
}


@pytest.fixture(autouse=True)
def writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("hardware", "name"), [("h100x8", "H100"), ("tpu-v5ex8", "TPU v5 lite")])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_compiles(recipe, hardware, name, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        command(recipe, "train --batch-size 8 --plan", hardware, RECIPES[recipe])
    title, *rows = capsys.readouterr().out.splitlines()
    assert title.startswith("A step on 8 × ") and name in title and title.endswith(": fits")
    assert any("all-reduce" in row for row in rows)


def test_the_language_model_is_planned_across_nodes_and_joins_no_process(capsys, monkeypatch):
    flags = "--plan h100x16 --layout fsdp --fsdp-within node --model-axis-size 2 --depth 1"
    monkeypatch.setattr(sys, "argv", ["", *flags.split(), "--distributed.auto"])
    monkeypatch.setattr(et.kit.DistributedConfig, "start", lambda self: pytest.fail("It joined"))
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(processes.ROOT / "examples/language_model.py"), run_name="__main__")
    assert "replica 2 × data 4 × model 2, FSDP" in capsys.readouterr().out


def test_the_language_model_sends_no_more_than_a_plain_step():
    flags = "--plan h100x8 --model-axis-size 2 --width 256 --heads 4 --depth 2"
    config, adamw = et.parse_config(lm.Config, flags.split()), optax.adamw(1e-3)
    layout, build = config.make_layout(explicit=True), functools.partial(lm.Transformer, config)
    batch = {name: x[:32] for name, x in lm.encode(lm.read_text(None), config.length).items()}
    plan = et.plan(et.make_step(lm.loss_fn, adamw, layout=layout, donate=True), build, batch)

    plain, state = plain_step(layout, adamw, eqx.filter_eval_shape(build, models.KEY))
    sent, _ = count_traffic(plain.lower(state, batch).compile().as_text(), 8)
    assert sum(plan.sent.values()) <= sum(sent.values())


def test_a_program_that_builds_its_own_model_is_planned(capsys):
    config = et.TrainConfig(5, "run", batch_size=16, plan="a100x4")
    loader = config.make_loader(models.pictures())
    step = config.make_step(models.conv_loss, loader)
    model, model_state = models.conv_net()
    state = step.init(model, key=models.KEY, model_state=model_state)
    assert isinstance(state.step, jax.ShapeDtypeStruct)
    with pytest.raises(SystemExit, match=r"^0$"):
        config.fit(step, state, loader)
    assert "4 × NVIDIA A100" in capsys.readouterr().out


def test_a_run_that_exists_is_planned_and_left_as_it_is(tmp_path_factory, capsys):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = tmp_path_factory.mktemp("run")
    (folder / "config.yaml").write_text("eqtrain_run: 1\nrecipe: classify\nconfig: {devices: 16}")
    before = contents()
    with pytest.raises(SystemExit, match=r"^0$"):
        command("resume", folder, "--plan h100x16", RECIPES["classify"])
    assert "16 × NVIDIA H100" in capsys.readouterr().out
    assert contents() == before


@pytest.fixture
def plain_environment(monkeypatch):
    """As a user has it. Only the switch that keeps libtpu off the network stays."""
    for name in list(os.environ):
        if name.startswith(("JAX_PLATFORMS", "TPU_", "ALLOW_")) and name != "TPU_SKIP_MDS_QUERY":
            monkeypatch.delenv(name)


@pytest.mark.parametrize("imports", ["eqtrain, jax", "jax, eqtrain"])
def test_a_cpu_run_is_silent_and_starts_no_compiler(imports, plain_environment):
    script = f"""
import {imports}, os
print(jax.numpy.ones(2).sum(), "libtpu.so" in open("/proc/self/maps").read())
print("JAX_PLATFORMS" in os.environ)
"""
    assert processes.run("-c", script).split() == ["2.0", "False", "False"]


@pytest.mark.parametrize("start", ["", "import jax; jax.devices()"], ids=["cold", "jax_started"])
@pytest.mark.parametrize("kinds", [["h100"], ["h100", "tpu-v5e"]], ids="+".join)
def test_planning_leaves_every_setting_as_it_was(start, kinds, plain_environment):
    script = f"""
{start}
import os, jax, eqtrain as et
from tests.run import planned
before = dict(os.environ), dict(jax.config.values)
for kind in {kinds}:
    assert planned.plan(et.fsdp(et.virtual_devices(kind, 1))).fits
assert (dict(os.environ), dict(jax.config.values)) == before
print(jax.default_backend())
"""
    printed = processes.run("-c", script)
    # If JAX starts before eqtrain is imported, it complains of the hardware that it cannot find.
    assert (printed.splitlines()[-1] if start else printed.strip()) == "cpu"
