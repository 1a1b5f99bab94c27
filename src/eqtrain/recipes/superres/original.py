"""Converting the parameters of the original implementation of Thera into our model."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.superres.config import ModelConfig
from eqtrain.recipes.superres.model import Thera

Parameters: TypeAlias = Mapping[str, np.ndarray]

_SWIN_BLOCK = r"refine/RSTB_(\d+)/BasicLayer_0/SwinTransformerBlock_(\d+)/"
_OUR_BLOCK = r"tail.groups.\1.blocks.\2."
# From a pattern for the start of an original path to the start of ours. The first match counts.
_PATHS = {
    r"k$": "field.diffusivity",
    r"components$": "field.frequencies",
    r"encoder/(head/layers_0|Conv_0)/": "backbone.entry.",
    r"encoder/body/layers_(\d+)/body/layers_0/": r"backbone.blocks.\1.0.",
    r"encoder/body/layers_(\d+)/body/layers_2/": r"backbone.blocks.\1.1.",
    r"encoder/(body/layers_\d+|Conv_3)/": "backbone.exit.",
    r"encoder/Conv_1/": "backbone.second.",
    r"encoder/Conv_2/": "backbone.fusion.",
    r"encoder/RDB_(\d+)/RDB_Conv_(\d+)/Conv_0/": r"backbone.blocks.\1.layers.\2.",
    r"encoder/RDB_(\d+)/Conv_0/": r"backbone.blocks.\1.fusion.",
    r"refine/layers_(\d+)/residual/layers_0/": r"tail.layers.\1.depthwise.",
    r"refine/layers_(\d+)/(residual/layers_1|LayerNorm_0)/": r"tail.layers.\1.norm.",
    r"refine/layers_(\d+)/residual/layers_2/": r"tail.layers.\1.mlp.widen.",
    r"refine/layers_(\d+)/residual/layers_4/": r"tail.layers.\1.mlp.narrow.",
    r"refine/layers_(\d+)/Conv_0/": r"tail.layers.\1.dense.",
    r"refine/Conv_0/": "tail.entry.",
    r"refine/Conv_1/": "tail.exit.",
    r"refine/Conv_2/": "tail.output.",
    r"refine/PatchEmbed_0/LayerNorm_0/": "tail.entry_norm.",
    r"refine/LayerNorm_0/": "tail.exit_norm.",
    r"refine/RSTB_(\d+)/Conv_0/": r"tail.groups.\1.conv.",
    _SWIN_BLOCK + "LayerNorm_0/": _OUR_BLOCK + "attention_norm.",
    _SWIN_BLOCK + "LayerNorm_1/": _OUR_BLOCK + "mlp_norm.",
    _SWIN_BLOCK + "Mlp_0/Dense_0/": _OUR_BLOCK + "mlp.widen.",
    _SWIN_BLOCK + "Mlp_0/Dense_1/": _OUR_BLOCK + "mlp.narrow.",
    _SWIN_BLOCK + "WindowAttention_0/relative_position_bias_table": _OUR_BLOCK + "positions",
    _SWIN_BLOCK + "WindowAttention_0/proj/": _OUR_BLOCK + "attention.output.",
    _SWIN_BLOCK + "WindowAttention_0/qkv/": _OUR_BLOCK + "attention.qkv.",
}


def convert(parameters: Parameters, origin: Any = "The checkpoint") -> tuple[Thera, ModelConfig]:
    """Our model with these parameters, and the configuration that their shapes imply.

    Every parameter must have a place in the model, and every place a parameter. `origin` names the
    checkpoint in error messages.
    """
    try:
        arrays = dict(_translate(parameters))
        config = _infer_config(arrays)
    except (LookupError, ValueError) as error:
        raise et.InputError(f"{origin} is no whole model of Thera: {error!r}.") from error

    like = eqx.filter_eval_shape(Thera, config, key=jax.random.key(0))
    advice = "Was it saved by an unchanged Thera?"
    return kit.fill_weights(like, arrays, origin=origin, advice=advice), config


def _translate(parameters: Parameters) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the parameters under our paths, splitting those that the original keeps fused."""
    for path, array in parameters.items():
        path = re.sub(r"/(kernel|scale)$", "/weight", path)
        for pattern, replacement in _PATHS.items():
            path = re.sub(f"^{pattern}", replacement, path)
        # The original stores a dense layer that acts on an image as a 1×1 convolution.
        if array.shape[:-2] == (1, 1) and ".fusion." not in path:
            array = array[0, 0]
        if ".qkv." in path:
            for name, part in zip(("query", "key", "value"), np.split(array, 3, -1), strict=True):
                yield path.replace("qkv", name), part
        elif path.startswith("out_conv/"):
            *amplitudes, phases = np.split(array, 4, -1)
            # The original has one layer for amplitudes and phases. It orders the amplitudes by
            # component and then by colour, and we order them by colour first.
            by_colour = np.concatenate(amplitudes, -1).reshape(*phases.shape, 3).swapaxes(-1, -2)
            flat = by_colour.reshape(*phases.shape[:-1], -1)
            yield path.replace("out_conv/", "field.amplitudes."), flat
            yield path.replace("out_conv/", "field.phases."), phases
        else:
            yield path, array


def _infer_config(arrays: Parameters) -> ModelConfig:
    """The model's sizes, from the paths and shapes of the translated parameters."""

    def count(prefix: str) -> int:
        """The length of the list at `prefix`, which is the first index that no path has."""
        return next(
            n
            for n in itertools.count()
            if not any(path.startswith(f"{prefix}.{n}.") for path in arrays)
        )

    def outputs(layer: str) -> int:
        return arrays[f"{layer}.weight"].shape[-1]

    sizes: dict[str, Any] = {"width": outputs("backbone.entry"), "depth": count("backbone.blocks")}
    if layers := count("backbone.blocks.0.layers"):
        growth = outputs("backbone.blocks.0.layers.0")
        sizes |= {"backbone": "rdn", "dense_layers": layers, "growth": growth}
    if layers := count("tail.layers"):
        names = [f"tail.layers.{number}.depthwise" for number in range(layers)]
        widths = tuple(outputs(name) for name in names if f"{name}.weight" in arrays)
        sizes |= {"tail": "plus", "convnext_widths": widths}
    if groups := count("tail.groups"):
        offsets, heads = arrays["tail.groups.0.blocks.0.positions"].shape
        sizes |= {
            "tail": "pro",
            "swin_width": outputs("tail.entry"),
            "swin_depths": tuple(count(f"tail.groups.{group}.blocks") for group in range(groups)),
            "swin_heads": heads,
            "swin_window": (math.isqrt(offsets) + 1) // 2,
            "swin_mlp_ratio": outputs("tail.groups.0.blocks.0.mlp.widen") // outputs("tail.entry"),
            "swin_outputs": outputs("tail.output"),
        }
    return ModelConfig(components=outputs("field.phases"), **sizes)
