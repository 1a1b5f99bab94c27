"""Starting a recipe from an earlier run: its architecture, a new head, adapters and unfreezing."""

import dataclasses
import json
import shutil
from pathlib import Path

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.recipes.classify import data as classify_data
from eqtrain.recipes.classify.config import PRESETS as CLASSIFY_PRESETS, Config
from eqtrain.recipes.classify.model import load
from eqtrain.recipes.particles.config import Config as ParticlesConfig
from eqtrain.recipes.regress import data as regress_data, model as regress_model
from eqtrain.recipes.regress.config import PRESETS as REGRESS_PRESETS, Config as RegressConfig
from eqtrain.recipes.superres.config import Config as SuperresConfig
from eqtrain.recipes.vae.config import Config as VAEConfig
from tests.models import assert_identical
from tests.recipes.commands import command, refusal

VIT = "--model.name vit_s_patch16 --model.width 16 --model.depth 1 --model.heads 2"
VIT += " --model.patch-size 4"
QUICK = "--devices 1 --batch-size 32 --optimizer.warmup 0 --valid-fraction 0.3"


def fit_a_number(config, **options):
    """Runs `config` on the smallest model there is."""
    step = et.make_step(lambda model, x, key: (model * x).mean(), optax.sgd(0.1))
    state = step.init(jnp.ones(()), key=jax.random.key(0))
    return config.fit(step, state, [np.ones(8, "f4")], **options)


def describe_run(folder, config):
    """A run with these options but not their model, since inheriting reads only the options."""
    fit_a_number(dataclasses.replace(config, run_dir=folder, steps=0, quiet=True))
    return folder


def parse(cls, *args):
    return et.parse_config(cls, " ".join(map(str, args)).split())


def numbered(targets):
    return et.data.open_images(
        {"image": np.full((len(targets), 8, 8), 99, "u1"), "target": targets}
    )[0]


@pytest.mark.parametrize(
    ("cls", "flags"),
    [
        (Config, VIT),
        (RegressConfig, "--model.name resnet4"),
        (VAEConfig, "--model.encoder-widths 8 --model.encoder-strides 2 --model.decoder-widths 8 "
         "--model.decoder-strides 2"),
        (SuperresConfig, "--model.backbone rdn --model.add-mean"),
        (ParticlesConfig, "--model.name egnn --model.depth 2"),
    ],
)  # fmt: skip
def test_the_architecture_is_taken_from_the_run_and_named(cls, flags, tmp_path, capsys):
    source = parse(cls, flags)
    config = parse(cls, "--init-weights", describe_run(tmp_path, source)).inherit("model")
    assert (config.model, config.given.model) == (source.model, cls.model)
    assert f"Taken from {tmp_path}: --model." in capsys.readouterr().err


def test_a_flag_is_honoured_even_if_it_gives_the_default(tmp_path, capsys):
    describe_run(
        tmp_path, parse(SuperresConfig, "--model.add-mean --model.depth 2 --model.width 8")
    )
    flags = "--model.no-add-mean --model.depth=4 --init-weights"
    model = parse(SuperresConfig, flags, tmp_path).inherit("model").model
    assert (model.add_mean, model.depth, model.width) == (False, 4, 8)
    assert (
        f"not taken from {tmp_path}: --model.depth 2, --model.add-mean" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("targets", "flags", "scaling"),
    [
        ([40.0, 70.0], "", (50, 20)),
        ([40.0, 70.0], "--target-column weight", (55, 15)),
        ([40.0, 70.0], "--target-std 5", (50, 5)),
        ([480.0, 840.0], "", (660, 180)),
        ([0.0, 1.0], "", (0.5, 0.5)),
        ([0.0, 1.0], "--target-mean 50 --target-std 20", (50, 20)),
    ],
)
def test_a_regressor_keeps_its_head_only_with_its_scaling(
    targets, flags, scaling, tmp_path, capsys
):
    describe_run(tmp_path, RegressConfig(target_mean=50, target_std=20))
    config = parse(RegressConfig, flags, "--init-weights", tmp_path).inherit()
    config = regress_data.complete_config(config, numbered(np.array(targets)))
    assert (config.target_mean, config.target_std) == scaling
    assert (
        bool(config.init_only) == ("new head" in capsys.readouterr().err) == (scaling != (50, 20))
    )


def test_a_new_class_gives_a_new_head_even_if_only_validation_has_it(tmp_path):
    describe_run(tmp_path, Config(classes=("a", "b")))
    images = np.arange(4 * 64, dtype="u1").reshape(4, 8, 8)
    data = {"x_train": images[:2], "y_train": np.array(["a", "b"])}
    data |= {"x_valid": images[2:], "y_valid": np.array(["a", "c"])}
    config = parse(Config, "--init-weights", tmp_path).inherit()
    with pytest.warns(et.EqtrainWarning, match="have no class 'c'"):
        train = classify_data.open_data(config, data).train
    config = classify_data.complete_config(config, train)
    assert (config.classes, config.init_only) == (("a", "b", "c"), ("backbone",))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--unfreeze-at 3", "Nothing is frozen"),
        ("--lora-rank 4", "nothing is adapted"),
        ("--init-only backbone", "among the arrays of init_weights (--init-weights)"),
        ("--model.pretrained vae", "has no backbone"),
        ("--model.pretrained vae/best.h5", "takes a run's folder"),
    ],
)
def test_options_without_an_effect_are_refused(flags, message, capsys):
    describe_run(Path("vae"), VAEConfig())
    assert message in refusal(capsys, "classify train", flags)
    assert not Path("runs").exists()


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """`first.npz` has the digits 0 to 4, `other.npz` 5 to 7, and `last.npz` 5 to 9."""
    folder, source = tmp_path_factory.mktemp("digits"), et.data.digits()
    images, labels = np.stack([x["image"] for x in source]), source.labels
    for name, kept in {"first": range(5), "other": range(5, 8), "last": range(5, 10)}.items():
        rows = np.isin(labels, kept)
        np.savez(
            folder / name, image=images[rows], label=np.char.add("d", labels[rows].astype("U"))
        )
    np.savez(folder / "ink", image=images[:99], target=images[:99].mean((1, 2, 3)))
    return folder


def train(data, run_dir, *flags):
    command("classify train", QUICK, "--data", data, "--run-dir", run_dir, *flags)
    return run_dir


@pytest.fixture(scope="module")
def source(digits):
    flags = "--steps 300 --optimizer.learning-rate 0.02"
    return train(digits / "first.npz", digits / "source", VIT, flags)


def stored(run_dir):
    with h5py.File(run_dir / "model.h5") as file:
        return {name: data[...] for name, data in file.items()}


@pytest.mark.slow
def test_one_flag_fine_tunes_on_other_classes_and_beats_a_new_model(
    source, digits, tmp_path, capsys
):
    few = "--steps 10 --optimizer.learning-rate 0.02"
    tuned = train(digits / "other.npz", tmp_path / "tuned", few, "--init-weights", source)
    assert "new head" in capsys.readouterr().err
    scratch = train(digits / "other.npz", tmp_path / "scratch", few, VIT)
    ours, theirs = (json.loads((x / "summary.json").read_text())["valid"] for x in (tuned, scratch))
    print(ours, theirs)
    assert ours["loss"] < theirs["loss"]
    assert ours["top1"] > theirs["top1"]
    assert load(tuned)[2].classes == ("d5", "d6", "d7")


@pytest.mark.slow
def test_as_many_other_classes_get_a_new_head_too(source, digits, tmp_path, capsys):
    run = train(digits / "last.npz", tmp_path / "run", "--steps 0 --init-weights", source)
    model, before = load(run)[0], load(source, "last")[0]
    assert_identical(model.backbone, before.backbone)
    assert before.head.weight.any()
    assert not model.head.weight.any()
    flags = "--model.width 8 --init-weights", source, "--run-dir", tmp_path / "narrow"
    said = refusal(capsys, "classify train --data", digits / "first.npz", QUICK, *flags)
    assert f"not taken from {source}: --model.width 16" in said


@pytest.mark.parametrize("presets", [CLASSIFY_PRESETS, REGRESS_PRESETS])
def test_the_preset_takes_the_model_of_init_weights_and_resumes_so(presets, tmp_path):
    cls, run = type(presets["finetune"]), tmp_path / "run"
    source = describe_run(tmp_path / "source", parse(cls, VIT, "--channels 1"))
    flags = f"--preset finetune --eval-every 1 --init-weights {source} --run-dir {run}".split()
    for _ in range(2):
        config = et.parse_config(cls, flags, presets=presets).inherit()
        assert (config.model, config.channels) == (parse(cls, VIT).model, 1)
        describe_run(run, dataclasses.replace(config, init_weights=None))


@pytest.mark.slow
def test_an_audit_keeps_the_image_size_of_a_runs_positions(digits, tmp_path):
    run = train(digits / "first.npz", tmp_path / "run", VIT, "--steps 0 --image-size 8 12")
    command("classify audit --data", digits / "other.npz", "--pretrained", run, "--output", run)
    assert (run / "audit.csv").exists()


@pytest.mark.slow
def test_adapters_may_be_added_but_not_frozen(source, digits, tmp_path, capsys):
    first = train(
        digits / "first.npz", tmp_path / "a", "--steps 0 --lora query --init-weights", source
    )
    more = train(
        digits / "first.npz", tmp_path / "b", "--steps 0 --lora query key --init-weights", first
    )
    assert_identical(load(more)[0], load(source, "last")[0])
    flags = "--freeze backbone --init-weights", first, "--run-dir", tmp_path / "c"
    said = refusal(capsys, "classify train --data", digits / "first.npz", QUICK, *flags)
    assert "would freeze the adapters" in said


@pytest.mark.slow
@pytest.mark.parametrize("start", ["--init-weights", "--model.pretrained"])
def test_adapters_and_unfreezing_resume_exactly_without_the_source(start, source, digits, tmp_path):
    shutil.copytree(source, "old/run")
    flags = f"{start} old/run --lora query value --lora-rank 2 --unfreeze-at 3 --steps 6"
    flags += " --optimizer.layer-decay 0.5"
    whole = train(digits / "other.npz", tmp_path / "whole", flags)
    paused = train(digits / "other.npz", tmp_path / "paused", flags, "--stop-at 3")
    shutil.rmtree("old")
    before, held = stored(source), stored(paused)
    backbone = [name for name in before if name.startswith("backbone")]
    assert all(np.array_equal(held[name], before[name]) for name in backbone)

    query = "backbone.blocks.0.attention.query"
    update = 16 / 2 * held[f"{query}.lora_b"] @ held[f"{query}.lora_a"]
    merged = load(paused, "last")[0].backbone.blocks[0].attention.query
    assert type(merged) is et.vision.Dense
    assert abs(update).max() > 1e-4
    np.testing.assert_allclose(merged.weight, held[f"{query}.weight"] + update.T, atol=1e-6)

    train(digits / "other.npz", paused, flags, "--stop-at 4")
    command("resume", paused)
    assert_identical(stored(paused), stored(whole))
    assert not np.array_equal(stored(whole)["backbone.positions"], before["backbone.positions"])

    again = train(digits / "other.npz", tmp_path / "again", "--steps 0", start, whole)
    which = "last" if start == "--init-weights" else "best"
    assert_identical(load(again)[0].backbone, load(whole, which)[0].backbone)


@pytest.mark.slow
def test_a_backbone_goes_to_regress_and_back_with_its_statistics(digits, tmp_path):
    first = train(digits / "first.npz", tmp_path / "a", "--model.name resnet4 --steps 2")
    flags = "--steps 0 --head-width 8 --data", digits / "ink.npz", "--run-dir", tmp_path / "b"
    command("regress train", QUICK, "--model.pretrained", first, *flags)
    last = train(
        digits / "other.npz", tmp_path / "c", "--steps 0 --model.pretrained", tmp_path / "b"
    )
    runs = [load(first), regress_model.load(tmp_path / "b"), load(last)]
    found = [
        (model.backbone.stem, state.get(model.backbone.norm.statistics)) for model, state, _ in runs
    ]
    assert found[0][1]["mean"].any()
    assert eqx.tree_equal(*found)
    assert len({(config.model.mean, config.image_shape) for *_, config in runs}) == 1


def test_outputs_that_the_data_lacks_are_announced(tmp_path, capsys):
    source = describe_run(tmp_path / "source", parse(Config, "--classes 0 1 2"))
    data = {"image": np.full((4, 8, 8), 99, "u1"), "label": np.array([0, 1, 0, 1])}
    for flags, outputs in ("", 3), ("--init-only backbone", 2):
        config = parse(Config, "--valid-fraction 0 --init-weights", source, flags)
        train = classify_data.open_data(config, data).train
        config.introduce(train, None)
        assert len(train.classes) == outputs
        assert ("keeps all 3 outputs" in capsys.readouterr().err) == (outputs == 3)


@pytest.mark.parametrize(
    ("cls", "asked", "used"), [(Config, "top1", "map"), (RegressConfig, "rmse", "loss")]
)
def test_a_best_metric_is_replaced_in_silence_only_if_no_flag_gave_it(cls, asked, used):
    def fit(*flags):
        config = parse(cls, "--steps 1 --quiet --run-dir None", *flags).settle(best_metric=used)
        fit_a_number(config, valid=lambda state: {used: 0.5})

    fit()
    with pytest.warns(et.EqtrainWarning, match=f"metric {asked} does not suit.*metric {used} in"):
        fit("--best-metric", asked)


def test_patience_without_validation_is_dropped_in_silence_only_if_no_flag_gave_it():
    def stored_patience(run_dir, *flags):
        fit_a_number(parse(RegressConfig, "--steps 0 --run-dir", run_dir, *flags))
        return RegressConfig.of_run(run_dir).patience

    assert stored_patience("a") is None
    with pytest.warns(et.EqtrainWarning, match="--patience 10 does not suit.*--patience None in"):
        assert stored_patience("b", "--patience 10") is None
    with pytest.raises(et.InputError, match="needs `valid` data"):
        stored_patience("c", "--patience 3")


def test_the_step_that_unfreezes_repeats_no_warning():
    flags = "--steps 4 --optimizer.warmup 9 --freeze backbone --unfreeze-at 2 --devices 1"
    config = parse(Config, flags, VIT).settle_model(et.data.digits())
    loader = config.make_loader(range(config.batch_size))

    def add_head(backbone, key):
        return {"backbone": backbone, "head": jnp.zeros(2)}

    with pytest.warns(et.EqtrainWarning, match="within its warm-up") as caught:
        _, _, phases = config.start(lambda model, batch, key: 0.0, loader, add_head)
    assert (len(caught), list(phases)) == (1, [2])
