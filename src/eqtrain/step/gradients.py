"""The gradient of a loss over a global batch, one microbatch at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain._base.promotion import usual_promotion
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout
from eqtrain.step.loss import Call, Loss, Outcome
from eqtrain.step.metrics import Mean, merge_rows, widen
from eqtrain.step.per_example import PerExample
from eqtrain.step.precision.policy import half_types
from eqtrain.step.precision.wide_gradients import call_with_wide_gradients

_Inputs: TypeAlias = tuple[PyTree, Batch, Call]
"""The layer state's arrays, a microbatch, and its call."""
_Result: TypeAlias = tuple[PyTree, Outcome]
"""A gradient, and what the loss returned."""


class Objective:
    """A loss on one global batch, as a function of the trained arrays.

    The user's function is traced once, on a microbatch. Every pass over the batch reuses that.

    Args:
        loss: The loss.
        params: The trained arrays, at which it is traced.
        frozen: The rest of the model.
        inputs: The layer state, the global batch, and its call.
        scale: The factor by which the loss is multiplied for the backward pass.
        accumulate: The number of microbatches.
        each_example: Whether the gradient has a row for each example: that of its own loss.

    Attributes:
        traced: The gradient on one microbatch, or `None` under `jax.disable_jit`.
        reached: The paths of the arrays that `gradients` has found any way to.
    """

    def __init__(
        self,
        loss: Loss,
        params: PyTree,
        frozen: PyTree,
        inputs: _Inputs,
        *,
        scale: ArrayLike,
        accumulate: int,
        each_example: bool,
    ) -> None:
        model_state, batch, call = inputs
        self._state, self._fixed_state = eqx.partition(model_state, eqx.is_array)
        self._loss = loss = _alone(loss, batch) if each_example else loss
        self._batch, self._call, self._layout = batch, call, call.layout
        self.reached: set[str] = set()
        run = loss
        if accumulate > 1 and loss.then is not None:
            run, accumulate = functools.partial(_with_features_in_parts, loss, accumulate), 1
        self._scale, self._accumulate, self._each_example = scale, accumulate, each_example
        if accumulate > 1:
            split = functools.partial(_split, count=accumulate, layout=call.layout)
            self._parts = call.rows.map(split, batch), split(call.positions)

        def forward(params: PyTree, state: PyTree, batch: Batch, call: Call) -> Outcome:
            model, state = eqx.combine((params, state), (frozen, self._fixed_state))
            return run(model, state, batch, call)

        # `jit` lets several passes share a trace. A single pass is quicker to trace without.
        self._forward = forward if accumulate == 1 else jax.jit(forward)
        self._of_part = jax.jit(self._by_example if each_example else self._of_mean)
        inputs = self._state, *self._microbatch(0)
        self.traced = None if jaxprs.is_eager() else self._of_part.trace(params, inputs).jaxpr

    def gradients(self, params: PyTree) -> _Result:
        """The unscaled gradient of the whole batch's loss, in float32 or wider."""
        layout = self._layout
        if self._each_example:
            differentiate = self._of_each_example
        elif self._accumulate == 1:
            differentiate = self._at_once
        elif self.traced is None or self._needs_whole_loss(params):
            differentiate = self._in_two_passes
        # Counting beforehand would run the loss's side effects, such as prints, a second time.
        elif layout.batch_shards > 1 and layout.fsdp_min_size is None and not self.traced.effects:
            differentiate = self._weighted_before
        else:
            differentiate = self._weighted_after
        grads, outcome = differentiate(params)
        model_state = eqx.combine(outcome.model_state, self._fixed_state)
        return grads, outcome._replace(model_state=model_state)

    # The ways to the gradient. All give the same.

    def _at_once(self, params: PyTree) -> Any:
        return self._of_part(params, (self._state, self._batch, self._call))

    def _weighted_after(self, params: PyTree) -> _Result:
        """Weights each microbatch's gradient by its count, and divides by the whole count last."""

        def weighted(inputs: _Inputs) -> _Result:
            grads, outcome = self._of_part(params, inputs)
            return _each(lambda grad: outcome.loss.divisor * grad, grads), outcome

        total, outcome = self._add_up(weighted, params)
        return _each(lambda grad: grad / outcome.loss.divisor, total), outcome

    def _weighted_before(self, params: PyTree) -> _Result:
        """Counts first, and weights each microbatch's loss by its share of the count.

        Devices that each hold all the weights need to add up their gradients only once a step. The
        compilers see that only if the loop's body is a plain `total + gradient`.
        """

        def count(index: Int[Array, ""]) -> Any:
            # The compiler drops all that the count does not depend on, which is usually the model.
            return self._forward(params, self._state, *self._microbatch(index)).loss.count

        whole = Mean(0, jax.lax.map(count, jnp.arange(self._accumulate)).sum()).divisor
        total, outcome = self._add_up_terms(lambda x: x.divisor / whole * x.value, params)
        # The two counts differ only if the loss's depends on the layer state, which moves on.
        return _each(lambda grad: grad * (whole / outcome.loss.divisor), total), outcome

    def _in_two_passes(self, params: PyTree) -> _Result:
        """Computes the whole batch's loss first, for several counts or one that has a gradient.

        Where no count has one, the compiler keeps only the counts of this first pass.
        """

        def measure(state: PyTree, index: Int[Array, ""]) -> tuple[PyTree, Mean]:
            arguments = params, state, *self._microbatch(index)
            if self.traced is not None and self.traced.effects:  # The second pass will print.
                outcome = jaxprs.call_quietly(self._forward, *arguments)
            else:
                outcome = self._forward(*arguments)
            return outcome.model_state, outcome.loss

        whole = merge_rows(self._scan(measure, self._state)[1])
        means = whole.total / whole.divisor
        # By the quotient rule, the gradients of these terms add up to the whole mean's.
        return self._add_up_terms(
            lambda part: jnp.sum((part.total - means * part.count) / whole.divisor), params
        )

    def _of_each_example(self, params: PyTree) -> _Result:
        if self._accumulate == 1:
            (grads, outcomes), state = self._at_once(params)
        else:
            state, rows = self._scan(
                lambda state, index: self._of_part(params, (state, *self._microbatch(index)))[::-1],
                self._state,
            )
            grads, outcomes = jax.tree.map(_unsplit, rows)
        return grads, merge_rows(outcomes)._replace(model_state=state)

    # What they are made of.

    def _microbatch(self, index: Int[Array, ""] | int) -> tuple[Batch, Call]:
        call = self._call
        if self._accumulate == 1:
            return self._batch, call
        batch, positions = call.rows.map(lambda x: x[index], self._parts[0]), self._parts[1][index]
        # Under `per_example`, keys follow from the positions, and so not from `accumulate`.
        key = call.key if self._loss.is_per_example else jax.random.fold_in(call.key, index)
        return batch, dataclasses.replace(call, key=key, positions=positions)

    def _of_mean(self, params: PyTree, inputs: _Inputs) -> _Result:
        # Differentiating a mean, not a total, keeps float16 gradients in range.
        grads, outcome = self._scaled_gradient(lambda mean: mean.value, params, inputs)
        return self._unscaled(grads), outcome

    def _scaled_gradient(
        self, term: Callable[[Mean], Float[Array, ""]], params: PyTree, inputs: _Inputs
    ) -> _Result:
        """The gradient of `term(loss)`, times the loss scale."""

        def scaled(params: PyTree) -> tuple[ArrayLike, Outcome]:
            outcome = self._forward(params, *inputs)
            with usual_promotion():
                return self._scale * term(outcome.loss), outcome

        value, pullback, outcome = jax.vjp(scaled, params, has_aux=True)
        (grads,) = pullback(jnp.ones_like(value))
        flags = zip(trees.named_arrays(params), jaxprs.gets_gradient(pullback), strict=True)
        self.reached |= {path for (path, _), gets_gradient in flags if gets_gradient}
        return jax.tree.map(widen, grads), outcome

    def _unscaled(self, grads: PyTree) -> PyTree:
        # For a complex array, JAX's gradient is the conjugate of the direction of steepest ascent.
        return _each(lambda grad: jnp.conj(grad) / self._scale, grads)

    def _add_up_terms(self, term: Callable[[Mean], Float[Array, ""]], params: PyTree) -> _Result:
        """The gradient of the sum of `term(loss)` over the microbatches."""
        gradient = functools.partial(self._scaled_gradient, term, params)
        if half_types(self._loss.precision) and self.traced is not None:
            gradient = functools.partial(call_with_wide_gradients, gradient)
        total, outcome = self._add_up(gradient, params)
        return self._unscaled(total), outcome

    def _add_up(self, gradient: Callable[[_Inputs], _Result], params: PyTree) -> _Result:
        """The sum of the microbatches' gradients. Each gets the layer state that the last left."""

        def add(carry: tuple[PyTree, PyTree], index: Int[Array, ""]) -> tuple[Any, Outcome]:
            total, state = carry
            batch, call = self._microbatch(index)
            if self._unrolls:
                batch = _depending_on(total, batch)
            grads, outcome = gradient((state, batch, call))
            total = jax.tree.map(jnp.add, total, grads)
            return (total, outcome.model_state), outcome._replace(model_state=None)

        zeros = jax.tree.map(lambda param: jnp.zeros_like(widen(param)), params)
        (total, state), outcomes = self._scan(add, (zeros, self._state))
        return total, merge_rows(outcomes)._replace(model_state=state)

    def _by_example(self, params: PyTree, inputs: _Inputs) -> tuple[_Result, PyTree]:
        """A row for each example, and the layer state, on which no example may have an effect."""
        state, batch, call = inputs

        def one(example: PyTree, position: Int[Array, ""]) -> tuple[_Result, PyTree]:
            single = call.rows.map(lambda x: x[None], example)
            own = dataclasses.replace(call, positions=position[None])
            grads, outcome = self._of_mean(params, (state, single, own))
            return (grads, outcome._replace(model_state=None)), outcome.model_state

        try:
            return jax.vmap(one, (call.rows.axes(batch), 0), (0, None))(batch, call.positions)
        except (NameError, ValueError) as error:
            if "unbound axis name" not in str(error) and "out_axes" not in str(error):
                raise
            raise InputError(
                "A differentially private optimiser needs examples that do not affect each other, "
                "but this loss mixes them, or stores something of them in the layer state. Use "
                "GroupNorm or LayerNorm in place of BatchNorm, or put that in inference mode."
            ) from error

    def _scan(self, body: Callable[[Any, Int[Array, ""]], Any], carry: Any) -> Any:
        return jax.lax.scan(body, carry, jnp.arange(self._accumulate), unroll=self._unrolls)

    @functools.cached_property
    def _unrolls(self) -> bool:
        return self.traced is not None and _unrolls(self.traced, self._call)

    def _needs_whole_loss(self, params: PyTree) -> bool:
        """Whether the loss has several counts, or one that depends on the weights."""

        def count(params: PyTree) -> Any:
            return self._forward(params, self._state, *self._microbatch(0)).loss.count

        def look() -> bool:
            counts, pullback = jax.vjp(count, params)
            return counts.size > 1 or any(jaxprs.gets_gradient(pullback))

        # Only tracing it keeps this pass, and its side effects, out of the program.
        return eqx.filter_eval_shape(look)


def _with_features_in_parts(
    loss: Loss, count: int, model: PyTree, model_state: PyTree, batch: Batch, call: Call
) -> Outcome:
    """A loss with `then`, whose features are computed in `count` microbatches.

    Its gradient keeps only the features, and runs each microbatch again once their cotangent is
    known. That is the gradient cache of Gao et al. (2021).
    """
    split = functools.partial(_split, count=count, layout=call.layout)
    parts, positions = call.rows.map(split, batch), split(call.positions)
    state, fixed_state = eqx.partition(model_state, eqx.is_array)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def encode(state: PyTree, index: Int[Array, ""]) -> tuple[PyTree, PyTree]:
        part = call.rows.map(lambda x: jnp.asarray(x)[index], parts)
        own = dataclasses.replace(call, positions=positions[index])
        return loss.outputs(model, eqx.combine(state, fixed_state), part, own)[::-1]

    unroll = not jaxprs.is_eager() and _unrolls(jax.make_jaxpr(encode)(state, jnp.int32(0)), call)
    state, features = jax.lax.scan(encode, state, jnp.arange(count), unroll=unroll)
    return loss.outcome(model, jax.tree.map(_unsplit, features), state, call)


def _unrolls(traced: jaxprs.Jaxpr, call: Call) -> bool:
    """On CPU, XLA runs a convolution inside a loop up to 50 times slower."""
    return call.layout.platform == "cpu" and jaxprs.convolves(traced)


def _alone(loss: Loss, batch: Batch) -> Loss:
    """`loss` without the name of the batch's axis, so that nothing can mix examples unnoticed."""
    if not isinstance(loss.fn, PerExample) or loss.then is not None or batch is None:
        raise InputError(
            "A differentially private optimiser clips each example's own gradient, which a loss "
            "on a whole batch does not give. Write the loss for one example of a batch, and wrap "
            "it in eqtrain.per_example, without `then`."
        )
    return Loss(PerExample(loss.fn.fn, axis_name=None), loss.precision)


def _each(fn: Callable[[Array], Array], grads: PyTree) -> PyTree:
    with usual_promotion():
        return jax.tree.map(fn, grads)


def _split(rows: Array, count: int, layout: Layout) -> Array:
    """Adds a leading axis of `count` microbatches. Microbatch `i` has the examples `i::count`.

    Taking them in strides, not in blocks, leaves each example on the device that holds it.
    """
    parts = rows.reshape(len(rows) // count, count, *rows.shape[1:]).swapaxes(0, 1)
    sharding = NamedSharding(layout.mesh, PartitionSpec(None, layout.batch_axis))
    return jax.lax.with_sharding_constraint(parts, sharding)


def _unsplit(parts: Array) -> Array:
    return parts.swapaxes(0, 1).reshape(parts.shape[0] * parts.shape[1], *parts.shape[2:])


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
