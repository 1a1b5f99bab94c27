"""Random crops, flips, colour jitter and erasing."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt8

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.augment.edits import box_mask, to_bytes, to_grey

_ATTEMPTS = 10


def random_box(
    key: PRNGKeyArray,
    aspect: Float[ArrayLike, ""],
    area: tuple[float, float],
    ratio: tuple[float, float],
    fallback: Float[ArrayLike, " 2"],
) -> Float[Array, "2 2"]:
    """Draws a box, and returns its top left and bottom right corners as fractions of the image.

    Ten candidates are drawn at once, and the first that fits into the image is placed at random.

    Args:
        key: Determines the box.
        aspect: The image's width over its height.
        area: The range of the box's share of the image, from which it is drawn uniformly.
        ratio: The range of the box's width over its height, from which it is drawn log-uniformly.
        fallback: The height and width, as fractions, of the centred box that is returned if no
            candidate fits.
    """
    area_key, ratio_key, place_key = jax.random.split(key, 3)
    areas = jax.random.uniform(area_key, (_ATTEMPTS,), minval=area[0], maxval=area[1])
    low, high = map(math.log, ratio)
    ratios = jnp.exp(jax.random.uniform(ratio_key, (_ATTEMPTS,), minval=low, maxval=high)) / aspect
    candidates = jnp.sqrt(jnp.column_stack([areas / ratios, areas * ratios]))
    fits = (candidates <= 1).all(-1)
    sides = jnp.where(fits.any(), candidates[fits.argmax()], fallback)
    start = jnp.where(fits.any(), jax.random.uniform(place_key, (2,)), 0.5) * (1 - sides)
    return jnp.stack([start, start + sides])


@typechecked
@in_either_mode
def random_crop(
    image: UInt8[Array, "h w c"],
    key: PRNGKeyArray,
    size: tuple[int, int],
    *,
    area: tuple[float, float] = (0.08, 1.0),
    aspect: Float[ArrayLike, ""] | None = None,
) -> UInt8[Array, "new_h new_w c"]:
    """Cuts a random part from `image`, and resizes it bicubically (Szegedy et al., 2014).

    It teaches a model to recognise objects at any scale and position.

    Args:
        image: The whole image.
        key: Determines the part.
        size: The result's height and width. The part's aspect ratio is between 3/4 and 4/3 times
            the result's.
        area: The least and the greatest share of the image that the part covers.
        aspect: The image's original width over height, if it was stretched to make a batch.

    >>> image = jnp.zeros((8, 8, 3), jnp.uint8)
    >>> jax.jit(et.vision.random_crop, static_argnums=2)(image, jax.random.key(0), (4, 4)).shape
    (4, 4, 3)

    See also: `et.vision.Augmentation`, `et.vision.random_flip`.
    """
    aspect = image.shape[1] / image.shape[0] if aspect is None else aspect
    target_aspect = size[1] / size[0]
    largest = jnp.minimum(jnp.array([aspect / target_aspect, target_aspect / aspect]), 1)
    box = random_box(
        key, aspect, area, (target_aspect * 3 / 4, target_aspect * 4 / 3), fallback=largest
    )
    return resize_box(image, box, size)


def resize_box(
    image: UInt8[Array, "h w c"], box: Float[Array, "2 2"], size: tuple[int, int]
) -> UInt8[Array, "new_h new_w c"]:
    """Crops `box`, whose corners are fractions of the image, and resizes it to `size`.

    Both happen in one resampling, so that no array's shape depends on the box.
    """
    start, stop = box * np.array([image.shape[:2]], box.dtype)
    zoom, shape = np.array(size, box.dtype) / (stop - start), (*size, image.shape[-1])
    x = image.astype(jnp.float32)
    return to_bytes(jax.image.scale_and_translate(x, shape, (0, 1), zoom, -start * zoom, "cubic"))


@typechecked
@in_either_mode
def random_flip(image: UInt8[Array, "h w c"], key: PRNGKeyArray) -> UInt8[Array, "h w c"]:
    """Swaps left and right, half of the time.

    Use it only where a mirror image has the same label, so not for digits or text.

    >>> image = jnp.array([[[1], [2]]], jnp.uint8)
    >>> keys = jax.random.split(jax.random.key(0), 8)
    >>> sorted({tuple(et.vision.random_flip(image, key).ravel().tolist()) for key in keys})
    [(1, 2), (2, 1)]

    See also: `et.vision.Augmentation`, `et.vision.random_crop`.
    """
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


@typechecked
@in_either_mode
def color_jitter(
    image: UInt8[Array, "h w c"], key: PRNGKeyArray, strength: float
) -> UInt8[Array, "h w c"]:
    """Scales brightness, contrast and saturation in turn, by random factors in 1 ± `strength`.

    It teaches a model to ignore differences of lighting.

    >>> grey = jnp.full((8, 8, 3), 100, jnp.uint8)
    >>> 60 <= int(et.vision.color_jitter(grey, jax.random.key(0), strength=0.4)[0, 0, 0]) <= 140
    True

    See also: `et.vision.Augmentation`, `et.vision.RandAugment`.
    """
    x = image.astype(jnp.float32)
    factors = jax.random.uniform(key, (3,), minval=max(1 - strength, 0), maxval=1 + strength)

    def grey(x: Float[Array, "h w c"]) -> Float[Array, "h w 1"]:
        return to_grey(jnp.unstack(x, axis=-1))[..., None]

    # Each factor scales the distance from a base image: black for brightness, the mean grey for
    # contrast, and the grey image for saturation.
    bases = jnp.zeros_like, lambda x: grey(x).mean(), grey
    for factor, base in zip(factors, bases, strict=True):
        x = jnp.clip(base(x) + factor * (x - base(x)), 0, 255)
    return to_bytes(x)


@typechecked
@in_either_mode
def random_erase(
    x: Float[Array, "h w c"], key: PRNGKeyArray, probability: float = 0.25
) -> Float[Array, "h w c"]:
    """With this `probability`, fills a box of the normalised image `x` with Gaussian noise.

    It teaches a model not to rely on any one part of an image. The box covers 2 to 33% of the image
    (Zhong et al., 2017).

    >>> key = jax.random.key(0)
    >>> erased = eqx.filter_jit(et.vision.random_erase)(jnp.zeros((8, 8, 3)), key, probability=1.0)
    >>> 0 < float((erased != 0).mean()) < 0.5
    True

    See also: `et.vision.Augmentation`, `et.vision.cutmix`.
    """
    coin_key, box_key, noise_key = jax.random.split(key, 3)
    aspect, size = x.shape[1] / x.shape[0], np.array([x.shape[:2]], float)
    box = random_box(box_key, aspect, (0.02, 1 / 3), (0.3, 1 / 0.3), fallback=jnp.zeros(2))
    erased = jax.random.bernoulli(coin_key, probability) & box_mask(jnp.rint(box * size), x.shape)
    return jnp.where(erased[..., None], jax.random.normal(noise_key, x.shape, x.dtype), x)
