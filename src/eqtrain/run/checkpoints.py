"""Checkpoints of the whole state, through Orbax: asynchronous, atomic and sharded."""

import contextlib
import functools
import gc
import json
import logging
import re
import shutil
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeAlias
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, UInt32

from eqtrain._base import files, trees
from eqtrain._base.errors import EqtrainError, InputError, abridge, warn
from eqtrain._base.matching import by_path, manifest, require_same_arrays
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.run import folder
from eqtrain.sharding import processes
from eqtrain.sharding.layout import data_parallel
from eqtrain.step.state import TrainState

FORMAT = 1
FOLDER = "checkpoints"
_SECONDS_TO_FAIL = 0.25

Record: TypeAlias = dict[str, Any]
"""JSON data that is saved with a state, in the same atomic write."""


class DamagedCheckpointError(EqtrainError):
    pass


class Checkpoints:
    """The folder `checkpoints` of a run: one subfolder for each saved step."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir.resolve() / FOLDER

    def steps(self) -> list[int]:
        """The complete checkpoints, oldest first. Orbax names one only when it is whole."""
        names = (path.name for path in self.folder.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def record(self, step: int) -> Record:
        path = self.folder / str(step)
        try:
            record = dict(json.loads((path / "record" / "metadata").read_text()))
            version = record["format"]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise _unreadable(path, error) from error
        files.require_format(path, version, FORMAT)
        if record.pop("record_checksum", None) != _crc(record):
            raise DamagedCheckpointError(f"The checkpoint {path} is damaged: wrong checksum.")
        return record

    def restore(self, step: int, like: TrainState) -> TrainState:
        """The state of `step`, with the structure and the shardings of `like`."""
        import orbax.checkpoint as ocp

        path, record = self.folder / str(step), self.record(step)
        arrays = by_path(trees.named_arrays(like))
        require_same_arrays(path, record["arrays"], manifest(arrays))
        wanted = {_name(path): _target(array) for path, array in arrays.items() if array.size}
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        stored, failure = {}, None
        with _hushed():
            try:
                with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
                    items = ocp.args.Composite(
                        state=ocp.args.PyTreeRestore(wanted, restore_args=how)
                    )
                    stored = reader.restore(path, args=items)["state"]
            except Exception as error:
                failure = _unreadable(path, error)
            if failure is not None:
                # The reads that were under way complain when they are collected, so do it here.
                time.sleep(_SECONDS_TO_FAIL)
                gc.collect()
        if failure is not None:
            raise failure
        if _checksum(stored) != record["checksum"]:
            raise DamagedCheckpointError(f"The checkpoint {path} is damaged: wrong checksum.")
        restored = [_restored(stored.get(_name(path)), array) for path, array in arrays.items()]
        return trees.split(like)[1].fill(restored)

    def restore_newest(
        self, like: TrainState, check: Callable[[Record], None] = lambda record: None
    ) -> tuple[TrainState, Record]:
        """The newest undamaged checkpoint. `check` sees its record first, and may refuse."""
        problems = []
        for step in reversed(self.steps()):
            try:
                check(record := self.record(step))
                state = self.restore(step, like)
            except DamagedCheckpointError as error:
                problems.append(str(error))
                continue
            if problems:
                warn(f"{' '.join(problems)} Falling back to step {step}.")
            return state, record
        raise InputError(
            f"{self.folder} holds no checkpoint that can be read. " + " ".join(problems)
        )

    def best_step(self) -> int | None:
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedCheckpointError):
                return self.record(step)["progress"]["best_step"]
        return None

    def tidy(self, after: int) -> None:
        """Removes what a killed run left half done, and sets damaged later steps aside."""
        for path in [*self.folder.glob("*.orbax-checkpoint-tmp*"), *self.folder.glob("*.deleted")]:
            shutil.rmtree(path)
        for step in self.steps():
            if step > after:
                shutil.rmtree(aside := self.folder / f"{step}.damaged", ignore_errors=True)
                (self.folder / str(step)).rename(aside)

    def prune(self, keep_last: int, also: int | None) -> None:
        for step in self.steps()[:-keep_last]:
            if step != also:
                # Renaming is atomic, so no checkpoint is ever listed half deleted.
                shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{step}.deleted"))


class Writer:
    """Saves checkpoints in the background, one at a time. Closing `stack` waits for the last."""

    def __init__(self, checkpoints: Checkpoints, stack: contextlib.ExitStack) -> None:
        import orbax.checkpoint as ocp

        self._folder = checkpoints.folder
        stack.enter_context(_hushed())
        self._orbax = stack.enter_context(ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler()))
        self._thread = stack.enter_context(ThreadPoolExecutor(1, "eqtrain-checkpoint"))
        self._saving: Future[None] | None = None
        stack.callback(self.wait)

    def save(self, state: TrainState, record: Record, then: Callable[[], None]) -> None:
        """Starts to save. Once the checkpoint is whole, the first process calls `then`."""
        import orbax.checkpoint as ocp

        self.wait()
        arrays = by_path(trees.named_arrays(state))
        stored = {_name(path): trees.to_bits(array) for path, array in arrays.items() if array.size}
        record = {
            "format": FORMAT,
            "arrays": manifest(arrays),
            "checksum": _checksum(stored),
            **record,
        }
        record["record_checksum"] = _crc(record)
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(stored), record=ocp.args.JsonSave(record)
        )
        with self._storing():
            self._orbax.save(self._folder / str(int(state.step)), args=items)

        def finish() -> None:
            self._orbax.wait_until_finished()
            if processes.is_first():
                then()

        self._saving = self._thread.submit(finish)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with self._storing():
                saving.result()

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except EqtrainError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise files.storage_error(self._folder, _cause(error)) from error


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """Keeps Orbax from printing tracebacks for an error that it also raises, and we explain."""
    logger, usual_hook = logging.getLogger("absl"), sys.unraisablehook

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    def hook(unraisable: Any) -> None:
        if not re.search("Event loop is closed|TensorStore", str(unraisable.exc_value)):
            usual_hook(unraisable)

    logger.addFilter(has_no_traceback)
    sys.unraisablehook = hook
    try:
        yield
    except Exception:
        time.sleep(2 * _SECONDS_TO_FAIL)  # The writes that were under way have yet to fail too.
        # Those that never began complain whenever they are collected.
        warnings.filterwarnings("ignore", "coroutine 'async_serialize", RuntimeWarning)
        raise
    finally:
        sys.unraisablehook = usual_hook
        logger.removeFilter(has_no_traceback)


@typechecked
def load_state(
    run_dir: PathLike, like: TrainState, *, step: int | Literal["last", "best"] = "last"
) -> TrainState:
    """A checkpoint of a run, on the devices of `like`, whichever devices it was saved from."""
    folder.refuse_newer(Path(run_dir))
    checkpoints = Checkpoints(Path(run_dir))
    if not (steps := checkpoints.steps()):
        raise InputError(f"{run_dir} holds no checkpoints. Give the `run_dir` of a call of `fit`.")
    if step == "last":
        return checkpoints.restore_newest(like)[0]
    number = checkpoints.best_step() if step == "best" else step
    if number not in steps:
        raise InputError(f"{run_dir} has no checkpoint for {step!r}, only for {abridge(steps)}.")
    return checkpoints.restore(number, like)


def _name(path: str) -> str:
    return quote(path, safe="")


def _target(like: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        sharding = data_parallel(jax.local_devices()[:1]).replicated
    bits = jax.eval_shape(trees.to_bits, like) if trees.is_key(like) else like
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=sharding)


def _restored(stored: Array | None, like: Any) -> Array:
    if stored is None:  # Orbax rejects arrays without elements.
        return jnp.zeros(like.shape, like.dtype)
    return trees.from_bits(stored, like)


def _checksum(arrays: dict[str, Array]) -> int:
    return int(processes.to_host(_sum_of_bits(arrays)))


@jax.jit
def _sum_of_bits(arrays: dict[str, Array]) -> UInt32[Array, ""]:
    """Storage does not notice every overwritten byte. This does, on any layout."""

    def words(x: Array) -> Array:
        x = jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(jnp.uint32)
        return jax.lax.bitcast_convert_type(x, np.dtype(f"u{min(x.dtype.itemsize, 4)}"))

    return functools.reduce(jnp.add, (words(x).sum(dtype=jnp.uint32) for x in arrays.values()))


def _crc(record: Record) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _unreadable(path: Path, error: Exception) -> EqtrainError:
    """Trouble with the machine is no damage: falling back would set a sound checkpoint aside."""
    cause = _cause(error)
    exhausted = any(word in cause for word in ("RESOURCE_EXHAUSTED", "PERMISSION_DENIED"))
    if exhausted or isinstance(error, MemoryError | PermissionError):
        return EqtrainError(f"Could not load {path}, for lack of memory or permission: {cause}")
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {cause}")


def _cause(error: Exception) -> str:
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return str(error).partition("\n")[0].partition(" [")[0][:300].rstrip(".")
