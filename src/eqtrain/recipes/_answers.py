"""What `classify` and `regress` share in applying a trained model to images."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from eqtrain import kit
from eqtrain.data import ImageSource


def announce_predict(config: kit.BackboneTrainConfig, recipe: str, *, has_images: bool) -> None:
    """Says how to apply the run. `has_images` is whether `predict` can find its validation data."""
    command = shlex.join(["eqtrain", recipe, "predict", str(config.run_dir)])
    if has_images:
        config.announce(f"Apply it to the validation images, or any that you add, with: {command}")
    else:
        config.announce(f"To apply it to images, add their paths to `{command}`.")


def readable_rows(images: ImageSource) -> Int[np.ndarray, " size"]:
    """The images that a pass over them could read. Any other row is that of a replacement."""
    return np.flatnonzero([images.name(i) not in images.replaced for i in range(len(images))])


def print_scores(images: ImageSource, scores: Mapping[str, float]) -> None:
    # JSON has no NaN or infinity, which a diverged model may score, and so does an absent tag.
    finite = {name: value if np.isfinite(value) else None for name, value in scores.items()}
    print(json.dumps({"examples": len(images), **finite}))


def describe_input(config: kit.BackboneTrainConfig) -> dict[str, Any]:
    """The metadata for an export that takes a batch of uint8 images in the model's shape."""
    return {
        "takes": "uint8 (batch, height, width, channels), resized. It applies mean and std itself.",
        "channels": config.channels,
        "pixel_range": config.read.pixel_range,
        "preprocessing": config.model.preprocessing(config.image_shape),
    }
