"""Listing folders and finding the images in them, in the same order on every file system."""

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.files import is_run
from eqtrain._base.paths import local_path
from eqtrain.data.naming import normalized

_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[bgpn]m|jp[2fx]|j2[ck]|avif|dcm|dicom)$",
    re.IGNORECASE,
)
_UNSUPPORTED_SUFFIX = re.compile(r"\.(hei[cf]|jxl|svg|psd|exr|dng|cr[23]|nef|arw)$", re.IGNORECASE)
# A file with an unknown suffix is opened, in case it is an image. These suffixes rule that out.
_NON_IMAGE_SUFFIX = re.compile(
    r"\.(txt|[ct]sv|json|xml|ya?ml|md|np[yz]|mat|h5|gz|zip|db|ini)$", re.IGNORECASE
)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|\0\0\0\x0cjP  ", re.DOTALL
)
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl")
DICOM_SUFFIXES = (".dcm", ".dicom")
_DICOM_SIGNATURE = re.compile(rb".{128}DICM", re.DOTALL)


def find_images(root: str | os.PathLike[str]) -> list[str]:
    """Lists the images at any depth below `root`, in order.

    Use it to go through a folder yourself, where `open_images` does not suit. The paths are
    relative to `root`, and have forward slashes on every system.

    >>> for name in ["b.jpg", "trip/a.png"]:
    ...     et.save_image(f"photos/{name}", np.zeros((8, 8)))
    >>> et.data.find_images("photos")
    ['b.jpg', 'trip/a.png']

    See also: `et.data.read_image`, `et.data.open_images`.
    """
    root, images, unsupported, unnamed_dicom = local_path(root), [], [], set()
    for name in _walk(os.fspath(root), "", frozenset()):
        if is_image_name(name):
            images.append(name)
        elif _UNSUPPORTED_SUFFIX.search(name):
            unsupported.append(name)
        # A DICOMDIR is the index of a disc, in the format of its images.
        elif not _NON_IMAGE_SUFFIX.search(name) and not name.upper().endswith("DICOMDIR"):
            header = _read_header(root / name)
            if _DICOM_SIGNATURE.match(header):
                unnamed_dicom.add(name)
            if name in unnamed_dicom or _IMAGE_SIGNATURE.match(header):
                images.append(name)
    dicom = [x for x in images if x.lower().endswith(DICOM_SUFFIXES) or x in unnamed_dicom]
    if unsupported:
        warn(
            f"Left out {len(unsupported):,} of the images in {root}, whose format eqtrain does "
            f"not read: {abridge(unsupported)}. Convert them to PNG or JPEG."
        )
    return _settle_dicom(root, images, dicom) if 0 < len(dicom) < len(images) else images


def _settle_dicom(root: Path, images: list[str], dicom: list[str]) -> list[str]:
    """Leaves out the DICOM files among other `images`, if those are copies or all that is read."""
    left_out = set(dicom)
    others = [name for name in images if name not in left_out]
    stems = {PurePosixPath(name).stem for name in others}
    if all({path.stem, path.name} & stems for path in map(PurePosixPath, dicom)):
        reason = "each has a copy in another format. To read them instead, move the copies away."
    elif importlib.util.find_spec("pydicom") is None:
        reason = 'they need an extra: pip install "eqtrain[dicom]"'
    else:
        return images
    warn(f"Left out {len(dicom):,} DICOM files in {root} ({abridge(dicom)}), since {reason}")
    return others


def is_image_name(name: str) -> bool:
    return _IMAGE_SUFFIX.search(name) is not None


def _read_header(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(132)
    except OSError:
        return b""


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
        if entry.is_file(follow_symlinks=False):
            yield prefix + entry.name
        elif entry.is_symlink() and not Path(entry.path).exists():
            # A broken link to an image is kept, so that reading it gives an error with its name.
            if is_image_name(entry.name):
                yield prefix + entry.name
            else:
                warn(f"Left out {entry.path}, a link to something that does not exist.")
        elif entry.is_dir() and not is_run(Path(entry.path)):  # A run's samples are not data.
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file():
            yield prefix + entry.name


def files_below(folder: Path) -> Iterator[Path]:
    return map(folder.joinpath, _walk(os.fspath(folder), "", frozenset()))


def subfolders(folder: Path) -> list[Path]:
    return [Path(x) for x in list_folder(folder) if x.is_dir() and not is_run(Path(x))]


def text_files(folders: Iterable[Path]) -> list[Path]:
    entries = (entry for folder in folders for entry in list_folder(folder))
    return [Path(x) for x in entries if x.name.lower().endswith(_TEXT_SUFFIXES) and x.is_file()]
