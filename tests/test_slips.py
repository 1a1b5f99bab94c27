"""A newcomer's usual slips get a short message that says what to do."""

import pickle
from pathlib import Path

import equinox as eqx
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, linear, one_device, points


def fit(**changes):
    step = one_device()
    usual = {"state": step.init(linear(), key=KEY), "batches": [points()]}
    return et.fit(step, **{"config": et.FitConfig(1)} | usual | changes)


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


def step_from(flags):
    config = et.parse_config(et.TrainConfig, f"--steps 1000 {flags}".split())
    return config.make_step(print, config.make_loader(range(128)))


IN_VAIN = {
    "valid_fn has no effect": lambda: fit(valid_fn=print),
    "eval_at_start .* has no effect": lambda: fit(config=et.FitConfig(1, eval_at_start=True)),
    "local-devices has no effect": lambda: step_from("--distributed.local-devices 0"),
    "initial has no effect.* is off": lambda: step_from("--loss-scale.initial 8"),
    "period has no effect.* is static": lambda: step_from(
        "--loss-scale.mode static --loss-scale.initial 8 --loss-scale.period 5"
    ),
    "sets compute twice": lambda: et.Precision.parse("c=f16,compute=bf16"),
    "step 'b' asks in vain for p=bfloat16": lambda: et.alternate(
        one_device(precision="bf16"), one_device(precision="p=bf16,c=bf16")
    ),
    "'nrom' of freeze_statistics matches nothing": lambda: et.vision.freeze_statistics(
        {"norm": et.vision.BatchNorm(2), "head": linear()}, ["norm", "head", "nrom"]
    ),
    "replaces the option randaugment": lambda: et.vision.Augmentation.parse(
        "randaugment_5", randaugment=et.vision.RandAugment(style="xray")
    ),
}


@pytest.mark.parametrize("message", IN_VAIN)
def test_what_is_asked_for_in_vain_gets_a_warning(message):
    with pytest.raises(et.EqtrainWarning, match=message):  # Here a warning is an error.
        IN_VAIN[message]()


def test_every_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    et.data.write_csv("~/a.csv", ["x"], [[1]])
    et.data.write_arrays("~/a.h5", [("x", np.ones(2))])
    et.save_image("~/a.png", np.ones((2, 2)))
    et.save_weights("~/w.h5", linear())
    with et.kit.replacing(Path("~/a.yaml")) as scratch:
        scratch.write_text("steps: 3")
    (home / "a.pkl").write_bytes(pickle.dumps({"x": 1}))
    assert list(tmp_path.iterdir()) == [home]
    assert list(et.data.read_arrays("~/a.h5")) == ["x"]
    assert et.data.find_images("~") == ["a.png"]
    assert (et.data.read_image("~/a.png").min(), et.data.read_profile("~/a.png")) == (255, None)
    assert eqx.tree_equal(et.load_weights("~/w.h5", linear()), linear())
    assert et.kit.read_yaml(Path("~/a.yaml")) == {"steps": 3}
    assert et.load_config(et.FitConfig, "~/a.yaml").steps == 3
    assert et.kit.unpickle_arrays(Path("~/a.pkl")) == {("x",): 1}
    with pytest.raises(et.InputError, match="also an input"):
        et.kit.output_path(home / "a.csv", inputs=[Path("~/a.csv")])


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
