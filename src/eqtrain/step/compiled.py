"""A step's pure functions under `jit`: shardings, donation, and several steps in one call.

Flattening a `TrainState` costs more than a small model's step. So the compiled functions take a
flat list of arrays, and the training loop holds on to that. No other code sees the list.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.jaxprs import Tracer
from eqtrain._base.types import Batch
from eqtrain.ops.compiler import Jitted
from eqtrain.sharding.placement import outside_any_mesh, place
from eqtrain.step.checks.recompiles import RecompileWatch
from eqtrain.step.definition import Definition
from eqtrain.step.given_state import GivenStates, require_undonated
from eqtrain.step.loss import Packed
from eqtrain.step.state import TrainState
from eqtrain.step.tally import Report
from eqtrain.step.update import Flag

T = TypeVar("T")
Arrays: TypeAlias = list[Array]

_MOST_PROGRAMS = 16
_SMALL_STATE = 10_000_000
"""So many numbers are drawn in less time than it takes to optimise the program that draws them."""


class Output(NamedTuple):
    """What a call gives the loop beside the state. It may not be computed yet."""

    report: Report
    """After fused steps, its tally has a row for each, and the rest is of the last."""
    halted: Flag
    """Whether too many steps in a row were non-finite. From then on, no step changes the state."""


class Compiler:
    """Runs a step's functions on any state. It works whatever mesh the caller has set."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._layout = definition, definition.layout
        self._programs: dict[Any, Program] = {}
        self._watch = RecompileWatch(definition.lengths)
        self.accept = GivenStates(definition)

    def program_for(self, state: TrainState) -> tuple["Program", Arrays]:
        """The program for states like this one, and this one as the list that it takes."""
        arrays, form = _form_of(state)
        if (program := self._programs.get(form)) is None:
            # A state with Python numbers always comes this way, since it is never a key.
            state = self.accept(state)
            arrays, form = _form_of(state)
            program = self._programs.get(form) or Program(self._definition, state, self._watch)
            self._programs[form] = program
            if len(self._programs) > _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return program, program.without_shared(arrays)

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        program, arrays = self.program_for(state)
        if _is_traced(arrays, batch):  # Placing and donating are then up to the caller's `jit`.
            specs = [sharding.spec for sharding in program.shardings], PartitionSpec()
            arrays, metrics = self._under_trace(program.step(donate=False), arrays, batch, specs)
            return program.unflatten(arrays), metrics
        donate = self._definition.donate
        if self._layout.mesh.size > 1:  # There, JAX may crash on a deleted array and not raise.
            require_undonated(arrays)
        with outside_any_mesh():
            batch = self._definition.place_batch(batch)
            try:
                placed = program.place(arrays, donate=donate)
                arrays, metrics = program.step(donate=donate)(placed, batch)
            except (RuntimeError, ValueError):
                require_undonated(arrays)  # Looking beforehand would slow down a small step.
                raise
        return program.unflatten(arrays), metrics

    def gradients(self, state: TrainState, batch: Batch) -> PyTree:
        program, arrays = self.program_for(self.accept(state))
        if _is_traced(arrays, batch):
            return self._under_trace(program.gradients, arrays, batch, PartitionSpec())
        with outside_any_mesh():
            return program.gradients(program.place(arrays), self._definition.place_batch(batch))

    def lower(self, state: TrainState, batch: Batch) -> jax.stages.Lowered:
        program, arrays = self.program_for(self.accept(state))
        with outside_any_mesh():
            step = program.step(donate=self._definition.donate)
            return step.lower(program.place(arrays), self._definition.place_batch(batch))

    def trace(
        self, state: TrainState, batch: Batch, *, fuse: int, max_nonfinite: int | None
    ) -> jax.stages.Traced:
        """What the loop runs on such a state and such batches. The loop shares this trace."""
        program, arrays = self.program_for(self.outline(state))
        batch = jax.tree.map(lambda x: _shape_under(x, self._layout.batch_sharding), batch)
        return program.trace(arrays, [batch], fuse=fuse, max_nonfinite=max_nonfinite)

    def inference(
        self, task: Literal["measure", "predict"], fn: Any, state: TrainState, *, ema: bool
    ) -> "Inference":
        state = self.accept(state)
        program, _ = self.program_for(state)
        jitted = program.inference(task, _ByIdentity(fn), ema)
        return Inference(jitted, trees.split(self.place(state))[0])

    def place(self, state: TrainState) -> TrainState:
        """`state` where the layout wants it. Its EMA stays whole, as it may be another step's."""
        program, _ = self.program_for(state)
        arrays, skeleton = trees.split(state)
        with outside_any_mesh():
            return skeleton.fill(map(place, arrays, program.with_shared(program.shardings)))

    def outline(self, state: TrainState) -> TrainState:
        """`state` with only the shape, the type and the sharding of each array."""
        program, arrays = self.program_for(state)
        return program.unflatten(map(_shape_under, arrays, program.shardings))

    def create(self, create: Callable[..., TrainState], *arguments: Any) -> TrainState:
        """Runs `create` under `jit`, so that each array is made where it will live.

        Virtual devices hold no arrays. On those, or from shapes, the result has only shapes.
        """
        self._watch.reset()
        arrays, skeleton = trees.split(arguments)

        @jax.jit  # The shapes decide the shardings, so this runs twice, but it is traced once.
        def make(arrays: Arrays) -> Packed:
            return Packed(*trees.split(create(*skeleton.fill(arrays))))

        def flat(arrays: Arrays) -> Arrays:
            # The copies share no buffer, with each other or with the caller: they will be donated.
            return _copies(program.without_shared(make(arrays).arrays))

        with outside_any_mesh():
            made = jax.eval_shape(make, arrays)
            program, shapes = self.program_for(made.skeleton.fill(made.arrays))
            if self._layout.is_virtual or trees.find(arrays, jax.ShapeDtypeStruct):
                return program.unflatten(shapes)
            is_brief = sum(x.size for x in shapes) <= _SMALL_STATE
            options = {"is_brief": is_brief, "out_shardings": program.shardings}
            return program.unflatten(Jitted(flat, self._layout.platform, **options)(arrays))

    def _under_trace(self, fn: Any, arrays: Arrays, batch: Batch, out_specs: PyTree) -> Any:
        self._definition.require_batch(batch)
        if AxisType.Explicit in jax.sharding.get_abstract_mesh().axis_types:
            fn = jax.sharding.auto_axes(fn, out_sharding=out_specs)
        return fn(arrays, batch)


class Program:
    """The compiled functions for all states with one structure and one set of shapes.

    `state.ema_model` is a whole model. But where nothing is averaged, its leaves are the very
    arrays of `state.model`. `jit` would return a copy for each, so the flat list has them once.
    """

    def __init__(self, definition: Definition, state: TrainState, watch: RecompileWatch) -> None:
        self._definition, self._layout, self._watch = definition, definition.layout, watch
        self._skeleton = trees.split(state)[1]
        self._originals = _shared_by_ema(definition, state)
        self.shardings = self.without_shared(self._layout.shardings(state))
        self._copy = jax.jit(_copies, out_shardings=self.shardings)
        self.step = functools.cache(self._users_step)
        self._loops_step = functools.cache(self._steps)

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

    def copy(self, arrays: Arrays) -> Arrays:
        with outside_any_mesh():
            return self._copy(arrays)

    # For the loop, whose arrays and batches are placed already.

    def advance(
        self, arrays: Arrays, batches: list[Batch], *, fuse: int, max_nonfinite: int | None
    ) -> tuple[Arrays, Output]:
        """Takes one step on each of up to `fuse` batches, in one call. It donates `arrays`."""
        with outside_any_mesh():
            return self._loops_step(fuse > 1, max_nonfinite)(arrays, *_arguments(batches, fuse))

    def trace(
        self, arrays: Arrays, batches: list[Batch], *, fuse: int, max_nonfinite: int | None
    ) -> jax.stages.Traced:
        with outside_any_mesh():
            steps = self._loops_step(fuse > 1, max_nonfinite)
            return steps.trace(arrays, *_arguments(batches, fuse))

    # What is compiled.

    def _one_step(self, limit: int | None, arrays: Arrays, batch: Batch) -> tuple[Arrays, Output]:
        """A step that stops changing the state after `limit` non-finite steps in a row.

        The loop notices that a few steps late. Those steps must not overwrite the state that the
        post-mortem needs. An ensemble goes on for as long as any of its members does.
        """

        def is_halted(state: TrainState) -> Flag:
            return jnp.array(False) if limit is None else state.nonfinite_streak.min() >= limit

        old = self.unflatten(arrays)
        state, report = self._definition.update(old, batch, is_halted(old))
        if report.unmet:  # The batch will run again with more room, so it must leave no trace.
            state = trees.select(_any_unmet(report), old, state)
        return self.flatten(state), Output(report, is_halted(state))

    def _users_step(self, *, donate: bool) -> Jitted:
        def train_step(arrays: Arrays, batch: Batch) -> tuple[Arrays, dict[str, Array]]:
            self._watch.see(state=self.unflatten(arrays), batch=batch)
            arrays, (report, _) = self._one_step(None, arrays, batch)
            if not report.unmet:
                return arrays, report.metrics
            # A user's own loop learns of overflows from the metrics.
            needs = {f"retry/{name}": need for name, need in report.unmet.items()}
            return arrays, report.metrics | needs | {"retry": _any_unmet(report)}

        return self._jit(train_step, donate=donate)

    def _steps(self, is_fused: bool, limit: int | None) -> Jitted:
        def train_step(arrays: Arrays, batch: Batch) -> tuple[Arrays, Output]:
            return self._one_step(limit, arrays, batch)

        if is_fused:
            return self._jit(_fused(jax.jit(train_step)), self._layout.replicated)
        return self._jit(train_step)

    @functools.cached_property
    def gradients(self) -> Jitted:
        return Jitted(
            lambda arrays, batch: self._definition.gradients(self.unflatten(arrays), batch),
            self._layout.platform,
            in_shardings=(self.shardings, self._layout.batch_sharding),
        )

    # One cache serves all programs, so that it bounds how many functions are kept alive.
    @functools.lru_cache(maxsize=32)  # noqa: B019
    def inference(self, task: str, function: "_ByIdentity", ema: bool) -> Jitted:
        def infer(arrays: Arrays, batch: Batch, start: Int[Array, ""]) -> PyTree:
            state = self._skeleton.fill(arrays)
            return self._definition.infer(task, function.fn, state, batch, start, ema)

        return Jitted(infer, self._layout.platform, out_shardings=self._layout.replicated)

    def _jit(self, fn: Callable[..., Any], *more: NamedSharding, donate: bool = True) -> Jitted:
        """Compiles `fn(arrays, batch, ...)`. `more` has the shardings of any further arguments."""
        return Jitted(
            fn,
            self._layout.platform,
            in_shardings=(self.shardings, self._layout.batch_sharding, *more),
            out_shardings=(self.shardings, self._layout.replicated),
            donate_argnums=0 if donate else (),
        )


@dataclasses.dataclass(frozen=True)
class Inference:
    """Evaluation or prediction with one state, on the batch that begins with example `start`."""

    _jitted: Jitted
    _arrays: Arrays

    def __call__(self, batch: Batch, start: int) -> PyTree:
        with outside_any_mesh():
            return self._jitted(self._arrays, batch, np.int32(start))

    def compile_ahead(self, batch: Batch) -> None:
        with outside_any_mesh():
            self._jitted.compile_ahead(self._arrays, batch, np.int32(0))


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


def _arguments(batches: list[Batch], fuse: int) -> tuple[Any, ...]:
    if fuse == 1:
        return (batches[0],)
    # Unused batches fill the list, so that one compiled program serves every count.
    return batches + batches[-1:] * (fuse - len(batches)), np.int32(len(batches))


def _form_of(state: TrainState) -> tuple[Arrays, Any]:
    """A state's arrays, and all that its program depends on."""
    arrays, skeleton = trees.split(state)
    # The types decide what is trained, and so which arrays an EMA shares. Reading them takes time.
    has_ema = isinstance(state, TrainState) and state.ema_model is not None
    dtypes = tuple([array.dtype for array in arrays]) if has_ema else None
    return arrays, (skeleton, tuple([array.shape for array in arrays]), dtypes)


def _shared_by_ema(definition: Definition, state: TrainState) -> dict[int, int]:
    """For the position of each of the EMA's arrays that is not averaged, that of the model's."""
    averaged = set() if state.ema_model is None else definition.averaged_paths(state.model)
    if not averaged:
        return {}
    parts = [path.partition(".")[0] for path, _ in trees.named_arrays(state)]
    own, original = parts.index("ema_model"), parts.index("model")
    paths = enumerate(path for path, _ in trees.named_arrays(state.model))
    return {own + n: original + n for n, path in paths if path not in averaged}


def _copies(arrays: Arrays) -> Arrays:
    return list(map(jnp.copy, arrays))


def _any_unmet(report: Report) -> Flag:
    return jnp.stack(list(report.unmet.values())).any()


def _shape_under(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)


def _is_traced(arrays: Arrays, batch: Batch) -> bool:
    kinds = set(map(type, arrays + jax.tree.leaves(batch)))
    return any(issubclass(kind, Tracer) for kind in kinds)


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """A cache key for any callable, even a module that holds arrays and so has no hash."""

    fn: Callable[..., Any] | None

    def __hash__(self) -> int:
        return hash(type(self.fn))

    def __eq__(self, other: Any) -> bool:
        # A bound method is a new object at each access, but equal to the last.
        return self.fn is other.fn or (inspect.ismethod(self.fn) and self.fn == other.fn)
