"""What `classify` and `regress` share in applying a trained model to images."""

import dataclasses
import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image

import eqtrain as et
from eqtrain import kit
from eqtrain.data import ImageSource, write_csv
from eqtrain.vision import Wrapped

MISTAKES, MISTAKES_SHOWN = "Worst mistakes, and where the model looks", 20

_CELLS, _HOT = 6, np.array([255, 60, 0])


class Answers(NamedTuple):
    """A model's outputs for those images that could be read, which are these `rows` of all."""

    images: ImageSource
    rows: Int[np.ndarray, " size"]
    outputs: Float[np.ndarray, "size outputs"]


def outputs_of(
    config: kit.BackboneTrainConfig,
    model: Any,
    state: eqx.nn.State,
    images: UInt8[Array, "batch height width channels"],
    *,
    flip: bool = False,
    cast: Callable[[Array], Array] = lambda x: x,
) -> Float[Array, "batch *outputs"]:
    """The float32 outputs for a batch of images, from a model in inference mode.

    With `flip`, they are the mean of those for each image and for its mirror image.
    """
    inputs = cast(config.model.preprocessing(config.image_shape).normalize(images))
    apply = jax.vmap(lambda x: model(x, state)[0].astype("float32"))
    return (apply(inputs) + apply(inputs[:, :, ::-1])) / 2 if flip else apply(inputs)


def make_answer(config: kit.BackboneTrainConfig, *, flip: bool = False) -> Callable[..., Answers]:
    """A function from a step, a state and images to the answers. It is compiled only once."""

    def outputs(model: Any, batch: Any, key: Any, state: Any, *, context: et.Context) -> Array:
        if "image" in batch:
            return outputs_of(config, model, state, batch["image"], flip=flip, cast=context.cast)
        head = jax.vmap(lambda x: Wrapped(model.head).with_state(x, state, key=None)[0])
        return head(batch["features"]).astype("float32")

    def answer(step: et.Step, state: et.TrainState, images: ImageSource) -> Answers:
        rows, found = config.apply(step, state, images, outputs)
        readable = images if len(rows) == len(images) else images.select(rows)
        return Answers(readable, rows, found.reshape(len(rows), -1))

    return answer


def announce_predict(config: kit.BackboneTrainConfig, recipe: str, *, has_images: bool) -> None:
    """Says how to apply the run. `has_images` is whether `predict` can find its validation data."""
    command = shlex.join(["eqtrain", recipe, "predict", str(config.run_dir)])
    if has_images:
        config.announce(f"Apply it to the validation images, or any that you add, with: {command}")
    else:
        config.announce(f"To apply it to images, add their paths to `{command}`.")


def skipping_unreadable(images: ImageSource, skip: bool = True) -> ImageSource:
    """`images`, of which `apply` leaves out the damaged ones with a warning."""
    return dataclasses.replace(images, replace_unreadable=True) if skip else images


def _describe_count(images: ImageSource) -> str:
    left_out = f" ({len(images.replaced):,} unreadable left out)" if images.replaced else ""
    return f"{len(images):,} images{left_out}"


def write_predictions(
    table: kit.Output, images: ImageSource, columns: Mapping[str, Any], origin: str
) -> None:
    rows = zip(map(images.name, range(len(images))), *columns.values(), strict=True)
    with table as path:
        write_csv(path, ["image", *columns], rows)
    print(f"Wrote {path}: {_describe_count(images)}, with {origin}.")


def print_scores(images: ImageSource, scores: Mapping[str, float]) -> None:
    # JSON has no NaN or infinity, which a diverged model may score, and so does an absent tag.
    finite = {name: value if np.isfinite(value) else None for name, value in scores.items()}
    print(json.dumps({"examples": len(images), **finite}))


def write_features(
    config: kit.BackboneTrainConfig,
    add_head: Callable[..., Any],
    weights: kit.Weights,
    paths: Sequence[Path],
    output: Path | None,
    overwrite: bool,
) -> None:
    output = output or (config.run_dir or Path()) / "features.npz"
    if not paths or output.suffix.lower() != ".npz":
        raise et.InputError("Name the images to embed, and end any --output in .npz.")
    file = kit.Output(output, inputs=[*paths, config.data], overwrite=overwrite)
    source = skipping_unreadable(config.open_unlabelled(paths))
    (images,), features = config.embed(*config.for_inference(add_head, weights), source)
    with file as path, kit.replacing(path) as scratch, scratch.open("wb") as opened:
        np.savez(opened, name=list(map(images.name, range(len(images)))), features=features)
    print(f"Wrote {output}: {features.shape[1]:,} features for {_describe_count(images)}.")


def pictures_of(
    config: kit.BackboneTrainConfig,
    model: Any,
    state: eqx.nn.State,
    images: ImageSource,
    rows: Sequence[int],
    directions: Float[np.ndarray, "rows outputs"],
) -> list[dict[str, Any]]:
    """For a gallery: what the model saw of these images, and where it looked.

    That is where hiding a patch most lowers its outputs, weighted by `directions` (Zeiler and
    Fergus, 2014). Unlike Grad-CAM this needs no feature map, and so suits every model.
    """
    if not rows:
        return []
    preprocessing = config.model.preprocessing(config.image_shape)
    seen = np.stack([preprocessing.cut(images.image(row)) for row in rows])
    # Each patch covers two by two of the cells.
    cells = [np.arange(side) * _CELLS // side for side in seen.shape[1:3]]
    bands = np.eye(_CELLS - 1, _CELLS) + np.eye(_CELLS - 1, _CELLS, 1)
    covered = np.einsum("ah,bw->abhw", bands, bands).reshape(-1, _CELLS, _CELLS)
    kept = np.pad(
        1 - covered[:, cells[0]][:, :, cells[1]], [(1, 0), (0, 0), (0, 0)], constant_values=1
    )
    pictures = []
    for row, image, direction in zip(rows, seen, directions, strict=True):
        hidden = preprocessing.normalize(image[None]) * kept[..., None].astype(np.float32)
        whole, *without = np.asarray(_outputs(model, state, hidden)) @ direction
        heat = np.tensordot(whole - np.array(without), covered, 1) / covered.sum(0)
        looks = _glowing(image, heat)
        pictures.append({"image": image, "where it looks": looks, "file": images.name(row)})
    return pictures


@eqx.filter_jit
def _outputs(model: Any, state: Any, inputs: Float[Array, "n h w c"]) -> Float[Array, "n outputs"]:
    return jax.vmap(lambda x: model(x, state)[0].reshape(-1))(inputs)


def _glowing(
    image: UInt8[np.ndarray, "h w c"], heat: Float[np.ndarray, "cells cells"]
) -> UInt8[np.ndarray, "h w 3"]:
    """The image in grey, and red where it is hot."""
    coarse = Image.fromarray(np.nan_to_num(heat, posinf=0, neginf=0).astype(np.float32))
    smooth = np.asarray(coarse.resize(image.shape[1::-1], Image.Resampling.BICUBIC)).clip(0)
    share = 0.7 * (smooth[..., None] / (smooth.max() or 1)) ** 2
    return ((1 - share) * image.mean(-1, keepdims=True) + share * _HOT).astype(np.uint8)


def describe_input(config: kit.BackboneTrainConfig) -> dict[str, Any]:
    """The metadata for an export that takes a batch of uint8 images in the model's shape."""
    return {
        "takes": "uint8 (batch, height, width, channels), resized. It applies mean and std itself.",
        "channels": config.channels,
        "pixel_range": config.read.pixel_range,
        "preprocessing": config.model.preprocessing(config.image_shape),
    }
