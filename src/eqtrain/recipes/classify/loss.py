"""The training loss of a classifier, and its validation metrics."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

import eqtrain as et
from eqtrain.recipes.classify.config import Config
from eqtrain.vision import Augmentation, Classifier, Preprocessing

MAX_CONFUSION_CLASSES = 1000
"""With more classes than this there is no confusion matrix, because it would be larger than the
checkpoints that store it."""


def make_augment(config: Config) -> Callable[..., tuple[Array, Array]]:
    """A function from a training example and a key to the model's input and its target.

    The target is a one-hot label, or a mixture of two. It has no label smoothing yet.
    """
    options = {k: v for k, v in vars(config.augment).items() if k != "canvas"}
    augmentation = Augmentation.parse(**options)
    preprocessing = config.model.preprocessing(config.image_shape)

    def augment(example: dict[str, Array], key: PRNGKeyArray) -> tuple[Array, Array]:
        target = jax.nn.one_hot(example["label"], len(config.classes or ()), dtype=jnp.float32)
        return augmentation(
            example["image"], target, key, preprocessing, aspect=example.get("aspect")
        )

    return augment


def make_loss(config: Config) -> Callable[..., Any]:
    """The cross-entropy of augmented examples, with label smoothing."""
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
        image, target = augment(example, augment_key)
        logits, state = model(context.cast(image), state, key=model_key)
        smoothed = optax.smooth_labels(target, config.label_smoothing)
        loss = optax.softmax_cross_entropy(logits.astype(jnp.float32), smoothed)
        # For a mixed image, a prediction counts as correct by its class's share in the target.
        return jnp.asarray(loss), {"top1": target[logits.argmax()]}, state

    return loss_fn


@et.typechecked
def logits_of(
    model: Classifier,
    state: eqx.nn.State,
    preprocessing: Preprocessing,
    images: UInt8[Array, "batch height width channels"],
    cast: Callable[[Array], Array] = lambda x: x,
) -> Float[Array, "batch classes"]:
    """The float32 logits for a batch of images, from a model in inference mode."""
    inputs = cast(preprocessing.normalize(images))
    return jax.vmap(lambda x: model(x, state)[0])(inputs).astype(jnp.float32)


def make_measure(config: Config) -> Callable[..., dict[str, Any]]:
    """The function that gives the validation metrics of a batch. Its loss is not smoothed."""
    preprocessing = config.model.preprocessing(config.image_shape)

    def measure(
        model: Classifier,
        batch: dict[str, Array],
        key: PRNGKeyArray,
        state: eqx.nn.State,
        *,
        context: et.Context,
    ) -> dict[str, Any]:
        logits = logits_of(model, state, preprocessing, batch["image"], context.cast)
        return scores(logits, batch["label"])

    return measure


@et.typechecked
def scores(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> dict[str, Any]:
    """The loss, the top-1 and top-5 accuracy, and the confusion matrix of a batch.

    The matrix has a row for each true class, and a column for each predicted one.
    """
    classes, true_logit = logits.shape[1], jnp.take_along_axis(logits, labels[:, None], axis=1)
    # The rank is the number of classes ahead of the true one. Ties go to the earlier class, as in
    # `argmax`, so a model whose logits are all equal scores chance rather than 100%.
    behind = jnp.where(
        jnp.arange(classes)[None] < labels[:, None], logits < true_logit, logits <= true_logit
    )
    rank = jnp.where(jnp.isnan(true_logit[:, 0]), jnp.inf, classes - behind.sum(1).astype(float))
    measured: dict[str, Any] = {
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(),
        "top1": et.Mean((rank < 1).sum(), len(labels)),
        "top5": et.Mean((rank < 5).sum(), len(labels)),
    }
    if classes <= MAX_CONFUSION_CLASSES:
        counts = jnp.zeros((classes, classes), int).at[labels, logits.argmax(1)].add(1)
        measured["confusion"] = et.Sum(counts)
    return measured
