"""The commands that use a trained classifier, given only its run folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

import eqtrain as et
from eqtrain import kit
from eqtrain.data import write_csv
from eqtrain.recipes._answers import describe_input, print_scores
from eqtrain.recipes.classify.answers import (
    ClassAnswers,
    TagAnswers,
    answer_classes,
    answer_tags,
    own_truth,
    tag_names,
    with_truth,
)
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import evaluation_loader, validation_images, with_classes
from eqtrain.recipes.classify.loss import logits_of
from eqtrain.recipes.classify.metrics import MAX_CONFUSION_CLASSES, TagValidation, make_measure
from eqtrain.recipes.classify.model import load
from eqtrain.recipes.classify.pictures import write_confusion

_USUAL_TOP = 5


def predict(
    run_dir: Path,
    images: tuple[Path, ...],
    /,
    *,
    top: int = _USUAL_TOP,
    flip: bool = False,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a table of each image's likeliest classes or tags, and any known truth and loss.

    Args:
        run_dir: The run folder.
        images: Image files, folders of images, or other data sets. By default the run's
            validation images.
        top: How many classes to list for each image.
        flip: Average the answers for each image and for its mirror image.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The CSV file to write. By default predictions.csv in the run folder.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    kit.require_at_least(1, **{"--top": top})
    model, state, config = load(run_dir, weights)
    output = output or run_dir / "predictions.csv"
    table = kit.Output(output, inputs=[*images, config.data], overwrite=overwrite)
    classes, truth = config.classes or (), None
    if config.multilabel and top != _USUAL_TOP:
        raise et.InputError("For a model of tags, the table has every tag. Leave out --top.")
    if images:
        source = config.open_unlabelled(images)
        found = config.read_truth(images, source, **config.label_options)
        source, truth = with_truth(config, source, found)
    else:
        source = validation_images(config)
    if config.multilabel:
        answers = answer_tags(model, state, config, source, flip=flip)
        columns = _tag_columns(classes, answers)
    else:
        answers = answer_classes(
            model, state, config, source, top=min(top, len(classes)), flip=flip
        )
        columns = _class_columns(classes, answers)
    source, truth = answers.images, truth or own_truth(answers.images)
    columns = {"image": map(source.name, range(len(source)))} | columns
    if any(names is not None for names in truth.names):
        columns["truth"] = ["|".join(names or ()) for names in truth.names]
        columns["loss"] = np.where(truth.has_loss, _rounded(answers.losses), np.array(None))
    with table as path:
        write_csv(path, list(columns), zip(*columns.values(), strict=True))
    print(f"Wrote {output}: {len(source):,} images, with {config.describe_weights(weights)}.")


def _class_columns(classes: tuple[str, ...], answers: ClassAnswers) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for rank, guesses in enumerate(answers.guesses.T):
        suffix = f"_{rank + 1}" if rank else ""
        columns[f"class{suffix}"] = [classes[label] for label in guesses]
        columns[f"probability{suffix}"] = _rounded(answers.probabilities[:, rank])
    return columns


def _tag_columns(classes: tuple[str, ...], answers: TagAnswers) -> dict[str, Any]:
    probabilities = _rounded(np.asarray(jax.nn.sigmoid(answers.logits)))
    listed = ["|".join(tag_names(classes, row)) for row in answers.logits > 0]
    return {"tags": listed} | {
        f"probability/{x}": probabilities[:, k] for k, x in enumerate(classes)
    }


def _rounded(values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return values.astype(float).round(6) + 0.0  # Adding 0.0 turns -0.0 into 0.0.


def evaluate(
    run_dir: Path,
    data: Path | None = None,
    /,
    *,
    flip: bool = False,
    weights: kit.Weights = "best",
    confusion: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Prints the validation metrics on labelled images, as JSON.

    Args:
        run_dir: The run folder.
        data: A data set. If it has splits, the last labelled one of train, valid and test is
            used. By default the run's validation images.
        flip: Average the answers for each image and for its mirror image.
        weights: The best weights by validation, the last, or the last without their EMA.
        confusion: A CSV file to write the confusion matrix to.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    model, model_state, config = load(run_dir, weights)
    classes = config.classes or ()
    if confusion is not None and (config.multilabel or len(classes) > MAX_CONFUSION_CLASSES):
        raise et.InputError(
            f"Tags have no confusion matrix, nor do over {MAX_CONFUSION_CLASSES:,} classes. "
            "Leave out --confusion; `eqtrain report` says what is mistaken for what."
        )
    table = confusion and kit.Output(confusion, inputs=[data, config.data], overwrite=overwrite)
    if data is None:
        images = validation_images(config)
    else:
        images = config.open_test_data(data, **config.label_options)
        images = with_classes(images, classes, data, multilabel=config.multilabel)
    step, state = et.for_inference(model, model_state)
    measured: dict[str, Any]
    if config.multilabel:
        measured = TagValidation(config, step, images, flip=flip)(state)
    else:
        loader = evaluation_loader(config, images)
        measured = et.evaluate(step, state, loader, make_measure(config, flip=flip))
    counts = measured.pop("confusion", None)
    if counts is not None and table:
        with table as path:
            write_confusion(path, counts, classes)
    print_scores(images, measured)


VERBS = predict, evaluate


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images of the model's shape to the probabilities of the classes.
    """
    model, state, config = load(run_dir, weights)

    def probabilities(
        images: UInt8[Array, "batch height width channels"],
    ) -> Float[Array, "batch classes"]:
        logits = logits_of(config, model, state, images)
        return jax.nn.sigmoid(logits) if config.multilabel else jax.nn.softmax(logits)

    return probabilities, np.zeros((1, *config.image_shape), np.uint8)


def describe(config: Config) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    each = "tag, independent of the others" if config.multilabel else "class"
    return describe_input(config) | {
        "gives": f"a probability for each {each}",
        "classes": config.classes,
        "multilabel": config.multilabel,
    }
