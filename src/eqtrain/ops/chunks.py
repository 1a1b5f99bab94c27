"""A function of one row, applied to many in chunks that suit the platform."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import require_at_least
from eqtrain.ops.target import by_platform
from eqtrain.sharding.modes import in_either_mode

_NUMBERS_ON_CPU = 2**17
"""This many stay in a CPU's cache."""
_NUMBERS_ON_ACCELERATOR = 2**24
"""This many keep a GPU or a TPU busy, and take little of its memory."""


@in_either_mode
def map_pixels(fn: Callable[[PyTree], PyTree], pixels: PyTree, *, width: int) -> PyTree:
    """Applies `fn` to each pixel, as `jax.vmap` would, but to a limited number at a time.

    Use it where `fn` works on far more numbers than it returns, as a neural field does. On CPU,
    the chunks are small enough to stay in the cache. On a GPU or a TPU they are much larger.

    Args:
        fn: A function of one pixel.
        pixels: An array, or a pytree of arrays, with a row for each pixel.
        width: About how many numbers `fn` works on at once for one pixel.

    >>> def field(x):
    ...     return (x * jnp.ones(512)).sum()
    >>> et.vision.map_pixels(field, jnp.arange(3.0), width=512).tolist()
    [0.0, 512.0, 1024.0]

    See also: `et.ops.scan_layers`.
    """
    require_at_least(1, width=width)
    count = trees.leading_size(pixels, "pixels")
    if jax.export.is_symbolic_dim(count):
        return jax.vmap(fn)(pixels)

    def in_chunks(numbers: int) -> Callable[[PyTree], PyTree]:
        chunk = min(count, max(1, numbers // width))
        return lambda pixels: jax.lax.map(fn, pixels, batch_size=chunk)

    cpu, default = in_chunks(_NUMBERS_ON_CPU), in_chunks(_NUMBERS_ON_ACCELERATOR)
    return by_platform(pixels, cpu=cpu, default=default)
