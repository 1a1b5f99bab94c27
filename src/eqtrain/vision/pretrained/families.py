"""The published models that can be loaded, with their names for our arrays.

Each table maps the start of a published name to the start of a path in a `Classifier`. A letter in
braces stands for a number, which a capital counts from 1. The tables are also read backwards, to
export a model.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from eqtrain.vision.backbones.convnext import ConvNeXt
from eqtrain.vision.backbones.resnet import ResNet
from eqtrain.vision.backbones.vit import ViT


class Family(NamedTuple):
    library: Literal["timm", "transformers"]
    backbone: type
    kinds: str
    """A pattern for timm's `architecture`, or for Hugging Face's `model_type`. Other kinds may
    have the same tensors, and compute something else with them."""
    mark: str
    """A tensor that tells this family from the others."""
    paths: Mapping[str, str]
    unused: tuple[str, ...] = ()


def _within(theirs: str, ours: str, paths: Mapping[str, str]) -> dict[str, str]:
    return {f"{theirs}.{name}": f"{ours}.{path}" for name, path in paths.items()}


_RESIDUAL, _BLOCK = "backbone.stages.{s}.{b}", "backbone.blocks.{b}"
_STAGE, _STAGE_BLOCK = "backbone.stages.{s}", "backbone.stages.{s}.blocks.{b}"
_TOKENS = {
    "embeddings.cls_token": "backbone.class_token",
    "embeddings.position_embeddings": "backbone.positions",
    "embeddings.patch_embeddings": "backbone.patches",
    "encoder.layer.{b}.attention.attention": f"{_BLOCK}.attention",
    "encoder.layer.{b}.attention.output.dense": f"{_BLOCK}.attention.output",
    "layernorm": "backbone.norm",
}

TIMM_RESNET = Family(
    "timm",
    ResNet,
    r"resnet\d+",
    "layer1.0.conv1.weight",
    {
        "conv1": "backbone.stem",
        "bn1": "backbone.norm",
        "layer{S}.{b}.conv{N}": _RESIDUAL + ".layers.{n}.conv",
        "layer{S}.{b}.bn{N}": _RESIDUAL + ".layers.{n}.norm",
        "layer{S}.{b}.downsample.0": _RESIDUAL + ".shortcut.conv",
        "layer{S}.{b}.downsample.1": _RESIDUAL + ".shortcut.norm",
        "fc": "head",
    },
)
TIMM_VIT = Family(
    "timm",
    ViT,
    r"(vit|deit3?)_(tiny|small|medium|base|large)_patch\d+_(\d+|dinov2)",
    "blocks.0.attn.qkv.weight",
    {
        "cls_token": "backbone.class_token",
        "pos_embed": "backbone.positions",
        "patch_embed.proj": "backbone.patches.projection",
        **_within(
            "blocks.{b}",
            _BLOCK,
            {
                "norm1": "attention_norm",
                "attn.qkv": "attention.qkv",
                "attn.proj": "attention.output",
                "ls1.gamma": "attention_branch.scale",
                "norm2": "mlp_norm",
                "mlp.fc1": "mlp.widen",
                "mlp.fc2": "mlp.narrow",
                "ls2.gamma": "mlp_branch.scale",
            },
        ),
        "norm": "backbone.norm",
        "head": "head",
    },
)
TIMM_CONVNEXT = Family(
    "timm",
    ConvNeXt,
    r"convnext_[a-z]+",
    "stages.0.blocks.0.conv_dw.weight",
    {
        "stem.0": "backbone.stages.0.patches",
        "stem.1": "backbone.stages.0.norm",
        **_within("stages.{s}.downsample", _STAGE, {"0": "norm", "1": "patches"}),
        **_within(
            "stages.{s}.blocks.{b}",
            _STAGE_BLOCK,
            {
                "conv_dw": "depthwise",
                "norm": "norm",
                "mlp.fc1": "mlp.widen",
                "mlp.fc2": "mlp.narrow",
                "gamma": "branch.scale",
            },
        ),
        "head.norm": "backbone.norm",
        "head.fc": "head",
    },
)
HF_RESNET = Family(
    "transformers",
    ResNet,
    "resnet",
    "embedder.embedder.convolution.weight",
    {
        "embedder.embedder.convolution": "backbone.stem",
        "embedder.embedder.normalization": "backbone.norm",
        **_within(
            "encoder.stages.{s}.layers.{b}",
            _RESIDUAL,
            {
                "layer.{n}.convolution": "layers.{n}.conv",
                "layer.{n}.normalization": "layers.{n}.norm",
                "shortcut.convolution": "shortcut.conv",
                "shortcut.normalization": "shortcut.norm",
            },
        ),
        "classifier.1": "head",
    },
)
HF_VIT = Family(
    "transformers",
    ViT,
    "vit",
    "encoder.layer.0.layernorm_before.weight",
    {
        **_TOKENS,
        **_within(
            "encoder.layer.{b}",
            _BLOCK,
            {
                "layernorm_before": "attention_norm",
                "layernorm_after": "mlp_norm",
                "intermediate.dense": "mlp.widen",
                "output.dense": "mlp.narrow",
            },
        ),
        "classifier": "head",
    },
    unused=("pooler.",),
)
HF_DINOV2 = Family(
    "transformers",
    ViT,
    "dinov2",
    "encoder.layer.0.layer_scale1.lambda1",
    {
        **_TOKENS,
        **_within(
            "encoder.layer.{b}",
            _BLOCK,
            {
                "norm1": "attention_norm",
                "layer_scale1.lambda1": "attention_branch.scale",
                "norm2": "mlp_norm",
                "mlp.fc1": "mlp.widen",
                "mlp.fc2": "mlp.narrow",
                "layer_scale2.lambda1": "mlp_branch.scale",
            },
        ),
    },
    # Its classifier also reads the patches, which a backbone does not put out.
    unused=("embeddings.mask_token", "classifier."),
)
HF_CONVNEXT = Family(
    "transformers",
    ConvNeXt,
    "convnext",
    "encoder.stages.0.layers.0.dwconv.weight",
    {
        "embeddings.patch_embeddings": "backbone.stages.0.patches",
        "embeddings.layernorm": "backbone.stages.0.norm",
        **_within("encoder.stages.{s}.downsampling_layer", _STAGE, {"0": "norm", "1": "patches"}),
        **_within(
            "encoder.stages.{s}.layers.{b}",
            _STAGE_BLOCK,
            {
                "dwconv": "depthwise",
                "layernorm": "norm",
                "pwconv1": "mlp.widen",
                "pwconv2": "mlp.narrow",
                "layer_scale_parameter": "branch.scale",
            },
        ),
        "layernorm": "backbone.norm",
        "classifier": "head",
    },
)
FAMILIES = TIMM_RESNET, TIMM_VIT, TIMM_CONVNEXT, HF_RESNET, HF_VIT, HF_DINOV2, HF_CONVNEXT

STATISTICS = {"running_mean": "mean", "running_var": "variance"}
"""What PyTorch and we call the state of a BatchNorm."""


def renamed(name: str, paths: Mapping[str, str]) -> str | None:
    """`name` by the longest row of `paths` that it starts with, or `None` if there is no such row.

    >>> renamed("layer2.0.bn1.weight", TIMM_RESNET.paths)
    'backbone.stages.1.0.layers.0.norm.weight'
    """
    for start in sorted(paths, key=len, reverse=True):
        pattern = re.sub(r"\{(\w)\}", r"(?P<\1>\\d+)", start.replace(".", r"\."))
        if found := re.match(rf"{pattern}(?=\.|$)", name):
            numbers = {k.lower(): int(n) - k.isupper() for k, n in found.groupdict().items()}
            numbers |= {k.upper(): n + 1 for k, n in numbers.items()}
            return paths[start].format(**numbers) + name[found.end() :]
    return None


def published_name(path: str, family: Family) -> str | None:
    """The way back from `renamed`."""
    return renamed(path, {ours: theirs for theirs, ours in family.paths.items()})
