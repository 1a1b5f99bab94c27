"""Batches of any shape: shared leaves, no rows at all, and generators that look at the model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, assert_close, assert_identical, one_device

RNG = np.random.default_rng(0)
# The grid is as long as a batch, so that splitting it would go unnoticed by shapes.
YS, TS = RNG.normal(size=(19, 8)).astype("f4"), np.linspace(0, 1, 8, dtype="f4")


def with_grid(ys):
    return {"ys": np.stack(ys), "grid": {"ts": TS, "dt": 0.5}}


def error(slope, batch, key):
    return ((slope * batch["grid"]["dt"] * batch["grid"]["ts"] - batch["ys"]) ** 2).mean()


def by_numpy(slope, ys):
    residuals = slope * 0.5 * TS - ys
    return np.mean(residuals**2), np.mean(residuals * TS)


@pytest.mark.parametrize(
    "loss_fn",
    [error, et.per_example(error), lambda *x: et.per_example(error)(*x)],
    ids=["batch", "example", "nested"],
)
@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (4, 2)])
def test_shared_leaves_are_never_split(loss_fn, devices, accumulate):
    options = {"layout": et.data_parallel(devices), "accumulate": accumulate, "shared": ["grid"]}
    step, loader = (
        et.make_step(loss_fn, optax.sgd(1.0), **options),
        et.Loader(YS, 8, collate=with_grid),
    )
    config = et.FitConfig(1, quiet=True)
    result = et.fit(step, step.init(jnp.float32(2), key=KEY), loader, config, valid=loader)
    slope = 2 - by_numpy(2, YS[loader.indices(0)])[1]
    assert_close(result.state.model, slope)
    assert result.valid["loss"] == pytest.approx(by_numpy(slope, YS)[0], 1e-5)
    listed = [with_grid(YS[:7]), with_grid(YS[7:])]
    assert et.evaluate(step, result.state, listed) == pytest.approx(result.valid, 1e-5)
    plan = et.plan(step, lambda key: jnp.float32(2), loader)
    assert plan.memory["batch"] == 4 * (64 // devices + 8 + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": ["grid", "tss"]}, r"'tss', which is no leaf.*grid\.ts"),
        ({"accumulate": 2}, r"batch\.grid\.dt .*`shared`"),
        ({"layout": et.data_parallel(2)}, r"batch\.grid\.dt .*`shared`"),
    ],
)
def test_a_batch_that_cannot_be_split_is_refused(options, message):
    step = et.make_step(error, optax.sgd(1.0), **{"layout": et.data_parallel(1)} | options)
    with pytest.raises(et.InputError, match=message):
        step(step.init(jnp.float32(2), key=KEY), with_grid(YS[:8]))


def test_a_shared_leaf_is_not_taken_from_a_loaders_rows():
    step, loader = one_device(error, shared=["ts"]), et.Loader({"ys": YS[:8], "ts": TS}, 4)
    with pytest.raises(et.InputError, match="`collate`"):
        et.train(step, step.init(jnp.ones(()), key=KEY), loader)


def test_a_mean_over_a_batch_without_rows_is_weighted_by_the_loaders_examples():
    loader = et.Loader(np.arange(10.0), 8, collate=lambda x: {"y": np.stack(x), "edges": TS[:5]})
    step = one_device(lambda model, batch, key: batch["y"].mean())
    assert et.evaluate(step, step.init(jnp.ones(()), key=KEY), loader)["loss"] == 4.5


def joined(graphs):
    """Graphs of different sizes as one, padded to 12 nodes and 4 graphs."""
    owners = np.repeat(np.arange(len(graphs)), list(map(len, graphs)))
    return {
        "nodes": np.pad(np.concatenate(graphs), (0, 12 - len(owners))),
        "owners": np.pad(owners, (0, 12 - len(owners))),
        "is_real": np.arange(4) < len(graphs),
    }


def graph_error(weight, batch, key):
    energies = jax.ops.segment_sum(weight * batch["nodes"], batch["owners"], 4)
    return et.Mean(((energies - 1) ** 2).sum(where=batch["is_real"]), batch["is_real"].sum())


def test_where_nothing_is_split_a_batch_needs_no_rows(tmp_path):
    graphs = [RNG.normal(size=n).astype("f4") for n in (2, 4, 1, 3, 4, 2, 3)]
    step, loader = one_device(graph_error), et.Loader(graphs, 3, collate=joined)

    def run(run_dir=None, stop_at=None):
        config = et.FitConfig(3, run_dir, stop_at=stop_at, quiet=True)
        return et.fit(step, step.init(jnp.ones(()), key=KEY), loader, config, valid=loader)

    result, sums, weight = run(), np.array([x.sum() for x in graphs]), 1.0
    for n in range(3):
        own = sums[loader.indices(n)]
        weight -= 0.1 * np.mean(2 * (weight * own - 1) * own)
    assert result.valid["loss"] == pytest.approx(np.mean((weight * sums - 1) ** 2), 1e-4)
    run(tmp_path, 2)
    assert_identical(run(tmp_path).state, result.state)


def test_a_post_mortem_takes_a_batch_without_rows():
    step, batch = one_device(error), with_grid(YS[:3] * np.nan)
    with pytest.raises(et.NonFiniteError, match=r"batch went bad first, in batch\.ys"):
        list(et.train(step, step.init(jnp.ones(()), key=KEY), [batch], max_nonfinite=1))


def test_a_generator_sees_the_model_of_the_step_before():
    latest, seen, validated = {"weight": 0.0}, [], []

    def rollouts():
        for _ in range(3):
            seen.append(latest["weight"])
            yield np.ones(1, "f4")

    step = one_device(lambda weight, x, key: -weight * x.sum(), optax.sgd(1.0))
    callbacks = [
        lambda event: latest.update(weight=float(event.state.model)),
        et.every("validation", lambda event: validated.append((event.step, event.valid["loss"]))),
    ]
    options = {"callbacks": callbacks, "valid": [np.ones(1, "f4")]}
    state, config = step.init(jnp.zeros(()), key=KEY), et.FitConfig(None, eval_every=2, quiet=True)
    result = et.fit(step, state, rollouts(), config, **options)
    assert (seen, validated) == ([0, 1, 2], [(2, -2), (3, -3)])
    assert (result.stopped, result.history["valid"]["step"].tolist()) == ("data ended", [2, 3])
