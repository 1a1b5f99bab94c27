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
from eqtrain.step.wide_gradients import call_with_wide_gradients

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

    def scaled(params: PyTree, model_state: PyTree, batch: Batch, call: Call, count: Any) -> Any:
        outcome = loss(
            eqx.combine(params, frozen), eqx.combine(model_state, fixed_state), batch, call
        )
        # Differentiating a mean, not a total, keeps float16 gradients in range. Given the `count`
        # of the whole batch, this is the microbatch's share of the whole batch's mean.
        share = 1 if count is None else jax.lax.stop_gradient(outcome.loss.divisor) / count
        return scale * share * outcome.loss.value, outcome

    # This function is first inspected and then called. `jit` lets both share one trace.
    @jax.jit
    def differentiate(model_state: PyTree, batch: Batch, call: Call, count: Any) -> Any:
        grads, outcome = jax.grad(scaled, has_aux=True)(params, model_state, batch, call, count)
        if count is not None:
            return jax.tree.map(widen, grads), outcome
        return jax.tree.map(lambda grad: jnp.conj(widen(grad)) / scale, grads), outcome

    def inspect(batch: Batch, call: Call, count: Any) -> Any:
        """The traced function, or `None` without `jit`. Warns if its precision is not as asked."""
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return None
        traced = differentiate.trace(model_state, batch, call, count)
        _warn_if_half_is_unused(loss, list(_products(traced.jaxpr)))
        return traced

    if accumulate == 1:
        inspect(batch, call, None)
        grads, outcome = differentiate(model_state, batch, call, None)
        return grads, outcome._replace(model_state=eqx.combine(outcome.model_state, fixed_state))

    microbatches, positions = _split_into_microbatches((batch, call.positions), accumulate, layout)
    indices = jnp.arange(accumulate)

    def microbatch(index: Int[Array, ""] | int) -> tuple[Batch, Call]:
        part, places = jax.tree.map(lambda x: x[index], (microbatches, positions))
        key = call.key if loss.is_per_example else jax.random.fold_in(call.key, index)
        return part, dataclasses.replace(call, key=key, positions=places)

    # Devices that each hold all the weights need to add up their gradients only once a step. The
    # compilers see that only if the loop's body is a plain `total + gradient`. So each microbatch
    # is then weighted before its backward pass, for which the whole batch's count comes first.
    reduces_once = layout.batch_shards > 1 and layout.fsdp_min_size is None
    count = jnp.float32(1) if reduces_once else None
    traced = inspect(*microbatch(0), count)
    if count is not None and (traced is None or traced.jaxpr.effects):
        count = None  # Counting would run the loss's side effects, such as prints, a second time.
        traced = inspect(*microbatch(0), None)
    if count is not None:

        def count_of(index: Int[Array, ""]) -> Array:
            # The compiler drops all that the count does not depend on, which is usually the model.
            return differentiate(model_state, *microbatch(index), jnp.float32(1))[1].loss.count

        count = jax.lax.map(count_of, indices).sum().astype(jnp.float32)
        count = jnp.where(count == 0, 1, count)

    # On CPU, XLA runs a convolution inside a loop up to 50 times slower.
    products = [] if traced is None else _products(traced.jaxpr)
    convolves = any(op.primitive.name != "dot_general" for op in products)
    unroll = convolves and layout.platform == "cpu"

    def add(carry: _Carry, index: Int[Array, ""]) -> tuple[_Carry, Outcome]:
        total, model_state = carry
        part, call = microbatch(index)
        if unroll:
            part = _depending_on(total, part)
        arguments = model_state, part, call, count
        if count is None:
            grads, outcome = differentiate(*arguments)
            grads = jax.tree.map(lambda grad: outcome.loss.divisor * grad, grads)
        elif half_types(loss.precision):
            grads, outcome = call_with_wide_gradients(differentiate, *arguments)
        else:
            grads, outcome = differentiate(*arguments)
        total = jax.tree.map(jnp.add, total, grads)
        return (total, outcome.model_state), outcome._replace(model_state=None)

    zeros = jax.tree.map(lambda param: jnp.zeros_like(widen(param)), params)
    (total, model_state), outcomes = jax.lax.scan(add, (zeros, model_state), indices, unroll=unroll)
    outcome = over_batch(outcomes)._replace(model_state=eqx.combine(model_state, fixed_state))
    if count is None:
        return jax.tree.map(lambda grad: grad / outcome.loss.divisor, total), outcome
    # The two counts differ only if the loss's depends on the layer state, which moves on.
    factor = count / outcome.loss.divisor / scale
    return jax.tree.map(lambda grad: jnp.conj(grad) * factor, total), outcome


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
