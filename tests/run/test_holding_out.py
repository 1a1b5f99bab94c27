"""What a program validates on: never its test split, and never what its weights have seen."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml

import eqtrain as et
from eqtrain._base.stored_runs import begun_before_0_3
from tests.models import KEY, one_device

X = np.random.default_rng(0).integers(256, size=(60, 5, 5), dtype="uint8")


def loss_fn(w, batch, key):
    return ((w - batch["image"] / 255) ** 2).mean()


STEP = one_device(loss_fn, optax.sgd(0.1))


def train(config):
    parts = config.open_splits(config.data)
    loader, valid, test = (x and config.make_loader(x) for x in parts)
    config.fit(STEP, STEP.init(jnp.zeros(()), key=KEY), loader, valid=valid, test=test)
    return [x and {example["image"].tobytes() for example in x} for x in parts]


@pytest.fixture
def config():
    np.savez("a.npz", x_train=X[:50], x_test=X[50:])
    return et.kit.ImageTrainConfig(1, Path("a"), data=Path("a.npz"), batch_size=4, quiet=True)


def test_the_test_split_is_validated_on_only_if_asked(config):
    assert list(map(len, train(config))) == [45, 5, 10]
    assert "loss" in json.loads(Path("a/summary.json").read_text())["test"]
    asked = et.parse_config(et.kit.ImageTrainConfig, ["--steps", "1", "--validate-on-test"])
    assert list(map(len, asked.open_data(config.data))) == [50, 10]


@pytest.mark.parametrize("run_dir", [None, "run"])
def test_the_test_split_is_scored_at_the_end_with_the_best_weights(run_dir):
    def batches(shade):
        return [{"image": np.full(4, 255 * shade, "f4")}]

    def fit(test, **options):  # The weight rises as 1 - 0.8 ** step, past the best for validation.
        config = et.FitConfig(6, run_dir, eval_every=1, quiet=True, **options)
        state = STEP.init(jnp.zeros(()), key=KEY)
        return et.fit(STEP, state, batches(1) * 6, config, valid=batches(0.36), test=test)

    assert fit(batches(0), stop_at=3).test == {}
    result = fit(batches(0))
    assert (result.best_step, result.test) == (2, {"loss": pytest.approx(0.36**2)})
    several = {"a": batches(1), "b": lambda state: {"weight": state.model}}
    assert fit(several).test == pytest.approx({"a/loss": 0.64**2, "b/weight": 0.36})
    with pytest.raises(et.InputError, match=r"`test` holds a .* read only once"):
        fit(iter(batches(0)))


@pytest.mark.parametrize("change", [{"seed": 1}, {"valid_fraction": 0.3}])
def test_a_run_keeps_the_split_of_the_one_that_it_starts_from(config, change):
    first = train(config)
    shutil.move("a.npz", "moved.npz")
    second = dataclasses.replace(
        config, run_dir=Path("b"), init_weights=Path("a"), data=Path("moved.npz"), **change
    )
    assert train(second) == first
    shutil.rmtree("a")
    assert train(dataclasses.replace(second, steps=2)) == first


def test_a_start_that_would_validate_on_seen_images_is_refused(config):
    train(config)
    options = {"run_dir": Path("b"), "init_weights": Path("a")}
    with pytest.raises(et.InputError, match="--fold 1/5 would validate on"):
        et.kit.BackboneTrainConfig(1, fold="1/5", **options).open_data(config.data)
    np.savez("a.npz", x=X)
    with pytest.raises(et.InputError, match="have changed"):
        train(dataclasses.replace(config, **options))


def test_a_run_that_was_begun_before_keeps_its_leaks(config):
    np.savez("a.npz", x_train=X[:50], x_test=X[45:])
    with begun_before_0_3(True):
        loader, valid = (config.make_loader(x) for x in et.data.open_images("a.npz")[:2])
    config.fit(STEP, STEP.init(jnp.zeros(()), key=KEY), loader, valid=valid)
    stored = yaml.safe_load(Path("a/config.yaml").read_text())
    Path("a/config.yaml").write_text(yaml.safe_dump(stored | {"versions": {"eqtrain": "0.2.0"}}))
    for steps in 2, 3:
        parts = train(dataclasses.replace(config, steps=steps))
        assert [x and len(x) for x in parts] == [50, 15, None]
