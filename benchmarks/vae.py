"""The VAE's step at the original's settings, beside the literal form of its decoder."""

import dataclasses
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

import eqtrain as et
from benchmarks.measuring import Figure, in_new_process, race, ratios
from eqtrain._base import process
from eqtrain.recipes.vae.config import PRESETS
from eqtrain.recipes.vae.layers import UpsamplingConv
from eqtrain.recipes.vae.loss import make_loss
from eqtrain.recipes.vae.model import VAE

STEPS = 2


class LiteralTransposedConv(eqx.Module):
    """Inserts zeros between the pixels, pads, and correlates."""

    weight: Float[Array, "3 3 inputs outputs"]

    def __call__(self, x: Float[Array, "h w inputs"]) -> Float[Array, "2*h 2*w outputs"]:
        return jax.lax.conv_transpose(x[None], self.weight, (2, 2), [(2, 1), (2, 1)])[0]


def literal(model: VAE) -> VAE:
    def enlarges(layer: object) -> bool:
        return isinstance(layer, UpsamplingConv)

    def replace(layer: UpsamplingConv) -> object:
        return LiteralTransposedConv(layer.weight) if enlarges(layer) else layer

    return jax.tree.map(replace, model, is_leaf=enlarges)


def seconds(keep_memory: bool) -> dict[str, list[float]]:
    if keep_memory:
        process.keep_freed_memory()
    config, key = dataclasses.replace(PRESETS["original"], devices=1), jax.random.key(0)
    loader = config.make_loader(et.data.digits().resized(config.image_shape[:2]))
    batch, model = loader.batch(0), eqx.filter_jit(VAE)(config.model, config.image_shape, key=key)

    def training(model: VAE) -> Callable[[], Array]:
        step = config.make_step(make_loss(config), loader, donate=False)
        first_state = step.init(model, key=key)

        def train() -> Array:
            state = first_state
            for _ in range(STEPS):
                state, metrics = step(state, batch)
            return metrics["grad_norm"]

        return train

    contenders = {"eqtrain": training(model), "literal": training(literal(model))}
    norms = [train() for train in contenders.values()]
    np.testing.assert_allclose(*norms, rtol=1e-3, err_msg="They compute different gradients.")
    return race(contenders)


def figures() -> Iterator[Figure]:
    for malloc, keep_memory in {"as `eqtrain` sets it": True, "as it comes": False}.items():
        yield from ratios(f"VAE step, malloc {malloc}", in_new_process(seconds, keep_memory), STEPS)
