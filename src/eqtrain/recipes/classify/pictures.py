"""A batch as the model sees it, the confusion matrix, and how reliable the probabilities are."""

from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image, ImageDraw

import eqtrain as et
from eqtrain.data import write_csv
from eqtrain.recipes.classify.calibration import Calibration, Logits, Truth, reliability
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.loss import make_augment

_PICTURED, _MAX_LABELLED_CLASSES = 64, 30
_CELL, _MARGIN, _PLOT, _BLUE = 32, 96, 320, np.array([8, 69, 148])


def log_pictures(
    config: Config, loader: et.Loader, latest: Callable[[], tuple[Logits, Truth, Calibration]]
) -> Callable[[et.Event], None]:
    """A callback that draws the latest batch, augmented, and the `latest` validation's answers."""
    preprocessing, classes = config.model.preprocessing(config.image_shape), config.classes or ()
    augment = jax.jit(jax.vmap(make_augment(config), axis_name="batch"))

    def callback(event: et.Event) -> None:
        batch = jax.tree.map(lambda rows: rows[:_PICTURED], loader.batch(event.step - 1))
        keys = jax.random.split(jax.random.key(event.step), len(batch["image"]))
        inputs = jax.device_get(augment(batch, keys)[0])
        event.log_image("inputs", et.image_grid(preprocessing.denormalize(inputs), columns=8))
        if event.valid:
            event.log_image("reliability", draw_reliability(*latest()))
        if event.valid and (counts := event.valid.get("confusion")) is not None:
            event.log_image("confusion", draw_confusion(counts, classes))
            if config.run_dir and jax.process_index() == 0:
                write_confusion(config.run_dir / "confusion.csv", counts, classes)

    return callback


def draw_confusion(
    counts: Int[np.ndarray, "classes classes"], classes: Sequence[str]
) -> UInt8[np.ndarray, "height width 3"]:
    """A picture of the matrix, with true classes down and predicted classes across.

    A cell is shaded by its share of its row. With many classes, names and counts are left out.
    """
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    colours = (255 + np.sqrt(shares)[..., None] * (_BLUE - 255)).astype(np.uint8)
    if len(classes) > _MAX_LABELLED_CLASSES:
        zoom = max(1, 1000 // len(classes))
        return colours.repeat(zoom, 0).repeat(zoom, 1)
    cells = colours.repeat(_CELL, 0).repeat(_CELL, 1)
    picture = Image.fromarray(np.pad(cells, [(_MARGIN, 0)] * 2 + [(0, 0)], constant_values=255))
    centres = [_MARGIN + _CELL * (number + 0.5) for number in range(len(classes))]
    for number, name in enumerate(classes):
        label = Image.new("RGB", (_MARGIN, _CELL), "white")
        ImageDraw.Draw(label).text((_MARGIN - 4, _CELL / 2), name[:16], "black", anchor="rm")
        picture.paste(label, (0, _MARGIN + _CELL * number))
        picture.paste(label.transpose(Image.Transpose.ROTATE_270), (_MARGIN + _CELL * number, 0))
    draw = ImageDraw.Draw(picture)
    draw.multiline_text((4, 4), "down: true\nacross: predicted", "grey")
    for row, column in zip(*counts.nonzero(), strict=True):
        ink = "white" if shares[row, column] > 0.3 else "black"
        draw.text((centres[column], centres[row]), str(counts[row, column]), ink, anchor="mm")
    return np.asarray(picture)


def draw_reliability(
    logits: Logits, truth: Truth, calibration: Calibration
) -> UInt8[np.ndarray, "height width 3"]:
    """How often answers of each confidence are right. A dot's area is its share of the answers."""
    picture = Image.new("RGB", (_PLOT + 64, _PLOT + 60), "white")
    draw = ImageDraw.Draw(picture, "RGBA")

    def place(confidence: float, accuracy: float) -> tuple[float, float]:
        return 44 + _PLOT * confidence, 16 + _PLOT * (1 - accuracy)

    for tick in np.linspace(0, 1, 6):
        draw.line([place(tick, 0), place(tick, 1)], "gainsboro")
        draw.line([place(0, tick), place(1, tick)], "gainsboro")
        draw.text(place(tick, -0.02), f"{tick:g}", "black", anchor="mt")
        draw.text(place(-0.02, tick), f"{tick:g}", "black", anchor="rm")
    draw.line([place(0, 0), place(1, 1)], "grey")
    draw.text(place(0.5, -0.08), "confidence", "black", anchor="mt")
    draw.text(place(0.02, 0.98), "share right", "black")
    curves = {
        "as trained": (Calibration(), (232, 113, 10)),
        f"at temperature {calibration.temperature:.3g}": (calibration, tuple(_BLUE.tolist())),
    }
    for number, (name, (used, colour)) in enumerate(curves.items()):
        bins = reliability(used.probabilities(logits, of_tags=truth.ndim == 2), truth)
        counts, *sums = bins[:, (bins[0] > 0) & np.isfinite(bins[1])]
        points = [place(*means) for means in (sums / counts).T]
        draw.line(points, (*colour, 110))
        for point, share in zip(points, counts / bins[0].sum(), strict=True):
            draw.circle(point, max(1.5, 12 * share**0.5), (*colour, 190))
        draw.text(place(0.98, 0.12 - 0.05 * number), name, colour, anchor="ra")
    return np.asarray(picture)


def write_confusion(
    path: Path, counts: Int[np.ndarray, "classes classes"], classes: Sequence[str]
) -> None:
    rows = ([name, *row] for name, row in zip(classes, counts.tolist(), strict=True))
    write_csv(path, ["true \\ predicted", *classes], rows)
