"""Images inside the page, and the section with those that the runs logged."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from PIL import Image

from eqtrain._base.errors import abridge, warn
from eqtrain._base.sharing import shareable
from eqtrain.report.markup import note, section, tag
from eqtrain.report.runs import Run

_MOST_NAMES, _LONGEST_SIDE, _LARGEST_PNG = 12, 1024, 2**15


def embed(image: Image.Image, description: str, *, longest_side: int) -> Element:
    """An `img` that holds its pixels: as PNG, unless that is large and JPEG is much smaller."""
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((longest_side, longest_side))
    format, data = "png", _encode(image, "png")
    if len(data) > _LARGEST_PNG and image.mode == "RGB":
        lossy = _encode(image, "jpeg", quality=90)
        format, data = ("jpeg", lossy) if 2 * len(lossy) < len(data) else (format, data)
    source = f"data:image/{format};base64,{base64.b64encode(data).decode()}"
    # A browser would blur a tiny image when it enlarges it.
    return tag("img", src=source, alt=description, kind="tiny" if max(image.size) < 100 else None)


def pictures(runs: Sequence[Run]) -> Element | None:
    """Each run's pictures from its best step, or else its latest."""
    stored = [run.folder.sample_files() for run in runs]
    names = list(dict.fromkeys(name for files in stored for name in files))
    cards = []
    for name in names[:_MOST_NAMES]:
        figures = (
            _figure(run, name, files[name])
            for run, files in zip(runs, stored, strict=True)
            if name in files
        )
        cards.append(tag("div", tag("h3", name), tag("div", *figures, kind="cards pictures")))
    others = names[_MOST_NAMES:]
    rest = note(f"The folder samples also has: {abridge(others)}.") if others else None
    return section("Pictures", tag("div", *cards, kind="cards"), rest) if cards else None


def _figure(run: Run, name: str, files: dict[int, Path]) -> Element:
    step = run.best_step if run.best_step in files else max(files)
    try:
        with Image.open(io.BytesIO(files[step].read_bytes())) as image:
            content = embed(image, name, longest_side=_LONGEST_SIDE)
    except (OSError, SyntaxError):  # Pillow raises the second for some damaged PNG files.
        warn(message := f"{files[step]} cannot be read as a picture, so the report lacks it.")
        content = tag("p", shareable(message), kind="warning")
    return tag(
        "figure", tag("figcaption", run.label(), " ", tag("small", f"step {step:,}")), content
    )


def _encode(image: Image.Image, format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
