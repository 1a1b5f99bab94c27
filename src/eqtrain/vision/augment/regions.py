"""Random crops, flips, colour jitter and erasing."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt8

from eqtrain._base.typecheck import typechecked
from eqtrain.vision.augment.edits import greyed, inside, to_bytes

_ATTEMPTS = 10


def random_box(
    key: PRNGKeyArray,
    aspect: Float[ArrayLike, ""],
    area: tuple[float, float],
    ratio: tuple[float, float],
    otherwise: Float[ArrayLike, " 2"],
) -> Float[Array, "2 2"]:
    """Two corners of a box, as fractions of an image whose width over height is `aspect`.

    Its share of the `area` is uniform, and its own `ratio` log-uniform. If ten draws do not fit,
    it is centred and has the sides `otherwise`.
    """
    area_key, ratio_key, place_key = jax.random.split(key, 3)
    areas = jax.random.uniform(area_key, (_ATTEMPTS,), minval=area[0], maxval=area[1])
    low, high = map(math.log, ratio)
    ratios = jnp.exp(jax.random.uniform(ratio_key, (_ATTEMPTS,), minval=low, maxval=high)) / aspect
    candidates = jnp.sqrt(jnp.column_stack([areas / ratios, areas * ratios]))
    fits = (candidates <= 1).all(-1)
    sides = jnp.where(fits.any(), candidates[fits.argmax()], otherwise)
    start = jnp.where(fits.any(), jax.random.uniform(place_key, (2,)), 0.5) * (1 - sides)
    return jnp.stack([start, start + sides])


@typechecked
def random_crop(
    image: UInt8[Array, "h w c"],
    key: PRNGKeyArray,
    size: tuple[int, int],
    *,
    area: tuple[float, float] = (0.08, 1.0),
    aspect: Float[ArrayLike, ""] | None = None,
) -> UInt8[Array, "new_h new_w c"]:
    """A random part of `image`, resized bicubically (Szegedy et al., 2014).

    Args:
        image: The whole image.
        key: Determines the part.
        size: The result's height and width. The part's shape is within 3/4 and 4/3 of that.
        area: The least and the greatest share of the image.
        aspect: The image's true width over height, if it was stretched to make a batch.
    """
    aspect = image.shape[1] / image.shape[0] if aspect is None else aspect
    wanted = size[1] / size[0]
    largest = jnp.minimum(jnp.array([aspect / wanted, wanted / aspect]), 1)
    box = random_box(key, aspect, area, (wanted * 3 / 4, wanted * 4 / 3), otherwise=largest)
    return resize_box(image, box, size)


def resize_box(
    image: UInt8[Array, "h w c"], box: Float[Array, "2 2"], size: tuple[int, int]
) -> UInt8[Array, "new_h new_w c"]:
    start, stop = box * np.array(image.shape[:2])
    zoom, shape = np.array(size) / (stop - start), (*size, image.shape[-1])
    x = image.astype(jnp.float32)
    return to_bytes(jax.image.scale_and_translate(x, shape, (0, 1), zoom, -start * zoom, "cubic"))


@typechecked
def random_flip(image: UInt8[Array, "h w c"], key: PRNGKeyArray) -> UInt8[Array, "h w c"]:
    """Swaps left and right, half of the time."""
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


@typechecked
def color_jitter(
    image: UInt8[Array, "h w c"], key: PRNGKeyArray, strength: float
) -> UInt8[Array, "h w c"]:
    """Scales brightness, contrast and saturation in turn, each by up to 1 ± `strength`."""
    x = image.astype(jnp.float32)
    factors = jax.random.uniform(key, (3,), minval=max(1 - strength, 0), maxval=1 + strength)

    def grey(x: Float[Array, "h w c"]) -> Float[Array, "h w 1"]:
        return greyed(jnp.unstack(x, axis=-1))[..., None]

    bases = jnp.zeros_like, lambda x: grey(x).mean(), grey
    for factor, base in zip(factors, bases, strict=True):
        x = jnp.clip(base(x) + factor * (x - base(x)), 0, 255)
    return to_bytes(x)


@typechecked
def random_erase(
    x: Float[Array, "h w c"], key: PRNGKeyArray, probability: float = 0.25
) -> Float[Array, "h w c"]:
    """Fills a box of 2 to 33% of a normalised image with noise (Zhong et al., 2017)."""
    coin_key, box_key, noise_key = jax.random.split(key, 3)
    aspect, size = x.shape[1] / x.shape[0], np.array(x.shape[:2])
    box = random_box(box_key, aspect, (0.02, 1 / 3), (0.3, 1 / 0.3), otherwise=jnp.zeros(2))
    erased = jax.random.bernoulli(coin_key, probability) & inside(jnp.rint(box * size), x.shape)
    return jnp.where(erased[..., None], jax.random.normal(noise_key, x.shape, x.dtype), x)
