"""Working under JAX's strict promotion of types and ranks.

A user who turns that on wants their own loss checked. Mixing types is the very job of a step, with
its float32 gradients of narrower weights, and Optax relies on implicit promotion too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Inexact


def usual_promotion() -> AbstractContextManager[None]:
    """A context with JAX's default rules."""
    return _promotion("standard", "allow")


def wide_type(dtype: DTypeLike) -> np.dtype:
    """float32, or `dtype` if that is inexact and at least as wide."""
    dtype = np.dtype(dtype)
    return dtype if dtype.kind in "fc" and dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(x: ArrayLike) -> Inexact[Array, "..."]:
    """`x` as floats of at least 32 bits, in which totals neither overflow nor stall."""
    x = jnp.asarray(x)
    return x.astype(wide_type(x.dtype))


def current_promotion() -> Callable[[], AbstractContextManager[None]]:
    """Makes contexts that bring back the rules which hold now."""
    rules = jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value
    return functools.partial(_promotion, *rules)


@contextlib.contextmanager
def _promotion(dtypes: str, ranks: str) -> Iterator[None]:
    with jax.numpy_dtype_promotion(dtypes), jax.numpy_rank_promotion(ranks):
        yield
