"""Writing files so that a crash or a full disk spoils nothing."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from eqtrain._base.errors import InputError, StorageError
from eqtrain._base.paths import UrlPath, as_path

PARTIAL_SUFFIX = ".partial"

# What marks a folder as a run's. The data readers need it too, to keep a run's pictures out of a
# data set. Every other stored name belongs to `RunFolder`.
RUN_CONFIG, RUN_FORMAT_KEY = "config.yaml", "eqtrain_run"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` while writing `path` into a `StorageError` that names it."""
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
    """Yields a scratch path to write to, and moves that file to `path` once the block has ended.

    Use it so that neither a kill nor a full disk can leave half a file. A full disk raises a
    `StorageError`. The scratch path is always local, even if `path` is a `gs://` or `s3://` URL.
    Only one process at a time may write a path, so in a job of several, let the first one write.

    >>> from pathlib import Path
    >>> with et.kit.replacing(Path("notes.txt")) as scratch:
    ...     _ = scratch.write_text("Done.")
    ...     print(Path("notes.txt").exists())
    False
    >>> Path("notes.txt").read_text()
    'Done.'

    See also: `et.kit.output_path`, `et.StorageError`.
    """
    path = as_path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if isinstance(path, UrlPath):
        with writing(path), tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            path.upload(Path(folder, path.name))
        return
    # It lies beside `path`, since renaming is atomic only within one file system.
    scratch = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.unlink(missing_ok=True)  # One that a kill has left may be a link.
            yield scratch
            # Otherwise a power cut could keep the new name, and lose the content.
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def is_run(folder: Path) -> bool:
    """Whether `folder` has a configuration file that `fit` wrote."""
    absent = FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError
    with contextlib.suppress(*absent), (folder / RUN_CONFIG).open("rb") as file:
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
