"""The model, the loss and the data on which the checks run."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray


def build(width: int, key: PRNGKeyArray) -> eqx.nn.MLP:
    # A smooth activation, so that a difference in rounding cannot switch a unit on or off.
    return eqx.nn.MLP(width, width, width, 2, jax.nn.tanh, key=key)


def mean_error(model: eqx.nn.MLP, batch: dict[str, Array]) -> Float[Array, ""]:
    return ((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2).mean()


def examples(count: int, width: int) -> dict[str, Float[np.ndarray, "count width"]]:
    x = np.random.default_rng(0).standard_normal((count, width), np.float32)
    return {"x": x, "y": np.sin(np.roll(x, 1, axis=1))}
