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


def make_loss(config: Config) -> Callable[..., Any]:
    """The squared error of the standardised target, with `rmse` and `mae` as metrics.

    Of several targets it is the mean, and has no metrics, since their units may differ.
    The L2 penalty is applied by the optimiser, so it is not part of the loss that is logged.
    """
    augment = RandAugment(style="xray", **vars(config.augment))
    mean, unit = scaling(config)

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
        if "features" in example:
            features, head_key = context.cast(example["features"]), split_key(model_key, 2)[1]
            outputs, state = model.head(features, state, key=head_key)
        else:
            image = augment(example["image"], augment_key) if augment.layers else example["image"]
            image = config.model.preprocessing(config.image_shape).normalize(image)
            outputs, state = model(context.cast(image), state, key=model_key)
        error = (mean + unit * outputs.astype(jnp.float32) - example["target"]) / unit
        if error.ndim:
            return jnp.mean(error**2), {}, state
        return error**2, {"rmse": et.Mean(error**2, 1, root), "mae": unit * jnp.abs(error)}, state

    return loss_fn
