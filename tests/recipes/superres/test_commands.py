import csv
import dataclasses
import json
import os
import pickle
import shlex
import warnings

import jax
import numpy as np
import pytest
import tifffile
from PIL import Image

import eqtrain as et
from eqtrain.cli import main
from eqtrain.data.loader import evaluation_batches
from eqtrain.recipes.superres.config import Config, PatchConfig
from eqtrain.recipes.superres.data import evaluation_loader, open_data, training_loader
from eqtrain.recipes.superres.model import load
from eqtrain.recipes.superres.train import make_step, train
from eqtrain.step.precision.casts import for_compute
from tests import models
from tests.data.test_writing import CMYK, GREY, RGB, read_independently
from tests.recipes.commands import command, picture, refusal
from tests.recipes.superres import tiny
from tests.run.job import read_tensorboard

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(5):
        image = Image.fromarray(tiny.pixels(9, 9, 3, seed=number)).resize((36, 36))
        image.save(folder / f"{number}.PNG")
    return folder


def config_for(photos, **options):
    base = Config(data=photos, model=tiny.AIR, patch=PatchConfig(size=8), valid_patches=4)
    options = {"steps": 4, "batch_size": 4, "devices": 1, "quiet": True, "run_dir": None} | options
    return dataclasses.replace(base, **options)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, photos):
    model = dataclasses.replace(tiny.AIR, add_mean=False, initial_amplitude=0.1, max_frequency=2)
    folder = tmp_path_factory.mktemp("superres") / "run"
    return train(config_for(photos, run_dir=folder, model=model, eval_every=2)).run_dir


def test_validation_reports_the_gain_over_bicubic_and_draws(run_dir):
    config = Config.of_run(run_dir)
    loader = evaluation_loader(config, open_data(config)[1])
    ((*_, batch),) = jax.device_get(list(evaluation_batches(loader, et.data_parallel(1))))
    bicubic = -10 * np.log10(np.mean((batch["bicubic"] / 255 - batch["target"] / 255) ** 2))
    valid = json.loads((run_dir / "summary.json").read_text())["valid"]
    assert valid["psnr"] == pytest.approx(-10 * np.log10(valid["mse"]), abs=1e-4)
    assert valid["psnr_gain"] == pytest.approx(valid["psnr"] - bicubic, abs=1e-3)
    assert valid["loss"] == pytest.approx(valid["mae"] + 1e-4 * valid["tv"])
    assert [step for step, _ in read_tensorboard(run_dir, "train")["input-bicubic-ours-truth"]] == [
        2,
        4,
    ]


@pytest.mark.parametrize("split", ["train", "valid"])
def test_resuming_notices_a_retouched_photograph(split, tmp_path):
    for name, seed in ("train/a", 0), ("train/b", 1), ("valid/c", 2):
        et.save_image(tmp_path / f"data/{name}.bmp", tiny.pixels(36, 36, 3, seed=seed))
    config = config_for(tmp_path / "data", run_dir=tmp_path / "run", stop_at=1)
    with warnings.catch_warnings(action="ignore"):
        train(config)
    et.save_image(max((tmp_path / "data" / split).iterdir()), tiny.pixels(36, 36, 3, seed=3))
    with pytest.raises(et.InputError, match="contents: stored"):
        train(dataclasses.replace(config, stop_at=None))


@pytest.mark.filterwarnings("ignore::eqtrain.EqtrainWarning")
def test_no_validation_image_counts_in_the_place_of_a_damaged_or_small_one(tmp_path):
    for name, side, level in ("a", 20, 0), ("b", 4, 0), ("c", 20, 100), ("d", 20, 200):
        et.save_image(tmp_path / f"{name}.png", np.full((side, side, 3), level, np.uint8))
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:50])
    images = et.data.open_images(tmp_path, channels=3, replace_unreadable=True).train
    batch = evaluation_loader(config_for(tmp_path), images).batch(0)
    assert sorted(batch["source"][:, 0, 0, 0]) == [100, 100, 200, 200]


def test_the_pro_tail_trains_alike_on_any_devices_at_any_patch_size(photos):
    optimizer = et.OptimizerConfig(name="sgd", learning_rate=0.01)
    options = {"model": tiny.CONFIGS["pro"], "patch": PatchConfig(size=6), "optimizer": optimizer}
    config = config_for(photos, valid_fraction=0, best_metric=None, loss="mse", **options)
    one, two = (train(dataclasses.replace(config, devices=n, accumulate=n)) for n in (1, 2))
    models.assert_close(one.state, two.state, 1e-4)


def test_the_field_stays_float32_under_bf16():
    config = config_for(None, precision="bf16")
    step = make_step(config, config.make_loader(np.zeros(4)))
    model = for_compute(step.definition.learners[""].loss.precision, tiny.model())
    assert (model.backbone.entry.weight.dtype, model.field.frequencies.dtype) == ("bfloat16", "f4")


def test_an_image_below_a_patch_is_passed_over_by_name(tmp_path):
    et.save_image(tmp_path / "icon.png", tiny.pixels(7, 30, 3))
    config = config_for(tmp_path, valid_fraction=0)
    with pytest.warns(et.EqtrainWarning), pytest.raises(et.InputError, match=r"--patch\.size"):
        training_loader(config, open_data(config)[0]).batch(0)
    et.save_image(tmp_path / "white.png", np.ones((8, 8, 3)))
    with pytest.warns(et.EqtrainWarning, match="icon.png is smaller than a patch of 8"):
        assert training_loader(config, open_data(config)[0]).batch(0)["source"].min() == 255


def test_the_demonstration_holds_photographs_out():
    names = [{x.name(n) for n in range(len(x))} for x in open_data(Config())[:2]]
    assert (len(names[0]), len(names[1]), names[0] & names[1]) == (9, 3, set())


def test_upscaling_keeps_grey_alpha_and_the_folders_layout(run_dir, tmp_path):
    given = {"a.png": 1, "sub/a.png": 2, "sub/b.PNG": 3, "c.png": 4}
    for name, channels in given.items():
        image = np.full((12, 18, channels), 90, np.uint8)
        image[:, :9, -1] = 255
        et.save_image(tmp_path / "in" / name, image)
    command("superres upscale", run_dir, tmp_path / "in", "--scale 2.5 --output", tmp_path / "out")
    for name, channels in given.items():
        result = np.atleast_3d(picture((tmp_path / "out" / name).with_suffix(".png")))
        assert result.shape == (30, 45, channels)
        slack = 0 if channels in (2, 4) else 25
        np.testing.assert_allclose(result[15, [3, 40], -1], [255, 90], atol=slack)
    command("superres upscale", run_dir, tmp_path / "in" / "a.png", "--size 36 54 --no-ensemble")
    assert picture(run_dir / "upscaled" / "a.png").shape == (36, 54)


@pytest.mark.parametrize(
    ("channels", "name"), [(1, "a.tif"), (2, "a.png"), (4, "a.tif"), (3, "a.png")]
)
def test_upscaling_keeps_16_bits_and_the_profile(run_dir, tmp_path, channels, name):
    image = np.random.default_rng(0).integers(20_000, 40_000, (12, 18, channels), np.uint16)
    colours, profile = (1, GREY) if channels < 3 else (3, RGB)
    image[..., colours:] = 54_321
    layout = {"photometric": "minisblack" if colours == 1 else "rgb", "planarconfig": "contig"}
    layout["extrasamples"] = ["unassalpha"] * (channels - colours)
    tifffile.imwrite(tmp_path / "in.tif", image.squeeze(), iccprofile=profile, **layout)
    flags = "--scale 2.5 --no-ensemble --output", tmp_path / name
    command("superres upscale", run_dir, tmp_path / "in.tif", *flags)
    result, found_profile = read_independently(tmp_path / name)
    source = np.broadcast_to(image[..., :colours] / np.float32(257), (12, 18, 3))
    expected = 65535 * (tiny.enlarged(load(run_dir)[0], source, (30, 45)) - tiny.MEAN).clip(0, 1)
    expected = expected.mean(-1, keepdims=True) if colours == 1 else expected
    np.testing.assert_allclose(result[..., :colours], expected, atol=1)
    assert (result[..., colours:] == 54_321).all()
    assert (result.shape, found_profile) == ((30, 45, channels), profile)


def test_a_profile_for_ink_is_not_put_on_an_rgb_result(run_dir, tmp_path):
    Image.new("CMYK", (18, 12)).save(tmp_path / "print.jpg", icc_profile=CMYK)
    with pytest.warns(et.EqtrainWarning, match="describes CMYK"):
        command("superres upscale", run_dir, tmp_path / "print.jpg", "--scale 2.5")
    assert read_independently(run_dir / "upscaled" / "print.png")[1] is None


def test_the_suggested_command_works_as_printed(photos, tmp_path, capsys):
    train(config_for(photos, run_dir=tmp_path / "Ann's run", steps=0, quiet=False))
    main(shlex.split(capsys.readouterr().out.rpartition(": eqtrain ")[2]))
    (result,) = (tmp_path / "Ann's run" / "upscaled").iterdir()
    assert picture(result).shape == (72, 72, 3)


def test_what_is_transparent_does_not_tint_the_edge(run_dir, tmp_path):
    logo = np.zeros((12, 18, 4), np.uint8)
    logo[4:8, 5:12] = 200, 200, 200, 255
    et.save_image(tmp_path / "logo.png", logo)
    command("superres upscale", run_dir, tmp_path / "logo.png", "--scale 2.5")
    result = picture(run_dir / "upscaled" / "logo.png")
    assert result[result[..., 3] > 0, :3].min() > 170


def test_upscaling_overwrites_no_input_and_no_other_result(run_dir, tmp_path, capsys):
    for name in ("a.png", "b.png"):
        et.save_image(tmp_path / "in" / name, tiny.pixels(12, 18, 3))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    before = picture(source := tmp_path / "in" / "a.png")
    for given, output in [
        (source, source),
        (source, source.parent),
        (source.parent, tmp_path / "link"),
    ]:
        assert "also an input" in refusal(
            capsys, "superres upscale", run_dir, given, "--output", output
        )
    np.testing.assert_array_equal(picture(source), before)
    et.save_image(tmp_path / "in" / "a.jpg", before)
    twin = source.with_suffix(".jpg"), "--output", source.parent
    assert "--overwrite" in refusal(capsys, "superres upscale", run_dir, *twin)
    for flags in [("--pictures", source.parent), ("--scales 1 --output", source)]:
        refusal(capsys, "superres evaluate", run_dir, source.parent, *flags)
    np.testing.assert_array_equal(picture(source), before)
    command("superres upscale", run_dir, source.parent, "--scale 2.5 --output", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 3
    for flags in ("--scale 0", "--scale 2 --size 4 4", "--scale 1e6", "--size 0 4"):
        assert "scale or" in refusal(capsys, "superres upscale", run_dir, source, flags)


def test_evaluation_follows_the_protocol(run_dir, photos, tmp_path, capsys):
    flags = "--scales 2 30 --protocol div2k --no-ensemble --pictures", tmp_path
    command("superres evaluate", run_dir, photos / "0.PNG", *flags)
    assert "too small" in capsys.readouterr().out
    with (run_dir / "evaluation.csv").open() as file:
        (row,) = csv.DictReader(file)
    error = (picture(tmp_path / "0000_0_x2.png") / 255 - picture(photos / "0.PNG") / 255)[
        8:-8, 8:-8
    ]
    assert float(row["psnr"]) == pytest.approx(-10 * np.log10(np.mean(error**2)), abs=0.02)
    assert float(row["psnr_bicubic"]) > 30


def test_a_run_that_ends_below_bicubic_says_so(run_dir):
    gain = json.loads((run_dir / "summary.json").read_text())["valid"]["psnr_gain"]
    assert f"{-gain:.2f} dB worse than bicubic" in (run_dir / "log.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_an_onnx_export_takes_any_size(name, tmp_path):
    import onnxruntime

    config = Config(run_dir=tmp_path / "run", model=tiny.CONFIGS[name])
    et.kit.write_run(config, model := tiny.model(name), make_step)
    command("export", config.run_dir, "--output", tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for height, width in (4, 12), (9, 7):
        images = tiny.pixels(2, height, width, 3)
        expected = tiny.enlarged(model, images[1], (3 * height, 3 * width)).clip(0, 1)
        np.testing.assert_allclose(
            session.run(["x3"], {"input": images})[0][1], 255 * expected, atol=0.6
        )


def test_export_enlarges_patches(run_dir):
    command("export", run_dir)
    exported = jax.export.deserialize(bytearray((run_dir / "model.jaxexport").read_bytes()))
    patches = tiny.pixels(2, 8, 8, 3)
    expected = tiny.enlarged(load(run_dir)[0], patches[1], (24, 24)) - tiny.MEAN
    np.testing.assert_allclose(exported.call(patches)["x3"][1], 255 * expected.clip(0, 1), atol=0.6)


def checkpoint():
    def layer(*shape):
        draws = np.random.default_rng(len(shape) + shape[-2]).normal(size=shape).astype("f4")
        return {"kernel": np.asfortranarray(draws), "bias": np.arange(shape[-1], dtype=">f4")}

    block = {"body": {"layers_0": layer(3, 3, 4, 4), "layers_2": layer(3, 3, 4, 4)}}
    body = {"layers_0": block, "layers_1": layer(3, 3, 4, 4)}
    encoder = {"head": {"layers_0": layer(3, 3, 3, 4)}, "body": body}
    field = {"k": np.array(0.06), "components": np.ones((2, 2)), "out_conv": layer(1, 1, 4, 8)}
    return {"model": {"params": {"encoder": encoder, **field}}}


def test_an_import_is_a_run_that_can_be_trained_further(photos, tmp_path, capsys):
    (path := tmp_path / "model.pkl").write_bytes(pickle.dumps(content := checkpoint(), 4))
    command("superres import", path, tmp_path / "run")
    model, _, config = load(tmp_path / "run")
    kernel = content["model"]["params"]["encoder"]["head"]["layers_0"]["kernel"]
    np.testing.assert_array_equal(model.backbone.entry.weight, kernel)
    assert model.field.amplitudes.bias.tolist() == [0, 3, 1, 4, 2, 5]
    assert model.field.phases.bias.tolist() == [6, 7]
    assert "exists already" in refusal(capsys, "superres import", path, tmp_path / "run")
    given = et.parse_config(Config, ["--config", str(tmp_path / "run")])
    assert (given.best_metric, given.devices, given.model) == ("psnr", None, config.model)
    tuned = config_for(photos, model=config.model, init_weights=tmp_path / "run", steps=1)
    models.assert_close(train(tuned).state.model, model, 1e-6)  # The warm-up starts at 0.


def test_a_pickle_that_names_anything_else_is_refused_unrun(tmp_path, capsys):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def refused(content):
        data = content if isinstance(content, bytes) else pickle.dumps(content, 4)
        (tmp_path / "model.pkl").write_bytes(data)
        return refusal(capsys, "superres import", tmp_path / "model.pkl", tmp_path / "run")

    assert "mkdir, which is not allowed" in refused(checkpoint() | {"optimizer": Marker()})
    assert "no plain number" in refused(checkpoint() | {"extra": np.array([None])})
    assert "no checkpoint" in refused(pickle.dumps(checkpoint(), 4)[:-20])
    assert "lacks the entry 'model'" in refused([1])
    parameters = (content := checkpoint())["model"]["params"]
    parameters["extra"] = np.ones(1)
    assert "extra: stored float64[1], given nothing" in refused(content)
    del parameters["k"]
    assert "field.diffusivity: stored nothing" in refused(content)
    parameters["loop"] = parameters
    assert "other than an array" in refused(content)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pkl"]
