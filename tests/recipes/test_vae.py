import dataclasses
import gzip
import json
import shutil
import struct

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.cli import main
from eqtrain.recipes.vae import verbs
from eqtrain.recipes.vae.config import PRESETS, Config, ModelConfig
from eqtrain.recipes.vae.layers import Conv
from eqtrain.recipes.vae.loss import kl_divergence, make_loss
from eqtrain.recipes.vae.model import VAE
from eqtrain.recipes.vae.train import train
from tests import models, processes
from tests.models import KEY
from tests.run.job import read_csv, read_tensorboard

TINY = ModelConfig(
    encoder_widths=(8,),
    encoder_strides=(2,),
    decoder_widths=(8,),
    decoder_strides=(2,),
    latent_channels=2,
)
TINY_FLAGS = """--model.encoder-widths 8 --model.encoder-strides 2 --model.decoder-widths 8
    --model.decoder-strides 2 --model.latent-channels 2 --batch-size 16 --optimizer.warmup 2
    --valid-fraction 0.009 --log-every 5 --eval-every 10""".split()  # noqa: SIM905


def command(*args):
    main([str(arg) for arg in args])


def train_tiny(run_dir, *flags):
    command(
        "vae", "train", *TINY_FLAGS, "--devices", 1, "--steps", 20, "--run-dir", run_dir, *flags
    )


def picture(path):
    with Image.open(path) as image:
        return np.asarray(image)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae") / "run"
    train_tiny(folder)
    return folder


def test_the_original_has_175625_parameters():
    config = PRESETS["original"]
    model = eqx.filter_eval_shape(VAE, config.model, config.image_shape, key=KEY)

    def count(tree):
        return sum(x.size for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct))

    assert (count(model), count(model.encoder), model.latent_shape) == (175_625, 91_912, (2, 2, 4))


@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, False), (2, True)])
def test_a_convolution_is_its_definition(stride, transposed):
    conv = models.build(Conv, 2, 3, 3, stride=stride, transposed=transposed)
    x = np.random.default_rng(0).normal(size=(4, 6, 2)).astype("f4")
    if transposed:
        spread = np.zeros((7, 11, 2))
        spread[::2, ::2] = x
        padded, every = np.pad(spread, [(2, 1), (2, 1), (0, 0)]), 1
    else:
        padded, every = np.pad(x, [(2 - stride, 1), (2 - stride, 1), (0, 0)]), stride
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))[::every, ::every]
    expected = np.einsum("hwiab,abio->hwo", windows, conv.weight)
    np.testing.assert_allclose(conv(jnp.asarray(x)), expected, atol=1e-5)


def test_the_initial_weights_have_their_spread():
    config = dataclasses.replace(TINY, encoder_widths=(32,), latent_channels=16)
    encoder = eqx.filter_jit(VAE)(config, (8, 8, 1), key=KEY).encoder
    truncated = 0.8796  # The deviation of a unit normal that is cut off at ±2.
    spreads = [
        np.std(x)
        for x in (encoder.blocks[0].conv1.weight, encoder.conv_out.weight, encoder.positions)
    ]
    assert spreads == pytest.approx(
        [truncated / 288**0.5, truncated * 0.1 / 32**0.5, 0.01], rel=0.06
    )


def load_reference(values):
    """The model of the stored weights, with its settings read off their shapes."""

    def widths(half):
        blocks = sorted(
            {name.split("/")[1] for name in values if name.startswith(f"{half}/block_")}
        )
        return tuple(values[f"{half}/{block}/conv_2/w"].shape[-1] for block in blocks)

    def strides(half):
        halvings = int(np.log2(values["x"].shape[1] // values["mean"].shape[1]))
        shortcuts = [
            n for n in range(len(widths(half))) if f"{half}/block_{n}/skip_conv/w" in values
        ]
        return tuple(2 if n in shortcuts[:halvings] else 1 for n in range(len(widths(half))))

    sizes = {f"{h}_{f.__name__}": f(h) for h in ("encoder", "decoder") for f in (widths, strides)}
    config = ModelConfig(**sizes, latent_channels=values["mean"].shape[-1])

    def stored(path, leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        name = jax.tree_util.keystr(path, simple=True, separator="/").replace("blocks/", "block_")
        decoding, is_norm = name.startswith("decoder"), "norm" in name
        words = {"positions": "pos_embedding", "norm": "layer_norm", "shortcut": "skip_conv"}
        words |= {"conv1": "conv_1", "conv2": "conv_2"}
        words |= (
            {"norm1": "layer_norm", "norm2": "layer_norm_1"}
            if decoding
            else {"norm1": "ln1", "norm2": "ln2"}
        )
        words |= {"weight": "scale", "bias": "offset"} if is_norm else {"weight": "w", "bias": "b"}
        value = values["/".join(words.get(word, word) for word in name.split("/"))]
        return jnp.asarray(
            value.swapaxes(2, 3) if decoding and "block" in name and not is_norm else value
        )

    return jax.tree.map_with_path(
        stored, eqx.filter_eval_shape(VAE, config, values["x"].shape[1:], key=KEY)
    )


@pytest.mark.reference
def test_vae_matches_the_original(reference):
    with np.load(reference / "images" / "vae.npz", allow_pickle=False) as file:
        values = dict(file)
    model = load_reference(values)
    mean, log_std = eqx.filter_jit(eqx.filter_vmap(model.encode))(values["x"])
    decoded = eqx.filter_jit(eqx.filter_vmap(model.decode))(values["z"])
    ours = mean, jnp.exp(log_std), kl_divergence(mean, log_std), decoded
    models.assert_close(ours, [values[name] for name in ("mean", "std", "kl", "decoded")], 1e-5)


@pytest.mark.parametrize(
    ("step", "training", "annealing"), [(0, True, 0), (5, True, 0.5), (99, True, 1), (0, False, 1)]
)
def test_the_loss_weighs_error_against_annealed_divergence(step, training, annealing):
    model = models.build(VAE, TINY, (4, 4, 1))
    images = np.random.default_rng(0).integers(256, size=(3, 4, 4, 1), dtype=np.uint8)
    context = et.Context(jnp.int32(step), KEY, training, None)
    loss, metrics = eqx.filter_jit(make_loss(0.8, 10))(
        model, {"image": images}, KEY, context=context
    )

    signed = (images / 127.5 - 1).astype("f4")
    forward = eqx.filter_jit(eqx.filter_vmap(lambda image, key: model(image, key=key)))
    outputs = forward(signed, jax.random.split(KEY, 3))
    decoded, mean, log_std = map(np.asarray, outputs)
    error, std = np.mean((signed - decoded) ** 2), np.exp(log_std)
    divergence = np.mean(-np.log(std) + (std**2 + mean**2) / 2 - 0.5)
    assert (metrics["rec_loss"], metrics["kl_loss"]) == pytest.approx((error, divergence), rel=1e-4)
    assert loss == pytest.approx(0.8 * error + 0.2 * annealing * divergence, rel=1e-4)


def test_half_precision_trains_to_within_5_percent_of_float32():
    def final_loss(precision):
        optimizer = et.OptimizerConfig(learning_rate=0.01, schedule="cosine")
        options = {
            "steps": 150,
            "batch_size": 16,
            "valid_fraction": 0.07,
            "devices": 1,
            "run_dir": None,
        }
        config = Config(model=TINY, optimizer=optimizer, precision=precision, quiet=True, **options)
        return train(config).valid["loss"]

    full = final_loss("f32")
    pixels = et.data.digits().take(np.arange(1797))["image"] / 127.5 - 1
    assert full < 0.6 * pixels.var(0).mean()  # It clearly beats drawing the average digit.
    assert [final_loss("bf16"), final_loss("f16")] == pytest.approx([full, full], rel=0.05)


def test_training_leaves_logs_and_pictures(run_dir):
    assert [row["step"] for row in read_csv(run_dir / "train.csv")] == ["5", "10", "15", "20"]
    logged = read_tensorboard(run_dir, "train")
    for name in ("reconstructions", "samples"):
        assert [step for step, _ in logged[name]] == [10, 20]
        assert picture(run_dir / "samples" / f"{name}_0000020.png").std() > 0
    assert et.load_config(Config, run_dir).image_shape == (8, 8, 1)


def test_two_processes_started_by_flags_train_the_same_model(run_dir, tmp_path):
    address = processes.free_address()
    flags = [
        *TINY_FLAGS,
        "--steps",
        20,
        "--run-dir",
        tmp_path,
        "--layout",
        "fsdp",
        "--accumulate",
        2,
    ]
    flags += ["--distributed.coordinator", address, "--distributed.num-processes", 2]
    script = processes.ROOT / "examples" / "train_vae.py"
    pair = [processes.start(script, *flags, "--distributed.process-id", n) for n in range(2)]
    first, second = processes.finish(*pair)
    assert ("pictures in" in first, "pictures in" in second) == (True, False)
    models.assert_close(verbs.load(tmp_path)[0], verbs.load(run_dir)[0], 1e-4)
    # Resuming needs no flags, and does not wait for a second process.
    command("resume", tmp_path, "--steps", 20)
    assert "Resuming after step 20" in (tmp_path / "log.txt").read_text()


def test_resume_can_raise_the_steps_and_refuses_another_rate(run_dir, tmp_path, capsys):
    moved = shutil.copytree(run_dir, tmp_path / "moved")
    with pytest.raises(SystemExit, match="1"):
        command("resume", moved, "--optimizer.learning-rate", 0.1, "--seed", 1)
    printed = capsys.readouterr().err
    assert "optimizer.learning_rate: stored 0.003, given 0.1" in printed
    assert "seed: stored 0, given 1" in printed
    command("resume", moved, "--steps", 30, "--devices", 1)
    rates = [float(row["learning_rate"]) for row in read_csv(moved / "train.csv")]
    assert rates == sorted(rates, reverse=True)
    assert (len(rates), rates[-1]) == (6, pytest.approx(3e-5))


def tiles(path, columns):
    """The 8×8 images of a grid, which shows each enlarged four times, two pixels apart."""
    grid = picture(path)[:-2, :-2]
    return grid.reshape(-1, 34, columns, 34).swapaxes(1, 2)[..., 2::4, 2::4].reshape(-1, 8, 8)


def test_generate_decodes_draws_from_the_prior(run_dir, tmp_path):
    command("vae", "generate", run_dir, "--count", 4, "--seed", 3, "--output", tmp_path / "a.png")
    latents = jax.vmap(lambda key: jax.random.normal(key, (4, 4, 2)))(
        jax.random.split(jax.random.key(3), 4)
    )
    expected = (
        127.5 * eqx.filter_jit(eqx.filter_vmap(verbs.load(run_dir)[0].decode))(latents) + 127.5
    )
    np.testing.assert_allclose(tiles(tmp_path / "a.png", 2), expected[..., 0], atol=0.501)


def test_reconstruct_and_interpolate_take_files_of_any_size_and_colour(run_dir, tmp_path):
    files = [tmp_path / "a.png", tmp_path / "b.JPG"]
    Image.new("RGB", (30, 20), (200, 200, 200)).save(files[0])
    Image.new("L", (5, 5), 10).save(files[1])
    command("vae", "reconstruct", run_dir, *files)
    originals = tiles(run_dir / "samples" / "reconstructed.png", 4)[::2]
    assert [np.unique(tile).tolist() for tile in originals] == [[200], [10]]

    command("vae", "interpolate", run_dir, *files, "--frames", 3)
    model, _ = verbs.load(run_dir)

    @eqx.filter_jit
    def walk(model):
        a, b = (model.encode(jnp.full((8, 8, 1), grey / 127.5 - 1))[0] for grey in (200, 10))
        return jax.vmap(model.decode)(jnp.stack([a, (a + b) / 2, b]))[..., 0] * 127.5 + 127.5

    np.testing.assert_allclose(
        tiles(run_dir / "samples" / "interpolated.png", 3), walk(model), atol=0.51
    )
    with pytest.raises(SystemExit, match="1"):
        command("vae", "reconstruct", run_dir, files[0], "--output", files[0])


def test_reconstruct_draws_its_images_by_the_seed(run_dir, tmp_path):
    def drawn(seed):
        command(
            "vae",
            "reconstruct",
            run_dir,
            "--count",
            2,
            "--seed",
            seed,
            "--output",
            tmp_path / "a.png",
        )
        return tiles(tmp_path / "a.png", 4)[::2].tolist()

    assert drawn(0) == drawn(0) != drawn(1)


def test_the_export_runs_without_eqtrain_at_any_batch_size(run_dir, tmp_path):
    command("export", run_dir)
    images = et.data.digits().take(np.arange(5))["image"]
    np.save(tmp_path / "images.npy", images)
    script = f"""
import sys; sys.modules["eqtrain"] = sys.modules["equinox"] = None
import jax, numpy as np
model = jax.export.deserialize(bytearray(open({str(run_dir / "model.jaxexport")!r}, "rb").read()))
images = np.load("images.npy")
np.save("latents.npy", np.concatenate([model.call(x)["latent"] for x in (images[:2], images[2:])]))
"""
    processes.run("-c", script, cwd=tmp_path)
    expected, _ = eqx.filter_jit(eqx.filter_vmap(verbs.load(run_dir)[0].encode))(
        np.float32(images / 127.5 - 1)
    )
    np.testing.assert_allclose(np.load(tmp_path / "latents.npy"), expected, atol=1e-5)


def test_plot_draws_and_compares_runs(run_dir, tmp_path):
    other = shutil.copytree(run_dir, tmp_path / "other")
    command("plot", run_dir, other, "--metrics", "loss", "kl_loss", "--output", tmp_path / "a.svg")
    drawing = (tmp_path / "a.svg").read_text()
    assert all(text in drawing for text in ("kl_loss", f"{run_dir} train", f"{other} valid"))
    assert "rec_loss" not in drawing


def test_wandb_gets_the_run_offline(tmp_path, monkeypatch):
    settings = {"ERROR_REPORTING": "false", "MODE": "offline", "SILENT": "true"}
    settings |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "home"))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    flags = "--wandb.project", "digits", "--wandb.entity", "our-lab", "--wandb.name", "first-try"
    flags += "--devices", 1, "--steps", 20, "--run-dir", tmp_path / "run"
    printed = processes.run("-m", "eqtrain", "vae", "train", *TINY_FLAGS, *flags)
    assert "failed" not in printed
    (record,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    for text in (
        "digits",
        "our-lab",
        "first-try",
        "train/rec_loss",
        "valid/loss",
        "reconstructions",
    ):
        assert text.encode() in record.read_bytes()


def write_data(kind, folder, images):
    if kind == "folder":
        for number, image in enumerate(images):
            Image.fromarray(image).save(folder / f"{number:02d}.png")
    elif kind == "idx":
        header = struct.pack(">4B3I", 0, 0, 8, 3, *images.shape)
        (folder / "train-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(header + images.tobytes())
        )
    elif kind == "h5":
        with h5py.File(folder / "a.h5", "w") as file:
            file["images"] = images
    else:
        (np.save if kind == "npy" else np.savez)(folder / "a", images)
    return folder if kind in ("folder", "idx") else folder / f"a.{kind}"


def test_every_kind_of_data_trains_to_the_same_result(tmp_path):
    images, losses = et.data.digits().take(np.arange(40))["image"][..., 0], set()
    for kind in ("folder", "idx", "npy", "npz", "h5"):
        (folder := tmp_path / kind).mkdir()
        train_tiny(
            tmp_path / f"run-{kind}",
            "--data",
            write_data(kind, folder, images),
            "--valid-fraction",
            0.4,
        )
        losses.add(
            json.loads((tmp_path / f"run-{kind}" / "summary.json").read_text())["valid"]["loss"]
        )
    assert len(losses) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("vae train --data missing", "missing"),
        ("vae train --data .", "empty"),
        ("vae train --batch-size 60", "60 does not divide over 8 devices"),
        ("vae train --batch-size 2048", "2048 exceeds the 1617 examples"),
        ("vae train --image-size 28", "Use --image-size 24 24 or 32 32"),
        ("vae train --model.encoder-strides 2 2 1", "equally many strides"),
        ("vae train --config missing.yaml", "Cannot read the configuration missing.yaml"),
        ("vae train --batchsize 8", "--batch-size"),
        ("vae train --precision half", "'half' is no precision"),
        ("vae train --devices 9", "Cannot use 9 devices"),
        ("vae train --distributed.process-id 1", "--distributed.coordinator"),
        ("vae generate .", "is no run folder"),
        ("vae generate missing", "missing is no run folder"),
        ("vae generat", "Did you mean 'generate'"),
        ("resume .", "is no run folder"),
        ("plot .", "has no rows"),
        ("vea", "Did you mean 'vae'"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, args, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"[12]"):
        main(args.split())
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
