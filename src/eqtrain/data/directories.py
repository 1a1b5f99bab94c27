"""Finding the images in a folder, in an order that no file system affects."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.files import is_run
from eqtrain.data.naming import composed

_IMAGE = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[bgpn]m|jp2|avif)$", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"\.(hei[cf]|jxl|dcm|svg|psd|exr|dng|cr[23]|nef|arw)$", re.IGNORECASE)
# These are not worth opening to see whether they are images under another name.
_OTHER = re.compile(r"\.(txt|[ct]sv|json|xml|ya?ml|md|np[yz]|mat|h5|gz|zip|db|ini)$", re.IGNORECASE)
_LITTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)


def find_images(root: str | os.PathLike[str]) -> list[str]:
    """The images at any depth below `root`, in order, as relative paths with forward slashes."""
    root, images, unsupported = Path(root), [], []
    for name in _walk(os.fspath(root), "", frozenset()):
        if _UNSUPPORTED.search(name):
            unsupported.append(name)
        elif is_image_name(name) or (not _OTHER.search(name) and _begins_like_image(root / name)):
            images.append(name)
    if unsupported:
        warn(
            f"Left out {len(unsupported):,} of the images in {root}, whose format eqtrain does "
            f"not read: {abridge(unsupported)}. Convert them to PNG or JPEG."
        )
    return images


def is_image_name(name: str) -> bool:
    return _IMAGE.search(name) is not None


def _begins_like_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _IMAGE_START.match(file.read(12)) is not None
    except OSError:
        return False


def list_folder(folder: str | Path) -> list[os.DirEntry[str]]:
    """The entries of `folder` by name, without hidden files and other systems' litter."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER]
    except OSError as error:
        raise InputError(f"Could not list the folder {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: (composed(entry.name), entry.name))


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back to a folder that is being read.
        return
    for entry in list_folder(folder):
        if entry.is_symlink() and not Path(entry.path).exists():
            # A dangling image stays, so that reading it fails by name.
            if is_image_name(entry.name):
                yield prefix + entry.name
            else:
                warn(f"Left out {entry.path}, a link to something that does not exist.")
        elif entry.is_dir():
            if is_run(Path(entry.path)):  # Its samples are no training data.
                continue
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file():
            yield prefix + entry.name
