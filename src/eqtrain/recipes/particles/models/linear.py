"""The baseline that ignores the neighbours."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain.recipes.particles.case import Case, Graph
from eqtrain.recipes.particles.config import ModelConfig
from eqtrain.recipes.particles.models.base import Simulator
from eqtrain.vision import Dense


class Linear(Simulator):
    """One dense layer on each particle's own features and the number of its type."""

    dense: Dense

    def __init__(self, config: ModelConfig, case: Case, *, key: PRNGKeyArray) -> None:
        self.dense = Dense(case.outline().node_features.shape[1] + 1, case.dim, key=key)

    def forward(self, graph: Graph) -> Float[Array, "particles dim"]:
        features = graph.node_features
        return self.dense(jnp.column_stack([features, graph.types.astype(features.dtype)]))
