"""The calls to Orbax, which reads and writes sharded arrays. Importing this takes a second.

Orbax works in place on most disks and on Google Cloud Storage. Two kinds of path need a detour:

- It cannot use S3, so such a checkpoint passes through a local scratch folder.
- It takes parts of some paths for patterns or for URLs, as in `runs/[64, 64]` and `/s3/mount`. It
  reaches those through a link with a plain name, or in a bucket through the scratch folder.
"""

import asyncio
import contextlib
import itertools
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array

from eqtrain._base.paths import UrlPath, children, files_below, rebase
from eqtrain.sharding import processes
from eqtrain.store.storage import COMMIT_MARKER, remove_stale_scratch, scratch_folder

# Each process writes a database of its own. This file belongs to the index that merges them.
_MERGED_INDEX = "manifest.ocdbt"
_RESTORE_BYTES_IN_FLIGHT = 96 * 10**9  # Orbax's default.
_ABANDONED_WRITE_SECONDS = 10
_upload_numbers = itertools.count()


def read_arrays(checkpoint: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    """The `wanted` arrays of a checkpoint, each with the sharding that it has there.

    This changes nothing in the checkpoint, and does not wait for other processes.
    """
    with open_reader(checkpoint) as read:
        return read(wanted)


@contextlib.contextmanager
def open_reader(checkpoint: Path) -> Iterator[Callable[[Mapping[str, Any]], dict[str, Array]]]:
    """Yields a function like `read_arrays`, for several reads that need only one download."""
    with _readable(checkpoint / "state") as state, contextlib.closing(_tree_handler()) as handler:

        def read(wanted: Mapping[str, Any]) -> dict[str, Array]:
            shardings = ocp.checkpoint_utils.construct_restore_args(wanted)
            request = ocp.args.PyTreeRestore(wanted, restore_args=shardings, partial_restore=True)
            return handler.restore(epath.Path(str(state)), args=request)

        yield read


@contextlib.contextmanager
def open_writer(checkpoints: Path) -> Iterator["Writer"]:
    """A writer of checkpoints into the folder `checkpoints`. Every process must open one."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_tracebacks())
        if _is_plain(checkpoints):
            writer = Writer(checkpoints)
        else:
            purpose = f"process{jax.process_index()}"
            scratch = stack.enter_context(scratch_folder(checkpoints, purpose))
            remove_stale_scratch(scratch)
            if isinstance(checkpoints, UrlPath):
                writer = _UploadingWriter(scratch, checkpoints)
            else:
                (scratch / "run").symlink_to(checkpoints.parent)
                writer = Writer(scratch / "run" / checkpoints.name)
        yield stack.enter_context(contextlib.closing(writer))


class Writer:
    """Writes one checkpoint at a time, in the background.

    If the processes do not share `folder`, each writes only its own shards there, as if alone.
    """

    def __init__(self, folder: Path, *, is_shared: bool = True) -> None:
        self._folder = folder
        options = ocp.options.MultiprocessingOptions()
        if not is_shared:
            index = jax.process_index()
            options = ocp.options.MultiprocessingOptions(index, {index}, f"process{index}")
        # Orbax announces a folder that it made in the background to all processes, who would then
        # take their own for made.
        timing = ocp.AsyncOptions(create_directories_asynchronously=is_shared)
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        self._state_handler = _tree_handler(options)
        handlers.add("state", ocp.args.PyTreeSave, self._state_handler)
        record_handler = ocp.JsonCheckpointHandler(multiprocessing_options=options)
        handlers.add("record", ocp.args.JsonSave, record_handler)
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(options, async_options=timing),
            handler_registry=handlers,
        )
        self._checkpointer = ocp.AsyncCheckpointer(
            handler, multiprocessing_options=options, async_options=timing
        )

    def start(self, name: str, arrays: Mapping[str, Array], record: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied to the host. Every process must call this."""
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays), record=ocp.args.JsonSave(record)
        )
        self._checkpointer.save(str(self._folder / name), args=items)

    def finish(self, name: str) -> None:
        """Returns once the checkpoint is complete, or raises the reason why it is not."""
        self._checkpointer.wait_until_finished()

    def close(self) -> None:
        # A checkpointer that raises a failed write here does not close its handlers.
        with contextlib.closing(self._state_handler):
            self._checkpointer.close()


class _UploadingWriter(Writer):
    """Each process writes its shards to a local folder of its own, and then uploads them."""

    def __init__(self, scratch: Path, checkpoints: UrlPath) -> None:
        super().__init__(scratch, is_shared=jax.process_count() == 1)
        self._checkpoints = checkpoints

    def finish(self, name: str) -> None:
        super().finish(name)
        local, remote = self._folder / name, self._checkpoints / name
        own_shards = local / "state" / f"ocdbt.process_{jax.process_index()}"
        # All other files are the same in every process.
        for path in files_below(local if processes.is_first() else own_shards):
            if path != local / COMMIT_MARKER:
                UrlPath(rebase(path, local, remote)).upload(path)
        processes.barrier(f"upload{next(_upload_numbers)}")
        # The marker makes the checkpoint count, so it waits until all shards have arrived.
        if processes.is_first():
            (remote / COMMIT_MARKER).write_bytes(b"")
        shutil.rmtree(local)


@contextlib.contextmanager
def _readable(state: Path) -> Iterator[Path]:
    """The arrays of a checkpoint at a path that Orbax can read, with their databases merged.

    The merged index is missing if each process wrote alone, or if Orbax took the path for a
    pattern and so found nothing to merge.
    """
    is_merged = (state / _MERGED_INDEX).exists()
    if is_merged and _is_plain(state):
        yield state
        return
    with scratch_folder(state, "restore") as scratch:
        if isinstance(state, UrlPath):
            for path in files_below(state):
                UrlPath(path).download(rebase(path, state, scratch))
        else:
            # The merged index keeps its data in `d`, which must not be written to in the original.
            for path in children(state):
                if is_merged or path.name != "d":
                    (scratch / path.name).symlink_to(path)
        if not is_merged:
            with contextlib.closing(_tree_handler()) as handler:
                handler.finalize(epath.Path(scratch))
        yield scratch


def _is_plain(path: Path) -> bool:
    """Whether Orbax can be given this absolute path as it is."""
    text = str(path) if isinstance(path, UrlPath) else path.as_posix()
    has_plain_characters = re.fullmatch(r"[\w/:.,=+@~ -]*", text, re.ASCII)
    return bool(has_plain_characters) and not re.match(r"s3://|/(gs|s3|az|hf)/", text)


def _tree_handler(options: Any = None) -> ocp.PyTreeCheckpointHandler:
    options = options or ocp.options.MultiprocessingOptions()
    is_shared = options.active_processes is None
    arrays = _PatientHandler(primary_host=0 if is_shared else None)
    shared: dict[str, Any] = {
        "type_handler_registry": ocp.type_handlers.create_type_handler_registry(
            (jax.Array, arrays)
        ),
        "multiprocessing_options": options,
    }
    # Without a limit on the bytes in flight, all arrays are written in one transaction. That is
    # quicker for many arrays, and a full disk gives one error instead of one for each.
    unlimited = ocp.BasePyTreeCheckpointHandler(
        save_concurrent_bytes=None, restore_concurrent_bytes=_RESTORE_BYTES_IN_FLIGHT, **shared
    )
    cls = _TreeHandler if is_shared else _UnmergedHandler
    return cls(handler_impl=unlimited, **shared)


class _TreeHandler(ocp.PyTreeCheckpointHandler):
    """When the record cannot be written, closing this waits for the arrays' writes.

    Orbax would leave them running, in a folder that the next run deletes.
    """

    _writes: Sequence[Any] = ()

    async def async_save(self, *args: Any, **kwargs: Any) -> Any:
        self._writes = await super().async_save(*args, **kwargs) or ()
        return self._writes

    def close(self) -> None:
        for write in self._writes:
            with contextlib.suppress(Exception):  # The checkpointer raises the first failure.
                write.result(timeout=_ABANDONED_WRITE_SECONDS)
        super().close()


class _UnmergedHandler(_TreeHandler):
    """Leaves the merge to the reader, because a process that writes alone sees only its shards."""

    def finalize(self, directory: epath.Path) -> None:
        pass


class _PatientHandler(ocp.type_handlers.ArrayHandler):
    """When one array cannot be read, this waits for the other reads before it raises.

    Orbax would abandon them, and each would later print an error about a closed event loop.
    """

    async def deserialize(self, *args: Any, **kwargs: Any) -> Any:
        callers = asyncio.all_tasks()
        try:
            return await super().deserialize(*args, **kwargs)
        finally:
            while reads := asyncio.all_tasks() - callers:
                await asyncio.gather(*reads, return_exceptions=True)


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Keeps Orbax from logging the traceback of an error that it also raises."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger("absl")
    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)
