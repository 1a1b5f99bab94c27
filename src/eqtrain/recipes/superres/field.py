"""The heat field: around each source pixel, a sum of sines that fade as heat spreads."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.superres.config import ModelConfig
from eqtrain.recipes.superres.waves import cos, sin
from eqtrain.vision import Dense

_WAVES_IN_CACHE = 2**17


class HeatField(eqx.Module):
    """Φ(r, t) = Σ A sin(r·W + φ) exp(-|W|² κ t), at the offset r from a source pixel's centre.

    The hypernetwork, `amplitudes` and `phases`, gives A and φ from that pixel's encoding.
    """

    amplitudes: Dense
    phases: Dense
    frequencies: Float[Array, "2 components"]
    diffusivity: Float[Array, ""]

    def __init__(self, channels: int, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        (first, second, third), components = jax.random.split(key, 3), config.num_components
        self.amplitudes = Dense(channels, 3 * components, gain=config.initial_amplitude, key=first)
        self.phases = Dense(channels, components, key=second)
        areas, turns = jax.random.uniform(third, (2, components))
        directions = jnp.stack([jnp.cos(math.tau * turns), jnp.sin(math.tau * turns)])
        self.frequencies = config.max_frequency * math.pi * jnp.sqrt(areas) * directions
        self.diffusivity = jnp.float32(math.sqrt(math.log(4)) / (2 * math.pi**2))

    @et.typechecked
    def __call__(
        self,
        encodings: Float[Array, "queries channels"],
        offsets: Float[Array, "queries 2"],
        time: Float[ArrayLike, ""],
    ) -> tuple[Float[Array, "queries 3"], Float[Array, "queries 3 2"]]:
        """Φ at scattered places, and its Jacobian with respect to the offset at time 0."""
        amplitudes, angles = self._waves(encodings, offsets)
        values = (amplitudes * (sin(angles) * self._fading(time))[:, None]).sum(-1)
        slopes = (amplitudes * cos(angles)[:, None]) @ self.frequencies.T
        return values, slopes

    @et.typechecked
    def on_grid(
        self,
        encodings: Float[Array, "pixels channels"],
        starts: Float[Array, "pixels 2"],
        steps: Float[Array, "places 2"],
        time: Float[ArrayLike, ""],
    ) -> Float[Array, "pixels 3 places"]:
        """Φ of each pixel at the offsets `start + steps`, as two matrix products.

        sin(a + b) = sin a cos b + cos a sin b, where a is the pixel's own and b is shared by all.
        On a regular grid, whatever its scale, only the start differs from pixel to pixel.
        """
        shared, fading = (steps @ self.frequencies).T, self._fading(time)[:, None]
        sines, cosines = sin(shared) * fading, cos(shared) * fading

        def one(pixel: tuple[Array, Array]) -> Float[Array, "3 places"]:
            amplitudes, own = self._waves(*pixel)
            return (amplitudes * sin(own)) @ cosines + (amplitudes * cos(own)) @ sines

        chunk = min(len(starts), max(1, _WAVES_IN_CACHE // len(shared)))
        return jax.lax.map(one, (encodings, starts), batch_size=chunk)

    def _waves(
        self, encoding: Float[Array, "*places channels"], offset: Float[Array, "*places 2"]
    ) -> tuple[Float[Array, "*places 3 components"], Float[Array, "*places components"]]:
        amplitudes = self.amplitudes(encoding).reshape(*encoding.shape[:-1], 3, -1)
        down, across = self.frequencies
        angles = self.phases(encoding) + offset[..., :1] * down + offset[..., 1:] * across
        return amplitudes, angles

    def _fading(self, time: Float[ArrayLike, ""]) -> Float[Array, " components"]:
        return jnp.exp(-(self.frequencies**2).sum(0) * self.diffusivity * time)
