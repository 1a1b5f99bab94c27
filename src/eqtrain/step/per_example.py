"""A loss on one example, lifted to a batch."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.sharding.modes import like_rows_of
from eqtrain.step.layer_state import call_with_state
from eqtrain.step.metrics import merge_rows
from eqtrain.step.rows import Rows, of_this_step


class PerExample:
    """A function of one example, lifted to a batch. `per_example` makes one."""

    def __init__(
        self,
        fn: Callable[..., Any],
        then: Callable[[PyTree, PyTree], Any] | None = None,
        refusal: str | None = None,
    ) -> None:
        self.fn = fn
        self.then = then
        self._refusal = refusal  # If given, the axis has no name, and using one raises this.
        self.__name__ = getattr(fn, "__name__", "loss")

    def __call__(
        self,
        model: PyTree,
        batch: Batch,
        key: PRNGKeyArray,
        model_state: PyTree = None,
        **options: Any,
    ) -> Any:
        """The loss and metrics of the batch: plain values averaged, `Mean`s and `Sum`s added."""
        own: Rows = of_this_step.value
        positions = jnp.arange(own.examples(batch))
        if leaves := jax.tree.leaves(own.without_shared(batch)):
            # In the explicit mode, `vmap` wants all that it maps to be split alike.
            positions = like_rows_of(leaves[0], positions)
        rows, new_state = self.map((model, batch, key), model_state, options, positions, own)
        outputs = merge_rows(rows) if self.then is None else self.then(model, rows)
        if new_state is None:
            return outputs
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return *outputs, eqx.combine(new_state, model_state)

    def map(
        self,
        arguments: tuple,
        model_state: PyTree,
        options: dict[str, Any],
        positions: Int[Array, " batch"],
        rows: Rows,
    ) -> tuple[Any, PyTree]:
        """`call_with_state` for each example. They share the layer state, and what is no row."""
        model, batch, key = arguments
        key = _mappable(key)
        if rows.count(batch) is None:
            raise InputError(
                "A per_example loss needs examples, but the batch has none. Without data, write "
                "the loss for the whole step, and let it draw its points from its key."
            )

        def one(example: PyTree, position: Int[Array, ""]) -> tuple[Any, PyTree]:
            own = model, example, jax.random.fold_in(key, position)
            return call_with_state(self.fn, own, model_state, options)

        axes, name = (rows.axes(batch), 0), None if self._refusal else "batch"
        try:
            return jax.vmap(one, axes, (0, None), axis_name=name)(batch, positions)
        except NameError as error:
            if self._refusal and "unbound axis name: batch" in str(error):
                raise InputError(self._refusal) from error
            raise


def _mappable(key: PRNGKeyArray) -> PRNGKeyArray:
    """`key`, or a Threefry key that stands in for it."""
    if trees.is_mappable(key):
        return key
    first, second = jax.random.key_data(key).reshape(2, 2)
    mixed = jax.random.wrap_key_data(first, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(mixed, second[0]), second[1])


def per_example(
    fn: Callable[..., Any], *, then: Callable[[PyTree, PyTree], Any] | None = None
) -> PerExample:
    """Turns a loss on one example into a loss on a batch.

    Use it in place of `jax.vmap` when the loss draws random numbers, as dropout does, or when the
    model has BatchNorm. The examples are mapped under the axis name `"batch"`, and their losses are
    averaged.

    Each example's key depends only on its place in the global batch, or under `evaluate` and
    `predict` on its place in the data set. So the random draws are the same on any number of
    devices, and with any gradient accumulation.

    Args:
        fn: Takes the arguments of a loss, with one example in place of the batch.
        then: For a loss across examples, such as a contrastive one. `fn` then returns features, and
            `then(model, features)` gets those of the whole batch and returns `loss` or
            `(loss, metrics)`. Accumulation stays exact, at the cost of running `fn` twice.

    >>> @et.per_example
    ... def loss_fn(model, x, key):
    ...     return (model(x) - 3 * x) ** 2
    >>> float(loss_fn(lambda x: 2 * x, jnp.array([1.0, 3.0]), jax.random.key(0)))  # (1 + 9) / 2
    5.0
    >>> spread = et.per_example(lambda model, x, key: model(x), then=lambda model, y: y.std())
    >>> float(spread(lambda x: 2 * x, jnp.array([1.0, 3.0]), jax.random.key(0)))
    2.0

    See also: `et.make_step`, `et.predict`.
    """
    return PerExample(fn, then)
