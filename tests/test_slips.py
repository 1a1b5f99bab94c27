"""A newcomer's usual slips get a short message that says what to do."""

import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, linear, one_device, points


def fit(**changes):
    step = one_device()
    usual = {"state": step.init(linear(), key=KEY), "batches": [points()]}
    return et.fit(step, config=et.FitConfig(1), **usual | changes)


SLIPS = {
    "valid' of fit must be .*Loader.* but is ImageSource": lambda: fit(valid=et.data.digits()),
    "'state' of fit must be TrainState, but is Linear": lambda: fit(state=linear()),
    "'callbacks' of fit must be Iterable": lambda: fit(callbacks=print),
    "'optimizer' of make_step must be GradientT": lambda: et.make_step(print, optax.adam),
    "'n' of every must be .*'validation'": lambda: et.every("1ep", print),
    "Wrap a data set as Loader": lambda: fit(batches=et.data.digits()),
    "takes a Loader.*`optimizer=`": lambda: et.TrainConfig(1).make_step(print, optax.sgd(1)),
    "trainable pattern 'wieght'.* 'weight'": lambda: one_device(trainable=["wieght"]).init(
        linear(), key=KEY
    ),
    "`trainable` is empty": lambda: one_device(trainable=[]),
    "is a FitConfig. Pass it as `config`": lambda: fit(metadata=et.TrainConfig(1)),
    "with `image_grid`": lambda: et.save_image("a.png", np.zeros((2, 4, 4, 3))),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_named_in_a_few_lines(message):
    with pytest.raises(TypeError if message[0] == "'" else et.InputError, match=message) as caught:
        SLIPS[message]()
    assert len(str(caught.value)) < 400


def test_a_call_with_the_wrong_arguments_names_the_function():
    with pytest.raises(TypeError, match=r"Step\.init\(\) takes 2 positional"):
        one_device().init(linear(), KEY)


def test_a_type_error_inside_a_checked_function_does_not_run_it_again():
    calls = []

    @et.typechecked
    def fail(x: int):
        calls.append(x)
        raise TypeError("its own")

    with pytest.raises(TypeError, match="its own"):
        fail(1)
    assert calls == [1]


@pytest.mark.parametrize("trainable", ["bias", ["b*"]])
def test_trainable_takes_patterns(trainable):
    step = one_device(trainable=trainable)
    grads = step.gradients(step.init(linear(), key=KEY), points())
    assert (grads.weight, grads.bias.shape) == (None, linear().bias.shape)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(et.InputError("Fix it."), 1, "error: Fix it.\n"), (KeyboardInterrupt, 130, "Interrupted.\n")],
)
def test_a_program_can_exit_as_the_command_does(error, status, message, capsys):
    with pytest.raises(SystemExit, match=f"^{status}$"), et.kit.exit_on_error():
        raise error
    assert capsys.readouterr().err == message


def test_one_changed_value_in_small_arrays_changes_the_fingerprint():
    x = np.zeros(10_000)
    before = et.Loader(x, 1).source.fingerprint
    x[1] = 1
    assert et.Loader(x, 1).source.fingerprint != before
