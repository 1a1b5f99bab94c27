"""The images that the VAE trains on, and their conversion to and from its range."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

import eqtrain as et
from eqtrain.data import ImageSource, ImageSplits, digits
from eqtrain.recipes.vae.config import Config

_LARGEST_DEFAULT_SIDE = 64


def open_data(config: Config, data: Any = None) -> ImageSplits:
    """The training, validation and test images.

    They come from `data` if that is given, else from `config.data`, else from the built-in digits.
    """
    if data is None:
        data = config.data or digits()
    return config.open_splits(data, images_only=True)


def complete_config(config: Config, images: ImageSource) -> Config:
    """Fills in the image size and the channels from the data, if `config` leaves them open.

    The size is the images' usual one, scaled down to at most 64 pixels a side, and rounded to a
    multiple of the model's stride.
    """
    sides, stride = images.usual_size(), config.model.stride
    config.model.require_size(*config.size or (stride, stride))
    scale = min(1, _LARGEST_DEFAULT_SIDE / max(sides))
    nearest = tuple(max(1, int(side * scale / stride + 0.5)) * stride for side in sides)
    return config.settle(image_size=config.image_size or nearest, channels=images.channels)


def make_loader(config: Config, images: ImageSource) -> et.Loader:
    """Batches of `{"image": uint8}` in the model's shape."""
    return config.make_loader(images.resized(config.image_shape[:2]))


@et.typechecked
def to_signed(pixels: UInt8[Array | np.ndarray, "*shape"]) -> Float[Array, "*shape"]:
    """From pixel values to the model's range, [-1, 1]."""
    return jnp.asarray(pixels, jnp.float32) / 127.5 - 1


@et.typechecked
def to_pixels(image: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """From the model's range, [-1, 1], to pixel values."""
    return jnp.rint(127.5 * image + 127.5).clip(0, 255).astype(jnp.uint8)
