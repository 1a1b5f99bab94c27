"""What all containers share, and the simple ones. `write_containers.py` wrote the archive."""

import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from eqtrain import EqtrainError, EqtrainWarning, InputError
from eqtrain.data import open_images
from eqtrain.data.commands import inspect, pack
from eqtrain.data.formats import contents, decoding
from tests.data.container_files import (
    ALL,
    CLASSES,
    NEEDS,
    WRITTEN,
    Trap,
    image,
    npz,
    numbers,
    png,
    write,
    write_cifar,
    write_lmdb,
    write_parquet,
    write_tar,
)


@pytest.mark.parametrize("kind", WRITTEN)
def test_what_the_real_writers_wrote_is_read_exactly(sample, kind):
    data = open_images(sample(kind))
    assert [len(part) for part in data] == [6, 3, 2]
    assert data.train.classes == (("0", "1", "2") if kind == "webdataset" else CLASSES)
    assert data.test.labels is None
    for part in data:
        found = numbers(part)
        assert sorted(found) == list(range(len(part)))
        np.testing.assert_array_equal([x["image"] for x in part], list(map(image, found)))
        assert part is data.test or part.labels.tolist() == [x % 3 for x in found]


@pytest.mark.parametrize("kind", WRITTEN)
def test_options_choose_among_the_fields(sample, kind):
    folder = sample(kind)
    train = open_images(folder, target_column="age", group_column="number").train
    assert train.labels is None
    assert train.groups.astype(int).tolist() == (2 * train.targets).tolist() == numbers(train)
    train = open_images(folder, target_columns=["a*e", "number"]).train
    assert train.targets.tolist() == [[x / 2, x] for x in numbers(train)]
    assert open_images(folder, images_only=True).train.labels is None
    with pytest.raises(InputError, match="Did you mean 'age'"):
        open_images(folder, target_column="agee")
    with pytest.raises(InputError, match="no images called 'photo'"):
        open_images(folder, image_column="photo")
    with pytest.raises(InputError, match=r"(?s)outside 0 to 1.*skip_bad_rows"):
        open_images(folder, target_column="age", target_range=(0, 1))
    with pytest.warns(EqtrainWarning, match="3 of the 6 examples"):
        data = open_images(folder, target_column="age", target_range=(0, 1), skip_bad_rows=True)
    assert sorted(numbers(data.train)) == [0, 1, 2]
    for option in {"decimal": ","}, {"channels_first": True}:
        with pytest.warns(EqtrainWarning, match=f"unused: {min(option)}"):
            open_images(folder, **option)


@pytest.mark.parametrize("kind", ALL)
def test_every_format_keeps_the_promises_of_a_source(sample, kind, tmp_path, capsys, monkeypatch):
    folder = sample(kind)
    train = open_images(folder).train
    expected, order = np.array([x["image"] for x in train]), np.array([5, 0, 4, 0, 2])
    with ThreadPoolExecutor(4) as pool:
        for batch in pool.map(train.take, [order] * 16):
            np.testing.assert_array_equal(batch["image"], expected[order])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(train))[3]["image"], expected[3])

    grey = open_images(folder, channels=1).train
    np.testing.assert_array_equal(
        grey[1]["image"][..., 0], Image.fromarray(expected[1]).convert("L")
    )
    dim = open_images(folder, pixel_range=(0, 765)).train
    np.testing.assert_array_equal(dim[1]["image"], (expected[1] / 3).round())
    assert len({train.fingerprint, grey.fingerprint, dim.fingerprint}) == 3

    inspect(folder, json=True)
    assert json.loads(capsys.readouterr().out)["splits"]["train"] == 6
    pack(folder, tmp_path / "packed.h5")
    packed = open_images(tmp_path / "packed.h5").train
    np.testing.assert_array_equal([x["image"] for x in packed], expected)
    np.testing.assert_array_equal(packed.labels, train.labels)

    fingerprint = train.fingerprint
    shutil.move(folder, tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "decode", None)  # Opening decodes nothing.
    assert open_images("moved").train.fingerprint == fingerprint


@pytest.mark.parametrize("kind", ["parquet", "webdataset", "lmdb", "tfrecord"])
def test_a_damaged_image_is_named_and_can_be_replaced(sample, kind, tmp_path):
    files = [png(image(0)), b"no image", png(image(2))]
    if kind == "parquet":
        path = write_parquet(tmp_path / "a.parquet", files)
    elif kind == "webdataset":
        path = write_tar(tmp_path / "a.tar", {f"{i}.png": x for i, x in enumerate(files)})
    elif kind == "lmdb":
        path = write_lmdb(tmp_path, [npz(image(0)), b"no image", npz(image(2))])
    else:
        shard = next((path := sample(kind)).rglob("*train*00000-of*"))
        data = bytearray(shard.read_bytes())
        data[data.index(b"IDAT", data.index(b"IEND")) + 9] ^= 1
        shard.write_bytes(data)
    with pytest.raises(InputError, match=r"record 1 of|1\.png in|key '1' of"):
        open_images(path).train[1]
    train = open_images(path, replace_unreadable=True).train
    with pytest.warns(EqtrainWarning, match="replaced by the next image"):
        np.testing.assert_array_equal(train[1]["image"], train[2]["image"])


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [(kind, "*train*0*") for kind in WRITTEN] + [("cifar", "*_1.bin"), ("lmdb", "data.mdb")],
)
def test_a_truncated_file_is_named(sample, kind, pattern):
    path = min((folder := sample(kind)).rglob(pattern))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(InputError, match=path.name):
        open_images(folder)


@pytest.mark.parametrize("kind", [*WRITTEN, "lmdb"])
def test_limits_on_size_hold(sample, kind, monkeypatch):
    train = open_images(folder := sample(kind)).train
    with monkeypatch.context() as patch, pytest.raises(InputError, match="too large"):
        patch.setattr(contents, "MAX_RECORD_BYTES", 10)
        train[0]
    monkeypatch.setattr(contents, "MAX_EXAMPLES", 5)
    with pytest.raises(InputError, match="exceeds 5"):
        open_images(folder)


@pytest.mark.parametrize("kind", ["parquet", "lmdb"])
def test_a_missing_extra_is_named(sample, kind, monkeypatch):
    folder = sample(kind)
    monkeypatch.setitem(sys.modules, NEEDS[kind], None)
    with pytest.raises(EqtrainError, match=rf"eqtrain\[{kind}\]"):
        open_images(folder)


def test_cifar_10_and_100(sample, tmp_path):
    data = open_images(sample("cifar"))
    np.testing.assert_array_equal(data.train[4]["image"], image(4, (32, 32, 3)))
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 2] * 2, [2])
    assert data.train.classes == CLASSES
    write_cifar(tmp_path / "100/train.bin", [[19, 99], [3, 7]])
    write_cifar(tmp_path / "100/test.bin", [[0, 1]], start=2)
    fine = open_images(tmp_path / "100").train
    coarse = open_images(tmp_path / "100", label_column="coarse_label").train
    np.testing.assert_array_equal(fine[1]["image"], image(1, (32, 32, 3)))
    assert (fine.labels.tolist(), len(fine.classes)) == ([99, 7], 100)
    assert (coarse.labels.tolist(), len(coarse.classes)) == ([19, 3], 20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_class_names_are_read_as_they_were_saved(tmp_path, encoding):
    write_cifar(tmp_path / "data_batch_1.bin", [[0], [1], [2]])
    (tmp_path / "batches.meta.txt").write_bytes("Bär\r\nBör\r\ncafé\r\n".encode(encoding))
    assert open_images(tmp_path).train.classes == ("Bär", "Bör", "café")


def test_labels_in_windows_1252_stay_apart():
    labels = np.array([name.encode("cp1252") for name in ("Bör", "Bär")])
    source = open_images({"images": np.zeros((2, 5, 5), np.uint8), "labels": labels}).train
    assert (source.classes, source.labels.tolist()) == (("Bär", "Bör"), [1, 0])


def test_tiny_imagenet(sample):
    data = open_images((folder := sample("tiny")).parent)
    assert data.train.classes == data.valid.classes == ("n00", "n01", "n02")
    assert (data.train.labels.tolist(), data.valid.labels.tolist()) == ([0, 0, 1, 1, 2, 2], [2, 0])
    assert (numbers(data.valid), data.test.labels) == ([6, 7], None)
    (folder / "ages.csv").write_text("file,age\ntrain/n00/images/1.JPEG,7\n")
    assert numbers(open_images(folder, target_column="age").train) == [1]
    (folder / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\n")
    with pytest.raises(InputError, match=r"val_annotations\.txt gives no class for val_1"):
        open_images(folder)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("cifar-10-batches-py/data_batch_1", "binary form"),
        ("cifar-100-python/meta", "binary form"),
        ("train_32x32.mat", "loadmat"),
        ("shard-0.tar.gz", "decompress"),
        ("a.tfrecord-00000-of-00001", "TFDS"),
        ("train.bin", "eqtrain reads"),
        ("deep/down/notes.xyz", "eqtrain reads"),
    ],
)
def test_other_files_are_named(tmp_path, name, fix):
    write(tmp_path / name, pickle.dumps(Trap()))
    for path in [tmp_path] if fix == "eqtrain reads" else [tmp_path, tmp_path / name]:
        with pytest.raises(InputError, match=f"{Path(name).name}.*{fix}") as caught:
            open_images(path)
        assert not {"empty", "damaged"} & set(str(caught.value).split())


def test_a_pointer_of_git_lfs_is_named(tmp_path):
    write(tmp_path / "train-0.parquet", b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        open_images(tmp_path)


def test_images_tables_and_arrays_come_before_a_container_beside_them(tmp_path):
    for name in "files", "arrays", "table":
        (tmp_path / name).mkdir()
        write_tar(tmp_path / name / "a.tar", {"0.png": png(image(0))})
    write(tmp_path / "files/no_suffix", png(image(1)))
    np.save(tmp_path / "arrays/x.npy", np.stack([image(2)]))
    assert numbers(open_images(tmp_path / "files").train) == [1]
    assert numbers(open_images(tmp_path / "arrays").train) == [2]
    write(tmp_path / "elsewhere/a.png", png(image(3)))
    options = {"target_column": "age", "image_folder": tmp_path / "elsewhere"}
    (tmp_path / "table/a.csv").write_text("file,age\na.png,7\n")
    assert numbers(open_images(tmp_path / "table", **options).train) == [3]


def test_the_picture_of_a_readme_is_not_the_data(sample):
    write((folder := sample("parquet")) / "README.md", b"")
    write(folder / "banner.png", png(image(0)))
    with pytest.warns(EqtrainWarning, match=r"banner\.png"):
        assert len(open_images(folder).train) == 6
