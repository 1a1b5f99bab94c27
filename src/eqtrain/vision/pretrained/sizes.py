"""Which of our models a published one is, from its arrays and its `config.json`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.vision.backbones import convnext, resnet, vit
from eqtrain.vision.pretrained.families import HF_DINOV2, Family

# These settings change what a model computes, but none of its tensors.
_REQUIRED = {
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "class_token": True,
    "output_stride": 32,
    "act_layer": None,
    "norm_layer": None,
    "norm_eps": None,
}


def identify(
    family: Family, arrays: Mapping[str, np.ndarray], config: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The name and the options for `create_model`."""
    config = {**config, **config.get("model_args", {})}
    kind = config.get("architecture" if family.library == "timm" else "model_type")
    if kind is not None and not re.fullmatch(family.kinds, kind):
        raise InputError(f"It is a {kind}, which differs from a plain {family.backbone.__name__}.")
    required = _REQUIRED | {
        "hidden_act": "relu" if family.backbone is resnet.ResNet else "gelu",
        "global_pool": "token" if family.backbone is vit.ViT else "avg",
    }
    for name, value in required.items():
        if config.get(name, value) != value:
            raise InputError(f"Its {name} is {config[name]}, and not {value}.")

    is_finer = family.library == "transformers" and family is not HF_DINOV2
    epsilon = config.get("layer_norm_eps", 1e-12 if is_finer else 1e-6)
    if family.backbone is vit.ViT:
        name, options = _of_vit(arrays, config)
        return name, options | {"epsilon": epsilon}
    if family.backbone is convnext.ConvNeXt:
        return _by_stages(convnext.SIZES, arrays, r"blocks\.(\d+)\.norm"), {"epsilon": epsilon}
    is_bottleneck = "backbone.stages.0.0.layers.2.conv.weight" in arrays
    name = _by_stages(resnet.SIZES, arrays, rf"(\d+)\.layers\.{1 + is_bottleneck}\.norm")
    return name, {"symmetric_padding": True, "stem_stride": 4}


def _of_vit(arrays: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> tuple[str, dict]:
    inputs, width = arrays["backbone.patches.projection.weight"].shape
    options: dict[str, Any] = {
        "width": width,
        "depth": sum(path.endswith("mlp_norm.bias") for path in arrays),
        "heads": config.get("num_attention_heads") or config.get("num_heads") or width // 64,
        "patch_size": math.isqrt(inputs // 3),
    }
    # Any ViT's name will do for an unusual size, because `options` override all of its sizes.
    name = next((name for name, size in vit.SIZES.items() if size == options), "vit_b_patch16")
    is_scaled = "backbone.blocks.0.mlp_branch.scale" in arrays
    return name, options | ({"layer_scale": 1.0} if is_scaled else {})


def _by_stages(sizes: Mapping[str, Any], arrays: Mapping[str, np.ndarray], last_norm: str) -> str:
    """The first of `sizes` with these stages. Each block has one `last_norm`, of its width."""
    stages: dict[str, list[int]] = {}
    for path in sorted(arrays):
        if found := re.fullmatch(rf"backbone\.stages\.(\d+)\.{last_norm}\.weight", path):
            stages.setdefault(found[1], []).append(len(arrays[path]))
    depths, widths = tuple(map(len, stages.values())), tuple(x[0] for x in stages.values())
    for name, size in sizes.items():
        if (size["depths"], size["widths"]) == (depths, widths):
            return name
    raise InputError(f"Its stages have the depths {depths} and widths {widths}, of no known size.")
