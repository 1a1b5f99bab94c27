"""AdamW, Muon and SGD, with clipping, weight decay and a learning rate that can be logged."""

import functools
from collections.abc import Collection
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain.optim.layer_decay import scale_backbone, scale_by_layer
from eqtrain.optim.muon import scale_by_muon
from eqtrain.optim.schedule import PlateauSchedule, RateSchedule


def build_optimizer(
    name: Literal["adamw", "muon", "sgd"],
    schedule: RateSchedule | PlateauSchedule,
    *,
    momentum: float,
    nesterov: bool,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    no_decay: Collection[str],
    clip_norm: float | None,
    layer_decay: float = 1.0,
    backbone_share: float = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """The optimiser that `OptimizerConfig` describes, which also explains the arguments."""
    # Checkpoints name the optimiser's state by its place in the chain. So the order is fixed, and
    # a part that is turned off still takes its place.
    clip = optax.identity() if clip_norm is None else optax.clip_by_global_norm(clip_norm)
    decay = optax.add_decayed_weights(
        weight_decay, functools.partial(decay_mask, no_decay=no_decay)
    )
    if name == "adamw":
        parts = optax.scale_by_adam(momentum, beta2, epsilon), decay
    elif name == "muon":
        parts = scale_by_muon(momentum, optax.scale_by_adam(momentum, beta2, epsilon)), decay
    else:
        parts = decay, optax.trace(momentum, nesterov=nesterov)

    # These have no state, and come last so that the other parts keep their places.
    by_layer = [] if layer_decay == 1 else [scale_by_layer(layer_decay)]
    by_layer += [] if backbone_share == 1 else [scale_backbone(backbone_share)]

    def optimizer(learning_rate: Any) -> optax.GradientTransformation:
        return optax.chain(clip, *parts, optax.scale_by_learning_rate(learning_rate), *by_layer)

    return optax.inject_hyperparams(optimizer, hyperparam_dtype=jnp.dtype(jnp.float32))(schedule)


def decay_mask(params: PyTree, no_decay: Collection[str]) -> PyTree:
    """`params` with True for each array that gets weight decay.

    Biases and norms are told by their names, not by their rank, because the bias of Equinox's
    convolution has three axes.
    """
    is_norm = trees.is_named_as_norm(params)

    def decays(key_path: Any, child: Any) -> Any:
        if isinstance(child, eqx.Module):
            return decay_mask(child, no_decay)
        is_bias = "bias" in trees.dotted(key_path[-1:]).split("_")
        return not ((is_norm and "norms" in no_decay) or (is_bias and "biases" in no_decay))

    return jax.tree.map_with_path(decays, params, is_leaf=trees.is_submodule_of(params))
