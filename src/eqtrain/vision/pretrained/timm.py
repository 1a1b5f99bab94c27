"""The ResNets of timm (Wightman, 2019), which are laid out like torchvision's."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.vision.backbones.resnet import SIZES
from eqtrain.vision.preprocessing import Preprocessing
from eqtrain.vision.pretrained.published import Published

MARK = "layer1.0.conv1.weight"

_NORM = {"running_mean": "statistics.init.mean", "running_var": "statistics.init.variance"}
_PATHS = {
    r"conv1": "backbone.stem",
    r"bn1": "backbone.norm",
    r"fc": "head",
    r"layer(\d)\.(\d+)\.conv(\d)": "backbone.stages.{}.{}.layers.{}.conv",
    r"layer(\d)\.(\d+)\.bn(\d)": "backbone.stages.{}.{}.layers.{}.norm",
    r"layer(\d)\.(\d+)\.downsample\.0": "backbone.stages.{}.{}.shortcut.conv",
    r"layer(\d)\.(\d+)\.downsample\.1": "backbone.stages.{}.{}.shortcut.norm",
}


def describe(published: Published) -> tuple[str, dict[str, Any], Preprocessing]:
    """The model's name, its options and its preprocessing."""
    config, names = published.settings("config.json"), published.tensors
    depths = tuple(
        sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.conv1\.weight", name)) for name in names)
        for stage in range(1, 5)
    )
    shape = depths, "layer1.0.conv3.weight" in names
    name = next((k for k, v in SIZES.items() if (v["depths"], v["bottleneck"]) == shape), None)
    # Some variants have the same tensors, and differ in what they do with them.
    if name is None or config.get("architecture", name) != name:
        raise InputError(
            f"{published.source} is a {config.get('architecture', 'ResNet variant')}. Of timm's "
            "models, the plain resnet18, 34, 50, 101, 152 and 200 can be loaded."
        )
    given = config.get("pretrained_cfg", {})
    method = "resize_crop" if given.get("crop_mode") == "squash" else "crop_resize"
    preprocessing = Preprocessing(
        tuple(given.get("input_size", (3, 224, 224))[1:]),
        crop=f"{method}_{given.get('crop_pct', 0.95)}",
        interpolation=given.get("interpolation", "bicubic"),
        **{option: tuple(given[option]) for option in ("mean", "std") if option in given},
    )
    return name, {"symmetric_padding": True, "stem_stride": 4}, preprocessing


def translate(tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors under their paths in a `Classifier`. An unknown one keeps its name."""
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "num_batches_tracked":
            continue
        for pattern, path in _PATHS.items():
            if match := re.fullmatch(pattern, module):
                # Stages and layers count from 1 there, and blocks from 0.
                numbers = [int(n) - (place != 1) for place, n in enumerate(match.groups())]
                name = f"{path.format(*numbers)}.{_NORM.get(leaf, leaf)}"
        yield name, tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
