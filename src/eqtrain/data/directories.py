"""Listing folders and finding the images in them, in the same order on every file system."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.files import is_run
from eqtrain.data.naming import normalized

_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[bgpn]m|jp2|avif)$", re.IGNORECASE
)
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(hei[cf]|jxl|dcm|svg|psd|exr|dng|cr[23]|nef|arw)$", re.IGNORECASE
)
# A file with an unknown suffix is opened, in case it is an image. These suffixes rule that out.
_NON_IMAGE_SUFFIX = re.compile(
    r"\.(txt|[ct]sv|json|xml|ya?ml|md|np[yz]|mat|h5|gz|zip|db|ini)$", re.IGNORECASE
)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL
)


def find_images(root: str | os.PathLike[str]) -> list[str]:
    """The images at any depth below `root`, in order, as relative paths with forward slashes."""
    root, images, unsupported = Path(root), [], []
    for name in _walk(os.fspath(root), "", frozenset()):
        if _UNSUPPORTED_SUFFIX.search(name):
            unsupported.append(name)
        elif is_image_name(name) or (
            not _NON_IMAGE_SUFFIX.search(name) and _has_image_signature(root / name)
        ):
            images.append(name)
    if unsupported:
        warn(
            f"Left out {len(unsupported):,} of the images in {root}, whose format eqtrain does "
            f"not read: {abridge(unsupported)}. Convert them to PNG or JPEG."
        )
    return images


def is_image_name(name: str) -> bool:
    return _IMAGE_SUFFIX.search(name) is not None


def _has_image_signature(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _IMAGE_SIGNATURE.match(file.read(12)) is not None
    except OSError:
        return False


def list_folder(folder: str | Path) -> list[os.DirEntry[str]]:
    """The entries of `folder`, sorted by name, without hidden files and system folders."""
    try:
        with os.scandir(folder) as entries:
            kept = [
                e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_FOLDERS
            ]
    except OSError as error:
        raise InputError(f"Could not list the folder {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: (normalized(entry.name), entry.name))


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Yields the path of each file below `folder`, relative to it and preceded by `prefix`.

    Links are followed. `ancestors` holds the real paths of the enclosing folders, to detect cycles.
    """
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back to a folder that is being read.
        return
    for entry in list_folder(folder):
        if entry.is_symlink() and not Path(entry.path).exists():
            # A broken link to an image is kept, so that reading it gives an error with its name.
            if is_image_name(entry.name):
                yield prefix + entry.name
            else:
                warn(f"Left out {entry.path}, a link to something that does not exist.")
        elif entry.is_dir() and not is_run(Path(entry.path)):  # A run's samples are not data.
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file():
            yield prefix + entry.name
