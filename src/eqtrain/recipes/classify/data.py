"""Labelled images, in the shapes that training and evaluation take."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import eqtrain as et
from eqtrain.data import ImageSource, ImageSplits, digits, resize
from eqtrain.recipes.classify.config import Config


def open_data(config: Config, data: Any = None) -> ImageSplits:
    """The training, validation and test images, with labels or tags that index the same classes.

    They come from `data` if that is given, else from `config.data`, else from the built-in digits.
    """
    if data is None:
        data = config.data or digits()
    train, valid, test = config.open_splits(data, **config.label_options)
    multilabel = config.multilabel or train.tags is not None
    classes = config.classes or _inherited_classes(config, train, [valid, test], multilabel)
    train = with_classes(train, classes, config.data or "the data", multilabel=multilabel)
    alike = functools.partial(with_classes, classes=train.classes, multilabel=multilabel)
    valid = valid and alike(valid, origin="the validation split")
    return ImageSplits(train, valid, test and alike(test, origin="the test split"))


def validation_images(config: Config) -> ImageSource:
    """The images that the run of `config` was validated on."""
    return config.own_validation(*open_data(config)[:2])


def truth_of(images: ImageSource) -> np.ndarray:
    """Each image's label, or its tags."""
    return np.asarray(images.labels if images.tags is None else images.tags)


def _inherited_classes(
    config: Config, train: ImageSource, others: list[ImageSource | None], multilabel: bool
) -> tuple[str, ...] | None:
    """The classes of the run that this one starts from, if they include all of this data's."""
    source = config.init_config
    if source is None or source.multilabel != multilabel or train.classes is None:
        return None
    if config.init_only == ("backbone",) and source.run_dir != config.run_dir:
        return None  # The head is new, so it needs no outputs but this data's.
    shown = {name for x in (train, *others) if x for name in _shown_classes(x)}
    return source.classes if shown <= set(source.classes or ()) else None


def _shown_classes(images: ImageSource) -> list[str]:
    """The classes that at least one of the images has."""
    classes: Sequence[str] = images.classes or []
    shown = images.labels if images.tags is None else np.flatnonzero(images.tags.any(0))
    if shown is None:
        return []
    return [classes[index] for index in np.unique(np.asarray(shown)).tolist()]


def with_classes(
    images: ImageSource, classes: Sequence[str] | None, origin: Any, *, multilabel: bool = False
) -> ImageSource:
    """Returns `images` with labels, or if `multilabel` with tags, that index `classes`.

    Classes are matched by name. With `classes` at `None`, the images keep their own. `origin` names
    the data in error messages.
    """
    if images.tags is not None and not multilabel:
        raise et.InputError(
            f"The images of {origin} have tags, and the model gives one class for each image. "
            "Give data with labels, or train a model on the tags."
        )
    if images.classes is None or (images.labels is None and images.tags is None):
        raise et.InputError(
            f"The images of {origin} have no labels. Put each class into a subfolder of its own, "
            "or give a table and its --label-column or --tag-columns."
        )
    classes = classes or images.classes
    if len(classes) < 2 and not multilabel:
        raise et.InputError(f"There is only the class {min(classes)!r}, and it takes at least two.")
    indices = {name: index for index, name in enumerate(classes)}
    if unknown := [name for name in _shown_classes(images) if name not in indices]:
        raise et.InputError(
            f"The model has no class {unknown[0]!r}, which {origin} has. Rename or remove it, "
            "or train a model for these classes."
        )
    new = np.array([indices.get(name, -1) for name in images.classes], np.int32)
    images = dataclasses.replace(images, classes=tuple(classes))
    if not multilabel:
        return dataclasses.replace(images, labels=new[images.labels])
    tags = np.zeros((len(images), len(classes)), bool)
    if images.tags is None:
        tags[np.arange(len(images)), new[images.labels]] = True
    else:
        tags[:, new[new >= 0]] = images.tags[:, new >= 0]
    return dataclasses.replace(images, labels=None, tags=tags)


def complete_config(config: Config, images: ImageSource) -> Config:
    """Fills in the options that `config` leaves open, from the data or pretrained weights.

    Those are the image size, the channels, the classes and the backbone's options.
    """
    multilabel = images.tags is not None
    return config.settle_model(images, classes=images.classes, multilabel=multilabel)


def training_loader(config: Config, images: ImageSource) -> et.Loader:
    """Batches of training images, which the loss augments on the device.

    For random crops the device needs whole images, in one shape. So each is stretched to a common
    canvas, and comes with its original `aspect`, by which the crop undoes the stretch.
    """
    weights = "balanced" if config.balance else None
    if config.augment.crop_area is None:
        return config.image_loader(images, weights=weights)
    usual_side = max(images.usual_size())
    usual = [min(usual_side, round(1.5 * side)) for side in config.image_shape[:2]]
    canvas = config.augment.canvas or usual[0], config.augment.canvas or usual[1]

    def stretch(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        height, width, _ = example["image"].shape
        image = resize(example["image"], canvas, "bicubic")
        return example | {"image": image, "aspect": np.float32(width / height)}

    return config.make_loader(images, transform=stretch, weights=weights)
