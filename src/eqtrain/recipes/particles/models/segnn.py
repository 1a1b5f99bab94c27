"""The steerable E(3)-equivariant graph network (Brandstetter et al., 2021), up to degree 1.

The features are scalars (degree 0) and vectors (degree 1). Their tensor product with an attribute
of the same degrees then has only four paths, which are written out here and need no library. The
same formulas hold in two dimensions, taken as a plane in three.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain.recipes.particles.case import PADDING, Case, Graph, direction
from eqtrain.recipes.particles.config import ModelConfig
from eqtrain.recipes.particles.models.base import Simulator
from eqtrain.vision import Dense

_ROOT_3 = math.sqrt(3)


class Features(NamedTuple):
    scalars: Float[Array, "rows scalars"]
    vectors: Float[Array, "rows dim vectors"]


def _join(*parts: Features) -> Features:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1), *parts)


class Steered(eqx.Module):
    """A linear map of the tensor product of the features and an attribute.

    The attribute has a vector part, which is passed in, and a scalar part, which is always 1. If
    `gated`, a SiLU acts on the output's scalars, and each vector is scaled by the sigmoid of an
    extra scalar.
    """

    to_scalars: Dense | None
    to_vectors: Dense
    gated: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, scalars: int, vectors: int, *, gated: bool = False, key: PRNGKeyArray
    ) -> None:
        """`inputs` counts scalars and vectors together. `scalars` and `vectors` count outputs."""
        first, second = jax.random.split(key)
        self.gated, gates = gated, vectors if gated else 0
        self.to_scalars = Dense(inputs, scalars + gates, key=first) if scalars else None
        self.to_vectors = Dense(inputs, vectors, use_bias=False, key=second)

    def __call__(self, x: Features, attribute: Float[Array, "rows dim"]) -> Features:
        attribute = attribute[..., None]
        from_scalars, from_vectors = jnp.split(self.to_vectors.weight, [x.scalars.shape[1]])
        # The paths to vectors: scalar × the attribute's vector, and vector × its scalar.
        vectors = (x.scalars @ from_scalars)[:, None] * attribute + x.vectors @ from_vectors
        # The paths to scalars: scalar × the attribute's scalar, and vector · its vector.
        invariants = jnp.hstack([x.scalars, (x.vectors * attribute).sum(1) / _ROOT_3])
        scalars = invariants[:, :0] if self.to_scalars is None else self.to_scalars(invariants)
        if not self.gated:
            return Features(scalars, vectors)
        scalars, gates = jnp.split(scalars, [scalars.shape[1] - vectors.shape[2]], axis=1)
        return Features(jax.nn.silu(scalars), jax.nn.sigmoid(gates)[:, None] * vectors)


class InstanceNorm(eqx.Module):
    """Normalises each feature over the particles of one scene, leaving out the padding.

    Vectors are scaled but never shifted, because a shift would break equivariance.
    """

    scalar_weight: Float[Array, " width"]
    scalar_bias: Float[Array, " width"]
    vector_weight: Float[Array, " width"]

    def __init__(self, width: int) -> None:
        self.scalar_weight, self.vector_weight = jnp.ones(width), jnp.ones(width)
        self.scalar_bias = jnp.zeros(width)

    def __call__(self, x: Features, is_real: Array) -> Features:
        def mean(rows: Float[Array, "particles width"]) -> Float[Array, " width"]:
            return rows.mean(0, where=is_real[:, None])

        scalars = x.scalars - mean(x.scalars)[None]
        scalars *= (self.scalar_weight * jax.lax.rsqrt(mean(scalars**2) + 1e-5))[None]
        factors = self.vector_weight * jax.lax.rsqrt(mean((x.vectors**2).sum(1) / 3) + 1e-5)
        return Features(scalars + self.scalar_bias[None], x.vectors * factors[None, None])


class Layer(eqx.Module):
    """One round of message passing, on `n` scalars and `n` vectors for each particle."""

    message: list[Steered]
    update: list[Steered]
    norm: InstanceNorm | None

    def __init__(self, n: int, *, normed: bool, key: PRNGKeyArray) -> None:
        # The inputs and the gating of two layers for the messages, and two for the update.
        shapes = (4 * n + 2, True), (2 * n, True), (4 * n, True), (2 * n, False)
        layers = [
            Steered(inputs, n, n, gated=gated, key=key)
            for (inputs, gated), key in zip(shapes, jax.random.split(key, 4), strict=True)
        ]
        self.message, self.update = layers[:2], layers[2:]
        self.norm = InstanceNorm(n) if normed else None

    def __call__(
        self, nodes: Features, graph: Graph, node_attribute: Array, edge_attribute: Array
    ) -> Features:
        ends = (jax.tree.map(at, nodes) for at in (graph.at_senders, graph.at_receivers))
        x = _join(*ends, Features(graph.distances, graph.offsets[..., None]))
        for layer in self.message:
            x = layer(x, edge_attribute)
        x = _join(nodes, jax.tree.map(graph.received, x))
        for layer in self.update:
            x = layer(x, node_attribute)
        nodes = jax.tree.map(jnp.add, nodes, x)
        return nodes if self.norm is None else self.norm(nodes, graph.types != PADDING)


class SEGNN(Simulator):
    """Message passing in which every layer is steered by an edge's or a particle's attribute.

    The features are n scalars and n vectors, with n = ⌈width / 2⌉. That is the least n for which a
    layer has as many weights as a dense one of that width.
    """

    embedding: Steered
    layers: list[Layer]
    decoder: list[Steered]
    steer_by: str = eqx.field(static=True)

    def __init__(self, config: ModelConfig, case: Case, *, key: PRNGKeyArray) -> None:
        keys, n = jax.random.split(key, 4 + config.depth), math.ceil(config.width / 2)
        inputs = sum(part.shape[-1] for part in _inputs(case.outline()))
        self.embedding = Steered(inputs, n, n, key=keys[0])
        self.layers = [Layer(n, normed=config.instance_norm, key=key) for key in keys[4:]]
        self.decoder = [
            Steered(2 * n, n, n, gated=True, key=keys[1]),
            Steered(2 * n, n, n, gated=True, key=keys[2]),
            Steered(2 * n, 0, 1, key=keys[3]),
        ]
        self.steer_by = config.steer_by

    def forward(self, graph: Graph) -> Float[Array, "particles dim"]:
        # The attributes are spherical harmonics. Those of degree 1 are the direction times √3. A
        # particle's attribute is that of its velocity, plus the mean of its edges' attributes.
        edge_attribute = _ROOT_3 * graph.directions
        velocity = graph.velocities.mean(1) if self.steer_by == "mean" else graph.velocities[:, -1]
        neighbours = graph.received(jnp.ones_like(graph.distances)).clip(min=1)
        attribute = _ROOT_3 * direction(velocity) + graph.received(edge_attribute) / neighbours
        nodes = self.embedding(_inputs(graph), attribute)
        for layer in self.layers:
            nodes = layer(nodes, graph, attribute, edge_attribute)
        for layer in self.decoder:
            nodes = layer(nodes, attribute)
        return nodes.vectors[..., 0]


def _inputs(graph: Graph) -> Features:
    return Features(graph.node_scalars(speeds=graph.speeds is not None), graph.node_vectors)
