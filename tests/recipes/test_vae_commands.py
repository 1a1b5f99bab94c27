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
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.model import load
from tests import models, processes
from tests.recipes.commands import command, picture, refusal
from tests.run.job import read_csv, read_tensorboard

TINY_FLAGS = """--model.encoder-widths 8 --model.encoder-strides 2 --model.decoder-widths 8
    --model.decoder-strides 2 --model.latent-channels 2 --batch-size 16 --optimizer.warmup 2
    --valid-fraction 0.009 --log-every 5 --eval-every 10""".split()  # noqa: SIM905


def train_tiny(run_dir, *flags):
    command(
        "vae", "train", *TINY_FLAGS, "--devices", 1, "--steps", 20, "--run-dir", run_dir, *flags
    )


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae") / "run"
    train_tiny(folder)
    return folder


def test_training_leaves_logs_and_pictures(run_dir):
    assert [row["step"] for row in read_csv(run_dir / "train.csv")] == ["5", "10", "15", "20"]
    logged = read_tensorboard(run_dir, "train")
    for name in ("reconstructions", "samples"):
        assert [step for step, _ in logged[name]] == [10, 20]
        assert picture(run_dir / "samples" / f"{name}_step0000020.png").std() > 0
    assert et.load_config(Config, run_dir).image_shape == (8, 8, 1)


@pytest.mark.slow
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
    models.assert_close(load(tmp_path)[0], load(run_dir)[0], 1e-4)
    # Resuming needs no flags, and does not wait for a second process.
    command("resume", tmp_path, "--steps", 20)
    assert "Resuming after step 20" in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
def test_resume_can_raise_the_steps_and_refuses_another_rate(run_dir, tmp_path, capsys):
    moved = shutil.copytree(run_dir, tmp_path / "moved")
    with pytest.raises(SystemExit, match="1"):
        command("resume", moved, "--optimizer.learning-rate", 0.1, "--seed", 1)
    printed = capsys.readouterr().err
    assert "optimizer.learning_rate: stored 0.008, given 0.1" in printed
    assert "seed: stored 0, given 1" in printed
    command("resume", moved, "--steps", 30)
    assert "keeps to its schedule of 20 steps" in capsys.readouterr().err
    assert et.load_config(Config, moved).devices == 1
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
    expected = 127.5 * eqx.filter_jit(eqx.filter_vmap(load(run_dir)[0].decode))(latents) + 127.5
    np.testing.assert_allclose(tiles(tmp_path / "a.png", 2), expected[..., 0], atol=0.501)


def test_reconstruct_and_interpolate_take_files_of_any_size_and_colour(run_dir, tmp_path):
    files = [tmp_path / "a.png", tmp_path / "b.JPG"]
    Image.new("RGB", (30, 20), (200, 200, 200)).save(files[0])
    Image.new("L", (5, 5), 10).save(files[1])
    command("vae", "reconstruct", run_dir, *files)
    originals = tiles(run_dir / "samples" / "reconstructed.png", 4)[::2]
    assert [np.unique(tile).tolist() for tile in originals] == [[200], [10]]

    command("vae", "interpolate", run_dir, *files, "--frames", 3)
    model, _, _ = load(run_dir)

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
    for precious in (run_dir / "best.h5", run_dir):
        with pytest.raises(SystemExit, match="1"):
            command("export", run_dir, "--output", precious)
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
    expected, _ = eqx.filter_jit(eqx.filter_vmap(load(run_dir)[0].encode))(
        np.float32(images / 127.5 - 1)
    )
    np.testing.assert_allclose(np.load(tmp_path / "latents.npy"), expected, atol=1e-5)


def test_plot_draws_and_compares_runs(run_dir, tmp_path):
    other = shutil.copytree(run_dir, tmp_path / "other")
    command("plot", run_dir, other, "--metrics", "loss", "kl_loss", "--output", tmp_path / "a.svg")
    drawing = (tmp_path / "a.svg").read_text()
    assert all(text in drawing for text in ("kl_loss", f"{run_dir.name} train", "other valid"))
    assert "rec_loss" not in drawing


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_inside_its_data_folder_is_no_data(tmp_path):
    write_data("folder", tmp_path, et.data.digits().take(np.arange(40))["image"][..., 0])
    train_tiny(tmp_path / "runs" / "a", "--data", tmp_path, "--valid-fraction", 0.4)
    assert len(et.data.open_images(tmp_path).train) == 40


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


@pytest.mark.slow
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
    assert message in refusal(capsys, args)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_resumes_after_the_weights_that_it_began_from_are_gone(tmp_path):
    train_tiny(tmp_path / "source", "--image-size", 4, "--steps", 0)
    train_tiny(tmp_path / "run", "--init-weights", tmp_path / "source", "--stop-at", 1)
    shutil.rmtree(tmp_path / "source")
    command("resume", tmp_path / "run", "--stop-at", 2)
    assert "Resuming after step 1" in (tmp_path / "run" / "log.txt").read_text()
    assert load(tmp_path / "run")[0].image_shape == (4, 4, 1)
