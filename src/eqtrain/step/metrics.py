"""Losses and metrics that combine exactly over microbatches and evaluation batches."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from eqtrain._base.errors import InputError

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
        mean = widen(self.total) / self.divisor
        return mean if self.finish is None else self.finish(mean)

    @property
    def divisor(self) -> Float[Array, "..."]:
        return jnp.where(self.count == 0, 1, widen(self.count))

    def __mul__(self, factor: ArrayLike) -> "Mean":
        return self._with_total(widen(self.total) * factor)

    def __truediv__(self, divisor: ArrayLike) -> "Mean":
        return self._with_total(widen(self.total) / divisor)

    def __add__(self, term: "ArrayLike | Mean") -> "Mean":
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


Metric: TypeAlias = Mean | Sum | Demand


def widen(x: Any) -> Float[Array, "..."]:
    """`x` as floats of at least 32 bits, in which totals neither overflow nor stall."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def as_metric(value: Any, size: int, name: str) -> Metric:
    """Converts a value that a loss returned for `size` examples into a form that can be summed.

    A plain scalar is taken for a mean over those examples. Errors call the value `name`.
    """
    if isinstance(value, Mean):
        return Mean(widen(value.total), widen(value.count), value.finish)
    if isinstance(value, Sum):
        total = value.value
        return Sum(widen(total) if jnp.issubdtype(total.dtype, jnp.inexact) else total.astype(int))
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
