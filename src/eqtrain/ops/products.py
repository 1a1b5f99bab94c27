"""Matrix products whose results go into a softmax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def widen(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x` in float32, or as it is if its type is wider."""
    return x.astype(_wide_type(x))


def _wide_type(x: Float[Array, "..."]) -> Any:
    # Under strict promotion, JAX refuses `jnp.promote_types` for two different types.
    return jnp.float32 if x.dtype.itemsize < 4 else x.dtype


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def wide_einsum(spec: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """`jnp.einsum` of two arrays of one type, with a result in at least float32.

    Its derivatives multiply in the arguments' type. JAX's own rule would multiply them in float32,
    which loses the speed of half precision in the backward pass.
    """
    return jnp.einsum(spec, a, b, preferred_element_type=_wide_type(a))


@wide_einsum.defjvp
def _wide_einsum_jvp(spec: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    return wide_einsum(spec, a, b), widen(jnp.einsum(spec, da, b)) + widen(jnp.einsum(spec, a, db))
