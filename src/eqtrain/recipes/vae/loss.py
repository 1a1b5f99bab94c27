"""The VAE's loss: a weighted sum of the reconstruction error and the KL divergence.

Both terms are means, over pixels and over latent values, and `alpha` trades them off. So the loss
is not the evidence lower bound, in which both would be sums.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.data import to_signed
from eqtrain.recipes.vae.model import VAE


@et.typechecked
def kl_divergence(
    mean: Float[Array, "*shape"], log_std: Float[Array, "*shape"]
) -> Float[Array, ""]:
    """The KL divergence of a diagonal Gaussian from the standard normal, per latent value."""
    return jnp.mean(mean**2 + jnp.exp(2 * log_std) - 1 - 2 * log_std) / 2


def make_loss(config: Config) -> Callable[..., Any]:
    """The loss for batches of `{"image": uint8}`. Validation always has the full KL weight."""

    @et.per_example
    @et.typechecked
    def loss_fn(
        model: VAE,
        example: dict[str, Array],
        key: PRNGKeyArray,
        *,
        context: et.Context,
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        image = to_signed(example["image"])
        reconstruction, mean, log_std = model(image, key=key)
        error = jnp.mean((image - reconstruction) ** 2)
        divergence = kl_divergence(mean, log_std)
        weight = 1 - config.alpha
        if config.kl_warmup and context.training:
            weight *= jnp.minimum(context.step / config.kl_warmup, 1)
        return config.alpha * error + weight * divergence, {
            "rec_loss": error,
            "kl_loss": divergence,
        }

    return loss_fn
