"""Training a classifier."""

from typing import Any

import eqtrain as et
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import (
    complete_config,
    evaluation_loader,
    open_data,
    training_loader,
)
from eqtrain.recipes.classify.loss import make_loss, make_measure
from eqtrain.recipes.classify.model import make_head
from eqtrain.recipes.classify.pictures import log_pictures


def train(config: Config, data: Any = None) -> et.Result:
    """Trains a classifier, or resumes its run.

    `data` replaces `config.data`, and may be anything that `open_images` takes.
    """
    config = config.inherit()
    train_images, valid_images = open_data(config, data)
    config = complete_config(config, train_images)
    loader = training_loader(config, train_images)
    step, state, phases = config.start(make_loss(config), loader, make_head(config))
    result = config.fit(
        step,
        state,
        loader,
        valid=valid_images and evaluation_loader(config, valid_images),
        valid_fn=make_measure(config),
        phases=phases,
        pictures=log_pictures(config, loader),
    )
    config.announce(f"Classify images with: eqtrain classify predict {config.run_dir} IMAGES")
    return result
