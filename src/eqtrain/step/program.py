"""`Program`: a step as the packages above this one see it.

Users call a `Step` on a `TrainState`. Flattening that pytree costs more than a small model's step,
so the training loop holds the state as a flat list of arrays instead. A `Program` has the compiled
functions for such a list, and answers what a run needs to know about its step. Get one from
`eqtrain.step.step.program_for`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.ops.compiler import Jitted
from eqtrain.sharding.placement import outside_any_mesh, place
from eqtrain.step.diagnosis import Stage, nonfinite_leaves
from eqtrain.step.ensemble import Ensemble
from eqtrain.step.fingerprint import fingerprint, fingerprint_output
from eqtrain.step.flattening import Flattening
from eqtrain.step.given_state import require_undonated
from eqtrain.step.precision import half_types
from eqtrain.step.recompile import RecompileWatch
from eqtrain.step.state import TrainState, member
from eqtrain.step.tally import Summary, Tally
from eqtrain.step.transition import Transition

Arrays: TypeAlias = list[Array]
"""The arrays of a `TrainState`, in the order of its leaves. See `Flattening`."""
Metrics: TypeAlias = dict[str, Array]


class StepOutput(NamedTuple):
    """What `Program.advance` returns besides the state. It may not be computed yet."""

    metrics: Metrics
    halted: Bool[Array, ""]
    """Whether too many steps in a row were non-finite. From then on, no step changes the state."""
    unmet: dict[str, Int[Array, ""]]
    """For each `Demand`, its need if that exceeded the capacity, and otherwise 0."""
    tally: Tally | None = None
    """For the log. After fused steps it has a row for each, and `metrics` are those of the last."""


class Program:
    """The compiled functions for all states with one structure and one set of shapes.

    Every method works whatever mesh the caller has set.
    """

    def __init__(
        self,
        transition: Transition,
        flattening: Flattening,
        shardings: list[NamedSharding],
        watch: RecompileWatch,
    ) -> None:
        self.layout = transition.layout
        self.shardings = shardings
        self._transition = transition
        self.flattening = flattening
        self._watch = watch
        self._copy = jax.jit(lambda arrays: [jnp.copy(x) for x in arrays], out_shardings=shardings)
        self._step = {donate: self._jit(self._pure_step, donate=donate) for donate in (False, True)}
        self._gradients = Jitted(
            lambda arrays, batch: transition.gradients(flattening.unflatten(arrays), batch),
            self.layout.platform,
            in_shardings=(shardings, self.layout.batch_sharding),
        )
        self._loop_step = functools.cache(lambda limit: self._jit(self._halting_step(limit)))
        self._loop_steps = functools.cache(self._fused_steps)

    # The state and the batch.

    def unflatten(self, arrays: Iterable[Any]) -> TrainState:
        return self.flattening.unflatten(arrays)

    def flatten(self, state: TrainState) -> Arrays:
        return self.flattening.flatten(state)

    def copy(self, arrays: Arrays) -> Arrays:
        with outside_any_mesh():
            return self._copy(arrays)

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

    def place_batch(self, batch: Batch) -> Batch:
        """Splits a global batch over the devices, or refuses one of an unsuitable size."""
        return self._transition.place_batch(batch)

    # The methods behind those of `Step`. They take arrays from anywhere, even a caller's `jit`.

    def step(
        self, arrays: Arrays, batch: Batch, *, donate: bool, is_placed: bool = False
    ) -> tuple[Arrays, Metrics]:
        if _is_traced(arrays, batch):
            specs = [sharding.spec for sharding in self.shardings], PartitionSpec()
            return self._call_under_trace(self._step[False], arrays, batch, specs)
        if self.layout.mesh.size > 1:  # There, JAX may crash on a deleted array instead of raising.
            require_undonated(arrays)
        with outside_any_mesh():
            batch = self.place_batch(batch)
            try:
                placed = arrays if is_placed else self.place(arrays, donate=donate)
                return self._step[donate](placed, batch)
            except (RuntimeError, ValueError) as error:
                if "deleted" in str(error):  # Looking beforehand would slow down a small step.
                    require_undonated(arrays)
                raise

    def gradients(self, arrays: Arrays, batch: Batch) -> PyTree:
        if _is_traced(arrays, batch):
            return self._call_under_trace(self._gradients, arrays, batch, PartitionSpec())
        with outside_any_mesh():
            return self._gradients(self.place(arrays), self.place_batch(batch))

    def lower(self, arrays: Arrays, batch: Batch, *, donate: bool) -> jax.stages.Lowered:
        with outside_any_mesh():
            return self._step[donate].lower(self.place(arrays), self.place_batch(batch))

    # The methods for a run. They take arrays and batches that are already placed.

    def advance(
        self, arrays: Arrays, batches: list[Batch], *, fuse: int, max_nonfinite: int | None
    ) -> tuple[Arrays, StepOutput]:
        """Takes one step on each of up to `fuse` batches, in one call. It donates `arrays`."""
        with outside_any_mesh():
            if fuse == 1:
                result = self._loop_step(max_nonfinite)(arrays, batches[0])
            else:
                # Unused batches fill the list, so that one compiled program serves every count.
                padded = batches + batches[-1:] * (fuse - len(batches))
                result = self._loop_steps(max_nonfinite)(arrays, padded, np.int32(len(batches)))
        self._watch.end_rehearsal()
        return result

    def infer(
        self,
        task: Literal["measure", "predict"],
        fn: Callable[..., Any] | None,
        arrays: Arrays,
        batch: Batch,
        *,
        start: int,
        ema: bool,
    ) -> PyTree:
        """`Transition.infer`, compiled, on the batch that begins with example `start`."""
        with outside_any_mesh():
            return self._inference(task, _ByIdentity(fn), ema)(arrays, batch, np.int32(start))

    def compile_inference(
        self,
        task: Literal["measure", "predict"],
        fn: Callable[..., Any] | None,
        arrays: Arrays,
        batch: Batch,
        *,
        ema: bool,
    ) -> None:
        """Starts to compile, on a thread, what `infer` will run on a batch like this."""
        with outside_any_mesh():
            self._inference(task, _ByIdentity(fn), ema).compile_ahead(arrays, batch, np.int32(0))

    def diagnose(self, state: TrainState, batch: Batch) -> list[Stage]:
        """Takes a step again, and says which leaves are non-finite at each of its stages.

        An ensemble halts only when all of its members fail, so the first stands for them.
        """
        with outside_any_mesh():
            if isinstance(self._transition, Ensemble):
                return nonfinite_leaves(self._transition.member, member(state, 0), batch)
            return nonfinite_leaves(self._transition, state, batch)

    def summaries(self, names: list[str], *, of_losses: bool) -> list[Summary]:
        """What to add to the metrics that `infer` measured. See `Transition.summaries`."""
        return self._transition.summaries(names, of_losses=of_losses)

    def expect_new_shapes(self) -> None:
        """Lets the next batch differ from the last without a warning about recompiling."""
        self._watch.reset()

    @property
    def trace_count(self) -> int:
        """How often the step has been traced. A call that raises this number has compiled."""
        return self._watch.traces

    @property
    def update_names(self) -> list[str]:
        """The names of the steps that `alternate` joined, or `[""]` for a single one."""
        return list(self._transition.updates)

    @property
    def microbatches(self) -> list[int]:
        """The `accumulate` of each update."""
        return [update.accumulate for update in self._transition.updates.values()]

    def settings(self) -> dict[str, Any]:
        """The options that affect the result, by name. A resumed run must have the same."""
        settings = {
            trees.join(name, option): value
            for name, update in self._transition.updates.items()
            for option, value in update.settings().items()
        }
        order = self._transition.order
        return settings | ({"order": list(order)} if len(order) > 1 else {})

    def loss_fingerprint(
        self, arrays: Sequence[Any], batch: Batch, max_nonfinite: int | None
    ) -> str:
        """A digest of how the step computes its loss from such a batch. It takes shapes.

        This reads the trace that `advance` uses, so the user's loss is traced only once. Two
        digests can be compared if their `fingerprint_context` is the same.
        """
        arrays = list(map(_shape_under, arrays, self.shardings))
        batch = jax.tree.map(lambda x: _shape_under(x, self.layout.batch_sharding), batch)
        with self._watch.rehearsing():
            traced = self.trace_advance(arrays, [batch], fuse=1, max_nonfinite=max_nonfinite)
        places = traced.out_tree.unflatten(range(traced.out_tree.num_leaves))
        return fingerprint_output(traced.jaxpr, places[1].metrics["loss"])

    def fingerprint_context(self, max_nonfinite: int | None) -> str:
        """The settings that change the trace of the loss, though not its value."""
        layout = self.layout
        context = [self.microbatches, layout.fsdp_min_size, layout.rules]
        if len(self.update_names) > 1:  # A later loss depends on the whole of an earlier update.
            context += [layout.batch_shards, max_nonfinite]
        return repr(context)

    def optimizer_fingerprint(self, arrays: Sequence[Any]) -> str:
        """A digest of how gradients become updates, schedules included. It takes shapes."""

        def updates(arrays: Arrays) -> list[PyTree]:
            return self._transition.sample_updates(self.unflatten(arrays))

        with outside_any_mesh():
            return fingerprint(updates, list(arrays))

    def trainable_arrays(self, model: PyTree) -> dict[str, Array]:
        """The arrays of `model` that an optimiser updates, by path."""
        trained = (update.partition(model)[0] for update in self._transition.updates.values())
        return {path: array for params in trained for path, array in trees.named_arrays(params)}

    def trace_advance(
        self, arrays: Sequence[Any], batches: list[Batch], *, fuse: int, max_nonfinite: int | None
    ) -> jax.stages.Traced:
        """What `advance` runs, traced. It takes shapes too, and shares its trace with `advance`."""
        with outside_any_mesh():
            if fuse == 1:
                return self._loop_step(max_nonfinite).trace(arrays, batches[0])
            fused: Any = self._loop_steps(max_nonfinite)
            return fused.trace(arrays, batches[:1] * fuse, np.int32(1))

    @property
    def computes_in_half(self) -> bool:
        """Whether every loss uses a type of 16 bits."""
        return all(half_types(x.loss.precision) for x in self._transition.updates.values())

    # What is compiled.

    def _pure_step(self, arrays: Arrays, batch: Batch) -> tuple[Arrays, Metrics]:
        state = self._traced_state(arrays, batch)
        state, metrics, _, unmet = self._transition.advance(state, batch)
        if unmet:  # A user's own loop learns of overflows from the metrics.
            metrics["retry"] = jnp.stack(list(unmet.values())).any()
            metrics |= {f"retry/{name}": need for name, need in unmet.items()}
        return self.flatten(state), metrics

    def _halting_step(self, limit: int | None) -> Callable[..., tuple[Arrays, StepOutput]]:
        """A step that stops changing the state after `limit` non-finite steps in a row.

        The loop notices that a few steps late. Those steps must not overwrite the state that the
        post-mortem needs. An ensemble goes on for as long as any of its members does.
        """

        def is_halted(state: TrainState) -> Bool[Array, ""]:
            return jnp.array(False) if limit is None else state.nonfinite_streak.min() >= limit

        def train_step(arrays: Arrays, batch: Batch) -> tuple[Arrays, StepOutput]:
            state = self._traced_state(arrays, batch)
            new = self._transition.advance(state, batch, halted=is_halted(state))
            output = StepOutput(new.metrics, is_halted(new.state), new.unmet, new.tally)
            return self.flatten(new.state), output

        return train_step

    def _fused_steps(self, limit: int | None) -> Callable[..., tuple[Arrays, StepOutput]]:
        """`_halting_step` on each of the first `count` batches of a list.

        The loop's length is dynamic. That gives the same bits however the steps are grouped into
        calls, which a resumed run may do differently.
        """
        one_step = jax.jit(self._halting_step(limit))

        def train_steps(arrays: Arrays, batches: list[Batch], count: Array) -> tuple[Arrays, Any]:
            stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)

            def advance(n: Array, carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
                arrays, outputs = carry
                arrays, output = one_step(arrays, jax.tree.map(lambda x: x[n], stacked))
                return arrays, jax.tree.map(lambda rows, x: rows.at[n].set(x), outputs, output)

            _, shapes = one_step.eval_shape(arrays, batches[0])
            if shapes.unmet:
                raise InputError("Steps with a Demand are waited for one by one. Set fuse to 1.")
            blank = jax.tree.map(lambda x: jnp.zeros((len(batches), *x.shape), x.dtype), shapes)
            arrays, outputs = jax.lax.fori_loop(0, count, advance, (arrays, blank))
            last = jax.tree.map(lambda rows: rows[count - 1], outputs)
            return arrays, last._replace(tally=outputs.tally)

        return self._jit(train_steps, self.layout.replicated)

    # One cache serves all programs, so that it bounds how many functions are kept alive.
    @functools.lru_cache(maxsize=32)  # noqa: B019
    def _inference(self, task: Any, function: "_ByIdentity", ema: bool) -> Jitted:
        def infer(arrays: Arrays, batch: Batch, start: Int[Array, ""]) -> PyTree:
            state = self.unflatten(arrays)
            return self._transition.infer(task, function.fn, state, batch, start=start, ema=ema)

        return Jitted(infer, self.layout.platform, out_shardings=self.layout.replicated)

    def _traced_state(self, arrays: Arrays, batch: Batch) -> TrainState:
        state = self.unflatten(arrays)
        self._watch.see(state=state, batch=batch)
        return state

    def _jit(self, fn: Callable[..., Any], *more: NamedSharding, donate: bool = True) -> Any:
        """Compiles `fn(arrays, batch, ...)`. `more` has the shardings of any further arguments."""
        return Jitted(
            fn,
            self.layout.platform,
            in_shardings=(self.shardings, self.layout.batch_sharding, *more),
            out_shardings=(self.shardings, self.layout.replicated),
            donate_argnums=0 if donate else (),
        )

    def _call_under_trace(self, fn: Any, arrays: Arrays, batch: Batch, out_specs: PyTree) -> Any:
        self._transition.require_batch(batch)
        if AxisType.Explicit in jax.sharding.get_abstract_mesh().axis_types:
            fn = jax.sharding.auto_axes(fn, out_sharding=out_specs)
        return fn(arrays, batch)


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """A cache key for any callable, even a module that holds arrays and so has no hash."""

    fn: Callable[..., Any] | None

    def __hash__(self) -> int:
        return hash(type(self.fn))

    def __eq__(self, other: Any) -> bool:
        # A bound method is a new object at each access, but equal to the last.
        return self.fn is other.fn or (inspect.ismethod(self.fn) and self.fn == other.fn)


def _shape_under(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def _is_traced(arrays: Arrays, batch: Batch) -> bool:
    kinds = set(map(type, arrays + jax.tree.leaves(batch)))
    return any(issubclass(kind, Tracer) for kind in kinds)
