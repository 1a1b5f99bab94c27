"""The commands that use a trained classifier, given only its run folder."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes._answers import (
    describe_input,
    make_answer,
    outputs_of,
    print_scores,
    skipping_unreadable,
    write_features,
    write_predictions,
)
from eqtrain.recipes._finetuning import USUAL_BACKBONE
from eqtrain.recipes.classify.calibration import Calibration, Calibrations, Logits
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import truth_of, validation_images, with_classes
from eqtrain.recipes.classify.metrics import MAX_CONFUSION_CLASSES, losses, scores
from eqtrain.recipes.classify.model import load, make_head
from eqtrain.recipes.classify.pictures import write_confusion
from eqtrain.vision import Pretrained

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
    config, step, state = _open(run_dir, weights)
    if not (images or config.run_dir):
        raise et.InputError(f"Name the images to apply {run_dir} to.")
    output = output or (config.run_dir or Path()) / "predictions.csv"
    table = kit.Output(output, inputs=[*images, config.data], overwrite=overwrite)
    if config.multilabel and top != _USUAL_TOP:
        raise et.InputError("For a model of tags, the table has every tag. Leave out --top.")
    if images:
        source = config.open_unlabelled(images)
        found = config.read_truth(images, source, **config.label_options)
        known = [[x["label"]] if "label" in x else x.get("tags") for x in found]
    else:
        source = validation_images(config)
        classes = np.array(config.classes, object)
        known = [list(classes[np.atleast_1d(x)]) for x in truth_of(source)]
    source, rows, logits = make_answer(config, flip=flip)(step, state, skipping_unreadable(source))
    calibration = Calibrations(config).of(weights)
    columns = _columns(config, logits, calibration, top)
    columns |= _truth_columns(config, logits / calibration.temperature, [known[x] for x in rows])
    origin = config.describe_weights(weights) if config.run_dir else run_dir
    heat = f", at the temperature {calibration.temperature}" * (calibration.temperature != 1)
    write_predictions(table, source, columns, f"{origin}{heat}")


def _open(source: Path, weights: kit.Weights) -> tuple[Config, et.Step, et.TrainState]:
    """A run or a published model, with its own head."""
    if (config := Config.of_published(source)) is None:
        config = Config.of_run(source)
        return config, *config.for_inference(make_head(config), weights)
    published = Pretrained(source)
    if not published.classes:
        raise et.InputError(
            f"{source} has no classes. Use `embed` for its features, or fine-tune it."
        )
    counts = collections.Counter(published.classes)  # ImageNet has two classes called crane.
    names = [x if counts[x] == 1 else f"{x} ({k})" for k, x in enumerate(published.classes)]
    model, state = eqx.nn.make_with_state(published.model)()
    config = dataclasses.replace(config, classes=tuple(names), multilabel=published.multilabel)
    return config, *et.for_inference(model, state)


def _columns(config: Config, logits: Logits, calibration: Calibration, top: int) -> dict[str, Any]:
    classes = config.classes or ()
    chances = calibration.probabilities(logits, of_tags=config.multilabel)
    if config.multilabel:
        listed = ["|".join(itertools.compress(classes, row)) for row in calibration.tags(logits)]
        each = {f"probability/{name}": _rounded(chances[:, k]) for k, name in enumerate(classes)}
        return {"tags": listed} | each
    columns: dict[str, Any] = {}
    for rank, guesses in enumerate(np.argsort(-logits, axis=1, kind="stable").T[:top]):
        suffix = f"_{rank + 1}" if rank else ""
        columns[f"class{suffix}"] = [classes[label] for label in guesses]
        columns[f"probability{suffix}"] = _rounded(chances[np.arange(len(guesses)), guesses])
    return columns


def _truth_columns(
    config: Config, logits: Logits, known: Sequence[Sequence[str] | None]
) -> dict[str, Any]:
    """Each image's class or tags if they are `known`, and its loss if the model has them."""
    indices = {name: index for index, name in enumerate(config.classes or ())}
    named = {name for names in known for name in names or ()}
    # Where the model has none of the names, they are those of folders such as 2023 and 2024.
    if all(names is None for names in known) or (named and named.isdisjoint(indices)):
        return {}
    marks, has_loss = np.zeros(logits.shape, bool), np.zeros(len(known), bool)
    for row, names in enumerate(known):
        if names is not None and all(name in indices for name in names):
            marks[row, [indices[name] for name in names]] = True
            has_loss[row] = config.multilabel or len(names) == 1
    each_loss = _rounded(losses(logits, marks if config.multilabel else marks.argmax(1)))
    return {
        "truth": ["|".join(names or ()) for names in known],
        "loss": np.where(has_loss, each_loss, np.array(None)),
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
    config = Config.of_run(run_dir)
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
    step, state = config.for_inference(make_head(config), weights)
    images, _, logits = make_answer(config, flip=flip)(step, state, images)
    measured = scores(logits, truth_of(images), Calibrations(config).of(weights))
    counts = measured.pop("confusion", None)
    if counts is not None and table:
        with table as path:
            write_confusion(path, counts, classes)
    print_scores(images, measured)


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
    config = Config.of_published(run_dir) or Config.of_run(run_dir)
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
        image_size: The side at which it sees them. By default a run's, or theirs from 64 up.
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


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images of the model's shape to the probabilities of the classes.
    """
    model, state, config = load(run_dir, weights)

    def probabilities(
        images: UInt8[Array, "batch height width channels"],
    ) -> Float[Array, "batch classes"]:
        logits = outputs_of(config, model, state, images)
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
