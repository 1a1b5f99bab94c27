"""The neural ODE, the graph network and PPO learn, and resume bit for bit."""

import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.spatial

import eqtrain as et
from examples import graph_network, neural_ode, ppo
from tests import models

pytestmark = pytest.mark.slow

CONFIGS = {
    neural_ode: neural_ode.Config(steps=300, learning_rate=3e-2, log_every=50),
    graph_network: graph_network.Config(steps=300, width=8, log_every=50),
    ppo: ppo.Config(steps=30, log_every=5),
}
each_example = pytest.mark.parametrize("example", CONFIGS, ids=lambda example: example.__name__)


def config_of(example, **changes):
    config = CONFIGS[example]
    usual = {"run_dir": None, "quiet": True, "eval_every": config.steps // 3}
    return dataclasses.replace(config, **usual | changes)


@pytest.fixture(scope="module")
def unbroken():
    results = {}

    def result_of(example):
        if example not in results:
            results[example] = example.train(config_of(example))
        return results[example]

    return result_of


@each_example
def test_an_example_is_short(example):
    assert len(Path(example.__file__).read_text(encoding="utf-8").splitlines()) < 150


@each_example
def test_an_example_explains_its_flags(example, capsys):
    with pytest.raises(SystemExit) as exit:
        et.parse_config(example.Config, ["--help"])
    assert exit.value.code == 0
    assert f"--{next(iter(example.Config.__annotations__))}" in capsys.readouterr().out


@each_example
def test_an_example_resumes_bit_for_bit(example, unbroken, tmp_path):
    expected = unbroken(example)
    stop_at = expected.step // 2 + 2  # After a validation, and between two rows of the log.
    assert example.train(config_of(example, run_dir=tmp_path, stop_at=stop_at)).step == stop_at
    result = example.train(config_of(example, run_dir=tmp_path))
    models.assert_identical(result.state, expected.state)
    assert [len(expected.history[split]["step"]) for split in ["train", "valid"]] == [6, 3]
    for split in ["train", "valid"]:
        np.testing.assert_equal(result.history[split], expected.history[split])


def oscillator(t, y):
    return (1 - y @ y) * y + 2 * np.array([-y[1], y[0]])


def test_the_trajectories_solve_the_oscillators_equation():
    for ys in neural_ode.trajectories(4, seed=0):
        ts = neural_ode.TIMES
        solved = scipy.integrate.solve_ivp(
            oscillator, (0, 2), ys[0], t_eval=ts, rtol=1e-9, atol=1e-9
        )
        np.testing.assert_allclose(ys, solved.y.T, atol=1e-5)


def test_the_neural_ode_finds_the_vector_field(unbroken):
    result = unbroken(neural_ode)
    points = neural_ode.trajectories(50, seed=2).reshape(-1, 2)
    exact = np.stack([oscillator(0, y) for y in points])
    learned = np.asarray(jax.vmap(result.state.model.field)(points))
    assert np.linalg.norm(learned - exact) < 0.1 * np.linalg.norm(exact)
    assert result.valid["rmse"] < 0.05


def test_a_solver_that_runs_out_of_steps_stops_the_run_unless_it_skips_errors():
    config = config_of(neural_ode, steps=2, max_solver_steps=1, eval_every=None)
    with pytest.raises(et.StepError, match="maximum number of solver steps"):
        neural_ode.train(config)
    with pytest.raises(et.StepError) as error:
        neural_ode.train(dataclasses.replace(config, steps=9, skip_errors=True, max_nonfinite=3))
    assert error.value.report.step == 3


def morse_energy(positions):
    distances = scipy.spatial.distance.pdist(positions)
    return np.sum((1 - np.exp(-2 * (distances - 1))) ** 2 - 1)


def slopes(energy, positions, step):
    nudges = step * np.eye(positions.size).reshape(-1, *positions.shape)
    changes = [energy(positions + nudge) - energy(positions - nudge) for nudge in nudges]
    return np.reshape(changes, positions.shape) / (2 * step)


@pytest.fixture(scope="module")
def clusters():
    """Those that the example validates on."""
    rng = np.random.default_rng(1)
    return [graph_network.draw_cluster(rng) for _ in range(203)]


@eqx.filter_jit
def energy_and_forces(model, graph):
    return model.energy_and_forces(graph)


def alone(model, cluster):
    energy, forces = jax.device_get(energy_and_forces(model, graph_network.pack([cluster])))
    return energy[0], forces[: len(cluster["positions"])]


def test_the_clusters_follow_the_morse_potential(clusters):
    assert {len(cluster["positions"]) for cluster in clusters} == set(range(2, 9))
    for cluster in clusters[:10]:
        assert cluster["energy"] == pytest.approx(morse_energy(cluster["positions"]))
        expected = -slopes(morse_energy, cluster["positions"], 1e-5)
        np.testing.assert_allclose(cluster["forces"], expected, atol=1e-6)


def test_the_networks_forces_are_the_slopes_of_its_energy(unbroken, clusters):
    model, cluster = unbroken(graph_network).state.model, clusters[0]
    expected = -slopes(
        lambda x: alone(model, cluster | {"positions": x})[0], cluster["positions"], 3e-3
    )
    np.testing.assert_allclose(alone(model, cluster)[1], expected, atol=2e-3)


def test_the_graph_network_learns_and_validates_on_every_cluster_once(unbroken, clusters):
    result = unbroken(graph_network)
    energies, forces = zip(*(alone(result.state.model, x) for x in clusters), strict=True)
    exact = np.concatenate([cluster["forces"] for cluster in clusters])
    force_errors = np.concatenate(forces) - exact
    energy_errors = np.subtract(energies, [cluster["energy"] for cluster in clusters])
    expected = {
        "clusters": 203,
        "energy_rmse": np.sqrt(np.mean(energy_errors**2)),
        "force_rmse": np.sqrt(np.mean(force_errors**2)),
        "loss": (np.sum(energy_errors**2) + np.sum(force_errors**2)) / 203,
    }
    assert result.valid == pytest.approx(expected, rel=1e-4)
    assert expected["force_rmse"] < exact.std() / 4


def test_the_graph_network_is_the_same_on_one_device_and_on_eight(unbroken):
    eight = unbroken(graph_network)
    layout = et.Layout(jax.make_mesh((1,), ("data",), devices=jax.devices()[:1]))
    one = graph_network.train(config_of(graph_network), layout)
    assert [len(x.state.model.readout.weight.devices()) for x in [one, eight]] == [1, 8]
    for split in ["train", "valid"]:
        np.testing.assert_allclose(*(x.history[split]["loss"] for x in [one, eight]), rtol=1e-4)


def accelerations(carts, forces):
    """Solves Lagrange's equations for a cart of 1 kg and a uniform pole of 0.1 kg and 1 m."""
    _, angle, _, spin = carts.T
    coupling, ones = 0.05 * np.cos(angle), np.ones(len(carts))
    inertia = np.array([[1.1 * ones, coupling], [coupling, 0.1 / 3 * ones]]).transpose(2, 0, 1)
    loads = np.stack([forces + 0.05 * spin**2 * np.sin(angle), 0.05 * 9.8 * np.sin(angle)], 1)
    return np.linalg.solve(inertia, loads[..., None])[..., 0]


def moves_survived(chance_of_right):
    rng = np.random.default_rng(0)
    carts, is_up, total = rng.uniform(-0.05, 0.05, (100, 4)), np.ones(100, bool), 0
    for _ in range(500):
        forces = np.where(rng.random(100) < chance_of_right(carts), 10, -10)
        carts += 0.02 * np.hstack([carts[:, 2:], accelerations(carts, forces)]) * is_up[:, None]
        is_up &= (abs(carts[:, 0]) <= 2.4) & (abs(carts[:, 1]) <= np.radians(12))
        total += is_up.mean()
    return total


def test_the_cart_obeys_the_laws_of_motion():
    carts, actions = np.random.default_rng(0).normal(size=(20, 4)), np.arange(20) % 2
    expected = carts + 0.02 * np.hstack([carts[:, 2:], accelerations(carts, 20 * actions - 10)])
    np.testing.assert_allclose(jax.vmap(ppo.push)(carts, actions)[0], expected, atol=1e-5)


def test_ppo_keeps_the_pole_up_far_longer_than_chance(unbroken):
    result = unbroken(ppo)
    learner, _ = result.state.model
    policy = eqx.filter_jit(lambda agent, x: jax.nn.softmax(jax.vmap(agent.policy)(x))[:, 1])
    learned = moves_survived(lambda carts: np.asarray(policy(learner.model, carts)))
    assert learned > 8 * moves_survived(lambda carts: 0.5)
    assert result.valid["reward"] == pytest.approx(learned, rel=0.2)
    assert learner.step == result.step * ppo.EPOCHS * ppo.MINIBATCHES
