"""Solves the heat equation with a physics-informed network (Raissi et al., 2019).

    python examples/pinn.py    # Prints the largest error against the exact solution.

The equation is u_t = 0.2 u_xx on the unit square, with u(x, 0) = sin(πx) and u = 0 at both ends.
There is no data: the loss draws its points. Adam gets close, and then L-BFGS takes over.
"""

import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

import eqtrain as et

DIFFUSIVITY = 0.2
GRID = np.mgrid[0:1:16j, 0:1:16j].reshape(2, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.FitConfig):
    """Solves the heat equation with a physics-informed network."""

    width: int = 20
    """The size of the hidden layers."""
    adam_steps: int = 500
    """L-BFGS takes over after so many steps."""

    steps: int | str | None = 1000
    run_dir: Path | None = Path("runs/pinn")
    eval_every: int | str | None = 250
    best_metric: str | None = "error"


class Temperature(eqx.Module):
    mlp: eqx.nn.MLP

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        self.mlp = eqx.nn.MLP(2, "scalar", width, 2, jnp.tanh, key=key)

    def __call__(self, x: Scalar, t: Scalar) -> Scalar:
        # This form meets the initial and the boundary conditions, whatever the weights are.
        return jnp.sin(jnp.pi * x) + t * x * (1 - x) * self.mlp(2 * jnp.stack([x, t]) - 1)


def squared_residual(u: Temperature, points: Float[Array, "2 points"]) -> Scalar:
    def residual(x: Scalar, t: Scalar) -> Scalar:
        return jax.grad(u, 1)(x, t) - DIFFUSIVITY * jax.grad(jax.grad(u))(x, t)

    return jnp.mean(jax.vmap(residual)(*points) ** 2)


def loss_at_random_points(u: Temperature, batch: None, key: PRNGKeyArray) -> Scalar:
    return squared_residual(u, jax.random.uniform(key, GRID.shape))


def loss_on_the_grid(u: Temperature, batch: None, key: PRNGKeyArray) -> Scalar:
    # L-BFGS learns the curvature from successive steps, so it needs one and the same function.
    return squared_residual(u, jnp.asarray(GRID))


@eqx.filter_jit
def compare(state: et.TrainState) -> dict[str, Scalar]:
    x, t = jax.random.uniform(jax.random.key(1), (2, 1000))
    exact = jnp.sin(jnp.pi * x) * jnp.exp(-DIFFUSIVITY * jnp.pi**2 * t)
    return {"error": jnp.abs(jax.vmap(state.model)(x, t) - exact).max()}


def train(config: Config) -> et.Result:
    adam = et.make_step(loss_at_random_points, optax.adam(1e-2))
    lbfgs = et.make_step(loss_on_the_grid, optax.lbfgs())
    state = adam.init_from(lambda key: Temperature(config.width, key), key=jax.random.key(0))
    phases = {config.adam_steps: et.Phase(step=lbfgs)}
    return et.fit(adam, state, None, config, valid=compare, phases=phases)


if __name__ == "__main__":
    with et.kit.exit_on_error():
        print(f"Largest error: {train(et.parse_config(Config)).valid['error']:.1e}")
