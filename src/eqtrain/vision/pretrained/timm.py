"""The ResNets of timm (Wightman, 2019), which are laid out like torchvision's."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.vision.backbones.resnet import SIZES
from eqtrain.vision.preprocessing import Preprocessing
from eqtrain.vision.pretrained.published import Published

IDENTIFYING_TENSOR = "layer1.0.conv1.weight"
"""A file that has a tensor of this name is taken for a timm ResNet."""

_STATISTICS = {"running_mean": "statistics.init.mean", "running_var": "statistics.init.variance"}
# From a pattern for timm's module names to our paths, into which the matched numbers go.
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
    """The name and options for `create_model`, and the preprocessing that the weights expect."""
    config, names = published.settings("config.json"), published.tensors
    depths = tuple(
        sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.conv1\.weight", name)) for name in names)
        for stage in range(1, 5)
    )
    shape = depths, "layer1.0.conv3.weight" in names  # Only a bottleneck block has a conv3.
    name = next(
        (name for name, size in SIZES.items() if (size["depths"], size["bottleneck"]) == shape),
        None,
    )
    # Some variants have the same tensors as a plain ResNet but compute differently, so the
    # architecture that config.json names must match too.
    if name is None or config.get("architecture", name) != name:
        raise InputError(
            f"{published.source} is a {config.get('architecture', 'ResNet variant')}. Of timm's "
            "models, the plain resnet18, 34, 50, 101, 152 and 200 can be loaded."
        )
    pretraining = config.get("pretrained_cfg", {})
    method = "resize_crop" if pretraining.get("crop_mode") == "squash" else "crop_resize"
    preprocessing = Preprocessing(
        tuple(pretraining.get("input_size", (3, 224, 224))[1:]),
        crop=f"{method}_{pretraining.get('crop_pct', 0.95)}",
        interpolation=pretraining.get("interpolation", "bicubic"),
        **{
            option: tuple(pretraining[option])
            for option in ("mean", "std")
            if option in pretraining
        },
    )
    return name, {"symmetric_padding": True, "stem_stride": 4}, preprocessing


def translate(tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor under its path in a `Classifier`, with its axes in our order.

    An unknown tensor keeps its name, so that the error about it can quote that name.
    """
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "num_batches_tracked":
            continue
        for pattern, path in _PATHS.items():
            if match := re.fullmatch(pattern, module):
                # timm counts stages and layers from 1, and blocks from 0. We count all from 0.
                numbers = [
                    int(n) - first for n, first in zip(match.groups(), (1, 0, 1), strict=False)
                ]
                name = f"{path.format(*numbers)}.{_STATISTICS.get(leaf, leaf)}"
        # PyTorch stores a kernel as (outputs, inputs, h, w), and a matrix as (outputs, inputs).
        yield name, tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
