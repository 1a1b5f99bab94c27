"""A schedule or an optimiser that meets a longer run, a new phase or new weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, assert_close, assert_identical, one_device

LOADER = et.Loader(np.ones(8, "f4"), 8)


def slope(w, x, key):
    return sum(jax.tree.leaves(w)) * x.mean()


def rates_of(first, second, steps=8, **options):
    """The size of each update, when `second` takes over after four."""
    step, weights = one_device(slope, optax.sgd(first)), [0.0]
    phases = {4: et.Phase(one_device(slope, optax.sgd(second)), **options)}
    callbacks = [lambda event: weights.append(float(event.state.model))]
    config, state = et.FitConfig(steps, quiet=True), step.init(jnp.zeros(()), key=KEY)
    et.fit(step, state, LOADER, config, phases=phases, callbacks=callbacks)
    return -np.diff(weights)[4:]


def falling(peak, steps):
    return optax.linear_schedule(peak, 0, steps)


def test_a_phases_schedule_goes_on_or_starts_anew_as_its_shape_says():
    assert rates_of(falling(1, 8), falling(0.8, 8)) == pytest.approx([0.4, 0.3, 0.2, 0.1], 1e-4)
    assert rates_of(falling(1, 4), falling(0.4, 4)) == pytest.approx([0.4, 0.3, 0.2, 0.1], 1e-4)


def test_a_phase_must_say_where_another_schedule_begins():
    pair = falling(1, 4), falling(1, 10)
    with pytest.raises(et.InputError, match=r"after step 4.*restart_schedule=True"):
        rates_of(*pair)
    assert rates_of(*pair, restart_schedule=True) == pytest.approx([1, 0.9, 0.8, 0.7], 1e-4)
    assert rates_of(*pair, restart_schedule=False) == pytest.approx([0.6, 0.5, 0.4, 0.3], 1e-4)


def test_adopting_restarts_a_schedule_that_is_over():
    first, second = (one_device(slope, optax.sgd(falling(1, 1))) for _ in range(2))
    state, _ = first(first.init(jnp.zeros(()), key=KEY), LOADER.batch(0))
    assert second(second.adopt(state), LOADER.batch(0))[0].model == -2


@pytest.mark.parametrize("kind", ["MultiSteps", "apply_every"])
@pytest.mark.parametrize(("length", "rates"), [(4, [1, 1 / 2] * 2), (8, [1, 3 / 4, 1 / 2, 1 / 4])])
def test_a_schedule_is_read_through_an_optimiser_that_skips_steps(kind, length, rates):
    def step():
        if kind == "MultiSteps":
            return one_device(slope, optax.MultiSteps(optax.sgd(falling(1, length // 2)), 2))
        sgd = optax.chain(optax.apply_every(2), optax.sgd(falling(0.5, length)))
        return one_device(slope, sgd)

    first, config = step(), et.FitConfig(8, quiet=True)
    state = first.init(jnp.zeros(()), key=KEY)
    result = et.fit(first, state, LOADER, config, phases={4: et.Phase(step())})
    late = 0 if kind == "MultiSteps" else 1 / length  # Its schedule also counts the idle steps.
    assert result.state.model == pytest.approx(-sum(rate - late for rate in rates))


def test_a_finished_cosine_is_stretched_only_if_accepted(tmp_path):
    def fit(steps, final=0.0, folder="zero", **options):
        optimizer = et.OptimizerConfig(schedule="cosine", learning_rate=1.0, final_rate=final)
        step = one_device(slope, optimizer.build(steps))
        config = et.FitConfig(steps, tmp_path / folder, quiet=True, **options)
        return et.fit(step, step.init(jnp.zeros(()), key=KEY), LOADER, config).train[
            "learning_rate"
        ]

    fit(2), fit(2, 0.1, "floor")
    with pytest.raises(et.InputError, match=r"2 steps.*rate is 0.*stretched to 8"):
        fit(8)
    assert fit(8, accept_changes=True) == pytest.approx((1 + np.cos(np.pi * 7 / 8)) / 2, 1e-4)
    assert fit(8, 0.1, "floor") == pytest.approx(0.1)


def bowl(w, x, key):
    return sum((v - 3) ** 2 for v in w.values()) * x.mean()


@pytest.mark.parametrize(
    "optimizer",
    [optax.adam(0.1), et.OptimizerConfig(learning_rate=0.1).build(), optax.radam(0.1)],
    ids=["adam", "configured", "radam"],
)
def test_each_weight_moves_as_if_it_had_an_optimiser_of_its_own(tmp_path, optimizer):
    steps = [one_device(bowl, optimizer, trainable=list(x)) for x in ("a", "ab", "abc")]
    state = steps[0].init(dict.fromkeys("abc", jnp.zeros(())), key=KEY)

    def fit(**options):
        config = et.FitConfig(12, tmp_path, quiet=True, **options)
        phases = {5: et.Phase(steps[1]), 8: et.Phase(steps[2])}
        return et.fit(steps[0], state, LOADER, config, phases=phases).state

    def alone(count):
        weight = jnp.zeros(())
        opt_state = optimizer.init(weight)
        for _ in range(count):
            update, opt_state = jax.jit(optimizer.update)(2 * (weight - 3), opt_state, weight)
            weight += update
        return weight

    fit(stop_at=9)
    assert_close((last := fit()).model, {"a": alone(12), "b": alone(7), "c": alone(4)})
    plain = steps[2].init(state.model, key=KEY)
    et.save_state(tmp_path / "state.h5", last)
    for path in tmp_path, tmp_path / "state.h5":
        assert_identical(et.load_state(path, last), last)
        assert_identical(et.load_state(path, plain).opt_state, last.opt_state)


def test_an_ensemble_resumes_its_schedule(tmp_path):
    optimizer = et.OptimizerConfig(name="sgd", schedule="cosine", learning_rate=1.0)
    step = et.ensemble(one_device(slope, optimizer.build(4)), 2)
    state = step.init_from(lambda key: jnp.zeros(()), key=KEY)
    for stop_at in 2, None:
        config = et.FitConfig(4, tmp_path, log_every=1, stop_at=stop_at, quiet=True)
        rates = et.fit(step, state, LOADER, config).history["train"]["learning_rate/1"]
    assert rates == pytest.approx((1 + np.cos(np.pi * np.arange(4) / 4)) / 2, 1e-4)
