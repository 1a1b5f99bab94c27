"""Training the super-resolution model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt8

import eqtrain as et
from eqtrain.data import ImageSource, resize, resize_and_crop
from eqtrain.recipes.superres.config import Config
from eqtrain.recipes.superres.data import open_data, training_loader, validation_loader
from eqtrain.recipes.superres.loss import make_loss
from eqtrain.recipes.superres.model import Thera

_PICTURED, _PICTURED_SIDE, _PICTURED_SCALE = 4, 48, 3


def train(config: Config, data: Any = None) -> et.Result:
    """Trains, or resumes. `data`, anything that `open_images` takes, replaces `config.data`."""
    train_images, valid_images = open_data(config, data)
    loader = training_loader(config, train_images)
    step = make_step(config, loader)
    state = step.init_from(
        lambda key: Thera(config.model, key=key), key=jax.random.key(config.seed)
    )
    pictured = valid_images if config.keeps_pictures else None
    result = config.fit(
        step,
        state,
        loader,
        valid=valid_images and validation_loader(config, valid_images),
        callbacks=[et.every("validation", _log_pictures(config, step, pictured))]
        if pictured
        else [],
    )
    config.announce(f"Enlarge images with: eqtrain superres upscale {config.run_dir} IMAGES")
    return result


def make_step(config: Config, loader: et.Loader) -> et.Step:
    """The field stays in float32, since half precision is too coarse for its phases."""
    overrides = config.precision_overrides | {"field": "p=f32,c=f32,o=f32"}
    config = dataclasses.replace(config, precision_overrides=overrides)
    return config.make_step(make_loss(config.loss, config.tv_weight), loader)


def _log_pictures(config: Config, step: et.Step, images: ImageSource) -> Callable[[et.Event], None]:
    """A callback that draws rows of input, bicubic, ours and truth."""
    side = _PICTURED_SIDE * _PICTURED_SCALE
    numbers = np.linspace(0, len(images) - 1, min(_PICTURED, len(images))).astype(int)
    truths = np.stack([_centre(images[number]["image"], side) for number in numbers])
    sources = np.stack([resize(x, _PICTURED_SIDE, _PICTURED_SIDE, "bicubic") for x in truths])
    inputs = sources.repeat(_PICTURED_SCALE, 1).repeat(_PICTURED_SCALE, 2)
    bicubic = np.stack([resize(source, side, side, "bicubic") for source in sources])

    @et.per_example
    def magnify(model: Thera, source: UInt8[Array, "h w 3"], key: PRNGKeyArray) -> Array:
        return model.magnify(source / 255, _PICTURED_SCALE)

    def callback(event: et.Event) -> None:
        ours = et.predict(
            step, event.state, config.make_loader(sources), magnify, ema=config.use_ema
        )
        rows = np.stack([inputs / 255, bicubic / 255, ours, truths / 255], axis=1)
        grid = et.image_grid(rows.reshape(-1, side, side, 3), columns=4)
        event.log_image("input-bicubic-ours-truth", grid)

    return callback


def _centre(image: UInt8[np.ndarray, "h w 3"], side: int) -> UInt8[np.ndarray, "side side 3"]:
    top, left = (max(0, extent - side) // 2 for extent in image.shape[:2])
    return resize_and_crop(image[top : top + side, left : left + side], (side, side))
