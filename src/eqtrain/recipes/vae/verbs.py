"""The commands that use a trained VAE, given only its run folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.data import open_data, to_pixels, to_signed
from eqtrain.recipes.vae.model import VAE, load


def generate(
    run_dir: Path,
    /,
    *,
    count: int = 64,
    seed: int = 0,
    weights: kit.Weights = "best",
    output: Path | None = None,
) -> None:
    """Draws new images.

    Args:
        run_dir: The run folder.
        count: How many images to draw.
        seed: Determines which images are drawn.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The picture to write. By default generated.png in the run's samples.
    """
    _check_options(seed, count=count)
    model, _, _ = load(run_dir, weights)
    images = _map_over_batch(VAE.generate, model, jax.random.split(jax.random.key(seed), count))
    _write_grid(output or run_dir / "samples" / "generated.png", to_pixels(images), columns=None)


def reconstruct(
    run_dir: Path,
    images: tuple[Path, ...] = (),
    /,
    *,
    count: int = 32,
    seed: int = 0,
    weights: kit.Weights = "best",
    output: Path | None = None,
) -> None:
    """Shows images, each with its reconstruction on its right.

    Args:
        run_dir: The run folder.
        images: Image files, or data sets to draw from. By default the run's validation images.
        count: How many to draw from a data set.
        seed: Determines which images are drawn, and the draw from each posterior.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The picture to write. By default reconstructed.png in the run's samples.
    """
    _check_options(seed, count=count)
    model, _, config = load(run_dir, weights)
    originals = _choose_images(config, images, count, seed)
    keys = jax.random.split(jax.random.key(seed), len(originals))
    decoded = _map_over_batch(lambda m, x, key: m(x, key=key)[0], model, to_signed(originals), keys)
    pairs = np.stack([originals, to_pixels(decoded)], 1).reshape(-1, *model.image_shape)
    _write_grid(
        output or run_dir / "samples" / "reconstructed.png",
        pairs,
        columns=min(8, len(pairs)),
        inputs=images,
    )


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
    """
    _check_options(seed, count=count, frames=frames)
    model, _, config = load(run_dir, weights)
    originals = _choose_images(config, images, count + 1, seed)
    if len(originals) < 2:
        raise et.InputError("Interpolating takes at least two images, but there is only one.")
    means, _ = _map_over_batch(VAE.encode, model, to_signed(originals))
    latents = jnp.linspace(means[:-1], means[1:], frames, axis=1).reshape(-1, *model.latent_shape)
    walks = to_pixels(_map_over_batch(VAE.decode, model, latents))
    _write_grid(
        output or run_dir / "samples" / "interpolated.png", walks, columns=frames, inputs=images
    )


VERBS = generate, reconstruct, interpolate


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], np.ndarray]:
    """The function that `eqtrain export` writes, and an example of its input.

    It maps a batch of uint8 images to their posterior means, and the images decoded from those.
    """
    model, _, _ = load(run_dir, weights)

    def autoencode(image: UInt8[Array, "height width channels"]) -> dict[str, Array]:
        mean, _ = model.encode(to_signed(image))
        return {"latent": mean, "reconstruction": to_pixels(model.decode(mean))}

    return jax.vmap(autoencode), np.zeros((1, *model.image_shape), np.uint8)


def describe(config: Config) -> dict[str, Any]:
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
    size = config.image_shape[:2]
    if paths:
        source = config.open_unlabelled(paths)
    else:
        train, valid = open_data(config)
        source = config.own_validation(train.resized(size), valid or train)
    if len(source) > len(paths):
        source = source.select(np.random.default_rng(seed).permutation(len(source))[:count])
    return np.stack([example["image"] for example in source.resized(size)])


def _write_grid(
    path: Path,
    images: UInt8[Array | np.ndarray, "count height width channels"],
    *,
    columns: int | None,
    inputs: Sequence[Path] = (),
) -> None:
    et.save_image(kit.output_path(path, inputs=inputs), et.image_grid(images, columns))
    print(f"Wrote {path}")


def _check_options(seed: int, **counts: int) -> None:
    if not 0 <= seed < 2**32:
        raise et.InputError(f"--seed must lie in [0, 2**32), but is {seed}.")
    kit.require_at_least(1, **{f"--{name}": value for name, value in counts.items()})
