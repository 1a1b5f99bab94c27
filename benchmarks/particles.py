"""GNS beside its literal form, and how the neighbour search scales."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from benchmarks.measuring import Figure, race, ratios
from eqtrain.recipes.particles.case import Case, Graph, Scale
from eqtrain.recipes.particles.config import PRESETS, FeatureConfig
from eqtrain.recipes.particles.data import measure_capacity
from eqtrain.recipes.particles.loss import make_loss
from eqtrain.recipes.particles.models.gns import GNS, MLP
from eqtrain.recipes.particles.neighbours import find_edges
from eqtrain.recipes.particles.space import Box

FRAMES = 3


class LiteralGNS(GNS):
    """Hands the particles' features out to the edges first, and joins them there."""

    def forward(self, graph: Graph) -> Array:
        nodes = literal(self.node_encoder, graph.node_features, self.embedding[graph.types])
        edges = literal(self.edge_encoder, graph.edge_features)
        for block in self.blocks:
            messages = literal(block.edge, nodes[graph.senders], nodes[graph.receivers], edges)
            received = jax.ops.segment_sum(messages, graph.receivers, len(nodes))
            nodes, edges = nodes + literal(block.node, nodes, received), edges + messages
        return self.decoder(nodes)


def literal(mlp: MLP, *parts: Array) -> Array:
    x = mlp.layers[1](jax.nn.relu(mlp.layers[0](jnp.hstack(parts))))
    return mlp.norm(x - x.mean(-1, keepdims=True))


def fluid(count: int, frames: int) -> tuple[Case, dict[str, np.ndarray]]:
    """A drifting, jittered lattice in a periodic unit box, with LagrangeBench's usual radius."""
    side, rng = math.isqrt(count), np.random.default_rng(0)
    lattice = np.indices((side, side)).reshape(2, -1).T + rng.uniform(0.2, 0.8, (side**2, 2))
    path = (lattice + 0.1 * np.arange(frames)[:, None, None]) / side % 1
    scale = Scale((0.0, 0.0), (1e-5, 1e-5))
    velocity = dataclasses.replace(scale, std=(0.1 / side,) * 2)
    case = Case(Box((0, 0), (1, 1), True), 1.45 / side, velocity, scale, FeatureConfig(noise=1e-5))
    return case, {"position": path.astype("f4"), "types": np.zeros(side**2, "i4")}


def simulators() -> Iterator[Figure]:
    config = dataclasses.replace(PRESETS["original"], devices=1, float64=False)
    case, example = fluid(2500, frames=10)
    loader, key = config.make_loader([example]), jax.random.key(0)

    def contend(model: type[GNS], spare: float) -> tuple[Callable[[], Array], ...]:
        capacity = measure_capacity(case, [example], spare)
        step = config.make_step(make_loss(config, case, capacity), loader, donate=False)
        state = step.init_from(lambda key: model(config.model, case, key=key), key=key)

        @eqx.filter_jit
        def roll(model: GNS, history: Array, types: Array) -> Array:
            def advance(history: Array, _: None) -> tuple[Array, None]:
                return case.advance(model, history, types, history[-1], capacity)[0], None

            return jax.lax.scan(advance, history, length=FRAMES)[0]

        return (
            lambda: step(state, loader.batch(0))[1]["grad_norm"],
            lambda: roll(state.model, example["position"][:6], example["types"]),
        )

    ours, literal = contend(GNS, config.spare_capacity), contend(LiteralGNS, 0.25)
    for task, steps, *pair in zip(("step", "rollout"), (1, FRAMES), ours, literal, strict=True):
        np.testing.assert_allclose(*(run() for run in pair), rtol=1e-3, atol=1e-6)
        contenders = dict(zip(("eqtrain", "literal"), pair, strict=True))
        yield from ratios(f"GNS-10-128 {task}, 2,500 particles", race(contenders), steps)


def neighbours() -> Iterator[Figure]:
    contenders = {}
    for count in (25_000, 250_000):
        case, example = fluid(count, frames=1)
        capacity = measure_capacity(case, [example], 0.05)
        search = jax.jit(
            functools.partial(find_edges, box=case.box, radius=case.radius, capacity=capacity)
        )
        inputs = jax.device_put((example["position"][0], example["types"] == 0))
        contenders[f"{count:,} particles"] = functools.partial(search, *inputs)
    yield from ratios("Neighbour search", race(contenders))


def figures() -> Iterator[Figure]:
    yield from simulators()
    yield from neighbours()
