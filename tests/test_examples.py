import runpy
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import eqtrain as et
from examples import gan, pinn, sweep
from tests import models

pytestmark = pytest.mark.slow

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart.py"
KEY = jax.random.key(0)


def test_the_quickstart_is_short():
    assert len(QUICKSTART.read_text().splitlines()) < 40


def test_the_quickstart_prints_its_accuracy_on_held_out_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(QUICKSTART))
    model = et.load_weights("runs/quickstart", like=names["Classifier"](KEY))
    images = np.stack([example["image"] for example in names["valid"]])
    accuracy = np.mean(np.argmax(jax.jit(jax.vmap(model))(images), -1) == names["valid"].labels)
    assert accuracy > 0.95
    assert capsys.readouterr().out.endswith(f"Accuracy: {accuracy:.1%}\n")


@pytest.mark.parametrize("example", [pinn, sweep])
def test_the_examples_of_steering_are_short(example):
    assert len(Path(example.__file__).read_text().splitlines()) < 100


def test_the_pinn_finds_the_exact_solution_and_resumes_in_either_phase(tmp_path):
    unbroken = pinn.train(pinn.Config(run_dir=None, quiet=True))
    after_adam = pinn.train(pinn.Config(run_dir=tmp_path, quiet=True, stop_at=500))
    pinn.train(pinn.Config(run_dir=tmp_path, quiet=True, stop_at=503))
    result = pinn.train(pinn.Config(run_dir=tmp_path, quiet=True))
    models.assert_identical(result.state, unbroken.state)
    x, t = np.random.default_rng(0).uniform(size=(2, 200))
    exact = np.sin(np.pi * x) * np.exp(-0.2 * np.pi**2 * t)
    np.testing.assert_allclose(jax.vmap(result.state.model)(x, t), exact, atol=5e-4)
    assert result.valid["error"] < after_adam.valid["error"] / 3


def test_the_sweep_saves_its_best_member(tmp_path, capsys):
    config = sweep.Config(run_dir=tmp_path, quiet=True, rates=(1e-4, 1e-2), seeds=2, steps="5ep")
    result = sweep.train(config)
    sweep.report(config, result)
    _, valid = et.data.split(et.data.digits(), 0.2)
    images = np.stack([example["image"].ravel() / 255 for example in valid])
    winner = et.load_weights(tmp_path / "winner.h5", sweep.build(KEY))
    accuracy = np.mean(np.argmax(jax.vmap(winner)(images), -1) == valid.labels)
    assert accuracy == pytest.approx(max(result.valid[f"accuracy/{i}"] for i in (2, 3)))
    assert accuracy > 0.9 > result.valid["accuracy/0"]
    assert len(capsys.readouterr().out.splitlines()) == 2


@pytest.fixture(scope="module")
def gan_run(tmp_path_factory):
    flags = "--width 32 --batch-size 32 --steps 400 --eval-every 200 --ema 0.98 --quiet"
    rates = "--generator-rate 3e-3 --critic-rate 3e-3"
    run_dir = str(tmp_path_factory.mktemp("gan"))
    config = et.parse_config(gan.Config, [*flags.split(), *rates.split(), "--run-dir", run_dir])
    start = eqx.filter_jit(gan.GAN)(config, jax.random.key(config.seed))
    return start, gan.train(config)


def moved(one, other):
    pairs = zip(one.layers, other.layers, strict=True)
    return [not np.allclose(a.weight, b.weight, atol=1e-5) for a, b in pairs]


def test_both_parts_of_the_gan_train_and_only_the_generator_is_averaged(gan_run):
    start, result = gan_run
    latest, average = result.state.model, result.state.inference_model()
    assert all(moved(start.generator, latest.generator))
    assert all(moved(start.critic, latest.critic))
    assert all(moved(latest.generator, average.generator))
    assert not any(moved(latest.critic, average.critic))


def test_the_gans_samples_approach_the_digits(gan_run):
    start, result = gan_run
    digits = np.stack([example["image"] for example in et.data.digits()]) / 255
    trained = et.load_weights(result.run_dir, like=start)
    before, after = (np.asarray(gan.sample(model, 500)) for model in [start, trained])
    for statistic in [np.mean, np.std]:
        old, new = (abs(statistic(x, 0) - statistic(digits, 0)).mean() for x in [before, after])
        assert new < old / 2


def test_the_gan_leaves_pictures(gan_run):
    _, result = gan_run
    first, last = map(et.data.read_image, sorted((result.run_dir / "samples").iterdir()))
    assert first.shape == last.shape
    assert (first != last).any()
