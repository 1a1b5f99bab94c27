"""The whole model. Images are RGB in [0, 1], and positions are (row, column)."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.superres.backbones import EDSR, RDN, OwnEncoder
from eqtrain.recipes.superres.config import Config, ModelConfig
from eqtrain.recipes.superres.convnext import ConvNeXt
from eqtrain.recipes.superres.field import HeatField
from eqtrain.recipes.superres.swin import SwinIR

# The normalisation of the model's input, as in the original implementation.
MEAN = np.array([0.4488, 0.4371, 0.4040], np.float32)
STD = 0.5


def locate(
    indices: Int[np.ndarray, "*shape"], size: int, source_size: int
) -> tuple[Int[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
    """Finds output pixels in the source, along an axis that grows from `source_size` to `size`.

    For each of `indices`, it returns the source pixel under that pixel's centre, and the offset
    from the source pixel's centre, in [-0.5, 0.5). The arithmetic is in integers, so a centre on
    the border of two source pixels always falls into the second, whatever the rounding.
    """
    cells, remainders = np.divmod((2 * indices.astype(np.int64) + 1) * source_size, 2 * size)
    return cells.astype(np.int32), (remainders / (2 * size) - 0.5).astype(np.float32)


class Thera(eqx.Module):
    """An encoder (a backbone and a tail), and a heat field that adds detail to each pixel."""

    backbone: EDSR | RDN | OwnEncoder
    tail: ConvNeXt | SwinIR | None
    field: HeatField
    add_mean: bool = eqx.field(static=True)

    def __init__(self, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        first, second, third = jax.random.split(key, 3)
        kind = OwnEncoder if config.builder else EDSR if config.backbone == "edsr" else RDN
        self.backbone = kind(config, key=first)
        width = self.backbone.outputs if isinstance(self.backbone, OwnEncoder) else config.width
        match config.tail:
            case "air":
                self.tail = None
            case "plus":
                self.tail = ConvNeXt(width, config.convnext_widths, key=second)
            case "pro":
                self.tail = SwinIR(dataclasses.replace(config, width=width), key=second)
        channels = width if self.tail is None else self.tail.outputs
        self.field = HeatField(channels, config, key=third)
        self.add_mean = config.add_mean

    @property
    def reach(self) -> int:
        """The radius of the encoder's receptive field, in source pixels."""
        return self.backbone.reach + (0 if self.tail is None else self.tail.reach)

    @property
    def alignment(self) -> int:
        """A tile must start at a multiple of this, so that attention windows stay in place."""
        return self.tail.window if isinstance(self.tail, SwinIR) else 1

    @et.typechecked
    def encode(
        self, source: Float[Array, "h w 3"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "h w channels"]:
        """The features of each source pixel, computed in the type of the weights.

        Only training with the `pro` tail needs the key, for stochastic depth.
        """
        x = (source - MEAN[None, None]) / STD
        if isinstance(self.backbone, OwnEncoder):
            x = self.backbone.wrapped(x, key=None if key is None else jax.random.fold_in(key, 1))
        else:
            x = self.backbone(x.astype(self.backbone.entry.weight.dtype))
        return x if self.tail is None else self.tail(x, key=key)

    @et.typechecked
    def __call__(
        self,
        source: Float[Array, "h w 3"],
        cells: Int[Array, "queries 2"],
        offsets: Float[Array, "queries 2"],
        time: Float[ArrayLike, ""],
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "queries 3"], Float[Array, "queries 3 2"]]:
        """The unclipped colours at scattered points, and the field's Jacobian there.

        `cells` and `offsets` are as `locate` gives them, and `time` is 1 / magnification².
        """
        rows, columns = cells.T
        values, slopes = self.field(self.encode(source, key=key)[rows, columns], offsets, time)
        return self._to_colour(values, source[rows, columns]), slopes

    @et.typechecked
    def decode(
        self,
        source: Float[Array, "h w 3"],
        encoding: Float[Array, "h w channels"],
        row_starts: Float[Array, " h"],
        column_starts: Float[Array, " w"],
        row_steps: Float[Array, " down"],
        column_steps: Float[Array, " across"],
        time: Float[ArrayLike, ""],
    ) -> Float[Array, "h*down w*across 3"]:
        """The unclipped colours on a regular grid, with `down` × `across` points in each pixel.

        Along each axis, a source pixel's points lie at the offsets `start + steps` from its centre.
        """
        height, width, _ = source.shape
        starts, steps = (
            _grid_points(row_starts, column_starts),
            _grid_points(row_steps, column_steps),
        )
        values = self.field.on_grid(encoding.reshape(height * width, -1), starts, steps, time)
        values = values.reshape(height, width, 3, len(row_steps), -1).transpose(0, 3, 1, 4, 2)
        return self._to_colour(values, source[:, None, :, None]).reshape(
            height * len(row_steps), -1, 3
        )

    def magnify(
        self,
        source: Float[Array, "h w 3"],
        scale: int,
        encoding: Float[Array, "h w _"] | None = None,
    ) -> Float[Array, "scale*h scale*w 3"]:
        """Enlarges `source` by a whole factor, all at once rather than in tiles."""
        steps, (rows, columns) = (
            (jnp.arange(scale, dtype=float) + 0.5) / scale - 0.5,
            source.shape[:2],
        )
        starts = jnp.zeros(rows), jnp.zeros(columns)
        encoding = self.encode(source) if encoding is None else encoding
        return self.decode(source, encoding, *starts, steps, steps, 1 / scale**2)

    def _to_colour(
        self, values: Float[Array, "*places 3"], source: Array
    ) -> Float[Array, "*places 3"]:
        """Adds the field's `values`, which are in normalised units, to the source's colours."""
        return STD * values + source + (np.array(MEAN, ndmin=values.ndim) if self.add_mean else 0)


def _grid_points(rows: Float[Array, " h"], columns: Float[Array, " w"]) -> Float[Array, "h*w 2"]:
    """Every (row, column) pair, row by row."""
    return jnp.stack(jnp.meshgrid(rows, columns, indexing="ij"), axis=-1).reshape(-1, 2)


def load(
    run_dir: str | Path, weights: kit.Weights = "best", *, model: Callable[..., Any] | None = None
) -> tuple[Thera, None, Config]:
    """A run's model in inference mode, its layer state, and its configuration."""
    config = Config.of_run(run_dir).with_model(model)
    like = eqx.filter_eval_shape(Thera, config.model, key=jax.random.key(0))
    return eqx.nn.inference_mode(et.load_weights(run_dir, like, which=weights)), None, config
