"""Callbacks that change the state, and callbacks with a state of their own."""

import collections
import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.store.checkpoints import CheckpointWriter
from tests import models
from tests.run import steered
from tests.run.steered import LOADER, VALID


def halved(model):
    return jax.tree.map(lambda x: x / 2 if eqx.is_array(x) else x, model)


def shrink(event):
    event.replace(dataclasses.replace(event.state, model=halved(event.state.model)))


def shrunk_by_hand():
    model, opt_state = models.mlp(), None
    for first in (0, 4):
        batches = map(LOADER.batch, range(first, first + 4))
        model, opt_state = steered.plain_loop(model, optax.adam(0.05), batches, opt_state)
        model = halved(model)
    return model


@pytest.mark.parametrize("fuse", [1, 3])
def test_fit_goes_on_from_the_replaced_state(tmp_path, fuse):
    def run(run_dir, config):
        return steered.fit(run_dir, config=config | {"fuse": fuse}, callbacks=[et.every(4, shrink)])

    result = steered.assert_pauses_change_nothing(tmp_path, run, [3, 4])
    models.assert_close(result.state.model, shrunk_by_hand())
    # The scores are those of the weights that were stored, not of those before the callback.
    assert result.valid == et.evaluate(steered.adam(), result.state, VALID)
    assert result.best_score == et.evaluate(steered.adam(), result.best_state, VALID)["loss"]
    models.assert_identical(
        et.load_weights(result.run_dir / "model.h5", models.mlp()), result.state.model
    )


def test_train_goes_on_from_the_replaced_state_and_leaves_it_valid():
    step, kept = steered.adam(), []
    for event in et.train(step, steered.start(step), LOADER):
        if event.step % 4 == 0:
            shrink(event)
            kept.append(event)
            assert int(event.state.step) == event.step
        if event.step == 9:
            break
    models.assert_close(kept[1].state.model, shrunk_by_hand())
    with pytest.raises(et.InputError, match="past step 4"):
        kept[0].replace(kept[0].state)


def test_a_python_number_replaces_a_scalar_without_compiling_again():
    def freeze(event):
        opt_state = optax.tree.set(event.state.opt_state, learning_rate=0)
        event.replace(dataclasses.replace(event.state, opt_state=opt_state))

    frozen = steered.fit(callbacks=[et.every(3, freeze)])
    models.assert_identical(frozen.state.model, steered.fit(steps=3).state.model)


def assign(event):
    event.state = event.state


def with_model(change):
    return lambda e: e.replace(dataclasses.replace(e.state, model=change(e.state.model)))


def with_bias(bias):
    return with_model(lambda model: eqx.tree_at(lambda x: x.layers[0].bias, model, bias))


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (assign, r"event\.replace"),
        (lambda event: event.replace(event.state.model), "TrainState, not a MLP"),
        (with_bias(jnp.zeros(3)), r"layers.0.bias: float32\[8\] would become float32\[3\]"),
        (with_bias(jnp.zeros(8, "bfloat16")), "would become bfloat16"),
        (with_model(lambda model: model.layers[0]), "same structure"),
        (with_model(lambda m: eqx.tree_at(lambda x: x.activation, m, jnp.tanh)), "activation"),
        (lambda event: event.replace(steered.start(steered.adam())), "step 0 at step 1"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(callback, message):
    with pytest.raises(et.InputError, match=message):
        steered.fit(callbacks=[callback])


class Average:
    """Keeps a mean of the models, and a little of everything else. It pulls the model there."""

    def __init__(self, fail_at=None):
        self.fail_at = fail_at
        self.state = {
            "model": None,
            "count": np.float32(0),
            "recent": collections.deque(maxlen=2),
            "key": jax.random.key(1),
            "histogram": np.zeros(3, int),
            "adam": optax.adam(0.1).init(jnp.ones(2))[0],
            "counts": collections.Counter(),
            "lists": collections.defaultdict(list),
            7: [(), jnp.zeros(0)],
        }

    def __call__(self, event):
        state, model = self.state, event.state.model
        state["count"] += 1
        state["counts"][event.step] += 1
        state["lists"][event.step].append(1)
        state["recent"].append(float(event.metrics["loss"]))
        state["key"] = jax.random.fold_in(state["key"], event.step)
        state["histogram"][event.step % 3] += 1
        state["adam"] = state["adam"]._replace(count=state["adam"].count + 1)
        state["model"] = jax.tree.map(
            lambda old, new: old + (new - old) / state["count"] if eqx.is_array(new) else new,
            state["model"] or model,
            model,
        )
        event.replace(dataclasses.replace(event.state, model=state["model"]))
        event.log(recent=sum(state["recent"]), draw=jax.random.uniform(state["key"]))
        event.log(seen=state["histogram"] @ [1, 10, 100], adam=state["adam"].count)
        if event.step == self.fail_at:
            raise RuntimeError("The callback failed.")

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert list(map(type, state.values()))[1:] == list(map(type, self.state.values()))[1:]
        self.state = state


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: et.every(2, functools.partial(x.__call__))]
)
def test_a_callback_resumes_with_its_state(tmp_path, wrap):
    def run(run_dir, config):
        return steered.fit(run_dir, config=config, callbacks=[wrap(Average())])

    steered.assert_pauses_change_nothing(tmp_path, run, [1, 4])


@pytest.mark.parametrize("fail_at", [3, 8])
def test_after_an_error_the_callbacks_take_that_step_again_from_before(tmp_path, fail_at):
    def run(name, fail_at=None):
        return steered.fit(tmp_path / name, callbacks=[shrink, Average(), Average(fail_at)])

    with pytest.raises(RuntimeError, match="failed"):
        run("broken", fail_at)
    resumed = run("broken")
    steered.assert_same_runs(resumed, run("unbroken"))
    models.assert_identical(et.load_state(resumed.run_dir, resumed.state), resumed.state)


def test_a_kill_while_such_a_step_is_written_again_loses_nothing(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def die(*args, **options):
        raise Killed

    def run(name, fail_at=None):
        return steered.fit(tmp_path / name, steps=2, callbacks=[Average(fail_at)])

    with pytest.raises(RuntimeError):
        run("broken", 2)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(CheckpointWriter, "save", die)
        run("broken")
    steered.assert_same_runs(run("broken"), run("unbroken"))
    assert [path.name for path in (tmp_path / "broken/checkpoints").iterdir()] == ["2"]


def test_a_state_that_cannot_be_kept_is_named(tmp_path):
    callback = Average()
    callbacks = [callback, lambda event: callback.state.update(file=open)]
    with pytest.warns(et.EqtrainWarning, match="Average holds a builtin_function"):
        steered.fit(tmp_path, steps=1, callbacks=callbacks)
    with pytest.raises(et.InputError, match="lacks the state of the callback Average"):
        steered.fit(tmp_path, steps=2, callbacks=[Average()])
    with pytest.warns(et.EqtrainWarning, match="no state for the callback Average"):
        steered.fit(tmp_path, steps=2, callbacks=[Average()], config={"accept_changes": True})
    with pytest.raises(et.InputError, match="saved with the callback Average"):
        steered.fit(tmp_path, steps=3)
    assert steered.fit(tmp_path, steps=3, config={"accept_changes": True}).step == 3


def test_a_failed_callback_is_repeated_from_the_state_that_it_had_before(tmp_path):
    class Notes:
        def __init__(self):
            self.seen = collections.deque([([],)])

        def __call__(self, event):
            self.seen[0][0].append(event.step)

        def state_dict(self):
            return self.seen

        def load_state_dict(self, state):
            self.seen = state

    with pytest.raises(ZeroDivisionError):
        steered.fit(tmp_path, steps=3, callbacks=[Notes(), lambda event: 1 / (event.step - 2)])
    steered.fit(tmp_path, steps=3, callbacks=[notes := Notes()])
    assert notes.seen[0][0] == [1, 2, 3]
