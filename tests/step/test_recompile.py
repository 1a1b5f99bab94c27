import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, linear, one_device, points, squared_error


class Scaled(eqx.Module):
    inner: eqx.nn.Linear
    factor: object
    label: str = eqx.field(static=True, default="a")

    def __call__(self, x):
        return self.factor * self.inner(x)


def test_a_changing_python_number_is_named_once():
    step = one_device()
    state, _ = step(step.init(Scaled(linear(), 1), key=KEY), points())
    with pytest.warns(
        et.EqtrainWarning, match=r"state\.model\.factor changed from 1 to 2"
    ) as caught:
        for factor in (2, 3, 4):
            state, _ = step(eqx.tree_at(lambda s: s.model.factor, state, factor), points())
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("label", "batch", "message"),
    [
        ("b", points(), r"state\.model\.label changed from 'a' to 'b'"),
        ("a", points(8), r"batch\.x changed from float32\[16,3\] to float32\[8,3\]"),
        ("a", points() | {"y": np.zeros(16, "i4")}, r"batch\.y .* float32\[16\] to int32\[16\]"),
        ("a", points() | {"z": np.zeros(16, "i4")}, r"batch\.z changed from absent to int32"),
    ],
)
def test_the_cause_of_a_recompile_is_named(label, batch, message):
    step = one_device()
    state, _ = step(step.init(Scaled(linear(), 1), key=KEY), points())
    state = dataclasses.replace(state, model=dataclasses.replace(state.model, label=label))
    with pytest.warns(et.EqtrainWarning, match=message):
        step(state, batch)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.9, "loss_scale": "dynamic"}])
def test_a_run_traces_once_despite_weak_types_and_resuming(tmp_path, options):
    traces = []

    def loss_fn(model, batch, key):
        traces.append(None)
        return squared_error(model, batch, key)

    step = et.make_step(loss_fn, optax.adam(0.01), **options)
    state = step.init(Scaled(linear(), jnp.array(1.0)), key=KEY)
    for steps in (4, 8):
        et.fit(step, state, et.Loader(points(), 16), et.FitConfig(steps, tmp_path, quiet=True))
    assert len(traces) == (3 if options else 1)  # The test for coupling takes two.
