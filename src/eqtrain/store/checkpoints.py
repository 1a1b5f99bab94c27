"""Checkpoints: the whole state of a run, written atomically and in the background."""

import contextlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeAlias
from urllib.parse import quote

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array

from eqtrain._base import files, trees
from eqtrain._base.errors import EqtrainError, InputError, abridge, warn
from eqtrain._base.matching import by_path, manifest, require_same_arrays
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.sharding import processes
from eqtrain.sharding.layout import data_parallel
from eqtrain.step.state import TrainState
from eqtrain.store import checksum
from eqtrain.store.folder import RunFolder

FORMAT = 1

Record: TypeAlias = dict[str, Any]
"""JSON data that is saved with a state, in the same atomic write."""


class DamagedCheckpointError(EqtrainError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause}.")


@typechecked
def load_state(
    run_dir: PathLike, like: TrainState, *, step: int | Literal["last", "best"] = "last"
) -> TrainState:
    """A checkpoint of a run, on the devices of `like`, whichever devices it was saved from."""
    folder = RunFolder(run_dir)
    folder.require_known_format()
    steps = folder.checkpoint_steps()
    if not steps:
        raise InputError(f"{folder} holds no checkpoints. Give the `run_dir` of a call of `fit`.")
    if step == "last":
        return restore_newest(folder, like)[0]
    number = _best_step(folder) if step == "best" else step
    if number not in steps:
        raise InputError(f"{folder} has no checkpoint for {step!r}, only for {abridge(steps)}.")
    return _restore(folder, number, _read_record(folder, number), like)


def restore_newest(
    folder: RunFolder, like: TrainState, check: Callable[[Record], None] = lambda record: None
) -> tuple[TrainState, Record]:
    """The newest undamaged checkpoint. `check` sees its record before any array is read."""
    problems = []
    for step in reversed(folder.checkpoint_steps()):
        try:
            record = _read_record(folder, step)
            check(record)
            state = _restore(folder, step, record, like)
        except DamagedCheckpointError as error:
            problems.append(str(error))
            continue
        if problems:
            warn(f"{' '.join(problems)} Falling back to step {step}.")
        return state, record
    raise InputError(
        f"{folder.checkpoints} holds no checkpoint that can be read. {' '.join(problems)}"
    )


class CheckpointWriter:
    """Saves checkpoints in the background, one at a time. Leaving it waits for the last."""

    def __init__(self, folder: RunFolder) -> None:
        from eqtrain.store import orbax_io

        self._folder = folder
        self._saving: Future[None] | None = None
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(orbax_io.without_tracebacks())
        self._orbax = self._resources.enter_context(contextlib.closing(orbax_io.AsyncWriter()))
        self._thread = self._resources.enter_context(ThreadPoolExecutor(1, "eqtrain-checkpoint"))

    def save(self, state: TrainState, record: Record, then: Callable[[], None]) -> None:
        """Starts to save. Once the checkpoint is complete, the first process calls `then`."""
        self.wait()
        arrays = by_path(trees.named_arrays(state))
        # Orbax rejects arrays without elements. The manifest is enough to restore those.
        stored = {_key(path): trees.to_bits(x) for path, x in arrays.items() if x.size}
        own = {"format": FORMAT, "arrays": manifest(arrays), "checksum": checksum.of_arrays(stored)}
        record = own | record
        record["record_checksum"] = checksum.of_json(record)
        with self._explaining_errors():
            self._orbax.start(self._folder.checkpoint(int(state.step)), stored, record)

        def finish() -> None:
            self._orbax.finish()
            if processes.is_first():
                then()

        self._saving = self._thread.submit(finish)

    def raise_if_failed(self) -> None:
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with self._explaining_errors():
                saving.result()

    def close(self) -> None:
        with self._resources:
            self.wait()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except EqtrainError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise files.storage_error(self._folder.checkpoints, _summary(error)) from error


def _read_record(folder: RunFolder, step: int) -> Record:
    path = folder.checkpoint(step)
    try:
        record = dict(json.loads(folder.checkpoint_record(step).read_bytes()))
        version = record["format"]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise _unreadable(path, error) from error
    files.require_format(path, version, FORMAT)
    if record.pop("record_checksum", None) != checksum.of_json(record):
        raise DamagedCheckpointError(path, "wrong checksum")
    return record


def _restore(folder: RunFolder, step: int, record: Record, like: TrainState) -> TrainState:
    """The state of `step`, with the structure and the shardings of `like`."""
    from eqtrain.store import orbax_io

    path, arrays = folder.checkpoint(step), by_path(trees.named_arrays(like))
    require_same_arrays(path, record["arrays"], manifest(arrays))
    wanted = {_key(name): _stored_form(x) for name, x in arrays.items() if x.size}
    try:
        stored = orbax_io.read_arrays(path, wanted)
    except Exception as error:
        raise _unreadable(path, error) from error
    if checksum.of_arrays(stored) != record["checksum"]:
        raise DamagedCheckpointError(path, "wrong checksum")

    def restored(name: str, like: Any) -> Array:
        if like.size == 0:
            return jnp.zeros(like.shape, like.dtype)
        return trees.from_bits(stored[_key(name)], like)

    return trees.split(like)[1].fill(restored(name, x) for name, x in arrays.items())


def _best_step(folder: RunFolder) -> int | None:
    for step in reversed(folder.checkpoint_steps()):
        with contextlib.suppress(DamagedCheckpointError):
            return _read_record(folder, step)["progress"]["best_step"]
    return None


def _key(path: str) -> str:
    """The name under which Orbax stores the array at `path`. It must not hold a slash."""
    return quote(path, safe="")


def _stored_form(like: Any) -> jax.ShapeDtypeStruct:
    """The shape, type and sharding in which to read the array `like`."""
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        sharding = data_parallel(jax.local_devices()[:1]).replicated
    bits = jax.eval_shape(trees.to_bits, like) if trees.is_key(like) else like
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=sharding)


def _unreadable(path: Path, error: BaseException) -> EqtrainError:
    """Tells damage from trouble with this machine, which must not set a sound checkpoint aside."""
    if isinstance(_root_cause(error), MemoryError | PermissionError | jax.errors.JaxRuntimeError):
        return EqtrainError(
            f"Could not load {path}, for lack of memory or permission: {_summary(error)}"
        )
    return DamagedCheckpointError(path, _summary(error))


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _summary(error: BaseException) -> str:
    """The start of the root cause's message. TensorStore appends pages of details in brackets."""
    return str(_root_cause(error)).partition("\n")[0].partition(" [")[0][:300].rstrip(".")
