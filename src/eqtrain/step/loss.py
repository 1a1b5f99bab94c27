"""Calling the user's loss, in any of its forms."""

import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.ops.target import tracing_for
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.modes import in_users_mode
from eqtrain.step.layer_state import call_with_state
from eqtrain.step.metrics import Mean, Metric, as_metric, merge_rows
from eqtrain.step.per_example import PerExample
from eqtrain.step.precision.casts import CASTING, cast_inputs, for_compute
from eqtrain.step.precision.policy import Precision, half_types
from eqtrain.step.rows import Rows, of_this_step

OWN_BATCHES = "Or set exact=False (--no-exact), with which each microbatch is a batch of its own."

_HALF_PRECISION_ADVICE = {
    "same dtypes": "The batch is never cast: pass the model's inputs through `context.cast`.",
    "carry input and carry output": "To keep a model's output in the compute type, set `o=`.",
    CASTING: (
        "Under mixed precision the model and its norms are of subclasses that cast, so its "
        "structure differs from the original's. Pair the two by their `jax.tree.leaves`."
    ),
}


class _Teacher(eqx.Module):
    """The EMA, which is cast only on demand, so that a loss which never asks traces no casts."""

    packed: trees.Packed
    cast: Callable[[PyTree], PyTree] = eqx.field(static=True)


class Context(eqx.Module):
    """What a loss gets if it declares a keyword-only argument `context`.

    Use it when the loss depends on the step's number, on whether it is training, or on the EMA.

    >>> def loss_fn(model, x, key, *, context):
    ...     penalty = jnp.minimum(context.step / 4, 1)  # It rises over the first four steps.
    ...     error = ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    ...     return error + penalty * (model.weight**2).sum(), {"penalty": penalty}
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> [float(x.metrics["penalty"]) for x in et.train(step, state, [jnp.linspace(-1, 1, 8)] * 3)]
    [0.0, 0.25, 0.5]

    See also: `et.make_step`, `et.Precision`.
    """

    step: Int[Array, ""]
    """The number of batches before this one."""
    key: PRNGKeyArray
    """One key for the whole step, shared by its microbatches and independent of theirs."""
    training: bool = eqx.field(static=True)
    """False under `evaluate` and `predict`."""
    cast: Callable[[PyTree], PyTree] = eqx.field(static=True)
    """Casts the floating-point arrays of a pytree to the compute type."""
    _ema: _Teacher | None = None

    @property
    def ema_model(self) -> PyTree:
        """The EMA of the model from before this step, as for a target network.

        It is cast like the model, is in the same mode, and gets no gradient.
        """
        if self._ema is None:
            raise InputError(
                "The loss reads context.ema_model, but the state has no EMA. "
                "Give `make_step` a decay, such as ema=0.99."
            )
        return self._ema.cast(jax.lax.stop_gradient(self._ema.packed).unpack())


def reserved_key(key: PRNGKeyArray, number: int) -> PRNGKeyArray:
    """A key derived from `key` that no step, microbatch or example gets.

    Their keys fold in numbers that count up from 0, so reserved keys count down from the top.
    """
    return jax.random.fold_in(key, jnp.uint32(2**32 - 1 - number))


class Call(eqx.Module):
    """What one call of the loss is told about its place in the run."""

    step: Int[Array, ""]
    key: PRNGKeyArray
    """The loss's argument `key`."""
    shared_key: PRNGKeyArray
    """`context.key`, which is the same for all microbatches."""
    positions: Int[Array, " batch"]
    """Each example's place in the global batch, or in the data set when evaluating."""
    training: bool = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    """From this, the operations in `eqtrain.ops` learn the platform and what to gather."""
    rows: Rows = eqx.field(static=True)
    ema_model: trees.Packed | None = None
    frozen: frozenset[str] = eqx.field(static=True, default=frozenset())
    """The paths of the model's arrays that no update trains."""


class Outcome(NamedTuple):
    loss: Mean
    metrics: dict[str, Metric]
    model_state: PyTree


@dataclasses.dataclass(frozen=True)
class Loss:
    """A user's function and the precision in which it runs."""

    fn: Callable[..., Any]
    precision: Precision

    def __post_init__(self) -> None:
        fn = self.fn
        # `partial(per_example(fn), ...)` must still be recognised as a loss on one example.
        if isinstance(fn, functools.partial) and isinstance(fn.func, PerExample):
            bound = functools.partial(fn.func.fn, *fn.args, **fn.keywords)
            object.__setattr__(self, "fn", PerExample(bound, fn.func.then))

    @property
    def is_per_example(self) -> bool:
        return isinstance(self.fn, PerExample)

    @property
    def then(self) -> Callable[[PyTree, PyTree], Any] | None:
        return self.fn.then if isinstance(self.fn, PerExample) else None

    def kept_apart(self, refusal: str) -> "Loss":
        """This `per_example` loss without a name for its axis, so that no collective mixes it."""
        assert isinstance(self.fn, PerExample)
        return Loss(PerExample(self.fn.fn, self.fn.then, refusal), self.precision)

    def __call__(self, model: PyTree, model_state: PyTree, batch: Batch, call: Call) -> Outcome:
        """The loss and the metrics, as totals and counts, and the new layer state's arrays."""
        return self.outcome(model, *self.outputs(model, model_state, batch, call), call)

    def outputs(
        self, model: PyTree, model_state: PyTree, batch: Batch, call: Call
    ) -> tuple[Any, PyTree]:
        """What `fn` returns in training, unreduced, and the new layer state's arrays."""
        outputs, new_state = self._run(model, model_state, batch, call)
        if model_state is not None and new_state is None:
            raise InputError(
                "`init` was given a model_state, so the loss function must return "
                f"({'features' if self.then else 'loss, metrics'}, model_state), with the state's "
                "structure and shapes unchanged."
            )
        return outputs, new_state

    def outcome(self, model: PyTree, outputs: Any, new_state: PyTree, call: Call) -> Outcome:
        return Outcome(*_parse(self._reduce(model, outputs, call), len(call.positions)), new_state)

    def measure(
        self, model: PyTree, model_state: PyTree, batch: Batch, call: Call, examples: ArrayLike
    ) -> dict[str, Metric]:
        """The loss and the metrics for evaluation, where `fn` may also return only metrics.

        A plain scalar counts as a mean over so many `examples`.
        """
        result = self._reduce(model, self.predict(model, model_state, batch, call), call)
        if isinstance(result, Mapping):
            return parse_metrics(result, examples)
        loss, metrics = _parse(result, examples)
        return {**metrics, "loss": loss}

    def predict(self, model: PyTree, model_state: PyTree, batch: Batch, call: Call) -> PyTree:
        """What `fn` returns, unreduced and without the layer state."""
        return self._run(model, model_state, batch, call)[0]

    def _reduce(self, model: PyTree, outputs: Any, call: Call) -> Any:
        if (then := self.then) is None:
            return merge_rows(outputs) if self.is_per_example else outputs
        # The features are the batch of a second function, which is called like any other.
        second = Loss(lambda model, features, key: then(model, features), self.precision)
        return second.predict(model, None, outputs, dataclasses.replace(call, rows=Rows()))

    def _run(
        self, model: PyTree, model_state: PyTree, batch: Batch, call: Call
    ) -> tuple[Any, PyTree]:
        def specs() -> PyTree:
            layout, whole = call.layout, PartitionSpec()
            weights = layout.specs_of_model(model)
            of_call = dataclasses.replace(
                jax.tree.map(lambda _: whole, call),
                positions=Rows().specs(call.positions, layout),
                ema_model=call.ema_model and weights,
            )
            of_state = [whole] * len(trees.split(model_state)[0])
            return weights, of_state, call.rows.specs(batch, layout), of_call

        with tracing_for(call.layout, model), of_this_step(call.rows):
            return in_users_mode(call.layout, self._call, (model, model_state, batch, call), specs)

    def _call(
        self, model: PyTree, model_state: PyTree, batch: Batch, call: Call
    ) -> tuple[Any, PyTree]:
        like_the_model = functools.partial(for_compute, self.precision, frozen=call.frozen)
        arguments = like_the_model(model), batch, call.key
        plain = self.fn.fn if isinstance(self.fn, PerExample) else self.fn
        cast = functools.partial(cast_inputs, self.precision)
        ema = call.ema_model and _Teacher(call.ema_model, like_the_model)
        context = Context(call.step, call.shared_key, call.training, cast, ema)
        options = _options_for(plain, context, stateful=model_state is not None)
        try:
            if isinstance(self.fn, PerExample):
                return self.fn.map(arguments, model_state, options, call.positions, call.rows)
            return call_with_state(self.fn, arguments, model_state, options)
        except (TypeError, ValueError) as error:
            for symptom, advice in _HALF_PRECISION_ADVICE.items():
                if half_types(self.precision) and symptom in str(error):
                    error.add_note(advice)
            if not self.is_per_example:
                _note_missing_vmap(error, batch)
            raise


def _note_missing_vmap(error: Exception, batch: PyTree) -> None:
    """Adds a hint to an error from a layer that was called on a whole batch."""
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    calls = [
        frame.f_locals
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), eqx.Module)
    ]
    values = [value for names in calls for name, value in names.items() if name != "self"]
    arrays = [x for x in values if isinstance(x, jax.Array) and not trees.is_key(x)]
    is_mapped = any(map(jaxprs.is_mapped, arrays))
    whole = [array for array in arrays if array.shape[:1] in sizes]
    if whole and not is_mapped:
        error.add_note(
            f"A layer got {trees.describe(whole[0])}, which looks like a whole batch, but "
            "Equinox's layers take one example. Call jax.vmap(model)(x), or write the loss for "
            "one example and wrap it in eqtrain.per_example."
        )


def _options_for(fn: Callable[..., Any], context: Context, *, stateful: bool) -> dict[str, Any]:
    """The keywords to call `fn` with. Refuses a function that does not take the arguments."""
    names = ["model", "batch", "key", "model_state"] if stateful else ["model", "batch", "key"]
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return {}
    try:
        taken = signature.bind_partial(*names).arguments
        options = {"context": context} if "context" in signature.parameters.keys() - taken else {}
        signature.bind(*names, **options)
    except TypeError as error:
        raise InputError(
            f"{getattr(fn, '__name__', fn)} cannot be called with ({', '.join(names)}): {error}. "
            "It gets model_state if `init` did, and `context` if it has such a keyword."
        ) from None
    return options


def _parse(result: Any, size: ArrayLike) -> tuple[Mean, dict[str, Metric]]:
    if isinstance(result, tuple) and len(result) != 2:
        raise InputError(
            f"The loss function returned {len(result)} values, not `loss` or `(loss, metrics)`. "
            "For stateful layers, pass model_state to `init`."
        )
    value, metrics = result if isinstance(result, tuple) else (result, {})
    loss = as_metric(value, size, "loss")
    if not isinstance(loss, Mean) or loss.finish is not None:
        raise InputError(
            "The loss must be a scalar or a plain Mean; Sum and `finish` are for metrics."
        )
    if shape := jnp.shape(loss.value):
        raise InputError(
            f"The loss must be a scalar, but its Mean holds the shape {shape}. "
            "Sum the total and the count over all axes."
        )
    return loss, parse_metrics(metrics, size)


def parse_metrics(metrics: Any, size: ArrayLike) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise InputError(
            f"Metrics must be a dict from names to values, but are a {type(metrics).__name__}. "
            'Return, for example, `loss, {"accuracy": accuracy}`.'
        )
    return {name: as_metric(value, size, f"metric {name!r}") for name, value in metrics.items()}
