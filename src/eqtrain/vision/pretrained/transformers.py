"""The ViTs of Hugging Face's transformers."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.vision.backbones.vit import SIZES
from eqtrain.vision.preprocessing import Preprocessing
from eqtrain.vision.pretrained.published import Published

IDENTIFYING_TENSOR = "encoder.layer.0.layernorm_before.weight"
"""A file that has a tensor of this name is taken for a Hugging Face ViT."""

_BLOCK = r"encoder\.layer\.(\d+)\."
# From a pattern for the start of a published name to the start of our path.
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
    """The name and options for `create_model`, and the preprocessing that the weights expect."""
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
    # Any ViT's name will do for an unusual size, because `options` override all of its sizes.
    name = next((name for name, size in SIZES.items() if size == options), "vit_b_patch16")
    processor = published.settings("preprocessor_config.json")
    side = patch_size * round((len(arrays["backbone.positions"]) - 1) ** 0.5)
    preprocessing = Preprocessing(
        (side, side),
        tuple(processor.get("image_mean", [0.5] * 3)),
        tuple(processor.get("image_std", [0.5] * 3)),
        crop="resize_crop_1",
        # 3 is Pillow's code for bicubic resampling.
        interpolation="bicubic" if processor.get("resample") == 3 else "bilinear",
    )
    return name, options | {"epsilon": config.get("layer_norm_eps", 1e-12)}, preprocessing


def translate(tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor under its path in a `Classifier`, with its axes in our order.

    An unknown tensor keeps its name, so that the error about it can quote that name.
    """
    for name, tensor in tensors.items():
        name = name.removeprefix("vit.")
        if name.startswith("pooler."):  # The classifier does not use the pooler.
            continue
        for pattern, path in _PATHS.items():
            name = re.sub(rf"^{pattern}\b", path, name)
        if tensor.ndim == 4:
            # The patch embedding is published as a convolution, and ours is a dense layer.
            yield name, tensor.transpose(2, 3, 1, 0).reshape(-1, len(tensor))
        else:
            # The class token and the positions have a batch axis. Matrices are (outputs, inputs).
            yield name, tensor[0] if tensor.ndim == 3 else tensor.T
