"""Training the super-resolution model."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import eqtrain as et
from eqtrain.recipes.superres.config import Config
from eqtrain.recipes.superres.data import evaluation_loader, open_data, training_loader
from eqtrain.recipes.superres.loss import make_loss
from eqtrain.recipes.superres.model import Thera
from eqtrain.recipes.superres.pictures import log_pictures


def train(
    config: Config, data: Any = None, *, model: Callable[..., Any] | None = None
) -> et.Result:
    """Trains the model, or resumes its run.

    `data` replaces `config.data`, and may be anything that `open_images` takes.
    `model` builds a network of your own, as the recipe's page describes.
    """
    config = config.with_model(model).inherit("model", but=("model.drop_path",))
    train_images, valid_images, test_images = open_data(config, data)
    loader = training_loader(config, train_images)
    step = make_step(config, loader)
    state = step.init_from(
        lambda key: Thera(config.model, key=key), key=jax.random.key(config.seed)
    )
    result = config.fit(
        step,
        state,
        loader,
        valid=valid_images and evaluation_loader(config, valid_images),
        test=test_images and evaluation_loader(config, test_images),
        pictures=log_pictures(config, step, valid_images) if valid_images else None,
    )
    if result.step and (gain := result.valid.get("psnr_gain", 0)) < 0:
        config.warn_of_result(
            f"After step {result.step} the model is {-gain:.2f} dB worse than bicubic "
            "interpolation. Train for longer, or try another rate (--find-rate)."
        )
    # The images of a packed store or an array are no files, and cannot serve as the example.
    image = (valid_images or train_images).name(0)
    arguments = [str(config.run_dir), image] if Path(image).is_file() else ["--help"]
    config.announce(f"Enlarge an image with: eqtrain superres upscale {shlex.join(arguments)}")
    return result


def make_step(config: Config, loader: et.Loader) -> et.Step:
    """The training step. The field stays in float32, since its phases need that precision."""
    overrides = config.precision_overrides | {"field": "p=f32,c=f32,o=f32"}
    return config.settle(precision_overrides=overrides).make_step(make_loss(config), loader)
