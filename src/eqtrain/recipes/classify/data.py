"""Labelled images, in the shapes that training and evaluation take."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

import eqtrain as et
from eqtrain.data import ImageSource, digits, resize
from eqtrain.recipes.classify.config import Config


def open_data(config: Config, data: Any = None) -> tuple[ImageSource, ImageSource | None]:
    """The training and validation images, with labels that index the same classes.

    They come from `data` if that is given, else from `config.data`, else from the built-in digits.
    """
    if data is None:
        data = config.data or digits()
    train, valid = config.open_data(data, label_column=config.label_column)
    classes = config.classes or _inherited_classes(config, train)
    train = with_classes(train, classes, config.data or "the data")
    return train, valid and with_classes(valid, train.classes, "the validation split")


def _inherited_classes(config: Config, images: ImageSource) -> tuple[str, ...] | None:
    """The classes of the run that this one starts from, if they include all that `images` show."""
    source = config.init_config
    if source is None or images.labels is None or images.classes is None:
        return None
    if config.init_only == ("backbone",) and source.run_dir != config.run_dir:
        return None  # The head is new, so it needs no outputs but this data's.
    shown = {images.classes[label] for label in np.unique(images.labels)}
    return source.classes if shown <= set(source.classes or ()) else None


def with_classes(images: ImageSource, classes: Sequence[str] | None, origin: Any) -> ImageSource:
    """Returns `images` with labels that index `classes`, matching the classes by name.

    With `classes` at `None`, the images keep their own. `origin` names the data in error messages.
    """
    if images.tags is not None:
        raise et.InputError(
            f"The images of {origin} have tags, and this recipe learns one class for each image. "
            "Give data with labels, or train on the tags with a loss of your own."
        )
    if images.labels is None or images.classes is None:
        raise et.InputError(
            f"The images of {origin} have no labels. Put each class into a subfolder of its own, "
            "or give a table and its --label-column."
        )
    classes = classes or images.classes
    if len(classes) < 2:
        raise et.InputError(f"There is only the class {min(classes)!r}, and it takes at least two.")
    indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([indices.get(name, -1) for name in images.classes], np.int32)[images.labels]
    if labels.min() < 0:
        unknown = images.classes[images.labels[labels.argmin()]]
        raise et.InputError(
            f"The model has no class {unknown!r}, which {origin} has. Rename or remove it, "
            "or train a model for these classes."
        )
    return dataclasses.replace(images, labels=labels, classes=tuple(classes))


def complete_config(config: Config, images: ImageSource) -> Config:
    """Fills in the options that `config` leaves open, from the data or pretrained weights.

    Those are the image size, the channels, the classes and the backbone's options.
    """
    return config.settle_model(images).settle_head(classes=images.classes)


def evaluation_loader(config: Config, images: ImageSource) -> et.Loader:
    """Batches of `{"image": uint8, "label": int32}` in the model's shape."""
    return config.make_loader(
        images, transform=config.model.preprocessing(config.image_shape).transform
    )


def training_loader(config: Config, images: ImageSource) -> et.Loader:
    """Batches of training images, which the loss augments on the device.

    For random crops the device needs whole images, in one shape. So each is stretched to a common
    canvas, and comes with its original `aspect`, by which the crop undoes the stretch.
    """
    if config.augment.crop_area is None:
        return evaluation_loader(config, images)
    usual_side = max(images.usual_size())
    usual = [min(usual_side, round(1.5 * side)) for side in config.image_shape[:2]]
    canvas = config.augment.canvas or usual[0], config.augment.canvas or usual[1]

    def stretch(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        height, width, _ = example["image"].shape
        image = resize(example["image"], canvas, "bicubic")
        return example | {"image": image, "aspect": np.float32(width / height)}

    return config.make_loader(images, transform=stretch)
