"""Writing files so that a crash or a full disk spoils nothing."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, TypeAlias

from eqtrain._base.errors import InputError, StorageError

Weights: TypeAlias = Literal["best", "last", "raw"]
"""Which of a run's weights: the best by validation, the last, or the last without their EMA."""

PARTIAL_SUFFIX = ".partial"
RUN_CONFIG, RUN_FORMAT_KEY = "config.yaml", "eqtrain_run"
RUN_FILES = frozenset(
    [RUN_CONFIG, "log.txt", "summary.json", "model.h5", "best.h5", "raw.h5"]
    + [f"{split}.csv" for split in ("train", "valid", "speed")]
)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the operating system's complaints about `path` into a `StorageError`."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise storage_error(path, os.strerror(error.errno) if error.errno else error) from error


def storage_error(path: Path, cause: object) -> StorageError:
    return StorageError(
        f"Could not write {path}: {cause}. What was written before is intact. "
        "Make room or choose another place, then repeat the command."
    )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only once it is complete.

    So a kill or a full disk never leaves half a file. The latter raises a `StorageError`.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    scratch = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def output_path(path: Path, *, inputs: Iterable[Path | None]) -> Path:
    """`path`, unless writing to it would destroy one of `inputs`, or a file of a run."""
    if path.exists() and any(x and x.exists() and path.samefile(x) for x in inputs):
        raise InputError(f"The output {path} is also an input. Choose another.")
    if path.name in RUN_FILES and is_run(path.parent):
        raise InputError(f"The output {path} is one of the run's own files. Choose another.")
    return path


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def is_run(folder: Path) -> bool:
    """Whether `fit` wrote to this folder."""
    with contextlib.suppress(OSError), (folder / RUN_CONFIG).open("rb") as file:
        return re.search(rf"(?m)^\W*{RUN_FORMAT_KEY}:".encode(), file.read(2**12)) is not None
    return False


def require_format(path: Path, found: object, newest: int) -> None:
    """Refuses a stored file whose format version this eqtrain does not know."""
    if not isinstance(found, int):
        raise InputError(f"{path} has no format version, so eqtrain did not write it.")
    if found > newest:
        raise InputError(
            f"{path} has format version {found}, and this eqtrain reads up to {newest}. "
            "Upgrade eqtrain to open it."
        )
