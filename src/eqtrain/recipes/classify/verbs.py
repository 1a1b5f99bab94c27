"""The commands that use a trained classifier, given only its run folder."""

import functools
import json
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
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import evaluation_loader, open_data, with_classes
from eqtrain.recipes.classify.loss import logits_of, make_measure
from eqtrain.recipes.classify.model import load
from eqtrain.recipes.classify.pictures import write_confusion
from eqtrain.vision import Classifier


def predict(
    run_dir: Path,
    images: tuple[Path, ...],
    /,
    *,
    top: int = 5,
    weights: kit.Weights = "best",
    output: Path | None = None,
) -> None:
    """Writes the likeliest classes of images, with their probabilities, as a table.

    Args:
        run_dir: The run folder.
        images: Image files, folders of images, or other data sets.
        top: How many classes to list for each image.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The CSV file to write. By default predictions.csv in the run folder.
    """
    kit.require_at_least(1, **{"--top": top})
    output = kit.output_path(output or run_dir / "predictions.csv", inputs=images)
    model, state, config = load(run_dir, weights)
    source, classes = config.open_unlabelled(images), config.classes or ()
    top = min(top, len(classes))

    def likeliest(model: Classifier, batch: dict[str, Array], key: Any, state: Any) -> Any:
        return jax.lax.top_k(_probabilities(config, model, state, batch["image"]), top)

    values, guesses = et.predict(
        *et.for_inference(model, state), evaluation_loader(config, source), likeliest
    )
    columns: dict[str, Any] = {"image": [source.name(index) for index in range(len(source))]}
    for rank in range(top):
        suffix = f"_{rank + 1}" if rank else ""
        columns[f"class{suffix}"] = [classes[label] for label in guesses[:, rank]]
        columns[f"probability{suffix}"] = values[:, rank].astype(float).round(6)
    write_csv(output, list(columns), zip(*columns.values(), strict=True))
    print(f"Wrote {output}")


def evaluate(
    run_dir: Path,
    data: Path | None = None,
    /,
    *,
    weights: kit.Weights = "best",
    confusion: Path | None = None,
) -> None:
    """Prints the loss, top1 and top5 on labelled images, as JSON.

    Args:
        run_dir: The run folder.
        data: A data set. If it has splits, the last labelled one of train, valid and test is
            used. By default the run's validation images.
        weights: The best weights by validation, the last, or the last without their EMA.
        confusion: A CSV file to write the confusion matrix to.
    """
    model, state, config = load(run_dir, weights)
    if data is None:
        images = config.own_validation(*open_data(config))
    else:
        images = config.open_test_data(data, label_column=config.label_column)
        images = with_classes(images, config.classes, data)
    measured: dict[str, Any] = et.evaluate(
        *et.for_inference(model, state), evaluation_loader(config, images), make_measure(config)
    )
    counts = measured.pop("confusion", None)
    if counts is not None and confusion is not None:
        write_confusion(kit.output_path(confusion, inputs=[data]), counts, config.classes or ())
    print(json.dumps({"examples": len(images), **measured}))


VERBS = predict, evaluate


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images of the model's shape to the probabilities of the classes.
    """
    model, state, config = load(run_dir, weights)
    example = np.zeros((1, *config.image_shape), np.uint8)
    return functools.partial(_probabilities, config, model, state), example


def describe(config: Config) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    return {
        "takes": "uint8 (batch, height, width, channels), resized. It applies mean and std itself.",
        "gives": "a probability for each class",
        "classes": config.classes,
        "channels": config.channels,
        "pixel_range": config.read.pixel_range,
        "preprocessing": config.model.preprocessing(config.image_shape),
    }


def _probabilities(
    config: Config,
    model: Classifier,
    state: eqx.nn.State,
    images: UInt8[Array, "batch height width channels"],
) -> Float[Array, "batch classes"]:
    preprocessing = config.model.preprocessing(config.image_shape)
    return jax.nn.softmax(logits_of(model, state, preprocessing, images))
