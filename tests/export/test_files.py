import json
import sys

import jax
import numpy as np
import pytest

import eqtrain as et
from eqtrain.exports import export_files
from eqtrain.vision import Preprocessing
from tests.export import consumer, runs

BATCH = np.ones((1, 2), "f4")


def double(x):
    return 2 * x


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["a.jaxexport", "a", "a.bin", "model-v1.2"])
def test_a_name_that_promises_no_other_format_gives_a_jax_export(tmp_path, name):
    et.export(tmp_path / name, double, BATCH)
    exported = jax.export.deserialize(bytearray((tmp_path / name).read_bytes()))
    assert exported.call(np.ones((3, 2), "f4")).sum() == 12
    assert names(tmp_path) == [name]


@pytest.mark.parametrize(
    "name", ["a.pt", "a.TFLITE", "a.h5", "a.onx", "a.onxx", "a.safetensor", "a.safetensors"]
)
def test_other_formats_are_refused_before_tracing(tmp_path, name):
    with pytest.raises(et.InputError, match=rf"{name}.*\.onnx"):
        et.export(tmp_path / name, lambda x: 1 / 0, BATCH)
    assert not names(tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(et.EqtrainError, match=r"eqtrain\[onnx\]"):
        et.export(tmp_path / "a.onnx", lambda x: 1 / 0, BATCH)


def test_a_description_never_outlives_its_model_or_replaces_anothers_file(tmp_path):
    path, description = tmp_path / "a.onnx", tmp_path / "a.onnx.json"
    for classes in (["a"], ["b"]):
        et.export(path, double, BATCH, metadata={"classes": classes})
        assert consumer.description(path)["classes"] == classes
    et.export(path, double, BATCH)
    assert names(tmp_path) == ["a.onnx"]
    for text in ("my notes", "[]", '{"classes": []}'):
        description.write_text(text)
        with pytest.raises(et.InputError, match=r"a\.onnx\.json exists"):
            et.export(path, double, BATCH, metadata={})
        et.export(path, double, BATCH)
        assert description.read_text() == text
    with pytest.raises(et.InputError, match="metadata holds a set"):
        et.export(tmp_path / "b.onnx", double, BATCH, metadata={"classes": {"a"}})


@pytest.mark.parametrize(
    "crop", ["crop_resize", "crop_resize_0.9", "resize_crop_0.8", "resize_crop_1", "resize_crop_5"]
)
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_description_is_enough_to_cut_the_same_pixels(tmp_path, crop, interpolation):
    files = runs.write_photos(tmp_path, 20)
    preprocessing = Preprocessing((12, 9), crop=crop, interpolation=interpolation)
    about = json.loads(export_files.to_json({"preprocessing": preprocessing, "channels": 3}))
    expected = [preprocessing.cut(et.data.read_image(file)) for file in files]
    np.testing.assert_array_equal(consumer.pixels(files, about), expected)
