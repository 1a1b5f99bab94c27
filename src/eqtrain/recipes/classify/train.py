"""Training a classifier."""

from typing import Any

import jax

import eqtrain as et
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import evaluation_loader, open_data, settle, training_loader
from eqtrain.recipes.classify.loss import make_loss, make_measure
from eqtrain.recipes.classify.model import make_head
from eqtrain.recipes.classify.pictures import log_pictures


def train(config: Config, data: Any = None) -> et.Result:
    """Trains, or resumes. `data`, anything that `open_images` takes, replaces `config.data`."""
    config = config.inherit("classes", *config.model.learned_with)
    train_images, valid_images = open_data(config, data)
    config = settle(config, train_images)
    loader = training_loader(config, train_images)
    step = config.make_step(make_loss(config), loader)
    head, key = make_head(config), jax.random.key(config.seed)
    state = config.model.init(step, config.image_shape, head, freeze=config.freeze, key=key)
    valid = valid_images and evaluation_loader(config, valid_images)
    measure, draw = make_measure(config), log_pictures(config, loader)
    result = config.fit(step, state, loader, valid=valid, valid_fn=measure, pictures=draw)
    config.announce(f"Classify images with: eqtrain classify predict {config.run_dir} IMAGES")
    return result
