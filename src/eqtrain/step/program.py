"""A rule, compiled over the flat list of a state's arrays.

Taking a pytree apart costs more than a small model's step, so the loop keeps the list.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.sharding.placement import outside_any_mesh, place, place_batch
from eqtrain.step.recompile import RecompileWatch
from eqtrain.step.rule import Rule
from eqtrain.step.state import TrainState

Arrays: TypeAlias = list[Array]
Metrics: TypeAlias = dict[str, Array]


class Program:
    """The compiled functions for the states of one skeleton and one set of shapes."""

    def __init__(
        self,
        rule: Rule,
        skeleton: trees.Skeleton,
        shardings: list[NamedSharding],
        watch: RecompileWatch,
    ) -> None:
        self.rule = rule
        self.layout = rule.layout
        self.skeleton = skeleton
        self.shardings = shardings
        self.watch = watch
        self.copy = jax.jit(lambda arrays: [jnp.copy(x) for x in arrays], out_shardings=shardings)
        self.latched = functools.cache(self._latched)
        self.fused = functools.cache(self._fused)
        self._step = {donate: self._compile(self._advance, donate) for donate in (False, True)}
        self._gradients = jax.jit(
            lambda arrays, batch: rule.gradients(skeleton.fill(arrays), batch),
            in_shardings=(shardings, self.layout.batch_sharding),
        )

    def step(self, arrays: Arrays, batch: Batch, *, donate: bool) -> tuple[Arrays, Metrics]:
        """One step on arrays from anywhere, a caller's `jit` included."""
        if _traced(arrays, batch):
            specs = [sharding.spec for sharding in self.shardings], PartitionSpec()
            return self._under_trace(self._step[False], arrays, batch, specs)
        with outside_any_mesh():
            batch = self.place_batch(batch)
            return self._step[donate](self.place(arrays, donate=donate), batch)

    def gradients(self, arrays: Arrays, batch: Batch) -> PyTree:
        if _traced(arrays, batch):
            return self._under_trace(self._gradients, arrays, batch, PartitionSpec())
        with outside_any_mesh():
            return self._gradients(self.place(arrays), self.place_batch(batch))

    def lower(self, arrays: Arrays, batch: Batch, *, donate: bool) -> jax.stages.Lowered:
        with outside_any_mesh():
            return self._step[donate].lower(self.place(arrays), self.place_batch(batch))

    def place(self, arrays: Arrays, *, donate: bool = False) -> Arrays:
        """`arrays` under the layout; with `donate`, in buffers that are safe to give away."""
        if [getattr(array, "sharding", None) for array in arrays] != self.shardings:
            arrays = list(map(place, arrays, self.shardings))
            # What was moved may still share memory with arrays that the caller keeps.
            return self.copy(arrays) if donate else arrays
        # Donating one buffer twice is an error, and on several devices a crash.
        aliased = donate and len(set(map(id, arrays))) < len(arrays)
        return self.copy(arrays) if aliased else arrays

    def place_batch(self, batch: Batch) -> Batch:
        self.rule.require_batch_size(trees.leading_size(batch))
        return place_batch(batch, self.layout.batch_sharding)

    def _advance(self, arrays: Arrays, batch: Batch) -> tuple[Arrays, Metrics]:
        state, metrics = self.rule.advance(self._enter(arrays, batch), batch)
        return trees.split(state)[0], metrics

    def _latched(self, limit: int | None) -> Callable[..., tuple[Arrays, tuple[Metrics, Array]]]:
        """The loop's step. It donates, takes placed arrays, and also says whether it has halted."""
        return self._compile(self._latching(limit), donate=True)

    def _fused(self, limit: int | None) -> Callable[..., tuple[Arrays, tuple[Any, ...]]]:
        """The same for the first `count` of a list of batches, with every step's metrics as rows.

        One loop of a dynamic length gives the same bits wherever the calls begin and end.
        """
        one_step = jax.jit(self._latching(limit))

        def train_steps(arrays: Arrays, batches: list[Batch], count: Array) -> tuple[Arrays, Any]:
            stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)

            def advance(n: Array, carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
                arrays, outputs = one_step(carry[0], jax.tree.map(lambda x: x[n], stacked))
                return arrays, jax.tree.map(lambda rows, x: rows.at[n].set(x), carry[1], outputs)

            shapes = one_step.eval_shape(arrays, batches[0])[1]
            if "retry" in shapes[0]:
                raise InputError("Steps with a Demand are waited for one by one. Set fuse to 1.")
            blank = jax.tree.map(lambda x: jnp.zeros((len(batches), *x.shape), x.dtype), shapes)
            arrays, rows = jax.lax.fori_loop(0, count, advance, (arrays, blank))
            return arrays, (*jax.tree.map(lambda x: x[count - 1], rows), rows[0])

        return self._compile(train_steps, True, self.layout.replicated)

    def _latching(self, limit: int | None) -> Callable[..., tuple[Arrays, tuple[Metrics, Array]]]:
        """After `limit` non-finite steps in a row, nothing changes any more.

        So the steps that are still in flight cannot overwrite the evidence.
        """

        def halted(state: TrainState) -> Bool[Array, ""]:
            return jnp.array(False) if limit is None else state.nonfinite_streak >= limit

        def train_step(arrays: Arrays, batch: Batch) -> tuple[Arrays, tuple[Metrics, Array]]:
            state = self._enter(arrays, batch)
            state, metrics = self.rule.advance(state, batch, halted=halted(state))
            return trees.split(state)[0], (metrics, halted(state))

        return train_step

    def _enter(self, arrays: Arrays, batch: Batch) -> TrainState:
        state = self.skeleton.fill(arrays)
        self.watch.see(state=state, batch=batch)
        return state

    def _compile(self, fn: Callable[..., Any], donate: bool, *more: NamedSharding) -> Any:
        return jax.jit(
            fn,
            in_shardings=(self.shardings, self.layout.batch_sharding, *more),
            out_shardings=(self.shardings, self.layout.replicated),
            donate_argnums=0 if donate else (),
        )

    def _under_trace(self, fn: Any, arrays: Arrays, batch: Batch, out_specs: PyTree) -> Any:
        self.rule.require_batch_size(trees.leading_size(batch))
        if AxisType.Explicit in jax.sharding.get_abstract_mesh().axis_types:
            fn = jax.sharding.auto_axes(fn, out_sharding=out_specs)
        return fn(arrays, batch)


def _traced(arrays: Arrays, batch: Batch) -> bool:
    kinds = set(map(type, arrays + jax.tree.leaves(batch)))
    return any(issubclass(kind, Tracer) for kind in kinds)
