"""The commands that use a trained VAE, given only its run folder."""

import dataclasses
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt8

import eqtrain as et
from eqtrain import kit
from eqtrain.data import ImageSource
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.data import make_loader, open_data, to_pixels, to_signed
from eqtrain.recipes.vae.latents import file_name, read_latents, write_latents
from eqtrain.recipes.vae.loss import make_loss
from eqtrain.recipes.vae.model import VAE, load
from eqtrain.recipes.vae.original import read_checkpoint


def generate(
    run_dir: Path,
    /,
    *,
    count: int = 64,
    seed: int = 0,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Draws new images.

    Args:
        run_dir: The run folder.
        count: How many images to draw.
        seed: Determines which images are drawn.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The picture to write. By default generated.png in the run's samples.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    _check_options(seed, count=count)
    picture = kit.Output(output or run_dir / "samples" / "generated.png", overwrite=overwrite)
    model, _, _ = load(run_dir, weights)
    images = _map_over_batch(VAE.generate, model, jax.random.split(jax.random.key(seed), count))
    _write_grid(picture, to_pixels(images), columns=None)


def reconstruct(
    run_dir: Path,
    images: tuple[Path, ...] = (),
    /,
    *,
    count: int = 32,
    seed: int = 0,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Shows images, each with its reconstruction on its right.

    Args:
        run_dir: The run folder.
        images: Image files, or data sets to draw from. By default the run's validation images.
        count: How many to draw from a data set.
        seed: Determines which images are drawn, and the draw from each posterior.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The picture to write. By default reconstructed.png in the run's samples.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    _check_options(seed, count=count)
    output = output or run_dir / "samples" / "reconstructed.png"
    picture = kit.Output(output, inputs=images, overwrite=overwrite)
    model, _, config = load(run_dir, weights)
    originals = _choose_images(config, images, count, seed)
    keys = jax.random.split(jax.random.key(seed), len(originals))
    decoded = _map_over_batch(lambda m, x, key: m(x, key=key)[0], model, to_signed(originals), keys)
    pairs = np.stack([originals, to_pixels(decoded)], 1).reshape(-1, *model.image_shape)
    _write_grid(picture, pairs, columns=min(8, len(pairs)))


def interpolate(
    run_dir: Path,
    images: tuple[Path, ...] = (),
    /,
    *,
    count: int = 6,
    frames: int = 10,
    seed: int = 0,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Walks straight through the latent space from each image to the next, one row for each.

    Args:
        run_dir: The run folder.
        images: Image files, or data sets to draw from. By default the run's validation images.
        count: How many walks to draw from a data set.
        frames: The pictures in a row.
        seed: Determines which images are drawn.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The picture to write. By default interpolated.png in the run's samples.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    _check_options(seed, count=count, frames=frames)
    output = output or run_dir / "samples" / "interpolated.png"
    picture = kit.Output(output, inputs=images, overwrite=overwrite)
    model, _, config = load(run_dir, weights)
    originals = _choose_images(config, images, count + 1, seed)
    if len(originals) < 2:
        raise et.InputError("Interpolating takes at least two images, but there is one. Name more.")
    means, _ = _map_over_batch(VAE.encode, model, to_signed(originals))
    latents = jnp.linspace(means[:-1], means[1:], frames, axis=1).reshape(-1, *model.latent_shape)
    walks = to_pixels(_map_over_batch(VAE.decode, model, latents))
    _write_grid(picture, walks, columns=frames)


def encode(
    run_dir: Path,
    images: tuple[Path, ...] = (),
    /,
    *,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the latents of images to a .npz file, as the arrays name, mean and log_std.

    Args:
        run_dir: The run folder.
        images: Image files, folders or data sets. By default the run's validation images.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The .npz file to write. By default latents.npz in the run folder.
        overwrite: Replace that file if it exists. An input is never replaced.
    """
    model, _, config = load(run_dir, weights)
    output = kit.output_path(output or run_dir / "latents.npz", inputs=[*images, config.data])
    if output.suffix.lower() != ".npz":
        raise et.InputError(f"Latents are written as NumPy's .npz. End --output {output} in that.")
    _require_free([output], overwrite=overwrite)
    # The replacement for an unreadable image would be stored under that image's name.
    source = dataclasses.replace(_open_images(config, images), replace_unreadable=False)

    @et.per_example
    def posterior(model: VAE, example: dict[str, Array], key: PRNGKeyArray) -> tuple[Array, Array]:
        return model.encode(to_signed(example["image"]))

    mean, log_std = et.predict(*et.for_inference(model), make_loader(config, source), posterior)
    write_latents(output, [source.name(index) for index in range(len(source))], mean, log_std)
    print(f"Wrote {output}, with latents of the shape {mean.shape}.")


def decode(
    run_dir: Path,
    latents: Path,
    /,
    *,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a PNG file for each latent in a file, named by its row and its image.

    Args:
        run_dir: The run folder.
        latents: A file from encode, or a .npy, .npz or HDF5 file of your own latents.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The folder to write to. By default decoded in the run folder.
        overwrite: Replace files that are in that folder already.
    """
    model, _, config = load(run_dir, weights)
    output = output or run_dir / "decoded"
    if output.is_file():
        raise et.InputError(f"{output} is a file. Give --output a folder for the images.")
    names, values = read_latents(latents, model.latent_shape)
    paths = [output / file_name(row, name) for row, name in enumerate(names)]
    _require_free(paths, overwrite=overwrite)
    for start in range(0, len(paths), config.batch_size):
        rows = slice(start, start + config.batch_size)
        decoded = to_pixels(_map_over_batch(VAE.decode, model, jnp.asarray(values[rows])))
        for path, image in zip(paths[rows], np.asarray(decoded), strict=True):
            et.save_image(path, image)
    print(f"Wrote {paths[0]}" + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""))


def import_(checkpoint: Path, run_dir: Path, /) -> None:
    """Turns a checkpoint of MiniVAE into a run folder, without running its pickles.

    Args:
        checkpoint: The folder that holds config.yaml and params.pkl.
        run_dir: The folder to make.
    """
    model, config, adam = read_checkpoint(checkpoint.parent if checkpoint.is_file() else checkpoint)
    kit.write_run(
        dataclasses.replace(config, run_dir=run_dir),
        model,
        lambda config, loader: config.make_step(make_loss(config), loader),
        adam=adam,
    )
    print(f"Wrote {run_dir}, {f'at step {adam[0]:,}' if adam else 'with a fresh optimiser'}.")
    print(f"Draw from it with: eqtrain vae generate {shlex.quote(str(run_dir))}")


VERBS = generate, reconstruct, interpolate, encode, decode, import_


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images to their posterior means, and the images decoded from those.
    """
    model, _, _ = load(run_dir, weights)

    def autoencode(image: UInt8[Array, "height width channels"]) -> dict[str, Array]:
        mean, _ = model.encode(to_signed(image))
        return {"latent": mean, "reconstruction": to_pixels(model.decode(mean))}

    return jax.vmap(autoencode), np.zeros((1, *model.image_shape), np.uint8)


def describe(config: Config, weights: kit.Weights) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    return {
        "takes": "uint8 (batch, height, width, channels), resized. It applies mean and std itself.",
        "gives": "latent, the posterior's mean, and reconstruction, the uint8 image of that",
        "channels": config.channels,
        "pixel_range": config.read.pixel_range,
        "preprocessing": {
            "size": config.image_shape[:2],
            "method": "cover",
            "interpolation": "bilinear",
            "antialias": True,
            "mean": [0.5],
            "std": [0.5],
            "how": "With zoom = max(size[0] / height, size[1] / width), resize the image to "
            "round(its sides * zoom), with halves rounded to even. Then crop `size`, starting at "
            "(whole - part) // 2 along each axis. "
            "Resize 8-bit pixels as Pillow's Image.resize does.",
        },
    }


@eqx.filter_jit
def _map_over_batch(fn: Callable[..., Any], model: VAE, *rows: Array) -> Any:
    """Calls `fn(model, ...)` on each row of the arrays `rows`, compiled."""
    return jax.vmap(lambda *row: fn(model, *row))(*rows)


def _choose_images(
    config: Config, paths: Sequence[Path], count: int, seed: int
) -> UInt8[np.ndarray, "count height width channels"]:
    """The images to show, in the model's shape.

    If `paths` are image files, those are all taken. If they are data sets, `count` images are drawn
    from them. Without `paths`, they are drawn from the run's validation images.
    """
    source = _open_images(config, paths)
    if len(source) > len(paths):
        source = source.select(np.random.default_rng(seed).permutation(len(source))[:count])
    return np.stack([example["image"] for example in source.resized(config.image_shape[:2])])


def _open_images(config: Config, paths: Sequence[Path]) -> ImageSource:
    """All images at `paths`, or without any, the run's validation images."""
    if paths:
        return config.open_unlabelled(paths)
    if config.data is not None and not config.data.exists():
        raise et.InputError(
            f"The run's data is not at {config.data}. Name images or a data set after the run."
        )
    train, valid, _ = open_data(config)
    return config.own_validation(train.resized(config.image_shape[:2]), valid or train)


def _require_free(paths: Sequence[Path], *, overwrite: bool) -> None:
    if not overwrite and (taken := next(filter(lambda path: path.exists(), paths), None)):
        raise et.InputError(f"{taken} exists already. Choose another --output, or add --overwrite.")


def _write_grid(
    picture: kit.Output,
    images: UInt8[Array | np.ndarray, "count height width channels"],
    *,
    columns: int | None,
) -> None:
    with picture as path:
        et.save_image(path, et.image_grid(images, columns))
    print(f"Wrote {path}")


def _check_options(seed: int, **counts: int) -> None:
    if not 0 <= seed < 2**32:
        raise et.InputError(f"--seed must lie in [0, 2**32), but is {seed}.")
    kit.require_at_least(1, **{f"--{name}": value for name, value in counts.items()})
