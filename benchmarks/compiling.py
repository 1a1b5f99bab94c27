"""The time to the first step of deep, unrolled models, beside plain `eqx.filter_jit`.

Each is measured in a process of its own, without any cached program.
"""

import time
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from benchmarks.measuring import ROUNDS, Figure, in_new_process, ratios
from benchmarks.memory import peak_bytes
from eqtrain import FitConfig, fit, make_step

WIDTH, LENGTH, BATCH_SIZE = 64, 16, 8
CONTENDERS = "eqx.filter_jit", "eqtrain fit"


class Block(eqx.Module):
    norms: tuple[eqx.nn.LayerNorm, eqx.nn.LayerNorm]
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key: PRNGKeyArray) -> None:
        attention_key, mlp_key = jax.random.split(key)
        self.norms = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, key=attention_key)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=mlp_key)

    def __call__(self, x: Float[Array, "length width"]) -> Float[Array, "length width"]:
        h = jax.vmap(self.norms[0])(x)
        x = x + self.attention(h, h, h)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


def loss_fn(blocks: list[Block], x: Float[Array, "batch length width"], key: Any) -> Array:
    for block in blocks:
        x = jax.vmap(block)(x)
    return (x**2).mean()


def first_step(name: str, depth: int) -> tuple[float, int]:
    """The seconds from a model to the end of its first step, and the memory that they added."""
    key, adamw = jax.random.key(0), optax.adamw(1e-3)
    model = jax.block_until_ready([Block(key) for key in jax.random.split(key, depth)])
    x = np.random.default_rng(0).normal(size=(BATCH_SIZE, LENGTH, WIDTH)).astype("float32")

    @eqx.filter_jit
    def plain(model: Any, opt_state: Any, x: Array) -> Any:
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model, x, None)
        updates, opt_state = adamw.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), opt_state, loss

    memory, start = peak_bytes(), time.perf_counter()
    if name == "eqx.filter_jit":
        jax.block_until_ready(plain(model, adamw.init(eqx.filter(model, eqx.is_array)), x))
    else:
        step = make_step(loss_fn, adamw)
        fit(step, step.init(model, key=key), [x], FitConfig(1, quiet=True))
    return time.perf_counter() - start, peak_bytes() - memory


def figures() -> Iterator[Figure]:
    for depth, rounds in {6: ROUNDS, 24: min(ROUNDS, 2)}.items():
        found = {name: [] for name in CONTENDERS}
        for number in range(rounds):
            for name in CONTENDERS[:: -1 if number % 2 else 1]:
                uncached = {"JAX_ENABLE_COMPILATION_CACHE": "0"}
                found[name].append(in_new_process(first_step, name, depth, **uncached))
        case = f"The first step of a transformer of {depth} blocks"
        yield from ratios(case, {name: [x[0] for x in own] for name, own in found.items()})
        plain, ours = ([x[1] for x in own] for own in found.values())
        growth = [own / base for own, base in zip(ours, plain, strict=True)]
        yield Figure(case, "eqtrain fit, added memory", growth, note=f"{ours[0] / 1e6:,.0f} MB")
