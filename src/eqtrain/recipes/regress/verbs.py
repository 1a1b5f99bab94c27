"""The commands that use a trained regressor, given only its run folder."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import scaling, validation_images, with_targets
from eqtrain.recipes.regress.metrics import guesses_and_targets, losses, scores, suffixes
from eqtrain.recipes.regress.model import load, make_head
from eqtrain.recipes.regress.pictures import draw_scatters


def predict(
    run_dir: Path,
    images: tuple[Path, ...],
    /,
    *,
    flip: bool = False,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a table of the numbers that the model sees in images, and any known truth and loss.

    Args:
        run_dir: The run folder.
        images: Image files, folders of images, or other data sets. By default the run's
            validation images. A damaged file is left out, with a warning.
        flip: Average the answers for each image and for its mirror image.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The CSV file to write. By default predictions.csv in the run folder.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    config = Config.of_run(run_dir)
    step, state = config.for_inference(make_head(config), weights)
    output = output or run_dir / "predictions.csv"
    table = kit.Output(output, inputs=[*images, config.data], overwrite=overwrite)
    if images:
        source = config.open_unlabelled(images)
        found = config.read_truth(images, source, **config.target_options)
        targets = np.array([_targets_in(config, truth) for truth in found], np.float32)
        source = dataclasses.replace(source, targets=targets)
    else:
        source = validation_images(config)
    answers = make_answer(config, flip=flip)(step, state, skipping_unreadable(source))
    guesses, targets = guesses_and_targets(config, answers)
    columns: dict[str, Any] = {
        f"prediction{x}": guesses[:, k] for k, x in enumerate(suffixes(config))
    }
    if not np.isnan(targets).all():
        columns |= {f"truth{x}": _cells(targets[:, k]) for k, x in enumerate(suffixes(config))}
        columns["loss"] = _cells(losses(config, guesses, targets).astype(np.float32))
    write_predictions(table, answers.images, columns, config.describe_weights(weights))


def _targets_in(config: Config, truth: dict[str, Any]) -> list[float]:
    """The model's targets in what `read_truth` found for an image, with NaN for the unknown."""
    target = truth.get("target", {})
    known: dict[Any, float] = target if isinstance(target, dict) else {None: target}
    if config.target_names:
        return [known.get(name, np.nan) for name in config.target_names]
    return list(known.values()) if len(known) == 1 else [np.nan]


def _cells(values: Float[np.ndarray, " size"]) -> list[Any]:
    return [None if np.isnan(value) else value for value in values]


def evaluate(
    run_dir: Path,
    data: Path | None = None,
    /,
    *,
    flip: bool = False,
    weights: kit.Weights = "best",
    plot: Path | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Prints each target's rmse and mae, and the constant predictor's rmse, as JSON.

    Args:
        run_dir: The run folder.
        data: A data set with the run's columns. If it has splits, the last of train, valid and
            test that has targets is used. By default the run's validation images.
        flip: Average the answers for each image and for its mirror image.
        weights: The best weights by validation, the last, or the last without their EMA.
        plot: A picture to write, of predicted against true.
        skip_unreadable: Score the other images if some are damaged.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    config = Config.of_run(run_dir)
    step, state = config.for_inference(make_head(config), weights)
    picture = plot and kit.Output(plot, inputs=[data, config.data], overwrite=overwrite)
    if data is None:
        images = validation_images(config)
    else:
        images = config.open_test_data(data, **config.target_options)
        images = with_targets(images, config.target_names, data)
        if len(names := images.target_names or ()) > len(suffixes(config)):
            raise et.InputError(
                f"{data} has the targets {', '.join(names)}, and the model puts out "
                "one number. Give data with that one alone."
            )
    images = skipping_unreadable(images, skip_unreadable)
    answers = make_answer(config, flip=flip)(step, state, images)
    guesses, targets = guesses_and_targets(config, answers)
    if picture:
        with picture as path:
            et.save_image(path, draw_scatters(targets, guesses, config.target_names))
    print_scores(answers.images, scores(config, guesses, targets))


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
    target_column: str | None = None,
    target_columns: tuple[str, ...] = (),
    read: kit.ReadConfig = Config.read,
    overwrite: bool = False,
) -> None:
    """Before training, ranks the likely wrong targets, the near-duplicates and the outliers.

    Args:
        data: The data set. All of its splits are audited together.
        output: The name of the table and the page, which get .csv and .html, or a folder for them.
        pretrained: The published model or the run whose backbone looks at the images.
        image_size: The side at which it sees them. By default a run's, or theirs from 64 up.
        target_column: The column that gives each image's number, as for train.
        target_columns: The columns that give several numbers, as for train.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    model = kit.BackboneConfig(pretrained=pretrained)
    config = Config(run_dir=None, data=data, read=read, model=model, image_size=image_size)
    columns = {"target_column": target_column, "target_columns": target_columns}
    config.audit(output, of_targets=True, overwrite=overwrite, **columns)


VERBS = predict, evaluate, embed, audit


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images of the model's shape to predictions in the targets' units.
    """
    model, state, config = load(run_dir, weights)
    mean, std = scaling(config)

    def predictions(
        images: UInt8[Array, "batch height width channels"],
    ) -> Float[Array, "batch *targets"]:
        return jax.vmap(lambda x: mean + std * x)(outputs_of(config, model, state, images))

    return predictions, np.zeros((1, *config.image_shape), np.uint8)


def describe(config: Config, weights: kit.Weights) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    what = "a number for each of target_names," if len(suffixes(config)) > 1 else "a number"
    return describe_input(config) | {
        "gives": f"{what} in the targets' units. It applies target_std and target_mean itself.",
        "target_column": config.target_column,
        "target_names": config.target_names,
        "target_mean": config.target_mean,
        "target_std": config.target_std,
    }
