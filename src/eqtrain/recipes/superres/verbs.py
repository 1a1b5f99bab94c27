"""The commands that use a trained super-resolution model, given only its run folder."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8
from tqdm import tqdm
from tyro.conf import arg

import eqtrain as et
from eqtrain import kit
from eqtrain.data import open_images, read_image, read_profile, write_csv
from eqtrain.recipes.superres.config import PRESETS, Config, ModelConfig
from eqtrain.recipes.superres.data import open_data
from eqtrain.recipes.superres.files import destinations, enlarge
from eqtrain.recipes.superres.metrics import score
from eqtrain.recipes.superres.model import Thera, load
from eqtrain.recipes.superres.original import convert
from eqtrain.recipes.superres.train import make_step
from eqtrain.recipes.superres.upscaling import Upscaler

_SCORES = "psnr", "psnr_bicubic", "ssim", "ssim_bicubic"
_EXPORTED_SCALES = 2, 3, 4


def upscale(
    run_dir: Path,
    images: Path,
    /,
    *,
    scale: float | None = None,
    size: Annotated[tuple[int, int] | None, arg(metavar="HEIGHT WIDTH")] = None,
    ensemble: bool = True,
    megabytes: float | None = None,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Enlarges an image, or all in a folder. It keeps grey, transparency, 16 bits and profiles.

    Args:
        run_dir: The run folder.
        images: An image file, or a folder of them.
        scale: The factor, which need not be whole. By default 2.
        size: The height and width of the result, instead of a factor.
        ensemble: Average over four rotations, which takes four times as long.
        megabytes: The memory for the work on one tile. By default 512, or what exact borders need.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The file or the folder to write. By default upscaled in the run folder.
        overwrite: Replace files even if eqtrain did not write them. An input is never replaced.
    """
    if scale is not None and (size is not None or not 0 < scale < math.inf):
        raise et.InputError("Give either a positive --scale or a --size.")
    jobs = destinations(images, output or run_dir / "upscaled")
    outputs = {source: kit.Output(path, overwrite=overwrite) for source, path in jobs.items()}
    model, _, config = load(run_dir, weights)
    upscaler = Upscaler(model, megabytes=megabytes, ensemble=ensemble)
    with _progress_bar(len(jobs)) as bar:
        for source, destination in outputs.items():
            image = read_image(
                source, None, dtype=None, keep_alpha=True, pixel_range=config.read.pixel_range
            )
            profile = read_profile(source)
            height, width = size or (round((scale or 2) * side) for side in image.shape[:2])
            larger = enlarge(upscaler, image, (height, width), bar.update)
            with destination as path:
                et.save_image(path, larger, dtype=image.dtype, profile=profile)
            bar.write(f"Wrote {path}")


def evaluate(
    run_dir: Path,
    data: Path | None = None,
    /,
    *,
    scales: tuple[int, ...] = (2, 3, 4, 6, 12, 18, 24, 30),
    protocol: Literal["luma", "div2k"] = "luma",
    ensemble: bool = True,
    megabytes: float | None = None,
    weights: kit.Weights = "best",
    pictures: Path | None = None,
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Prints PSNR and SSIM at each scale, beside those of bicubic interpolation.

    Args:
        run_dir: The run folder.
        data: Images at full size. By default the run's validation images.
        scales: The factors by which each is shrunk, and enlarged again.
        protocol: With luma, as published for Set5, Set14, B100 and Urban100, the brightness is
            scored, without a border as wide as the scale. With div2k, RGB is scored, and the
            border is six pixels wider.
        ensemble: Average over four rotations, which takes four times as long.
        megabytes: The memory for the work on one tile. By default 512, or what exact borders need.
        weights: The best weights by validation, the last, or the last without their EMA.
        pictures: A folder to write the predictions to.
        output: The CSV file for each image's scores. By default evaluation.csv in the run folder.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    if min(scales, default=0) < 1:
        raise et.InputError(f"--scales must be positive, but is {scales}.")
    table = kit.Output(output or run_dir / "evaluation.csv", inputs=[data], overwrite=overwrite)
    model, _, config = load(run_dir, weights)
    source = data or config.valid_data or config.data
    if pictures and source and pictures.resolve().is_relative_to(source.resolve()):
        raise et.InputError(f"--pictures {pictures} would join the data. Choose another folder.")
    if data is None:
        images = config.own_validation(*open_data(config)[:2])
    else:
        images = open_images([data], channels=3, pixel_range=config.read.pixel_range).train
    upscaler = Upscaler(model, megabytes=megabytes, ensemble=ensemble)
    luma, rows = protocol == "luma", []
    print(f"{'scale':>5}{'images':>8}", *(f"{name:>13}" for name in _SCORES))
    for scale in scales:
        measured = []
        for index in tqdm(range(len(images)), leave=False, unit="image", disable=None):
            image, border = images[index]["image"], scale if luma else scale + 6
            result = score(upscaler, image, scale, luma=luma, border=border)
            if result is not None:
                measured.append([result[0][name] for name in _SCORES])
                rows.append([images.name(index), scale, *measured[-1]])
                if pictures is not None:
                    name = f"{index:04}_{Path(images.name(index)).stem}_x{scale}.png"
                    with kit.Output(pictures / name, overwrite=overwrite) as path:
                        et.save_image(path, result[1])
        means = (f"{mean:13.4f}" for mean in map(np.mean, zip(*measured, strict=True)))
        print(f"{scale:5}{len(measured):8}", *means if measured else ["(all are too small)"])
    if not rows:
        raise et.InputError("Every image is too small to score. Lower --scales.")
    with table as path:
        write_csv(path, ["image", "scale", *_SCORES], rows)


def import_(checkpoint: Path, run_dir: Path, /) -> None:
    """Turns a checkpoint of the original Thera into a run folder, without running its pickle.

    Args:
        checkpoint: A file such as model.pkl.
        run_dir: The folder to make.
    """

    def converted(arrays: dict[tuple[str, ...], np.ndarray]) -> tuple[Thera, ModelConfig]:
        named = {"/".join(keys).removeprefix("params/"): x for keys, x in arrays.items()}
        return convert(named, checkpoint)

    model, sizes = converted(kit.unpickle_arrays(checkpoint, "model", "params"))
    adam = kit.unpickle_adam(checkpoint, lambda arrays: converted(arrays)[0])
    config = dataclasses.replace(PRESETS["original"], model=sizes, run_dir=run_dir)
    kit.write_run(config, model, make_step, adam=adam)
    step = f", at step {adam[0]:,}" if adam else ""
    print(f"Wrote {run_dir}, with {sizes.backbone} and the {sizes.tail} tail{step}.")


VERBS = upscale, evaluate, import_


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], Any]:
    """The function that `eqtrain export` writes, and the shape of its input.

    It maps a batch of uint8 images to a dictionary of their enlargements: `x2`, `x3` and `x4`.
    """
    model, _, config = load(run_dir, weights)

    def magnify(image: UInt8[Array, "height width 3"]) -> dict[str, Array]:
        encoding = model.encode(source := image / 255)
        larger = {f"x{n}": model.magnify(source, n, encoding) for n in _EXPORTED_SCALES}
        return jax.tree.map(lambda x: jnp.rint(255 * x.clip(0, 1)).astype(jnp.uint8), larger)

    least = [f"{side} >= {_least_side(config)}" for side in ("height", "width")]
    shape = jax.export.symbolic_shape("batch, height, width, 3", constraints=least)
    return jax.vmap(magnify), jax.ShapeDtypeStruct(shape, np.uint8)


def _least_side(config: Config) -> int:
    return config.model.swin_window if config.model.tail == "pro" else 1


def describe(config: Config, weights: kit.Weights) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    return {
        "takes": f"uint8 RGB (batch, height, width, 3), with sides from {_least_side(config)} up",
        "gives": "each image in uint8, enlarged by each of the scales",
        "size": config.patch.size,
        "scales": _EXPORTED_SCALES,
    }


def _progress_bar(images: int) -> tqdm:
    # An image's shares may add up to slightly more than 1 by rounding, and must not pass the total.
    return tqdm(
        total=images * (1 + 1e-9),
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        leave=False,
        disable=None,
    )
