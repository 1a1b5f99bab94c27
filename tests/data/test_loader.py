import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading

import h5py
import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image

import eqtrain as et
from eqtrain.data.loader import evaluation_batches, loader_settings


class Squares:
    def __init__(self, size, failure=None):
        self.size, self.failure = size, failure

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.failure and index == 13:
            raise self.failure
        return {"x": index, "y": np.full(2, index**2, np.float32)}


def jitter(example, rng):
    return example | {"noise": rng.normal()}


def first(batches, count):
    with contextlib.closing(iter(batches)) as batches:
        return list(itertools.islice(batches, count))


def data_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("eqtrain-data")}


@given(
    st.integers(1, 40),
    st.integers(1, 9),
    st.integers(0, 39),
    st.integers(0, 2**63),
    st.integers(0, 10**9),
)
def test_an_epoch_visits_no_example_twice_and_leaves_less_than_a_batch(
    batch_size, steps, extra, seed, epoch
):
    size = batch_size * steps + extra % batch_size
    loader = et.Loader(np.arange(size), batch_size, seed=seed)
    seen = np.concatenate([loader.batch(epoch * steps + n) for n in range(steps)]).tolist()
    assert loader.steps_per_epoch == steps
    assert len(set(seen)) == len(seen) == batch_size * steps
    assert set(seen) <= set(range(size))


def test_epochs_and_seeds_differ_and_leftovers_get_their_turn():
    loader = et.Loader(np.arange(23), 10)
    epochs = [(*loader.indices(2 * e), *loader.indices(2 * e + 1)) for e in range(10)]
    assert len(set(epochs)) == 10
    assert set(itertools.chain(*epochs)) == set(range(23))
    assert tuple(et.Loader(np.arange(23), 10, seed=1).indices(0)) != epochs[0][:10]


@pytest.mark.parametrize("kind", ["object", "folder", "hdf5"])
def test_batches_do_not_depend_on_workers_and_nothing_forks(
    kind, make_images, tmp_path, noise, monkeypatch
):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("The loader forked."))
    if kind == "hdf5":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("images", data=noise(20, 5, 5), compression="gzip")
        source = et.data.open_images(tmp_path / "a.h5").train
    elif kind == "folder":
        source = et.data.open_images(make_images(*(f"{i}.png" for i in range(20)))).train
    else:
        source = Squares(20)
    expected = [et.Loader(source, 6, transform=jitter).batch(n) for n in reversed(range(8))][::-1]
    for workers in 0, 1, 4:
        loader = et.Loader(source, 6, transform=jitter, workers=workers)
        np.testing.assert_equal(first(loader, 8), expected)
    np.testing.assert_equal(pickle.loads(pickle.dumps(loader)).batch(7), expected[7])


def test_arrays_and_examples_give_the_same_batches():
    columns = {"x": np.arange(20), "y": np.arange(20.0).repeat(2).reshape(20, 2) ** 2}
    for source in columns, jax.device_put(columns), [Squares(20)[i] for i in range(20)]:
        np.testing.assert_equal(et.Loader(source, 6).batch(4), et.Loader(Squares(20), 6).batch(4))


def test_a_draw_belongs_to_the_example_and_the_epoch():
    def draws(batch_size, epoch, seed=0):
        loader = et.Loader(Squares(12), batch_size, transform=jitter, seed=seed)
        steps = range(epoch * 12 // batch_size, (epoch + 1) * 12 // batch_size)
        batches = map(loader.batch, steps)
        return {x: noise for b in batches for x, noise in zip(b["x"], b["noise"], strict=True)}

    assert draws(3, epoch=1) == draws(4, epoch=1)
    assert len({*draws(3, 0).values(), *draws(3, 1).values(), *draws(3, 0, seed=1).values()}) == 36


def test_a_transform_in_place_spares_the_source():
    source = np.ones((4, 2))
    loader = et.Loader(source, 4, transform=lambda x, rng: np.multiply(x, 2, out=x))
    assert (loader.batch(0) == 2).all() and (source == 1).all()


def test_lists_of_numbers_and_pillow_images_become_arrays():
    red = Image.new("RGB", (3, 2), "red")
    examples = [{"grid": [[i, 1, 2], [3, 4, 5]], "image": red} for i in range(4)]
    batch = et.Loader(examples, 4, shuffle=False).batch(0)
    np.testing.assert_array_equal(batch["grid"], [example["grid"] for example in examples])
    np.testing.assert_array_equal(batch["image"], np.tile([255, 0, 0], (4, 2, 3, 1)))


def test_open_files_are_sources(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(9))
    with h5py.File(tmp_path / "a.h5", "w") as file, np.load(tmp_path / "a.npz") as archive:
        file["x"] = np.arange(9)
        for source in file, {"x": file["x"]}, archive:
            loader = et.Loader(source, 4)
            np.testing.assert_array_equal(loader.batch(1)["x"], loader.indices(1))


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_an_error_arrives_in_its_turn_with_its_index(workers):
    before = data_threads()
    batches = iter(et.Loader(Squares(20, KeyError("lost")), 4, shuffle=False, workers=workers))
    assert [next(batches)["x"][0] for _ in range(3)] == [0, 4, 8]
    with pytest.raises(KeyError, match="example 13"):
        next(batches)
    assert data_threads() <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stray_stop_iteration_does_not_end_the_data(workers):
    loader = et.Loader(Squares(20, StopIteration()), 4, shuffle=False, workers=workers)
    with pytest.raises(RuntimeError):
        first(loader, 5)


def test_an_error_in_the_transform_names_the_file(make_images):
    source = et.data.open_images(make_images("a.png", "b.png")).train
    loader = et.Loader(source, 2, transform=lambda example, rng: 1 / int(example["image"].max()))
    with pytest.raises(ZeroDivisionError, match=r"a\.png"):
        loader.batch(0)


def test_closing_ends_the_threads():
    before = data_threads()
    batches = iter(et.Loader(Squares(20), 4, workers=3))
    next(batches)
    assert data_threads() - before
    batches.close()
    assert data_threads() <= before


@pytest.mark.parametrize("devices", [1, 4])
def test_stream_starts_anywhere_and_shards(devices):
    loader = et.Loader(Squares(30), 8, transform=jitter)
    batches = first(loader.stream(et.data_parallel(jax.devices()[:devices]), start=5), 3)
    for n, batch in enumerate(batches, 5):
        np.testing.assert_array_equal(batch["x"], loader.indices(n))
        np.testing.assert_allclose(batch["noise"], loader.batch(n)["noise"], rtol=1e-6)
        assert {x.data.shape for x in batch["y"].addressable_shards} == {(8 // devices, 2)}


@given(st.integers(1, 50), st.integers(1, 60), st.sampled_from([1, 2, 8]))
def test_sweep_gives_every_example_once_in_order(size, batch_size, devices):
    layout = et.data_parallel(jax.devices()[:devices])
    swept = list(evaluation_batches(et.Loader(np.arange(size), batch_size), layout))
    assert np.concatenate([batch for *_, batch in swept]).tolist() == list(range(size))
    for start, count, batch in swept:
        assert start == np.asarray(batch)[0] and len(batch) == count <= max(batch_size, devices)


def test_identity_follows_what_determines_the_batches():
    def identity(x, batch_size=2, **options):
        return str(loader_settings(et.Loader({"x": x}, batch_size, **options)))

    x = np.arange(6)
    assert identity(x) == identity(x.copy(), workers=3)
    others = identity(x + 1), identity(x, 3), identity(x, seed=1), identity(x, shuffle=False)
    assert len({identity(x), *others}) == 5


@pytest.mark.parametrize(
    "source, batch_size, message",
    [
        ([], 1, "empty"),
        (np.zeros((0, 3)), 1, "empty"),
        (np.arange(3), 0, "batch_size must be at least 1"),
        (np.arange(3), 4, "batch size 4 exceeds the 3"),
        ({"x": np.arange(3), "y": np.arange(4)}, 1, r"source\.x has 3, source\.y has 4"),
        ("some/folder", 1, "open_images"),
        (iter([1]), 1, "is no source"),
        ({"train": Squares(3), "test": Squares(2)}, 1, "data sets test, train. Pass one"),
        ([np.zeros(2), np.zeros(3)], 2, r"example 0 and example 1.*\(2,\).*\(3,\)"),
        ([{"x": 1}, {"y": 1}], 2, "example 0 and example 1"),
        ([{"x": 1}, {"x": None}], 2, "example 0 and example 1"),
    ],
)
def test_bad_input(source, batch_size, message):
    with pytest.raises(et.InputError, match=message):
        et.Loader(source, batch_size, shuffle=False).batch(0)


def test_a_loader_of_arrays_imports_no_image_reader_and_no_file_format():
    script = """
import sys
import numpy as np
from eqtrain import Loader

Loader({"x": np.arange(8)}, 4).batch(0)
Loader([{"x": np.ones(2), "y": 1}] * 8, 4, transform=lambda example, rng: example).batch(0)
readers = "eqtrain.data.formats", "eqtrain.data.images", "PIL", "h5py", "bs4"
print([name for name in sys.modules if name.startswith(readers)])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
