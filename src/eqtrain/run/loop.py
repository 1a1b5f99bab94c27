"""The way of a batch to the devices, for both `train` and `fit`.

The `Feed` reads a batch and places it. The `Loop` sends it to the compiled step, together with the
state, which it holds as a flat list of arrays and donates. It does not wait for a step to finish
before it sends the next, so the devices never wait for Python.
"""

import collections
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from eqtrain._base import jaxprs, trees
from eqtrain._base.types import Batch
from eqtrain.data.loader import Loader
from eqtrain.run import fusing
from eqtrain.run.clock import Clock
from eqtrain.run.phases import Stage, stage_at
from eqtrain.run.postmortem import NonFiniteError, StepError, diagnose, examine
from eqtrain.run.replacement import conformed, require_same_step
from eqtrain.run.resume.position import Position, ResumableIterator
from eqtrain.run.retry import CapacityError, enlarge
from eqtrain.step.checks.flops import count_flops
from eqtrain.step.checks.recompiles import RecompileWatch
from eqtrain.step.compiled import Arrays, Output, form_of_batch, fused_arguments
from eqtrain.step.hyperparams import is_hyperparam
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step
from eqtrain.step.tally import Tally
from eqtrain.step.traps import Caught, as_skipped, trapped

# Enough to keep a device busy. Without a bound, CPU collectives can deadlock.
_CALLS_IN_FLIGHT = 2


class Taken(NamedTuple):
    """A step that was sent to the devices, or the last of several that were fused."""

    step: int
    batch: Batch
    metrics: dict[str, Array]
    wraps: dict[str, Array]
    """See `Report`."""


class _Call(NamedTuple):
    last_step: int
    batches: list[Batch]
    output: Output


class _Compiled(NamedTuple):
    """The step for batches of one form."""

    run: Callable[..., tuple[Arrays, Output]]
    can_fail: bool
    """Whether it has a callback that may raise an error while it runs."""
    examples: int
    flops: int
    fuse: int


class Loop:
    """Takes steps on the batches of its `feed`.

    Args:
        stages: The steps to take, and their batches.
        state: Where to start. It is of the stage that took its last step.
        feed: The batches from there on.
        donate: Whether the loop may reuse the memory of `state`.
        max_nonfinite: After so many non-finite steps in a row, `wait` raises a `NonFiniteError`.
        skip_errors: Whether a step that raises an error while it runs counts as a non-finite one.
        needs: What `retry` has been told so far. The loop keeps this dict up to date.
        fuse: The most steps in one call, or `None` for as many as suit each step.
        counts_flops: Whether the `clock` is to know the steps' floating-point operations.

    Attributes:
        stage: The stage that took the latest step.
        step: Its step, which `retry` may have replaced.
        steps_taken: The `step` of the current state, known without waiting for the devices.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        state: TrainState,
        feed: "Feed",
        *,
        donate: bool,
        max_nonfinite: int | None,
        skip_errors: bool,
        needs: dict[str, int],
        fuse: int | None = 1,
        counts_flops: bool = False,
    ) -> None:
        self.feed, self.clock, self.steps_taken = feed, Clock(), int(state.step)
        self._stages, self._needs, self._counts_flops = stages, needs, counts_flops
        self._max_nonfinite, self._skip_errors = max_nonfinite, skip_errors
        self._fuse, self._count, self._pace = fuse, 1, fusing.Pace()
        self.stage = stage_at(stages, self.steps_taken)
        arrays = self._use(self._step_of(self.stage), state)
        self._arrays = self._program.place(arrays, donate=donate)
        # While someone else holds the arrays, they are copied before they are donated.
        self._is_shared = not donate
        self._unreplaced: Arrays | None = None
        self._in_flight: collections.deque[_Call] = collections.deque()

    def prefetch(self, count: int = 1) -> bool:
        """Gets the batches for up to `count` steps ready, and says whether there are any."""
        start, known = time.perf_counter(), self._compiled.get(None)
        count = min(count, self._fuse or min(known.fuse if known else 1, self._pace.steps))
        has_batches, self._count = self.feed.prefetch(count), count
        # Reading costs no time for as long as the devices still have work.
        if not self._in_flight or self._in_flight[-1].output.halted.is_ready():  # pyright: ignore
            self.clock.seconds["waiting_for_data"] += time.perf_counter() - start
        return has_batches

    def advance(self) -> tuple[Taken, Tally]:
        """Sends the devices one step for each batch that `prefetch` got."""
        if (stage := stage_at(self._stages, self.steps_taken + 1)) is not self.stage:
            self._enter(stage)
        compiled, self._unreplaced = self._compiled_for(self.feed.peek()), None
        batches = self.feed.take(min(compiled.fuse, self._count))
        output = self._dispatch(batches)
        # Reading a need waits for the step. That way, no event ever has to be taken back.
        while unmet := {name: int(need) for name, need in output.report.unmet.items() if need}:
            self.enlarge(CapacityError(unmet))
            output = self._dispatch(batches)
        self.steps_taken += len(batches)
        self.feed.note_position()
        self.clock.count(len(batches), compiled.examples, compiled.flops)
        self._in_flight.append(_Call(self.steps_taken, batches, output))
        self.wait(leave=_CALLS_IN_FLIGHT)
        self._pace.count(len(batches))
        report = output.report
        return Taken(self.steps_taken, batches[-1], report.metrics, report.wraps), report.tally

    def wait(self, leave: int = 0) -> None:
        """Waits for all but the last `leave` calls, and raises if a step halted the run."""
        while len(self._in_flight) > leave:
            call = self._in_flight.popleft()
            if np.asarray(call.output.halted):
                self._in_flight.clear()
                state = self.state()
                failed = int(state.step)  # The counter stopped at the step that halted the run.
                batch = call.batches[failed - call.last_step - 1]
                raise NonFiniteError(examine(self.step, state, batch, self.feed.indices(failed)))

    def enlarge(self, overflow: CapacityError) -> None:
        """Goes on with a step that has room for what overflowed, or raises `overflow`."""
        self._use(enlarge(self.stage.retry, self._needs, overflow), self.state(keep=False))

    def _dispatch(self, batches: list[Batch]) -> Output:
        """One call of the compiled step. It replaces the arrays, which it may have used up."""
        compiled, start = self._compiled_for(batches[0]), time.perf_counter()
        single = self._program.loops_step(self._max_nonfinite)
        for batch in batches:
            self.step.compiler.admit(
                self._program, single, self._arrays, batch, is_next=single is compiled.run
            )
        if self._is_shared and not compiled.can_fail:
            self._arrays = self._program.copy(self._arrays)
        arguments = fused_arguments(batches, compiled.fuse) if compiled.fuse > 1 else batches
        try:
            self._arrays, output = compiled.run(self._arrays, *arguments)
        except Caught as caught:
            return self._skip_or_raise(caught, batches[0])
        if self._is_new:
            self.clock.seconds["compiling"] += time.perf_counter() - start
        self._is_shared = self._is_new = False
        return output

    def _compiled_for(self, batch: Batch) -> _Compiled:
        form = None if self.stage.has_one_shape else form_of_batch(batch)
        if form not in self._compiled:
            self._watch.see(batch=batch)
            with self.clock.timing("compiling"):
                self._compiled[form], self._is_new = self._compile(batch), True
        return self._compiled[form]

    def _compile(self, batch: Batch) -> _Compiled:
        single, layout = self._program.loops_step(self._max_nonfinite), self.step.layout
        safe = trapped(single, self._arrays, batch)
        compiled = _Compiled(
            safe or single, bool(safe), self.step.definition.rows.examples(batch), 0, 1
        )
        if jaxprs.is_eager() or not self._counts_flops:
            return compiled
        traced = single.trace(self._arrays, batch)
        compiled = compiled._replace(flops=count_flops(traced.jaxpr, layout.platform))
        # Of fused steps that fail, nobody could tell which one did.
        if safe or not self.stage.has_one_shape:
            return compiled
        fuse = self._fuse or fusing.usual_fuse(traced, self._arrays, batch, layout)
        is_serial = self._fuse is None and 0 < compiled.flops <= fusing.SERIAL_FLOPS
        fused = self._program.fused_steps(self._max_nonfinite, is_serial=is_serial)
        return compiled._replace(run=fused, fuse=fuse) if fuse > 1 else compiled

    def _skip_or_raise(self, caught: Caught, batch: Batch) -> Output:
        self.wait()  # The step before may have halted the run.
        state, limit = self.state(), self._max_nonfinite
        is_last_straw = limit is not None and np.asarray(state.nonfinite_streak).min() + 1 >= limit
        if is_last_straw or not self._skip_errors:
            indices = self.feed.indices(self.steps_taken + 1)
            report = diagnose(self.step, state, batch, indices, str(caught))
            error = StepError(report)
            if self._skip_errors:
                error.add_note(f"This was the last of {limit} steps in a row that failed.")
            raise error from caught.__cause__
        state, report = as_skipped(state, caught.results[1].report)
        self._arrays = self._program.place(self._program.flatten(state))
        return Output(report, jnp.array(False))

    def _enter(self, stage: Stage) -> None:
        self.wait()  # A post-mortem needs the step that failed.
        step, state = self.step, self.state(keep=False)
        if stage.step is not self.stage.step:
            with self.clock.timing("compiling"):
                step = self._step_of(stage)
                state, self._is_shared = (
                    step.adopt(state, restart_schedule=stage.restart_schedule),
                    False,
                )
        self._arrays, self.stage = self._use(step, state), stage

    def _use(self, step: Step, state: TrainState) -> Arrays:
        """Takes the next steps with `step`, and returns `state` as the list that it takes."""
        self.step = step
        self._program, arrays = step.compiler.program_for(state)
        self._watch = RecompileWatch(step.definition.lengths)
        self._compiled: dict[Any, _Compiled] = {}
        return arrays

    def _step_of(self, stage: Stage) -> Step:
        return stage.retry(dict(self._needs)) if stage.retry and self._needs else stage.step

    # The state, as validation, callbacks and checkpoints see it.

    def state(self, *, keep: bool = True) -> TrainState:
        """The current state. Without `keep`, it is valid only until the next step."""
        self._is_shared |= keep
        return self._program.unflatten(self._arrays)

    def replace(self, state: TrainState) -> None:
        """Goes on from `state`, which must have the structure of the current one."""
        current = self.state(keep=False)
        state = conformed(state, current)
        if state.step is not current.step:
            self.wait()  # If a step has halted the run, the count has stopped too.
            require_same_step(state, self.steps_taken)
        self._unreplaced = self._unreplaced or self._arrays
        self._arrays, self._is_shared = self._program.place(self._program.flatten(state)), True

    def undo_replacements(self) -> None:
        """Goes back to the state that the latest step made."""
        self._arrays, self._unreplaced = self._unreplaced or self._arrays, None

    @property
    def replaced_parts(self) -> set[str]:
        """The fields of the state, such as `"model"`, that were replaced since the latest step.

        The optimiser's hyperparameters count as `"settings"`.
        """
        if self._unreplaced is None:
            return set()
        before = trees.split(self._program.unflatten(self._unreplaced))[0]
        pairs = zip(trees.named_arrays(self.state(keep=False)), before, strict=True)
        paths = [path for (path, new), old in pairs if new is not old]
        return {
            "settings" if is_hyperparam(x, or_schedule=True) else x.partition(".")[0] for x in paths
        }


class Feed:
    """Reads batches ahead of the steps that take them, and places them on the devices.

    Attributes:
        error: What went wrong while reading. It is kept and not raised, so that the caller can
            finish the steps before the unreadable batch, and save them.
        positions: If it `keeps_positions`, where an iterable stood before the batch of the latest
            step, and after it. A `Loader` needs none, since the step decides its batch.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        steps_taken: int,
        mesh: Mesh | None = None,
        *,
        keeps_positions: bool = False,
    ) -> None:
        self.error: Exception | None = None
        self.positions = Position(), Position()
        self._stages, self._steps_read, self._keeps_positions = stages, steps_taken, keeps_positions
        self._mesh = mesh
        self._ready: list[Batch] = []
        self._iterator: ResumableIterator | None = None
        self._stage: Stage | None = None
        self._open(stage_at(stages, steps_taken + 1))
        self.note_position()

    def prefetch(self, count: int = 1) -> bool:
        """Gets up to `count` batches ready, and says whether at least one is."""
        try:
            while len(self._ready) < count and self.error is None:
                self._open(stage_at(self._stages, self._steps_read + 1))
                self._ready.append(next(self._stream))
                self._steps_read += 1
        except StopIteration:
            pass
        except Exception as error:
            self.error = error
        return bool(self._ready)

    def peek(self) -> Batch:
        return self._ready[0]

    def take(self, count: int) -> list[Batch]:
        """Hands over up to `count` of the batches that are ready."""
        batches, self._ready = self._ready[:count], self._ready[count:]
        return batches

    @property
    def reads_early(self) -> bool:
        """Whether the next batch is settled already. A generator's may depend on the callbacks."""
        batches = stage_at(self._stages, self._steps_read + 1).batches
        return batches is None or isinstance(batches, Loader | Sequence)

    def epoch(self, step: int) -> int:
        """The epoch of the batch that led to `step`. An iterable has only epoch 0."""
        loader = stage_at(self._stages, step).batches
        return max(step - 1, 0) // loader.steps_per_epoch if isinstance(loader, Loader) else 0

    def indices(self, step: int) -> Int[np.ndarray, " batch"] | None:
        """The examples of the batch that led to `step`, if they are known."""
        loader = stage_at(self._stages, step).batches
        return loader.indices(step - 1) if isinstance(loader, Loader) else None

    def seek(self, positions: Sequence[str | None], *, accept: bool) -> bool:
        """Starts from the positions that a checkpoint holds, and says whether that was possible."""
        assert self._stage is not None
        # When new batches begin, the stored positions are those of the old ones.
        begins = 0 < self._steps_read == self._stage.batches_start
        is_there = self._iterator is None or begins or self._iterator.seek(positions, accept=accept)
        self.note_position()
        return is_there

    def reread(self, *, is_possible: bool) -> Batch:
        """The batch after the position that `seek` went to, or else `None` in its place."""
        if is_possible and self.prefetch():
            self.note_position()
            return self.take(1)[0]
        self._steps_read += 1
        return None

    def close(self) -> None:
        self._stream.close()

    def note_position(self) -> None:
        """Call this once a step has been taken, and before the next batch is read."""
        if self._keeps_positions:
            now = Position() if self._iterator is None else self._iterator.position()
            self.positions = self.positions[1], now

    def _open(self, stage: Stage) -> None:
        previous, self._stage = self._stage, stage
        if stage is previous:
            return
        if previous is not None:
            self.close()
        if isinstance(stage.batches, Loader):
            self._iterator = None
            self._stream = stage.batches.stream(
                stage.step.layout, self._steps_read, place=stage.step.definition.place_batch
            )
        elif stage.batches is None:
            self._iterator = None
            self._stream = _placed(itertools.repeat(None), stage.step)
        else:
            # A phase that changes only the step goes on with the same pass over the iterable.
            if previous is None or previous.batches_start != stage.batches_start:
                self._iterator = ResumableIterator(
                    stage.batches, self._mesh, is_stored=self._keeps_positions
                )
            self._stream = _placed(self._iterator or (), stage.step)


def _placed(batches: Iterable[Batch], step: Step) -> Generator[Batch, None, None]:
    for batch in batches:
        yield step.definition.place_batch(batch)
