"""Training the VAE."""

import shlex
from collections.abc import Callable
from typing import Any

import jax

import eqtrain as et
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.data import complete_config, make_loader, open_data
from eqtrain.recipes.vae.loss import make_loss
from eqtrain.recipes.vae.model import VAE
from eqtrain.recipes.vae.pictures import log_pictures


def train(
    config: Config, data: Any = None, *, model: Callable[..., Any] | None = None
) -> et.Result:
    """Trains the VAE, or resumes its run.

    `data` replaces `config.data`, and may be anything that `open_images` takes.
    `model` builds a network of your own, as the recipe's page describes.
    """
    config = config.with_model(model).inherit(
        "image_size", "channels", "model", but=("model.dropout",)
    )
    train_images, valid_images, test_images = open_data(config, data)
    config = complete_config(config, train_images)
    loader = make_loader(config, train_images)
    step = config.make_step(make_loss(config), loader)
    state = step.init_from(
        lambda key: VAE(config.model, config.image_shape, key=key), key=jax.random.key(config.seed)
    )
    result = config.fit(
        step,
        state,
        loader,
        valid=valid_images and make_loader(config, valid_images),
        test=test_images and make_loader(config, test_images),
        pictures=log_pictures(config, step, valid_images or train_images),
    )
    config.announce(f"Draw more with: eqtrain vae generate {shlex.quote(str(config.run_dir))}")
    return result
