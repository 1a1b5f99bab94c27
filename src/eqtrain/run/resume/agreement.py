"""Checking, before the first step, that several processes are about to train the same run.

If they are not, their replicas drift apart in silence, or one waits for ever for the others. A
single process passes each check.
"""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import jax

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge
from eqtrain.run.config import FitConfig
from eqtrain.run.resume.record import Identity
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step
from eqtrain.store import checksum
from eqtrain.store.folder import RunFolder

# These may change between launches, but decide on which steps the processes act together.
_SCHEDULING = """steps log_every eval_every checkpoint_every stop_at eval_at_start patience
    max_nonfinite accept_changes fuse debug partial_weights skip_errors""".split()  # noqa: SIM905
_SECONDS_TO_APPEAR = 3.0


def require_same_run(identities: Sequence[Identity], config: FitConfig, *, validates: bool) -> None:
    """Compares the settings and the optimiser of each stage."""
    if jax.process_count() == 1:
        return
    scheduling: dict[str, Any] = {name: getattr(config, name) for name in _SCHEDULING}
    scheduling |= {
        "has a run_dir": config.run_dir is not None,
        "has valid": validates,
        "phases": [identity.stage.start for identity in identities[1:]],
    }
    for identity in identities:
        settings = identity.facts | identity.entries | identity.arrays | scheduling
        settings["layout"] = repr(identity.stage.step.layout)
        settings["accumulate"] = identity.stage.step.definition.microbatches
        advice = "Give every process the same, and the same data."
        processes.require_same(settings, "settings", advice)
        _require_same_optimizer(identity)


def require_same_state(step: Step, state: TrainState) -> None:
    """Compares the arrays that several processes hold copies of, once they are on the devices."""
    if jax.process_count() == 1:
        return
    shards = {}
    for path, array in trees.named_arrays(step.compiler.place(state)):
        if array.is_fully_replicated:
            shards[path] = trees.to_bits(array).addressable_data(0)
    sums = checksum.of_local_arrays(list(shards.values()))
    processes.require_same(
        {path: f"checksum {total:08x}" for path, total in zip(shards, sums, strict=True)},
        "initial states",
        "Build the model from the same key, or load the same weights, in every process.",
    )


def _require_same_optimizer(identity: Identity) -> None:
    """Compares fingerprints, which means something only under the same library versions."""
    if all(other == identity.environment for other in processes.gather(identity.environment)):
        processes.require_same(
            {"the optimiser's fingerprint": identity.optimizer_digest},
            "optimisers",
            "Give every process the same learning rate and schedule.",
        )


def require_shared(folder: RunFolder) -> None:
    """Has the first process leave a mark in the claimed folder, and the others look for it."""
    if jax.process_count() == 1:
        return
    with contextlib.ExitStack() as stack:
        name = processes.on_first(lambda: stack.enter_context(folder.leaving_mark()))

        def look() -> str | None:
            deadline = time.monotonic() + _SECONDS_TO_APPEAR
            while not folder.has_mark(name):
                if time.monotonic() > deadline:
                    return f"process {jax.process_index()} ({folder})"
                time.sleep(0.1)
            return None

        outsiders = [other for other in processes.together(look) if other]
    if outsiders:
        raise InputError(
            f"The run folder of process 0 is not that of {abridge(outsiders)}. Give all processes "
            "one run_dir, on a file system that they share, or a gs:// or s3:// URL."
        )
