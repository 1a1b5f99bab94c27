"""The gradient of a loss over a global batch, one microbatch at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain._base.promotion import usual_promotion, widen
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout
from eqtrain.step.loss import OWN_BATCHES, Call, Loss, Outcome
from eqtrain.step.metrics import Mean, merge_rows
from eqtrain.step.precision.policy import half_types
from eqtrain.step.precision.wide_gradients import call_with_wide_gradients

_Inputs: TypeAlias = tuple[PyTree, Batch, Call]
"""The layer state's arrays, a microbatch, and its call."""
_Result: TypeAlias = tuple[PyTree, Outcome]
"""A gradient, and what the loss returned."""

_NOT_PRIVATE = (
    "A differentially private optimiser needs examples that do not affect each other, but this "
    "loss mixes them, or stores something of them in the layer state. Use GroupNorm or LayerNorm "
    "in place of BatchNorm, or put that in inference mode."
)
_USES_THE_AXIS = (
    "The loss computes across the examples of a batch, as BatchNorm does, so accumulation would "
    "change the result. Use GroupNorm or LayerNorm in its place, or put it in inference mode. A "
    f"loss that compares examples is exact with per_example(fn, then=...). {OWN_BATCHES}"
)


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
        exact: Whether they must give what the whole batch would.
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
        exact: bool,
        each_example: bool,
    ) -> None:
        model_state, batch, call = inputs
        self._state, self._fixed_state = eqx.partition(model_state, eqx.is_array)
        # Such a loss cannot store anything of an example, so every microbatch leaves the same
        # state.
        self._starts_alike = exact and accumulate > 1 and loss.is_per_example
        if each_example:
            loss = _alone(loss, batch)
        elif self._starts_alike:
            loss = loss.kept_apart(_USES_THE_AXIS)
        self._loss, self._batch, self._call, self._layout = loss, batch, call, call.layout
        self.reached: set[str] = set()
        run, microbatch_size = loss, len(call.positions) // accumulate
        if accumulate > 1 and loss.then is not None:
            run = functools.partial(_with_features_in_parts, loss, accumulate, self._starts_alike)
            accumulate = 1
        self._scale, self._accumulate, self._each_example = scale, accumulate, each_example
        if accumulate > 1:
            self._parts = _Microbatches.of(batch, call, accumulate)

        def forward(params: PyTree, state: PyTree, batch: Batch, call: Call) -> Outcome:
            state = self._state if self._starts_alike else state
            model, state = eqx.combine((params, state), (frozen, self._fixed_state))
            return run(model, state, batch, call)

        # `jit` lets several passes share a trace. A single pass is quicker to trace without.
        self._forward = forward if accumulate == 1 else jax.jit(forward)
        self._of_part = jax.jit(self._by_example if each_example else self._of_mean)
        inputs = self._state, *self._microbatch(0)
        self.traced = None if jaxprs.is_eager() else self._of_part.trace(params, inputs).jaxpr
        if self._starts_alike and microbatch_size % 2 and self.traced is not None:
            _require_no_partners(self.traced, microbatch_size)

    def gradients(self, params: PyTree) -> _Result:
        """The unscaled gradient of the whole batch's loss, in float32 or wider."""
        if self._each_example:
            differentiate = self._of_each_example
        elif self._accumulate == 1:
            differentiate = self._at_once
        elif self._gains_by_counting_first or self._needs_whole_loss(params):
            differentiate = self._in_two_passes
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

    def _in_two_passes(self, params: PyTree) -> _Result:
        """Computes the whole batch's loss first, and then each microbatch's share of its gradient.

        Unless a count has a gradient, the compiler keeps only the counts of the first pass.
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

        def share(part: Mean) -> Float[Array, ""]:
            # By the quotient rule, the gradients of these add up to the whole mean's.
            return jnp.sum((part.total - means * part.count) / whole.divisor)

        gradient = functools.partial(self._scaled_gradient, share, params)
        if half_types(self._loss.precision) and self.traced is not None:
            gradient = functools.partial(call_with_wide_gradients, gradient)
        total, outcome = self._add_up(gradient, params)
        return self._unscaled(total), outcome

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
        if self._accumulate == 1:
            return self._batch, self._call
        batch, call = self._parts.at(index)
        # Under `per_example`, keys follow from the positions, and so not from `accumulate`.
        key = call.key if self._loss.is_per_example else jax.random.fold_in(call.key, index)
        return batch, dataclasses.replace(call, key=key)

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

    def _add_up(self, gradient: Callable[[_Inputs], _Result], params: PyTree) -> _Result:
        """The sum of the microbatches' gradients, and the layer state that the last has left."""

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
        except ValueError as error:
            if "out_axes" not in str(error):
                raise
            raise InputError(_NOT_PRIVATE) from error

    def _scan(self, body: Callable[[Any, Int[Array, ""]], Any], carry: Any) -> Any:
        return jax.lax.scan(body, carry, jnp.arange(self._accumulate), unroll=self._unrolls)

    @functools.cached_property
    def _unrolls(self) -> bool:
        return self.traced is not None and unrolls(self.traced, self._layout)

    @property
    def _gains_by_counting_first(self) -> bool:
        """Devices that each hold all the weights need to add up their gradients only once a step.

        The compilers see that only if the loop's body is a plain `total + gradient`. But a first
        pass could repeat the loss's side effects.
        """
        is_replicated = self._layout.batch_shards > 1 and self._layout.fsdp_min_size is None
        return self.traced is None or (is_replicated and not self.traced.effects)

    def _needs_whole_loss(self, params: PyTree) -> bool:
        """Whether the loss has several counts, or one that depends on the weights."""

        def count(params: PyTree) -> Any:
            return self._forward(params, self._state, *self._microbatch(0)).loss.count

        def look() -> bool:
            counts, pullback = jax.vjp(count, params)
            return counts.size > 1 or any(jaxprs.gets_gradient(pullback))

        # Only tracing it keeps this pass, and its side effects, out of the program.
        return eqx.filter_eval_shape(look)


class _Microbatches(NamedTuple):
    """A batch and its call, whose rows and positions have a leading axis of microbatches."""

    batch: Batch
    call: Call

    @staticmethod
    def of(batch: Batch, call: Call, count: int) -> "_Microbatches":
        split = functools.partial(split_rows, count=count, layout=call.layout)
        call = dataclasses.replace(call, positions=split(call.positions))
        return _Microbatches(call.rows.map(split, batch), call)

    def at(self, index: Int[Array, ""] | int) -> tuple[Batch, Call]:
        call = dataclasses.replace(self.call, positions=self.call.positions[index])
        return call.rows.map(lambda x: jnp.asarray(x)[index], self.batch), call


def _with_features_in_parts(
    loss: Loss,
    count: int,
    starts_alike: bool,
    model: PyTree,
    model_state: PyTree,
    batch: Batch,
    call: Call,
) -> Outcome:
    """A loss with `then`, whose features are computed in `count` microbatches.

    Its gradient keeps only the features, and runs each microbatch again once their cotangent is
    known. That is the gradient cache of Gao et al. (2021).
    """
    parts = _Microbatches.of(batch, call, count)
    state, fixed_state = eqx.partition(model_state, eqx.is_array)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def encode(state: PyTree, index: Int[Array, ""]) -> tuple[PyTree, PyTree]:
        state = model_state if starts_alike else eqx.combine(state, fixed_state)
        return loss.outputs(model, state, *parts.at(index))[::-1]

    unroll = not jaxprs.is_eager() and unrolls(
        jax.make_jaxpr(encode)(state, jnp.int32(0)), call.layout
    )
    state, features = jax.lax.scan(encode, state, jnp.arange(count), unroll=unroll)
    return loss.outcome(model, jax.tree.map(_unsplit, features), state, call)


def unrolls(traced: jaxprs.Jaxpr, layout: Layout) -> bool:
    """On CPU, XLA runs a convolution inside a loop up to 50 times slower."""
    return layout.platform == "cpu" and jaxprs.convolves(traced)


def _alone(loss: Loss, batch: Batch) -> Loss:
    if not loss.is_per_example or loss.then is not None or batch is None:
        raise InputError(
            "A differentially private optimiser clips each example's own gradient, which a loss "
            "on a whole batch does not give. Write the loss for one example of a batch, and wrap "
            "it in eqtrain.per_example, without `then`."
        )
    return loss.kept_apart(_NOT_PRIVATE)


def _require_no_partners(traced: jaxprs.Jaxpr, size: int) -> None:
    """`vision.partner` pairs examples half a batch apart. Only even parts keep those together."""
    if any("eqtrain.partner" in jaxprs.scopes_of(x) for x in jaxprs.operations(traced)):
        raise InputError(
            f"The loss mixes pairs of examples, which microbatches of {size} would tear apart. "
            f"Choose `accumulate` and the batch size so that they are even. {OWN_BATCHES}"
        )


def _each(fn: Callable[[Array], Array], grads: PyTree) -> PyTree:
    with usual_promotion():
        return jax.tree.map(fn, grads)


def split_rows(rows: Array, count: int, layout: Layout) -> Array:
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
