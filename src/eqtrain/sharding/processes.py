"""Several processes that run one program."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import EqtrainError, InputError, StorageError
from eqtrain._base.typecheck import typechecked

T = TypeVar("T")


@typechecked
def init_distributed(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    local_device_ids: int | Sequence[int] | None = None,
    coordinator_bind_address: str | None = None,
    cluster_detection_method: str | None = None,
    initialization_timeout: int = 300,
) -> None:
    """Joins this process to the others of its job. Call it before anything uses a device.

    Without arguments, JAX reads the job from SLURM, Open MPI or a TPU pod. Given the first
    three, nothing is detected, and a coordinator on loopback listens on loopback alone.
    The arguments are those of `jax.distributed.initialize`. For several processes on CPU, this
    turns JAX's compilation cache off, because a repeated job can hang with it.
    """
    if coordinator_address is not None and num_processes is not None and process_id is not None:
        if not 0 <= process_id < num_processes:
            raise InputError(f"process_id must be 0 to {num_processes - 1}, but is {process_id}.")
        cluster_detection_method = cluster_detection_method or "deactivate"
        if coordinator_address.startswith(("127.", "localhost:", "[::1]")):
            coordinator_bind_address = coordinator_bind_address or coordinator_address
    # This service would swallow SIGTERM, which `fit` answers with a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator_address,
            num_processes,
            process_id,
            local_device_ids,
            cluster_detection_method,
            initialization_timeout,
            coordinator_bind_address=coordinator_bind_address,
        )
    except ValueError as error:
        raise InputError(
            f"Could not work out this job's processes ({error}). Outside SLURM, Open MPI and "
            "TPU pods, give the coordinator's address, the number of processes and this one's id."
        ) from error
    # With jax 0.12, CPU processes hang in a collective once the cache is warm.
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)


def is_first() -> bool:
    """Whether this is the process that prints and writes logs."""
    return jax.process_index() == 0


def to_host(tree: PyTree) -> PyTree:
    """`tree` with whole NumPy arrays, and raw data for keys. Every process must call this."""

    def fetch(array: Any) -> np.ndarray:
        array = trees.to_bits(array)
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return trees.map_arrays(fetch, tree)


def gather(value: T) -> list[T]:
    """The JSON-serialisable `value` of each process, in order. Every process must call this."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode(), np.uint8)
    # Padding to a power of two keeps the number of compiled shapes small.
    longest = int(multihost_utils.process_allgather(np.int32(message.size)).max())
    padding = max(256, 1 << longest.bit_length()) - message.size
    padded = np.pad(message, (0, padding), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def together(action: Callable[[], T]) -> list[T]:
    """Runs `action` on every process. If it fails on one, all raise, so that none hangs."""
    try:
        outcome = {"value": action()}
    except EqtrainError as error:
        gather({"error": type(error).__name__, "message": str(error)})
        raise
    outcomes: list[dict[str, Any]] = gather(outcome)
    for failed in (outcome for outcome in outcomes if "error" in outcome):
        kinds = {kind.__name__: kind for kind in (InputError, StorageError)}
        raise kinds.get(failed["error"], EqtrainError)(failed["message"])
    return [outcome["value"] for outcome in outcomes]


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on the first process, and gives all of them its result or its error."""
    return together(lambda: action() if is_first() else None)[0]  # pyright: ignore[reportReturnType]
