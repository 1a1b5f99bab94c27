"""Telling which container a path holds, or else what is there."""

import functools
from collections.abc import Callable
from pathlib import Path

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import directories
from eqtrain.data.images.containers import tiny_imagenet
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import Options


def find(path: Path) -> Callable[[Options], dict[str, ImageSource]] | None:
    """The function that opens the container at `path`, or `None` if that is other data."""
    if root := tiny_imagenet.find_root(path):
        return functools.partial(tiny_imagenet.open_splits, root)
    return None


def refusal(path: Path) -> InputError:
    """The error for a file or folder that nothing reads, which names the files that are there."""
    names = [x.name for x in directories.list_folder(path)] if path.is_dir() else [path.name]
    if not names:
        return InputError(f"The data set is empty: the folder {path} holds no files.")
    return InputError(f"{path} holds no images in a form that eqtrain reads: {abridge(names)}.")
