"""A classifier as a safetensors file with its configuration, which PyTorch's libraries load."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain.exports import export_files
from eqtrain.exports.export import import_writer
from eqtrain.exports.layouts import timm, transformers
from eqtrain.vision import Classifier
from eqtrain.vision.backbones.resnet import ResNet
from eqtrain.vision.backbones.vit import ViT

_USUAL_NAME = "model.safetensors"


def require_own_folder(path: Path) -> None:
    """Refuses a folder that holds another model, since each folder has one `config.json`."""
    export_files.require_replaceable(path, ["config.json"])
    if path.name != _USUAL_NAME and path.with_name(_USUAL_NAME).exists():
        raise InputError(
            f"{path.with_name(_USUAL_NAME)} would be loaded with the config.json of {path.name}. "
            "Export to another folder."
        )


def export_classifier(
    path: Path, model: Classifier, state: eqx.nn.State, metadata: Mapping[str, Any]
) -> str:
    """Writes `model` under timm's or Hugging Face's names, and returns advice on loading it.

    `metadata` is the description to write. It must have `classes` and `preprocessing`.
    """
    backbone = model.backbone
    family = {ResNet: timm, ViT: transformers}.get(type(backbone))
    if family is None:
        raise InputError(
            f"Only ResNets and ViTs are written for PyTorch, and this is a "
            f"{type(backbone).__name__}. Export it as .onnx."
        )
    preprocessing = metadata["preprocessing"]
    configuration = family.configure(backbone, metadata["classes"], preprocessing)
    if family is transformers and metadata.get("multilabel"):  # Or pipelines apply a softmax.
        configuration["config.json"]["problem_type"] = "multi_label_classification"
    arrays = {
        name: np.asarray(x) for tree in (model, state) for name, x in trees.named_arrays(tree)
    }
    # safetensors stores an array's memory as it lies, and so would undo a mere transposed view.
    tensors = {name: np.array(x, order="C") for name, x in family.translate(backbone, arrays)}
    content = import_writer("safetensors").save(tensors, metadata={"format": "pt"})
    interface = {
        "takes": "float32 (batch, channels, height, width): (resized pixels / 255 - mean) / std",
        "gives": "a logit for each class",
    }
    export_files.write(
        path, content, {**metadata, **interface}, format="safetensors", beside=configuration
    )
    advice = family.advise(path.parent, preprocessing)
    return advice if path.name == _USUAL_NAME else f"{advice} First rename it to {_USUAL_NAME}."
