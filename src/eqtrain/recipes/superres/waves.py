"""A fast sine and cosine, accurate to 3e-7 for float32 angles of up to a few thousand.

On CPU, XLA computes a sine by calling the C library for each value, which would take most of the
heat field's time. A polynomial is vectorised instead.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# π as a sum of two parts. The first has so few bits that its whole multiples are exact in float32,
# so subtracting them from a large angle loses no precision.
_PI_HIGH = 3.140625
_PI_LOW = math.pi - _PI_HIGH
_TAYLOR = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(6))]
"""The coefficients of sin(x) / x as a series in x², the highest power first."""


def _shifted_sine(x: Float[Array, "*shape"], half_turns: float) -> Float[Array, "*shape"]:
    """sin(x + π · half_turns).

    The angle is reduced to [-π/2, π/2] by subtracting whole multiples of π, each of which flips the
    sign. The series is then summed by Horner's rule.
    """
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


# Use the exact derivatives, rather than those of the polynomials.
sin.defjvps(lambda tangent, _, x: tangent * cos(x))
cos.defjvps(lambda tangent, _, x: -tangent * sin(x))
