"""A resumed run has the data and the adapters that it had, and the rules that it began with."""

import dataclasses
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import eqtrain as et
from tests import models
from tests.models import KEY, assert_identical, one_device
from tests.run import job

ZERO = np.float32(0)
STEP = one_device(lambda w, x, key: ((w - x["image"] / 255) ** 2).mean(), optax.sgd(0.1))


def fit(folder, batches, steps, step=STEP, model=ZERO, valid=None):
    config = et.FitConfig(steps, folder, quiet=True)
    return et.fit(step, step.init(model, key=KEY), batches, config, valid=valid).state


def images(shade):
    """Only one of them, which no small sample would hold, has this shade."""
    return [np.full((4, 4), shade * (n == 3), "u1") for n in range(100)]


def as_files(images, folder):
    folder.mkdir(exist_ok=True)
    for n, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{n:03}.bmp")  # All have one size.
    return et.Loader(et.data.open_images(folder).train, 4)


FORMS = {
    "files": as_files,
    "examples": lambda images, _: et.Loader([{"image": x} for x in images], 4),
    "split": lambda images, _: et.Loader(et.data.split([{"image": x} for x in images], 0.1)[0], 4),
    "batches": lambda images, _: [{"image": x} for x in images],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_changed_example_is_refused_but_moved_data_is_not(tmp_path, form):
    fit("run", form(images(0), tmp_path / "data"), 4)
    with pytest.raises(et.InputError, match="accept_changes"):
        fit("run", form(images(9), tmp_path / "data"), 5)
    shutil.rmtree(tmp_path / "data", ignore_errors=True)
    assert fit("run", form(images(0), tmp_path / "moved"), 5).step == 5


def test_a_changed_list_of_validation_batches_is_refused():
    batches, other = (FORMS["batches"](images(shade), None) for shade in (0, 9))
    fit("run", batches, 1, valid=batches[:5])
    with pytest.raises(et.InputError, match=r"valid\.contents"):
        fit("run", batches, 2, valid=other[:5])


def test_a_callback_with_half_a_state_is_refused():
    class Half:
        def __call__(self, event): ...

        def state_dict(self):
            return {}

    with pytest.raises(et.InputError, match="Half lacks load_state_dict"):
        config = et.FitConfig(1, "run", quiet=True)
        et.fit(STEP, STEP.init(np.float32(0), key=KEY), [], config, callbacks=[Half()])


@pytest.mark.parametrize("stored", ["a.h5", "a.safetensors", "run"])
def test_adapters_load_only_with_their_own_alpha(stored):
    def adapted(alpha):
        return et.lora(models.mlp(), ["weight"], rank=2, alpha=alpha, key=KEY)

    step = one_device(trainable=["lora_*"])
    state = fit("run", [models.points()], 1, step, adapted(3))
    if stored != "run":
        et.save_weights(stored, state.model)
    assert_identical(et.load_weights(stored, adapted(3)), state.model)
    for load in (
        lambda: et.load_weights(stored, adapted(4)),
        lambda: et.load_state("run", dataclasses.replace(state, model=adapted(4))),
    ):
        with pytest.raises(et.InputError, match=r"alpha=3, but layers\.0\.lora_alpha is 4"):
            load()


def test_an_old_run_goes_on_with_microbatches_of_its_own(tmp_path):
    def run(folder, steps, exact):
        model, layers = models.conv_net()
        step = one_device(models.conv_loss, accumulate=2, exact=exact)
        state, config = step.init(model, key=KEY, model_state=layers), et.FitConfig(steps, folder)
        return et.fit(step, state, [models.pictures()] * 3, config).state

    run(tmp_path, 1, exact=False)
    job.store_as_format_2(tmp_path / "checkpoints/1")
    run(tmp_path, 2, exact=True)
    assert_identical(run(tmp_path, 3, exact=True), run(None, 3, exact=False))
    with pytest.raises(et.InputError, match="exact=False"):
        run(None, 1, exact=True)


def test_an_old_runs_weights_in_16_bits_are_widened(tmp_path):
    step = one_device(lambda w, x, key: (w * x).mean(), optax.sgd(2.0**-10))
    state, config = step.init(jnp.ones(()), key=KEY), et.FitConfig(1, tmp_path, quiet=True)
    half = eqx.tree_at(lambda x: x.model, state, jnp.bfloat16(1.5))
    et.fit(step, half, et.Loader(np.ones(8), 8), config)
    job.store_as_format_2(tmp_path / "checkpoints/1")
    assert fit(tmp_path, et.Loader(np.ones(8), 8), 2, step, jnp.bfloat16(0)).model == 1.5 - 2.0**-10


def test_no_step_draws_what_a_layer_was_built_from():
    def build(key):
        return [jax.random.normal(x, ()) for x in (key, *jax.random.split(key, 4))]

    step = one_device(lambda w, x, key: (w[0], {"draw": jax.random.normal(key)}), optax.sgd(0))
    for state in step.init(build(KEY), key=KEY), step.init_from(build, key=KEY):
        draws = [x.metrics["draw"] for x in et.train(step, state, [np.ones(1)] * 4)]
        assert not np.isin(draws, build(KEY)).any()
