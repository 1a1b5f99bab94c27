"""Against values that the original Thera computed."""

import json
import zlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqtrain.recipes.superres import metrics
from eqtrain.recipes.superres.config import Config, ModelConfig
from eqtrain.recipes.superres.loss import make_loss
from eqtrain.recipes.superres.matlab import imresize
from eqtrain.recipes.superres.model import load
from eqtrain.recipes.superres.original import convert
from eqtrain.recipes.superres.upscaling import Upscaler
from tests import models
from tests.recipes.commands import command
from tests.recipes.superres.tiny import MEAN

pytestmark = [pytest.mark.reference, pytest.mark.slow]


@pytest.fixture
def stored(reference):
    def read(name):
        with np.load(reference / "images" / f"{name}.npz", allow_pickle=False) as file:
            return dict(file)

    return read


def model_of(arrays, prefix="params/"):
    own = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
    return eqx.nn.inference_mode(convert(own)[0])


def queries(arrays):
    count, *size, _ = arrays["input"].shape
    places = (arrays["coords"].reshape(count, -1, 2).astype(float) + 0.5) * size
    cells = np.floor(places).astype("i4").clip(0, np.array(size) - 1)
    source = (0.5 * arrays["input"] + MEAN).astype("f4")
    return source, cells.astype("i4"), (places - cells - 0.5).astype("f4"), arrays["t"]


@eqx.filter_jit
def outputs(model, *queries):
    def one(source, cells, offsets, time):
        encoding = model.encode(source)
        return encoding, *model.field(encoding[cells[:, 0], cells[:, 1]], offsets, time)

    return jax.vmap(one)(*queries)


def assert_near(actual, expected, tolerance):
    np.testing.assert_allclose(np.reshape(actual, np.shape(expected)), expected, 0, tolerance)


def test_superres_resizes_as_matlab_does(stored):
    arrays = stored("bicubic")
    image, small, factor = arrays.pop("image"), arrays.pop("small"), float(arrays.pop("factor"))
    for name, expected in arrays.items():
        to = {"down_factor": 1 / factor, "up_factor": factor}.get(name, expected.shape[:2])
        error = np.abs(imresize(small if "up" in name else image, to).astype(int) - expected)
        assert error.max() <= 1, name
        assert np.mean(error > 0) < 0.001, name


def test_superres_metrics(stored):
    arrays = stored("metrics")
    images = arrays.pop("pred") / 255, arrays.pop("target") / 255
    for name, expected in arrays.items():
        metric, space, *variant, border = name.split("_")
        border, luma = int(border.removeprefix("border")), space == "y"
        pair = [x[border : x.shape[0] - border, border : x.shape[1] - border] for x in images]
        if variant:  # The first release's own range is a range of 1 for scaled images.
            pair = [x / max(map(np.ptp, pair)) for x in pair]
        errors = metrics.errors(*pair, luma=luma)
        measured = {"mae": np.abs(errors).mean(), "mse": np.mean(errors**2)}
        actual = measured.get(metric) or getattr(metrics, metric)(*pair, luma=luma)
        assert actual == pytest.approx(expected, abs=1e-4), name


@pytest.mark.parametrize("name", ["edsr_air", "rdn_air", "edsr_plus", "edsr_pro"])
def test_superres_tiny_models(stored, name):
    arrays = stored(f"thera_{name}")
    encoding, values, jacobian = outputs(model_of(arrays), *queries(arrays))
    assert_near(encoding, arrays["encoding"], 1e-5)
    assert_near(values, arrays["output"], 1e-5)
    assert_near(jacobian, arrays["jacobian"], 1e-4)
    assert_near(np.abs(jacobian).mean(), arrays["tv"], 1e-5)


def test_superres_loss_and_gradients(stored):
    arrays = stored("thera_edsr_air")
    source, cells, offsets, time = queries(arrays)
    target = arrays["target"].reshape(len(source), -1, 3)
    batch = {"source": 255 * source, "cells": cells, "offsets": offsets, "time": time}
    batch = jax.tree.map(jnp.asarray, batch | {"target": 255 * target})
    gradient = eqx.filter_jit(
        eqx.filter_value_and_grad(make_loss(Config(loss="mae", tv_weight=1e-4)), has_aux=True)
    )
    (loss, _), grads = gradient(model_of(arrays), batch, models.KEY)
    assert_near(loss, arrays["loss"], 1e-5)
    expected = jax.tree.leaves(eqx.filter(model_of(arrays, "grad/params/"), eqx.is_array))
    for pair in zip(jax.tree.leaves(grads), expected, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("ensemble", [False, True])
def test_superres_inference_and_evaluation(stored, ensemble):
    arrays, suffix = stored("thera_edsr_air"), "_ensemble" * ensemble
    upscale = Upscaler(model_of(arrays), ensemble=ensemble)
    expected = arrays[f"infer_22x22{suffix}"]
    assert_near(np.rint(255 * upscale(arrays["infer_source"], expected.shape[:2])), expected, 1)
    for space in ("rgb", "y"):
        scores, _ = metrics.score(upscale, arrays["eval_image"], 3, luma=space == "y", border=3)
        assert_near(scores["psnr"], arrays[f"eval_x3_psnr_{space}{suffix}"], 1e-3)


@pytest.mark.parametrize("name", ["pickle_numpy", "pickle_jax"])
def test_superres_imports_a_checkpoint(stored, name, tmp_path):
    arrays = stored("thera_edsr_air")
    (tmp_path / "model.pkl").write_bytes(arrays[name].tobytes())
    command("superres import", tmp_path / "model.pkl", tmp_path / "run")
    models.assert_identical(load(tmp_path / "run")[0], model_of(arrays))


@pytest.mark.parametrize("tail", ["air", "plus", "pro"])
@pytest.mark.parametrize("backbone", ["edsr-baseline", "rdn"])
def test_superres_full_size_models(stored, backbone, tail):
    arrays, name, parameters = stored("thera_full"), f"{backbone}-{tail}", {}
    for path, shape in dict(json.loads(arrays[f"{name}/shapes"].tobytes())).items():
        seed = (zlib.crc32(path.encode()) + int(arrays["seed"])) % 2**32
        z, leaf = np.random.RandomState(seed).standard_normal(shape), path.rpartition("/")[2]
        offset = {"scale": 1, "k": 0.06}.get(leaf, 0)
        factor = {"kernel": 0.5 / np.sqrt(np.prod(shape[:-1])), "components": 5, "k": 0}
        parameters[path.removeprefix("params/")] = np.asarray(
            offset + factor.get(leaf, 0.1) * z, "f4"
        )
    model, config = convert(parameters)
    own = ModelConfig(backbone=backbone.partition("-")[0], tail=tail)
    assert vars(config) == vars(own) | {"components": own.num_components}
    _, values, jacobian = outputs(eqx.nn.inference_mode(model), *queries(arrays))
    assert_near(values, arrays[f"{name}/output"], 1e-4)
    assert_near(jacobian, arrays[f"{name}/jacobian"], 1e-3)
