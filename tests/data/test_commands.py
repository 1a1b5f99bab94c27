import json
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
import tyro
from PIL import Image

from eqtrain import EqtrainWarning, InputError, Loader
from eqtrain.data import open_images, resize_and_crop
from eqtrain.data.commands import inspect, pack
from tests.data.reading import column, shades


def run(command, *arguments):
    tyro.cli(command, args=list(map(str, arguments)))


@pytest.fixture
def report(capsys):
    def report(*arguments):
        capsys.readouterr()
        run(inspect, *arguments, "--json")
        return json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def photos(tmp_path, noise):
    """A folder with splits, classes and mixed sizes, and its images in order."""
    sizes = {
        "train/cat/a": (9, 12),
        "train/犬/b": (700, 600),
        "train/犬/c": (5, 5),
        "val/犬/d": (8, 6),
    }
    images = [noise(*size, 3) for size in sizes.values()]
    for name, image in zip(sizes, images, strict=True):
        (path := tmp_path / "photos" / f"{name}.bmp").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return tmp_path / "photos", images


def test_inspect_a_folder(photos, report, capsys):
    folder, images = photos
    pixels = np.concatenate([image.ravel() for image in images]) / 255
    assert report(folder, "--strict") == {
        "format_version": 1,
        "path": str(folder),
        "examples": 4,
        "usable": 4,
        "splits": {"train": 3, "valid": 1},
        "images_read": 4,
        "channels": 3,
        "heights": [5, 700],
        "widths": [5, 600],
        "pixel_mean": pytest.approx(pixels.mean()),
        "pixel_std": pytest.approx(pixels.std()),
        "classes": {"cat": 1, "犬": 3},
        "problems": [],
    }
    assert report(folder, "--sample", 1)["images_read"] == 2
    run(inspect, folder)
    assert "2: cat (1), 犬 (3)" in capsys.readouterr().out


def test_inspect_finds_what_is_wrong(photos, report):
    folder, _ = photos
    (folder / "train/犬/c.bmp").write_bytes(b"BM")
    (folder / "val/犬/d.bmp").write_bytes((folder / "train/cat/a.bmp").read_bytes())
    (folder / "train/cat/e.heic").touch()
    found = report(folder)
    assert (found["examples"], found["usable"]) == (4, 3)
    damaged, leaked, unsupported = found["problems"]
    assert "c.bmp" in damaged and "d.bmp is the same as" in leaked and "e.heic" in unsupported
    with pytest.raises(InputError, match="3 were found"):
        report(folder, "--strict")


def test_inspect_a_table(make_images, report, capsys):
    table = make_images("a.png", "b.png", "c.png") / "t.csv"
    table.write_text(
        "name;age;who;split\na.png;1,5;p;train\nb.png;;q;train\nlost.png;4;q;val\nc.png;0,5;p;val"
    )
    options = "--image-column", "name", "--target-column", "age", "--group-column", "who"
    found = report(table, *options)
    assert (found["examples"], found["usable"], found["target_mean"]) == (4, 2, 2)
    assert found["problems"] == [
        f"{table}, row 3: age is missing",
        f"{table}, row 4: there is no image 'lost.png'",
        "These groups are in more than one split: p.",
    ]
    run(inspect, table, *options)
    assert "row 4: there is no image 'lost.png'" in capsys.readouterr().out


def test_inspect_a_table_whose_images_are_elsewhere(tmp_path, report):
    (tmp_path / "t.csv").write_text("file,target\na.png,1\nb.png,2")
    found = report(tmp_path / "t.csv")
    assert (found["examples"], found["usable"], found["target_mean"]) == (2, 0, 1.5)


def test_the_contact_sheet_shows_the_images_in_order(make_images):
    root = make_images("data/a.png", "data/b.png", "data/c.png")
    run(inspect, root / "data", "--sheet", root / "sheet.png")
    with Image.open(root / "sheet.png") as sheet:
        centres = [(sheet.width * x // 6, sheet.height // 2) for x in (1, 3, 5)]
        assert [sheet.getpixel(centre)[0] for centre in centres] == [0, 1, 2]
    with pytest.raises(InputError, match="not as eqtrain wrote it"):
        run(inspect, root / "data", "--sheet", root / "data/b.png")
    assert shades(open_images(root / "data").train) == [0, 1, 2]


def test_a_store_holds_what_the_folder_does(photos, tmp_path):
    folder, images = photos
    run(pack, folder, store := tmp_path / "store.h5")
    train, valid, _ = open_images(store)
    np.testing.assert_equal([example["image"] for example in (*train, *valid)], images)
    assert (train.labels.tolist(), valid.labels.tolist()) == ([0, 1, 1], [1])
    assert (valid.classes, valid.name(0)) == (("cat", "犬"), str(folder / "val/犬/d.bmp"))
    np.testing.assert_equal(pickle.loads(pickle.dumps(train))[2], train[2])
    assert open_images(store, channels=1).train[0]["image"].shape == (9, 12, 1)
    with pytest.raises(InputError, match=r"a\.bmp and .*b\.bmp"):
        Loader(train, 2, shuffle=False).batch(0)
    with h5py.File(store) as file:
        assert file["train/sizes"][:].tolist() == [[9, 12], [700, 600], [5, 5]]
        np.testing.assert_array_equal(file["train/pixels"][-75:], images[2].ravel())


def test_a_store_that_was_compressed_afterwards_still_reads(photos, tmp_path):
    folder, images = photos
    run(pack, folder, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        pixels = file.pop("train/pixels")[:]
        file.create_dataset("train/pixels", data=pixels, compression="lzf")
    np.testing.assert_equal([x["image"] for x in open_images(tmp_path / "a.h5").train], images[:3])


def test_an_open_store_outlives_its_replacement(photos, tmp_path):
    folder, images = photos
    run(pack, folder, tmp_path / "a.h5")
    source = open_images(tmp_path / "a.h5").train
    run(pack, folder, tmp_path / "a.h5", "--overwrite", "--size", 2, 2)
    np.testing.assert_array_equal(source[1]["image"], images[1])


def test_pack_reports_progress_in_plain_lines(tmp_path, noise, capsys, monkeypatch):
    monkeypatch.setattr("eqtrain.data.prefetch._SECONDS_BETWEEN_LINES", 0)
    np.save(tmp_path / "a.npy", noise(20, 5, 5))
    run(pack, tmp_path / "a.npy", tmp_path / "a.h5")
    out, err = capsys.readouterr()
    assert err == "Packing train: 16 of 20\nPacking train: 20 of 20\n"
    assert out.startswith("Packed 20 images")


def test_pack_resizes(photos, tmp_path):
    folder, images = photos
    run(pack, folder, tmp_path / "a.h5", "--size", 4, 6)
    batch = open_images(tmp_path / "a.h5").train.take(np.array([2, 0, 1]))
    np.testing.assert_array_equal(
        batch["image"], [resize_and_crop(images[i], (4, 6)) for i in (2, 0, 1)]
    )
    run(pack, folder, tmp_path / "b.h5", "--shorter-side", 6)
    sizes = [example["image"].shape[:2] for example in open_images(tmp_path / "b.h5").train]
    assert sizes == [(6, 8), (7, 6), (5, 5)]


def test_pack_keeps_targets_and_groups(make_images):
    root = make_images("a.png", "b.png")
    (root / "t.csv").write_text("file,age,who\nb.png,1.5,ann\na.png,200,bob")
    run(pack, root / "t.csv", root / "a.h5", "--target-column", "age", "--group-column", "who")
    source = open_images(root / "a.h5", target_column="age").train
    assert (shades(source), column(source, "target").tolist()) == ([1, 0], [1.5, 200])
    assert source.groups.tolist() == ["ann", "bob"]
    with pytest.raises(InputError, match="outside 0 to 120"):
        open_images(root / "a.h5", target_range=(0, 120))
    with pytest.raises(InputError, match="holds no labels"):
        open_images(root / "a.h5", label_column="finding")


def test_pack_loses_nothing(make_images):
    root = make_images("data/a/0.png", "data/a/1.png", "data/b/2.png")
    np.savez(root / "own.npz", x=np.zeros((2, 5, 5)))
    run(pack, root / "data", store := root / "store.h5")
    (root / "data/a/1.png").write_bytes(b"")
    before = {path: path.read_bytes() for path in root.glob("*.*")}
    for arguments, message in [
        ((root / "data", store), "--overwrite"),
        ((root / "data", store, "--overwrite"), r"1\.png.*--skip-unreadable"),
        ((store, store, "--overwrite"), "another name"),
        ((store, root / "own.npz", "--overwrite"), "no store"),
    ]:
        with pytest.raises(InputError, match=message):
            run(pack, *arguments)
        assert {path: path.read_bytes() for path in root.glob("*.*")} == before
    with pytest.warns(EqtrainWarning, match=r"1\.png"):
        run(pack, root / "data", store, "--overwrite", "--skip-unreadable")
    source = open_images(store).train
    assert (shades(source), source.labels.tolist()) == ([0, 2], [0, 1])


def test_a_full_disk_leaves_no_store(photos, tmp_path):
    code = f"""
import resource, signal, sys, pathlib, eqtrain
from eqtrain.data.commands import pack
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    pack(pathlib.Path({str(photos[0])!r}), pathlib.Path({str(tmp_path / "a.h5")!r}))
except eqtrain.StorageError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "a.h5: File too large" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda file: file.attrs.modify("format_version", 3), "version 3.*Upgrade"),
        (lambda file: file["train/sizes"].__setitem__(0, 10**9), "damaged"),
        (lambda file: file.pop("train/names"), "damaged"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_refused(damage, message, make_images):
    root = make_images("data/a.png")
    run(pack, root / "data", root / "a.h5")
    with h5py.File(root / "a.h5", "r+") as file:
        damage(file)
    with pytest.raises(InputError, match=message):
        open_images(root / "a.h5")
