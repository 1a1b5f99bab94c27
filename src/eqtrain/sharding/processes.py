"""Several processes that run one program."""

import atexit
import hashlib
import importlib.util
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from eqtrain._base import process, trees
from eqtrain._base.errors import EqtrainError, InputError, StorageError
from eqtrain._base.jaxprs import coordinator
from eqtrain._base.matcher import differences, listing
from eqtrain._base.typecheck import typechecked

T = TypeVar("T")

_MPI_RANKS = [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_RANK")]
_SECONDS_TO_LEAVE = 5.0
_BARRIER_MILLISECONDS = 3_600_000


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
    heartbeat_timeout_seconds: int = 20,
) -> None:
    """Joins this process to the others of its job. Call it before anything uses a device.

    You need it to train on several machines, which all run the same script. The arguments are those
    of `jax.distributed.initialize`. Without any, JAX reads the job from SLURM, Open MPI or a TPU
    pod. If you give the first three, it looks for no such job, and a coordinator with a loopback
    address listens on loopback alone.

    A process that is silent for `heartbeat_timeout_seconds` counts as dead, which ends the others.
    A process that fails with an error exits without waiting for the others. For several processes
    on CPU or GPUs, this also turns JAX's compilation cache off, because a repeated job can hang
    with it.

    >>> et.init_distributed("localhost:12345", num_processes=2, process_id=0)  # doctest: +SKIP
    >>> jax.process_count()  # doctest: +SKIP
    2

    See also: `et.data_parallel`, `et.fsdp`, `et.kit.DistributedConfig`.
    """
    if cluster_detection_method is None and process_id is None and _is_open_mpi_5():
        if coordinator_address := coordinator_address or _address_on_one_machine():
            num_processes, process_id, local_id = (int(os.environ[x]) for x in _MPI_RANKS)
            local_device_ids = local_id if local_device_ids is None else local_device_ids
        elif importlib.util.find_spec("mpi4py"):
            cluster_detection_method = "mpi4py"
        else:
            raise InputError(
                "Open MPI 5 does not say where process 0 runs. Give its address "
                "(--distributed.coordinator HOST:PORT), or install mpi4py."
            )
    if coordinator_address is not None and num_processes is not None and process_id is not None:
        if not 0 <= process_id < num_processes:
            raise InputError(f"process_id must be 0 to {num_processes - 1}, but is {process_id}.")
        cluster_detection_method = cluster_detection_method or "deactivate"
        if coordinator_address.startswith(("127.", "localhost:", "[::1]")):
            coordinator_bind_address = coordinator_bind_address or coordinator_address
    if jax.distributed.is_initialized():
        raise InputError("This process has joined its job already. Call init_distributed once.")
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
            heartbeat_timeout_seconds=heartbeat_timeout_seconds,
            coordinator_bind_address=coordinator_bind_address,
        )
    except ValueError as error:
        raise InputError(
            f"Could not work out this job's processes ({error}). Outside SLURM, Open MPI and "
            "TPU pods, give the coordinator's address, the number of processes and this one's id "
            "(--distributed.coordinator, --distributed.num-processes, --distributed.process-id)."
        ) from error
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise InputError(
            "A device has been used already, so this process can no longer join others. Call "
            "init_distributed, or a TrainConfig's make_layout, first: before making any array, "
            "key, model or layout, also in the modules that you import."
        ) from error
    atexit.register(_leave_promptly_after_an_error)
    # With jax 0.12, CPU processes hang in a collective once the cache is warm. GPU processes share
    # the tuning of kernels, and wait a day for one that has found its program in the cache.
    if jax.process_count() > 1 and jax.default_backend() != "tpu":
        jax.config.update("jax_enable_compilation_cache", False)


def is_under_mpirun() -> bool:
    return all(name in os.environ for name in _MPI_RANKS)


def _is_open_mpi_5() -> bool:
    return is_under_mpirun() and "OMPI_MCA_orte_hnp_uri" not in os.environ


def _address_on_one_machine() -> str | None:
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") != os.environ[_MPI_RANKS[0]]:
        return None
    job = zlib.crc32(os.environb.get(b"PMIX_NAMESPACE", b""))
    return f"127.0.0.1:{61_000 + job % 4000}"  # Above the ports that Linux hands out.


def is_first() -> bool:
    """Whether this is the process that prints and writes logs."""
    return jax.process_index() == 0


def to_host(tree: PyTree) -> PyTree:
    """`tree` with whole NumPy arrays, and raw data for keys. Every process must call this."""
    return trees.map_arrays(lambda array: np.asarray(_addressable(array)), tree)


def to_first_host(tree: PyTree) -> PyTree:
    """`to_host` in the first process. The others must call this too, and get no arrays."""

    def fetch(array: Any) -> np.ndarray | None:
        whole = _addressable(array)
        if is_first():
            return np.asarray(whole)
        jax.block_until_ready(whole)  # So that the devices hold one gathered array at a time.
        return None

    return trees.map_arrays(fetch, tree)


def _addressable(array: Any) -> Any:
    """`array` in a form that this process can read whole."""
    array = trees.to_bits(array)
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return array
    if not isinstance(array.sharding, NamedSharding):
        return multihost_utils.process_allgather(array, tiled=True)
    replicated = NamedSharding(array.sharding.mesh, PartitionSpec())
    return jax.jit(_identity, out_shardings=replicated)(array)


def _identity(array: T) -> T:
    return array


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


def together(action: Callable[[], T], *kinds: type[EqtrainError]) -> list[T]:
    """Runs `action` on every process, and gives each the results of all.

    If it fails on one, all raise, so that none waits for the others. An error keeps its class if
    that is one of `kinds`, an `InputError` or a `StorageError`.
    """
    kinds = (*kinds, InputError, StorageError, EqtrainError)
    try:
        outcome = {"value": action()}
    except Exception as error:
        is_ours = isinstance(error, EqtrainError)
        kind = next((n for n, kind in enumerate(kinds) if isinstance(error, kind)), -1)
        message = str(error) if is_ours else f"Process {jax.process_index()} failed: {error!r}"
        gather({"kind": kind, "message": message})
        raise
    outcomes: list[dict[str, Any]] = gather(outcome)
    for other in outcomes:
        if "kind" in other:
            raise kinds[other["kind"]](other["message"])
    return [other["value"] for other in outcomes]


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on the first process, and gives all of them its result or its error."""
    return together(lambda: action() if is_first() else None)[0]  # pyright: ignore[reportReturnType]


def require_same(values: Mapping[str, Any], what: str, advice: str) -> None:
    """Refuses, in every process, `values` that are not the same in all. They must be JSON data."""
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    digests = gather(digest)
    if len(set(digests)) == 1:
        return
    other = next(index for index, theirs in enumerate(digests) if theirs != digests[0])
    everyones = gather(dict(values) if jax.process_index() in (0, other) else {})
    first, theirs = everyones[0], everyones[other]
    lines = [
        f"{name}: {first.get(name, 'nothing')} in process 0, "
        f"{theirs.get(name, 'nothing')} in process {other}"
        for name in differences(first, theirs)
    ]
    raise InputError(f"The processes have different {what}:{listing(lines)}{advice}")


def barrier(name: str) -> None:
    """Waits for all processes. It uses no device, so any thread may call it. Use each name once."""
    if jax.process_count() > 1:
        coordinator().wait_at_barrier(f"eqtrain/{name}", _BARRIER_MILLISECONDS)


def _leave_promptly_after_an_error() -> None:
    """At its exit, JAX waits five minutes for the other processes, which may be waiting for us."""
    if process.is_failing():
        process.exit_within(_SECONDS_TO_LEAVE)
