"""The gradient of a loss over a global batch, one microbatch at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import warn
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout
from eqtrain.step.loss import Call, Loss, Outcome
from eqtrain.step.metrics import widen
from eqtrain.step.per_example import over_batch
from eqtrain.step.precision import half_types

_Carry: TypeAlias = tuple[PyTree, PyTree]
"""The gradients so far, and the layer state."""


def gradients(
    loss: Loss,
    params: PyTree,
    frozen: PyTree,
    model_state: PyTree,
    batch: Batch,
    call: Call,
    *,
    scale: ArrayLike,
    accumulate: int,
    layout: Layout,
) -> tuple[PyTree, Outcome]:
    """The unscaled gradient with respect to `params`, in float32 or wider."""
    model_state, fixed_state = eqx.partition(model_state, eqx.is_array)

    def scaled(params: PyTree, model_state: PyTree, batch: Batch, call: Call) -> Any:
        outcome = loss(
            eqx.combine(params, frozen), eqx.combine(model_state, fixed_state), batch, call
        )
        # Differentiating the mean, not the total, keeps float16 gradients in range.
        return scale * outcome.loss.value, outcome

    # This function is first inspected and then called. `jit` lets both share one trace.
    @jax.jit
    def differentiate(model_state: PyTree, batch: Batch, call: Call) -> tuple[PyTree, Outcome]:
        grads, outcome = jax.grad(scaled, has_aux=True)(params, model_state, batch, call)
        return jax.tree.map(lambda grad: jnp.conj(widen(grad)) / scale, grads), outcome

    def inspect_products(batch: Batch, call: Call) -> list[Any]:
        """Lists the matrix products and convolutions, and warns if their precision is wrong."""
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return []
        products = list(_products(differentiate.trace(model_state, batch, call).jaxpr))
        _warn_if_half_is_unused(loss, products)
        return products

    if accumulate == 1:
        inspect_products(batch, call)
        grads, outcome = differentiate(model_state, batch, call)
        return grads, outcome._replace(model_state=eqx.combine(outcome.model_state, fixed_state))

    microbatches, positions = _split_into_microbatches((batch, call.positions), accumulate, layout)

    def microbatch(index: Int[Array, ""] | int) -> tuple[Batch, Call]:
        part, places = jax.tree.map(lambda x: x[index], (microbatches, positions))
        key = call.key if loss.is_per_example else jax.random.fold_in(call.key, index)
        return part, dataclasses.replace(call, key=key, positions=places)

    # On CPU, XLA runs a convolution inside a loop up to 50 times slower.
    convolves = any(op.primitive.name != "dot_general" for op in inspect_products(*microbatch(0)))
    unroll = convolves and layout.mesh.devices.flat[0].platform == "cpu"

    def add(carry: _Carry, index: Int[Array, ""]) -> tuple[_Carry, Outcome]:
        total, model_state = carry
        part, call = microbatch(index)
        if unroll:
            part = _depending_on(total, part)
        grads, outcome = differentiate(model_state, part, call)
        total = jax.tree.map(lambda a, b: a + outcome.loss.divisor * b, total, grads)
        return (total, outcome.model_state), outcome._replace(model_state=None)

    zeros = jax.tree.map(lambda param: jnp.zeros_like(widen(param)), params)
    (total, model_state), outcomes = jax.lax.scan(
        add, (zeros, model_state), jnp.arange(accumulate), unroll=unroll
    )
    outcome = over_batch(outcomes)._replace(model_state=eqx.combine(model_state, fixed_state))
    return jax.tree.map(lambda grad: grad / outcome.loss.divisor, total), outcome


def _split_into_microbatches(batch: Batch, count: int, layout: Layout) -> Batch:
    """Adds a leading axis of `count` microbatches. Microbatch `i` has the examples `i::count`.

    Taking them in strides, not in blocks, leaves each example on the device that holds it.
    """
    sharding = NamedSharding(layout.mesh, PartitionSpec(None, layout.batch_axis))

    def split(x: Array) -> Array:
        parts = x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(parts, sharding)

    return jax.tree.map(split, batch)


def _depending_on(grads: PyTree, batch: Batch) -> Batch:
    """`batch`, with an artificial data dependency on `grads`.

    Without it, XLA runs unrolled microbatches side by side, and accumulation saves no memory. The
    batch changes only if a gradient is NaN, and then the step is skipped in any case.
    """
    lost = jnp.isnan(sum(grad[(0,) * grad.ndim] for grad in jax.tree.leaves(grads) if grad.size))
    return jax.tree.map(
        lambda x: x if trees.is_key(x) else jnp.where(lost, jnp.zeros_like(x), x), batch
    )


def _products(jaxpr: Any) -> Iterator[Any]:
    for op in jaxpr.eqns:
        if op.primitive.name in ("dot_general", "conv_general_dilated"):
            yield op
        for inner in jax.tree.leaves(list(op.params.values())):
            if hasattr(inner, "eqns"):
                yield from _products(inner)


def _warn_if_half_is_unused(loss: Loss, products: list[Any]) -> None:
    half = half_types(loss.precision)
    if half and not any(all(x.aval.dtype in half for x in op.invars) for op in products):
        warn(
            f"The precision is {loss.precision}, but no matrix product or convolution runs in "
            "half precision. The batch is never cast: declare a keyword-only `context` in the "
            "loss, and pass the model's inputs through `context.cast`."
        )
