"""Running a step on whatever state and batch a user has: finding its program, and placing both."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.types import Batch
from eqtrain.ops.compiler import Jitted, can_compile_ahead
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.modes import as_built, in_auto_mode, in_users_mode
from eqtrain.sharding.placement import for_whole_batches, outside_any_mesh, place
from eqtrain.step.checks.recompiles import RecompileWatch
from eqtrain.step.checks.unfit import require_fitting
from eqtrain.step.compiled import (
    Arrays,
    ByIdentity,
    Program,
    copies,
    form_of_batch,
    fused_arguments,
)
from eqtrain.step.coupling import require_uncoupled, stand_in
from eqtrain.step.definition import Definition
from eqtrain.step.given_state import GivenStates, require_undonated
from eqtrain.step.state import TrainState, still_flat, unopened
from eqtrain.step.tally import unwrapped
from eqtrain.step.traps import trapped

T = TypeVar("T")

_WHOLE = PartitionSpec()
_ANY_SPAN = np.int32(0), np.float32(1)
_MOST_PROGRAMS = 32
_SMALL_STATE = 10_000_000
"""So many numbers are drawn in less time than it takes to optimise the program that draws them."""


class Compiler:
    """Runs a step's functions on any state, with a `Program` for each form of state."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._layout = definition, definition.layout
        self._programs: dict[Any, Program] = {}
        self._watch = RecompileWatch(definition.lengths)
        self._is_known_exact = max(definition.microbatches) == 1
        self.accept = GivenStates(definition)

    def program_for(self, state: TrainState) -> tuple[Program, Arrays]:
        """The program for states like this one, and this one as the list that it takes."""
        arrays, form = _form_of(state)
        program = self._programs.get(form)
        # A state with Python numbers always goes the long way, since it is never a key.
        if program is None or program.is_split_otherwise(arrays):
            state = self.accept(state)
            program, arrays = self._program(state, self._layout.keeping(state)), _form_of(state)[0]
        return program, program.without_shared(arrays)

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        flat = still_flat(state)
        is_own = flat is not None and flat[0].definition is self._definition
        program, arrays = flat if flat and is_own else self.program_for(state)
        if self._layout.mesh.size > 1:  # There, JAX may crash on a deleted array and not raise.
            require_undonated(arrays)
        try:
            arguments = self._placed(program, arrays, batch, donate=self._definition.donate)
            self.admit(program, program.users_step, *arguments)
            arrays, metrics, wraps = program.users_step(*arguments)
        except (RuntimeError, ValueError):
            require_undonated(arrays)  # Looking beforehand would slow down a small step.
            raise
        return unopened(program, arrays), unwrapped(metrics, wraps)

    def gradients(self, state: TrainState, batch: Batch) -> PyTree:
        program, arrays = self.program_for(self.accept(state))
        arguments = self._placed(program, arrays, batch)
        self.admit(program, program.gradients, *arguments)
        return program.gradients(*arguments)

    def admit(
        self,
        program: Program,
        jitted: Jitted,
        arrays: Arrays,
        batch: Batch,
        *,
        is_next: bool = True,
    ) -> None:
        """Refuses a placed batch on which `jitted` would give a wrong result.

        If that `is_next` to run, it may be compiled in the meantime.
        """
        require_fitting(batch, jitted, arrays)
        learners = self._definition.learners.values()
        if self._is_known_exact or not any(x.needs_coupling_test for x in learners):
            return
        is_real = not jaxprs.is_tracing()
        if is_real and is_next and can_compile_ahead(self._layout.platform):
            jitted.compile_ahead(arrays, batch)
        with jaxprs.eval_context(), jax.disable_jit(False), jax.debug_nans(False):
            if not is_real:
                arrays = program.place([stand_in(x, is_weight=True) for x in arrays])
                batch = jax.tree.map(lambda x: stand_in(x, is_weight=False), batch)
                batch = self._definition.place_batch(batch)
            require_uncoupled(self._definition, program.layout, program.unflatten(arrays), batch)
        self._is_known_exact = is_real

    def lower(self, state: TrainState, batch: Batch) -> jax.stages.Lowered:
        program, arrays = self.program_for(self.accept(state))
        return program.users_step.lower(*self._placed(program, arrays, batch))

    def diagnose(self, state: TrainState, batch: Batch) -> list[Any]:
        program, arrays = self.program_for(state)
        arguments = self._placed(program, arrays, batch)
        return (trapped(program.diagnose, *arguments) or program.diagnose)(*arguments).unpack()

    def trace(
        self, state: TrainState, batch: Batch, *, fuse: int, max_nonfinite: int | None
    ) -> jax.stages.Traced:
        """What the loop runs on such a state and such batches. The loop shares this trace."""
        program, arrays = self.program_for(self.outline(state))
        specs = self._definition.rows.specs(batch, self._layout)
        shardings = jax.tree.map(lambda spec: NamedSharding(self._layout.mesh, spec), specs)
        batch = jax.tree.map(_shape_under, batch, shardings)
        if fuse > 1:
            return program.fused_steps(max_nonfinite).trace(arrays, *fused_arguments([batch], fuse))
        return program.loops_step(max_nonfinite).trace(arrays, batch)

    def inference(self, task: str, fn: Any, state: TrainState, *, ema: bool) -> "Inference":
        state = self.accept(state)
        options = task, ByIdentity(fn), ema
        return Inference(self.program_for(state)[0], options, trees.split(self.place(state))[0])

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

    def prepare(
        self, build: Callable[..., T], key: PRNGKeyArray
    ) -> tuple[Callable[..., T], Layout]:
        """`build` in the user's mode, and a layout that keeps the shardings which it chooses."""
        inner = self._layout.with_auto_axes()

        @functools.partial(jax.jit, keep_unused=True)  # The key tells the compiler the devices.
        def traced(key: PRNGKeyArray) -> trees.Packed:
            return trees.Packed.of(in_users_mode(inner, build, (key,), lambda: _WHOLE))

        with outside_any_mesh():
            built = as_built(traced, inner, key).unpack()
        model = built[0] if self._definition.is_model_and_state(built) else built
        return lambda key: traced(key).unpack(), self._layout.keeping_arrays_of(model)

    def create(self, layout: Layout, create: Callable[..., TrainState], *arguments: Any) -> Any:
        """Runs `create` under `jit`, so that each array is made where `layout` wants it.

        Virtual devices hold no arrays. On those, or from shapes, the state has only shapes.
        """
        self._watch.reset()
        arrays, skeleton = trees.split(arguments)

        @jax.jit  # The shapes decide the shardings, so this runs twice, but it is traced once.
        def make(arrays: Arrays) -> trees.Packed:
            return trees.Packed.of(create(*skeleton.fill(arrays)))

        def flat(arrays: Arrays) -> Arrays:
            # The copies share no buffer, with each other or with the caller: they will be donated.
            return copies(program.without_shared(make(arrays).arrays))

        with outside_any_mesh():
            made = jax.eval_shape(in_auto_mode(make, layout, _WHOLE), arrays)
        outline = trees.outline(made.unpack())
        program = self._program(outline, layout)
        if layout.is_virtual or trees.find(arrays, jax.ShapeDtypeStruct):
            return program.unflatten(map(_shape_under, program.flatten(outline), program.shardings))
        is_brief = sum(x.size for x in program.flatten(outline)) <= _SMALL_STATE
        return program.unflatten(
            Jitted(flat, layout, None, program.specs, is_brief=is_brief)(arrays)
        )

    def _program(self, state: TrainState, layout: Layout) -> Program:
        _, form = _form_of(state)
        exactly = form, frozenset(layout.kept.items())
        program = self._programs.get(exactly) or Program(
            self._definition, state, layout, self._watch
        )
        # Tracers and bare shapes do not say how they are split. They get the latest of their form.
        self._programs[exactly] = self._programs[form] = program
        for oldest in list(self._programs)[:-_MOST_PROGRAMS]:
            del self._programs[oldest]
        return program

    def _placed(
        self, program: Program, arrays: Arrays, batch: Batch, *, donate: bool = False
    ) -> tuple[Arrays, Batch]:
        if jaxprs.is_tracing():  # Placing and donating are then up to the caller's `jit`.
            self._definition.require_batch(batch)
            return arrays, batch
        batch = self._definition.place_batch(batch)
        return program.place(arrays, donate=donate), batch


class Inference:
    """Evaluation or prediction with one state. See `Update.infer` for the arguments."""

    def __init__(self, program: Program, options: tuple[Any, ...], arrays: Arrays) -> None:
        self._program, self._options, self._arrays = program, options, arrays
        self._runners: dict[Any, tuple[Any, Callable[[Any], Any], Arrays]] = {}

    def __call__(self, batch: Batch, start: int, examples: int) -> PyTree:
        run, relabel, arrays = self._runner(batch)
        require_fitting(batch, run, arrays, *_ANY_SPAN, relabel=relabel)
        return run(arrays, relabel(batch), np.int32(start), np.float32(examples))

    def compile_ahead(self, batch: Batch) -> None:
        run, relabel, arrays = self._runner(batch)
        run.compile_ahead(arrays, relabel(batch), *_ANY_SPAN)

    def _runner(self, batch: Batch) -> tuple[Any, Callable[[Any], Any], Arrays]:
        if (form := form_of_batch(batch)) not in self._runners:
            self._runners[form] = self._new_runner(batch)
        return self._runners[form]

    def _new_runner(self, batch: Batch) -> tuple[Any, Callable[[Any], Any], Arrays]:
        layout = self._program.layout
        if self._program.definition.rows.examples(batch) % layout.batch_shards == 0:
            return self._traced(layout, lambda tree: tree, batch)
        # The devices do not divide these rows. That matters only to a function that splits them
        # itself. Any other keeps its own mesh, to which it may have tied a sharding.
        if not (layout.explicit_axes or jaxprs.is_eager()):
            with contextlib.suppress(ValueError):
                return self._traced(layout, lambda tree: tree, batch)
        return self._traced(*for_whole_batches(layout), batch)

    def _traced(self, layout: Layout, relabel: Callable[[Any], Any], batch: Batch) -> Any:
        jitted, arrays = self._program.inference(*self._options, layout), relabel(self._arrays)
        return trapped(jitted, arrays, relabel(batch), *_ANY_SPAN) or jitted, relabel, arrays


def _form_of(state: TrainState) -> tuple[Arrays, Any]:
    """A state's arrays, and all that its program depends on."""
    arrays, skeleton = trees.split(state)
    # The types decide what is trained, and so which arrays an EMA shares. Reading them takes time.
    has_ema = isinstance(state, TrainState) and state.ema_model is not None
    dtypes = tuple([array.dtype for array in arrays]) if has_ema else None
    return arrays, (skeleton, tuple([array.shape for array in arrays]), dtypes)


def _shape_under(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)
