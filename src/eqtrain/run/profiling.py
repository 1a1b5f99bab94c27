"""Recording a profiler trace of a range of steps."""

import contextlib

import jax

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
