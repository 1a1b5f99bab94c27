"""Recording a profiler trace of a range of steps."""

import contextlib

import jax

from eqtrain._base.errors import warn
from eqtrain.run.loop import Loop
from eqtrain.store.folder import RunFolder


class Profiler(contextlib.ExitStack):
    """Traces the steps from `first` to `last` into the folder. Closing it ends the trace early."""

    def __init__(self, folder: RunFolder, first: int, last: int) -> None:
        super().__init__()
        self._folder, self._first, self._last = folder, first, last

    def before_step(self, loop: Loop) -> None:
        if loop.steps_taken in (self._first - 1, self._last):
            loop.wait()
            self.close()
        if loop.steps_taken == self._first - 1:
            local = self.enter_context(self._folder.local_folder_for(self._folder.tensorboard))
            self.enter_context(jax.profiler.trace(local))


def warn_if_out_of_reach(first: int, steps_taken: int, steps: int | None) -> None:
    """Warns if this launch will not take the step `first`, at which a trace is to start."""
    if first <= steps_taken:
        reason = f"has taken {steps_taken:,} already. Choose later"
    elif steps is not None and first > steps:
        reason = f"ends after step {steps:,}. Choose earlier"
    else:
        return
    warn(
        f"No trace is recorded, since profile (--profile) starts at step {first:,}, "
        f"and the run {reason} steps."
    )
