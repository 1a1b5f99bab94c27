"""Telling which container a path holds."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeAlias

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain.data import arrays, directories
from eqtrain.data.formats import delimited, stored
from eqtrain.data.images import named_arrays, packed, tables
from eqtrain.data.images.containers import assembling, cifar, splits, tfds, tiny_imagenet
from eqtrain.data.images.containers.hub import ParquetShard
from eqtrain.data.images.containers.minivae import Store
from eqtrain.data.images.containers.refusing import is_known, refusal, walk
from eqtrain.data.images.containers.shard import Shard
from eqtrain.data.images.containers.webdataset import TarShard
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import Options

_Opener: TypeAlias = Callable[[Options], dict[str, ImageSource]]

_MAX_ILLUSTRATIONS = 8
_HUB_SHARD = re.compile(r".+-\d{5}-of-\d{5}.*\.parquet")


class _Format(NamedTuple):
    recognises: Callable[[Path], bool]
    open: Callable[[Path, Sequence[Path], Options], dict[str, ImageSource]]


def _open_sharded(
    shard: Callable[[Path], Shard], path: Path, files: Sequence[Path], options: Options
) -> dict[str, ImageSource]:
    by_split = splits.group_files(path, files) if path.is_dir() else {"train": files}
    shards = {split: list(map(shard, paths)) for split, paths in by_split.items()}
    return assembling.open_shards(path, shards, options)


# A tar file beside another format is taken for the archive that it came in.
_FORMATS = (
    _Format(tfds.is_description, tfds.open_splits),
    _Format(cifar.is_batch, cifar.open_splits),
    _Format(lambda x: x.name == "data.mdb", functools.partial(_open_sharded, Store)),
    _Format(lambda x: x.suffix == ".parquet", functools.partial(_open_sharded, ParquetShard)),
    _Format(lambda x: x.suffix == ".tar", functools.partial(_open_sharded, TarShard)),
)


def find(path: Path) -> _Opener | None:
    """The function that opens the container at `path`, or `None` if that is other data.

    Image files, tables and arrays come first: a container beside them is usually their origin.
    """
    if path.is_file():
        opener = _match(path, [path]) or (is_known(path) and functools.partial(_refuse, path))
        return opener if opener and not arrays.detect_format(path) else None
    folder = _innermost(path)
    if tiny_imagenet.is_root(folder):
        opener = functools.partial(tiny_imagenet.open_splits, folder)
        return functools.partial(_open_beside, _listings(path), [], opener)
    files, pictures = [], 0
    for file in walk(path):
        files.append(file)
        if (pictures := pictures + directories.is_image_name(file.name)) > _MAX_ILLUSTRATIONS:
            return None
    if (opener := _match(path, files)) is None:
        return None
    if images := directories.find_images(path):
        return _beside_images(path, files, images, opener)
    array_files = arrays.array_files(folder)
    if any(map(packed.is_packed, array_files)):
        return None
    return functools.partial(_open_beside, _listings(path), array_files, opener)


def _listings(folder: Path) -> list[Path]:
    return [Path(x) for x in directories.list_folder(folder) if delimited.is_delimited(Path(x))]


def _match(path: Path, files: Sequence[Path]) -> _Opener | None:
    for recognises, open_splits in _FORMATS:
        if found := list(filter(recognises, files)):
            return functools.partial(_open, open_splits, path, found)
    return None


def _open(
    open_splits: Callable[..., dict[str, ImageSource]],
    path: Path,
    files: Sequence[Path],
    options: Options,
) -> dict[str, ImageSource]:
    for file in files:
        with stored.reading(file), file.open("rb") as stream:
            if stream.read(24) == b"version https://git-lfs.":
                raise InputError(f"{file} only points to its data. Fetch that with git lfs pull.")
    return open_splits(path, files, options)


def _refuse(path: Path, options: Options) -> NoReturn:
    raise refusal(path)


def _innermost(folder: Path) -> Path:
    """Archives often unpack into a folder that holds nothing but the real one."""
    inner = [entry for entry in directories.list_folder(folder) if entry.is_dir()]
    if len(inner) != 1 or arrays.array_files(folder):
        return folder
    return folder / inner[0].name if inner[0].is_symlink() else _innermost(folder / inner[0].name)


def _beside_images(
    path: Path, files: Sequence[Path], images: Sequence[str], opener: _Opener
) -> _Opener | None:
    """A few pictures beside the hub's shards illustrate its README, and are not the data."""
    shards = [file for file in files if _HUB_SHARD.fullmatch(file.name)]
    if not (shards and len(images) <= _MAX_ILLUSTRATIONS and (path / "README.md").is_file()):
        return None

    def open_shards(options: Options) -> dict[str, ImageSource]:
        warn(f"Left out the images beside the shards of {path}: {abridge(images)}.")
        return opener(options)

    return open_shards


def _open_beside(
    listings: Sequence[Path], array_files: Sequence[Path], opener: _Opener, options: Options
) -> dict[str, ImageSource]:
    """A table or arrays that give images are the data. Others, such as statistics, go with it."""
    with contextlib.suppress(InputError):
        if len(listings) == 1 and options.names_columns:
            return tables.open_table(listings[0], options)
        if len(array_files) == 1:
            found = arrays.read_file(array_files[0])
            return named_arrays.open_image_arrays(str(array_files[0]), found, options)
        if array_files:
            found = arrays.read_folder(array_files)
            return named_arrays.open_image_arrays(str(array_files[0].parent), found, options)
    return opener(options)
