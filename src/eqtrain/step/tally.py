"""What a step reports, in the forms that its callers need."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Num

from eqtrain._base import jaxprs
from eqtrain.step.metrics import IntegerSum, Mean, Metric, Sum, unmet_needs


class _Column(NamedTuple):
    name: str
    structure: Any
    """That of the metric, which holds its class and any `finish`."""
    leaves: tuple[tuple[str, tuple[int, ...]], ...]
    """The type and the shape of each of its arrays."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """A step's scalar metrics, in a form from which a log can merge them exactly.

    The mean of many steps' ratios is not the ratio over those steps, so the log needs each `Mean`'s
    total and count. Each array that a step returns costs time, so all of one type travel together.
    """

    numbers: dict[str, Num[Array, "*steps entries"]]
    columns: tuple[_Column, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(metrics: Mapping[str, Metric]) -> "Tally":
        columns, numbers = [], {}
        for name, metric in metrics.items():
            leaves, structure = jax.tree.flatten(metric)
            leaves = [x if x.dtype.kind == "i" else x.astype(float) for x in map(jnp.array, leaves)]
            if isinstance(metric, Mean):
                leaves = jnp.broadcast_arrays(*leaves)
            columns.append(_Column(name, structure, tuple((x.dtype.name, x.shape) for x in leaves)))
            for leaf in leaves:
                numbers.setdefault(leaf.dtype.name, []).append(leaf.ravel())
        return Tally({kind: jnp.concatenate(x) for kind, x in numbers.items()}, tuple(columns))

    @property
    def sums(self) -> list[str]:
        return [x.name for x in self.columns if issubclass(x.structure.node_data()[0], Sum)]

    def by_member(self, size: int) -> "Tally":
        """An ensemble's tally, if the numbers have a row for each member."""
        columns = (x._replace(name=f"{x.name}/{i}") for i in range(size) for x in self.columns)
        return Tally(jax.tree.map(jnp.ravel, self.numbers), tuple(columns))

    @staticmethod
    def rows(calls: Sequence[tuple["Tally", int]]) -> Iterator[tuple[str, Metric]]:
        """Each metric on the host, with a row for each step.

        `calls` has tallies of one compiled program, and the number of steps that each one counts.
        """
        first, _ = calls[0]
        unread = {
            kind: np.concatenate([np.atleast_2d(x.numbers[kind])[:steps] for x, steps in calls])
            for kind in first.numbers
        }

        def read(kind: str, shape: tuple[int, ...]) -> np.ndarray:
            size = math.prod(shape)
            own, unread[kind] = unread[kind][:, :size], unread[kind][:, size:]
            return own.reshape(len(own), *shape)

        for name, structure, leaves in first.columns:
            yield name, structure.unflatten([read(*leaf) for leaf in leaves])


class Report(NamedTuple):
    """What a pure step returns beside the next state."""

    metrics: dict[str, Array]
    """The values that the user sees."""
    tally: Tally
    unmet: dict[str, Int[Array, ""]]
    """For each `Demand`, its need if that exceeded the capacity, and otherwise 0."""
    wraps: dict[str, Int[Array, "..."]]
    """For each sum of integers over parts of the batch, how often its value has wrapped around."""

    @staticmethod
    def of(metrics: Mapping[str, Metric], counts: Mapping[str, Bool[Array, ""]]) -> "Report":
        """A metric for which `counts` has a false flag adds nothing to the log."""
        values = {name: metric.value for name, metric in metrics.items()}
        logged = {
            name: _only_if(counts[name], metric) if name in counts else metric
            for name, metric in metrics.items()
            if jnp.ndim(values[name]) == 0 and not jnp.iscomplexobj(values[name])
        }
        wraps = {name: x.wraps for name, x in metrics.items() if isinstance(x, IntegerSum)}
        return Report(values, Tally.of(logged), unmet_needs(metrics), wraps)


def unwrapped(metrics: dict[str, Array], wraps: Mapping[str, Array]) -> dict[str, Any]:
    """`metrics`, with NumPy's 64 bits for each sum that needs them. Finding out waits for those."""
    if not wraps or jaxprs.is_tracing():
        return metrics
    counts = {name: np.asarray(x, np.int64) for name, x in wraps.items()}
    return metrics | {k: np.asarray(metrics[k]) + 2**32 * x for k, x in counts.items() if x.any()}


def _only_if(counts: Bool[Array, ""], metric: Metric) -> Metric:
    return jax.tree.map(lambda x: jnp.where(counts, x, jnp.zeros_like(x)), metric)
