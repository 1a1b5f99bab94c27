"""The gradient of a loss over a global batch, one microbatch at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout
from eqtrain.step import slips
from eqtrain.step.loss import Call, Loss, Outcome
from eqtrain.step.metrics import Mean, widen
from eqtrain.step.per_example import PerExample, over_batch
from eqtrain.step.precision import half_types
from eqtrain.step.promotion import usual_promotion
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
    notices: slips.Notices,
) -> tuple[PyTree, Outcome]:
    """The unscaled gradient with respect to `params`, in float32 or wider."""
    model_state, fixed_state = eqx.partition(model_state, eqx.is_array)
    count_is_learned = False

    def note_learned_count() -> None:
        nonlocal count_is_learned
        count_is_learned = True

    def scaled(params: PyTree, model_state: PyTree, batch: Batch, call: Call, whole: Any) -> Any:
        """`whole` is what is known of the whole batch: nothing, its count, or its loss."""
        outcome = loss(
            eqx.combine(params, frozen), eqx.combine(model_state, fixed_state), batch, call
        )
        part = outcome.loss
        if accumulate > 1:
            _if_differentiated(part.count, note_learned_count)
        with usual_promotion():
            if isinstance(whole, Mean):
                # By the quotient rule, the gradients of these terms add up to the whole mean's.
                return scale * (part.total - whole.value * part.count) / whole.divisor, outcome
            # Differentiating a mean, not a total, keeps float16 gradients in range. Given the count
            # of the whole batch, this is the microbatch's share of the whole batch's mean.
            share = 1 if whole is None else jax.lax.stop_gradient(part.divisor) / whole
            return scale * share * part.value, outcome

    # This function is first inspected and then called. `jit` lets both share one trace.
    @jax.jit
    def differentiate(model_state: PyTree, batch: Batch, call: Call, whole: Any) -> Any:
        grads, outcome = jax.grad(scaled, has_aux=True)(params, model_state, batch, call, whole)
        if whole is not None:
            return jax.tree.map(widen, grads), outcome
        with usual_promotion():
            return jax.tree.map(lambda grad: jnp.conj(widen(grad)) / scale, grads), outcome

    def inspect(batch: Batch, call: Call, whole: Any) -> Any:
        """The traced function, or `None` without `jit`. Warns of what looks like a mistake."""
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return None
        traced = differentiate.trace(model_state, batch, call, whole)
        _check_half_is_used(loss, list(_products(traced.jaxpr)), notices)
        slips.check_dropout(params, frozen, traced.jaxpr, notices)
        if loss.is_per_example and accumulate > 1:
            slips.check_example_keys(call.key, traced.jaxpr, notices)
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
    whole: Any = jnp.float32(1) if reduces_once else None
    traced = inspect(*microbatch(0), whole)
    if whole is not None and (traced is None or traced.jaxpr.effects):
        whole = None  # Counting would run the loss's side effects, such as prints, a second time.
        traced = inspect(*microbatch(0), None)

    unroll = _needs_unrolling(traced, layout)

    def measure(model_state: PyTree, index: Int[Array, ""]) -> tuple[PyTree, Mean]:
        # The compiler drops all that the result does not depend on, such as the backward pass.
        _, outcome = differentiate(model_state, *microbatch(index), whole)
        return outcome.model_state, outcome.loss

    if whole is not None and not count_is_learned:
        counts = jax.lax.map(lambda index: measure(model_state, index)[1].count, indices)
        count = counts.sum().astype(jnp.float32)
        whole = jnp.where(count == 0, 1, count)

    def add(carry: _Carry, index: Int[Array, ""]) -> tuple[_Carry, Outcome]:
        total, model_state = carry
        part, call = microbatch(index)
        if unroll:
            part = _depending_on(total, part)
        arguments = model_state, part, call, whole
        if whole is None:
            grads, outcome = differentiate(*arguments)
            grads = _rescaled(grads, lambda grad: outcome.loss.divisor * grad)
        elif half_types(loss.precision):
            grads, outcome = call_with_wide_gradients(differentiate, *arguments)
        else:
            grads, outcome = differentiate(*arguments)
        total = jax.tree.map(jnp.add, total, grads)
        return (total, outcome.model_state), outcome._replace(model_state=None)

    start = jax.tree.map(lambda param: jnp.zeros_like(widen(param)), params), model_state
    # Without `jit`, only running the loss shows what its count depends on.
    result = jax.lax.scan(add, start, indices) if traced is None else None
    if count_is_learned:
        # The count's gradient is weighted by the loss of the whole batch, so that comes first.
        whole = over_batch(jax.lax.scan(measure, model_state, indices, unroll=unroll)[1])
        result = None
    (total, model_state), outcomes = result or jax.lax.scan(add, start, indices, unroll=unroll)
    outcome = over_batch(outcomes)._replace(model_state=eqx.combine(model_state, fixed_state))
    if whole is None:
        return _rescaled(total, lambda grad: grad / outcome.loss.divisor), outcome
    with usual_promotion():
        # The two counts differ only if the loss's depends on the layer state, which moves on.
        factor = (1 if count_is_learned else whole / outcome.loss.divisor) / scale
    return _rescaled(total, lambda grad: jnp.conj(grad) * factor), outcome


def example_gradients(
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
    notices: slips.Notices,
) -> tuple[PyTree, Outcome]:
    """Like `gradients`, but with a row for each example: the gradient of its own loss."""
    if not isinstance(loss.fn, PerExample) or batch is None:
        raise InputError(
            "A differentially private optimiser clips each example's own gradient, which a loss "
            "on a whole batch does not give. Write the loss for one example of a batch, and wrap "
            "it in eqtrain.per_example."
        )
    # Without the name of the batch's axis, nothing can mix the examples unnoticed.
    alone = Loss(PerExample(loss.fn.fn, axis_name=None), loss.precision)
    options: dict[str, Any] = {"scale": scale, "layout": layout, "notices": notices}

    def one(example: PyTree, position: Int[Array, ""]) -> tuple[tuple[PyTree, Outcome], PyTree]:
        single, positions = jax.tree.map(lambda x: x[None], (example, position))
        own = dataclasses.replace(call, positions=positions)
        grads, outcome = gradients(
            alone, params, frozen, model_state, single, own, accumulate=1, **options
        )
        new_state = eqx.filter(outcome.model_state, eqx.is_array)
        return (grads, outcome._replace(model_state=None)), new_state

    @jax.jit
    def each(batch: Batch, positions: Int[Array, " batch"]) -> tuple[PyTree, Outcome]:
        try:
            rows, new_state = jax.vmap(one, out_axes=(0, None))(batch, positions)
        except (NameError, ValueError) as error:
            if "unbound axis name" not in str(error) and "out_axes" not in str(error):
                raise
            raise InputError(
                "A differentially private optimiser needs examples that do not affect each other, "
                "but this loss mixes them, or stores something of them in the layer state. Use "
                "GroupNorm or LayerNorm in place of BatchNorm, or put that in inference mode."
            ) from error
        return rows[0], rows[1]._replace(model_state=new_state)

    if accumulate == 1:
        grads, outcomes = each(batch, call.positions)
        new_state = outcomes.model_state
    else:
        parts = _split_into_microbatches((batch, call.positions), accumulate, layout)
        traced = each.trace(*jax.tree.map(lambda x: x[0], parts))
        slips.check_example_keys(call.key, traced.jaxpr, notices)
        unroll = _needs_unrolling(traced, layout)
        _, (grads, outcomes) = jax.lax.scan(lambda _, x: (_, each(*x)), None, parts, unroll=unroll)
        new_state = jax.tree.map(lambda x: x[-1], outcomes.model_state)
        grads, outcomes = jax.tree.map(_joined, (grads, outcomes._replace(model_state=None)))
    outcome = over_batch(outcomes._replace(model_state=None))
    return grads, outcome._replace(model_state=eqx.combine(new_state, model_state))


def _if_differentiated(value: ArrayLike, react: Callable[[], None]) -> None:
    """Calls `react`, while tracing, if the gradient that is being taken flows through `value`."""

    def rule(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
        if not isinstance(tangents[0], SymbolicZero):
            react()
        return primals[0], tangents[0]

    probe = jax.custom_jvp(lambda x: x)
    probe.defjvp(rule, symbolic_zeros=True)
    probe(value)


def _rescaled(grads: PyTree, fn: Callable[[Array], Array]) -> PyTree:
    with usual_promotion():
        return jax.tree.map(fn, grads)


def _needs_unrolling(traced: Any, layout: Layout) -> bool:
    """On CPU, XLA runs a convolution inside a loop up to 50 times slower."""
    products = [] if traced is None else _products(traced.jaxpr)
    return layout.platform == "cpu" and any(op.primitive.name != "dot_general" for op in products)


def _joined(parts: Array) -> Array:
    """Undoes `_split_into_microbatches` for one array."""
    return parts.swapaxes(0, 1).reshape(parts.shape[0] * parts.shape[1], *parts.shape[2:])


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
    firsts = [grad[(0,) * grad.ndim] for grad in jax.tree.leaves(grads) if grad.size]
    with usual_promotion():
        lost = jnp.isnan(sum(firsts))
    return jax.tree.map(
        lambda x: x if trees.is_key(x) else jnp.where(lost, jnp.zeros_like(x), x), batch
    )


def _products(jaxpr: Any) -> Iterator[Any]:
    products = "dot_general", "conv_general_dilated"
    return (op for op in slips.operations(jaxpr) if op.primitive.name in products)


def _check_half_is_used(loss: Loss, products: list[Any], notices: slips.Notices) -> None:
    half = half_types(loss.precision)
    if half and not any(all(x.aval.dtype in half for x in op.invars) for op in products):
        notices.warn(
            f"The precision is {loss.precision}, but no matrix product or convolution runs in "
            "half precision. The batch is never cast: declare a keyword-only `context` in the "
            "loss, and pass the model's inputs through `context.cast`."
        )
