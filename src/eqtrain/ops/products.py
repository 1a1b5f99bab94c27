"""Matrix products whose results go into a softmax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from eqtrain._base.promotion import wide_type, widen


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def wide_einsum(spec: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """`jnp.einsum` of two arrays of one type, with a result in at least float32.

    Its derivatives multiply in the arguments' type. JAX's own rule would multiply them in float32,
    which loses the speed of half precision in the backward pass.
    """
    return jnp.einsum(spec, a, b, preferred_element_type=wide_type(a.dtype))


@wide_einsum.defjvp
def _wide_einsum_jvp(spec: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    return wide_einsum(spec, a, b), widen(jnp.einsum(spec, da, b)) + widen(jnp.einsum(spec, a, db))
