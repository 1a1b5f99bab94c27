"""What the simulators have in common."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.particles.case import Graph, Kind
from eqtrain.vision import Dense


class Simulator(eqx.Module):
    """The base class of the models, which are built as `Model(config, case, key=key)`.

    Calling one casts the graph to the type of the weights, and passes it to `forward`.
    """

    predicts: ClassVar[Kind] = "acceleration"
    """What the output stands for: a normalised acceleration, or a normalised velocity."""

    @et.typechecked
    def __call__(self, graph: Graph) -> Float[Array, "particles dim"]:
        return self.forward(self.cast(graph))

    def cast(self, graph: Graph) -> Graph:
        weights = filter(eqx.is_inexact_array, jax.tree.leaves(self))
        # Under mixed precision the norms stay in float32, so the narrowest type among the weights
        # is the one to compute in.
        return graph.astype(min((x.dtype for x in weights), key=lambda t: t.itemsize))

    @abc.abstractmethod
    def forward(self, graph: Graph) -> Float[Array, "particles dim"]: ...

    def forward_with_state(
        self, graph: Graph, state: eqx.nn.State | None
    ) -> tuple[Float[Array, "particles dim"], eqx.nn.State | None]:
        """Like `forward`, but also returns the new layer state. A model with one overrides this."""
        return self.forward(graph), state

    def with_state(self, state: eqx.nn.State | None) -> "Simulator":
        """This model for inference with a layer state, as a function of the graph alone."""
        return self if state is None else _WithState(eqx.nn.inference_mode(self), state)


class OwnSimulator(Simulator):
    """Any module from a graph to each particle's normalised acceleration."""

    network: Callable[[Graph], Array]

    def forward(self, graph: Graph) -> Float[Array, "particles dim"]:
        output, wanted = self.network(graph), graph.velocities[:, 0].shape
        if output.shape != wanted:
            raise et.InputError(
                f"The model must give {wanted}, a vector a particle, not {output.shape}."
            )
        return output


class _WithState(Simulator):
    model: Simulator
    state: eqx.nn.State

    @property
    def predicts(self) -> Kind:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.model.predicts

    def forward(self, graph: Graph) -> Float[Array, "particles dim"]:
        return self.model.forward_with_state(graph, self.state)[0]


def xavier_dense(
    inputs: int, outputs: int, *, use_bias: bool = True, gain: float = 1.0, key: PRNGKeyArray
) -> Dense:
    """A dense layer with uniform weights, as Glorot and Bengio (2010) scale them."""
    limit = gain * math.sqrt(6 / (inputs + outputs))
    weight = jax.random.uniform(key, (inputs, outputs), minval=-limit, maxval=limit)
    blank = Dense(inputs, outputs, use_bias=use_bias, gain=0, key=key)
    return eqx.tree_at(lambda layer: layer.weight, blank, weight)


class Perceptron(eqx.Module):
    """Two `xavier_dense` layers with a SiLU between them, on the concatenation of its inputs.

    `options` go to the second layer.
    """

    first: Dense
    second: Dense

    def __init__(
        self, inputs: int, hidden: int, outputs: int, *, key: PRNGKeyArray, **options: Any
    ) -> None:
        keys = jax.random.split(key)
        self.first = xavier_dense(inputs, hidden, key=keys[0])
        self.second = xavier_dense(hidden, outputs, **options, key=keys[1])

    def __call__(self, *parts: Float[Array, "rows _"]) -> Float[Array, "rows outputs"]:
        return self.second(jax.nn.silu(self.first(jnp.hstack(parts))))


def edge_dense(
    layer: Dense,
    graph: Graph,
    nodes: Float[Array, "particles width"],
    edges: Float[Array, "edges features"],
) -> Float[Array, "edges outputs"]:
    """Applies `layer` to each edge's sender, receiver and own features, concatenated.

    The concatenation is never built. There are far fewer particles than edges, so the particles'
    parts of the product are computed once for each particle, and then gathered for the edges.
    """
    sender, receiver, own = jnp.split(layer.weight, [nodes.shape[1], 2 * nodes.shape[1]])
    at_receiver = nodes @ receiver if layer.bias is None else nodes @ receiver + layer.bias[None]
    return graph.at_senders(nodes @ sender) + graph.at_receivers(at_receiver) + edges @ own
