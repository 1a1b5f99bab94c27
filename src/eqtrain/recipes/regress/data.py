"""The images to regress on, each with one number as its target."""

from typing import Any

import numpy as np
from PIL import Image

import eqtrain as et
from eqtrain.data import ImageSource, digits, open_images, resize
from eqtrain.recipes.regress.config import Config

_TURNS_PER_DIGIT, _LARGEST_ANGLE = 6, 60


def open_data(config: Config, data: Any = None) -> tuple[ImageSource, ImageSource | None]:
    """The training and validation images, which must have targets.

    They come from `data` if that is given, else from `config.data`, else from `turned_digits`.
    """
    if data is None:
        data = config.data or turned_digits()
    train, valid = config.open_data(
        data, target_column=config.target_column, target_range=config.target_range
    )
    for part in filter(None, (train, valid)):
        targets_of(part, config.data or "the data")
    return train, valid


def targets_of(images: ImageSource, origin: Any) -> np.ndarray:
    """The images' targets in float64. If there are none, the error names them as `origin`."""
    if images.targets is None:
        raise et.InputError(
            f"The images of {origin} have no targets. Give a table or arrays, and name the one "
            "that holds the numbers with --target-column."
        )
    if images.target_names is not None:
        raise et.InputError(
            f"The images of {origin} have a row of targets ({', '.join(images.target_names)}), and "
            "this recipe learns one number. Open or pack the data with one target_column."
        )
    return images.targets.astype(np.float64)


def turned_digits() -> ImageSource:
    """The built-in digits at 16×16, each rotated several times. The target is the angle.

    Angles are in degrees, anticlockwise. The copies of a digit form one group, which a split keeps
    together, so validation sees only handwriting that training did not.
    """
    source = digits()
    larger = [Image.fromarray(resize(x["image"], (16, 16))[..., 0]) for x in source]
    groups = np.arange(len(source)).repeat(_TURNS_PER_DIGIT)
    angles = np.random.default_rng(0).uniform(-_LARGEST_ANGLE, _LARGEST_ANGLE, len(groups))
    images = [
        np.asarray(larger[digit].rotate(angle, Image.Resampling.BILINEAR))
        for digit, angle in zip(groups, angles, strict=True)
    ]
    arrays = {"image": np.stack(images), "angle": angles, "digit": groups}
    return open_images(arrays, target_column="angle", group_column="digit").train


def complete_config(config: Config, images: ImageSource) -> Config:
    """Fills in the options that `config` leaves open, from the data or pretrained weights.

    Those are the image size, the channels, the targets' statistics and the backbone's options.
    """
    targets, source = targets_of(images, "the data"), config.init_config
    mean, std = float(targets.mean()), float(targets.std())
    # A run that resumes has settled this before, whatever its targets look like.
    if source is not None and (source.run_dir == config.run_dir or _fits(source, config, targets)):
        mean, std = source.target_mean, source.target_std
    elif config.target_std is None and np.ptp(targets) == 0:
        raise et.InputError(f"Every training target is {targets[0]:g}. Check --target-column.")
    outputs: dict[str, Any] = {
        "target_mean": mean if config.target_mean is None else config.target_mean,
        "target_std": config.target_std or std,
    }
    if source is not None and outputs["target_mean"] != source.target_mean:
        outputs["target_column"] = config.target_column  # Another column may be the reason.
    return config.settle_model(images).settle_head(**outputs)


def _fits(source: Config, config: Config, targets: np.ndarray) -> bool:
    """Whether `targets` seem to be the quantity that `source` learned, in the same unit."""
    standardised = (targets - (source.target_mean or 0)) / (source.target_std or 1)
    is_in_scale = 0.1 <= np.sqrt(np.mean(standardised**2)) <= 3 and not 0 < standardised.std() < 0.1
    return source.target_column == config.target_column and bool(is_in_scale)


def make_loader(config: Config, images: ImageSource) -> et.Loader:
    """Batches of `{"image": uint8, "target": float32}` in the model's shape."""
    return config.make_loader(
        images, transform=config.model.preprocessing(config.image_shape).transform
    )
