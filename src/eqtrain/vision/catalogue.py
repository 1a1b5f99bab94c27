"""The catalogue of image models, which builds each from its name."""

import functools
import inspect
from typing import Any

from jaxtyping import PRNGKeyArray

from eqtrain._base.errors import InputError, abridge
from eqtrain._base.typecheck import typechecked
from eqtrain.vision.backbones import (
    botnet,
    cait,
    ceit,
    convnet,
    convnext,
    cvt,
    mixer,
    resnet,
    tnt,
    vit,
)
from eqtrain.vision.model import Backbone, Classifier

FAMILIES = {
    convnet.ConvNet: convnet.SIZES,
    resnet.ResNet: resnet.SIZES,
    convnext.ConvNeXt: convnext.SIZES,
    vit.ViT: vit.SIZES,
    mixer.Mixer: mixer.SIZES,
    cait.CaiT: cait.SIZES,
    ceit.CeiT: ceit.SIZES,
    cvt.CvT: cvt.SIZES,
    tnt.TNT: tnt.SIZES,
    botnet.BoTNet: botnet.SIZES,
}
_BUILDERS = {
    name: functools.partial(family, **options)
    for family, sizes in FAMILIES.items()
    for name, options in sizes.items()
}
"""For each model name, its backbone class with that size's options filled in."""

MODEL_NAMES = tuple(_BUILDERS)
"""Every name that `create_model` takes."""


def options_of(name: str) -> list[str]:
    """The keyword options that `create_model` accepts for the model `name`."""
    if name not in _BUILDERS:
        raise InputError(f"There is no model {name!r}. Choose from: {', '.join(MODEL_NAMES)}.")
    parameters = inspect.signature(_BUILDERS[name]).parameters
    return [option for option in parameters if option not in ("image_shape", "key")]


@typechecked
def create_backbone(
    name: str, image_shape: tuple[int, int, int], *, key: PRNGKeyArray, **options: Any
) -> Backbone:
    """Builds the model `name` without a head. The arguments are as for `create_model`.

    Use it to put a head of your own on one of the named networks.

    >>> build = eqx.nn.make_with_state(et.vision.create_backbone)
    >>> backbone, state = build("resnet4", (8, 8, 1), key=jax.random.key(0))
    >>> features, _ = eqx.filter_jit(eqx.nn.inference_mode(backbone))(jnp.zeros((8, 8, 1)), state)
    >>> features.shape == (backbone.features,)
    True

    See also: `et.vision.create_model`, `et.vision.Backbone`, `et.vision.Classifier`.
    """
    known = options_of(name)
    for option in options:
        if option not in known:
            raise InputError(f"{name} has no option {option}, only {abridge(known, limit=20)}.")
    return _BUILDERS[name](image_shape, **options, key=key)


@typechecked
def create_model(
    name: str, image_shape: tuple[int, int, int], outputs: int, *, key: PRNGKeyArray, **options: Any
) -> Classifier:
    """Builds the model `name` with random weights. Call it through `eqx.nn.make_with_state`.

    Args:
        name: One of `MODEL_NAMES`.
        image_shape: Height, width and channels.
        outputs: The number of classes, or of values to predict.
        key: Determines the weights.
        **options: Override the defaults of the named model, such as `patch_size` or `stem_stride`.

    >>> build = eqx.nn.make_with_state(et.vision.create_model)
    >>> model, state = build("resnet4", (8, 8, 1), 10, key=jax.random.key(0))
    >>> logits, _ = eqx.filter_jit(eqx.nn.inference_mode(model))(jnp.zeros((8, 8, 1)), state)
    >>> logits.shape
    (10,)

    See also: `et.vision.create_backbone`, `et.vision.Pretrained`, `et.vision.MODEL_NAMES`.
    """
    return Classifier(create_backbone(name, image_shape, key=key, **options), outputs, key=key)
