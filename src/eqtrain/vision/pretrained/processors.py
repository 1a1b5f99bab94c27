"""The preprocessing that timm and Hugging Face's transformers publish with a model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.vision.preprocessing import Preprocessing

PILLOW_FILTERS = {"bilinear": 2, "bicubic": 3}

# What each kind's image processor assumes for a setting that its file lacks.
_CONVNEXT = {"size": 384, "crop_pct": 0.875, "resample": 3}
_ASSUMED = {
    "vit": {"resample": 2},
    "dinov2": {"size": 224, "do_center_crop": True, "crop_size": 224, "resample": 3},
    "convnext": _CONVNEXT,
    "resnet": _CONVNEXT,
}


def of_timm(config: Mapping[str, Any], side: int | None) -> Preprocessing:
    """From `config.json`. `side` is that of the images for which a ViT has positions."""
    given = config.get("pretrained_cfg", {})
    size = tuple(given.get("input_size", (3, side or 224, side or 224))[1:])
    return Preprocessing(
        size,
        crop=f"timm_{given.get('crop_mode') or 'center'}_{given.get('crop_pct') or 0.875}",
        interpolation=_supported(given.get("interpolation", "bicubic")),
        **{name: tuple(given[name]) for name in ("mean", "std") if name in given},
    )


def of_transformers(processor: Mapping[str, Any], kind: str, side: int | None) -> Preprocessing:
    """From `preprocessor_config.json`, for the `model_type` `kind`."""
    stated = {name: value for name, value in processor.items() if value is not None}
    given = {"size": side} | _ASSUMED[kind] | stated
    resized, is_squashed = _sides(given["size"]), kind == "vit"
    if isinstance(given["size"], Mapping):
        is_squashed = "height" in given["size"]
    size = resized
    if "crop_pct" in given:  # From 384 pixels on, this processor stretches the whole image.
        is_squashed = size[0] >= 384
        resized = size if is_squashed else _sides(int(size[0] / given["crop_pct"]))
    elif given.get("do_center_crop"):
        size = _sides(given.get("crop_size", size[0]))
    share = size[0] / resized[0]
    if math.floor(size[0] / share) < resized[0]:
        share = math.nextafter(share, 0)

    # Our mean and deviation are those of pixels in [0, 1], whatever the processor scales them to.
    white = 255 * given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 255
    mean, std = given.get("image_mean", 0.5), given.get("image_std", 0.5)
    if not given.get("do_normalize", True):
        mean, std = 0, 1
    mean, std = (tuple((np.broadcast_to(x, 3) / white).tolist()) for x in (mean, std))
    filters = {code: name for name, code in PILLOW_FILTERS.items()}
    interpolation = _supported(filters.get(given["resample"], f"number {given['resample']}"))
    crop = f"transformers_{'squash' if is_squashed else 'center'}_{share}"
    return Preprocessing(size, mean, std, crop, interpolation)


def _sides(size: Any) -> tuple[int, int]:
    if not isinstance(size, Mapping):
        height, width = np.broadcast_to(size, 2).tolist()
        return height, width
    return (size["height"], size["width"]) if "height" in size else _sides(size["shortest_edge"])


def _supported(interpolation: str) -> Any:
    if interpolation not in PILLOW_FILTERS:
        raise InputError(f"Its filter is {interpolation}, and only bilinear and bicubic are known.")
    return interpolation
