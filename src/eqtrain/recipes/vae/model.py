"""The autoencoder. Images lie in [-1, 1], and the latent is a grid."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.vae.config import Config, ModelConfig
from eqtrain.recipes.vae.layers import EPSILON, GAIN, Block
from eqtrain.vision import Conv, LayerNorm, Wrapped


class Tower(eqx.Module):
    """The architecture of both the encoder and the decoder.

    It is a 1×1 convolution, a learned position embedding, residual blocks, and another 1×1
    convolution. With `transposed`, the blocks' strides enlarge the grid instead of shrinking it.
    """

    conv_in: Conv
    positions: Float[Array, "h w width"]
    blocks: list[Block]
    norm: LayerNorm
    conv_out: Conv

    def __init__(
        self,
        shape: tuple[int, int, int],
        widths: Sequence[int],
        strides: Sequence[int],
        outputs: int,
        *,
        transposed: bool,
        dropout: float,
        output_gain: float = 1.0,
        key: PRNGKeyArray,
    ) -> None:
        first, position_key, last, *keys = jax.random.split(key, 3 + len(widths))
        grid = (*shape[:2], widths[0])
        self.conv_in = Conv(shape[2], widths[0], 1, gain=GAIN, key=first)
        self.positions = 0.01 * jax.random.normal(position_key, (math.prod(grid),)).reshape(grid)
        self.blocks = [
            Block(*sizes, transposed=transposed, dropout=dropout, key=key)
            for *sizes, key in zip([widths[0], *widths], widths, strides, keys, strict=False)
        ]
        self.norm = LayerNorm(widths[-1], EPSILON)
        self.conv_out = Conv(widths[-1], outputs, 1, gain=GAIN * output_gain, key=last)

    @et.typechecked
    def __call__(
        self, x: Float[Array, "h w inputs"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "new_h new_w outputs"]:
        """Computes in the type of the weights, and returns float32."""
        x = self.conv_in(x.astype(self.conv_in.weight.dtype)) + self.positions
        for number, block in enumerate(self.blocks):
            x = block(x, key=None if key is None else jax.random.fold_in(key, number))
        return self.conv_out(jax.nn.gelu(self.norm(x))).astype(jnp.float32)


class VAE(eqx.Module):
    """A convolutional VAE for images of one shape. Keys are needed only for dropout."""

    encoder: Tower | Wrapped
    decoder: Tower | Wrapped
    image_shape: tuple[int, int, int] = eqx.field(static=True)
    latent_shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, config: ModelConfig, image_shape: tuple[int, int, int], *, key: PRNGKeyArray
    ) -> None:
        height, width, channels = self.image_shape = image_shape
        if config.builder:
            self.encoder, self.decoder, self.latent_shape = _own_halves(config, image_shape, key)
            return
        config.require_size(height, width)
        grid = self.latent_shape = (
            height // config.stride,
            width // config.stride,
            config.latent_channels,
        )
        encoder_key, decoder_key = jax.random.split(key)
        self.encoder = Tower(
            image_shape,
            config.encoder_widths,
            config.encoder_strides,
            2 * config.latent_channels,
            transposed=False,
            dropout=config.dropout,
            output_gain=0.1,  # So that the posterior starts near the prior.
            key=encoder_key,
        )
        self.decoder = Tower(
            grid,
            config.decoder_widths,
            config.decoder_strides,
            channels,
            transposed=True,
            dropout=config.dropout,
            key=decoder_key,
        )

    @et.typechecked
    def encode(
        self, image: Float[Array, "height width channels"], *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "*latent"], Float[Array, "*latent"]]:
        """The mean of the posterior, and the logarithm of its standard deviation."""
        mean, log_std = jnp.split(self.encoder(image, key=key).astype(jnp.float32), 2, axis=-1)
        return mean, log_std

    @et.typechecked
    def decode(
        self, latent: Float[Array, "*latent"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "height width channels"]:
        """The image that a latent grid stands for."""
        return jnp.tanh(self.decoder(latent, key=key).astype(jnp.float32)).reshape(self.image_shape)

    @et.typechecked
    def __call__(
        self, image: Float[Array, "height width channels"], *, key: PRNGKeyArray
    ) -> tuple[
        Float[Array, "height width channels"],
        Float[Array, "*latent"],
        Float[Array, "*latent"],
    ]:
        """Reconstructs `image` from one draw of its posterior.

        Returns the reconstruction, and the posterior's mean and log standard deviation.
        """
        encoder_key, noise_key, decoder_key = jax.random.split(key, 3)
        mean, log_std = self.encode(image, key=encoder_key)
        latent = mean + jnp.exp(log_std) * jax.random.normal(noise_key, mean.shape)
        return self.decode(latent, key=decoder_key), mean, log_std

    @et.typechecked
    def generate(self, key: PRNGKeyArray) -> Float[Array, "height width channels"]:
        """The image of one draw from the prior."""
        return self.decode(jax.random.normal(key, self.latent_shape))


def _own_halves(
    config: ModelConfig, image_shape: tuple[int, int, int], key: PRNGKeyArray
) -> tuple[Wrapped, Wrapped, tuple[int, ...]]:
    """The user's encoder and decoder, and the shape of the latent between them."""
    halves = config.build_own(image_shape, key=key)
    if not (isinstance(halves, tuple | list) and len(halves) == 2):
        raise et.InputError(f"{config.builder} must return a pair: the encoder and the decoder.")
    encoder, decoder = map(Wrapped, halves)
    *grid, both = encoder.output_shape(image_shape)
    if both % 2:
        raise et.InputError(
            f"The encoder's last axis has {both} numbers. It needs an even count: the means, and "
            "then as many logarithms of standard deviations."
        )
    decoded = decoder.output_shape(latent_shape := (*grid, both // 2))
    if decoded not in (image_shape, (math.prod(image_shape),)):
        raise et.InputError(
            f"The decoder must put out {image_shape}, flat or not, but gives {decoded}."
        )
    return encoder, decoder, latent_shape


def load(
    run_dir: str | Path, weights: kit.Weights = "best", *, model: Callable[..., Any] | None = None
) -> tuple[VAE, None, Config]:
    """A run's model in inference mode, its layer state, and its configuration."""
    config = Config.of_run(run_dir).with_model(model)
    like = eqx.filter_eval_shape(VAE, config.model, config.image_shape, key=jax.random.key(0))
    return eqx.nn.inference_mode(et.load_weights(run_dir, like, which=weights)), None, config
