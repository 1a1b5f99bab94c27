"""Decoding a heat field, beside the literal form: a hypernetwork and a sine per output pixel."""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from benchmarks.measuring import Figure, race, ratios
from eqtrain.recipes.superres.config import ModelConfig
from eqtrain.recipes.superres.model import MEAN, STD, Thera, locate

SIDE, SCALE, COMPONENTS = 64, 4, 512


@eqx.filter_jit
def decode(model: Thera, source: Array, encoding: Array) -> Array:
    starts, steps = jnp.zeros(SIDE), (jnp.arange(SCALE) + 0.5) / SCALE - 0.5
    return model.decode(source, encoding, starts, starts, steps, steps, 1 / SCALE**2)


@eqx.filter_jit
def literal(model: Thera, source: Array, encoding: Array, cells: Array, offsets: Array) -> Array:
    field, own = model.field, encoding[cells[..., 0], cells[..., 1]]
    fading = jnp.exp(-(field.frequencies**2).sum(0) * field.diffusivity / SCALE**2)
    waves = jnp.sin(offsets @ field.frequencies + field.phases(own)) * fading
    amplitudes = field.amplitudes(own).reshape(*own.shape[:2], 3, -1)
    values = jnp.einsum("hwcn,hwn->hwc", amplitudes, waves)
    return STD * values + MEAN + source[cells[..., 0], cells[..., 1]]


def figures() -> Iterator[Figure]:
    config, rng = ModelConfig(depth=1, components=COMPONENTS), np.random.default_rng(0)
    model = eqx.filter_jit(Thera)(config, key=jax.random.key(0))
    inputs = [jnp.asarray(rng.random((SIDE, SIDE, n), np.float32)) for n in (3, config.width)]
    pixels = np.moveaxis(np.indices((SIDE * SCALE,) * 2), 0, -1)
    queries = jax.device_put(locate(pixels, SIDE * SCALE, SIDE))
    contenders = {
        "eqtrain": lambda: decode(model, *inputs),
        "literal": lambda: literal(model, *inputs, *queries),
    }
    np.testing.assert_allclose(*(run() for run in contenders.values()), atol=1e-3)
    yield from ratios(f"Heat field, N = {COMPONENTS}, {SIDE}² to {SIDE * SCALE}²", race(contenders))
