"""Errors that advise an option say which, and an option that is of no use gets a warning."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from eqtrain import EqtrainWarning, InputError, kit
from eqtrain.data import open_images
from eqtrain.data.commands import pack
from eqtrain.data.options import NeedsOption

IMAGES = np.zeros((2, 6, 6), np.uint8)


def advised(data, **options):
    with pytest.raises(NeedsOption) as caught:
        open_images(data, **options)
    assert all(name in str(caught.value) for name in caught.value.options)
    return caught.value.options


@pytest.mark.parametrize(
    "data, options, expected",
    [
        (np.zeros((2, 3, 5, 3)), {}, ("channels_first",)),
        (IMAGES + 16.0, {}, ("pixel_range",)),
        (IMAGES, {"pixel_range": (1, 0)}, ("pixel_range",)),
        (IMAGES, {"decimal": ";"}, ("decimal",)),
        ({"a": IMAGES, "b": IMAGES}, {}, ("image_column",)),
        ([{"a": IMAGES[0], "b": IMAGES[0]}], {}, ("image_column",)),
        ({"x": IMAGES, "y": np.array([-1, 0])}, {}, ("skip_bad_rows",)),
    ],
)
def test_arrays(data, options, expected):
    assert advised(data, **options) == expected


@pytest.mark.parametrize(
    "table, options, expected",
    [
        ("left,right\na.png,b.png", {}, ("image_column",)),
        ("file\na.png\nc.png", {}, ("skip_bad_rows", "image_folder")),
        ("file\na.png", {"image_folder": "nowhere"}, ("image_folder",)),
        ("file;target\na.png;1,234", {}, ("decimal",)),
    ],
)
def test_tables(table, options, expected, make_images):
    path = make_images("a.png", "b.png") / "table.csv"
    path.write_text(table)
    assert advised(path, **options) == expected


def test_a_store_without_the_column(make_images):
    root = make_images("images/a.png")
    pack(root / "images", root / "store.h5")
    assert advised(root / "store.h5", group_column="patient") == ("group_column",)


def test_it_is_an_input_error_and_pickles():
    error = pickle.loads(pickle.dumps(NeedsOption("Set decimal.", "decimal")))
    assert isinstance(error, InputError)
    assert (str(error), error.options) == ("Set decimal.", ("decimal",))


def test_importing_it_needs_no_jax():
    script = "import sys, eqtrain.data.options; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_options_that_a_kind_of_data_cannot_use_are_named(make_images, tmp_path):
    folder, arrays = make_images("a/0.png", "b/1.png"), np.zeros((2, 6, 6), np.uint8)
    pack(folder, store := tmp_path / "store.h5")
    for data, option in [
        (folder, {"image_column": "file"}),
        (folder, {"channels_first": True}),
        (arrays, {"decimal": ","}),
        ([(x, 0) for x in arrays], {"decimal": ","}),
        (store, {"pixel_range": (0, 1)}),
        (open_images(folder).train, {"group_column": "patient"}),
    ]:
        with pytest.warns(EqtrainWarning, match=f"left unused: {min(option)}"):
            open_images(data, **option)
    # A run's options were chosen for its own data, and may not suit what it is applied to.
    config = kit.ImageTrainConfig(1, read=kit.ReadConfig(pixel_range=(0, 1), decimal=","))
    assert len(config.open_test_data(store)) == len(config.open_unlabelled([store])) == 2


def test_decimal_settles_numbers_in_any_field_of_text():
    data = {"x": IMAGES, "target": np.array(["1,234", "2,500"])}
    assert advised(data) == ("decimal",)
    assert open_images(data, decimal=",").train.targets.tolist() == pytest.approx([1.234, 2.5])
