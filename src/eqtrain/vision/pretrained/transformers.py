"""The ViTs of Hugging Face's transformers."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.vision.backbones.vit import SIZES
from eqtrain.vision.preprocessing import Preprocessing
from eqtrain.vision.pretrained.published import Published

MARK = "encoder.layer.0.layernorm_before.weight"

_BLOCK = r"encoder\.layer\.(\d+)\."
_PATHS = {
    r"embeddings\.cls_token": "backbone.class_token",
    r"embeddings\.position_embeddings": "backbone.positions",
    r"embeddings\.patch_embeddings": "backbone.patches",
    _BLOCK + r"layernorm_before": r"backbone.blocks.\1.attention_norm",
    _BLOCK + r"attention\.attention": r"backbone.blocks.\1.attention",
    _BLOCK + r"attention\.output\.dense": r"backbone.blocks.\1.attention.output",
    _BLOCK + r"layernorm_after": r"backbone.blocks.\1.mlp_norm",
    _BLOCK + r"intermediate\.dense": r"backbone.blocks.\1.mlp.widen",
    _BLOCK + r"output\.dense": r"backbone.blocks.\1.mlp.narrow",
    r"layernorm": "backbone.norm",
    r"classifier": "head",
}


def describe(published: Published) -> tuple[str, dict[str, Any], Preprocessing]:
    """The model's name, its options and its preprocessing."""
    config, arrays = published.settings("config.json"), dict(translate(published.tensors))
    kind = config.get("model_type", "vit"), config.get("hidden_act", "gelu")
    if kind != ("vit", "gelu") or "backbone.positions" not in arrays:
        raise InputError(
            f"{published.source} is a {kind[0]} model with {kind[1]}. Of Hugging Face's models, "
            "a plain vit with gelu can be loaded."
        )
    inputs, width = arrays["backbone.patches.projection.weight"].shape
    patch_size = round((inputs / 3) ** 0.5)
    options = {
        "width": width,
        "depth": sum(path.endswith("mlp_norm.bias") for path in arrays),
        "heads": config.get("num_attention_heads", width // 64),
        "patch_size": patch_size,
    }
    name = next((name for name, size in SIZES.items() if size == options), "vit_b_patch16")
    given = published.settings("preprocessor_config.json")
    side = patch_size * round((len(arrays["backbone.positions"]) - 1) ** 0.5)
    preprocessing = Preprocessing(
        (side, side),
        tuple(given.get("image_mean", [0.5] * 3)),
        tuple(given.get("image_std", [0.5] * 3)),
        crop="resize_crop_1",
        interpolation="bicubic" if given.get("resample") == 3 else "bilinear",
    )
    return name, options | {"epsilon": config.get("layer_norm_eps", 1e-12)}, preprocessing


def translate(tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors under their paths in a `Classifier`. An unknown one keeps its name."""
    for name, tensor in tensors.items():
        name = name.removeprefix("vit.")
        if name.startswith("pooler."):  # It serves pretraining only.
            continue
        for pattern, path in _PATHS.items():
            name = re.sub(rf"^{pattern}\b", path, name)
        if tensor.ndim == 4:
            yield name, tensor.transpose(2, 3, 1, 0).reshape(-1, len(tensor))
        else:
            yield name, tensor[0] if tensor.ndim == 3 else tensor.T
