"""Losses and metrics that combine exactly over microbatches and evaluation batches."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from eqtrain._base.errors import InputError
from eqtrain.step.promotion import usual_promotion, wider_type

T = TypeVar("T")


class Mean(eqx.Module):
    """A mean whose denominator varies from batch to batch, such as one over unmasked tokens.

    Totals and counts are summed over microbatches and evaluation batches, and divided once.
    A `Mean` can be scaled, and a regulariser added to it. Adding two is exact if their counts
    are equal; otherwise the second is taken at its value in this batch.

    >>> float((2 * Mean(total=6.0, count=4) + 0.5).value)
    3.5
    >>> float(Mean(total=18.0, count=2, finish=jnp.sqrt).value)  # A root mean square.
    3.0
    """

    total: ArrayLike
    count: ArrayLike
    finish: Callable[[Any], Any] | None = eqx.field(default=None, static=True)
    """Applied last, to the quotient. For metrics only."""

    # Makes NumPy scalars defer to the operators below.
    __array_ufunc__ = None

    @property
    def value(self) -> Float[Array, "..."]:
        """The mean, after `finish`. Where the count is 0, the total is divided by 1."""
        with usual_promotion():
            mean = widen(self.total) / self.divisor
        return mean if self.finish is None else self.finish(mean)

    @property
    def divisor(self) -> Float[Array, "..."]:
        return jnp.where(self.count == 0, 1, widen(self.count))

    def __mul__(self, factor: ArrayLike) -> "Mean":
        with usual_promotion():
            return self._with_total(widen(self.total) * factor)

    def __truediv__(self, divisor: ArrayLike) -> "Mean":
        with usual_promotion():
            return self._with_total(widen(self.total) / divisor)

    def __add__(self, term: "ArrayLike | Mean") -> "Mean":
        with usual_promotion():
            if not isinstance(term, Mean):
                return self._with_total(widen(self.total) + widen(term) * self.count)
            # If this mean has no examples, the sum takes the other's count, so that it is not lost.
            count = jnp.where(self.count == 0, term.count, self.count)
        return Mean(self.total, count, self.finish) + term.value

    def __neg__(self) -> "Mean":
        return self * -1

    def __sub__(self, term: "ArrayLike | Mean") -> "Mean":
        return self + term * -1

    def __rsub__(self, term: ArrayLike) -> "Mean":
        return -self + term

    __rmul__ = __mul__
    __radd__ = __add__

    def _with_total(self, total: ArrayLike) -> "Mean":
        if self.finish is not None:
            raise InputError("A Mean with `finish` allows no arithmetic. Put that into `finish`.")
        return Mean(total, self.count)


class Sum(eqx.Module):
    """A metric that adds up over batches, such as a count or a confusion matrix."""

    total: ArrayLike

    @property
    def value(self) -> Array:
        return jnp.asarray(self.total)


class IntegerSum(Sum):
    """A `Sum` of 32-bit integers that stays exact when `total` wraps around, up to about 2**50.

    The same sum in floats is inexact, but tells how often `total` has wrapped.
    """

    estimate: Float[Array, "..."]

    @property
    def value(self) -> Array:
        """The sum, or the limit of int32 if it lies beyond that."""
        wraps, limits = self._wraps(), jnp.iinfo(jnp.int32)
        return jnp.select([wraps > 0, wraps < 0], [limits.max, limits.min], self.total)

    def float_terms(self) -> tuple[Float[Array, "..."], ...]:
        """Three floats, each of them exact, that add up to the sum."""
        high, low = jnp.divmod(self.total, 2**16)
        return self._wraps() * 2.0**32, widen(high) * 2.0**16, widen(low)

    def on_host(self) -> Int[np.ndarray, "..."]:
        """The sum in 64 bits. The fields must be NumPy arrays."""
        total = np.asarray(self.total, np.int64)
        return total + 2**32 * np.rint((self.estimate - total) / 2**32).astype(np.int64)

    def _wraps(self) -> Float[Array, "..."]:
        return jnp.round((self.estimate - widen(self.total)) / 2.0**32)


class Demand(eqx.Module):
    """A metric for work with a static size, such as a list of neighbours. Its value is `needed`.

    If more is needed than there is capacity, the step changes nothing and asks to be retried:
    see `retry` in `fit`. Over examples and microbatches, the largest need counts.
    """

    needed: ArrayLike
    capacity: int = eqx.field(static=True)

    @property
    def value(self) -> Array:
        return jnp.max(self.needed)

    @property
    def unmet(self) -> Array:
        return jnp.where(self.value > self.capacity, self.value, 0)


class Latest(eqx.Module):
    """A setting that the step reports, such as the learning rate. A log shows its last value."""

    value: Array


Metric: TypeAlias = Mean | Sum | Demand
"""What a loss may report."""
Reading: TypeAlias = Metric | Latest
"""What a step reports."""


def widen(x: Any) -> Float[Array, "..."]:
    """`x` as floats of at least 32 bits, in which totals neither overflow nor stall."""
    x = jnp.asarray(x)
    return x.astype(wider_type(x.dtype, jnp.float32))


def as_metric(value: Any, size: int, name: str) -> Metric:
    """Converts a value that a loss returned for `size` examples into a form that can be summed.

    A plain scalar is taken for a mean over those examples. Errors call the value `name`.
    """
    if isinstance(value, Mean):
        return Mean(widen(value.total), widen(value.count), value.finish)
    if isinstance(value, IntegerSum):
        return value
    if isinstance(value, Sum):
        if jnp.issubdtype(value.value.dtype, jnp.inexact):
            return Sum(widen(value.value))
        total = value.value.astype(int)
        return IntegerSum(total, widen(value.value)) if total.dtype == jnp.int32 else Sum(total)
    if isinstance(value, Demand):
        return Demand(value.value, value.capacity)
    if not eqx.is_array_like(value) or jnp.ndim(value) != 0:
        found = f"has the shape {value.shape}" if eqx.is_array(value) else f"is {value!r}"
        raise InputError(
            f"The {name} must be a scalar, but {found}. Take its mean over the batch, "
            "or return eqtrain.Mean(total, count); a metric can also be eqtrain.Sum(array)."
        )
    return Mean(widen(value) * size, widen(size))


def merge(parts: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """The metrics of several losses. A name that several report is prefixed with each one's."""
    names = [name for metrics in parts.values() for name in metrics]
    return {
        name if names.count(name) == 1 else f"{part}/{name}": value
        for part, metrics in parts.items()
        for name, value in metrics.items()
    }
