"""Tries four learning rates with three seeds each on handwritten digits, in one compiled program.

python examples/sweep.py    # Prints a table, and saves the best model.
eqtrain plot runs/sweep     # Draws every member's curves.
"""

import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, Scalar

import eqtrain as et


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.FitConfig):
    """Tries several learning rates and seeds at once."""

    rates: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 1.0)
    """The learning rates to compare."""
    seeds: int = 3
    """How many models are trained at each rate."""

    steps: int | str | None = "20ep"
    run_dir: Path | None = Path("runs/sweep")
    eval_every: int | str | None = "5ep"


def build(key: PRNGKeyArray) -> eqx.nn.MLP:
    return eqx.nn.MLP(64, 10, 32, 1, key=key)


@et.per_example
def loss_fn(model: eqx.nn.MLP, example: dict[str, Array], key: PRNGKeyArray) -> tuple[Scalar, dict]:
    logits = model(example["image"].ravel() / 255)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, example["label"])
    return loss, {"accuracy": logits.argmax() == example["label"]}


def train(config: Config) -> et.Result:
    rates = np.repeat(config.rates, config.seeds)
    optimizer = optax.inject_hyperparams(optax.adam)(learning_rate=0.0)
    step = et.make_step(loss_fn, optimizer)
    sweep = et.ensemble(step, len(rates), hyperparams={"learning_rate": rates})
    state = sweep.init_from(build, key=jax.random.key(0))  # Each member gets a key of its own.
    loader, valid = (et.Loader(part, 64) for part in et.data.split(et.data.digits(), 0.2))
    return et.fit(sweep, state, loader, config, valid=valid)


def report(config: Config, result: et.Result) -> None:
    members = range(len(config.rates) * config.seeds)
    accuracies = np.array([result.valid[f"accuracy/{i}"] for i in members])
    for rate, seeds in zip(config.rates, accuracies.reshape(-1, config.seeds), strict=True):
        print(f"Rate {rate:<8g} accuracy {seeds.mean():.1%} ± {seeds.std():.1%}")
    if result.run_dir is not None:
        winner = et.member(result.state, int(accuracies.argmax()))
        et.save_weights(result.run_dir / "winner.h5", winner.inference_model())


if __name__ == "__main__":
    with et.kit.exit_on_error():
        config = et.parse_config(Config)
        report(config, train(config))
