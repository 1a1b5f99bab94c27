"""The binary form of CIFAR-10 and CIFAR-100: rows of one or two labels, and 3 × 32 × 32 bytes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from eqtrain._base.errors import InputError, abridge
from eqtrain.data.formats import contents, stored
from eqtrain.data.images.fields import Field, refuse
from eqtrain.data.images.readers.shards import Records, Shard

_IMAGE_BYTES = 3 * 32 * 32
_CIFAR_10 = re.compile(r"(?:data_batch_(\d+)|test_batch)\.bin")
# The labels that begin a row, each with the file that names its classes, and their number.
_LABELS_10 = {"label": ("batches.meta.txt", 10)}
_LABELS_100 = {
    "coarse_label": ("coarse_label_names.txt", 20),
    "fine_label": ("fine_label_names.txt", 100),
}


def is_batch(path: Path) -> bool:
    if path.name not in ("train.bin", "test.bin"):
        return _CIFAR_10.fullmatch(path.name) is not None
    # Much else is called `train.bin`.
    has_names = path.with_name("fine_label_names.txt").is_file()
    return has_names or path.stat().st_size % (2 + _IMAGE_BYTES) == 0


def read_shards(root: Path, files: Sequence[Path]) -> dict[str, list[Shard]]:
    kinds = {(path.parent, _CIFAR_10.fullmatch(path.name) is None) for path in files}
    if len(kinds) > 1:
        found = abridge(path.relative_to(root) for path in files)
        raise InputError(f"{root} holds several data sets: {found}. Open the folder of one.")
    shards: dict[str, list[Shard]] = {}
    for path in sorted(files, key=lambda path: (len(path.name), path.name)):
        shards.setdefault("test" if "test" in path.name else "train", []).append(_Batch(path))
    numbers = [int(x[1]) for path in files if (x := _CIFAR_10.fullmatch(path.name)) and x[1]]
    if root.is_dir() and len(numbers) < max(numbers, default=0):
        refuse(f"{root} has only the batches {abridge(sorted(numbers))}. Unpack the others too.")
    train = shards.pop("train", None) or shards.pop("test")
    return {"train": train} | shards


class _Batch(Shard):
    channels_first = False

    def fields(self) -> dict[str, Field]:
        classes = {}
        for name, (file, count) in self._labels.items():
            path = self.path.with_name(file)
            classes[name] = contents.read_text(path).split() if path.is_file() else []
            classes[name] = classes[name] or list(map(str, range(count)))
        roles = {name: None if name == "coarse_label" else "label" for name in classes}
        return {"image": Field("image")} | {
            k: Field("number", x, roles[k]) for k, x in classes.items()
        }

    def open(self, image: str, names: Sequence[str]) -> tuple[Records, dict[str, list[Any]]]:
        width = len(self._labels) + _IMAGE_BYTES
        size, rest = divmod(self.path.stat().st_size, width)
        if rest or not size:
            raise InputError(
                f"{self.path} is named like a batch of CIFAR, but is no whole number of its rows "
                f"of {width:,} bytes. Download or unpack it again."
            )
        with stored.reading(self.path):
            rows = np.memmap(self.path, np.uint8, "r", shape=(size, width))
        values = {name: rows[:, list(self._labels).index(name)].tolist() for name in names}
        return _Rows(self.path, size, width), values

    @property
    def _labels(self) -> dict[str, tuple[str, int]]:
        return _LABELS_10 if _CIFAR_10.fullmatch(self.path.name) else _LABELS_100


class _Rows(Records):
    _reads_batches = True

    def __init__(self, path: Path, size: int, width: int) -> None:
        super().__init__(path, size)
        header = stored.Header(0, (size, width), np.dtype(np.uint8))
        self._rows = stored.uncompressed(str(path), path, header)

    def stored(self, index: int) -> UInt8[np.ndarray, "32 32 3"]:
        return self.stored_batch(np.array([index]))[0]

    def stored_batch(
        self, indices: Int[np.ndarray, " batch"]
    ) -> UInt8[np.ndarray, "batch 32 32 3"]:
        planes = self._rows[indices][:, -_IMAGE_BYTES:].reshape(-1, 3, 32, 32)
        return np.moveaxis(planes, 1, -1)
