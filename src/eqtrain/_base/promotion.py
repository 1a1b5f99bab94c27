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


def usual_promotion() -> AbstractContextManager[None]:
    """A context with JAX's default rules."""
    return _promotion("standard", "allow")


def wider_type(a: DTypeLike, b: DTypeLike) -> np.dtype:
    with usual_promotion():
        return jnp.promote_types(a, b)


def current_promotion() -> Callable[[], AbstractContextManager[None]]:
    """Makes contexts that bring back the rules which hold now."""
    rules = jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value
    return functools.partial(_promotion, *rules)


@contextlib.contextmanager
def _promotion(dtypes: str, ranks: str) -> Iterator[None]:
    with jax.numpy_dtype_promotion(dtypes), jax.numpy_rank_promotion(ranks):
        yield
