import re
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models


def rates(optimizer, count):
    def update(state, _):
        _, state = optimizer.update(jnp.ones(1), state, jnp.ones(1))
        return state, state.hyperparams["learning_rate"]

    return jax.lax.scan(update, optimizer.init(jnp.ones(1)), length=count)[1]


@pytest.mark.parametrize(
    ("options", "steps", "expected"),
    [
        ({"warmup": "0.5ep"}, 30, lambda t: np.minimum(t / 5, 1)),
        (
            {"schedule": "cosine", "warmup": 10, "final_rate": 0.1},
            30,
            optax.warmup_cosine_decay_schedule(0, 1, 10, 30, 0.1),
        ),
        ({"schedule": "cosine", "horizon": "2 epochs"}, 30, optax.cosine_decay_schedule(1, 20)),
        ({"schedule": "cosine", "warmup": 10}, None, lambda t: np.minimum(t / 10, 1)),
        ({"schedule": "cosine", "warmup": 10}, 5, lambda t: np.minimum(t / 10, 1)),
        (
            {"schedule": "exponential", "horizon": 10, "final_rate": 0.005},
            30,
            lambda t: np.maximum(0.005, 0.1 ** (t / 10)),
        ),
    ],
)
def test_schedules(options, steps, expected):
    optimizer = et.OptimizerConfig(learning_rate=1, **options).build(steps, steps_per_epoch=10)
    np.testing.assert_allclose(rates(optimizer, 40), expected(np.arange(40)), atol=1e-6)


def test_a_longer_run_keeps_the_horizon_that_it_began_with(tmp_path):
    for steps in (10, 14):
        config = et.OptimizerConfig(schedule="cosine", learning_rate=0.1, final_rate=0.01)
        step = models.one_device(optimizer=config.build(steps))
        state, loader = step.init(models.linear(), key=models.KEY), et.Loader(models.points(), 16)
        result = et.fit(step, state, loader, et.FitConfig(steps, tmp_path, quiet=True))
    assert result.train["learning_rate"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("name", "options"), [("adamw", {}), ("sgd", {}), ("sgd", {"nesterov": False})]
)
def test_updates_follow_their_definitions(name, options):
    config = et.OptimizerConfig(
        name=name, learning_rate=0.1, weight_decay=0.2, clip_norm=1, **options
    )
    optimizer, weights = config.build(), jnp.array([1.0, -2.0])
    state, expected, first, second = optimizer.init(weights), np.array([1.0, -2.0]), 0, 0
    for t, grad in enumerate(np.array([[3, 4], [0.3, -0.1], [-2, 0]], "f4"), 1):
        updates, state = optimizer.update(grad, state, weights)
        weights += updates
        grad = grad / max(1, np.linalg.norm(grad))
        if name == "sgd":
            grad = grad + 0.2 * expected
            first = 0.9 * first + grad
            expected -= 0.1 * (grad + 0.9 * first if options.get("nesterov", True) else first)
        else:
            first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
            direction = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
            expected -= 0.1 * (direction + 0.2 * expected)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("no_decay", "decayed"),
    [
        ((), [True, True, True, True]),
        (("norms",), [True, True, False, False]),
        (("biases",), [True, False, True, False]),
        (("norms", "biases"), [True, False, False, False]),
    ],
)
def test_decay_can_spare_norms_and_biases(no_decay, decayed):
    model = eqx.nn.Sequential([models.build(eqx.nn.Conv2d, 2, 2, 1), eqx.nn.LayerNorm((2, 4, 4))])
    params = jax.tree.map(jnp.ones_like, model)
    optimizer = et.OptimizerConfig(weight_decay=1, no_decay=no_decay).build()
    updates, _ = optimizer.update(
        jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params
    )
    assert [bool(update.any()) for update in jax.tree.leaves(updates)] == decayed


def test_plain_momentum_is_refused_without_sgd():
    with pytest.raises(et.InputError, match=r"--optimizer\.name sgd"):
        et.OptimizerConfig(nesterov=False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.nesterov", "nesterov has no effect with --optimizer.name adamw"),
        ("--optimizer.name sgd --optimizer.beta2 0.9", "beta2 has no effect with .*name sgd"),
        ("--optimizer.final_rate=0.1", "final-rate has no effect with .*schedule constant"),
    ],
)
def test_a_flag_that_the_optimiser_does_not_use_gets_a_warning(flags, message):
    config = et.parse_config(et.TrainConfig, ["--steps", "1", *flags.split()])
    with pytest.warns(et.EqtrainWarning, match=message):
        config.make_step(lambda model, x, key: 0.0, config.make_loader(range(128)))


@pytest.mark.parametrize("schedule", ["cosine", "plateau"])
def test_a_run_that_ends_within_its_warm_up_gets_a_warning(schedule):
    config = et.OptimizerConfig(schedule=schedule, warmup="2ep")
    with pytest.warns(et.EqtrainWarning, match=r"has 60 steps.*for 100.*--optimizer\.warmup 6\)"):
        config.build(60, steps_per_epoch=50)
    with warnings.catch_warnings(action="error"):
        for steps in (0, 101, None):
            config.build(steps, steps_per_epoch=50)


def test_the_hint_about_a_longer_run_works_as_printed(tmp_path, capsys):
    def run(*flags):
        shared = (
            "--optimizer.schedule cosine --optimizer.learning-rate 1e-2 --log-every 1 --devices 1"
            " --optimizer.final-rate 1e-9"
        )
        config = et.parse_config(et.TrainConfig, [*shared.split(), f"--run-dir={tmp_path}", *flags])
        loader = config.make_loader(models.points(128))
        step = config.make_step(models.squared_error, loader)
        return config.fit(step, step.init(models.linear(), key=models.KEY), loader)

    run("--steps", "2")
    run("--steps", "8", "--stop-at", "4")
    hint = re.search(r"schedule of 2 steps.*\((--.*)\)", capsys.readouterr().err)[1]
    rate = run("--steps", "8", *hint.split()).train["learning_rate"]
    assert rate == pytest.approx(1e-2 * (1 + np.cos(np.pi * 7 / 8)) / 2, rel=1e-4)
    assert "keeps to its schedule" not in capsys.readouterr().err


def test_bad_durations_are_explained():
    with pytest.raises(et.InputError, match="Give steps, as 100, or epochs, as 5ep"):
        et.OptimizerConfig(warmup="5 minutes")
    with pytest.raises(et.InputError, match="needs a Loader's steps_per_epoch"):
        et.OptimizerConfig(warmup="5ep").build(100)
