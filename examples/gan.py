"""Trains a generative adversarial network to draw handwritten digits.

    python examples/gan.py    # Pictures appear in runs/gan/samples.

The generator and the critic are one model. Each has a step that trains it alone, and
`et.alternate` joins the two steps into one.
"""

import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

import eqtrain as et

SLOPE_PENALTY = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.FitConfig):
    """Trains a generative adversarial network to draw handwritten digits."""

    latent_size: int = 16
    """The size of the noise that the generator turns into a picture."""
    width: int = 256
    """The size of the hidden layers."""
    generator_rate: float = 5e-4
    """The generator's learning rate."""
    critic_rate: float = 1e-3
    """The critic's learning rate."""
    ema: float = 0.995
    """The decay of the generator's average, which draws the pictures."""
    batch_size: int = 128
    """Real and drawn pictures per step, over all devices together."""
    seed: int = 0
    """Determines the initial weights, the order of the data and the noise."""

    steps: int | str | None = 6000
    run_dir: Path | None = Path("runs/gan")
    log_every: int = 1000


class GAN(eqx.Module):
    generator: eqx.nn.MLP
    critic: eqx.nn.MLP

    def __init__(self, config: Config, key: PRNGKeyArray) -> None:
        generator_key, critic_key = jax.random.split(key)
        self.generator = eqx.nn.MLP(config.latent_size, 64, config.width, 2, key=generator_key)
        self.critic = eqx.nn.MLP(64, "scalar", config.width, 2, jax.nn.leaky_relu, key=critic_key)

    def draw(self, key: PRNGKeyArray) -> Float[Array, "8 8 1"]:
        """A new picture, with values from 0 to 1."""
        noise = jax.random.normal(key, (self.generator.in_size,))
        return jax.nn.sigmoid(self.generator(noise)).reshape(8, 8, 1)

    def judge(self, image: Float[Array, "8 8 1"]) -> Scalar:
        """The log-odds that a picture is real."""
        return self.critic(2 * image.ravel() - 1)


@et.per_example
def critic_loss(model: GAN, example: dict[str, Array], key: PRNGKeyArray) -> Scalar:
    real, slope = jax.value_and_grad(model.judge)(example["image"] / 255)
    fake = model.judge(model.draw(key))
    # Without this penalty on the critic's slope (R1), the generator drops some of the digits.
    return jax.nn.softplus(-real) + jax.nn.softplus(fake) + SLOPE_PENALTY * jnp.sum(slope**2)


@et.per_example
def generator_loss(model: GAN, example: dict[str, Array], key: PRNGKeyArray) -> Scalar:
    # Unlike the critic's loss negated, this still has a gradient when the critic is winning.
    return jax.nn.softplus(-model.judge(model.draw(key)))


@eqx.filter_jit
def sample(model: GAN, count: int) -> Float[Array, "count 8 8 1"]:
    """Pictures from the same noise each time, so that they show what training has changed."""
    return jax.vmap(model.draw)(jax.random.split(jax.random.key(0), count))


def log_samples(event: et.Event) -> None:
    event.log_image("digits", et.image_grid(sample(event.state.inference_model(), 100)))


def train(config: Config) -> et.Result:
    critic_optimizer = optax.adam(config.critic_rate, b1=0.5)
    generator_optimizer = optax.adam(config.generator_rate, b1=0.5)
    step = et.alternate(
        et.make_step(critic_loss, critic_optimizer, trainable=["critic"]),
        et.make_step(generator_loss, generator_optimizer, trainable=["generator"], ema=config.ema),
        names=["critic", "generator"],
    )
    state = step.init_from(lambda key: GAN(config, key), key=jax.random.key(config.seed))
    loader = et.Loader(et.data.digits(), config.batch_size, seed=config.seed)
    callbacks = [et.every("validation", log_samples)]
    return et.fit(step, state, loader, config, callbacks=callbacks)


if __name__ == "__main__":
    with et.kit.exit_on_error():
        train(et.parse_config(Config))
