"""The models, data and optimiser that every contender trains."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

import eqtrain as et
from eqtrain.vision import create_model

RATE, DECAY, EPSILON = 1e-4, 1e-4, 1e-8
OPTIMIZER = optax.adamw(RATE, eps=EPSILON, weight_decay=DECAY)
KEY = 0


class Contender(NamedTuple):
    train: Callable[[], Any]
    """Takes one step on each of the task's batches."""
    loss: Callable[[], float]
    """The loss on the first batch, of what that has trained."""


@dataclasses.dataclass
class Task:
    name: str
    model: Any
    state: eqx.nn.State | None
    loader: et.Loader
    steps: int

    @functools.cached_property
    def batches(self) -> list[dict[str, np.ndarray]]:
        return [self.loader.batch(n) for n in range(self.steps)]

    def loss(self, model: Any, state: eqx.nn.State | None) -> float:
        return float(eqx.filter_jit(loss_and_state)(model, state, self.batches[0])[0])


def loss_and_state(model: Any, state: eqx.nn.State | None, batch: Any) -> tuple[Array, Any]:
    """The squared error of an MLP, or the cross-entropy of an image model."""
    if state is None:
        return jnp.mean((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2), None
    logits, state = jax.vmap(model, (0, None), (0, None), "batch")(batch["x"], state)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), state


def make_mlp(width: int, layers: int, key: Array) -> eqx.nn.MLP:
    # With ReLU, a deep net would die, and its gradients sink to slow subnormal numbers.
    return eqx.nn.MLP(width, width, width, layers - 1, jnp.tanh, key=key)


def mlp_loader(width: int, batch_size: int) -> et.Loader:
    x = np.random.default_rng(0).standard_normal((64 * batch_size, width), np.float32)
    return et.Loader({"x": x, "y": 1 + x[:, ::-1] / 4}, batch_size)


def mlp(width: int, layers: int, batch_size: int, steps: int) -> Task:
    name = f"MLP {width} wide, {layers} layers, batch {batch_size}"
    model = make_mlp(width, layers, jax.random.key(KEY))
    return Task(name, model, None, mlp_loader(width, batch_size), steps)


def image_model(name: str, side: int, batch_size: int, steps: int, **options: Any) -> Task:
    x = np.random.default_rng(0).standard_normal((2 * batch_size, side, side, 3), np.float32)
    loader = et.Loader({"x": x, "y": np.arange(len(x), dtype=np.int32) % 3}, batch_size)
    build = eqx.filter_jit(eqx.nn.make_with_state(create_model))
    model, state = build(name, x.shape[1:], 10, key=jax.random.key(KEY), **options)
    return Task(f"{name} at {side}², batch {batch_size}", model, state, loader, steps)
