"""Arrays as Orbax stores them: their names, reading them, and what its errors mean."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import jax
from jax.errors import JaxRuntimeError
from jax.sharding import NamedSharding
from jaxtyping import Array

from eqtrain._base import files, trees
from eqtrain._base.errors import EqtrainError, StorageError
from eqtrain._base.paths import UrlPath, files_below
from eqtrain.sharding import processes
from eqtrain.sharding.layout import data_parallel

T = TypeVar("T")


class DamagedCheckpointError(EqtrainError):
    """The files of a checkpoint can be reached, but are not what was written."""


def read_arrays(checkpoint: Path, likes: Mapping[str, Any]) -> dict[str, Array]:
    """The bits of these arrays by path, each sharded like its counterpart in `likes`.

    Every process must call this.
    """
    from eqtrain.store import orbax_io

    wanted = {orbax_key(path): stored_form(like) for path, like in likes.items()}
    stored: dict[str, Array] = {}

    def read() -> None:
        stored.update(read_or_blame(checkpoint, lambda: orbax_io.read_arrays(checkpoint, wanted)))

    processes.together(read, DamagedCheckpointError)
    return {path: stored[orbax_key(path)] for path in likes}


def orbax_key(path: str) -> str:
    """The name under which Orbax stores the array at `path`. It must not hold a slash."""
    return quote(path, safe="")


def shape_and_type(description: str) -> tuple[tuple[int, ...], str]:
    """`((3, 4), "float32")` for the entry `"float32[3,4]"` of a manifest."""
    dtype, _, sizes = description.removesuffix("]").rpartition("[")
    return tuple(int(size) for size in sizes.split(",") if size), dtype


def sharding_of(like: Any) -> NamedSharding:
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return sharding
    return data_parallel(jax.local_devices()[:1]).replicated


def stored_form(like: Any) -> jax.ShapeDtypeStruct:
    """The shape, type and sharding in which to read the array `like`."""
    bits = jax.eval_shape(trees.to_bits, like) if trees.is_key(like) else like
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=sharding_of(like))


def read_or_blame(checkpoint: Path, read: Callable[[], T]) -> T:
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
            raise damaged(checkpoint, _summary(error)) from error
        raise StorageError(
            f"Could not load {checkpoint}: {_summary(trouble)}. It may well be sound, so it is "
            "left as it is. Try again, or move it away to resume from the one before."
        ) from error


@contextlib.contextmanager
def explaining_errors(folder: Path) -> Iterator[None]:
    """Turns an error of Orbax's while it writes into `folder` into a `StorageError`."""
    try:
        yield
    except EqtrainError:
        raise
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise files.storage_error(folder, _summary(error)) from error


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


def damaged(checkpoint: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {checkpoint} is damaged: {cause}.")


def _root_cause(error: BaseException) -> BaseException:
    is_root = error.__cause__ is None or isinstance(error, StorageError)
    return error if is_root else _root_cause(error.__cause__)  # pyright: ignore[reportArgumentType]


def _summary(error: BaseException) -> str:
    """The start of the root cause's message. TensorStore appends pages of details in brackets."""
    return str(_root_cause(error)).partition("\n")[0].partition(" [")[0][:300].rstrip(".")
