"""A step's scalar metrics in the form from which a log can combine them exactly.

The mean of many steps' ratios is not the ratio over those steps. So the log needs each `Mean`'s
total and count. They all travel in one array, since each array that a step returns costs time.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from eqtrain.step.metrics import Demand, IntegerSum, Latest, Mean, Reading

Rule: TypeAlias = Literal["mean", "sum", "max", "latest"]


class Column(NamedTuple):
    """How one metric is combined over steps."""

    name: str
    rule: Rule
    shape: tuple[int, ...] = ()
    """That of a mean's total, which `finish` then reduces to a scalar."""
    finish: Callable[[Any], Any] | None = None


class Summary(NamedTuple):
    """A column that is made from others, such as the mean over the members of an ensemble."""

    name: str
    rule: Literal["mean", "sum"]
    parts: tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    numbers: Float[Array, "*steps entries 3"]
    """For a mean, its total and its count. For any other rule, terms that add up to the value."""
    columns: tuple[Column, ...] = dataclasses.field(metadata={"static": True})
    summaries: tuple[Summary, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(
        readings: Mapping[str, Reading],
        counts: Mapping[str, Bool[Array, ""] | bool],
        summaries: Sequence[Summary] = (),
    ) -> "Tally":
        """The tally of one step. A reading for which `counts` is false adds nothing to the log."""
        columns, blocks = [], []
        for name, reading in readings.items():
            if jnp.ndim(reading.value) or jnp.iscomplexobj(reading.value):
                continue
            rule, terms = _terms(reading)
            terms = jnp.broadcast_arrays(*(jnp.asarray(term, float) for term in terms))
            finish = reading.finish if isinstance(reading, Mean) else None
            columns.append(Column(name, rule, terms[0].shape, finish))
            block = jnp.stack(terms, axis=-1).reshape(-1, 3)
            blocks.append(jnp.where(counts[name], block, -jnp.inf if rule == "max" else 0))
        return Tally(jnp.concatenate(blocks), tuple(columns), tuple(summaries))

    def split(
        self, numbers: Float[np.ndarray, "steps entries 3"]
    ) -> Iterator[tuple[Column, Float[np.ndarray, "steps ... 3"]]]:
        """Each column's share of `numbers`, which come from steps with tallies like this one."""
        start = 0
        for column in self.columns:
            stop = start + math.prod(column.shape)
            yield column, numbers[:, start:stop].reshape(len(numbers), *column.shape, 3)
            start = stop


def _terms(reading: Reading) -> tuple[Rule, Sequence[Any]]:
    match reading:
        case Mean():
            return "mean", (reading.total, reading.count, 0)
        case IntegerSum():
            return "sum", reading.float_terms()
        case Demand():
            return "max", (reading.value, 0, 0)
        case Latest():
            return "latest", (reading.value, 0, 0)
        case _:
            return "sum", (reading.total, 0, 0)
