"""Checkpoints: the whole state of a run, written atomically and in the background."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array

from eqtrain._base import files, trees
from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.matcher import by_path, differences, manifest, require_same_arrays
from eqtrain._base.paths import as_path
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.optim.lora import require_same_alphas
from eqtrain.sharding import processes
from eqtrain.sharding.layout import data_parallel
from eqtrain.sharding.placement import place
from eqtrain.step.state import TrainState
from eqtrain.store import checksum, migrate
from eqtrain.store.batches import describe_structure, shapes_from
from eqtrain.store.folder import RunFolder
from eqtrain.store.frozen import Reference, read_frozen
from eqtrain.store.migrate import Record
from eqtrain.store.stored_arrays import (
    DamagedCheckpointError,
    damaged,
    explaining_errors,
    orbax_key,
    read_arrays,
    read_or_blame,
    shape_and_type,
    sharding_of,
)
from eqtrain.store.weights import load_weights, save_weights
from eqtrain.store.weights_hdf5 import read_one

FORMAT = 3
_LATECOMERS = "latecomers."


class Restored(NamedTuple):
    state: TrainState
    record: Record
    attachments: list[Array]
    """Arrays that are saved beside the state, such as those of callbacks."""
    damaged_packs: set[str]
    """Those whose arrays had to be taken from elsewhere."""


@typechecked
def save_state(path: PathLike, state: TrainState) -> None:
    """Writes a whole `TrainState` to one file, from which `load_state` reads it.

    Use it in a loop of your own, since `fit` saves by itself. The file is replaced atomically, and
    has the format of `save_weights`. If `path` is a folder, it is `state.h5` in there. With several
    processes, all call this, and the first gathers the state on its host.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.adam(0.1))
    >>> first = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> et.save_state("state.h5", step(first, jnp.linspace(-1, 1, 8))[0])
    >>> int(et.load_state("state.h5", like=first).step)
    1

    See also: `et.load_state`, `et.save_weights`.
    """
    if processes.on_first(lambda: as_path(path).is_dir() and files.is_run(as_path(path))):
        raise InputError(
            f"{path} is the folder of a run, whose checkpoints `load_state` would read instead. "
            "Give the name of a file."
        )
    save_weights(_state_file(path), state)


def _state_file(path: PathLike) -> Path:
    path = as_path(path)
    return path / "state.h5" if processes.on_first(path.is_dir) else path


@typechecked
def load_state(
    run_dir: PathLike, like: TrainState, *, step: int | Literal["last", "best"] = "last"
) -> TrainState:
    """Reads a whole `TrainState`: a checkpoint of a run, or what `save_state` wrote.

    Use it to inspect a run, or to go on from it in a loop of your own. `fit` resumes without it.
    The arrays go to the devices of `like`, whichever devices they were saved from. `run_dir` may be
    a `gs://` or `s3://` URL. With several processes, all call this.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> config = et.FitConfig(50, "runs/saved", checkpoint_every=30, quiet=True)
    >>> result = et.fit(step, state, loader, config)
    >>> int(et.load_state("runs/saved", like=state, step=30).step)
    30

    See also: `et.load_weights`, `et.fit`.
    """
    file = _state_file(run_dir)
    if processes.on_first(lambda: file.is_file() and not files.is_run(as_path(run_dir))):
        only = (
            None if like.latecomers else lambda k, x: None if k.startswith(_LATECOMERS) else (k, x)
        )
        state = load_weights(file, like, rename=only, quiet=True)
        if step not in ("last", int(state.step)):
            raise InputError(f"{file} holds the state of step {state.step}, not of {step!r}.")
        return state
    folder = RunFolder(run_dir)
    folder.require_known_format()
    steps = processes.on_first(folder.checkpoint_steps)
    if not steps:
        raise InputError(
            f"{folder} holds no checkpoints. Give a `run_dir`, or a file from `save_state`."
        )

    def checked_like(_: int, record: Record) -> TrainState:
        facts = record["identity"]["facts"].items()
        stored = {
            k.removeprefix("model."): float(x)
            for k, x in facts
            if k.endswith("lora_alpha") and k.startswith("model.")
        }
        require_same_alphas(folder, stored, like.model)
        return like

    if step == "last":
        return restore_newest(folder, steps, checked_like, like, attachments=False).state
    number = processes.on_first(lambda: best_step_of(folder)) if step == "best" else step
    if number not in steps:
        raise InputError(f"{folder} has no checkpoint for {step!r}, only for {abridge(steps)}.")
    record = _agreed_record(folder, number)
    return _restore(folder, number, record, checked_like(number, record), like)[0]


def restore_newest(
    folder: RunFolder,
    steps: Sequence[int],
    like_at: Callable[[int, Record], TrainState],
    given: TrainState,
    *,
    attachments: bool = True,
    donate: bool = False,
) -> Restored:
    """The newest of these checkpoints that every process can read.

    `like_at` gets its step and its record before any array is read, and says what to read.
    `given` may have copies of its frozen arrays. With `donate`, it is freed to make room.
    """
    problems = []
    for step in reversed(steps):
        try:
            record = _agreed_record(folder, step)
            like = like_at(step, record)
            state, packs = _restore(folder, step, record, like, given, donate=donate)
            attached = _restore_attachments(folder, step, record, like) if attachments else []
        except DamagedCheckpointError as error:
            problems += [] if str(error) in problems else [str(error)]
            continue
        if problems:
            warn(f"{' '.join(problems)} Falling back to step {step}.")
        return Restored(state, record, attached, packs)
    raise InputError(
        f"{folder.checkpoints} holds no checkpoint that can be read. {' '.join(problems)} "
        "Put back a copy of it. Or choose a new run_dir (--run-dir), which init_weights "
        "(--init-weights) can start from this run's weights."
    )


def read_record(folder: RunFolder, step: int) -> Record:
    path = folder.checkpoint(step)

    def read() -> tuple[Record, Any]:
        record = dict(json.loads(folder.checkpoint_record(step).read_bytes()))
        return record, record["format"]

    record, version = read_or_blame(path, read)
    files.require_format(path, version, FORMAT)
    if record.pop("record_checksum", None) != checksum.of_json(record):
        raise damaged(path, "wrong checksum")
    return migrate.checkpoint_record(record)


def best_step_of(folder: RunFolder) -> int | None:
    """The best step so far, according to the newest checkpoint that is sound."""
    for step in reversed(folder.checkpoint_steps()):
        with contextlib.suppress(DamagedCheckpointError):
            return read_record(folder, step)["progress"]["best_step"]
    return None


def amend_record(folder: RunFolder, step: int, changes: Record) -> None:
    """Replaces some entries in the record of a complete checkpoint, atomically."""
    record = _with_checksum(read_record(folder, step) | changes)
    files.replace_text(folder.checkpoint_record(step), json.dumps(record))


def references_in(record: Record) -> dict[str, Reference]:
    """Where the frozen arrays of a checkpoint are, by path."""
    return {path: Reference(*fields) for path, fields in record["frozen"].items()}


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
        frozen: Mapping[str, Reference],
        then: Callable[[], None],
    ) -> None:
        """Starts to save.

        `frozen` says by path which arrays are stored already. Once the checkpoint is complete, the
        first process calls `then`.
        """
        self.wait()
        name = self._folder.checkpoint(int(state.step)).name
        arrays = by_path(trees.named_arrays(state))
        own = {"format": FORMAT, "arrays": manifest(arrays), "frozen": dict(frozen)}
        own["aliases"] = _aliases(arrays)
        stored = {path: trees.to_bits(arrays[path]) for path in _own_paths(arrays, own)}
        own["checksum"] = checksum.of_arrays(stored.values())
        if attachments:
            # An array that each process made for itself is stored as a replicated one.
            replicated = sharding_of(state.step)
            placed = [x if _is_on(x, replicated) else place(x, replicated) for x in attachments]
            stored |= {_attachment_path(number): x for number, x in enumerate(placed)}
            shapes = describe_structure(placed)
            own["attachments"] = {"shapes": shapes, "checksum": checksum.of_arrays(placed)}
        with explaining_errors(self._folder.checkpoints):
            keyed = {orbax_key(path): array for path, array in stored.items()}
            self._orbax.start(name, keyed, _with_checksum(own | record))

        def finish() -> None:
            self._orbax.finish(name)
            if processes.is_first():
                then()

        self._saving = self._thread.submit(finish)

    def raise_if_failed(self) -> None:
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with explaining_errors(self._folder.checkpoints):
                saving.result()

    def close(self) -> None:
        with explaining_errors(self._folder.checkpoints), self._resources:
            self.wait()


def _with_checksum(record: Record) -> Record:
    return record | {"record_checksum": checksum.of_json(record)}


def _agreed_record(folder: RunFolder, step: int) -> Record:
    """The whole record, once every process has read it."""
    records = []
    processes.together(lambda: records.append(read_record(folder, step)), DamagedCheckpointError)
    (record,) = records

    def read_own(paths: Sequence[str]) -> dict[str, Array]:
        everywhere = data_parallel().replicated
        likes = {path: _shape_from(record["arrays"][path], everywhere) for path in paths}
        return read_arrays(folder.checkpoint(step), likes) if likes else {}

    def read_validation(step: int) -> dict[str, Any]:
        if step in folder.checkpoint_steps():
            with contextlib.suppress(DamagedCheckpointError):
                return read_record(folder, step)["progress"]["valid"]
        return {}

    return migrate.record_to_resume_from(
        record, read_own, lambda step: processes.on_first(lambda: read_validation(step))
    )


def _shape_from(description: str, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(*shape_and_type(description), sharding=sharding)


def _restore(
    folder: RunFolder,
    step: int,
    record: Record,
    like: TrainState,
    given: TrainState,
    *,
    donate: bool = False,
) -> tuple[TrainState, set[str]]:
    """The state of `step` in the structure and the shardings of `like`, and its damaged packs."""
    path, arrays = folder.checkpoint(step), by_path(trees.named_arrays(like))
    stored_as = record["arrays"]
    if array_differences(record, manifest(arrays)):
        require_same_arrays(path, stored_as, manifest(arrays))

    def as_stored(name: str) -> Any:
        if name in arrays and trees.describe(arrays[name]) == stored_as[name]:
            return arrays[name]
        return _shape_from(stored_as[name], sharding_of(arrays.get(name, like.step)))

    likes = {name: as_stored(name) for name in {**arrays, **stored_as} if name in stored_as}
    own = {name: likes[name] for name in _own_paths(likes, record)}
    references, at_hand = references_in(record), dict(trees.named_arrays(given))

    def spares(name: str) -> Iterator[Any]:
        if isinstance(own := at_hand.get(name), jax.Array) and not own.is_deleted():
            yield own
        for file in folder.weights.values():
            array = read_one(file, name.removeprefix("model").removeprefix("."))
            if all(processes.gather(array is not None)):
                yield array

    def free(name: str) -> None:
        trees.delete_arrays(at_hand.get(name) if donate else None)

    frozen = {id(at_hand.get(name)) for name in references}
    for name in [name for name, array in at_hand.items() if id(array) not in frozen]:
        free(name)
    stored = _read_checked(path, own, record["checksum"])
    shared, damaged_packs = read_frozen(folder, references, likes, spares, replaced=free)
    stored |= shared

    def restored(name: str, like: Any) -> Array:
        if like.size == 0 or name not in stored_as:
            return place(np.zeros(like.shape, like.dtype), sharding_of(like))
        array = trees.from_bits(stored[record["aliases"].get(name, name)], like)
        return array if array.dtype == like.dtype else array.astype(like.dtype)

    return trees.split(like)[1].fill(restored(k, x) for k, x in arrays.items()), damaged_packs


def array_differences(record: Record, wanted: Mapping[str, str]) -> dict[str, str]:
    """Why a checkpoint cannot be loaded as a state with the `wanted` arrays, by path.

    Either may lack `latecomers`, which only a state that was adopted has.
    """
    stored = {
        k: migrate.as_loaded(record, x, wanted.get(k, x)) for k, x in record["arrays"].items()
    }
    return {k: x for k, x in differences(stored, wanted).items() if not k.startswith(_LATECOMERS)}


def _aliases(arrays: Mapping[str, Array]) -> dict[str, str]:
    """For each array of the EMA that is one of the model's own, the model's path."""
    return {
        path: own
        for path, array in arrays.items()
        if path.partition(".")[0] == "ema_model"
        and arrays.get(own := path.removeprefix("ema_")) is array
    }


def _own_paths(arrays: Mapping[str, Any], record: Record) -> list[str]:
    """The paths of the arrays that are in the checkpoint itself."""
    elsewhere = {*record["frozen"], *record["aliases"]}
    # Orbax rejects arrays without elements. The manifest is enough to restore those.
    return [path for path, array in arrays.items() if array.size and path not in elsewhere]


def _restore_attachments(
    folder: RunFolder, step: int, record: Record, like: TrainState
) -> list[Array]:
    """An attachment is sharded like a weight of its shape, and otherwise replicated."""
    if "attachments" not in record:
        return []
    shardings = {x.shape: sharding_of(x) for x in trees.split(like.model)[0]}
    likes = {
        _attachment_path(number): x.update(sharding=shardings.get(x.shape, sharding_of(like.step)))
        for number, x in enumerate(shapes_from(record["attachments"]["shapes"]))
    }
    total = record["attachments"]["checksum"]
    return list(_read_checked(folder.checkpoint(step), likes, total).values())


def _read_checked(checkpoint: Path, likes: Mapping[str, Any], total: int) -> dict[str, Array]:
    stored = read_arrays(checkpoint, likes)
    if checksum.of_arrays(stored.values()) != total:
        raise damaged(checkpoint, "wrong checksum")
    return stored


def _attachment_path(number: int) -> str:
    return f"attachments.{number}"


def _is_on(array: Array, sharding: NamedSharding) -> bool:
    return array.sharding.device_set == sharding.device_set
