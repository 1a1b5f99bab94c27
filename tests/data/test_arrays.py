import gzip
import pickle
import struct
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image

from eqtrain import InputError, Loader
from eqtrain.data import digits, open_arrays, open_images
from tests.data.reading import column

FASHION = Path("/usr/share/datasets/fashion-mnist")
IDX_CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def idx_bytes(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, IDX_CODES[array.dtype.name], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def save_hdf5(path, arrays, file_options=None, **options):
    with h5py.File(path, "w", **file_options or {}) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)


def save_folder(path, arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, array)


SAVERS = {
    "plain.npz": lambda path, arrays: np.savez(path, **arrays),
    "zipped.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "plain.h5": save_hdf5,
    "zipped.hdf5": lambda path, arrays: save_hdf5(path, arrays, compression="gzip"),
    "offset.h5": lambda path, arrays: save_hdf5(path, arrays, {"userblock_size": 512}),
    "folder": save_folder,
}

idx_arrays = hnp.arrays(st.sampled_from(list(IDX_CODES)), hnp.array_shapes(max_dims=4, max_side=4))


@given(idx_arrays, st.booleans(), st.sampled_from(["a-idx3-ubyte", "a.idx1-ubyte.gz", "a"]))
def test_idx_round_trip(array, zipped, name):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(gzip.compress(idx_bytes(array)) if zipped else idx_bytes(array))
        batch = Loader(open_arrays(path), len(array), shuffle=False).batch(0)
    np.testing.assert_array_equal(batch["a"], array, strict=True)


@given(idx_arrays, st.sampled_from(["plain", "inside", "outside"]), st.data())
def test_idx_of_the_wrong_length_is_refused(array, zipped, data):
    content = gzip.compress(idx_bytes(array)) if zipped == "outside" else idx_bytes(array)
    length = data.draw(st.integers(0, len(content) + 3).filter(lambda n: n != len(content)))
    content = (content + b"abc")[:length]
    with tempfile.TemporaryDirectory() as folder, pytest.raises(InputError, match="a-idx3-ubyte"):
        path = Path(folder, "a-idx3-ubyte")
        path.write_bytes(gzip.compress(content) if zipped == "inside" else content)
        open_arrays(path)[0]


def test_an_idx_folder_as_torchvision_leaves_it(tmp_path, noise):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    arrays = {"train-images": noise(7, 5, 6), "train-labels": noise(7) % 3}
    arrays |= {"t10k-images": noise(4, 5, 6), "t10k-labels": noise(4) % 3}
    for name, array in arrays.items():
        (raw / f"{name}-idx{array.ndim}-ubyte").write_bytes(idx_bytes(array))
        (raw / f"{name}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(idx_bytes(array)))
    data = open_images(tmp_path)
    for source, name in (data.train, "train"), (data.test, "t10k"):
        np.testing.assert_array_equal(column(source, "image")[..., 0], arrays[f"{name}-images"])
        np.testing.assert_array_equal(column(source, "label"), arrays[f"{name}-labels"])


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist():
    train, _, test = open_images(FASHION)
    assert (len(train), len(test), train[0]["image"].shape) == (60_000, 10_000, (28, 28, 1))
    assert np.bincount(train.labels).tolist() == [6_000] * 10
    assert train.take(np.arange(60_000))["image"].mean() / 255 == pytest.approx(0.2860, abs=1e-4)


def test_digits():
    batch = digits().take(np.arange(1797))
    assert (len(digits()), batch["image"].shape[1:], batch["image"].dtype) == (
        1797,
        (8, 8, 1),
        "u1",
    )
    assert np.unique(batch["image"]).tolist() == [round(level * 255 / 16) for level in range(17)]
    assert np.bincount(batch["label"]).tolist() == [
        178,
        182,
        177,
        183,
        181,
        182,
        181,
        179,
        174,
        180,
    ]
    pixels = batch["image"].reshape(1797, -1).astype(float)
    means = np.array([pixels[batch["label"] == digit].mean(0) for digit in range(10)])
    nearest = ((pixels[:, None] - means) ** 2).sum(-1).argmin(1)
    assert (nearest == batch["label"]).mean() > 0.85


@pytest.mark.parametrize("name", SAVERS)
def test_stored_arrays_equal_those_in_memory_and_pickle_without_them(name, tmp_path, noise):
    arrays = {"x": np.asfortranarray(noise(50, 20, 30)), "y": np.arange(50, dtype=">f4")}
    SAVERS[name](tmp_path / name, arrays)
    source = open_arrays(tmp_path / name)
    expected = Loader(arrays, 16).batch(5)
    np.testing.assert_equal(Loader(source, 16).batch(5), expected)
    pickled = pickle.dumps(source)
    assert len(pickled) < 3000
    np.testing.assert_equal(Loader(pickle.loads(pickled), 16).batch(5), expected)
    assert source[3]["y"] == 3 and source[3]["y"].dtype.isnative


@pytest.mark.parametrize("name", SAVERS)
def test_stored_arrays_stay_on_disk(name, tmp_path, monkeypatch):
    monkeypatch.setattr("eqtrain.data.formats.stored._IN_MEMORY", 0)
    SAVERS[name](tmp_path / name, {"x": np.arange(2_000_000).reshape(2000, -1)})
    tracemalloc.start()
    try:
        assert open_arrays(tmp_path / name)[1999]["x"][-1] == 1_999_999
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_a_pickle_is_never_loaded_and_spoils_no_other_array(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.savez(path := tmp_path / "a.npz", images=np.zeros((1, 5, 5)), extra=np.array([Trap()]))
    assert len(open_images(path).train) == 1
    with pytest.raises(InputError, match=r"'extra' in .*not one value"):
        open_images(path, label_column="extra")
    assert not (tmp_path / "sprung").exists()


def test_huge_images_in_an_array_are_refused():
    with pytest.raises(InputError, match="160,000,000 pixels"):
        open_images(np.broadcast_to(np.uint8(0), (2, 20_000, 20_000)))


def test_choosing_arrays(tmp_path):
    np.savez(path := tmp_path / "a.npz", inputs=np.arange(5), scale=2.0)
    with pytest.raises(InputError, match=r"inputs \(5,\), scale \(\).*names"):
        open_arrays(path)
    with pytest.raises(InputError, match="Did you mean 'inputs'"):
        open_arrays(path, ["input"])
    assert open_arrays(path, ["inputs"])[4] == {"inputs": 4}


@pytest.mark.parametrize(
    "store",
    [
        lambda x: x,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.float16),
        lambda x: x / 255,
        lambda x: (x / 127.5 - 1).astype(">f4").transpose(0, 3, 1, 2),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], -1),
        lambda x: x[..., 0] if x.shape[-1] == 1 else x,
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_images_as_people_store_them(store, channels, tmp_path, noise):
    images = noise(6, 8, 9, channels)
    np.save(tmp_path / "a.npy", store(images))
    source = open_images(tmp_path / "a.npy").train
    np.testing.assert_array_equal(column(source, "image"), images, strict=True)
    np.testing.assert_array_equal(source.take(np.array([4, 1]))["image"], images[[4, 1]])


def test_channels_convert_as_in_pillow(noise):
    images = noise(3, 8, 9, 3)
    grey = np.array([Image.fromarray(image).convert("L") for image in images])[..., None]
    np.testing.assert_array_equal(column(open_images(images, channels=1).train, "image"), grey)
    rgb = column(open_images(grey, channels=3).train, "image")
    np.testing.assert_array_equal(rgb, grey.repeat(3, -1))


RAMP = np.linspace(0, 1, 5 * 36).reshape(5, 6, 6)


@pytest.mark.parametrize(
    "array, message, remedy",
    [
        (RAMP.reshape(5, 3, 4, 3), "first or last", {"channels_first": False}),
        (RAMP.reshape(5, 12, 3), "one colour image", {"channels_first": False}),
        (RAMP * 16, "from 0 to 16.*pixel_range", {"pixel_range": (0, 16)}),
        (RAMP * 4 - 2, "from -2 to 2", {"pixel_range": (-2, 2)}),
        (RAMP * 1.2 - 0.2, "from -0.2 to 1", {"pixel_range": (-0.2, 1)}),
        (RAMP * np.nan, "nan", None),
        (RAMP.reshape(5, 36), r"no images.*\(5, 36\)", None),
        (np.zeros((5, 6, 6, 6)), "no image's", None),
        (RAMP[:0], "empty", None),
        (RAMP.astype(str), "pixels are numbers", None),
        (RAMP.astype(object), "pickled", None),
    ],
)
def test_ambiguous_images_are_refused(array, message, remedy, tmp_path):
    np.save(path := tmp_path / "odd.npy", array)
    with pytest.raises(InputError, match=message) as error:
        open_images(path)
    assert "odd.npy" in str(error.value)
    if remedy:
        images = column(open_images(path, **remedy).train, "image")
        np.testing.assert_allclose(images.ravel(), RAMP.ravel() * 255, atol=0.51)


def test_binary_images():
    assert np.unique(column(open_images(RAMP > 0.5).train, "image")).tolist() == [0, 255]
    with pytest.raises(InputError, match=r"only from 0 to 1.*pixel_range"):
        open_images((RAMP > 0.5).astype(np.uint8))


def test_a_stray_value_beyond_the_sample_is_named():
    images = np.zeros((2000, 5, 5))
    images[3, 0, 0] = 200
    with pytest.raises(InputError, match=r"image 3 .* to 200"):
        Loader(open_images(images).train, 8, shuffle=False).batch(0)


@pytest.mark.parametrize(
    "file, names",
    [
        ("zipped.npz", "x_train y_train x_test y_test"),
        ("plain.npz", "train_images train_labels val_images val_labels"),
        ("plain.npz", "trainX trainY testX testY"),
        ("plain.h5", "train/images train/labels valid/images valid/labels"),
        ("plain.h5", "train_set_x train_set_y test_set_x test_set_y"),
        ("folder", "X_train y_train X_val y_val"),
    ],
)
def test_names_tell_roles_and_splits(file, names, tmp_path, noise):
    arrays = noise(4, 5, 5), np.array([0, 1, 1, 0]), noise(2, 5, 5), np.array([[2], [0]])
    SAVERS[file](tmp_path / file, dict(zip(names.split(), arrays, strict=True)))
    data = open_images(tmp_path / file, validate_on_test=True)
    np.testing.assert_array_equal(column(data.valid, "image")[..., 0], arrays[2])
    assert (data.train.labels.tolist(), data.valid.labels.tolist()) == ([0, 1, 1, 0], [2, 0])
    assert data.train.classes == ("0", "1", "2")


@pytest.mark.parametrize(
    "arrays, options, name, expected",
    [
        ({"y": np.array([1.0, 0.0, 2.0])}, {}, "label", [1, 0, 2]),
        ({"y": np.eye(3)[[1, 0, 2]]}, {}, "label", [1, 0, 2]),
        ({"y": np.array([[1, 0, 2]])}, {}, "label", [1, 0, 2]),
        ({"labels": np.array([b"dog", b"cat", b"dog"])}, {}, "label", [1, 0, 1]),
        ({"y": np.array([0.5, 1, 2])}, {}, "target", [0.5, 1, 2]),
        ({"targets": np.array([7, 8, 9])}, {}, "target", [7, 8, 9]),
        (
            {"age": np.array([7, 8, 9]), "y": np.zeros(3)},
            {"target_column": "Age"},
            "target",
            [7, 8, 9],
        ),
        ({"arr_1": np.array([1, 0, 2])}, {}, "label", [1, 0, 2]),
    ],
)
def test_labels_and_targets(arrays, options, name, expected, tmp_path, noise):
    save_hdf5(tmp_path / "a.h5", {"arr_0": noise(3, 5, 5), **arrays})
    source = open_images(tmp_path / "a.h5", **options).train
    assert set(source[0]) == {"image", name}
    assert column(source, name).tolist() == expected


@pytest.mark.parametrize(
    "arrays, options, message",
    [
        ({"labels": np.arange(4)}, {}, r"\(4,\), but there are 3 images"),
        ({"labels": np.array([1, -1, 1])}, {}, "example 1: labels is '-1', which is no class"),
        ({"labels": np.full((3, 2), 0.5)}, {}, "not one-hot"),
        ({"fine_labels": np.arange(3), "coarse_labels": np.arange(3)}, {}, "label_column"),
        ({"targets": np.array([1, np.nan, 1])}, {}, "example 1: targets is missing"),
        ({"targets": np.array([1, 2, 300])}, {"target_range": (0, 100)}, "2: .*300.*outside"),
        ({"ages": np.arange(3)}, {"target_column": "age"}, "Did you mean 'ages'"),
        ({"img": np.zeros((3, 5, 5))}, {}, "image_column"),
    ],
)
def test_bad_labels_and_targets(arrays, options, message):
    with pytest.raises(InputError, match=message):
        open_images({"images": np.zeros((3, 5, 5)), **arrays}, **options)


def test_a_header_that_claims_too_much_is_refused_at_once(tmp_path):
    header = struct.pack(">HBB3I", 0, 8, 3, 2**31, 1000, 1000)
    (tmp_path / "a-idx3-ubyte").write_bytes(header)
    (tmp_path / "b-idx3-ubyte.gz").write_bytes(gzip.compress(header))
    shape = 2**31, 1000, 1000
    with (tmp_path / "c.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "u1", "fortran_order": False, "shape": shape}
        )
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "c.npy", "x.npy")
    for name, chunks in ("e.h5", None), ("f.h5", (1, 1000, 1000)):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("images", shape, "u1", chunks=chunks)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}.* more than the file holds"):
            open_images(path)


@pytest.mark.parametrize("name", [name for name in SAVERS if name != "folder"])
def test_a_truncated_file_is_named(name, tmp_path, noise):
    SAVERS[name](path := tmp_path / name, {"images": noise(30, 20, 20)})
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match=f"Could not read .*{name}"):
        open_images(path)


@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_hdf5_that_points_to_other_files_is_refused(kind, tmp_path, noise):
    save_hdf5(other := tmp_path / "other.h5", {"images": noise(2, 5, 5)})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if kind == "link":
            file["group/hidden"] = h5py.ExternalLink(other, "images")
            file["images"] = h5py.SoftLink("/group/hidden")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((2, 5, 5), "u1")
            layout[:] = h5py.VirtualSource(other, "images", (2, 5, 5))
            file.create_virtual_dataset("images", layout)
        else:
            file.create_dataset("images", (2, 5, 5), "u1", external=[(other, 0, 50)])
    with pytest.raises(InputError, match=r"a\.h5 links to another file"):
        open_images(tmp_path / "a.h5")
