"""Weights, mixes and `collate`, and that a loader hands over the numbers that it was given."""

import itertools
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.data import loader as loading
from eqtrain.sharding import placement
from tests import models
from tests.run import steered

LABELS = np.repeat([0, 1, 2], [90, 8, 2])
COLUMNS = {"id": np.arange(100), "label": LABELS}


def shares(loader, column, batches=200):
    drawn = np.concatenate([loader.batch(n)[column] for n in range(batches)])
    return np.bincount(drawn) / len(drawn)


def test_examples_are_drawn_in_proportion_to_their_weights():
    weights = np.arange(100) % 4 * 1e300
    found = shares(et.Loader(COLUMNS, 50, weights=weights), "id")
    assert not found[::4].any()
    np.testing.assert_allclose(found.reshape(25, 4).sum(0), np.arange(4) / 6, atol=0.015)


class WithTargets(list):
    targets = LABELS.tolist()


@pytest.mark.parametrize(
    ("source", "column"),
    [
        (COLUMNS, "label"),
        ((np.arange(100), LABELS), 1),
        (WithTargets((n, label) for n, label in enumerate(LABELS)), 1),
        (et.data.split(et.data.concatenate([COLUMNS, COLUMNS]), 0.1)[0], "label"),
        (et.data.open_images({"x": np.zeros((100, 8, 8), "u1"), "y": LABELS}).train, "label"),
    ],
)
def test_balanced_evens_out_the_labels(source, column):
    found = shares(et.Loader(source, 50, weights="balanced"), column, 80)
    np.testing.assert_allclose(found, 1 / 3, atol=0.025)


def test_balanced_draws_a_tag_and_then_an_image_that_has_it():
    tags = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 0, 0]], bool)
    data = {"x": np.zeros((4, 8, 8), "u1"), "t": tags}
    loader = et.Loader(et.data.open_images(data, tag_columns="t").train, 4, weights="balanced")
    found = np.bincount(np.concatenate([loader.indices(n) for n in range(1000)])) / 4000
    np.testing.assert_allclose(found, np.array([1, 1, 4, 3]) / 9, atol=0.025)


def test_a_mix_has_its_shares_also_when_nested_or_split():
    a, b, c = ({"label": np.full(size, n)} for n, size in enumerate([20, 2000, 300]))
    mixed = et.data.mix([et.data.mix([a, b], [3, 1]), c], [0.8, 0.2])
    np.testing.assert_allclose(
        shares(et.Loader(mixed, 50), "label", 80), [0.6, 0.2, 0.2], atol=0.02
    )
    kept, _ = et.data.split(et.data.mix([b, c], [0.1, 0.9]), 0.2)
    assert shares(et.Loader(kept, 50), "label", 40)[2] == pytest.approx(0.9, abs=0.02)


def test_a_mix_of_images_keeps_their_classes_and_groups():
    def images(*classes):
        arrays = {
            "x": np.zeros((20, 8, 8), "u1"),
            "y": np.tile(classes, 10),
            "g": np.arange(20) // 5,
        }
        return et.data.open_images(arrays, label_column="y", group_column="g").train

    pets, birds = images("cat", "dog"), images("dog", "emu")
    mixed = et.data.mix([et.data.mix([pets, pets], [1, 1]), birds], [1, 1])
    assert mixed.classes == ("cat", "dog", "emu")
    assert [int(mixed[n]["label"]) for n in (1, 40, 41)] == [1, 1, 2]
    rest, held_out = (set(part.source.groups) for part in et.data.split(mixed, 0.25))
    assert rest.isdisjoint(held_out)


def pad(examples):
    length = 4 if max(map(len, examples)) <= 4 else 8
    return {"tokens": np.array([np.pad(x, (0, length - len(x))) for x in examples])}


def jitter(example, rng):
    return example | {"noise": rng.random(dtype="f4")}


SENTENCES = [np.arange(1, 2 + n % 3 + 5 * (n % 9 == 0)) for n in range(27)]
LOADERS = {
    "weights": lambda **x: et.Loader(COLUMNS, 8, weights="balanced", transform=jitter, **x),
    "mix": lambda **x: et.Loader(et.data.mix([COLUMNS, COLUMNS], [9, 1]), 8, transform=jitter, **x),
    "collate": lambda **x: et.Loader(SENTENCES, 4, collate=pad, **x),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_batches_depend_on_neither_workers_nor_processes_nor_the_start(kind, monkeypatch):
    expected = [LOADERS[kind](workers=0).batch(n) for n in range(5, 14)]
    layout, threaded = et.data_parallel(2), pickle.loads(pickle.dumps(LOADERS[kind](workers=3)))
    monkeypatch.setattr(placement, "narrowed", lambda local, put, **_: put(local))
    monkeypatch.setattr(placement, "_put", lambda local, _: local)
    halves = []
    for rows in np.split(np.arange(threaded.batch_size), 2):  # Each is one process's share.
        monkeypatch.setattr(placement, "local_rows", lambda *_, rows=rows: rows)
        stream = threaded.stream(layout, 5)
        halves.append(list(itertools.islice(stream, 9)))
        stream.close()
    if kind == "collate":  # Each process makes the whole batch.
        models.assert_identical(halves, [expected] * 2)
    else:
        models.assert_identical(jax.tree.map(lambda *x: np.concatenate(x), *halves), expected)


def test_an_example_that_is_drawn_twice_is_transformed_anew():
    batch = et.Loader(COLUMNS, 50, weights=np.arange(100) == 7, transform=jitter).batch(0)
    assert (set(batch["id"]), len(set(batch["noise"]))) == ({7}, 50)


def test_evaluation_takes_every_example_once():
    step, state = et.for_inference(jnp.ones(1))
    for kind, expected in ("weights", [*range(100)]), ("mix", [*range(100)] * 2):
        assert (
            et.predict(step, state, LOADERS[kind](), lambda m, x, k: x["id"]).tolist() == expected
        )
    sums = et.predict(step, state, LOADERS["collate"](), lambda m, x, k: x["tokens"].sum(1))
    assert sums.tolist() == [x.sum() for x in SENTENCES]


def test_a_weighted_run_resumes_exactly_and_notices_other_weights(tmp_path):
    def run(run_dir, config, weights=range(32), **options):
        loader = et.Loader(models.points(32), 8, weights=weights)
        return steered.fit(run_dir, batches=loader, config=config, **options)

    result = steered.assert_pauses_change_nothing(tmp_path, run, [3])
    for weights in (None, np.arange(32) ** 2):
        with pytest.raises(et.InputError, match=r"loader\.weights"):
            run(result.run_dir, {}, weights, steps=9)


def test_declared_lengths_compile_once_each_without_a_warning(tmp_path):
    def loss_fn(model, batch, key):
        traced.append(batch["tokens"].shape[1])
        return (model * batch["tokens"]).mean()

    def run(run_dir, lengths):
        step = models.one_device(loss_fn, lengths=lengths)
        config = et.FitConfig(20, run_dir, quiet=True)
        et.fit(step, step.init(jnp.ones(()), key=models.KEY), LOADERS["collate"](), config)

    traced = []
    run(tmp_path, [4, 8])
    assert sorted(traced) == [4, 8]
    with pytest.warns(et.EqtrainWarning, match=r"batch\.tokens changed.*lengths="):
        run(None, [4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2, 3]}, "each of the 100 examples"),
        ({"weights": LABELS - 1}, "-1.0 at 0, 1"),
        ({"weights": LABELS * np.nan}, "finite"),
        ({"weights": LABELS * 0}, "All weights are 0"),
        ({"weights": "even"}, "balanced"),
        ({"weights": LABELS, "shuffle": False}, "shuffle=False"),
        ({"weights": "balanced", "source": {"y": LABELS / 3}}, "one class for each"),
        ({"weights": "balanced", "source": et.data.mix([COLUMNS], [1])}, "weights of its own"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(et.InputError, match=message):
        et.Loader(**{"source": COLUMNS, "batch_size": 8} | options).batch(0)


class Refilling:
    def __init__(self, count):
        self.buffers = itertools.cycle(np.zeros((count, 99)))

    def __len__(self):
        return 96

    def __getitem__(self, index):
        buffer = next(self.buffers)
        buffer[:] = index
        time.sleep(0.0002)  # Other threads run meanwhile.
        return {"x": buffer[index : index + 3]}


@pytest.mark.parametrize(("count", "workers"), [(1, 0), (1, 4), (2, 4)])
@pytest.mark.parametrize("where", ["source", "transform"])
def test_a_source_or_a_transform_may_reuse_its_buffers(where, count, workers):
    refilling = Refilling(count)
    transform = None if where == "source" else lambda index, rng: refilling[index]
    source = np.arange(96) if transform else refilling
    batches = iter(et.Loader(source, 8, shuffle=False, transform=transform, workers=workers))
    seen = [batch["x"][:, 0] for batch in itertools.islice(batches, 12)]
    batches.close()
    assert np.concatenate(seen).tolist() == list(range(96))


def test_threads_overlap_at_a_source_that_only_shares_a_constant():
    one_hot, meeting = np.eye(3), threading.Barrier(2, timeout=60)

    def transform(index, rng):
        if index >= 100:
            meeting.wait()  # This fails unless two threads are here at once.
        return one_hot[index % 3]

    loader = et.Loader(np.arange(102), 1, shuffle=False, transform=transform)
    for n in range(100):
        loader.batch(n)
    with ThreadPoolExecutor(2) as pool:
        assert np.argmax(list(pool.map(loader.batch, [100, 101])), -1).tolist() == [[1], [2]]


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "i4", "f4"])
def test_masks_and_depth_maps_keep_their_numbers(dtype):
    values = np.array([[0, 1, 200], [2, 15, 7]]) * (1 if dtype == "u1" else 300)
    batch = et.Loader([Image.fromarray(values.astype(dtype))], 1).batch(0)
    assert (batch[0, ..., 0].tolist(), batch.dtype) == (values.tolist(), np.dtype(dtype[-2:]))


def test_a_palette_image_is_refused_as_ambiguous():
    mask = Image.fromarray(np.array([[0, 1]], "u1"))
    mask.putpalette([0, 0, 0, 128, 64, 0])
    loader = et.Loader([mask], 1)
    with pytest.raises(et.InputError, match=r"np\.asarray\(image\)"):
        loader.batch(0)
    assert et.Loader([mask], 1, transform=lambda x, _: np.asarray(x)).batch(0).tolist() == [
        [[0, 1]]
    ]


def test_workers_share_one_permutation():
    loading._permutation.cache_clear()
    batches = iter(et.Loader(range(2_000_000), 2, workers=8))
    next(batches), batches.close()
    assert loading._permutation.cache_info().misses == 1
