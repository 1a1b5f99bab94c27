import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain.recipes.particles import metrics
from eqtrain.recipes.particles.config import Config, LossConfig, ModelConfig, PushforwardConfig
from eqtrain.recipes.particles.loss import draw_unrolls, make_loss, push_forward
from eqtrain.recipes.particles.model import warn_of_unused_options
from eqtrain.recipes.particles.models.base import Simulator
from eqtrain.recipes.particles.models.gns import GNS
from eqtrain.recipes.particles.neighbours import Sizes
from eqtrain.recipes.particles.rollout import Rollout, RolloutRunner
from eqtrain.recipes.particles.trajectories import padded
from tests import models
from tests.models import KEY
from tests.recipes.particles import scenes
from tests.vision import definitions as define

CASE, AMPLE = scenes.case(noise=0), Sizes(256, 256)
PATH, TYPES = scenes.falling(0, frames=60)


class Constant(Simulator):
    acceleration: jax.Array

    def forward(self, graph):
        return jnp.broadcast_to(self.acceleration, graph.velocities[:, 0].shape)


GRAVITY = Constant(jnp.array([0.0, -1.0]))


@pytest.mark.parametrize(("depth", "width", "count"), [(5, 64, 160_914), (10, 128, 1_211_538)])
def test_gns_has_its_published_parameters(depth, width, count):
    config, case = ModelConfig(depth=depth, width=width), scenes.case(periodic=True)
    assert models.count_parameters(eqx.filter_eval_shape(GNS, config, case, key=KEY)) == count


def test_gns_and_its_features_are_their_definitions():
    case = scenes.case(force=lambda x: 2 * x, magnitudes=True, history=3)
    model = models.build(GNS, ModelConfig(depth=2, width=6, embedding=2), case)
    actual = eqx.filter_jit(lambda x: model(case.graph(x, jnp.asarray(TYPES), AMPLE)[0]))(PATH[:3])

    def mlp(net, *parts):
        x = define.dense(net.layers[1], define.relu(define.dense(net.layers[0], np.hstack(parts))))
        return x if net.norm is None else define.layer_norm(net.norm, x, 1e-5)

    x, velocities = PATH[2].astype(float), np.diff(PATH[:3].astype(float), axis=0) / 0.01
    receivers, senders = np.nonzero(np.linalg.norm(x[:, None] - x, axis=-1) < 0.3)
    offsets, walls = (
        (x[receivers] - x[senders]) / 0.3,
        (np.hstack([x - 1, 2 - x]) / 0.3).clip(-1, 1),
    )
    own = *velocities, np.linalg.norm(velocities, axis=-1).T, walls, 2 * x
    nodes = mlp(model.node_encoder, *own, np.array(model.embedding)[TYPES])
    edges = mlp(model.edge_encoder, offsets, np.linalg.norm(offsets, axis=1, keepdims=True))
    for block in model.blocks:
        messages = mlp(block.edge, nodes[senders], nodes[receivers], edges)
        nodes = nodes + mlp(block.node, nodes, np.eye(16)[receivers].T @ messages)
        edges = edges + messages
    np.testing.assert_allclose(actual, mlp(model.decoder, nodes), atol=1e-4)


def test_an_option_of_another_model_gets_a_warning():
    warn_of_unused_options(ModelConfig(name="segnn", batch_norm=True))
    with pytest.warns(et.EqtrainWarning, match="batch-norm has no effect on --model.name gns"):
        warn_of_unused_options(ModelConfig(batch_norm=True))


def test_the_noise_is_a_random_walk_that_spares_walls():
    case, types = scenes.case(noise=0.01), jnp.array([1, 2, -1, 3] + [0] * 4000)
    draws = jnp.asarray(define.random(5, len(types), 2))
    noisy = np.asarray(case.add_noise(jnp.zeros((8, len(types), 2)), types, draws))
    assert not noisy[:, :3].any()
    spreads = np.diff(noisy[:, 3:], axis=0).std((1, 2))
    np.testing.assert_allclose(spreads, 0.01 * np.sqrt([0.2, 0.4, 0.6, 0.8, 1, 0, 0]), 0.03)


def test_pushforward_moves_the_noisy_history_on_and_pins_the_walls():
    noisy = scenes.case(noise=0.01).add_noise(
        *map(jnp.asarray, (PATH[:9], TYPES, define.random(5, 16, 2)))
    )
    history, _ = eqx.filter_jit(push_forward)(GRAVITY, CASE, noisy, jnp.asarray(TYPES), 2, AMPLE)
    expected = noisy[5] + 2 * (noisy[5] - noisy[4]) + 3 * scenes.GRAVITY
    np.testing.assert_allclose(history[-1, 2:], expected[2:], atol=1e-6)
    np.testing.assert_array_equal(history[:, :2], PATH[2:8, :2])


def test_a_stage_is_drawn_by_its_weight_once_it_is_active():
    draw = jax.jit(
        jax.vmap(lambda step, key: draw_unrolls(PushforwardConfig(), step, key), (None, 0))
    )
    for step, weights in [(20_000, [1, 0, 0, 0]), (20_001, [18, 2, 0, 0]), (10**6, [18, 2, 1, 1])]:
        counts = np.bincount(draw(step, jax.random.split(KEY, 20_000)), minlength=4)
        np.testing.assert_allclose(counts / 20_000, np.divide(weights, sum(weights)), 0.1)


def test_the_loss_weighs_three_errors_and_each_example_alike():
    pushforward = PushforwardConfig(after=(-1,), unrolls=(0,), weights=(1,))
    config = Config(
        loss=LossConfig(acceleration=1, velocity=100, position=1e6), pushforward=pushforward
    )
    lifted = PATH[:7, :5] + np.float32([0, 8e-4]) * (np.arange(7) == 6)[:, None, None]
    examples = padded(PATH[:7], TYPES, 16), padded(lifted, TYPES[:5], 16)
    batch = jax.tree.map(lambda *rows: jnp.stack(rows), *examples)
    context = et.Context(jnp.int32(0), KEY, True, lambda x: x)
    loss, _ = eqx.filter_jit(make_loss(config, CASE, AMPLE))(GRAVITY, batch, KEY, context=context)
    assert loss == pytest.approx((2**2 + 100 * 0.08**2 + 1e6 * 8e-4**2) / 2, 1e-3)


def test_the_true_law_rolls_out_the_truth_and_goes_on_past_it():
    examples = [padded(PATH[:31], TYPES, 18), padded(PATH[:9, :12], TYPES[:12], 18)]
    rollouts = list(
        RolloutRunner(CASE, examples, 2)(*et.for_inference(GRAVITY), examples, beyond=29)
    )
    assert [x.predicted.shape for x in rollouts] == [(60, 16, 2), (38, 12, 2)]
    np.testing.assert_allclose(rollouts[0].predicted[:, 2:], PATH[:, 2:], atol=2e-4)
    np.testing.assert_array_equal(
        rollouts[0].predicted[:, :2], PATH[np.arange(60).clip(max=30), :2]
    )


@pytest.mark.slow
def test_a_rollout_that_overflows_loses_no_edge():
    model = models.build(GNS, ModelConfig(depth=1, width=4, embedding=2), CASE)
    examples, inference = [padded(PATH[:12], TYPES, 16)], et.for_inference(model)
    sparse, dense = (padded(1.5 + factor * (PATH[:1] - 1.5), TYPES, 16) for factor in (3, 0))
    tight, ample = (
        next(RolloutRunner(CASE, [x], 1)(*inference, examples)) for x in (sparse, dense)
    )
    np.testing.assert_allclose(tight.predicted, ample.predicted, atol=1e-6)


def test_the_metrics_of_a_known_error():
    case = dataclasses.replace(CASE, spacing=0.5, frame_time=2.0)
    ahead = np.arange(-5, 21).clip(0)[:, None, None]
    rollout = Rollout(PATH[:26] + ahead * [0.01, 0], PATH[:26], TYPES)
    curves = metrics.measure(case, rollout, ("mae", "e_kin"), 10)
    means, frames = metrics.summarize([curves]), np.arange(1, 21)
    assert means["mse20"] == means["loss"] == pytest.approx(np.mean((0.01 * frames) ** 2) / 2)
    assert means["mae5"] == pytest.approx(0.015)
    fallen = 4e-4 * frames * (frames + 1) / 2
    assert means["mse20_baseline"] == pytest.approx(np.mean(fallen**2) / 2 * 14 / 16, 1e-3)
    energies = 0.25 * np.sum((np.diff(PATH[6:26], axis=0)[[0, 10]] / 2) ** 2, (1, 2))
    np.testing.assert_allclose(curves["e_kin_target"], energies, 1e-4)


def test_the_sinkhorn_divergence_of_a_shift_is_its_square():
    divergence = metrics.sinkhorn_divergence(CASE.box)
    assert divergence(PATH[0], PATH[0][::-1] + np.float32([0.06, 0.08])) == pytest.approx(
        0.01, 1e-2
    )
