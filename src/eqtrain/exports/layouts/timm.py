"""A ResNet as timm names and configures it. torchvision's have the same tensors."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.exports.layouts.preprocessing import per_channel
from eqtrain.vision.backbones.resnet import SIZES, ResNet
from eqtrain.vision.preprocessing import Preprocessing, parse_crop, scaled_size
from eqtrain.vision.pretrained.families import STATISTICS, TIMM_RESNET, published_name

_SHARED = {f"resnet{layers}": SIZES[f"resnet{layers}"] for layers in (18, 34, 50, 101, 152, 200)}
"""The sizes that timm has too."""


def configure(
    resnet: ResNet, classes: Sequence[str], preprocessing: Preprocessing
) -> dict[str, Any]:
    """The JSON files to put beside the weights, by name."""
    channels, size = resnet.stem.weight.shape[2], preprocessing.size
    method, share = parse_crop(preprocessing.crop, size)
    if method == "resize_crop":
        share = size[0] / scaled_size(preprocessing.crop, size)[0]
    pretraining = {
        "input_size": [channels, *preprocessing.size],
        "interpolation": preprocessing.interpolation,
        "crop_mode": "squash" if method.endswith(("resize_crop", "squash")) else "center",
        "crop_pct": share,
        "mean": per_channel(preprocessing.mean, channels),
        "std": per_channel(preprocessing.std, channels),
        "num_classes": len(classes),
        "first_conv": "conv1",
        "classifier": "fc",
    }
    config = {
        "architecture": _architecture(resnet),
        "model_args": {"in_chans": channels},
        "num_classes": len(classes),
        "num_features": resnet.features,
        "label_names": list(classes),
        "pretrained_cfg": pretraining,
    }
    return {"config.json": config}


def translate(resnet: ResNet, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each array of a `Classifier` and its state under timm's name, with timm's axes."""
    statistics = {f"statistics.{ours}": theirs for theirs, ours in STATISTICS.items()}
    for path, array in arrays.items():
        leaf = next((end for end in statistics if path.endswith(end)), path.rpartition(".")[2])
        module = published_name(path.removesuffix(f".{leaf}"), TIMM_RESNET)
        if module is None:
            raise InputError(f"timm's ResNets have nothing like {path}. Export the model as .onnx.")
        tensor = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        yield f"{module}.{statistics.get(leaf, leaf)}", tensor
        if statistics.get(leaf) == "running_mean":  # PyTorch expects this counter with it.
            yield f"{module}.num_batches_tracked", np.zeros((), np.int64)


def advise(folder: Path, preprocessing: Preprocessing) -> str:
    advice = f"Load it with timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)."
    if preprocessing.crop.startswith("timm"):
        return advice
    return f"{advice} timm's transform is near the described preprocessing, but not the same."


def _architecture(resnet: ResNet) -> str:
    """timm's name for `resnet`. It refuses one that timm would load, but compute otherwise."""
    depths, is_bottleneck = tuple(map(len, resnet.stages)), resnet.features == 2048
    shape = {"depths": depths, "bottleneck": is_bottleneck}
    name = next((name for name, size in _SHARED.items() if shape.items() <= size.items()), None)
    faults = {
        "its blocks are those of v2": resnet.version != 1,
        "timm has no ResNet of its size": name is None,
        "its stem has no max-pool": resnet.pool_padding is None,
        "it does not pad both sides equally": resnet.stem.padding == "same",
    }
    if name is None or any(faults.values()):
        reasons = ", and ".join(fault for fault, applies in faults.items() if applies)
        raise InputError(
            f"This ResNet has no counterpart in timm, because {reasons}. Export it as .onnx, or "
            f"train with --model.name {name or 'resnet18'} --model.stem-stride 4 "
            "--model.symmetric-padding True."
        )
    return name
