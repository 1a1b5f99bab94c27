"""Losses and metrics that combine exactly: over examples, microbatches, batches and steps.

All of those are one operation. The parts are stacked along a first axis, and the metric's `merge`
reduces that axis. It works on the devices, and in 64 bits on the host.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from eqtrain._base.errors import InputError
from eqtrain._base.promotion import usual_promotion, widen

T = TypeVar("T")


class Mean(eqx.Module):
    """A mean whose denominator varies from batch to batch, such as one over unmasked tokens.

    Return one as the loss or as a metric, because an average of such means would weight the batches
    wrongly. Totals and counts are summed over microbatches and evaluation batches, and divided
    once.

    You can scale a `Mean`, and add other `Mean`s and plain values to it, such as a regulariser.
    Each term keeps its own total and count until the end.

    >>> def mean_of_positives(model, x, key):
    ...     return {"mean": et.Mean(x.sum(where=x > 0), (x > 0).sum())}
    >>> step, state = et.for_inference(eqx.nn.PReLU(0.5))
    >>> batches = [np.array([1.0, 2.0, 3.0]), np.array([10.0, 0.0, 0.0])]
    >>> et.evaluate(step, state, batches, mean_of_positives)  # 16 / 4, and not (2 + 10) / 2.
    {'mean': 4.0}
    >>> float((2 * et.Mean(total=6.0, count=4) + 0.5).value)
    3.5
    >>> float(et.Mean(total=18.0, count=2, finish=jnp.sqrt).value)  # A root mean square.
    3.0

    See also: `et.Sum`, `et.evaluate`.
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

    def merge(self) -> Self:
        return jax.tree.map(_add_rows, self)

    def __mul__(self, factor: ArrayLike) -> "Mean":
        return self._scaled(jnp.multiply, factor)

    def __truediv__(self, divisor: ArrayLike) -> "Mean":
        return self._scaled(jnp.divide, divisor)

    def __add__(self, term: "ArrayLike | Mean") -> "Mean":
        if isinstance(term, int) and term == 0:  # Python's `sum` starts with this.
            return self
        (own, own_plain), (other, other_plain) = _terms_of(self), _terms_of(term)
        with usual_promotion():
            return Terms.of([*own, *other], own_plain + other_plain)

    def __neg__(self) -> "Mean":
        return self * -1

    def __sub__(self, term: "ArrayLike | Mean") -> "Mean":
        return self + term * -1

    def __rsub__(self, term: ArrayLike) -> "Mean":
        return -self + term

    __rmul__ = __mul__
    __radd__ = __add__

    def _scaled(self, operation: Callable[[Array, ArrayLike], Array], by: ArrayLike) -> "Mean":
        _require_unfinished(self)
        with usual_promotion():
            return Mean(operation(widen(self.total), by), self.count)


class Terms(Mean):
    """A sum of means, whose totals and counts lie along the last axis.

    The last term has all that was added as a plain value, which counts as a mean over the examples.
    """

    @staticmethod
    def of(means: Sequence[Mean], plain: ArrayLike, examples: ArrayLike = 1) -> "Terms":
        with usual_promotion():
            means = [*means, Mean(widen(plain) * examples, examples)]
            totals = jnp.broadcast_arrays(*(widen(x.total) for x in means))
            counts = jnp.broadcast_arrays(*(widen(x.count) for x in means), totals[0])[:-1]
            return Terms(jnp.stack(totals, -1), jnp.stack(counts, -1))

    @property
    def value(self) -> Float[Array, "..."]:
        return Mean(self.total, self.count).value.sum(-1)

    def _scaled(self, operation: Callable[[Array, ArrayLike], Array], by: ArrayLike) -> "Terms":
        with usual_promotion():
            return Terms(operation(widen(self.total), jnp.asarray(by)[..., None]), self.count)


class Sum(eqx.Module):
    """A metric that adds up over batches, such as a count or a confusion matrix.

    A metric that the loss returns as a plain array is averaged. Wrap it in a `Sum` to get its
    total.

    >>> def count_positives(model, x, key):
    ...     return {"positives": et.Sum((x > 0).sum())}
    >>> step, state = et.for_inference(eqx.nn.PReLU(0.5))
    >>> batches = [np.array([1.0, 2.0, 3.0]), np.array([10.0, 0.0, 0.0])]
    >>> int(et.evaluate(step, state, batches, count_positives)["positives"])
    4

    See also: `et.Mean`, `et.evaluate`.
    """

    total: ArrayLike

    @property
    def value(self) -> Array:
        return jnp.asarray(self.total)

    def merge(self) -> Self:
        return jax.tree.map(_add_rows, self)


class IntegerSum(Sum):
    """A `Sum` of 32-bit integers that stays exact when `total` wraps around, up to about 2**50.

    The same sum in floats is inexact, but tells how often `total` has wrapped.
    """

    estimate: Float[Array, "..."]

    @property
    def wraps(self) -> Int[Array, "..."]:
        return jnp.round((self.estimate - widen(self.total)) / 2.0**32).astype(int)

    def unwrapped(self) -> Sum:
        """The sum in 64 bits. The fields must be NumPy arrays."""
        total = np.asarray(self.total, np.int64)
        return Sum(total + 2**32 * np.rint((self.estimate - total) / 2**32).astype(np.int64))


class Demand(eqx.Module):
    """A metric that says whether an array of a fixed size was large enough for the batch.

    Under `jit`, something like a list of neighbours needs a fixed `capacity`, which the data may
    exceed. If `needed` is larger, the step changes nothing. `fit` and `train` then call their
    `retry` for a larger step, and run the batch again. The metric's value is the largest `needed`
    among the examples and microbatches.

    >>> def step_for(needs):
    ...     capacity = needs.get("positives", 2)
    ...     def loss_fn(model, x, key):
    ...         chosen = jnp.extract(x > 0, x, size=capacity)
    ...         loss = ((jax.vmap(model)(chosen) - 3 * chosen) ** 2).mean()
    ...         return loss, {"positives": et.Demand((x > 0).sum(), capacity)}
    ...     return et.make_step(loss_fn, optax.sgd(0.5))
    >>> key, step = jax.random.key(0), step_for({})
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> for event in et.train(step, state, [jnp.linspace(-1, 1, 8)], retry=step_for):
    ...     print(event.step, int(event.metrics["positives"]))
    1 4

    See also: `et.fit`, `et.train`, `et.CapacityError`.
    """

    needed: ArrayLike
    capacity: int = eqx.field(static=True)

    @property
    def value(self) -> Array:
        return jnp.max(self.needed)

    @property
    def unmet(self) -> Array:
        return jnp.where(self.value > self.capacity, self.value, 0)

    def merge(self) -> "Demand":
        needed: Any = self.needed
        return Demand(needed.max(0), self.capacity)


class Latest(eqx.Module):
    """A setting that the step reports, such as the learning rate. A log shows its last value."""

    value: Array

    def merge(self) -> "Latest":
        return Latest(self.value[-1])


Metric: TypeAlias = Mean | Sum | Demand | Latest


def as_metric(value: Any, size: ArrayLike, name: str) -> Metric:
    """Converts a value that a loss returned for `size` examples into a form that can be merged.

    A plain scalar is taken for a mean over those examples. Errors call the value `name`.
    """
    if isinstance(value, Demand):
        return Demand(value.value, value.capacity)
    if isinstance(value, Terms):
        return Terms.of(*_terms_of(value), size)
    if isinstance(value, Sum) and value.value.dtype.kind in "bi" and type(value) is Sum:
        return Sum(value.value.astype(int))  # It fits until it is added to others.
    if isinstance(value, Metric):
        return _with_room(value)
    if not eqx.is_array_like(value) or jnp.ndim(value) != 0:
        found = f"has the shape {value.shape}" if eqx.is_array(value) else f"is {value!r}"
        raise InputError(
            f"The {name} must be a scalar, but {found}. Take its mean over the batch, "
            "or return eqtrain.Mean(total, count); a metric can also be eqtrain.Sum(array)."
        )
    with usual_promotion():
        return Mean(widen(value) * size, widen(size))


def merge_rows(rows: PyTree) -> PyTree:
    """Merges each metric over its first axis, and averages each plain array over it."""

    def merged(row: Any) -> Any:
        return _with_room(row).merge() if isinstance(row, Metric) else widen(row).mean(0)

    return jax.tree.map(merged, rows, is_leaf=lambda row: isinstance(row, Metric))


def stack(parts: Sequence[T]) -> T:
    """Trees of metrics as one, with a row for each part."""
    # Each part may have made a `finish` function of its own, so they are joined leaf by leaf.
    leaves = zip(*map(jax.tree.leaves, parts), strict=True)
    return jax.tree.structure(parts[0]).unflatten(jnp.array(list(leaf)) for leaf in leaves)


def accumulate(total: Metric | None, rows: Metric) -> Metric:
    """`total` merged with further `rows`, on the host and in 64 bits, so that nothing is lost."""
    rows = jax.tree.map(lambda x: np.asarray(x, np.result_type(x, np.int64)), rows)
    if isinstance(rows, IntegerSum):
        rows = rows.unwrapped()
    # A new phase of a run may report another kind of metric under an old name.
    earlier, (later, structure) = jax.tree.leaves(total), jax.tree.flatten(rows)
    is_same_kind = total is not None and isinstance(rows, type(total))
    if is_same_kind and [x.shape for x in earlier] == [x.shape[1:] for x in later]:
        later = [np.concatenate([a[None], b]) for a, b in zip(earlier, later, strict=True)]
    return structure.unflatten(later).merge()


def final_value(total: Metric) -> float | np.ndarray:
    """The value of what `accumulate` made. A mean over nothing is NaN."""
    value, *_ = jax.tree.leaves(total)
    if isinstance(total, Terms):
        means = value / np.where(total.count == 0, 1, total.count)
        value = np.where(is_empty(total), np.nan, means.sum(-1))
    elif isinstance(total, Mean):
        value = value / np.where(total.count == 0, np.nan, total.count)
        value = value if total.finish is None else total.finish(jnp.asarray(value))
    return float(value) if np.ndim(value) == 0 else np.asarray(value)


def is_empty(mean: Mean) -> Any:
    """Whether it is a mean over nothing. A plain value that was added does not change that."""
    count: Any = mean.count
    return (count[..., :-1] == 0).all(-1) if isinstance(mean, Terms) else count == 0


def unmet_needs(metrics: Mapping[str, Metric]) -> dict[str, Int[Array, ""]]:
    """For each `Demand`, its need if that exceeds the capacity, and otherwise 0."""
    return {name: x.unmet for name, x in metrics.items() if isinstance(x, Demand)}


def join_names(parts: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """The metrics of several losses. A name that several report is prefixed with each one's."""
    names = [name for metrics in parts.values() for name in metrics]
    return {
        name if names.count(name) == 1 else f"{part}/{name}": value
        for part, metrics in parts.items()
        for name, value in metrics.items()
    }


def _terms_of(value: "ArrayLike | Mean") -> tuple[list[Mean], ArrayLike]:
    """The means and the plain value whose sum it is."""
    if not isinstance(value, Mean):
        return [], widen(value)
    _require_unfinished(value)
    if not isinstance(value, Terms):
        return [value], 0.0
    *means, plain = map(Mean, jnp.unstack(value.total, axis=-1), jnp.unstack(value.count, axis=-1))
    return means, plain.value


def _require_unfinished(mean: Mean) -> None:
    if mean.finish is not None:
        raise InputError("A Mean with `finish` allows no arithmetic. Put that into `finish`.")


def _with_room(metric: Metric) -> Metric:
    """`metric` in types in which many like it can be added up."""
    if isinstance(metric, Mean):
        return jax.tree.map(widen, metric)
    if not isinstance(metric, Sum) or isinstance(metric, IntegerSum):
        return metric
    if jnp.issubdtype(metric.value.dtype, jnp.inexact):
        return Sum(widen(metric.value))
    total = metric.value.astype(int)
    return IntegerSum(total, widen(metric.value)) if total.dtype == jnp.int32 else Sum(total)


def _add_rows(rows: Any) -> Any:
    # NumPy's `sum` adds in pairs. Adding in order gives the same bits however a resumed run
    # groups its steps.
    return np.add.accumulate(rows)[-1] if isinstance(rows, np.ndarray) else rows.sum(0)
