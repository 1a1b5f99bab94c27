"""The training loss of a classifier."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.classify.config import Config
from eqtrain.vision import Augmentation, Classifier


def make_augment(config: Config) -> Callable[..., tuple[Array, Array]]:
    """A function from a training example and a key to the model's input and its target.

    The target has a 1 for the label or for each tag, or is a mixture of two such. It has no label
    smoothing yet.
    """
    options = {k: v for k, v in vars(config.augment).items() if k != "canvas"}
    augmentation = Augmentation.parse(**options)
    preprocessing = config.model.preprocessing(config.image_shape)

    def augment(example: dict[str, Array], key: PRNGKeyArray) -> tuple[Array, Array]:
        target = _target(config, example)
        return augmentation(
            example["image"], target, key, preprocessing, aspect=example.get("aspect")
        )

    return augment


def _target(config: Config, example: dict[str, Array]) -> Float[Array, " classes"]:
    if config.multilabel:
        return example["tags"].astype(jnp.float32)
    return jax.nn.one_hot(example["label"], len(config.classes or ()), dtype=jnp.float32)


def make_loss(config: Config) -> Callable[..., Any]:
    """The cross-entropy of augmented examples, with label smoothing.

    For tags it is the mean of each tag's binary cross-entropy.
    """
    augment = make_augment(config)

    @et.per_example
    def loss_fn(
        model: Classifier,
        example: dict[str, Array],
        key: PRNGKeyArray,
        state: eqx.nn.State,
        *,
        context: et.Context,
    ) -> tuple[Float[Array, ""], dict[str, Array], eqx.nn.State]:
        augment_key, model_key = jax.random.split(key)
        if "features" in example:
            logits, target = model.head(context.cast(example["features"])), _target(config, example)
        else:
            image, target = augment(example, augment_key)
            logits, state = model(context.cast(image), state, key=model_key)
        logits, share = logits.astype(jnp.float32), config.label_smoothing
        if config.multilabel:
            # Smoothing towards one half would drown the tags that few images have.
            smoothed = (1 - share) * target + share / max(len(target), 2)
            return optax.sigmoid_binary_cross_entropy(logits, smoothed).mean(), {}, state
        loss = optax.softmax_cross_entropy(logits, optax.smooth_labels(target, share))
        # For a mixed image, a prediction counts as correct by its class's share in the target.
        return jnp.asarray(loss), {"top1": target[logits.argmax()]}, state

    return loss_fn
