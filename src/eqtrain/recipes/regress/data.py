"""The images to regress on, each with one number or several as its target."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

import eqtrain as et
from eqtrain.data import ImageSource, ImageSplits, digits, open_images, resize
from eqtrain.recipes.regress.config import Config

_TURNS_PER_DIGIT, _LARGEST_ANGLE = 6, 60


def open_data(config: Config, data: Any = None) -> ImageSplits:
    """The training, validation and test images, which must have targets.

    They come from `data` if that is given, else from `config.data`, else from `turned_digits`.
    """
    if data is None:
        data = config.data or turned_digits()
    train, valid, test = config.open_splits(data, **config.target_options)
    train = with_targets(train, config.target_names, config.data or "the data")
    valid = valid and with_targets(valid, train.target_names, "the validation split")
    return ImageSplits(
        train, valid, test and with_targets(test, train.target_names, "the test split")
    )


def validation_images(config: Config) -> ImageSource:
    """The images that the run of `config` was validated on."""
    return config.own_validation(*open_data(config)[:2])


def with_targets(images: ImageSource, names: Sequence[str] | None, origin: Any) -> ImageSource:
    """Returns `images` with the targets of these `names`, in their order, or else with their own.

    `origin` names the data in error messages.
    """
    if images.targets is None:
        raise et.InputError(
            f"The images of {origin} have no targets. Give a table or arrays, and name the one "
            "that holds the numbers with --target-column, or several with --target-columns."
        )
    own = images.target_names or ()
    names = tuple(names or own)
    if missing := [name for name in names if name not in own]:
        has = ", ".join(own) or "a single one, without a name"
        raise et.InputError(f"There is no target {missing[0]!r} in {origin}, which has {has}.")
    if not names:
        return images
    targets = images.targets[:, [own.index(name) for name in names]]
    # A single target is a scalar, whether or not it has a name.
    targets = targets[:, 0] if len(names) == 1 else targets
    return dataclasses.replace(images, targets=targets, target_names=names)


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
    targets, source = np.asarray(images.targets, np.float64), config.init_config
    names = images.target_names
    for option in ("target_mean", "target_std"):
        if np.shape(value := getattr(config, option)) not in ((), targets.shape[1:]):
            raise et.InputError(
                f"--{option.replace('_', '-')} has {len(value)} values. Give one, or one for each "
                f"of the {targets[0].size} targets."
            )
    mean, std = (
        tuple(x.tolist()) if x.ndim else float(x) for x in (targets.mean(0), targets.std(0))
    )
    is_constant = np.atleast_1d(np.ptp(targets, axis=0) == 0)
    # A run that resumes has settled this before, whatever its targets look like.
    if source is not None and (
        source.run_dir == config.run_dir or _fits(source, config, names, targets)
    ):
        mean, std = source.target_mean, source.target_std
    elif config.target_std is None and is_constant.any():
        first = is_constant.argmax()
        which, flag = (f" {names[first]!r}", "columns") if names else ("", "column")
        value = np.atleast_1d(targets[0])[first]
        raise et.InputError(f"Every training target{which} is {value:g}. Check --target-{flag}.")
    outputs: dict[str, Any] = {
        "target_names": names,
        "target_mean": mean if config.target_mean is None else config.target_mean,
        "target_std": config.target_std or std,
    }
    if source is not None and outputs["target_mean"] != source.target_mean:
        outputs["target_column"] = config.target_column  # Another column may be the reason.
    return config.settle_model(images, **outputs)


def _fits(source: Config, config: Config, names: Any, targets: np.ndarray) -> bool:
    """Whether `targets` seem to be the quantities that `source` learned, in the same units."""
    if (source.target_column, source.target_names) != (config.target_column, names):
        return False
    mean, std = scaling(source)
    standardised = (targets - mean) / std
    size, spread = np.sqrt(np.mean(standardised**2, axis=0)), standardised.std(0)
    return bool(np.all((size >= 0.1) & (size <= 3) & ((spread == 0) | (spread >= 0.1))))


def scaling(config: Config) -> tuple[Any, Any]:
    """The mean and the deviation that standardise the targets: numbers, or a vector each."""
    given = config.target_mean or 0.0, config.target_std or 1.0
    mean, std = (np.array(x, np.float32) if isinstance(x, tuple) else x for x in given)
    return mean, std
