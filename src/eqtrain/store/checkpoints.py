"""Checkpoints: the whole state of a run, written atomically and in the background."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote

import jax
import numpy as np
from jax.errors import JaxRuntimeError
from jax.sharding import NamedSharding
from jaxtyping import Array

from eqtrain._base import files, trees
from eqtrain._base.errors import EqtrainError, InputError, StorageError, abridge, warn
from eqtrain._base.matching import by_path, manifest, require_same_arrays
from eqtrain._base.paths import UrlPath, files_below
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.sharding import processes
from eqtrain.sharding.layout import data_parallel
from eqtrain.sharding.placement import place
from eqtrain.step.state import TrainState
from eqtrain.store import checksum
from eqtrain.store.batches import describe_structure, shapes_from
from eqtrain.store.folder import RunFolder

FORMAT = 2

T = TypeVar("T")

Record: TypeAlias = dict[str, Any]
"""JSON data that is saved with a state, in the same atomic write."""


class Restored(NamedTuple):
    state: TrainState
    record: Record
    attachments: list[Array]
    """Arrays that are saved beside the state, such as those of callbacks."""


class DamagedCheckpointError(EqtrainError):
    """The files of a checkpoint can be reached, but are not what was written."""


@typechecked
def load_state(
    run_dir: PathLike, like: TrainState, *, step: int | Literal["last", "best"] = "last"
) -> TrainState:
    """A checkpoint of a run, on the devices of `like`, whichever devices it was saved from.

    `run_dir` may be a `gs://` or `s3://` URL. With several processes, all call this.
    """
    folder = RunFolder(run_dir)
    folder.require_known_format()
    steps = processes.on_first(folder.checkpoint_steps)
    if not steps:
        raise InputError(f"{folder} holds no checkpoints. Give the `run_dir` of a call of `fit`.")
    if step == "last":
        return restore_newest(folder, steps, lambda *_: like, attachments=False).state
    number = processes.on_first(lambda: _best_step(folder, steps)) if step == "best" else step
    if number not in steps:
        raise InputError(f"{folder} has no checkpoint for {step!r}, only for {abridge(steps)}.")
    return _restore(folder, number, _agreed_record(folder, number), like)


def restore_newest(
    folder: RunFolder,
    steps: Sequence[int],
    like_at: Callable[[int, Record], TrainState],
    *,
    attachments: bool = True,
) -> Restored:
    """The newest of these checkpoints that every process can read.

    `like_at` gets its step and its record before any array is read, and says what to read.
    """
    problems = []
    for step in reversed(steps):
        try:
            record = _agreed_record(folder, step)
            like = like_at(step, record)
            state = _restore(folder, step, record, like)
            attached = _restore_attachments(folder, step, record, like) if attachments else []
        except DamagedCheckpointError as error:
            problems.append(str(error))
            continue
        if problems:
            warn(f"{' '.join(problems)} Falling back to step {step}.")
        return Restored(state, record, attached)
    raise InputError(
        f"{folder.checkpoints} holds no checkpoint that can be read. {' '.join(problems)}"
    )


def read_record(folder: RunFolder, step: int) -> Record:
    path = folder.checkpoint(step)

    def read() -> tuple[Record, Any]:
        record = dict(json.loads(folder.checkpoint_record(step).read_bytes()))
        return record, record["format"]

    record, version = _read_or_blame(path, read)
    files.require_format(path, version, FORMAT)
    if record.pop("record_checksum", None) != checksum.of_json(record):
        raise _damaged(path, "wrong checksum")
    return record


def amend_record(folder: RunFolder, step: int, changes: Record) -> None:
    """Replaces some entries in the record of a complete checkpoint, atomically."""
    record = _with_checksum(read_record(folder, step) | changes)
    files.replace_text(folder.checkpoint_record(step), json.dumps(record))


class CheckpointWriter:
    """Saves checkpoints in the background, one at a time. Closing it waits for the last."""

    def __init__(self, folder: RunFolder) -> None:
        from eqtrain.store import orbax_io

        self._folder = folder
        self._saving: Future[None] | None = None
        self._resources = contextlib.ExitStack()
        self._orbax = self._resources.enter_context(orbax_io.open_writer(folder.checkpoints))
        self._thread = self._resources.enter_context(ThreadPoolExecutor(1, "eqtrain-checkpoint"))

    def save(
        self,
        state: TrainState,
        record: Record,
        attachments: Sequence[Array] = (),
        *,
        then: Callable[[int], None],
    ) -> int:
        """Starts to save, and returns the checksum of the state's arrays.

        Once the checkpoint is complete, the first process calls `then` with that checksum.
        """
        self.wait()
        name = self._folder.checkpoint(int(state.step)).name
        arrays = by_path(trees.named_arrays(state))
        # Orbax rejects arrays without elements. The manifest is enough to restore those.
        stored = {_key(path): trees.to_bits(x) for path, x in arrays.items() if x.size}
        total = checksum.of_arrays(stored.values())
        own = {"format": FORMAT, "arrays": manifest(arrays), "checksum": total}
        if attachments:
            # An array that each process made for itself is stored as a replicated one.
            replicated = _sharding_of(state.step)
            placed = [x if _is_on(x, replicated) else place(x, replicated) for x in attachments]
            stored |= {_attachment_key(number): x for number, x in enumerate(placed)}
            shapes = describe_structure(placed)
            own["attachments"] = {"shapes": shapes, "checksum": checksum.of_arrays(placed)}
        with self._explaining_errors():
            self._orbax.start(name, stored, _with_checksum(own | record))

        def finish() -> None:
            self._orbax.finish(name)
            if processes.is_first():
                then(total)

        self._saving = self._thread.submit(finish)
        return total

    def raise_if_failed(self) -> None:
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with self._explaining_errors():
                saving.result()

    def close(self) -> None:
        with self._explaining_errors(), self._resources:
            self.wait()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except EqtrainError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise files.storage_error(self._folder.checkpoints, _summary(error)) from error


def _with_checksum(record: Record) -> Record:
    return record | {"record_checksum": checksum.of_json(record)}


def _agreed_record(folder: RunFolder, step: int) -> Record:
    """The record, once every process has read it."""
    records = []
    processes.together(lambda: records.append(read_record(folder, step)), DamagedCheckpointError)
    return records[0]


def _restore(folder: RunFolder, step: int, record: Record, like: TrainState) -> TrainState:
    """The state of `step`, with the structure and the shardings of `like`."""
    path, arrays = folder.checkpoint(step), by_path(trees.named_arrays(like))
    require_same_arrays(path, record["arrays"], manifest(arrays))
    wanted = {_key(name): _stored_form(x) for name, x in arrays.items() if x.size}
    stored = _read_checked(path, wanted, record["checksum"])

    def restored(name: str, like: Any) -> Array:
        if like.size == 0:
            return place(np.zeros(like.shape, like.dtype), _sharding_of(like))
        return trees.from_bits(stored[_key(name)], like)

    return trees.split(like)[1].fill(restored(name, x) for name, x in arrays.items())


def _restore_attachments(
    folder: RunFolder, step: int, record: Record, like: TrainState
) -> list[Array]:
    """An attachment is sharded like a weight of its shape, and otherwise replicated."""
    if "attachments" not in record:
        return []
    shardings = {x.shape: _sharding_of(x) for x in trees.split(like.model)[0]}
    wanted = {
        _attachment_key(number): x.update(sharding=shardings.get(x.shape, _sharding_of(like.step)))
        for number, x in enumerate(shapes_from(record["attachments"]["shapes"]))
    }
    stored = _read_checked(folder.checkpoint(step), wanted, record["attachments"]["checksum"])
    return [stored[key] for key in wanted]


def _read_checked(
    checkpoint: Path, wanted: Mapping[str, jax.ShapeDtypeStruct], total: int
) -> dict[str, Array]:
    from eqtrain.store import orbax_io

    stored: dict[str, Array] = {}

    def read() -> None:
        stored.update(_read_or_blame(checkpoint, lambda: orbax_io.read_arrays(checkpoint, wanted)))

    processes.together(read, DamagedCheckpointError)
    if checksum.of_arrays(stored.values()) != total:
        raise _damaged(checkpoint, "wrong checksum")
    return stored


def _best_step(folder: RunFolder, steps: Sequence[int]) -> int | None:
    for step in reversed(steps):
        with contextlib.suppress(DamagedCheckpointError):
            return read_record(folder, step)["progress"]["best_step"]
    return None


def _key(path: str) -> str:
    """The name under which Orbax stores the array at `path`. It must not hold a slash."""
    return quote(path, safe="")


def _attachment_key(number: int) -> str:
    return f"attachments.{number}"


def _is_on(array: Array, sharding: NamedSharding) -> bool:
    return array.sharding.device_set == sharding.device_set


def _sharding_of(like: Any) -> NamedSharding:
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return sharding
    return data_parallel(jax.local_devices()[:1]).replicated


def _stored_form(like: Any) -> jax.ShapeDtypeStruct:
    """The shape, type and sharding in which to read the array `like`."""
    bits = jax.eval_shape(trees.to_bits, like) if trees.is_key(like) else like
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=_sharding_of(like))


def _read_or_blame(checkpoint: Path, read: Callable[[], T]) -> T:
    """Calls `read`. If it keeps failing, this blames either the checkpoint or the machine.

    A damaged checkpoint is set aside, which must not happen to a sound one. So an error counts as
    damage only if it comes twice, is no error of the system, and all files can be read as bytes.
    """
    with contextlib.suppress(Exception):
        return read()
    try:
        return read()
    except Exception as error:
        trouble = _root_cause(error)
        is_missing = isinstance(trouble, FileNotFoundError | NotADirectoryError)
        if is_missing or not isinstance(trouble, OSError | MemoryError | JaxRuntimeError):
            trouble = _error_reading_bytes(checkpoint)
        if trouble is None:
            raise _damaged(checkpoint, _summary(error)) from error
        raise StorageError(
            f"Could not load {checkpoint}: {_summary(trouble)}. It may well be sound, so it is "
            "left as it is. Try again, or move it away to resume from the one before."
        ) from error


def _error_reading_bytes(checkpoint: Path) -> OSError | None:
    try:
        for path in files_below(checkpoint):
            with path.open("rb") as file:
                # A bucket stores an object whole, so there its start tells enough.
                while file.read(2**24) and not isinstance(path, UrlPath):
                    pass
    except OSError as error:
        return error
    return None


def _damaged(checkpoint: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {checkpoint} is damaged: {cause}.")


def _root_cause(error: BaseException) -> BaseException:
    is_root = error.__cause__ is None or isinstance(error, StorageError)
    return error if is_root else _root_cause(error.__cause__)  # pyright: ignore[reportArgumentType]


def _summary(error: BaseException) -> str:
    """The start of the root cause's message. TensorStore appends pages of details in brackets."""
    return str(_root_cause(error)).partition("\n")[0].partition(" [")[0][:300].rstrip(".")
