"""Every format gives the same examples, classes and splits, and no split leaks."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.data import open_images, split
from eqtrain.data.commands import inspect, pack
from eqtrain.data.formats import parquet
from eqtrain.data.splitting import assign_folds
from tests.data.container_files import image, numbers, png, write, write_parquet, write_tar

COUNT = 16
COLUMNS = {
    "label": [("bee", "ant", "cat")[n % 3] for n in range(COUNT)],
    "patient_id": [n // 2 + 5 for n in range(COUNT)],
    "usage": ["test" if n >= 12 else "train" for n in range(COUNT)],
    "centre_y": list(range(COUNT)),
}
ROWS = [{name: values[n] for name, values in COLUMNS.items()} for n in range(COUNT)]


def as_table(folder, name="t.csv", separator=","):
    for n in range(COUNT):
        write(folder / f"{n}.png", png(image(n)))
    rows = [{"file": f"{n}.png"} | row for n, row in enumerate(ROWS)]
    lines = [separator.join(rows[0]), *(separator.join(map(str, x.values())) for x in rows)]
    (folder / name).write_text("\n".join(map(json.dumps, rows) if "json" in name else lines))
    return folder if name.startswith("metadata") else folder / name


def as_arrays(_):
    return {"images": np.stack(list(map(image, range(COUNT))))} | {
        name: np.array(values) for name, values in COLUMNS.items()
    }


def as_npz(folder):
    np.savez(folder / "a.npz", **as_arrays(folder))
    return folder


def as_hdf5(folder):
    arrays = {k: x.astype("S") if x.dtype.kind == "U" else x for k, x in as_arrays(folder).items()}
    et.data.write_arrays(folder / "a.h5", arrays.items())
    return folder / "a.h5"


def as_tar(folder):
    members = {f"{n}.png": png(image(n)) for n in range(COUNT)}
    members |= {f"{n}.json": json.dumps(ROWS[n]).encode() for n in reversed(range(COUNT))}
    return write_tar(folder / "a.tar", members)


def as_store(folder):
    pack(as_table(folder), folder / "store.h5")
    return folder / "store.h5"


FORMATS = {
    "csv": as_table,
    "tsv": lambda folder: as_table(folder, "t.tsv", "\t"),
    "jsonl": lambda folder: as_table(folder, "t.jsonl"),
    "metadata": lambda folder: as_table(folder, "metadata.csv"),
    "arrays": as_arrays,
    "npz": as_npz,
    "hdf5": as_hdf5,
    "list": lambda _: [{"image": Image.fromarray(image(n))} | x for n, x in enumerate(ROWS)],
    "parquet": lambda folder: write_parquet(folder / "a.parquet", range(COUNT), **COLUMNS),
    "webdataset": as_tar,
    "store": as_store,
}


@pytest.mark.parametrize("group_column", [None, "patient_id"])
@pytest.mark.parametrize("write_as", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same(write_as, group_column, tmp_path):
    read = et.kit.ReadConfig(group_column=group_column)
    config = et.kit.ImageTrainConfig(1, valid_fraction=0.3, read=read)
    parts = config.open_splits(write_as(tmp_path))
    patients = np.array(COLUMNS["patient_id"][:12], str)
    expected = [
        *(x.indices.tolist() for x in split(patients, 0.3, groups=patients)),
        [12, 13, 14, 15],
    ]
    assert list(map(numbers, parts)) == expected
    for part, rows in zip(parts, expected, strict=True):
        assert (part.classes, part.targets) == (("ant", "bee", "cat"), None)
        assert [part.classes[x] for x in part.labels] == [COLUMNS["label"][n] for n in rows]
        assert part.groups.tolist() == [str(COLUMNS["patient_id"][n]) for n in rows]
        np.testing.assert_array_equal([x["image"] for x in part], list(map(image, rows)))


@pytest.mark.filterwarnings("ignore:.*They are left out")
@pytest.mark.parametrize("seed", range(12))
def test_no_content_and_no_group_is_on_two_sides(seed, tmp_path):
    rng, size = np.random.default_rng(seed), 90
    # Files of one size, which differ only in a part that a glance at their middles would miss.
    pool = np.zeros((300, 80, 80), np.uint8)
    pool[:, 4] = rng.integers(256, size=(300, 80))
    images, owners = pool[rng.integers(300, size=size)], rng.integers(150, size=size)
    columns = {
        "subject": owners,
        "split": rng.choice(["train"] * 4 + ["val", "test"][seed % 2 :], size),
    }
    data = {"images": images} | columns
    if seed % 3 == 1:
        for n, pixels in enumerate(images):
            Image.fromarray(pixels).save(tmp_path / f"{n}.bmp")
        rows = (f"{n}.bmp,{x},{y}" for n, (x, y) in enumerate(zip(*columns.values(), strict=True)))
        (data := tmp_path / "t.csv").write_text("\n".join(["file,subject,split", *rows]))
    elif seed % 3 == 2:
        data = write_parquet(tmp_path / "a.parquet", list(map(png, images)), **columns)

    parts = et.kit.ImageTrainConfig(1, seed=seed, valid_fraction=0.3).open_splits(data)
    folds = assign_folds(parts.train, 3)
    for sides in parts, [parts.train.select(np.flatnonzero(folds == n)) for n in range(3)]:
        held = [{x["image"].tobytes() for x in side} | set(side.groups) for side in sides]
        assert sum(map(len, held)) == len(set.union(*held))
    assert len(parts.test) == (columns["split"] == "test").sum()


def test_files_of_different_sizes_are_not_read(tmp_path, monkeypatch):
    for n in range(8):
        write(tmp_path / f"{n}.png", png(image(0)) + bytes(n))
    source = open_images(tmp_path).train
    monkeypatch.setattr(os, "open", None)
    assert list(map(len, split(source, 0.25))) == [6, 2]


def test_files_of_one_size_with_black_borders_are_not_read_whole(tmp_path, monkeypatch, noise):
    for n in range(20):
        Image.fromarray(np.pad(noise(40, 40), 60)).save(tmp_path / f"{n}.bmp")
    source, read, sizes = open_images(tmp_path).train, os.read, []
    monkeypatch.setattr(os, "read", lambda file, size: sizes.append(size) or read(file, size))
    assert list(map(len, split(source, 0.25))) == [15, 5]
    assert 0 < sum(sizes) < 20 * 160**2 / 10


@pytest.mark.parametrize("case", ["array and list", "files and parquet", "store"])
def test_copies_are_found_between_splits_that_are_stored_differently(case, tmp_path):
    data = {"train": np.stack([image(0), image(1)]), "test": [image(1), image(2, (7, 7, 3))]}
    if case != "array and list":
        for name, images in data.items():
            for n, pixels in enumerate(images):
                write(tmp_path / f"{name}/{n}.png", png(pixels))
        data = {"train": tmp_path / "train", "test": write_parquet(tmp_path / "a.parquet", [1, 2])}
    if case == "store":
        pack(tmp_path, data := tmp_path / "store.h5")
    elif case == "array and list":
        np.save(tmp_path / "x.npy", data["train"])
        data["train"] = tmp_path / "x.npy"
    with pytest.warns(et.EqtrainWarning, match="1 of the 2 train images"):
        assert numbers(open_images(data).train) == [0]


def test_a_split_that_is_wholly_in_a_later_one_is_not_used():
    x = np.stack(list(map(image, range(4))))
    with pytest.raises(et.InputError, match="2 of the 2 train images are also in valid"):
        open_images({"x_train": x[:2], "x_val": x})
    with pytest.warns(et.EqtrainWarning, match="2 of the 2 valid images are also in test"):
        train, valid, test = open_images({"x_train": x[:2], "x_val": x[2:], "x_test": x[2:]})
    assert (numbers(train), valid, numbers(test)) == ([0, 1], None, [2, 3])


def test_groups_that_copies_join_into_one_are_not_divided():
    data = {"x": np.stack(list(map(image, [0, 1, 1, 2]))), "patient": np.array([0, 0, 1, 1])}
    with pytest.raises(et.InputError, match="only one group"):
        split(open_images(data).train, 0.5)


def patients(shown, labels, owners):
    rows = zip(shown, labels, owners, strict=True)
    return [{"image": image(n), "label": label, "patient": owner} for n, label, owner in rows]


def test_a_test_split_with_one_patient_for_each_class_keeps_its_groups():
    data = {"train": patients(range(4), "abab", "pqrs"), "test": patients([4, 5], "ab", "pt")}
    with pytest.warns(et.EqtrainWarning, match="1 of the 4 train images"):
        assert numbers(open_images(data).train) == [1, 2, 3]


def test_unknown_patients_of_two_splits_are_different_ones():
    train, test = patients(range(3), "aab", ["", "p", "q"]), patients([4, 5], "aa", ["", "r"])
    assert numbers(open_images({"train": train, "test": test}).train) == [0, 1, 2]


def test_sources_with_and_without_patients_can_be_joined():
    known = open_images(patients(range(3), "aab", "ppp")).train
    unknown = open_images(patients([3, 4], "ab", "qq"), group_column="").train
    groups = et.data.concatenate([unknown, known, unknown]).groups.tolist()
    assert (groups[2:5], len(set(groups))) == (["p"] * 3, 5)


def test_the_first_path_need_not_show_a_patient(make_images):
    root = make_images("a.png", "patient1_a.png", "patient1_b.png", "patient2.png")
    groups = open_images(root).train.groups.tolist()
    assert (groups[1:3], len(set(groups))) == (["patient1"] * 2, 3)


def test_a_patient_shows_in_a_path_and_is_no_group_if_it_is_the_class(make_images):
    root = make_images(*(f"{'ab'[n // 4]}/patient{n // 2}/{n}.png" for n in range(8)))
    assert open_images(root).train.groups.tolist() == [f"patient{n // 2}" for n in range(8)]
    assert open_images(root, group_column="").train.groups is None
    assert open_images(root / "a").train.groups is None


def test_two_fields_that_could_be_the_group_are_refused():
    data = as_arrays(None) | {"subject": np.arange(COUNT)}
    with pytest.raises(et.InputError, match=r"'patient_id', 'subject'.*group_column"):
        open_images(data)


def test_folders_of_partitions_give_labels_and_splits(tmp_path):
    for n, folder in enumerate(["train/label=a%20b", "train/label=c", "test/label=c"]):
        write_parquet(tmp_path / f"split={folder}/{n:032x}-0.parquet", [n])
    train, _, test = open_images(tmp_path)
    assert (train.classes, numbers(train), test.labels.tolist()) == (("a b", "c"), [0, 1], [1])


@pytest.mark.parametrize(
    ("marks", "kind"), [(["1, 0", "0, 1"], "labels"), (["1, 1", "0, 0"], "tags")]
)
def test_roboflows_tables_open_as_they_are(marks, kind, make_images):
    root = make_images(*(f"{x}/{n}.jpg" for x in ("train", "valid") for n in range(2)))
    for folder in "train", "valid":
        rows = "".join(f"{n}.jpg, {x}\n" for n, x in enumerate(marks))
        (root / folder / "_classes.csv").write_text(f"filename, ripe, green\n{rows}")
    for part in open_images(root)[:2]:
        assert part.classes == ("ripe", "green")
        assert getattr(part, kind).tolist() == ([0, 1] if kind == "labels" else [[1, 1], [0, 0]])


def test_keys_with_full_stops_lose_no_image(tmp_path):
    keys = ["22.05", "p1", "p1.1", "p1.2", "x.copy", "p2"]
    members = {f"{key}.cls": b"%d" % n for n, key in enumerate(keys)}
    members |= {f"{key}.png": png(image(n)) for n, key in enumerate(keys)}
    train = open_images(write_tar(tmp_path / "a.tar", members)).train
    assert numbers(train) == train.labels.tolist() == list(range(6))
    with pytest.raises(et.InputError, match=r"p3\.cls in .* has no 'png' file"):
        open_images(write_tar(tmp_path / "a.tar", members | {"p3.cls": b"0"}))


def test_a_stack_of_pages_is_refused_and_a_preview_is_not(tmp_path):
    first = Image.new("L", (8, 8), 7)
    first.save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("L", (4, 4))])
    assert et.data.read_image(tmp_path / "a.tif").max() == 7
    first.save(tmp_path / "a.tif", save_all=True, append_images=[first])
    with pytest.raises(et.InputError, match="TIFF stack"):
        open_images(tmp_path).train[0]


@pytest.mark.parametrize("compression", ["none", "snappy"])
@pytest.mark.filterwarnings("ignore:The Parquet files are compressed")
def test_large_groups_of_parquet_take_bounded_scratch_space(compression, tmp_path, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    files = [png(image(n % 16)) for n in range(200)]
    table = pa.table({"image": [{"bytes": x, "path": None} for x in files]})
    for shard in range(6):
        options = {"compression": compression, "use_dictionary": bool(shard % 2)}
        pq.write_table(table, tmp_path / f"train-{shard}.parquet", data_page_size=999, **options)
    monkeypatch.setattr(parquet, "_MAX_SCRATCH_BYTES", room := int(2.5 * sum(map(len, files))))
    scratch = parquet._Scratch()
    monkeypatch.setattr(parquet, "_scratch", lambda _: scratch)
    train, order = open_images(tmp_path).train, np.random.default_rng(0).permutation(1200)[:60]
    assert numbers(map(train.__getitem__, order)) == (order % 200 % 16).tolist()
    assert scratch._file.seek(0, io.SEEK_END) <= (room if compression == "snappy" else 0)


def test_inspect_reports_two_labels_and_copies_that_were_saved_again(tmp_path, capsys, noise):
    for n in range(40):
        (path := tmp_path / f"{'train' if n < 30 else 'val'}/{'ab'[n % 2]}/{n}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(noise(6, 6, 3)).resize((96, 96), Image.BICUBIC).save(path, quality=95)
    shutil.copy(tmp_path / "train/a/4.jpg", tmp_path / "train/b/same.jpg")
    Image.open(tmp_path / "train/a/0.jpg").save(tmp_path / "val/a/saved.jpg", quality=60)
    Image.open(tmp_path / "train/a/2.jpg").resize((50, 50)).save(tmp_path / "val/a/small.png")
    inspect(tmp_path, json=True)
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert sorted(x.replace(f"{tmp_path}/", "") for x in problems) == [
        "train/b/same.jpg is the same as train/a/4.jpg, but has the label 'b' and not 'a'.",
        "val/a/saved.jpg looks like a copy of train/a/0.jpg.",
        "val/a/small.png looks like a copy of train/a/2.jpg.",
    ]
