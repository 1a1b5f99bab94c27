"""Putting published weights into eqtrain's models."""

import math
import os
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge
from eqtrain._base.matcher import LazyArray, match
from eqtrain.vision.backbones.vit import ViT
from eqtrain.vision.catalogue import create_model
from eqtrain.vision.model import Backbone, Classifier
from eqtrain.vision.pretrained import timm, transformers
from eqtrain.vision.pretrained.published import Published

T = TypeVar("T", bound=Backbone | Classifier)


class Pretrained:
    """The weights of a timm ResNet or a Hugging Face ViT. It needs the extra `pretrained`.

    Use it to apply or fine-tune a published image model. A name on the hub is downloaded once.

    Args:
        source: A hub name such as `"timm/resnet18.a1_in1k"`, a safetensors file, or its folder.

    Attributes:
        name: The model's name for `create_model`.
        options: The keyword options to pass to `create_model` with that name.
        preprocessing: The input size, crop and normalisation that the weights expect.

    >>> pretrained = et.vision.Pretrained("timm/resnet18.a1_in1k")  # doctest: +SKIP
    >>> model, state = eqx.nn.make_with_state(pretrained.model)()  # doctest: +SKIP
    >>> pretrained.preprocessing.size, model.head.bias.shape  # doctest: +SKIP
    ((224, 224), (1000,))

    See also: `et.vision.Classifier`, `et.vision.Preprocessing`, `et.load_weights`.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        published = Published(source)
        names = {name.removeprefix("vit.") for name in published.tensors}
        family = next(
            (family for family in (timm, transformers) if family.IDENTIFYING_TENSOR in names), None
        )
        if family is None:
            raise InputError(
                f"{source} is neither a timm ResNet nor a Hugging Face ViT, which are the models "
                f"that can be loaded. Its tensors are {abridge(sorted(names), limit=3)}."
            )
        self.name, self.options, self.preprocessing = family.describe(published)
        self._source, self._arrays = source, dict(family.translate(published.tensors))

    def model(self, size: tuple[int, int] | None = None) -> Classifier:
        """The model with its published head. Call this through `eqx.nn.make_with_state`.

        For another task, put its `backbone` into a new `Classifier`.

        Args:
            size: The images' height and width, if they differ from those of pretraining.
        """
        outputs = len(self._arrays.get("head.bias", ()))
        if not outputs:
            raise InputError(f"{self._source} has no head. Use `fill` on a backbone instead.")
        shape, key = (*(size or self.preprocessing.size), 3), jax.random.key(0)
        return self.fill(
            eqx.filter_eval_shape(create_model, self.name, shape, outputs, key=key, **self.options)
        )

    def fill(self, like: T) -> T:
        """Returns `like` with its weights and running statistics replaced by the published ones.

        `like` is a backbone or a `Classifier`, and may hold only shapes, as from
        `eqx.filter_eval_shape`. A ViT's position embeddings are interpolated to its grid of
        patches.
        """
        if isinstance(like, Classifier):
            backbone, prefix, arrays = like.backbone, "", self._arrays
        else:
            backbone, prefix = like, "backbone"
            arrays = {path: array for path, array in self._arrays.items() if "head." not in path}
        if isinstance(backbone, ViT):
            positions = _interpolate_positions(arrays["backbone.positions"], backbone.patches.grid)
            arrays = arrays | {"backbone.positions": positions}
        wanted = dict(trees.named_arrays(like, prefix))
        found = match(
            self._source,
            {path: LazyArray.of(array) for path, array in arrays.items()},
            wanted,
            place=lambda value, _: jnp.asarray(value),
            cast=True,
            advice=f"Use a plain {self.name} with three channels, and leave its sizes as they are.",
        )
        return trees.split(like)[1].fill(found.loaded[path] for path in wanted)


def _interpolate_positions(
    positions: Float[np.ndarray, "tokens width"], grid: tuple[int, int]
) -> Float[Array | np.ndarray, "new_tokens width"]:
    """Resizes the position embeddings of a square grid of patches to `grid`.

    The first embedding is the class token's, and stays as it is.
    """
    side, width = math.isqrt(len(positions) - 1), positions.shape[1]
    if grid == (side, side):
        return positions
    patches = jnp.asarray(positions[1:], jnp.float32).reshape(side, side, width)
    patches = jax.image.resize(patches, (*grid, width), "bicubic").reshape(-1, width)
    return jnp.concatenate([positions[:1], patches])
