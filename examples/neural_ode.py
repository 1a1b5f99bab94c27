"""Learns an oscillator's equation from its trajectories, as a neural ODE (Chen et al., 2018).

    python examples/neural_ode.py    # Prints the error on new trajectories. It needs Diffrax.

The system is r' = r (1 - r²), θ' = 2 in polar coordinates, so every trajectory spirals towards the
unit circle. All are observed at the same times, which a batch therefore holds only once.

A vector field can turn stiff as it learns, until the solver exceeds `--max-solver-steps` and raises
an error. The run then saves the step before, and stops. With `--skip-errors` it skips that batch.
"""

import dataclasses
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

import eqtrain as et

# Close together at first, while the radius still changes fast.
TIMES = 2 * np.linspace(0, 1, 16, dtype="float32") ** 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.FitConfig):
    """Learns an oscillator's equation from its trajectories."""

    width: int = 32
    """The size of the hidden layers."""
    learning_rate: float = 1e-2
    """The first learning rate, which decays to 0."""
    max_solver_steps: int = 64
    """The solver raises an error if a trajectory needs more steps."""

    steps: int = 2000
    """The number of steps, over which the learning rate decays."""
    run_dir: Path | None = Path("runs/neural_ode")
    log_every: int = 250
    eval_every: int | str | None = 500


class NeuralODE(eqx.Module):
    field: eqx.nn.MLP
    max_steps: int = eqx.field(static=True)

    def __init__(self, config: Config, key: PRNGKeyArray) -> None:
        # An adaptive solver takes long steps only through a smooth field, so this is no ReLU.
        self.field = eqx.nn.MLP(2, 2, config.width, 2, jax.nn.silu, key=key)
        self.max_steps = config.max_solver_steps

    def __call__(self, ts: Float[Array, " time"], y0: Float[Array, "2"]) -> Float[Array, "time 2"]:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: self.field(y)),
            diffrax.Tsit5(),
            t0=ts[0],
            t1=ts[-1],
            dt0=0.1,
            y0=y0,
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-5),
            max_steps=self.max_steps,
        )
        return solution.ys


def trajectories(count: int, seed: int) -> Float[np.ndarray, "count time 2"]:
    """Exact solutions from random starting points."""
    rng = np.random.default_rng(seed)
    first_radius, first_angle = rng.uniform(0.2, 1.6, (count, 1)), rng.uniform(0, 2, (count, 1))
    radius = (1 + (first_radius**-2 - 1) * np.exp(-2 * TIMES)) ** -0.5
    angle = np.pi * first_angle + 2 * TIMES
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1, dtype="float32")


def collate(examples: list[Float[np.ndarray, "time 2"]]) -> dict[str, np.ndarray]:
    return {"ts": TIMES, "ys": np.stack(examples)}


@et.per_example
def loss_fn(model: NeuralODE, example: dict[str, Array], key: PRNGKeyArray) -> tuple[Scalar, dict]:
    ts, ys = example["ts"], example["ys"]
    loss = jnp.mean((model(ts, ys[0]) - ys) ** 2)
    return loss, {"rmse": et.Mean(loss, 1, finish=jnp.sqrt)}


def train(config: Config) -> et.Result:
    optimizer = optax.adam(optax.cosine_decay_schedule(config.learning_rate, config.steps))
    # Without `shared`, the times would be dealt out to the devices and the examples, like rows.
    step = et.make_step(loss_fn, optimizer, shared=["ts"])
    state = step.init_from(lambda key: NeuralODE(config, key), key=jax.random.key(0))
    loader = et.Loader(trajectories(512, seed=0), 32, collate=collate)
    valid = et.Loader(trajectories(128, seed=1), 128, collate=collate)
    return et.fit(step, state, loader, config, valid=valid)


if __name__ == "__main__":
    with et.kit.exit_on_error():
        print(f"RMSE on new trajectories: {train(et.parse_config(Config)).valid['rmse']:.1e}")
