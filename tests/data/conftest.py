import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from tests.data.container_files import (
    CLASSES,
    NEEDS,
    image,
    npz,
    png,
    write,
    write_cifar,
    write_lmdb,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def make_images(tmp_path):
    """Writes PNG files, whatever their suffix. The n-th name is filled with the value n."""

    def make(*names, mode="L", size=(6, 5)):
        for value, name in enumerate(names):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", size, value).convert(mode).save(path, "PNG")
        return tmp_path

    return make


@pytest.fixture
def noise():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.integers(0, 256, shape, np.uint8)


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """Gives the folder of a data set of six training images, in the format named."""
    monkeypatch.setattr("eqtrain.data.images.copies.keep_apart", dict)  # Its splits share images.

    def sample(kind):
        pytest.importorskip(NEEDS.get(kind, "numpy"))
        folder = tmp_path / kind
        if kind == "cifar":
            inner = folder / "cifar-10-batches-bin"
            write_cifar(inner / "data_batch_1.bin", [[0], [1], [2], [0]])
            write_cifar(inner / "data_batch_2.bin", [[1], [2]], start=4)
            write_cifar(inner / "test_batch.bin", [[2]], start=9)
            write(inner / "batches.meta.txt", "\n".join([*CLASSES, "", ""]).encode())
        elif kind == "lmdb":
            write_lmdb(folder, [npz(image(x)) for x in range(6)])
        elif kind == "tiny":
            for x in range(6):
                write(folder / f"train/n0{x // 2}/images/{x}.JPEG", png(image(x)))
            for x, name in enumerate(["val/images/val_0", "val/images/val_1", "test/images/t"]):
                write(folder / f"{name}.JPEG", png(image(x + 6)))
            lines = b"val_1.JPEG\tn00\t0\t0\t4\t4\r\nval_0.JPEG\tn02\t0\t0\t4\t4\r\n"
            write(folder / "val/val_annotations.txt", lines)
        else:
            with tarfile.open(Path(__file__).with_name("containers.tar.xz")) as archive:
                members = [x for x in archive if x.name.startswith(kind)]
                archive.extractall(tmp_path, members, filter="data")
        return folder

    return sample
