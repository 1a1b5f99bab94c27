"""The Graph Network-based Simulator (Sanchez-Gonzalez et al., 2020)."""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain.recipes.particles.case import NUM_TYPES, Case, Graph
from eqtrain.recipes.particles.config import ModelConfig
from eqtrain.recipes.particles.models.base import Simulator, edge_dense
from eqtrain.vision import TRUNCATED_STD, Dense


class CentredNorm(eqx.Module):
    """A LayerNorm for rows whose mean is 0 already, as `MLP` arranges."""

    weight: Float[Array, " width"]
    bias: Float[Array, " width"]

    def __init__(self, width: int) -> None:
        self.weight, self.bias = jnp.ones(width), jnp.zeros(width)

    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        x *= jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5)
        return x * self.weight[None] + self.bias[None]


class MLP(eqx.Module):
    """Dense layers with ReLUs between them.

    If `outputs` is not given, the output has the model's width and passes through a LayerNorm.
    """

    layers: list[Dense]
    norm: CentredNorm | None

    def __init__(
        self, inputs: int, config: ModelConfig, outputs: int | None = None, *, key: PRNGKeyArray
    ) -> None:
        widths = [inputs, *[config.width] * (config.mlp_layers - 1), outputs or config.width]
        keys = jax.random.split(key, config.mlp_layers)
        self.layers = [
            Dense(*sizes, gain=TRUNCATED_STD, key=key)
            for sizes, key in zip(itertools.pairwise(widths), keys, strict=True)
        ]
        self.norm = None if outputs else CentredNorm(config.width)

    def __call__(
        self, x: Any, apply_first: Callable[[Dense, Any], Array] = Dense.__call__
    ) -> Float[Array, "rows outputs"]:
        """`apply_first(layer, x)` applies the first layer, so that `edge_dense` can do that."""
        layers = self.layers
        if self.norm is not None:
            # Centring the last layer's weights and bias centres every output row. That saves the
            # LayerNorm a pass over all edges.
            layers = [
                *layers[:-1],
                jax.tree.map(lambda w: w - w.mean(-1, keepdims=True), layers[-1]),
            ]
        x = apply_first(layers[0], x)
        for layer in layers[1:]:
            x = layer(jax.nn.relu(x))
        return x if self.norm is None else self.norm(x)


class Block(eqx.Module):
    """One round of message passing, which updates the edges and then the particles."""

    edge: MLP
    node: MLP

    def __init__(self, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        first, second = jax.random.split(key)
        self.edge = MLP(3 * config.width, config, key=first)
        self.node = MLP(2 * config.width, config, key=second)

    def __call__(
        self,
        nodes: Float[Array, "particles width"],
        edges: Float[Array, "edges width"],
        graph: Graph,
    ) -> tuple[Float[Array, "particles width"], Float[Array, "edges width"]]:
        messages = self.edge(edges, lambda first, edges: edge_dense(first, graph, nodes, edges))
        return nodes + self.node(jnp.hstack([nodes, graph.received(messages)])), edges + messages


class GNS(Simulator):
    """Encodes particles and edges, passes messages, and decodes each particle's acceleration."""

    embedding: Float[Array, "types features"]
    node_encoder: MLP
    edge_encoder: MLP
    blocks: list[Block]
    decoder: MLP

    def __init__(self, config: ModelConfig, case: Case, *, key: PRNGKeyArray) -> None:
        keys, features = jax.random.split(key, 4 + config.depth), case.outline().node_features
        self.embedding = jax.random.truncated_normal(keys[0], -2, 2, (NUM_TYPES, config.embedding))
        self.node_encoder = MLP(features.shape[1] + config.embedding, config, key=keys[1])
        self.edge_encoder = MLP(case.dim + 1, config, key=keys[2])
        self.decoder = MLP(config.width, config, case.dim, key=keys[3])
        self.blocks = [Block(config, key=key) for key in keys[4:]]

    def forward(self, graph: Graph) -> Float[Array, "particles dim"]:
        nodes = self.node_encoder(jnp.hstack([graph.node_features, self.embedding[graph.types]]))
        edges = self.edge_encoder(graph.edge_features)
        for block in self.blocks:
            nodes, edges = block(nodes, edges, graph)
        return self.decoder(nodes)
