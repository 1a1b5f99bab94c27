"""A backbone with a residual head that puts out one number."""

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.vision import Backbone, BatchNorm, Dense, split_key


class Head(eqx.Module):
    projection: Dense
    norm: BatchNorm
    layers: list[Dense]
    dropout: eqx.nn.Dropout
    output: Dense

    def __init__(self, features: int, width: int, dropout: float, *, key: PRNGKeyArray) -> None:
        last, *keys = jax.random.split(key, 3)
        self.projection = Dense(features, width, gain=0, key=key)
        self.norm = BatchNorm(width)
        self.layers = [Dense(width, width, key=key) for key in keys]
        self.dropout = eqx.nn.Dropout(dropout)
        self.output = Dense(width, 1, key=last)

    def __call__(
        self, features: Float[Array, " features"], state: eqx.nn.State, *, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], eqx.nn.State]:
        x = self.projection(features)
        y, state = self.norm(x, state)
        for layer, own in zip(self.layers, split_key(key, len(self.layers)), strict=True):
            y = jax.nn.relu(self.dropout(layer(y), key=own))
        return self.output(x + y)[0], state


class Regressor(eqx.Module):
    """Predicts the standardised target. Only dropout needs the key."""

    backbone: Backbone
    head: Head

    def __init__(
        self, backbone: Backbone, width: int = 256, dropout: float = 0.25, *, key: PRNGKeyArray
    ) -> None:
        self.backbone, self.head = backbone, Head(backbone.features, width, dropout, key=key)

    @et.typechecked
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, ""], eqx.nn.State]:
        first, second = split_key(key, 2)
        features, state = self.backbone(image, state, key=first)
        return self.head(features, state, key=second)
