"""The commands that use a trained regressor, given only its run folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

import eqtrain as et
from eqtrain import kit
from eqtrain.data import ImageSource, write_csv
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import make_loader, open_data, targets_of
from eqtrain.recipes.regress.loss import estimate, make_predict, scores
from eqtrain.recipes.regress.model import Regressor, load
from eqtrain.recipes.regress.pictures import draw_scatter


def predict(
    run_dir: Path,
    images: tuple[Path, ...],
    /,
    *,
    weights: kit.Weights = "best",
    output: Path | None = None,
) -> None:
    """Writes the number that the model sees in each image, as a table.

    Args:
        run_dir: The run folder.
        images: Image files, folders of images, or other data sets.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The CSV file to write. By default predictions.csv in the run folder.
    """
    output = kit.output_path(output or run_dir / "predictions.csv", inputs=images)
    model, state, config = load(run_dir, weights)
    source = config.open_unlabelled(images)
    guesses = _predict_all(model, state, config, source)
    write_csv(
        output,
        ["image", "prediction"],
        zip(map(source.name, range(len(source))), guesses, strict=True),
    )
    print(f"Wrote {output}")


def evaluate(
    run_dir: Path,
    data: Path | None = None,
    /,
    *,
    weights: kit.Weights = "best",
    plot: Path | None = None,
) -> None:
    """Prints the rmse, the mae and the constant predictor's rmse, as JSON.

    Args:
        run_dir: The run folder.
        data: A data set with the run's columns. If it has splits, the last of train, valid and
            test that has targets is used. By default the run's validation images.
        weights: The best weights by validation, the last, or the last without their EMA.
        plot: A picture to write, of predicted against true.
    """
    model, state, config = load(run_dir, weights)
    if data is None:
        images = config.own_validation(*open_data(config))
    else:
        images = config.open_test_data(
            data, target_column=config.target_column, target_range=config.target_range
        )
    targets, guesses = targets_of(images, data), _predict_all(model, state, config, images)
    if plot is not None:
        et.save_image(plot, draw_scatter(targets, guesses))
    print(json.dumps({"examples": len(images), **scores(config, guesses, targets)}))


VERBS = predict, evaluate


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images of the model's shape to predictions in the targets' units.
    """
    model, state, config = load(run_dir, weights)
    example = np.zeros((1, *config.image_shape), np.uint8)
    return jax.vmap(lambda image: estimate(config, model, state, image)[0]), example


def describe(config: Config) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    return {
        "takes": "uint8 (batch, height, width, channels), resized. It applies mean and std itself.",
        "gives": "a number in the targets' units. It applies target_std and target_mean itself.",
        "target_column": config.target_column,
        "target_mean": config.target_mean,
        "target_std": config.target_std,
        "channels": config.channels,
        "pixel_range": config.read.pixel_range,
        "preprocessing": config.model.preprocessing(config.image_shape),
    }


def _predict_all(
    model: Regressor, state: eqx.nn.State, config: Config, images: ImageSource
) -> np.ndarray:
    return et.predict(
        *et.for_inference(model, state), make_loader(config, images), make_predict(config)
    )
