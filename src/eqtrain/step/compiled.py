"""A step's pure functions under `jit`: shardings, donation, and several steps in one call.

Flattening a `TrainState` costs more than a small model's step. So the compiled functions take a
flat list of arrays, and the training loop holds on to that. No other code sees the list.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.ops.compiler import Jitted
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.placement import outside_any_mesh, place
from eqtrain.step.checks.recompiles import RecompileWatch
from eqtrain.step.definition import Definition
from eqtrain.step.state import TrainState
from eqtrain.step.tally import Report
from eqtrain.step.update import Flag

T = TypeVar("T")
Arrays: TypeAlias = list[Array]

_WHOLE = PartitionSpec()


class Output(NamedTuple):
    """What a call gives the loop beside the state. It may not be computed yet."""

    report: Report
    """After fused steps, its tally has a row for each, and the rest is of the last."""
    halted: Flag
    """Whether too many steps in a row were non-finite. From then on, no step changes the state."""


class Program:
    """The compiled functions for all states with one structure, and the same shapes and shardings.

    `state.ema_model` is a whole model. But where nothing is averaged, its leaves are the very
    arrays of `state.model`. `jit` would return a copy for each, so the flat list has them once.
    """

    def __init__(
        self, definition: Definition, state: TrainState, layout: Layout, watch: RecompileWatch
    ) -> None:
        self.definition, self.layout, self._watch = definition, layout, watch
        self._inner = layout.with_auto_axes()
        self._skeleton = trees.split(state)[1]
        self._originals = _shared_by_ema(definition, state)
        self.specs = self.without_shared(layout.specs(state))
        self.shardings = [NamedSharding(layout.mesh, spec) for spec in self.specs]
        self.copy = Jitted(copies, layout, None, self.specs)
        self.loops_step = functools.cache(self._loops_step)
        self.fused_steps = functools.cache(self._fused_steps)
        self._traced_step = functools.cache(self._traced_once)

    # The flat list.

    def flatten(self, state: TrainState) -> Arrays:
        return self.without_shared(trees.split(state)[0])

    def unflatten(self, arrays: Iterable[Any]) -> TrainState:
        return self._skeleton.fill(self.with_shared(arrays))

    def without_shared(self, items: list[T]) -> list[T]:
        """Of one item for each of the state's arrays, those that belong in the flat list."""
        if not self._originals:
            return items
        return [item for position, item in enumerate(items) if position not in self._originals]

    def with_shared(self, items: Iterable[T]) -> list[T]:
        items = list(items)
        for own, original in self._originals.items():  # The model comes before its EMA.
            items.insert(own, items[original])
        return items

    def is_split_otherwise(self, arrays: Arrays) -> bool:
        if self.layout.mesh.size == 1 or jaxprs.is_tracing():
            return False
        pairs = zip(self.without_shared(arrays), self.shardings, strict=True)
        return any(getattr(array, "sharding", None) not in (own, None) for array, own in pairs)

    def place(self, arrays: Arrays, *, donate: bool = False) -> Arrays:
        """Moves `arrays` to where the layout wants them. With `donate`, they are safe to donate."""
        if [getattr(array, "sharding", None) for array in arrays] != self.shardings:
            with outside_any_mesh():
                arrays = list(map(place, arrays, self.shardings))
            # An array that was moved may still share memory with one that the caller keeps.
            return self.copy(arrays) if donate else arrays
        # Donating one buffer twice is an error, and on several devices a crash.
        is_aliased = donate and len(set(map(id, arrays))) < len(arrays)
        return self.copy(arrays) if is_aliased else arrays

    # What is compiled.

    def _one_step(self, limit: int | None, arrays: Arrays, batch: Batch) -> tuple[Arrays, Output]:
        """A step that stops changing the state after `limit` non-finite steps in a row.

        The loop notices that a few steps late. Those steps must not overwrite the state that the
        post-mortem needs. An ensemble goes on for as long as any of its members does.
        """

        def is_halted(state: TrainState) -> Flag:
            return jnp.array(False) if limit is None else state.nonfinite_streak.min() >= limit

        old = self.unflatten(arrays)
        state, report = self.definition.update(old, batch, is_halted(old), self._inner)
        if report.unmet:  # The batch will run again with more room, so it must leave no trace.
            state = trees.select(_any_unmet(report), old, state)
        return self.flatten(state), Output(report, is_halted(state))

    @functools.cached_property
    def users_step(self) -> Jitted:
        def train_step(
            arrays: Arrays, batch: Batch
        ) -> tuple[Arrays, dict[str, Array], dict[str, Array]]:
            self._watch.see(state=self.unflatten(arrays), batch=batch)
            # Under the caller's own `jit`, nothing has placed the batch.
            specs = self.definition.rows.specs(batch, self._inner)
            shardings = jax.tree.map(lambda spec: NamedSharding(self._inner.mesh, spec), specs)
            batch = jax.lax.with_sharding_constraint(batch, shardings)
            arrays, (report, _) = self._one_step(None, arrays, batch)
            if not report.unmet:
                return arrays, report.metrics, report.wraps
            # A user's own loop learns of overflows from the metrics.
            needs = {f"retry/{name}": need for name, need in report.unmet.items()}
            return arrays, report.metrics | needs | {"retry": _any_unmet(report)}, report.wraps

        specs = (self.specs, None), (self.specs, _WHOLE, _WHOLE)
        return Jitted(train_step, self.layout, *specs, donate=self.definition.donate)

    def _loops_step(self, limit: int | None) -> Jitted:
        """It takes placed arrays, which it donates, and a batch."""
        specs = (self.specs, None), (self.specs, _WHOLE)
        return Jitted(self._traced_step(limit), self.layout, *specs, donate=True)

    def _fused_steps(self, limit: int | None, *, is_serial: bool = False) -> Jitted:
        """It takes those arrays and `fused_arguments`."""
        specs = (self.specs, None, _WHOLE), (self.specs, _WHOLE)
        steps = _fused(self._traced_step(limit))
        return Jitted(steps, self.layout, *specs, donate=True, is_serial=is_serial)

    def _traced_once(self, limit: int | None) -> Any:
        def train_step(arrays: Arrays, batch: Batch) -> tuple[Arrays, Output]:
            return self._one_step(limit, arrays, batch)

        return jax.jit(train_step, inline=True)

    @functools.cached_property
    def gradients(self) -> Jitted:
        def gradients(arrays: Arrays, batch: Batch) -> PyTree:
            return self.definition.gradients(self.unflatten(arrays), batch, self._inner)

        return Jitted(gradients, self.layout, (self.specs, None), None)

    @functools.cached_property
    def diagnose(self) -> Jitted:
        def diagnose(arrays: Arrays, batch: Batch) -> trees.Packed:
            stages = self.definition.diagnose(self.unflatten(arrays), batch, self._inner)
            return trees.Packed.of(stages)

        return Jitted(diagnose, self.layout, (self.specs, None), _WHOLE)

    # One cache serves all programs, so that it bounds how many functions are kept alive.
    @functools.lru_cache(maxsize=32)  # noqa: B019
    def inference(self, task: str, function: "ByIdentity", ema: bool, layout: Layout) -> Jitted:
        def infer(arrays: Arrays, batch: Batch, *span: Array) -> PyTree:
            state, inner = self._skeleton.fill(arrays), layout.with_auto_axes()
            return self.definition.infer(task, function.fn, state, batch, *span, ema, inner)

        return Jitted(infer, layout, None, _WHOLE)


def _fused(one_step: Any) -> Callable[..., tuple[Arrays, Output]]:
    """`one_step` on each of the first `count` batches of a list.

    The loop's length is dynamic. That gives the same bits however the steps are grouped into calls,
    which a resumed run may do differently.
    """

    def train_steps(arrays: Arrays, batches: list[Batch], count: Array) -> tuple[Arrays, Output]:
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)

        def advance(n: Array, carry: tuple[Arrays, Output]) -> tuple[Arrays, Output]:
            arrays, outputs = carry
            arrays, output = one_step(arrays, jax.tree.map(lambda x: x[n], stacked))
            return arrays, jax.tree.map(lambda rows, x: rows.at[n].set(x), outputs, output)

        _, shapes = one_step.eval_shape(arrays, batches[0])
        if shapes.report.unmet:
            raise InputError("Steps with a Demand are waited for one by one. Set fuse to 1.")
        blank = jax.tree.map(lambda x: jnp.zeros((len(batches), *x.shape), x.dtype), shapes)
        arrays, outputs = jax.lax.fori_loop(0, count, advance, (arrays, blank))
        report, halted = jax.tree.map(lambda rows: rows[count - 1], outputs)
        return arrays, Output(report._replace(tally=outputs.report.tally), halted)

    return train_steps


def fused_arguments(batches: list[Batch], most: int) -> tuple[list[Batch], np.int32]:
    # Unused batches fill the list, so that one compiled program serves every count.
    return batches + batches[-1:] * (most - len(batches)), np.int32(len(batches))


def form_of_batch(batch: Batch) -> Any:
    """All about a batch that a compiled function depends on."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, tuple([jax.typeof(leaf) for leaf in leaves])


def _shared_by_ema(definition: Definition, state: TrainState) -> dict[int, int]:
    """For the position of each of the EMA's arrays that is not averaged, that of the model's."""
    averaged = set() if state.ema_model is None else definition.averaged_paths(state.model)
    if not averaged:
        return {}
    parts = [path.partition(".")[0] for path, _ in trees.named_arrays(state)]
    own, original = parts.index("ema_model"), parts.index("model")
    paths = enumerate(path for path, _ in trees.named_arrays(state.model))
    return {own + n: original + n for n, path in paths if path not in averaged}


def copies(arrays: Arrays) -> Arrays:
    return list(map(jnp.copy, arrays))


def _any_unmet(report: Report) -> Flag:
    return jnp.stack(list(report.unmet.values())).any()


@dataclasses.dataclass(frozen=True)
class ByIdentity:
    """A cache key for any callable, even a module that holds arrays and so has no hash."""

    fn: Callable[..., Any] | None

    def __hash__(self) -> int:
        return hash(type(self.fn))

    def __eq__(self, other: Any) -> bool:
        # A bound method is a new object at each access, but equal to the last.
        return self.fn is other.fn or (inspect.ismethod(self.fn) and self.fn == other.fn)
