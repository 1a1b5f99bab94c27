"""The inner loop: it keeps the state flat, donates it, and stays a few steps ahead."""

import collections
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool

from eqtrain._base.types import Batch
from eqtrain.run.clock import Clock
from eqtrain.run.feed import open_feed
from eqtrain.run.postmortem import NonFiniteError, examine
from eqtrain.run.retry import CapacityError, Retry, enlarge
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.program import Metrics
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step

# Enough to keep a device busy. Without a bound, CPU collectives can deadlock.
_STEPS_IN_FLIGHT = 2


class Taken(NamedTuple):
    """Steps that were sent to the devices in one call, and may still be running."""

    step: int
    """The last of them, to which `metrics` and `halted` belong."""
    batches: list[Batch]
    metrics: Metrics
    halted: Bool[Array, ""]
    rows: Metrics | None = None
    """If steps are fused, the metrics of each, and some unused rows after them."""


class Loop:
    """Takes steps, one per call of `advance`. With `donate`, it owns the memory of `state`.

    `needs` holds what `retry` has been told so far, and is kept up to date.
    """

    def __init__(
        self,
        step: Step,
        state: TrainState,
        batches: Iterable[Batch],
        *,
        donate: bool,
        max_nonfinite: int | None,
        retry: Retry | None,
        needs: dict[str, int],
        fuse: int = 1,
    ) -> None:
        self._max_nonfinite, self._retry, self._needs = max_nonfinite, retry, needs
        self._fuse = fuse
        self._use(retry(dict(needs)) if retry and needs else step, state)
        self.step = int(state.step)
        self.feed = open_feed(batches, self._program, self.step)
        self.clock = Clock()
        with outside_any_mesh():
            self._arrays = self._program.place(self._arrays, donate=donate)
        self._shared = not donate
        self._next: Batch = None
        self._failure: Exception | None = None
        self._in_flight: collections.deque[Taken] = collections.deque()

    def fetch(self) -> bool:
        """Gets the next batch ready, and says whether there is one."""
        if self._failure is not None:
            raise self._failure
        if self._next is None:
            start = time.perf_counter()
            self._next = next(self.feed.batches, None)
            # While the devices still have work, reading costs nothing.
            if not self._in_flight or self._in_flight[-1].halted.is_ready():  # pyright: ignore
                self.clock.seconds["waiting_for_data"] += time.perf_counter() - start
        return self._next is not None

    def advance(self, count: int = 1) -> Taken:
        """Starts a step on the batch that `fetch` got; if steps are fused, up to `count`."""
        batches = self._gather(count)
        if self._fuse > 1:
            spare = batches[-1:] * (self._fuse - len(batches))
            outputs = self._launch(batches + spare, np.int32(len(batches)))
        else:
            outputs = self._launch(batches[0])
            # A step that may ask for a retry is waited for, so that no event is ever taken back.
            while "retry" in outputs[0] and (unmet := _take_unmet(outputs[0])):
                self.enlarge(CapacityError(unmet))
                outputs = self._launch(batches[0])
        self.clock.examples += len(batches) * len(jax.tree.leaves(batches[0])[0])
        self.step += len(batches)
        self._in_flight.append(taken := Taken(self.step, batches, *outputs))
        self.wait(leave=_STEPS_IN_FLIGHT)
        return taken

    def enlarge(self, overflow: CapacityError) -> None:
        """Goes on with a step that has room for what overflowed, or raises `overflow`."""
        self._use(enlarge(self._retry, self._needs, overflow), self.state(keep=False))

    def wait(self, leave: int = 0) -> None:
        """Waits for all but the last `leave` steps, and raises if one of them halted."""
        while len(self._in_flight) > leave:
            taken = self._in_flight.popleft()
            if np.asarray(taken.halted):
                self._in_flight.clear()
                state = self.state()
                back = taken.step - int(state.step)  # The latch has stopped the count.
                batch, indices = taken.batches[-1 - back], self.feed.indices(int(state.step) - 1)
                raise NonFiniteError(examine(self.step_fn, state, batch, indices))

    def state(self, *, keep: bool = True) -> TrainState:
        """The current state. Without `keep`, it is valid only until the next step."""
        self._shared |= keep
        return self._program.skeleton.fill(self._arrays)

    def close(self) -> None:
        self.feed.batches.close()

    def _use(self, step: Step, state: TrainState) -> None:
        self.step_fn, (self._program, self._arrays) = step, step._flatten(state)
        compiled = self._program.fused if self._fuse > 1 else self._program.latched
        self._advance = compiled(self._max_nonfinite)

    def _gather(self, count: int) -> list[Batch]:
        """If a later batch cannot be read, the earlier are still taken, and `fetch` raises."""
        batches, self._next = [self._next], None
        try:
            while len(batches) < count and self.fetch():
                batches.append(self._next)
                self._next = None
        except Exception as error:
            self._failure = error
        return batches

    def _launch(self, *inputs: Any) -> Any:
        traces, start = self._program.watch.traces, time.perf_counter()
        with outside_any_mesh():
            if self._shared:
                self._arrays, self._shared = self._program.copy(self._arrays), False
            self._arrays, outputs = self._advance(self._arrays, *inputs)
        if self._program.watch.traces != traces:
            self.clock.seconds["compiling"] += time.perf_counter() - start
        return outputs


def _take_unmet(metrics: Metrics) -> dict[str, int]:
    """Removes what `metrics` say about retrying, and returns the needs that were not met."""
    own = {name: metrics.pop(name) for name in list(metrics) if name.partition("/")[0] == "retry"}
    if not own.pop("retry").item():
        return {}
    return {name.partition("/")[2]: int(need) for name, need in own.items() if need.item()}
