"""The few operations on a run folder that differ between a disk and a bucket.

`RunFolder` picks one of these two classes, and is their only user.
"""

import contextlib
import hashlib
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from eqtrain._base import files
from eqtrain._base.errors import StorageError
from eqtrain._base.paths import UrlPath, children, files_below, rebase
from eqtrain.store.locks import Lease, locked

COMMIT_MARKER = "commit_success.txt"
"""The last file that is written of a checkpoint."""

_PUBLISH_SECONDS = 60.0


class DiskStorage:
    """A folder on a local or a network file system, where renaming is atomic."""

    def claim(self, log_file: Path, leases: Path) -> contextlib.AbstractContextManager[None]:
        return locked(log_file)  # Every release locks this file, so their runs exclude each other.

    def working_copy(self, log: Path) -> Path:
        return log

    @contextlib.contextmanager
    def changing(self, log: Path) -> Iterator[Path]:
        with files.writing(log):
            log.parent.mkdir(parents=True, exist_ok=True)
            yield log

    def publish(self) -> None:
        pass

    def is_complete(self, checkpoint: Path) -> bool:
        return checkpoint.is_dir()  # Orbax writes it under another name, and then renames it.

    def remove_tree(self, folder: Path) -> None:
        # Under its new name, a checkpoint that is half deleted is not taken for a complete one.
        doomed = folder.with_suffix(".deleted") if folder.name.isdecimal() else folder
        shutil.rmtree(folder.rename(doomed))

    def move(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)


class BucketStorage:
    """A prefix in a bucket, where objects can be neither renamed nor appended to.

    So a live run appends to local copies of its logs. It uploads those that have changed once a
    minute, before each checkpoint, and at its end.
    """

    def __init__(self, root: UrlPath) -> None:
        self._root = root
        self._copies: dict[Path, Path] = {}
        self._changed: set[Path] = set()
        self._complete: set[Path] = set()
        self._is_claimed = False
        self._changing, self._publishing = threading.RLock(), threading.Lock()

    @contextlib.contextmanager
    def claim(self, log_file: Path, leases: Path) -> Iterator[None]:
        with scratch_folder(self._root, "logs") as self._scratch, contextlib.ExitStack() as stack:
            stack.enter_context(locked(self._scratch / "witness"))
            try:
                self._lease = Lease(UrlPath(leases), self._scratch / "witness")
            except FileNotFoundError:
                raise StorageError(f"The bucket of {self._root} does not exist.") from None
            stack.callback(self._lease.close)
            self._is_claimed = True
            remove_stale_scratch(self._scratch)
            stack.callback(self.publish)
            closing = threading.Event()
            publisher = threading.Thread(target=self._publish_until, args=[closing], daemon=True)
            publisher.start()
            stack.callback(publisher.join)
            stack.callback(closing.set)
            yield

    def working_copy(self, log: Path) -> Path:
        with self._changing:
            if log not in self._copies:
                copy = self._scratch / f"{len(self._copies)}-{log.name}"
                if log.exists():
                    UrlPath(log).download(copy)
                self._copies[log] = copy
            return self._copies[log]

    @contextlib.contextmanager
    def changing(self, log: Path) -> Iterator[Path]:
        with self._changing, files.writing(self._scratch):
            yield self.working_copy(log)
            self._changed.add(log)

    def publish(self) -> None:
        with self._publishing:
            self._lease.require_held()
            for log in sorted(self._changed.copy()):
                with self._changing:
                    self._changed.remove(log)
                    copy = self._copies[log]
                    content = copy.read_bytes() if copy.exists() else None
                try:
                    if content is None:
                        log.unlink(missing_ok=True)
                    else:
                        log.write_bytes(content)
                except OSError:
                    self._changed.add(log)  # So that the next upload tries it again.
                    raise

    def is_complete(self, checkpoint: Path) -> bool:
        if checkpoint not in self._complete and not (checkpoint / COMMIT_MARKER).exists():
            return False
        if self._is_claimed:  # Then nobody else removes it, and it need not be asked for again.
            self._complete.add(checkpoint)
        return True

    def remove_tree(self, folder: Path) -> None:
        self._complete.discard(folder)
        # Without its marker, a checkpoint that is half deleted is not taken for a complete one.
        (folder / COMMIT_MARKER).unlink(missing_ok=True)
        for path in files_below(folder):
            path.unlink(missing_ok=True)
        UrlPath(folder).remove_empty_folders()

    def move(self, source: Path, target: Path) -> None:
        if source.is_file():
            copy_file(source, target)
            source.unlink()
            return
        # The marker is copied last, so that half a copy is not taken for a complete checkpoint.
        for path in sorted(files_below(source), key=lambda path: path == source / COMMIT_MARKER):
            copy_file(path, rebase(path, source, target))
        self.remove_tree(source)

    def _publish_until(self, closing: threading.Event) -> None:
        while not closing.wait(_PUBLISH_SECONDS):
            with contextlib.suppress(OSError):  # The next checkpoint raises it, if it lasts.
                self.publish()


def copy_file(source: Path, target: Path) -> None:
    """Copies atomically. Either path may be in a bucket."""
    with files.replacing(target) as scratch:
        if isinstance(source, UrlPath):
            source.download(scratch)
        else:
            shutil.copyfile(source, scratch)


@contextlib.contextmanager
def scratch_folder(run: Path, purpose: str) -> Iterator[Path]:
    """A temporary local folder, named so that `remove_stale_scratch` finds those of killed runs."""
    digest = hashlib.sha256(str(run).encode(errors="replace")).hexdigest()[:12]
    with tempfile.TemporaryDirectory(prefix=f"eqtrain-{digest}-{purpose}.") as folder:
        yield Path(folder)


def remove_stale_scratch(own: Path) -> None:
    """Removes the other scratch folders of the same run and purpose. The run must be claimed."""
    for path in children(own.parent):
        if path != own and path.stem == own.stem:
            shutil.rmtree(path, ignore_errors=True)
