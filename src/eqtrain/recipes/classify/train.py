"""Training a classifier."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import eqtrain as et
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import evaluation_loader, open_data, settle, training_loader
from eqtrain.recipes.classify.loss import make_augment, make_loss, make_measure
from eqtrain.recipes.classify.pictures import draw_confusion, write_confusion
from eqtrain.vision import Classifier

_PICTURED = 64


def train(config: Config, data: Any = None) -> et.Result:
    """Trains, or resumes. `data`, anything that `open_images` takes, replaces `config.data`."""
    config = config.inherit("classes", *config.model.learned_with)
    train_images, valid_images = open_data(config, data)
    config = settle(config, train_images)
    loader = training_loader(config, train_images)
    step = config.make_step(make_loss(config), loader)
    add_head = functools.partial(Classifier, outputs=len(config.classes or ()))
    key = jax.random.key(config.seed)
    state = config.model.init(step, config.image_shape, add_head, freeze=config.freeze, key=key)
    result = config.fit(
        step,
        state,
        loader,
        valid=valid_images and evaluation_loader(config, valid_images),
        valid_fn=make_measure(config),
        callbacks=[et.every("validation", _log_pictures(config, loader))] * config.keeps_pictures,
    )
    config.announce(f"Classify images with: eqtrain classify predict {config.run_dir} IMAGES")
    return result


def _log_pictures(config: Config, loader: et.Loader) -> Callable[[et.Event], None]:
    """A callback that draws the latest batch, augmented, and the confusion matrix."""
    preprocessing, classes = config.model.preprocessing(config.image_shape), config.classes or ()
    augment = jax.jit(jax.vmap(make_augment(config), axis_name="batch"))

    def callback(event: et.Event) -> None:
        batch = jax.tree.map(lambda rows: rows[:_PICTURED], loader.batch(event.step - 1))
        keys = jax.random.split(jax.random.key(event.step), len(batch["label"]))
        inputs = jax.device_get(augment(batch, keys)[0])
        event.log_image("inputs", et.image_grid(preprocessing.denormalize(inputs), columns=8))
        if event.valid and (counts := event.valid.get("confusion")) is not None:
            event.log_image("confusion", draw_confusion(counts, classes))
            if config.run_dir and jax.process_index() == 0:
                write_confusion(config.run_dir / "confusion.csv", counts, classes)

    return callback
