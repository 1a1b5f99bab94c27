"""A loss on one example, lifted to a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.types import Batch
from eqtrain.step.metrics import Mean, Metric, Sum, as_metric, widen


class PerExample:
    """A function of one example, lifted to a batch. `per_example` makes one."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.__name__ = getattr(fn, "__name__", "loss")

    def __call__(
        self, model: PyTree, batch: Batch, key: PRNGKeyArray, *model_state: PyTree, **options: Any
    ) -> Any:
        """The loss and metrics of the batch: plain values averaged, `Mean`s and `Sum`s added."""
        positions = jnp.arange(trees.leading_size(batch))
        return self.reduce(*self.rows(positions, model, batch, key, *model_state, **options))

    def rows(
        self,
        positions: Int[Array, " batch"],
        model: PyTree,
        batch: Batch,
        key: PRNGKeyArray,
        *model_state: PyTree,
        **options: Any,
    ) -> tuple[Any, tuple[PyTree, ...]]:
        """What `fn` returns for each example, and the layer state, which all of them share."""

        def one(example: PyTree, position: Int[Array, ""]) -> tuple[Any, tuple[PyTree, ...]]:
            example_key = jax.random.fold_in(key, position)
            result = self.fn(model, example, example_key, *model_state, **options)
            return split_state(result, *model_state)

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(batch, positions)

    @staticmethod
    def reduce(rows: Any, model_state: tuple[PyTree, ...]) -> Any:
        def over_batch(row: Any) -> Any:
            if isinstance(row, Mean):
                return Mean(widen(row.total).sum(0), widen(row.count).sum(0), row.finish)
            if isinstance(row, Sum):
                return jax.tree.map(lambda total: total.sum(0), as_metric(row, 1, ""))
            return widen(row).mean(0)

        reduced = jax.tree.map(over_batch, rows, is_leaf=lambda row: isinstance(row, Metric))
        return (*reduced, *model_state) if model_state else reduced


def per_example(fn: Callable[..., Any]) -> PerExample:
    """Lifts a loss on one example to a batch, under the axis name `"batch"`.

    Each example's key follows from its place in the global batch (in `evaluate` and `predict`,
    in the data set). So random draws depend on neither the devices nor accumulation.

    >>> loss_fn = per_example(lambda model, example, key: (model * example) ** 2)
    >>> float(loss_fn(2.0, jnp.array([1.0, 2.0]), jax.random.key(0)))
    10.0
    """
    return PerExample(fn)


def split_state(result: Any, *model_state: PyTree) -> tuple[Any, tuple[PyTree, ...]]:
    """Parts what a function returned from the new layer state at its end, if there is one."""
    if model_state and isinstance(result, tuple) and len(result) > 1:
        given, last = model_state[0], result[-1]
        if trees.is_layer_state(last) or (len(result) == 3 and not trees.is_layer_state(given)):
            return result[:-1], (last,)
    return result, ()
