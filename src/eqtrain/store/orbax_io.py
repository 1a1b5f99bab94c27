"""The calls to Orbax, which reads and writes sharded arrays. Importing this takes a second."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jaxtyping import Array


def read_arrays(checkpoint: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    """The arrays of a checkpoint, each with the sharding that `wanted` gives it."""
    shardings = ocp.checkpoint_utils.construct_restore_args(wanted)
    with without_tracebacks(), ocp.Checkpointer(_tree_handler()) as reader:
        request = ocp.args.PyTreeRestore(wanted, restore_args=shardings)
        return reader.restore(checkpoint.resolve() / "state", args=request)


class AsyncWriter:
    """Writes one checkpoint at a time, in the background."""

    def __init__(self) -> None:
        handlers = ocp.handlers.create_default_handler_registry(
            state=_tree_handler(), record=ocp.JsonCheckpointHandler()
        )
        handler = ocp.CompositeCheckpointHandler(handler_registry=handlers)
        self._checkpointer = ocp.AsyncCheckpointer(handler)

    def start(
        self, checkpoint: Path, arrays: Mapping[str, Array], record: Mapping[str, Any]
    ) -> None:
        """Returns once the arrays are copied to the host. Every process must call this."""
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays), record=ocp.args.JsonSave(record)
        )
        self._checkpointer.save(checkpoint.resolve(), args=items)

    def finish(self) -> None:
        """Returns once the checkpoint is complete, or raises the reason why it is not."""
        self._checkpointer.wait_until_finished()

    def close(self) -> None:
        self._checkpointer.close()


@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    """Keeps Orbax from logging the traceback of an error that it also raises."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger("absl")
    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)


def _tree_handler() -> ocp.PyTreeCheckpointHandler:
    # Unlike Orbax's default handler, this writes no file of metadata beside the arrays. If that
    # write fails, Orbax abandons all others, and each then prints an error of its own.
    arrays = ocp.type_handlers.create_type_handler_registry((jax.Array, _PatientHandler()))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=arrays)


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
