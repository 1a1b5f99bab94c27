"""Surviving an error that a compiled program raises while it runs, as `eqx.error_if` does.

Such an error comes from a callback to Python. Left to JAX, it destroys the arrays that the program
was donated, and on several devices it leaves the others waiting for ever. So a program with
callbacks is run in a form that donates nothing, and whose callbacks note their errors and go on.
"""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eqtrain._base import jaxprs
from eqtrain.ops.compiler import Jitted
from eqtrain.sharding import processes
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.metrics import Latest
from eqtrain.step.state import TrainState
from eqtrain.step.tally import Report, Tally

_TRAPPED: weakref.WeakKeyDictionary[Any, "Trapped | None"] = weakref.WeakKeyDictionary()


class Caught(Exception):
    """A callback has raised an error. The program's arguments are intact, and its results void."""

    def __init__(self, message: str, results: Any) -> None:
        super().__init__(message)
        self.results = results


class Trapped:
    """A traced program that waits for its results, and raises `Caught` if a callback failed."""

    def __init__(self, traced: Any, original: Jitted) -> None:
        self._errors: list[Exception] = []
        run = jaxprs.jaxpr_as_fun(jaxprs.wrap_callbacks(traced.jaxpr, self._noting_errors))
        outputs = traced.out_tree
        self._jitted = original.replaced(lambda *x: outputs.unflatten(run(*jax.tree.leaves(x))))
        self.compile_ahead, self.trace = self._jitted.compile_ahead, original.trace

    def __call__(self, *arguments: Any) -> Any:
        self._errors.clear()
        results = jax.block_until_ready(self._jitted(*arguments))
        own = self._errors[0] if self._errors else None
        # A callback may run in one process only, but all must stop at the same step.
        # Its first paragraph is the message. Equinox adds advice for other kinds of program.
        messages = processes.gather(own and str(own).partition("\n\n")[0])
        if found := [message for message in messages if message is not None]:
            raise Caught(found[0], results) from own
        return results

    def _noting_errors(self, callback: Callable[..., Any], results: Sequence[Any]) -> Any:
        def call(*arguments: Any) -> Any:
            # No callback runs after an error. Equinox's next one would wait for the keyboard.
            if not self._errors:
                try:
                    return callback(*arguments)
                except Exception as error:
                    self._errors.append(error)
            # The results are thrown away. Unlike 0, NaN ends a loop that waits for a value.
            fills = (np.nan if jnp.issubdtype(x.dtype, np.inexact) else 0 for x in results)
            return [np.full(x.shape, y, x.dtype) for x, y in zip(results, fills, strict=True)]

        return call


def as_skipped(state: TrainState, void: Report) -> tuple[TrainState, Report]:
    """The state and the report of a step that was `Caught`, as if it had been non-finite."""
    names = "step", "skipped", "nonfinite", "nonfinite_streak"
    with outside_any_mesh():
        state = dataclasses.replace(state, **{name: getattr(state, name) + 1 for name in names})
    skips = {name for name in void.metrics if "skipped" in name.split("/")}
    metrics = {k: jnp.ones_like(x) if k in skips else x for k, x in void.metrics.items()}
    # No other metric adds to the log, but each keeps its column there.
    logged = {}
    for name, rows in Tally.rows([(void.tally, 1)]):
        first = jax.tree.map(operator.itemgetter(0), rows)
        fill = np.ones_like if name in skips else np.zeros_like
        logged[name] = first if isinstance(rows, Latest) else jax.tree.map(fill, first)
    return state, Report(metrics, Tally.of(logged), {}, {})


def trapped(jitted: Jitted, *arguments: Any) -> Trapped | None:
    """The safe form of `jitted` for such arguments, or `None` if it cannot fail."""
    if jaxprs.is_eager():
        return None
    traced = jitted.trace(*arguments)
    if traced.jaxpr not in _TRAPPED:
        can_fail = jaxprs.has_callbacks(traced.jaxpr)
        _TRAPPED[traced.jaxpr] = Trapped(traced, jitted) if can_fail else None
    return _TRAPPED[traced.jaxpr]
