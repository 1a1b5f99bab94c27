"""A ViT as Hugging Face's `ViTForImageClassification` names and configures it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.exports.layouts.preprocessing import per_channel, spell_out
from eqtrain.vision.backbones.vit import ViT
from eqtrain.vision.preprocessing import Preprocessing
from eqtrain.vision.pretrained.families import HF_VIT, published_name
from eqtrain.vision.pretrained.processors import PILLOW_FILTERS


def configure(vit: ViT, classes: Sequence[str], preprocessing: Preprocessing) -> dict[str, Any]:
    """The JSON files to put beside the weights, by name."""
    (height, width), patch_size, block = preprocessing.size, vit.patches.size, vit.blocks[0]
    if height % patch_size or width % patch_size:
        raise InputError(
            f"This ViT pads its images of {height}×{width} to whole patches of {patch_size}, where "
            "Hugging Face's would drop the rest. Export it as .onnx, or train with an "
            f"--image-size that {patch_size} divides."
        )
    channels = len(vit.patches.projection.weight) // patch_size**2
    config = {
        "architectures": ["ViTForImageClassification"],
        "model_type": "vit",
        "image_size": height if height == width else [height, width],
        "patch_size": patch_size,
        "num_channels": channels,
        "hidden_size": vit.features,
        "intermediate_size": block.mlp.widen.weight.shape[1],
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": block.attention.heads,
        "hidden_act": "gelu",
        "qkv_bias": True,
        "layer_norm_eps": float(vit.norm.epsilon),
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
    }
    processor = {
        "image_processor_type": "ViTImageProcessor",
        # The processor can only stretch. Where that is wrong it leaves the size alone, so that the
        # model refuses an image that has not been cut.
        "do_resize": _only_stretches(preprocessing),
        "size": {"height": height, "width": width},
        "resample": PILLOW_FILTERS[preprocessing.interpolation],
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": per_channel(preprocessing.mean, channels),
        "image_std": per_channel(preprocessing.std, channels),
    }
    return {"config.json": config, "preprocessor_config.json": processor}


def translate(vit: ViT, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each array of a `Classifier` under Hugging Face's name, with its axes."""
    for path, array in arrays.items():
        if path == "backbone.patches.projection.weight":  # There, it is a convolution.
            side = vit.patches.size
            tensor = array.reshape(side, side, -1, vit.features).transpose(3, 2, 0, 1)
        elif path in ("backbone.class_token", "backbone.positions"):
            tensor = array[None]
        else:
            tensor = array.T
        if (name := published_name(path, HF_VIT)) is None:
            raise InputError(f"Hugging Face's ViT has nothing like {path}. Export it as .onnx.")
        yield f"vit.{name}" if path.startswith("backbone.") else name, tensor


def advise(folder: Path, preprocessing: Preprocessing) -> str:
    advice = (
        f"Load it with transformers.ViTForImageClassification.from_pretrained({str(folder)!r})."
    )
    if _only_stretches(preprocessing):
        return advice
    return f"{advice} Its image processor cannot crop as the run did, so first cut as described."


def _only_stretches(preprocessing: Preprocessing) -> bool:
    steps = spell_out(preprocessing)
    return steps.get("resized") == steps["size"] and not steps["method"].endswith("center")
