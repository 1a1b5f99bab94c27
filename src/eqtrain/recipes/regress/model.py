"""A backbone with a residual head that puts out one number, or several."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.regress.config import Config
from eqtrain.vision import Backbone, BatchNorm, Dense, split_key


class Head(eqx.Module):
    """A projection, a residual branch of two dense layers, and a dense layer to the outputs."""

    projection: Dense
    norm: BatchNorm
    layers: list[Dense]
    dropout: eqx.nn.Dropout
    output: Dense

    def __init__(
        self, features: int, width: int, dropout: float, outputs: int = 1, *, key: PRNGKeyArray
    ) -> None:
        last, *keys = jax.random.split(key, 3)
        # With a gain of 0 the weights start at zero and draw nothing, so the key can be reused.
        self.projection = Dense(features, width, gain=0, key=key)
        self.norm = BatchNorm(width)
        self.layers = [Dense(width, width, key=key) for key in keys]
        self.dropout = eqx.nn.Dropout(dropout)
        self.output = Dense(width, outputs, key=last)

    def __call__(
        self, features: Float[Array, " features"], state: eqx.nn.State, *, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "*targets"], eqx.nn.State]:
        x = self.projection(features)
        y, state = self.norm(x, state)
        for layer, layer_key in zip(self.layers, split_key(key, len(self.layers)), strict=True):
            y = jax.nn.relu(self.dropout(layer(y), key=layer_key))
        outputs = self.output(x + y)
        return outputs[0] if len(outputs) == 1 else outputs, state


class Regressor(eqx.Module):
    """Predicts the standardised target, or a vector of several. Only dropout needs the key."""

    backbone: Backbone
    head: Head

    def __init__(
        self,
        backbone: Backbone,
        width: int = 256,
        dropout: float = 0.25,
        outputs: int = 1,
        *,
        key: PRNGKeyArray,
    ) -> None:
        self.backbone = backbone
        self.head = Head(backbone.features, width, dropout, outputs, key=key)

    @et.typechecked
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "*targets"], eqx.nn.State]:
        first, second = split_key(key, 2)
        features, state = self.backbone(image, state, key=first)
        return self.head(features, state, key=second)


def make_head(config: Config) -> Callable[..., Regressor]:
    """A function from a backbone and a key to the whole model."""
    outputs = len(config.target_names) if config.target_names else 1
    return functools.partial(
        Regressor, width=config.head_width, dropout=config.head_dropout, outputs=outputs
    )


def load(
    run_dir: str | Path, weights: kit.Weights = "best", *, model: Callable[..., Any] | None = None
) -> tuple[Regressor, eqx.nn.State, Config]:
    """A run's model in inference mode, its layer state, and its configuration."""
    config = Config.of_run(run_dir).with_model(model)
    return *config.load_model(make_head(config), weights), config
