import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, assert_identical, linear, one_device, points


def fragile_loss(model, batch, key):
    fault, bias = batch["fault"].max(), model.bias[0]
    penalty = jnp.log(jnp.where(fault == 1, -1.0, 1))
    loss = models.squared_error(model, batch, key) + penalty + jnp.sqrt(0 * bias + (fault != 2))
    # These slopes are finite, but their norm is beyond float32. The term itself is 0.
    total = bias + model.weight.sum()
    steep = jnp.where(fault == 3, 3e38, 0) * (total - jax.lax.stop_gradient(total))
    return loss + steep, {"penalty": penalty}


STEP = one_device(fragile_loss)


def loader_that_fails_at_steps_3_to_5(fault):
    data = points(128) | {"fault": np.zeros(128, int)}
    data["fault"][32:80] = fault
    if not fault:
        data["x"][[40, 50, 70], 1] = np.inf
    return et.Loader(data, 16, shuffle=False)


@pytest.mark.parametrize(
    ("fault", "stage", "leaves"),
    [
        (0, "batch", ["batch.x"]),
        (1, "loss", ["metrics.penalty"]),
        (2, "gradient", ["bias"]),
        (3, "gradient norm", []),
    ],
)
def test_the_first_thing_to_go_bad_is_named_and_can_be_replayed(tmp_path, fault, stage, leaves):
    state, loader = STEP.init(linear(), key=KEY), loader_that_fails_at_steps_3_to_5(fault)
    with pytest.raises(et.NonFiniteError, match=f"3 steps in a row.*step 5 the {stage}") as stop:
        et.fit(STEP, state, loader, et.FitConfig(100, tmp_path, max_nonfinite=3, quiet=True))

    # Good batches were already in flight when the run noticed, and must have changed nothing.
    for n in range(4):
        state, _ = STEP(state, loader.batch(n))
    for report in (stop.value.report, et.replay(STEP, tmp_path, state)):
        assert (report.step, report.stage, report.leaves) == (5, stage, leaves)
        assert report.indices.tolist() == list(range(64, 80))
        assert ("Non-finite examples: 70." in str(report)) == (stage == "batch")
        assert_identical((report.state, report.batch), (state, jax_batch(loader.batch(4))))
    assert json.loads((tmp_path / "summary.json").read_text())["stopped"] == "non-finite"
    assert "went bad first" in (tmp_path / "log.txt").read_text()


def jax_batch(batch):
    return {name: jnp.asarray(column) for name, column in batch.items()}


def test_fewer_bad_steps_than_the_limit_are_survived():
    config = et.FitConfig(16, max_nonfinite=4, quiet=True)
    result = et.fit(
        STEP, STEP.init(linear(), key=KEY), loader_that_fails_at_steps_3_to_5(1), config
    )
    assert (result.state.step, result.state.nonfinite) == (16, 6)


class Pair(NamedTuple):
    x: np.ndarray
    rest: tuple


def test_a_batch_of_any_structure_is_replayed_and_a_mended_step_is_clean(tmp_path):
    def make(clean):
        return one_device(lambda m, b, key: m.bias[0] * jnp.log(b.rest[0]["y"] + clean).sum())

    batch = Pair(np.zeros((4, 3), "f4"), ({"y": np.zeros(4, "f4")}, None))
    state = make(0).init(linear(), key=KEY)
    with pytest.raises(et.NonFiniteError):
        et.fit(make(0), state, [batch], et.FitConfig(1, tmp_path, max_nonfinite=1, quiet=True))
    assert [et.replay(make(clean), tmp_path, state).stage for clean in (0, 1)] == ["loss", None]


def test_train_raises_even_if_the_last_batch_is_the_last_straw():
    bad = points() | {"fault": np.ones(16, int)}
    with pytest.raises(et.NonFiniteError):
        list(et.train(STEP, STEP.init(linear(), key=KEY), [bad] * 2, max_nonfinite=2))


def test_a_loss_scale_may_probe_for_as_long_as_it_needs():
    def loss_fn(model, batch, key, *, context):
        return models.squared_error(model, batch | {"x": context.cast(batch["x"])}, key)

    step = one_device(loss_fn, precision="f16", loss_scale=et.LossScale(2.0**30))
    config = et.FitConfig(30, max_nonfinite=2, quiet=True)
    state = et.fit(step, step.init(linear(), key=KEY), et.Loader(points(), 16), config).state
    assert 10 < state.skipped < 20
