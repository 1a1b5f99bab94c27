"""Putting published weights into eqtrain's models."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge
from eqtrain._base.matcher import LazyArray, match
from eqtrain.vision.backbones.vit import ViT
from eqtrain.vision.catalogue import create_model
from eqtrain.vision.model import Backbone, Classifier
from eqtrain.vision.pretrained import processors
from eqtrain.vision.pretrained.families import FAMILIES, STATISTICS, Family, renamed
from eqtrain.vision.pretrained.published import Published
from eqtrain.vision.pretrained.sizes import identify

T = TypeVar("T", bound=Backbone | Classifier)

_POSITIONS = "backbone.positions"
_KNOWN = "the plain ResNets, ViTs, DINOv2 and ConvNeXts of timm and of Hugging Face's transformers"


class Pretrained:
    """A published ResNet, ViT, DINOv2 or ConvNeXt. It needs the extra `pretrained`.

    Use it to apply or fine-tune an image model of timm or of Hugging Face's transformers. A name on
    the hub is downloaded once.

    Args:
        source: A hub name such as `"timm/resnet18.a1_in1k"`, a safetensors file, or its folder.

    Attributes:
        name: The model's name for `create_model`.
        options: The keyword options to pass to `create_model` with that name.
        preprocessing: The input size, crop and normalisation that the weights expect.
        classes: The names of its head's outputs, or their numbers if it publishes none.
        multilabel: Whether each of those has a probability of its own, from a sigmoid.

    >>> pretrained = et.vision.Pretrained("timm/resnet18.a1_in1k")  # doctest: +SKIP
    >>> model, state = eqx.nn.make_with_state(pretrained.model)()  # doctest: +SKIP
    >>> pretrained.preprocessing.size, model.head.bias.shape  # doctest: +SKIP
    ((224, 224), (1000,))

    See also: `et.vision.Classifier`, `et.vision.Preprocessing`, `et.load_weights`.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        published = Published(source)
        # With a head, Hugging Face puts the kind of model before the names of the other tensors.
        tensors = {
            re.sub(r"^(vit|dinov2|resnet|convnext)\.", "", name): tensor
            for name, tensor in published.tensors.items()
        }
        family = next((family for family in FAMILIES if family.mark in tensors), None)
        if family is None:
            raise InputError(
                f"{source} is none of {_KNOWN}. It has {abridge(sorted(tensors), limit=3)}."
            )
        self._source, self._family, self._arrays = source, family, dict(_translate(tensors, family))
        config, is_timm = published.settings("config.json"), family.library == "timm"
        processor = {} if is_timm else published.settings("preprocessor_config.json")
        try:
            self.name, self.options = identify(family, self._arrays, config)
            side = None
            if family.backbone is ViT:
                side = self.options["patch_size"] * math.isqrt(len(self._arrays[_POSITIONS]))
            self.preprocessing = (
                processors.of_timm(config, side)
                if is_timm
                else processors.of_transformers(processor, family.kinds, side)
            )
        except (InputError, KeyError) as error:
            cause = f"It lacks {error}." if isinstance(error, KeyError) else error
            raise InputError(f"{source} cannot be loaded. {cause} Take one of {_KNOWN}.") from None
        names = config.get("label_names") or config.get("id2label") or {}
        names = {str(n): x for n, x in enumerate(names)} if isinstance(names, list) else names
        numbers = map(str, range(len(self._arrays.get("head.bias", ()))))
        self.classes = tuple(names.get(number, number) for number in numbers)
        self.multilabel = config.get("problem_type") == "multi_label_classification"

    def model(self, size: tuple[int, int] | None = None) -> Classifier:
        """The model with its published head. Call this through `eqx.nn.make_with_state`.

        For another task, put its `backbone` into a new `Classifier`.

        Args:
            size: The images' height and width, if they differ from those of pretraining.
        """
        outputs = len(self.classes)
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
        patches, as their library would.
        """
        if isinstance(like, Classifier):
            backbone, prefix, arrays = like.backbone, "", self._arrays
        else:
            backbone, prefix = like, "backbone"
            arrays = {path: array for path, array in self._arrays.items() if "head." not in path}
        if isinstance(backbone, ViT):
            positions = _resized(arrays[_POSITIONS], backbone.patches.grid, self._family.library)
            arrays = arrays | {_POSITIONS: positions}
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


def _translate(
    tensors: Mapping[str, np.ndarray], family: Family
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor under its path in a `Classifier`, with its axes in our order.

    An unknown tensor keeps its name, so that the error about it can quote that name.
    """
    for name, tensor in tensors.items():
        if name.startswith(family.unused) or name.endswith("num_batches_tracked"):
            continue
        path = renamed(name, family.paths) or name
        for theirs, ours in STATISTICS.items():
            path = path.replace(theirs, f"statistics.init.{ours}")
        if tensor.ndim == 4:  # PyTorch stores a kernel as (outputs, inputs, h, w).
            tensor = tensor.transpose(2, 3, 1, 0)
            if ".projection." in path or ".mlp." in path:  # Ours are dense layers.
                tensor = tensor.reshape(-1, tensor.shape[-1])
        else:  # Tokens have a batch axis, and a matrix is (outputs, inputs).
            tensor = tensor[0] if tensor.ndim == 3 else tensor.T
        if path == _POSITIONS and math.isqrt(len(tensor)) ** 2 == len(tensor):
            tensor = np.pad(tensor, [(1, 0), (0, 0)])  # DeiT III gives the class token none.
        if ".qkv." in path:
            paths = (path.replace("qkv", part) for part in ("query", "key", "value"))
            yield from zip(paths, np.split(tensor, 3, axis=-1), strict=True)
        else:
            yield path, tensor


def _resized(
    positions: Float[np.ndarray, "tokens width"], grid: tuple[int, int], library: str
) -> Float[np.ndarray, "new_tokens width"]:
    """The embeddings of a square grid of patches, for `grid`. The class token's stays as it is."""
    side, width = math.isqrt(len(positions) - 1), positions.shape[1]
    if grid == (side, side):
        return positions
    down, across = (_bicubic(side, size, is_antialiased=library == "timm") for size in grid)
    patches = positions[1:].astype(np.float32).reshape(side, side, width)
    patches = across @ np.tensordot(down, patches, 1)
    return np.concatenate([positions[:1], patches.reshape(-1, width)], dtype=np.float32)


def _bicubic(old: int, new: int, *, is_antialiased: bool) -> Float[np.ndarray, "new old"]:
    """The weights of PyTorch's two bicubic filters, both of Keys (1981).

    The antialiased one widens as it shrinks, and ends at the edge. The other repeats the edge.
    """
    a, margin, reach = (-0.5, 0, max(old / new, 1)) if is_antialiased else (-0.75, 2, 1)
    sources, centres = np.arange(-margin, old + margin), (np.arange(new) + 0.5) * old / new - 0.5
    x = np.abs(sources - centres[:, None]) / reach
    near, far = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
    weights = np.select([x < 1, x < 2], [near, far]) @ np.eye(old)[sources.clip(0, old - 1)]
    return weights / weights.sum(1, keepdims=True)
