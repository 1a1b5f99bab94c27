"""Calling the user's loss, in any of its forms."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.step.metrics import Mean, Metric, Sum, as_metric
from eqtrain.step.per_example import PerExample, split_state
from eqtrain.step.precision import Precision


class Context(eqx.Module):
    """What a loss gets if it declares a keyword-only `context`."""

    step: Int[Array, ""]
    """The number of batches before this one."""
    key: PRNGKeyArray
    """One key for the whole step, shared by its microbatches and independent of theirs."""
    training: bool = eqx.field(static=True)
    """False under `evaluate` and `predict`."""
    cast: Callable[[PyTree], PyTree] = eqx.field(static=True)
    """Casts the floating-point arrays of a pytree to the compute type."""


def reserved_key(key: PRNGKeyArray, number: int) -> PRNGKeyArray:
    """A key derived from `key` that no step, microbatch or example gets: those count up from 0."""
    return jax.random.fold_in(key, jnp.uint32(2**32 - 1 - number))


class Call(eqx.Module):
    """Where in a run one call of the loss falls."""

    step: Int[Array, ""]
    key: PRNGKeyArray
    shared_key: PRNGKeyArray
    positions: Int[Array, " batch"]
    """Each example's place in the global batch, or in the data set when evaluating."""
    training: bool = eqx.field(static=True)


class Outcome(NamedTuple):
    loss: Mean
    metrics: dict[str, Metric]
    model_state: PyTree


@dataclasses.dataclass(frozen=True)
class Loss:
    """A user's function and the precision in which it runs."""

    fn: Callable[..., Any]
    precision: Precision

    @property
    def is_per_example(self) -> bool:
        return isinstance(self.fn, PerExample)

    def __call__(self, model: PyTree, model_state: PyTree, batch: Batch, call: Call) -> Outcome:
        """The loss and the metrics, as totals and counts, and the new layer state."""
        result, new_state = self._reduced(model, model_state, batch, call)
        if model_state is not None and not (new_state and len(result) == 2):
            raise InputError(
                "`init` was given a model_state, so the loss function must return "
                "(loss, metrics, model_state)."
            )
        loss, metrics = _parse(result, len(call.positions))
        return Outcome(loss, metrics, new_state[0] if new_state else None)

    def measure(
        self, model: PyTree, model_state: PyTree, batch: Batch, call: Call
    ) -> dict[str, Metric]:
        """The same for evaluation, where `fn` may also return a dict of metrics alone."""
        result, new_state = self._reduced(model, model_state, batch, call)
        if new_state and len(result) == 1:
            (result,) = result
        if isinstance(result, Mapping):
            return _parse_metrics(result, len(call.positions))
        loss, metrics = _parse(result, len(call.positions))
        return {**metrics, "loss": loss}

    def predict(self, model: PyTree, model_state: PyTree, batch: Batch, call: Call) -> PyTree:
        """What `fn` returns, unreduced and without the layer state."""
        result, new_state = self._run(model, model_state, batch, call)
        return result[0] if new_state and len(result) == 1 else result

    def _reduced(
        self, model: PyTree, model_state: PyTree, batch: Batch, call: Call
    ) -> tuple[Any, tuple[PyTree, ...]]:
        result, new_state = self._run(model, model_state, batch, call)
        return PerExample.reduce(result, ()) if self.is_per_example else result, new_state

    def _run(
        self, model: PyTree, model_state: PyTree, batch: Batch, call: Call
    ) -> tuple[Any, tuple[PyTree, ...]]:
        # Equinox invalidates a state that a layer has updated, so the function gets a twin.
        states = () if model_state is None else (jax.tree.map(lambda x: x, model_state),)
        arguments = (self.precision.for_compute(model), batch, call.key, *states)
        plain = self.fn.fn if isinstance(self.fn, PerExample) else self.fn
        options = {}
        if _wants_context(plain):
            cast = self.precision.cast
            options["context"] = Context(call.step, call.shared_key, call.training, cast)
        _require_signature(plain, arguments, options)
        try:
            if isinstance(self.fn, PerExample):
                return self.fn.rows(call.positions, *arguments, **options)
            return split_state(self.fn(*arguments, **options), *states)
        except TypeError as error:
            if self.precision.half_types and "same dtypes" in str(error):
                error.add_note("The batch is never cast: pass inputs through `context.cast`.")
            raise


def _signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):
        return None


def _wants_context(fn: Callable[..., Any]) -> bool:
    parameter = (signature := _signature(fn)) and signature.parameters.get("context")
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def _require_signature(fn: Callable[..., Any], arguments: tuple, options: dict[str, Any]) -> None:
    try:
        if signature := _signature(fn):
            signature.bind(*arguments, **options)
    except TypeError as error:
        names = ", ".join(["model", "batch", "key", "model_state"][: len(arguments)])
        raise InputError(
            f"{getattr(fn, '__name__', fn)} cannot be called with ({names}): {error}. It gets "
            "model_state if `init` did, and `context` if it declares that as keyword-only."
        ) from None


def _parse(result: Any, size: int) -> tuple[Mean, dict[str, Metric]]:
    if isinstance(result, tuple) and len(result) != 2:
        raise InputError(
            f"The loss function returned {len(result)} values, not `loss` or `(loss, metrics)`. "
            "For stateful layers, pass model_state to `init`."
        )
    value, metrics = result if isinstance(result, tuple) else (result, {})
    loss = as_metric(value, size, "loss")
    if isinstance(loss, Sum) or loss.finish is not None:
        raise InputError(
            "The loss must be a scalar or a plain Mean; Sum and `finish` are for metrics."
        )
    if shape := jnp.shape(loss.total) or jnp.shape(loss.count):
        raise InputError(
            f"The loss must be a scalar, but its Mean holds the shape {shape}. "
            "Sum the total and the count over all axes."
        )
    return loss, _parse_metrics(metrics, size)


def _parse_metrics(metrics: Any, size: int) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise InputError(
            f"Metrics must be a dict from names to values, but are a {type(metrics).__name__}. "
            'Return, for example, `loss, {"accuracy": accuracy}`.'
        )
    return {name: as_metric(value, size, f"metric {name!r}") for name, value in metrics.items()}
