"""The polarisable atom interaction network (Schütt et al., 2021), on scalars and vectors."""

from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain.recipes.particles.case import Case, Graph, length
from eqtrain.recipes.particles.config import ModelConfig
from eqtrain.recipes.particles.models.base import Perceptron, Simulator, xavier_dense
from eqtrain.vision import Dense

Scalars: TypeAlias = Float[Array, "particles width"]
Vectors: TypeAlias = Float[Array, "particles dim width"]

_GAUSSIANS, _LARGEST_CHANGE = 20, 100.0
_CUTOFF = 1.5
"""The distance at which the filters fall to zero, in units of the neighbour radius."""


def _add_clipped(
    scalars: Scalars, vectors: Vectors, ds: Scalars, dv: Vectors
) -> tuple[Scalars, Vectors]:
    """Adds the changes `ds` to the scalars and `dv` to the vectors, after limiting their size.

    A vector is clipped by its length, not by its components, so that it keeps its direction and the
    model stays equivariant.
    """
    excess = jnp.maximum(length(dv.mT) / _LARGEST_CHANGE, 1)[:, None]
    return scalars + ds.clip(-_LARGEST_CHANGE, _LARGEST_CHANGE), vectors + dv / excess


class Layer(eqx.Module):
    """The paper's message block, followed by its update block."""

    filters: Dense
    message: Perceptron
    mix: Dense
    update: Perceptron

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 4)
        self.filters = xavier_dense(_GAUSSIANS, 3 * width, key=keys[0])
        self.message = Perceptron(width, width, 3 * width, key=keys[1])
        self.mix = xavier_dense(width, 2 * width, use_bias=False, key=keys[2])
        self.update = Perceptron(2 * width, width, 3 * width, key=keys[3])

    def __call__(
        self,
        scalars: Scalars,
        vectors: Vectors,
        basis: Float[Array, "edges gaussians"],
        graph: Graph,
    ) -> tuple[Scalars, Vectors]:
        # Messages: the senders' features, weighted by learned functions of the distance.
        filters = self.filters(basis) * (jnp.cos(jnp.pi / _CUTOFF * graph.distances) + 1) / 2
        ds, along, carried = jnp.split(filters * graph.at_senders(self.message(scalars)), 3, -1)
        dv = along[:, None] * graph.directions[..., None]
        dv += carried[:, None] * graph.at_senders(vectors)
        scalars, vectors = _add_clipped(scalars, vectors, graph.received(ds), graph.received(dv))

        # Update: within each particle, scalars and vectors act on each other.
        u, v = jnp.split(self.mix(vectors), 2, -1)
        ds, by_product, gate = jnp.split(self.update(scalars, length(v.mT)), 3, -1)
        return _add_clipped(scalars, vectors, ds + by_product * (u * v).sum(1), gate[:, None] * u)


class GatedBlock(eqx.Module):
    """The paper's gated equivariant block, which reduces the features for the readout."""

    mix: Dense
    gate: Perceptron

    def __init__(self, inputs: int, outputs: int, *, key: PRNGKeyArray) -> None:
        first, second = jax.random.split(key)
        self.mix = xavier_dense(inputs, 2 * outputs, use_bias=False, key=first)
        self.gate = Perceptron(inputs + outputs, inputs, 2 * outputs, key=second)

    def __call__(self, scalars: Scalars, vectors: Vectors) -> tuple[Array, Array]:
        u, v = jnp.split(self.mix(vectors), 2, -1)
        scalars, gates = jnp.split(self.gate(scalars, length(v.mT)), 2, -1)
        return jax.nn.silu(scalars), gates[:, None] * u


class PaiNN(Simulator):
    """Layers on scalar and vector features. The last remaining vector is the acceleration.

    `centres` and `widths` are those of the learned Gaussian basis in which distances are expanded.
    """

    scalar_embedding: Dense
    vector_embedding: Dense
    centres: Float[Array, " gaussians"]
    widths: Float[Array, " gaussians"]
    layers: list[Layer]
    readout: list[GatedBlock]

    def __init__(self, config: ModelConfig, case: Case, *, key: PRNGKeyArray) -> None:
        keys, graph, width = jax.random.split(key, 4 + config.depth), case.outline(), config.width
        scalars, vectors = graph.node_scalars(speeds=True).shape[-1], graph.node_vectors.shape[-1]
        self.scalar_embedding = xavier_dense(scalars, width, key=keys[0])
        self.vector_embedding = xavier_dense(vectors, width, use_bias=False, key=keys[1])
        self.centres = jnp.linspace(0, _CUTOFF, _GAUSSIANS)
        self.widths = _CUTOFF / _GAUSSIANS * jnp.ones(_GAUSSIANS)
        self.layers = [Layer(width, key=key) for key in keys[4:]]
        half = max(width // 2, 1)
        self.readout = [GatedBlock(width, half, key=keys[2]), GatedBlock(half, 1, key=keys[3])]

    def forward(self, graph: Graph) -> Float[Array, "particles dim"]:
        scalars = self.scalar_embedding(graph.node_scalars(speeds=True))
        vectors = self.vector_embedding(graph.node_vectors)
        basis = jnp.exp(-(((graph.distances - self.centres[None]) / self.widths[None]) ** 2) / 2)
        for layer in self.layers:
            scalars, vectors = layer(scalars, vectors, basis, graph)
        for block in self.readout:
            scalars, vectors = block(scalars, vectors)
        return vectors[..., 0]
