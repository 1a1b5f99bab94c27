"""What a trained classifier says about each image, beside the truth where that is known."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes._answers import readable_rows
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import evaluation_loader
from eqtrain.recipes.classify.loss import logits_of
from eqtrain.recipes.classify.metrics import tag_losses
from eqtrain.vision import Classifier


class ClassAnswers(NamedTuple):
    """The likeliest classes of `images`, and the losses against their labels."""

    images: ImageSource
    guesses: Int[np.ndarray, "size top"]
    probabilities: Float[np.ndarray, "size top"]
    losses: Float[np.ndarray, " size"]


class TagAnswers(NamedTuple):
    """The logits of `images`, and the losses against their tags."""

    images: ImageSource
    logits: Float[np.ndarray, "size classes"]
    losses: Float[np.ndarray, " size"]


def answer_classes(
    model: Classifier,
    state: eqx.nn.State,
    config: Config,
    images: ImageSource,
    *,
    top: int = 1,
    flip: bool = False,
) -> ClassAnswers:
    def likeliest(model: Classifier, batch: dict[str, Array], key: Any, state: Any) -> Any:
        logits = logits_of(config, model, state, batch["image"], flip=flip)
        probabilities, guesses = jax.lax.top_k(jax.nn.softmax(logits), top)
        losses = jnp.take_along_axis(-jax.nn.log_softmax(logits), batch["label"][:, None], axis=1)
        return guesses, probabilities, losses[:, 0]

    images, outputs = _predict(model, state, config, images, likeliest)
    return ClassAnswers(images, *outputs)


def answer_tags(
    model: Classifier,
    state: eqx.nn.State,
    config: Config,
    images: ImageSource,
    *,
    flip: bool = False,
) -> TagAnswers:
    def all_logits(model: Classifier, batch: dict[str, Array], key: Any, state: Any) -> Any:
        return logits_of(config, model, state, batch["image"], flip=flip), batch["tags"]

    images, (logits, tags) = _predict(model, state, config, images, all_logits)
    return TagAnswers(images, logits, tag_losses(logits, tags))


def _predict(
    model: Classifier, state: eqx.nn.State, config: Config, images: ImageSource, fn: Any
) -> tuple[ImageSource, Any]:
    """The readable images, and the outputs of `fn` for them."""
    outputs = et.predict(*et.for_inference(model, state), evaluation_loader(config, images), fn)
    kept = readable_rows(images)
    return images.select(kept), jax.tree.map(lambda rows: rows[kept], outputs)


class Truth(NamedTuple):
    """What is known of the classes of some images."""

    names: list[Sequence[str] | None]
    """Each image's class or tags, or `None` if they are unknown."""
    has_loss: Bool[np.ndarray, " size"]
    """Whether they are known, and the model has an output for each."""


def own_truth(images: ImageSource) -> Truth:
    """The truth of images whose labels or tags index the model's classes."""
    classes = images.classes or ()
    if images.tags is None:
        names: list[Any] = [[classes[label]] for label in np.asarray(images.labels)]
    else:
        names = [tag_names(classes, row) for row in images.tags]
    return Truth(names, np.ones(len(images), bool))


def with_truth(
    config: Config, images: ImageSource, found: Sequence[dict[str, Any]]
) -> tuple[ImageSource, Truth]:
    """Gives `images` the labels or tags that `read_truth` has `found`, or else placeholders."""
    indices = {name: index for index, name in enumerate(config.classes or ())}
    names: list[Any] = [[x["label"]] if "label" in x else x.get("tags") for x in found]
    if not any(name in indices for some in names for name in some or ()) and any(names):
        names = [None] * len(images)  # These are folders such as 2023 and 2024, and no classes.
    has_loss = np.array([x is not None and all(name in indices for name in x) for x in names])
    if config.multilabel:
        tags = np.zeros((len(images), len(indices)), bool)
        for row in np.flatnonzero(has_loss):
            tags[row, [indices[name] for name in names[row]]] = True
        return dataclasses.replace(images, tags=tags), Truth(names, has_loss)
    has_loss &= [len(x or ()) == 1 for x in names]
    labels = [indices[x[0]] if known else 0 for x, known in zip(names, has_loss, strict=True)]
    return dataclasses.replace(images, labels=np.array(labels, np.int32)), Truth(names, has_loss)


def tag_names(classes: Sequence[str], marks: Bool[np.ndarray, " classes"]) -> list[str]:
    return list(itertools.compress(classes, marks))
