"""A check that fails while a step runs loses no work."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, assert_close, assert_identical

GOOD = np.linspace(1, 2, 48, dtype="f4")
BAD = np.where(np.arange(48) == 25, 1000, GOOD).astype("f4")  # It is in the fourth batch.


def loss_fn(weight, x, key):
    # The check is inside a loop, and on a value that cannot become NaN.
    def body(total, _):
        return total + eqx.error_if(jnp.int32(1), x.max() > 100, "The solver gave up."), None

    return ((weight * x - jax.lax.scan(body, 0, length=2)[0]) ** 2).mean()


def fit(data, run_dir=None, devices=1, members=None, valid=None, **options):
    step = et.make_step(loss_fn, optax.sgd(0.1), layout=et.data_parallel(devices), donate=True)
    step = et.ensemble(step, members) if members else step
    batches = et.Loader(data, 8, shuffle=False) if isinstance(data, np.ndarray) else data
    config = et.FitConfig(6, run_dir, quiet=True, **options)
    return et.fit(step, step.init(jnp.zeros(()), key=KEY), batches, config, valid=valid)


def by_numpy(batches):
    weight, losses = 0.0, []
    for x in GOOD.reshape(6, 8)[batches]:
        losses.append(np.mean((weight * x - 2) ** 2))
        weight -= 0.1 * np.mean(2 * (weight * x - 2) * x)
    return weight, np.mean(losses)


@pytest.mark.parametrize("options", [{}, {"devices": 4}, {"fuse": 5}], ids=str)
def test_the_step_before_is_saved_with_a_post_mortem(tmp_path, capsys, options):
    message = r"(?s)Step 4 raised .*: The solver gave up\.\n.*24, 25.*saved after step 3"
    with pytest.raises(et.StepError, match=message) as caught:
        fit(BAD, tmp_path, **options)
    report = caught.value.report
    assert (capsys.readouterr().out, report.batch.max()) == ("", 1000)
    for state in report.state, et.load_state(tmp_path, report.state):
        assert_close((state.step, state.model), (np.array(3), by_numpy([0, 1, 2])[0]))
    step = et.make_step(loss_fn, optax.sgd(0.1))
    assert et.replay(step, tmp_path, report.state).error == "The solver gave up."

    # The run goes on as one that skipped such batches from its start.
    resumed, unbroken = (fit(BAD, x, skip_errors=True, **options) for x in (tmp_path, None))
    assert_identical(resumed.state, unbroken.state)
    assert resumed.train == unbroken.train
    weight, loss = by_numpy([0, 1, 2, 4, 5])
    assert_close((resumed.state.model, np.array(resumed.train["loss"])), (weight, loss))
    assert (resumed.train["skipped"], resumed.state.skipped) == (1, 1)


def test_a_list_resumes_at_the_batch_that_failed(tmp_path):
    with pytest.raises(et.StepError):
        fit(list(BAD.reshape(6, 8)), tmp_path)
    assert_identical(fit(list(GOOD.reshape(6, 8)), tmp_path).state, fit(GOOD).state)


def test_skipping_gives_up_after_too_many_in_a_row():
    with pytest.raises(et.StepError, match="Step 3 raised"):
        fit(GOOD * 1000, skip_errors=True, max_nonfinite=3)


def test_an_ensemble_skips_as_a_whole():
    result = fit(BAD, members=2, skip_errors=True)
    assert_close(result.state.model, np.full(2, by_numpy([0, 1, 2, 4, 5])[0]))
    assert (result.train["skipped/1"], result.train["skipped"]) == (1, 1)


def test_a_check_that_fails_in_validation_saves_too(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)The solver gave up.*saved after step 6"):
        fit(GOOD, tmp_path, devices=4, valid=et.Loader(BAD, 8))
