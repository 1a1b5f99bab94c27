"""What the simulators have in common."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqtrain as et
from eqtrain.recipes.particles.case import Graph, Kind
from eqtrain.vision import Dense


class Simulator(eqx.Module):
    """Made as `Model(config, case, key=key)`. It computes in the type of its weights."""

    predicts: ClassVar[Kind] = "acceleration"

    @et.typechecked
    def __call__(self, graph: Graph) -> Float[Array, "particles dim"]:
        weights = filter(eqx.is_inexact_array, jax.tree.leaves(self))
        # Under mixed precision the norms stay wide.
        return self.forward(graph.astype(min((x.dtype for x in weights), key=lambda t: t.itemsize)))

    @abc.abstractmethod
    def forward(self, graph: Graph) -> Float[Array, "particles dim"]: ...


def edge_dense(
    layer: Dense,
    graph: Graph,
    nodes: Float[Array, "particles width"],
    edges: Float[Array, "edges features"],
) -> Float[Array, "edges outputs"]:
    """`layer` on each edge's sender, receiver and own features, joined in that order.

    There are far fewer particles than edges, so their share is computed before it is handed out.
    """
    sender, receiver, own = jnp.split(layer.weight, [nodes.shape[1], 2 * nodes.shape[1]])
    received = nodes @ receiver if layer.bias is None else nodes @ receiver + layer.bias
    return graph.at_senders(nodes @ sender) + graph.at_receivers(received) + edges @ own
