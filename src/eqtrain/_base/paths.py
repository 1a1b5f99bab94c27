"""Paths that may be URLs of objects in a bucket.

`pathlib` turns `gs://bucket/run` into the local path `gs:/bucket/run`. `UrlPath` keeps the URL, and
sends the usual methods of a path to the bucket, through fsspec. So code that takes a `Path` works
on a bucket too, provided that it converts what users give it with `as_path` and not with `Path`.
"""

import contextlib
import fnmatch
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any, Self

from eqtrain._base.errors import EqtrainError, InputError, StorageError, import_extra

# For each scheme, the fsspec package that serves it, and our extra that installs that.
_BACKENDS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
_LARGEST_IN_MEMORY = 2**26


def as_path(path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded, or a `UrlPath` for a URL, even one that `pathlib` has mangled.

    >>> str(as_path("gs://bucket/run") / "model.h5"), str(as_path(Path("s3://bucket")))
    ('gs://bucket/run/model.h5', 's3://bucket')
    """
    match = re.match(r"([A-Za-z][\w+.-]+):/(/?)", os.fspath(path))
    if match is None:
        return local_path(path)
    import fsspec

    # With one slash, `trial:/a` is a local folder, unless its first word is a known scheme.
    is_url = match[2] or match[1] in fsspec.available_protocols()
    return UrlPath(path) if is_url else Path(path)


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded, for code that cannot use a bucket."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises for `~notes.txt`)


class UrlPath(PosixPath):
    """An object or a prefix in a bucket. A "folder" exists for as long as it holds an object.

    The clients retry errors that pass, such as a dropped connection. Any error that remains is a
    `StorageError`, except that a missing object raises `FileNotFoundError`.
    """

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    @property
    def scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def samefile(self, other_path: Any) -> bool:
        return str(self) == str(other_path)

    def exists(self, **_: Any) -> bool:
        return self._type() is not None

    def is_file(self, **_: Any) -> bool:
        return self._type() == "file"

    def is_dir(self, **_: Any) -> bool:
        return self._type() == "directory"

    def stat(self, **_: Any) -> os.stat_result:
        """Has only the type and the size."""
        info = self._request("info")
        mode = stat.S_IFREG if info["type"] == "file" else stat.S_IFDIR
        return os.stat_result((mode, 0, 0, 0, 0, 0, info["size"], 0, 0, 0))

    def iterdir(self) -> Iterator[Self]:  # pyright: ignore[reportIncompatibleMethodOverride]
        prefix = "/".join(self.parts[1:]) + "/"
        for key in self._request("ls", detail=False):
            # Some tools mark a folder with an empty object of the folder's own name.
            if key.startswith(prefix) and key != prefix:
                yield self / key.removeprefix(prefix)

    def glob(self, pattern: str, **options: Any) -> Iterator[Path]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Like `Path.glob`, without `**`."""
        first, _, rest = pattern.partition("/")
        for child in children(self):
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def mkdir(self, *_: Any, **__: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        pass

    def open(self, mode: str = "r", buffering: int = -1, *args: Any, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if "a" in mode or "+" in mode:
            raise InputError(f"{self} is in a bucket, where a file can only be written whole.")
        options |= dict(zip(("encoding", "errors", "newline"), args, strict=False))
        return self._request("open", mode, **options)

    def read_bytes(self) -> bytes:
        return self._request("cat_file")

    def write_bytes(self, data: Any, *, exclusive: bool = False) -> int:
        """With `exclusive`, this raises `FileExistsError` if the object exists already."""
        options: dict[str, Any] = {"mode": "create" if exclusive else "overwrite"}
        if self.scheme == "gs" and data[-1:] == b"\r":
            # gcsfs sends anything below `chunksize` as a MIME part, which loses this last byte.
            options["chunksize"] = len(data)
        with self._client() as client, self._staged(client, is_new=exclusive) as (url, finishing):
            client.pipe_file(url, data, **options, **finishing)
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError) if missing_ok else contextlib.nullcontext():
            self._request("rm_file")

    def upload(self, source: Path) -> None:
        """Makes the local file `source` this object. It appears at once, and only when complete."""
        if source.stat().st_size <= _LARGEST_IN_MEMORY:
            self.write_bytes(source.read_bytes())
            return
        with self._client() as client, self._staged(client) as (url, finishing):
            client.put_file(str(source), url, **finishing)

    def remove_empty_folders(self) -> None:
        """On GCS, folders can outlive their files, and Orbax would refuse to write there again."""
        if self.scheme != "gs":
            return
        with self._client() as client:
            inner = [key.rstrip("/") for key in client.find(str(self), withdirs=True)]
            for folder in sorted({*inner, "/".join(self.parts[1:])}, reverse=True):
                # It is an empty object in a flat bucket, and a resource in a hierarchical one.
                for remove, key in (client.rm_file, f"{folder}/"), (client.rmdir, folder):
                    with contextlib.suppress(FileNotFoundError):
                        remove(key)

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._request("get_file", str(target))

    @contextlib.contextmanager
    def _staged(self, client: Any, *, is_new: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
        """Where to write, and how. In a zonal bucket, an object shows while it is being written."""
        from fsspec.asyn import sync

        is_zonal = getattr(client, "_is_zonal_bucket", None)
        if not (is_zonal and sync(client.loop, is_zonal, self.parts[1])):
            yield str(self), {}
            return
        staged = self if is_new else self.with_name(f".{self.name}.partial")
        yield str(staged), {"finalize_on_close": True}
        if staged != self:
            client.mv_file(str(staged), str(self))

    def _type(self) -> str | None:
        try:
            return self._request("info")["type"]
        except FileNotFoundError:
            return None

    def _request(self, method: str, *args: Any, **options: Any) -> Any:
        with self._client() as client:
            return getattr(client, method)(str(self), *args, **options)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        if self.scheme not in _BACKENDS:
            raise InputError(
                f"eqtrain cannot use {self}. Give a local path, or a gs:// or s3:// URL."
            )
        package, extra = _BACKENDS[self.scheme]
        import_extra(package, extra=extra)
        import fsspec

        try:
            # A cached listing would miss what other processes have written since.
            yield fsspec.filesystem(self.scheme, use_listings_cache=False)
        except (FileNotFoundError, FileExistsError, EqtrainError):
            raise
        except Exception as error:  # Each client has error types of its own.
            raise StorageError(
                f"Could not reach {self}: {error}. Check the bucket's name, your credentials and "
                "the network, then repeat the command."
            ) from error


def children(folder: Path) -> list[Path]:
    """The entries of a folder in the order of their names, or none if it does not exist."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_below(folder: Path) -> list[Path]:
    """The files at any depth below a folder."""
    if not isinstance(folder, UrlPath):
        return sorted(path for path in folder.rglob("*") if path.is_file())
    keys = folder._request("find")
    return [UrlPath(f"{folder.scheme}://{key}") for key in keys if not key.endswith("/")]


def rebase(path: Path, old: Path, new: Path) -> Path:
    """The path that is below the folder `new` where `path` is below `old`."""
    return new.joinpath(*path.parts[len(old.parts) :])
