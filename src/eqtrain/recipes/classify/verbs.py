"""The commands that use a trained classifier, given only its run folder."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

import eqtrain as et
from eqtrain import kit
from eqtrain.data import write_csv
from eqtrain.recipes._answers import (
    describe_count,
    describe_input,
    print_scores,
    skipping_unreadable,
    write_features,
)
from eqtrain.recipes._finetuning import USUAL_BACKBONE
from eqtrain.recipes.classify.answers import make_answer, own_truth, tag_names, with_truth
from eqtrain.recipes.classify.calibration import Calibration, Calibrations, Logits
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import validation_images, with_classes
from eqtrain.recipes.classify.loss import logits_of
from eqtrain.recipes.classify.metrics import MAX_CONFUSION_CLASSES, losses, scores
from eqtrain.recipes.classify.model import load, make_head
from eqtrain.recipes.classify.pictures import write_confusion
from eqtrain.vision import Classifier, Pretrained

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
        run_dir: The run folder, or a published model such as microsoft/resnet-50.
        images: Image files, folders of images, or other data sets. By default the run's
            validation images. A damaged file is left out, with a warning.
        top: How many classes to list for each image.
        flip: Average the answers for each image and for its mirror image.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The CSV file to write. By default predictions.csv in the run folder.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    kit.require_at_least(1, **{"--top": top})
    model, state, config = _load_any(run_dir, weights)
    if not (images or config.run_dir):
        raise et.InputError(f"Name the images to apply {run_dir} to.")
    output = output or (config.run_dir or Path()) / "predictions.csv"
    table = kit.Output(output, inputs=[*images, config.data], overwrite=overwrite)
    if config.multilabel and top != _USUAL_TOP:
        raise et.InputError("For a model of tags, the table has every tag. Leave out --top.")
    if images:
        source = config.open_unlabelled(images)
        found = config.read_truth(images, source, **config.label_options)
        source, known = with_truth(config, source, found)
    else:
        source = validation_images(config)
        known = own_truth(source)
    answer, calibration = make_answer(config, flip=flip), Calibrations(config).of(weights)
    answers = answer(*et.for_inference(model, state), skipping_unreadable(source))
    columns: dict[str, Any] = {"image": map(source.name, answers.rows.tolist())}
    columns |= _columns(config, answers.logits, calibration, top)
    if any(names is not None for names in known.names):
        each_loss = _rounded(losses(answers.logits / calibration.temperature, answers.truth))
        columns["truth"] = ["|".join(known.names[row] or ()) for row in answers.rows]
        columns["loss"] = np.where(known.has_loss[answers.rows], each_loss, np.array(None))
    with table as path:
        write_csv(path, list(columns), zip(*columns.values(), strict=True))
    origin = config.describe_weights(weights) if config.run_dir else run_dir
    heat = f", at the temperature {calibration.temperature}" * (calibration.temperature != 1)
    print(f"Wrote {output}: {describe_count(answers.images)}, with {origin}{heat}.")


def _load_any(source: Path, weights: kit.Weights) -> tuple[Classifier, eqx.nn.State, Config]:
    if (config := Config.of_published(source)) is None:
        return load(source, weights)
    published = Pretrained(source)
    if not published.classes:
        raise et.InputError(
            f"{source} has no classes. Use `embed` for its features, or fine-tune it."
        )
    # ImageNet has two classes called crane.
    names = [
        name if published.classes.count(name) == 1 else f"{name} ({number})"
        for number, name in enumerate(published.classes)
    ]
    model, state = eqx.nn.make_with_state(published.model)()
    return eqx.nn.inference_mode(model), state, dataclasses.replace(config, classes=tuple(names))


def _columns(config: Config, logits: Logits, calibration: Calibration, top: int) -> dict[str, Any]:
    classes = config.classes or ()
    chances = calibration.probabilities(logits, of_tags=config.multilabel)
    if config.multilabel:
        listed = ["|".join(tag_names(classes, row)) for row in calibration.tags(logits)]
        each = {f"probability/{name}": _rounded(chances[:, k]) for k, name in enumerate(classes)}
        return {"tags": listed} | each
    columns: dict[str, Any] = {}
    for rank, guesses in enumerate(np.argsort(-logits, axis=1, kind="stable").T[:top]):
        suffix = f"_{rank + 1}" if rank else ""
        columns[f"class{suffix}"] = [classes[label] for label in guesses]
        columns[f"probability{suffix}"] = _rounded(chances[np.arange(len(guesses)), guesses])
    return columns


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
    skip_unreadable: bool = False,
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
        skip_unreadable: Score the other images if some are damaged.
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
    images = skipping_unreadable(images, skip_unreadable)
    answers = make_answer(config, flip=flip)(*et.for_inference(model, model_state), images)
    measured = scores(answers.logits, answers.truth, Calibrations(config).of(weights))
    counts = measured.pop("confusion", None)
    if counts is not None and table:
        with table as path:
            write_confusion(path, counts, classes)
    print_scores(answers.images, measured)


def embed(
    run_dir: Path,
    images: tuple[Path, ...],
    /,
    *,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the backbone's features of images to a .npz file, as the arrays name and features.

    Args:
        run_dir: The run folder, or a published model such as facebook/dinov2-small.
        images: Image files, folders of images, or other data sets.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The file to write. By default features.npz, in the run folder if there is one.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    config = Config.of_published(run_dir) or Config.of_run(run_dir).with_model(None)
    write_features(config, make_head(config), weights, images, output, overwrite)


def audit(
    *,
    data: Path,
    output: Path = Path("audit"),
    pretrained: str = USUAL_BACKBONE,
    image_size: int | None = None,
    label_column: str | None = None,
    label_columns: tuple[str, ...] = (),
    tag_columns: tuple[str, ...] = (),
    tag_separator: str | None = None,
    true_values: tuple[str, ...] = (),
    read: kit.ReadConfig = Config.read,
    overwrite: bool = False,
) -> None:
    """Before training, ranks the likely wrong labels, the near-duplicates and the outliers.

    Args:
        data: The data set. All of its splits are audited together.
        output: The name of the table and the page, which get .csv and .html, or a folder for them.
        pretrained: The published model or the run whose backbone looks at the images.
        image_size: The side at which it sees them. By default theirs, from 64 up to its own.
        label_column: The column that gives each image's class, as for train.
        label_columns: One-hot columns, as for train.
        tag_columns: The column or columns of tags, as for train.
        tag_separator: What stands between the tags in a cell.
        true_values: The values that mark a tag in its column.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    model = kit.BackboneConfig(pretrained=pretrained)
    config = Config(run_dir=None, data=data, read=read, model=model, image_size=image_size)
    config.audit(
        output,
        overwrite=overwrite,
        label_column=label_column,
        label_columns=label_columns,
        tag_columns=tag_columns,
        tag_separator=tag_separator,
        true_values=true_values,
    )


VERBS = predict, evaluate, embed, audit


def load_calibrated(run_dir: Path, weights: kit.Weights) -> tuple[Classifier, eqx.nn.State, Config]:
    """`load`, with the temperature built into the head."""
    model, state, config = load(run_dir, weights)
    return Calibrations(config).of(weights).built_into(model), state, config


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images of the model's shape to the probabilities of the classes.
    """
    model, state, config = load_calibrated(run_dir, weights)

    def probabilities(
        images: UInt8[Array, "batch height width channels"],
    ) -> Float[Array, "batch classes"]:
        logits = logits_of(config, model, state, images)
        return jax.nn.sigmoid(logits) if config.multilabel else jax.nn.softmax(logits)

    return probabilities, np.zeros((1, *config.image_shape), np.uint8)


def describe(config: Config, weights: kit.Weights) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    each = "tag, independent of the others" if config.multilabel else "class"
    calibration = Calibrations(config).of(weights)
    return describe_input(config) | {
        "gives": f"a probability for each {each}",
        "classes": config.classes,
        "multilabel": config.multilabel,
        "built_in_temperature": calibration.temperature,
        "thresholds": calibration.thresholds,
    }
