import contextlib
import errno
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from eqtrain import EqtrainWarning, InputError, Loader
from eqtrain.data import concatenate, mix, open_images, split
from eqtrain.data.loader import loader_settings, without_stand_ins
from tests.data.reading import column, shades


def test_a_flat_folder(make_images):
    data = open_images(make_images("b.png", "a.png", "c.png"))
    assert (data.valid, data.test, data.train.classes) == (None, None, None)
    assert shades(data.train) == [1, 0, 2]
    assert {key: x.shape for key, x in data.train[-1].items()} == {"image": (5, 6, 1)}
    assert Path(data.train.name(0)).name == "a.png"


def test_an_untidy_folder_gives_the_same_as_a_tidy_one(make_images):
    images = "cat/A.JPG", "cat/deep/er/b.Png", "cat/no suffix", "собака/犬 1.jpeg"
    litter = "cat/._A.JPG", "__MACOSX/cat/A.JPG", ".ipynb_checkpoints/a.png", "cat/.old/a.png"
    root = make_images(*images, *litter)
    for name in ".DS_Store", "cat/Thumbs.db", "cat/desktop.ini", "README", "notes.txt":
        (root / name).write_text("no image")
    (root / "empty").mkdir()
    source = open_images(root).train
    assert shades(source) == [0, 1, 2, 3]
    assert source.classes == ("cat", "собака")
    assert column(source, "label").tolist() == [0, 0, 0, 1]


def test_order_ignores_the_file_system(make_images, monkeypatch):
    composed = "Z.png", "a.png", "f.png", "é.png"
    root = make_images(*(f"one/{name}" for name in composed))
    make_images(*(f"two/{unicodedata.normalize('NFD', name)}" for name in composed))
    one, scandir = open_images(root / "one").train, os.scandir
    monkeypatch.setattr(os, "scandir", lambda x: contextlib.nullcontext(list(scandir(x))[::-1]))
    two = open_images(root / "two").train
    assert shades(one) == shades(two) == [0, 1, 2, 3]
    assert one.fingerprint == two.fingerprint


def test_links_are_followed_but_not_in_circles(make_images):
    root = make_images("data/a/0.png", "elsewhere/1.png", "2.png")
    (root / "data/b").symlink_to(root / "elsewhere")
    (root / "data/b/2.png").symlink_to(root / "2.png")
    (root / "data/a/loop").symlink_to(root / "data")
    assert shades(open_images(root / "data").train) == [0, 1, 2]
    (root / "2.png").unlink()
    with pytest.raises(InputError, match=r"b/2\.png"):
        open_images(root / "data").train[2]
    shutil.rmtree(root / "elsewhere")
    with pytest.warns(EqtrainWarning, match="data/b, a link"):
        open_images(root / "data")


@pytest.mark.parametrize(
    "train, valid",
    [
        ("train", "val"),
        ("Training", "Validation"),
        ("zip/train", "zip/test"),
        ("train2017", "val2017"),
        ("seg_train", "seg_test"),
    ],
)
def test_splits_share_the_classes_of_training(train, valid, make_images):
    data = open_images(
        make_images(f"{train}/a/0.png", f"{train}/b/1.png", f"{valid}/b/2.png"),
        validate_on_test=True,
    )
    assert (shades(data.train), shades(data.valid), data.test) == ([0, 1], [2], None)
    assert (data.valid[0]["label"], data.valid.classes) == (1, ("a", "b"))


def test_three_splits(make_images):
    data = open_images(make_images("train/a.png", "val/a.png", "test/a.png"))
    assert list(map(shades, data)) == [[0], [1], [2]]


@pytest.mark.parametrize("test", ["test/2.png", "test/unknown/2.png"])
def test_test_images_without_labels_do_not_validate(test, make_images):
    data = open_images(make_images("train/a/0.png", "train/b/1.png", test))
    assert (data.valid, shades(data.test), data.test.labels) == (None, [2], None)


@pytest.mark.parametrize("classes", [("bus", "train"), ("steam_train", "test_tube"), ("2", "10")])
def test_class_names(classes, make_images):
    data = open_images(make_images(*(f"{name}/a.png" for name in classes)))
    assert (data.train.classes, data.valid) == (classes, None)
    assert column(data.train, "label").tolist() == shades(data.train)


@pytest.mark.parametrize(
    "names, message",
    [
        (
            ["train/cat/a.png", "train/dog/a.png", "val/cats/a.png"],
            "lack: cats.*Did you mean 'cat'",
        ),
        (["train/a.png", "val/a.png", "extra/a.png"], "also images in extra"),
        (["test/a.png", "val/a.png"], "no folder to train on"),
        ([".hidden.png"], "empty"),
    ],
)
def test_unclear_layouts_are_refused(names, message, make_images):
    with pytest.raises(InputError, match=message):
        open_images(make_images(*names))


@pytest.mark.parametrize(
    "names, message",
    [
        (["a/0.png", "b/1.png", "preview.png"], r"no labels.*preview\.png"),
        (["a.png", "b.HEIC"], r"Left out 1.*b\.HEIC"),
        (["train/a.png", "val/a.png", "preview.png"], r"Left out.*preview\.png"),
        (["train/a/0.png", "train/b/0.png", "extra/0.png"], "train is read as a class"),
    ],
)
def test_doubtful_layouts_are_reported(names, message, make_images):
    with pytest.warns(EqtrainWarning, match=message):
        open_images(make_images(*names))


def test_images_only_asks_nothing_of_the_layout(make_images):
    source = open_images(make_images("a/0.png", "b.png"), images_only=True).train
    assert (shades(source), source.labels) == ([0, 1], None)


def test_wrong_paths(make_images):
    root = make_images("photos/a.png")
    with pytest.raises(InputError, match=r"no file or folder .*fotos.*Did you mean 'photos'"):
        open_images(root / "fotos")
    with pytest.raises(InputError, match="single image"):
        open_images(root / "photos/a.png")
    with pytest.raises(InputError, match="no table in which to look for age"):
        open_images(root / "photos", target_column="age")


def test_one_colour_image_makes_the_data_set_rgb(make_images):
    root = make_images("train/a.png", "val/a.png")
    Image.new("RGB", (6, 5), (255, 0, 0)).save(root / "val/b.png")
    assert column(open_images(root).train, "image").shape == (1, 5, 6, 3)
    assert shades(open_images(root, channels=1).valid) == [1, 76]


def test_colour_that_the_sample_missed_is_reported(make_images, monkeypatch):
    monkeypatch.setattr("eqtrain.data.images.readers.folders.ImageFiles.sample_size", 2)
    root = make_images("a.png", "c.png")
    Image.new("RGB", (6, 5), (255, 0, 0)).save(root / "b.png")
    with pytest.raises(InputError, match=r"b\.png is in colour.*channels"):
        Loader(open_images(root).train, 3).batch(0)
    assert Loader(open_images(root, channels=1).train, 3).batch(0)["image"].shape == (3, 5, 6, 1)


def test_mixed_sizes_name_both_files(make_images):
    make_images("a.png")
    source = open_images(make_images("b.png", size=(7, 7))).train
    with pytest.raises(InputError, match=r"a\.png and .*b\.png.*transform"):
        Loader(source, 2, shuffle=False).batch(0)


@pytest.mark.parametrize("workers", [0, 4])
def test_a_damaged_file_is_an_error_or_is_replaced(workers, make_images):
    root = make_images("a/0.png", "a/1.png", "b/2.png", "b/3.png")
    for name in "a/1.png", "b/3.png":
        (root / name).write_bytes((root / name).read_bytes()[:45])
    with pytest.raises(InputError, match=r"a/1\.png"):
        next(iter(Loader(open_images(root).train, 4, shuffle=False, workers=workers)))
    source = open_images(root, replace_unreadable=True).train
    loader = Loader(source, 4, shuffle=False, workers=workers)
    with pytest.warns(EqtrainWarning) as caught, contextlib.closing(iter(loader)) as batches:
        batch = [next(batches) for _ in range(3)][-1]
    assert (batch["image"][:, 0, 0, 0].tolist(), batch["label"].tolist()) == (
        [0, 2, 2, 0],
        [0, 1, 1, 0],
    )
    assert len(caught) == 2
    assert set(source.replaced) == {str(root / "a/1.png"), str(root / "b/3.png")}


@pytest.mark.filterwarnings("ignore:.*It is left out")
def test_joined_sources_are_evaluated_without_stand_ins(make_images):
    root = make_images("a/0.png", "a/1.png", "b/2.png", "b/3.png")
    (root / "a/1.png").write_bytes(b"")
    a, b = (open_images(root / x, replace_unreadable=True).train for x in "ab")
    for joined in mix([a, b], [1, 1]), concatenate([a, list(b)]):
        assert shades(without_stand_ins(Loader(joined, 1)).source) == [0, 2, 3]


def test_a_passing_fault_of_the_system_replaces_nothing(make_images, monkeypatch):
    source = open_images(make_images("a.png", "b.png"), replace_unreadable=True).train

    def fail(*args, **kwargs):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(Image, "open", fail)
    with pytest.raises(InputError, match=r"a\.png: Too many open files"):
        source[0]
    assert not source.replaced


@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")
def test_a_replacement_never_crosses_a_split(make_images):
    root = make_images(*(f"{i:02}.png" for i in range(20)))
    for i in range(0, 20, 3):
        (root / f"{i:02}.png").write_bytes(b"")
    rest, held_out = split(open_images(root, replace_unreadable=True).train, 0.5)
    assert not set(shades(rest)) & set(shades(held_out))
    for path in root.iterdir():
        path.write_bytes(b"")
    with pytest.raises(InputError, match="too many to replace"):
        rest[0]


def test_the_fingerprint_follows_the_data_and_not_its_place(make_images, monkeypatch):
    root = make_images("here/a/0.png", "here/b/1.png")
    monkeypatch.chdir(root)
    source = open_images("here").train
    monkeypatch.chdir(root / "here")
    moved = shutil.copytree(root / "here", root / "there")
    assert loader_settings(Loader(open_images(moved).train, 1))["fingerprint"] == source.fingerprint
    Image.fromarray(np.eye(5, 6, dtype=np.uint8)).save(moved / "a/0.png")
    assert open_images(moved).train.fingerprint != source.fingerprint
