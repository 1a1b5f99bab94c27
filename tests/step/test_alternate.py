"""`alternate`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, assert_identical, learned, one_device

MODEL = {"g": np.float32(1), "d": np.float32(2)}


def generator_loss(model, batch, key):
    return et.Mean(model["g"] * model["d"] * batch["g"].sum(), batch["count"].sum()), {"fake": 1.0}


def discriminator_loss(model, batch, key):
    return -model["g"] * model["d"] * batch["d"].mean()


def gan(**options):
    return et.alternate(
        one_device(discriminator_loss, optax.sgd(0.5, momentum=0.5), freeze=["g"]),
        one_device(generator_loss, optax.sgd(0.1, momentum=0.9), freeze=["d"], ema=0.5),
        **options,
    )


def batch(g=1.0, d=1.0, count=1.0):
    return {name: np.full(4, x, "f4") for name, x in {"g": g, "d": d, "count": count}.items()}


def test_each_update_has_its_own_state_and_sees_the_one_before():
    step = gan(names=["d", "g"])
    state = step.init(MODEL, key=KEY)
    assert [grads["g"] for grads in step.gradients(state, batch())] == [None, 2.5]
    g, d, g_velocity, d_velocity, average = 1.0, 2.0, 0.0, 0.0, 1.0
    for _ in range(3):
        state, metrics = step(state, batch())
        d_loss, d_velocity = -g * d, 0.5 * d_velocity - g
        d -= 0.5 * d_velocity
        g_loss, g_velocity = g * d, 0.9 * g_velocity + d
        g -= 0.1 * g_velocity
        average = (average + g) / 2
        reported = [float(metrics[name]) for name in ("d/loss", "g/loss", "loss", "fake")]
        assert reported == pytest.approx([d_loss, g_loss, d_loss + g_loss, 1], abs=1e-5)
    assert {k: float(v) for k, v in state.model.items()} == pytest.approx(
        {"g": g, "d": d}, abs=1e-6
    )
    assert {k: float(v) for k, v in state.ema_model.items()} == pytest.approx(
        {"g": average, "d": d}, abs=1e-6
    )
    assert state.step == 3


@pytest.mark.parametrize("bad", ["g", "d"])
def test_one_nonfinite_update_voids_both(bad):
    step = gan()
    before, _ = step(step.init(MODEL, key=KEY), batch())
    after, metrics = step(before, batch(**{bad: jnp.nan}))
    assert_identical(learned(after), learned(before))
    assert (metrics["skipped"], after.nonfinite_streak) == (True, 1)


def test_an_empty_update_sits_out_alone():
    step = gan()
    before, _ = step(step.init(MODEL, key=KEY), batch())
    after, metrics = step(before, batch(count=0))
    assert (metrics["a/skipped"], metrics["b/skipped"], metrics["skipped"]) == (False, True, False)
    assert after.model["g"] == before.model["g"]
    assert after.model["d"] != before.model["d"]


def test_it_fits_validates_and_resumes(tmp_path):
    def run(**options):
        step, loader = gan(), et.Loader(batch(), 4)
        config = et.FitConfig(6, quiet=True, **options)
        return et.fit(step, step.init(MODEL, key=KEY), loader, config, valid=loader)

    run(run_dir=tmp_path, stop_at=2)
    resumed = run(run_dir=tmp_path)
    assert_identical(resumed.state, run().state)
    assert sorted(resumed.valid) == ["a/loss", "b/loss", "fake", "loss"]
    assert resumed.valid["loss"] == resumed.valid["a/loss"] + resumed.valid["b/loss"]


def test_different_layouts_are_refused():
    with pytest.raises(et.InputError, match=r"Layout\(data 1\) and Layout\(data 8\)"):
        et.alternate(one_device(), et.make_step(generator_loss, optax.sgd(1)))
