"""Folders of image files: flat or by class, with or without splits."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from eqtrain._base.errors import InputError, abridge, suggest, warn
from eqtrain.data import contents, naming
from eqtrain.data.formats import decoding
from eqtrain.data.images import fingerprints
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import Options
from eqtrain.data.source import Source, evenly_spaced

CHANNEL_SAMPLE = 1000


class ImageFiles(Source):
    """The pixels of the files `names` below `root`. With `channels=None`, each keeps its own."""

    def __init__(
        self,
        root: Path,
        names: Sequence[str],
        channels: int | None,
        pixel_range: tuple[float, float] | None = None,
    ) -> None:
        self._root_as_given, self._root = root, root.absolute()
        self._names, self._channels, self._pixel_range = names, channels, pixel_range

    def __len__(self) -> int:
        return len(self._names)

    def example(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        path = os.path.join(self._root, self._names[index])  # noqa: PTH118 (faster)
        return decoding.decode(path, self._channels, np.uint8, self._pixel_range)

    def name(self, index: int) -> str:
        return str(self._root_as_given / self._names[index])

    @functools.cached_property
    def contents(self) -> Any:
        return contents.of_files(
            self._root, self._names, contents.file_sizes(self._root, self._names)
        )

    @property
    def fingerprint(self) -> str:
        return fingerprints.of_files(self._root, self._names, self._departures)

    @functools.cached_property
    def _departures(self) -> list[Any]:
        return fingerprints.departures(self._root, self._names, self._pixel_range)


def count_channels(root: Path, names: Sequence[str]) -> int:
    """3 if the header of any file in an evenly spaced sample says colour, and otherwise 1."""
    for index in evenly_spaced(len(names), CHANNEL_SAMPLE):
        # A damaged file is reported when its turn comes.
        with contextlib.suppress(decoding.UnreadableImage):
            if not decoding.is_grey_file(root / names[index]):
                return 3
    return 1


def open_files(
    root: Path,
    names: Sequence[str],
    requested: int | None,
    channels: int,
    *,
    pixel_range: tuple[float, float] | None = None,
    **annotations: Any,
) -> ImageSource:
    """The files `names` below `root`, as a source.

    Args:
        root: The folder to which the names are relative.
        names: The image files.
        requested: The number of channels that the user asked for, if any.
        channels: The number to use: the requested one, or else that of `count_channels`.
        pixel_range: The values of black and white, if the user gave them.
        **annotations: Any of the `labels`, `classes`, `targets` and `groups` of an `ImageSource`.
    """
    # The sample may have missed colour images. To notice them, files keep their own channels, and
    # the `ImageSource` converts them with a warning.
    assumed_grey = requested is None and channels == 1
    files = ImageFiles(root, names, None if assumed_grey else channels, pixel_range)
    return ImageSource(files, channels, _assumed_grey=assumed_grey, **annotations)


def open_folder(root: Path, names: list[str], options: Options) -> dict[str, ImageSource]:
    """The images `names` below `root`, by split."""
    # Archives often unpack into a folder that holds nothing but the real one.
    while len(top := _by_subfolder(names)) == 1 and "" not in top:
        subfolder, names = top.popitem()
        root /= subfolder
    channels = options.channels or count_channels(root, names)
    sources, classes = {}, None
    for split, (folder, files) in _by_split(root, names).items():
        annotations = {}
        subfolders = None if options.images_only else _class_of_each(folder, files)
        if subfolders and split == "train":
            classes = naming.sort_classes(subfolders)
        if (
            subfolders
            and classes
            and not (split == "test" and _is_unlabelled_folder(subfolders, classes))
        ):
            _require_known_classes(folder, subfolders, classes)
            annotations = {"labels": naming.to_labels(subfolders, classes), "classes": classes}
        sources[split] = open_files(
            folder,
            files,
            options.channels,
            channels,
            pixel_range=options.pixel_range,
            **annotations,
        )
    return sources


def _by_subfolder(names: Sequence[str]) -> dict[str, list[str]]:
    """Groups paths by their first folder, which is cut off. Files in no folder are under `""`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        first, slash, rest = name.partition("/")
        groups.setdefault(first if slash else "", []).append(rest or first)
    return groups


def _by_split(root: Path, names: list[str]) -> dict[str, tuple[Path, list[str]]]:
    """Each split's folder, and its images relative to that. Without splits, all are "train"."""
    top = _by_subfolder(names)
    splits = find_split_folders([name for name in top if name])
    if len(splits) < 2:  # One such name is no split: beside `bus` and `car`, `train` is a class.
        inner = _by_subfolder(top[splits["train"]]) if "train" in splits else {}
        if len(inner) > 1 and "" not in inner:
            warn(
                f"{root / splits['train']} is read as a class, since there is no val or test "
                "beside it. If it holds the classes, open it instead."
            )
        return {"train": (root, names)}
    if "train" not in splits:
        raise InputError(f"{root} has no folder to train on. Open one of {abridge(top)} instead.")
    if "" in top:
        warn(f"Left out the images beside the splits of {root}: {abridge(top[''])}.")
    others = [name for name in top if name and name not in splits.values()]
    if others:
        raise InputError(
            f"{root} has the splits {abridge(splits.values())}, but also images in "
            f"{abridge(others)}. Move those away, or open {root / splits['train']} alone."
        )
    return {
        split: (root / splits[split], top[splits[split]])
        for split in ("train", "valid", "test")
        if split in splits
    }


def find_split_folders(subfolders: Sequence[str]) -> dict[str, str]:
    """The subfolder of each split, such as `train` and `val`, or `seg_train` and `seg_test`.

    Names that differ only in the split's word and a trailing number form a family, and the largest
    family is chosen.
    """
    families: dict[tuple[str, ...], dict[str, str]] = {(): {}}
    for name in subfolders:
        split, others = naming.separate_split(re.sub(r"\d+$", "", name))
        if split:
            families.setdefault(tuple(others), {})[split] = name
    return max(families.values(), key=len)


def _class_of_each(folder: Path, names: Sequence[str]) -> list[str] | None:
    """Each image's first subfolder, or `None` if some images are in no subfolder."""
    loose = [name for name in names if "/" not in name]
    if not loose:
        return [naming.normalized(name.partition("/")[0]) for name in names]
    if len(loose) < len(names):
        warn(
            f"The images in {folder} get no labels, because some are in no subfolder: "
            f"{abridge(loose)}. If the subfolders are classes, move these into one."
        )
    return None


def _is_unlabelled_folder(subfolders: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether all images are in one subfolder that is no class, like a contest's `test/unknown`."""
    return len(set(subfolders)) == 1 and subfolders[0] not in classes


def _require_known_classes(folder: Path, subfolders: Sequence[str], classes: Sequence[str]) -> None:
    if unknown := sorted(set(subfolders) - set(classes)):
        raise InputError(
            f"{folder} has classes that the training images lack: {abridge(unknown)}. "
            f"Rename or remove them. {suggest(unknown[0], classes)}"
        )
