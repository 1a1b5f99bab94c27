"""Splits and classes are those that the data declares, and no image is on both sides."""

import io
import json
import tarfile
import types

import numpy as np
import pytest
from PIL import Image

from eqtrain import EqtrainWarning, InputError
from eqtrain.data import concatenate, open_images, split
from eqtrain.data.commands import pack
from eqtrain.data.images.readers import file_lookup
from eqtrain.recipes.superres import config as superres_config, data as superres_data
from tests.data.reading import shades


def parts(data):
    return [part and shades(part) for part in data]


def names(source):
    return [source.classes[label] for label in source.labels]


@pytest.fixture
def load(make_images):
    root = make_images(*(f"{n}.png" for n in range(4)))

    def load(name, cells, **options):
        rows = "".join(f"{n}.png,{cell}\n" for n, cell in enumerate(cells.split()))
        (root / "table.csv").write_text(f"file,{name}\n{rows}")
        return open_images(root / "table.csv", **options)

    return load


@pytest.mark.parametrize(
    "name, cells, options",
    [
        ("is_valid", "False False False True", {}),
        ("is_training_image", "1 1 1 0", {}),
        ("IsTest", "no no no yes", {}),
        ("set", "train train train dev", {}),
        ("Usage", "Training Training Training PublicTest", {}),
        ("origin", "train2017 train2017 train2017 val2017", {}),
        ("split", "train_set train_set train_set holdout", {}),
        ("set", "trainval train_val restval test", {}),
        ("partition", "0 0 0 1", {"split_column": "partition"}),
        ("valid", "0 0 0 1", {"split_column": "valid"}),
        ("a,b", "train,val train,train train,train val,train", {"split_column": "a"}),
    ],
)
def test_a_column_declares_the_splits(name, cells, options, load):
    assert parts(load(name, cells, validate_on_test=True, **options)) == [[0, 1, 2], [3], None]


@pytest.mark.parametrize(
    "name, cells",
    [
        ("split", "0 1 2 0"),
        ("split", "val val test test"),
        ("kfold", "0 1 2 3"),
        ("valid", "0 0 0 1"),
        ("is_valid", "1 1 1 0"),
        ("stage", "train train extra val"),
        ("set", "train val NA train"),
        ("dataset", "train train train val_seen"),
        ("a,b", "train,val train,train train,train val,train"),
    ],
)
def test_an_unclear_column_is_named(name, cells, load):
    with pytest.raises(InputError, match=f"'{name.split(',')[0]}'.*split_column"):
        load(name, cells)
    assert len(load(name, cells, split_column="").train) == 4


def test_other_columns_declare_nothing(load):
    assert len(load("vehicle", "train bus car train").train) == 4
    assert load("label", "train test test train").train.classes == ("test", "train")
    with pytest.raises(InputError, match=r"Row 2 .* the split '0'"):
        load("fold", "0 1 2 3", split_column="fold")


def test_paths_and_lists_declare_splits(make_images):
    root = make_images("all/train/0.png", "all/train/1.png", "all/val/2.png")
    (table := root / "labels.csv").write_text("file\n0.png\n1.png\n2.png\n")
    assert parts(open_images(table)) == [[0, 1], [2], None]
    table.write_text("file\n0.png\n1.png\n")
    for data, listing in (table, root), (root / "all/train", root / "all/train/meta"):
        listing.mkdir(exist_ok=True)
        (listing / "test_list.txt").write_text("1.png\n")
        assert parts(open_images(data)) == [[0], None, [1]]
        (listing / "train_test_split.txt").write_text("1 0\n2 1\n")
        with pytest.raises(InputError, match=r"train_test_split\.txt may declare"):
            open_images(data)


@pytest.mark.parametrize("as_examples", [False, True])
def test_an_array_or_a_field_declares_the_splits(as_examples):
    images = np.arange(2, 6, dtype=np.uint8)[:, None, None] * np.ones((6, 6), np.uint8)
    data = {"image": images, "set": np.array(["train", "val", "train", "test"])}
    if as_examples:
        data = [{key: x[n] for key, x in data.items()} for n in range(4)]
    assert parts(open_images(data)) == [[2, 4], [3], [5]]


def test_a_table_for_each_split(make_images):
    root = make_images("0.png", "1.png", "2.png", "3.png")
    (root / "train.csv").write_text("file,kind\n0.png,ant\n1.png,bee\n")
    (root / "valid.csv").write_text("file,kind\n2.png,bee\n")
    (root / "test.csv").write_text("file\n3.png\n")
    data = open_images(root, label_column="kind")
    assert parts(data) == [[0, 1], [2], [3]] and data.valid.labels.tolist() == [1]
    paths = {"train": root / "train.csv", "val": root / "valid.csv"}
    assert open_images(paths, label_column="kind").valid.labels.tolist() == [1]
    with pytest.warns(EqtrainWarning, match="2 of the 2 train images are also in valid"):
        open_images(paths | {"val": paths["train"]})


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_metadata_beside_the_images(suffix, make_images):
    root = make_images("train/a/0.png", "train/b/1.png", "validation/c/2.png")

    def write(folder, key, rows):
        lines = [f"file_name,{key}", *map(",".join, rows.items())]
        if suffix == "jsonl":
            lines = [json.dumps({"file_name": name, key: x}) for name, x in rows.items()]
        (root / folder / f"metadata.{suffix}").write_text("\n".join(lines))

    plain = open_images(root / "train").train.fingerprint
    for key, rows in ("text", {"a/0.png": "A cat"}), ("label", {"b/1.png": "b", "a/0.png": "a"}):
        write("train", key, rows)
        assert open_images(root / "train").train.fingerprint == plain
    write("train", "label", {"a/0.png": "dog"})
    with pytest.warns(EqtrainWarning, match="Left out 1 images"):
        assert names(open_images(root / "train").train) == ["dog"]
    write("train", "label", {"lost.png": "dog"})
    with pytest.raises(InputError, match="no image 'lost"), pytest.warns(EqtrainWarning):
        open_images(root / "train")
    write("train", "label", {"a/0.png": "dog", "b/1.png": "cat"})
    write("validation", "label", {"c/2.png": "dog"})
    data = open_images(root)
    assert (names(data.train), data.valid.labels.tolist()) == (["dog", "cat"], [1])


class Folder(list):
    """Numbers its own classes, as torchvision's ImageFolder does."""

    def __init__(self, *classes):
        super().__init__(
            (Image.new("L", (5, 5), sum("".join(classes).encode()) % 200 + n), n)
            for n in range(len(classes))
        )
        self.classes = classes


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: open_images(x).train])
def test_splits_that_number_their_classes_differently(wrap):
    train = wrap(Folder("cat", "ant", "bee"))
    data = open_images({"train": train, "val": wrap(Folder("bee", "cat"))})
    assert data.train.fingerprint == open_images(train).train.fingerprint
    assert (data.valid.labels.tolist(), names(data.valid)) == ([2, 0], ["bee", "cat"])
    with pytest.warns(EqtrainWarning, match="have no class 'elk'"):
        data = open_images({"train": train, "val": wrap(Folder("elk", "ant"))})
    assert data.train.classes == data.valid.classes and names(data.valid) == ["elk", "ant"]


def test_validation_data_that_is_also_trained_on(make_images):
    root = make_images("all/0.png", "all/held/1.png")
    config = superres_config.Config(data=root / "all", valid_data=root / "all/held")
    with pytest.warns(EqtrainWarning, match="1 of the 2 train images .* left out of train"):
        assert parts(superres_data.open_data(config)) == [[0], [1], None]


@pytest.mark.filterwarnings("ignore:.*more than once")
def test_no_image_is_on_both_sides(make_images):
    root = make_images(*(f"images/{n}.png" for n in range(12)))
    rows = [f"{p}{n}.png,{n // 2}{p}\n" for n in range(12) for p in ("", "images/", "./images/")]
    (table := root / "table.csv").write_text("file,reader\n" + "".join(rows))
    pack(table, root / "store.h5")
    once = open_images(root / "images").train
    for source in (
        open_images(table).train.resized((4, 4)),
        open_images(table, group_column="reader").train,
        open_images(root / "store.h5").train,
        concatenate([once, open_images(root / "images").train]),
        once.select(np.arange(36) % 12),
    ):
        for seed in range(3):
            rest, held_out = (set(shades(x)) for x in split(source, 0.3, seed=seed))
            assert not rest & held_out and len(rest | held_out) == 12
    # Without repeats, the images are drawn as any other examples are.
    assert shades(split(once, 0.3)[1]) == list(split(np.array(shades(once)), 0.3)[1])


@pytest.mark.parametrize("prefix", ["set/", "C:/renamed/"])
def test_files_of_one_name_are_not_compared_with_each_other(prefix, make_images, monkeypatch):
    files = [f"train/patient{n}/study1/view1.jpg" for n in range(40)]
    root, compared = make_images(*(f"set/{x}" for x in files)) / "set", []
    original = file_lookup._shared_parts
    monkeypatch.setattr(file_lookup, "_shared_parts", lambda *x: compared.append(x) or original(*x))
    (root / "train.csv").write_text("Path\n" + "".join(f"{prefix}{x}\n" for x in files))
    assert shades(open_images(root / "train.csv").train) == list(range(40))
    assert len(compared) <= 40


def write_table(path, header, *rows):
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize("prefix", ["", "seg_"])
def test_metadata_keeps_the_split_folders(prefix, make_images):
    files = [f"{prefix}{x}.png" for x in ("train/a/0", "train/b/1", "test/a/2", "test/b/3")]
    root = make_images(*files)
    plain = [part and part.fingerprint for part in open_images(root)]
    labels = [f"{x},{x.split('/')[1]}" for x in files]
    for key, rows in ("label", labels), ("text", labels[1:]):
        write_table(root / "metadata.csv", f"file_name,{key}", *rows)
        assert [part and part.fingerprint for part in open_images(root)] == plain


def test_split_folders_are_followed_at_any_depth_or_refused(make_images):
    files = ["cat/train/0.png", "cat/val/1.png", "dog/train/2.png", "dog/extra/3.png"]
    root = make_images(*files)
    for data in write_table(root / "labels.csv", "file", *files), root:
        with pytest.raises(InputError, match="in the folders extra, train, val"):
            open_images(data)
        assert len(open_images(data, split_column="").train) == 4
    (root / files[3]).unlink()
    data = open_images(root)
    assert (parts(data), names(data.train)) == (
        [[0, 2], [1], None],
        ["cat", "dog"],
    )


def test_metadata_without_labels_keeps_the_class_folders(make_images):
    root = make_images("a/0.png", "b/1.png", "b/2.png")
    table = root / "metadata.csv"
    write_table(table, "file_name,split", "b/1.png,train", "a/0.png,train", "b/2.png,val")
    data = open_images(root)
    assert (names(data.train), names(data.valid)) == (["b", "a"], ["b"])
    write_table(table, "file_name,target", "b/1.png,1", "a/0.png,0", "b/2.png,2")
    train = open_images(root).train
    assert (names(train), train.targets.tolist()) == (["b", "a", "b"], [1, 0, 2])


@pytest.mark.parametrize("held_out", ["val", "test"])
@pytest.mark.parametrize("column", [None, "part"])
def test_a_split_column_in_the_training_table(column, held_out, make_images):
    root = make_images("0.png", "1.png", "2.png", "3.png")
    write_table(root / "train.csv", "file,kind,part", "0.png,a,train", f"1.png,a,{held_out}")
    write_table(root / "test.csv", "file", "2.png")
    options = {"label_column": "kind", "split_column": column}
    assert parts(open_images(root, **options)) == [[0], [1], [2]]
    write_table(root / "valid.csv", "file,kind", "3.png,a")
    with pytest.raises(InputError, match=r"train\.csv declares the splits"):
        open_images(root, **options)
    assert parts(open_images(root, label_column="kind", split_column="")) == [[0, 1], [3], [2]]


@pytest.mark.parametrize("options", [{}, {"label_column": "label"}])
def test_a_test_folder_needs_no_metadata(options, make_images):
    root = make_images("train/0.png", "train/1.png", "test/2.png")
    table = write_table(root / "train/metadata.csv", "file_name,label", "0.png,a", "1.png,b")
    data = open_images(root, **options)
    assert parts(data) == [[0, 1], None, [2]]
    assert names(data.train) == ["a", "b"] and data.test.labels is None
    write_table(table, "file_name,label,split", "0.png,a,train", "1.png,a,val")
    assert parts(open_images(root, **options)) == [[0], [1], [2]]


@pytest.mark.parametrize("other", ["extra", ""])
@pytest.mark.parametrize("as_examples", [False, True])
def test_an_unclear_field_is_refused(as_examples, other):
    data = {"image": np.zeros((2, 6, 6), np.uint8), "split": np.array(["train", other])}
    if as_examples:
        data = [{key: x[n] for key, x in data.items()} for n in range(2)]
    with pytest.raises(InputError, match=r"(?i)example 1"):
        open_images(data)


def test_a_column_of_dicom_files_gives_way(make_images):
    table = write_table(make_images("0.png") / "a.csv", "dicom_path,png_path", "raw/0.dcm,0.png")
    assert shades(open_images(table).train) == [0]


def test_the_folders_of_an_archive_declare_splits(make_images):
    root = make_images("train/0.png", "train/1.png", "val/0.png")
    with tarfile.open(root / "all.tar", "w") as archive:
        for key in "train/0", "train/1", "val/0":
            archive.add(root / f"{key}.png", f"{key}.png")
            label = tarfile.TarInfo(f"{key}.cls")
            label.size = 1
            archive.addfile(label, io.BytesIO(b"0"))
    assert parts(open_images(root / "all.tar")) == [[0, 1], [2], None]
    assert parts(open_images(root / "all.tar", split_column="")) == [[0, 1, 2], None, None]


@pytest.mark.parametrize("name", ["split", "data_set", "origin"])
def test_a_split_field_in_the_training_shard(name, make_images):
    pyarrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    root = make_images("0.png", "1.png", "2.png", "3.png")
    (folder := root / "shards").mkdir()

    def write(stem, splits):
        images = [{"bytes": (root / f"{n}.png").read_bytes(), "path": ""} for n in splits]
        table = pyarrow.table({"image": images, name: list(splits.values())})
        parquet.write_table(table, folder / f"{stem}.parquet")

    write("train", {0: "train", 1: "val"})
    assert parts(open_images(folder)) == [[0], [1], None]
    write("test", {2: "test"})
    assert parts(open_images(folder)) == [[0], [1], [2]]
    write("valid", {3: "val"})
    with pytest.raises(InputError, match="shards declares the splits"):
        open_images(folder)


def test_a_list_of_paths_says_that_it_follows_no_column(make_images):
    with pytest.raises(InputError, match="split_column cannot be followed"):
        open_images([make_images("0.png", "1.png")], split_column="origin")


@pytest.mark.parametrize("name", ["split", "origin"])
def test_a_split_field_that_is_a_class_label(name, make_images):
    pyarrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    root = make_images("0.png", "1.png", "2.png")
    (folder := root / "shards").mkdir()
    # Each shard numbers the splits its own way. The only other `ClassLabel` is the label.
    for stem, shown, splits in ("0", [0, 1], ["val", "train"]), ("1", [2], ["train", "val"]):
        features = {
            field: {"_type": "ClassLabel", "names": classes}
            for field, classes in {name: splits, "vehicle": ["bus", "train"]}.items()
        }
        images = [{"bytes": (root / f"{n}.png").read_bytes(), "path": ""} for n in shown]
        numbers = [n % 2 for n in shown]
        table = pyarrow.table(
            {"image": images, name: numbers, "vehicle": numbers},
            metadata={"huggingface": json.dumps({"info": {"features": features}})},
        )
        parquet.write_table(table, folder / f"data-{stem}.parquet")
    data = open_images(folder)
    assert (parts(data), names(data.train)) == ([[1, 2], [0], None], ["train", "bus"])


def test_a_class_label_declares_the_splits_of_another_librarys_data_set():
    class Examples(list):
        def __init__(self, examples):
            super().__init__(examples)
            self.features = {"origin": types.SimpleNamespace(names=["val", "train"])}

    rows = ({"image": np.full((5, 5), 9 + n, np.uint8), "origin": n % 2} for n in range(3))
    train, valid, _ = open_images(Examples(rows))
    assert [[x["image"][0, 0, 0] for x in part] for part in (train, valid)] == [[10], [9, 11]]


@pytest.mark.parametrize("convert", [np.array, list])
def test_data_with_splits_says_that_it_follows_no_column(convert):
    images = convert(np.zeros((2, 5, 5), np.uint8))
    with pytest.raises(InputError, match=r"has no .* 'origin'"):
        open_images({"train": images, "test": images.copy()}, split_column="origin")
