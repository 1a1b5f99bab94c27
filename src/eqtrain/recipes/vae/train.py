"""Training the VAE."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.data import make_loader, open_data, settle_shape, to_pixels, to_signed
from eqtrain.recipes.vae.loss import make_loss
from eqtrain.recipes.vae.model import VAE

_PICTURED = 64


def train(config: Config, data: Any = None) -> et.Result:
    """Trains, or resumes. `data`, anything that `open_images` takes, replaces `config.data`."""
    config = config.inherit("image_size", "channels")
    train_images, valid_images = open_data(config, data)
    config = settle_shape(config, train_images)
    loader = make_loader(config, train_images)
    step = config.make_step(make_loss(config.alpha, config.kl_warmup), loader)
    state = step.init_from(
        lambda key: VAE(config.model, config.image_shape, key=key), key=jax.random.key(config.seed)
    )
    draw = _log_pictures(config, step, valid_images or train_images)
    result = config.fit(
        step,
        state,
        loader,
        valid=valid_images and make_loader(config, valid_images),
        callbacks=[et.every("validation", draw)] if config.keeps_pictures else [],
    )
    config.announce(f"Draw more with: eqtrain vae generate {config.run_dir}")
    return result


def _log_pictures(config: Config, step: et.Step, images: ImageSource) -> Callable[[et.Event], None]:
    """A callback that draws images beside their reconstructions, and samples from the prior."""
    indices = np.linspace(0, len(images) - 1, min(_PICTURED, len(images))).astype(int)
    loader = make_loader(config, images.select(indices))

    @et.per_example
    def draw(model: VAE, example: dict[str, Array], key: PRNGKeyArray) -> tuple[Array, ...]:
        posterior_key, prior_key = jax.random.split(key)
        reconstruction, _, _ = model(to_signed(example["image"]), key=posterior_key)
        return example["image"], to_pixels(reconstruction), to_pixels(model.generate(prior_key))

    def callback(event: et.Event) -> None:
        *pair, samples = et.predict(step, event.state, loader, draw, ema=config.use_ema)
        pairs = np.stack(pair, 1).reshape(-1, *config.image_shape)
        event.log_image("reconstructions", et.image_grid(pairs, columns=8))
        event.log_image("samples", et.image_grid(samples, columns=8))

    return callback
