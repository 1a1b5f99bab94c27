"""Keeping a second live run out of a folder, with no lock to remove after the first has died."""

import contextlib
import json
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from eqtrain._base import files
from eqtrain._base.errors import InputError, StorageError
from eqtrain._base.forks import in_forked_children
from eqtrain._base.paths import UrlPath, children

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0


class LiveRunError(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"Another run is live in {folder}. Stop it, or choose another run_dir (--run-dir)."
        )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the operating system's lock on a local file. That lock ends when the process does."""
    with files.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    # A forked worker shares the lock, and would keep it if it outlived the run.
    with file, in_forked_children(file.close):
        if _try_to_lock(file) is False:
            raise LiveRunError(path.parent)
        yield


class Lease:
    """A lock on a folder in a bucket, which lasts for as long as its holder keeps renewing it.

    A lease is a numbered object. A run that finds one watches it. If it changes, its holder is
    live. If it stays the same for `EXPIRY_SECONDS`, the run takes over by creating the next number,
    which only one contender can do. No two clocks are ever compared.

    Args:
        leases: The prefix of those objects, directly below the run folder.
        witness: A local file that this process keeps `locked`. From it, a later run on the same
            machine sees at once whether this one has died.
    """

    def __init__(self, leases: UrlPath, witness: Path) -> None:
        self._leases = leases
        self._holder = {"host": socket.gethostname(), "witness": str(witness)}
        self._is_lost = False
        older = self._existing()
        if older and self._is_live(older[-1]):
            raise LiveRunError(leases.parent)
        self._path = leases / str(int(older[-1].name) + 1 if older else 0)
        content = self._new_content()
        try:
            self._path.write_bytes(content, exclusive=True)
        except FileExistsError:
            # If the first answer was lost, the client's retry finds our own object.
            if self._path.read_bytes() != content:
                raise LiveRunError(leases.parent) from None
        for path in older:
            path.unlink(missing_ok=True)
        self._closing = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="eqtrain-lease", daemon=True)
        self._renewer.start()

    def require_held(self) -> None:
        """Raises if another run took over, as it may while this one is suspended or cut off."""
        if not self._is_held():
            raise StorageError(
                f"Another run has taken over {self._leases.parent}, because this one could not "
                f"reach it for {EXPIRY_SECONDS:.0f} s. This one stops, and writes nothing more."
            )

    def close(self) -> None:
        self._closing.set()
        self._renewer.join()
        with contextlib.suppress(OSError):  # It will expire by itself.
            if self._is_held():
                self._path.unlink()

    def _existing(self) -> list[Path]:
        numbered = [path for path in children(self._leases) if path.name.isdecimal()]
        return sorted(numbered, key=lambda path: int(path.name))

    def _is_held(self) -> bool:
        self._is_lost = self._is_lost or self._existing()[-1:] != [self._path]
        return not self._is_lost

    def _new_content(self) -> bytes:
        return json.dumps(self._holder | {"renewal": secrets.token_hex(8)}).encode()

    def _renew(self) -> None:
        while not self._closing.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):  # There are several tries before it expires.
                if self._is_held():
                    self._path.write_bytes(self._new_content())

    def _is_live(self, lease: Path) -> bool:
        try:
            content = lease.read_bytes()
            # In a zonal bucket, a new lease is empty for a moment, or for good after a kill.
            holder = json.loads(content or b'{"host": "another machine"}')
            if holder["host"] == self._holder["host"] and Path(holder["witness"]).is_file():
                with Path(holder["witness"]).open("rb") as witness:
                    is_free = _try_to_lock(witness)
                if is_free is not None:
                    return not is_free
            print(
                f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether the run on "
                f"{holder['host']} still uses {self._leases.parent}.",
                file=sys.stderr,
            )
            deadline = time.monotonic() + EXPIRY_SECONDS
            while time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
                if lease.read_bytes() != content:
                    return True
        except FileNotFoundError:  # Its holder has ended, or a contender has taken over.
            return bool(self._existing())
        return False


def _try_to_lock(file: IO[bytes]) -> bool | None:
    """Whether `file` is now locked by us. `None` on Windows and file systems that have no locks."""
    # The file is the run's log, and a lock on Windows would keep the run itself from writing it.
    if sys.platform == "win32":
        return None
    import filelock  # `--help` imports this module, and needs no lock.

    try:
        return filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return None
