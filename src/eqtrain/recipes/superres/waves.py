"""Sine and cosine for float32 angles of up to some thousands, to within 3e-7.

On CPU, XLA calls the C library for each value, which would be most of the field's time. A
polynomial runs in vector registers.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# π in two parts. The first has so few bits that its multiples are exact.
_PI_HIGH = 3.140625
_PI_LOW = math.pi - _PI_HIGH
_TAYLOR = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(6))]


def _shifted_sine(x: Float[Array, "*shape"], half_turns: float) -> Float[Array, "*shape"]:
    """sin(x + π · half_turns)."""
    whole = jnp.floor(x / math.pi + (half_turns + 0.5))
    rest = x - (whole - half_turns) * _PI_HIGH - (whole - half_turns) * _PI_LOW
    series = jnp.zeros(())
    for coefficient in _TAYLOR:
        series = series * rest**2 + coefficient
    return jnp.where(whole.astype(jnp.int32) & 1, -rest, rest) * series


@jax.custom_jvp
def sin(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return _shifted_sine(x, 0)


@jax.custom_jvp
def cos(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return _shifted_sine(x, 0.5)


sin.defjvps(lambda change, _, x: change * cos(x))
cos.defjvps(lambda change, _, x: -change * sin(x))
