"""Folders of image files: flat or by class, with or without splits."""

import functools
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from eqtrain._base.errors import InputError, abridge, suggest, warn
from eqtrain.data import contents, directories, naming
from eqtrain.data.images import fingerprints
from eqtrain.data.images.fields import Field, Part, Values
from eqtrain.data.images.stored import StoredImages


class ImageFiles(StoredImages):
    """The files `paths` below `root`."""

    sample_size = 1000

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self._root_as_given, self._root, self.paths = root, root.absolute(), paths
        self._prefix = os.path.join(self._root, "")  # noqa: PTH118

    def __len__(self) -> int:
        return len(self.paths)

    def stored(self, index: int) -> str:
        path = self.paths[index]
        return path if os.path.isabs(path) else self._prefix + path  # noqa: PTH117 (faster)

    def name(self, index: int) -> str:
        return str(self._root_as_given / self.paths[index])

    def places(self) -> Iterator[str]:
        root = os.path.realpath(self._root)
        return (os.path.normpath(os.path.join(root, x)) for x in self.paths)  # noqa: PTH118

    def select(self, rows: Int[np.ndarray, " subset"]) -> "ImageFiles":
        paths = [self.paths[int(row)] for row in rows]
        return ImageFiles(self._root_as_given, paths).decoded_by(self.decoding)

    def sizes(self, rows: Sequence[int]) -> Int[np.ndarray, " rows"]:
        def size(row: int) -> int:
            try:
                return os.stat(self.stored(row)).st_size  # noqa: PTH116 (faster)
            except OSError:  # A missing file is reported when its turn comes.
                return 0

        return np.fromiter(map(size, rows), np.int64)

    @functools.cached_property
    def contents(self) -> Any:
        return contents.of_files(self._root, self.paths, self.sizes(range(len(self))))

    @property
    def fingerprint(self) -> str:
        return fingerprints.of_files(self._root, self.paths, self._departures)

    @functools.cached_property
    def _departures(self) -> list[Any]:
        return fingerprints.departures(self._root, self.paths, self.decoding.pixel_range)


class Folder(Part):
    """The images `paths` below a folder, and the class of each, if they have any."""

    noun = "table"
    unused_options = "image_folder", "image_column", "target_range"

    def __init__(
        self, root: Path, paths: Sequence[str], classes: Sequence[str] | None = None
    ) -> None:
        self.origin, self.root, self.paths, self.classes = root, root, paths, classes
        self.fields = {"image": Field("image")}
        if classes is not None:
            self.fields["folder"] = Field("text", role="folder")

    def read(self, image: str, names: Sequence[str]) -> tuple[StoredImages, dict[str, Values]]:
        return ImageFiles(self.root, self.paths), dict.fromkeys(names, self.classes or ())

    def files_beside(self) -> list[Path]:
        with_images = {path.partition("/")[0] for path in self.paths}
        inner = [x for x in directories.subfolders(self.root) if x.name not in with_images]
        return directories.text_files([self.root, *inner])


def read_folder(root: Path, paths: list[str], *, wants_classes: bool) -> dict[str, Folder]:
    """The images `paths` below `root`, by split."""
    parts, known = {}, set[str]()
    for split, (folder, own) in _by_split(*innermost(root, paths)).items():
        classes = class_of_each(folder, own) if wants_classes else None
        known = set(classes or ()) if split == "train" else known
        # A contest's test images may all be in one folder, such as `test/unknown`.
        is_unlabelled = split == "test" and len(set(classes or ())) == 1
        if not known or (is_unlabelled and not known.issuperset(classes or ())):
            classes = None
        elif classes:
            require_known_classes(folder, classes, known)
        parts[split] = Folder(folder, own, classes)
    return parts


def innermost(root: Path, paths: list[str]) -> tuple[Path, list[str]]:
    """Archives often unpack into a folder that holds nothing but the real one."""
    shared = posixpath.commonpath([posixpath.dirname(end(paths, default="")) for end in (min, max)])
    return root / shared, [path[len(shared) + 1 :] for path in paths] if shared else paths


def by_subfolder(paths: Sequence[str]) -> dict[str, list[str]]:
    """Groups paths by their first folder, which is cut off. Files in no folder are under `""`."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        first, slash, rest = path.partition("/")
        groups.setdefault(first if slash else "", []).append(rest or first)
    return groups


def class_of_each(folder: Path, paths: Sequence[str]) -> list[str] | None:
    """Each image's first subfolder, or `None` if some images are in no subfolder."""
    loose = [path for path in paths if "/" not in path]
    if not loose:
        # A folder of a partitioned data set is called like `label=cat`.
        firsts = [path.partition("/")[0] for path in paths]
        names = {x: naming.normalized(x).removeprefix("label=") for x in set(firsts)}
        return list(map(names.__getitem__, firsts))
    if len(loose) < len(paths):
        warn(
            f"The images in {folder} get no labels, because some are in no subfolder: "
            f"{abridge(loose)}. If the subfolders are classes, move these into one."
        )
    return None


def _by_split(root: Path, paths: list[str]) -> dict[str, tuple[Path, list[str]]]:
    """Each split's folder, and its images relative to that. Without splits, all are "train"."""
    top = by_subfolder(paths)
    splits = naming.split_family([name for name in top if name])
    if len(splits) < 2:  # One such name is no split: beside `bus` and `car`, `train` is a class.
        inner = by_subfolder(top[splits["train"]]) if "train" in splits else {}
        if len(inner) > 1 and "" not in inner:
            warn(
                f"{root / splits['train']} is read as a class, since there is no val or test "
                "beside it. If it holds the classes, open it instead."
            )
        return {"train": (root, paths)}
    if "train" not in splits:
        raise InputError(f"{root} has no folder to train on. Open one of {abridge(top)} instead.")
    if "" in top:
        warn(f"Left out the images beside the splits of {root}: {abridge(top[''])}.")
    if others := [name for name in top if name and name not in splits.values()]:
        raise InputError(
            f"{root} has the splits {abridge(splits.values())}, but also images in "
            f"{abridge(others)}. Move those away, or open {root / splits['train']} alone."
        )
    names = [split for split in ("train", "valid", "test") if split in splits]
    return {split: (root / splits[split], top[splits[split]]) for split in names}


def require_known_classes(origin: Path, classes: Iterable[str], known: set[str]) -> None:
    spellings = set(map(naming.class_key, known))
    if unknown := sorted(x for x in set(classes) if naming.class_key(x) not in spellings):
        raise InputError(
            f"{origin} has classes that the training images lack: {abridge(unknown)}. "
            f"Rename or remove them. {suggest(unknown[0], sorted(known))}"
        )
