"""The objective: the squared error of standardised targets. Metrics are in the targets' units."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import scaling
from eqtrain.recipes.regress.model import Regressor
from eqtrain.vision import RandAugment, split_key


def estimate(
    config: Config,
    model: Regressor,
    state: eqx.nn.State,
    example: dict[str, Array],
    *,
    key: PRNGKeyArray | None = None,
    cast: Callable[[Array], Array] = lambda x: x,
) -> tuple[Float[Array, "*targets"], eqx.nn.State]:
    """The model's prediction for one example in the targets' units, and the new layer state."""
    if "features" in example:
        standardised, state = model.head(cast(example["features"]), state, key=split_key(key, 2)[1])
    else:
        x = config.model.preprocessing(config.image_shape).normalize(example["image"])
        standardised, state = model(cast(x), state, key=key)
    mean, std = scaling(config)
    return mean + std * standardised.astype(jnp.float32), state


def make_loss(config: Config) -> Callable[..., Any]:
    """The squared error of the standardised target, with `rmse` and `mae` as metrics.

    Of several targets it is the mean, and has no metrics, since their units may differ.
    The L2 penalty is applied by the optimiser, so it is not part of the loss that is logged.
    """
    augment = RandAugment(style="xray", **vars(config.augment))
    _, unit = scaling(config)

    def root(mean_square: Float[Array, ""]) -> Float[Array, ""]:
        return unit * jnp.sqrt(mean_square)

    @et.per_example
    def loss_fn(
        model: Regressor,
        example: dict[str, Array],
        key: PRNGKeyArray,
        state: eqx.nn.State,
        *,
        context: et.Context,
    ) -> tuple[Float[Array, ""], dict[str, Any], eqx.nn.State]:
        augment_key, model_key = jax.random.split(key)
        if augment.layers:
            example = example | {"image": augment(example["image"], augment_key)}
        guess, state = estimate(config, model, state, example, key=model_key, cast=context.cast)
        error = (guess - example["target"]) / unit
        if error.ndim:
            return jnp.mean(error**2), {}, state
        return error**2, {"rmse": et.Mean(error**2, 1, root), "mae": unit * jnp.abs(error)}, state

    return loss_fn
