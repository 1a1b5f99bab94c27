"""Log rows and evaluations combine each kind of metric exactly."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.run import steered
from tests.run.job import read_csv, store_as_format_1

RNG = np.random.default_rng(0)
DATA = {
    "error": RNG.exponential(size=48).astype("f4"),
    "is_rare": np.arange(48) % 17 == 0,
    "label": RNG.integers(3, size=48),
    "large": RNG.integers(-(2**30), 2**31, size=48, dtype="i4"),
}
SIZES = 16, 8, 4, 20


@et.per_example
def measured(model, example, key):
    error, classes = example["error"], jnp.arange(3) == example["label"]
    return model * error, {
        "rare": et.Mean(error * example["is_rare"], example["is_rare"]),
        "never": et.Mean(0, 0),
        "rmse": et.Mean(error**2, 1, jnp.sqrt),
        "macro": et.Mean(classes * error, classes, jnp.mean),
        "large": et.Sum(example["large"]),
        "most": et.Demand(example["label"], 5),
    }


def by_numpy(data):
    error = data["error"].astype("f8")
    return {
        "loss": error.mean(),
        "rare": error[data["is_rare"]].mean(),
        "never": np.nan,
        "rmse": np.sqrt((error**2).mean()),
        "macro": np.mean([error[data["label"] == n].mean() for n in range(3)]),
        "large": data["large"].sum(dtype="i8"),
        "most": 2,
    }


def assert_right(row, data=DATA):
    expected = by_numpy(data)
    assert {name: row[name] for name in expected} == pytest.approx(expected, 1e-6, nan_ok=True)
    assert row["large"] == expected["large"] > 2**32


def ragged(data=DATA, sizes=SIZES):
    rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [{name: column[part] for name, column in data.items()} for part in rows]


def start(devices=1, **options):
    step = et.make_step(measured, optax.sgd(0.0), layout=et.data_parallel(devices), **options)
    return step, step.init(jnp.ones(()), key=models.KEY)


def test_a_row_of_the_log_equals_an_evaluation_of_its_examples(tmp_path):
    step, state = start(2, accumulate=2)

    def run(run_dir, config):
        options = {"batches": et.Loader(DATA, 8), "config": config | {"log_every": 6}}
        return steered.fit(run_dir, step=step, state=state, steps=6, valid=None, **options)

    assert_right(steered.assert_pauses_change_nothing(tmp_path, run, [1, 4]).train)


@pytest.mark.filterwarnings("ignore:The step is being recompiled")
def test_a_row_weighs_ragged_batches_and_leaves_out_skipped_ones():
    batches = ragged()
    batches.insert(1, batches[0] | {"error": np.full(16, np.nan, "f4")})
    row = et.fit(*start(), batches, et.FitConfig(None, quiet=True)).train
    assert_right(row)
    assert row["skipped"] == 1


def test_a_row_that_is_written_right_after_resuming_is_finished(tmp_path):
    def fail(event):
        if event.step == 6:
            raise RuntimeError

    arguments = *start(), et.Loader(DATA, 8), et.FitConfig(6, tmp_path, quiet=True)
    with pytest.raises(RuntimeError):
        et.fit(*arguments, callbacks=[fail])
    assert_right(et.fit(*arguments).train)


def test_an_update_that_sits_out_enters_none_of_its_means():
    def loss_where(is_active):
        return lambda model, x, key: (
            et.Mean((model * x * is_active(x)).sum(), is_active(x).sum()),
            {"x": x.mean()},
        )

    steps = [models.one_device(loss_where(f), optax.sgd(0.0)) for f in (jnp.isfinite, jnp.signbit)]
    step, batches = et.alternate(*steps), [np.full(2, x, "f4") for x in (1, -4, 9)]
    state = step.init(jnp.ones(()), key=models.KEY)
    row = et.fit(step, state, batches, et.FitConfig(None, quiet=True)).train
    names = "a/x", "b/x", "b/grad_norm", "b/skipped", "skipped", "loss"
    assert [row[name] for name in names] == [2, -4, 4, 2, 0, -2]


@pytest.mark.parametrize("pause", [None, 4])
def test_an_open_row_of_format_1_goes_on(tmp_path, pause):
    batch = {name: column[:4] for name, column in DATA.items()}

    def run(stop_at):
        config = et.FitConfig(5, tmp_path, stop_at=stop_at, quiet=True)
        return et.fit(*start(), [batch] * 5, config).train

    run(3)
    totals = {"loss": 6.0, "large": 5.0, "skipped": 1}
    store_as_format_1(tmp_path / "checkpoints/3", totals=totals, applied=2)
    run(pause)
    row = run(None)
    assert row["loss"] == pytest.approx((6 + 2 * batch["error"].mean()) / 4)
    assert (row["large"], row["skipped"]) == (5 + 2 * batch["large"].sum(dtype="i8"), 1)


def test_a_step_reports_an_integer_sum_beyond_32_bits():
    (step, state), total = start(), DATA["large"].sum(dtype="i8")
    members = et.ensemble(step, 2)
    assert step(state, DATA)[1]["large"] == total > 2**32
    assert [event.metrics["large"] for event in et.train(step, state, [DATA])] == [total]
    metrics = members(members.init(state.model, key=state.key), DATA)[1]
    assert (metrics["large/1"], metrics["large"]) == (total, pytest.approx(total))
    small = DATA | {"large": DATA["large"] // 64}
    assert step(state, small)[1]["large"] == small["large"].sum()


@pytest.mark.parametrize("devices", [1, 8])
def test_any_iterable_is_evaluated_exactly(devices):
    step, state = start(devices)
    assert_right(et.evaluate(step, state, iter(ragged())))
    rows = et.predict(step, state, ragged(), lambda model, batch, key: batch["label"])
    assert rows.tolist() == DATA["label"].tolist()
    with pytest.raises(et.InputError, match="no batches"):
        et.evaluate(step, state, iter([]))


def test_several_validation_sets(tmp_path):
    step, state = start()
    doubled = DATA | {"error": 2 * DATA["error"]}

    def run(first=DATA):
        valid = {"a": et.Loader(first, 16), "b": ragged(doubled), "c": lambda state: {"one": 1}}
        options = {"batches": et.Loader(DATA, 8), "steps": 2, "valid": valid}
        return steered.fit(tmp_path, step=step, state=state, **options)

    result = run()
    for prefix, data in ("a/", DATA), ("b/", doubled):
        assert_right({k.removeprefix(prefix): x for k, x in result.valid.items()}, data)
    assert result.best_score == result.valid["a/loss"]
    assert read_csv(tmp_path / "valid.csv")[0]["c/one"] == "1"
    with pytest.raises(et.InputError, match=r"valid\.a\.fingerprint"):
        run(doubled)


@pytest.mark.parametrize(
    ("valid", "message"), [(iter([]), "only once"), (DATA, "Wrap a data set"), ({}, "empty")]
)
def test_validation_data_that_cannot_serve_is_refused(valid, message):
    with pytest.raises(et.InputError, match=message):
        steered.fit(valid=valid)
