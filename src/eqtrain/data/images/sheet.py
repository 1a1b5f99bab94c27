"""Drawing a contact sheet: a grid of a data set's images with their labels."""

import contextlib
import math
from pathlib import Path

from PIL import Image, ImageDraw

from eqtrain._base import files
from eqtrain._base.errors import InputError
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.pixels import to_channels
from eqtrain.data.source import evenly_spaced

# Images per row, and in pixels: the side of an image, the height of its caption, and the gap.
_COLUMNS, _SIDE, _CAPTION, _GAP = 8, 128, 16, 4


def draw_sheet(source: ImageSource, path: Path) -> None:
    """Writes a PNG of evenly spaced examples, each whole, above its class or target."""
    indices = evenly_spaced(len(source), _COLUMNS**2)
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    columns, rows = min(len(indices), _COLUMNS), math.ceil(len(indices) / _COLUMNS)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "gainsboro")
    for position, index in enumerate(indices):
        cell = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "gainsboro")
        caption = "unreadable"
        with contextlib.suppress(InputError):
            picture = Image.fromarray(to_channels(source.image(index), 3))
            scale = _SIDE / max(picture.size)
            size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
            # Small images keep their hard edges, so that the sheet shows what the model gets.
            resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
            cell.paste(picture.resize(size, resampling), ((_SIDE - size[0]) // 2, _SIDE - size[1]))
            caption = _caption(source, index)
        ImageDraw.Draw(cell).text((1, _SIDE + 2), caption, "black")
        row, column = divmod(position, _COLUMNS)
        sheet.paste(cell, (_GAP + column * width, _GAP + row * height))
    with files.replacing(path) as scratch:
        sheet.save(scratch, "PNG")


def _caption(source: ImageSource, index: int) -> str:
    """The example's class and target, or else its index."""
    parts = []
    if source.labels is not None and source.classes is not None:
        parts.append(source.classes[source.labels[index]])
    if source.targets is not None:
        parts.append(f"{source.targets[index]:.4g}")
    # A class named after a folder may not be valid Unicode, which Pillow could not draw.
    return (", ".join(parts) or f"#{index}").encode(errors="replace").decode()
