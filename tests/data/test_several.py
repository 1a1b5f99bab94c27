"""Tags, one-hot columns and several targets for an image."""

import json
import shutil

import h5py
import numpy as np
import pytest

from eqtrain import InputError, Loader
from eqtrain.data import concatenate, open_images, split
from eqtrain.data.commands import inspect, pack
from eqtrain.data.options import Options
from eqtrain.recipes.classify.data import with_classes
from tests.data.reading import shades

TAGS = np.array([[1, 0], [1, 1], [0, 0], [0, 1]], bool)
IMAGES = np.full((4, 6, 6), 9, np.uint8)


@pytest.fixture
def table(make_images):
    root = make_images(*(f"{n}.png" for n in range(4)))

    def table(header, *rows):
        lines = [f"file,{header}", *(f"{n}.png,{row}" for n, row in enumerate(rows))]
        (root / "table.csv").write_text("\n".join(lines))
        return root / "table.csv"

    return table


@pytest.mark.parametrize(
    "lines, options",
    [
        (["t", "a", "b|a", "", "b"], {}),
        (["t", "a", "a; b;", "NA", "b"], {}),
        (["t", "a", '"a,b"', "", "b"], {}),
        (["t", "a", '"a\nb"', "", "b"], {}),
        (["t", "a", "a  b", "", "b"], {"tag_separator": " "}),
        (["t", "['a']", "\"['a', 'b']\"", "[]", "['b']"], {}),
        (["t", "['a']", "['a' 'b']", "[]", "['b']"], {}),
        (["a,b", "1,0", "1.0,1", "0,0.0", "0,1"], {}),
        (["a,b", "1,-1", "1,1", "-1,-1", "-1,1"], {}),
        (["a,b", "TRUE,no", "yes,Y", "false,0", "N,True"], {}),
        (["a,b", "1.0,", "-1.0,1.0", "0.0,", ",-1.0"], {"true_values": ["1", "-1"]}),
    ],
)
def test_tags_in_a_table(lines, options, table):
    source = open_images(table(*lines), tag_columns="*", **options).train
    assert (source.classes, source.labels) == (("a", "b"), None)
    np.testing.assert_array_equal(
        Loader(source, 4, shuffle=False).batch(0)["tags"], TAGS, strict=True
    )


@pytest.mark.parametrize(
    "data, columns",
    [
        ({"x": IMAGES, "y": TAGS.astype(float)}, "y"),
        ({"x": IMAGES, "a": TAGS[:, 0], "b": TAGS[:, 1]}, ["a", "b"]),
        ({"x": IMAGES, "y": np.array([b"a", b"a|b", b"", b"b"])}, "y"),
        (list(zip(IMAGES, TAGS.astype(int), strict=True)), "y"),
        ([{"image": IMAGES[0], "y": y} for y in (["a"], ["b", "a"], [], ["b"])], "y"),
        ([{"image": IMAGES[0], "y": y} for y in ([0], [1, 0], [], [1])], "y"),
    ],
)
def test_tags_in_arrays_and_data_sets(data, columns):
    np.testing.assert_array_equal(open_images(data, tag_columns=columns).train.tags, TAGS)


@pytest.mark.parametrize(
    "lines, options, message",
    [
        (["t", "haze primary"], {"tag_columns": "t"}, "'haze primary'.*tag_separator"),
        (["a,b", "1,0", "-1,"], {"tag_columns": "*"}, "Row 3 .* '-1' under 'a'.*true_values"),
        (["a,b", "1,0", "1,1"], {"label_columns": "*"}, "row 3: it has 2 classes"),
        (["a,b", "1,0", "1,x"], {"target_columns": "*"}, "row 3: b is 'x'"),
        (["a,b", "1,0"], {"tag_columns": ["a", "c"]}, "no column 'c'"),
        (["a,b", "1,0"], {"tag_columns": "a", "label_column": "b"}, "not both"),
        (["a,b", "1,0"], {"true_values": "1"}, "needs tag_columns"),
    ],
)
def test_what_is_unclear_is_refused(lines, options, message, table):
    with pytest.raises(InputError, match=message):
        open_images(table(*lines), **options)


def test_labels_that_list_tags_are_read_as_tags_or_refused(table):
    for both in "Mass|Edema", "\"{'choices': ['Mass', 'Edema']}\"":
        assert open_images(table("label", "Mass", both)).train.tags.tolist() == [[0, 1], [1, 1]]
        with pytest.raises(InputError, match=r"2 classes, not one\. For several, set tag_columns"):
            open_images(table("label", "Mass", both), label_column="label")
    with pytest.raises(InputError, match="JSON that is no list of classes"):
        open_images(table("label", "Mass", "[{'x': 1}]"))
    for cells in ["haze", "road", "haze road"], ["a", "b", "a;b"]:
        with pytest.raises(InputError, match=r"'label'.* seems to list tags.*tag_columns"):
            open_images(table("label", *cells))
        assert len(open_images(table("label", *cells), label_column="label").train.classes) == 3
    open_images(table("label", "shark", "white shark", '"tench, Tinca tinca"', "No Finding"))


def test_a_star_leaves_out_the_columns_with_other_roles(table):
    path = table("bus,train,age,is_valid", "1,0,5,0", "0,1,6,1")
    data = open_images(path, tag_columns="*", target_columns="age")
    assert (data.train.classes, data.valid.tags.tolist()) == (("bus", "train"), [[False, True]])


def test_one_hot_columns_are_labels(table):
    source = open_images(table("NV,MEL", "0,1.0", "1.0,0", "0,1"), label_columns="*").train
    assert (source.classes, source.labels.tolist()) == (("NV", "MEL"), [1, 0, 1])


def test_several_targets_in_arrays(noise):
    box = noise(4, 2)
    source = open_images({"x": IMAGES, "box": box, "age": box[:, 0]}, target_columns=["age", "box"])
    assert source.train.target_names == ("age", "box[0]", "box[1]")
    np.testing.assert_array_equal(source.train.targets, box[:, [0, 0, 1]])


def test_they_are_kept_and_reported(table, tmp_path, capsys):
    path = table("t,u,v", "a,0,10", "a|b,1,11", ",2,12", "b,3,13")
    options = Options(tag_columns=("t",), target_columns=("u", "v"))
    pack(path, store := tmp_path / "several.h5", reading=options)
    with h5py.File(store) as file:
        assert file.attrs["format_version"] == 2
    source = open_images(store).train
    assert (source.classes, source.target_names) == (("a", "b"), ("u", "v"))
    for part in source, *split(source, 0.5), concatenate([source, source.select(np.array([1]))]):
        np.testing.assert_array_equal(part.tags, TAGS[shades(part)])
        assert part.targets.tolist() == [[n, n + 10] for n in shades(part)]
    assert open_images(store, images_only=True).train.columns == {}

    capsys.readouterr()
    inspect(path, json=True, sheet=tmp_path / "sheet.png", reading=options)
    report = json.loads(capsys.readouterr().out)
    assert (report["tags"], report["untagged"]) == ({"a": 2, "b": 2}, 1)
    assert report["targets"]["v"]["mean"] == 11.5 and "target_mean" not in report
    inspect(store)
    assert "a (2), b (2)" in capsys.readouterr().out

    with pytest.raises(InputError, match="have tags"):
        with_classes(source, None, store)
    with h5py.File(damaged := shutil.copy(store, tmp_path / "copy.h5"), "r+") as file:
        del file["target_names"]
    with pytest.raises(InputError, match="is damaged"):
        open_images(damaged)


def test_tags_are_joined_by_name(table):
    first = open_images(table("t", "c|a"), tag_columns="t").train
    second = open_images(table("t", "b", "c"), tag_columns="t").train
    joined = concatenate([first, second])
    assert joined.classes == ("a", "b", "c")
    assert joined.tags.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 1]]
    assert first.fingerprint != open_images(table("t", "c"), tag_columns="t").train.fingerprint
