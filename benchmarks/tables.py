"""Opening a table of CheXpert's size and layout, in which every file has the same name."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

import eqtrain as et
from benchmarks.measuring import Figure, race, ratios

ROWS = 223_000

_LINKS_PER_FILE = 10_000  # File systems limit them.


def write_images(root: Path, names: list[str]) -> None:
    for index, name in enumerate(names):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if index % _LINKS_PER_FILE:
            os.link(root / names[index - index % _LINKS_PER_FILE], path)
        else:
            Image.new("L", (8, 8)).save(path)


def figures(rows: int = ROWS) -> Iterator[Figure]:
    # CheXpert has 3.4 studies for each patient.
    studies = [f"train/patient{n * 5 // 17:05}/study{n % 17}" for n in range(rows)]
    unique = [f"{study}/{n}.jpg" for n, study in enumerate(studies)]
    shared = [f"{study}/view1_frontal.jpg" for study in studies]
    # A path that leads straight to its file takes one look, and any other a listing of the folders.
    cases = {
        "as shipped": ("", "CheXpert/"),
        "in a renamed folder": ("old/", "old/"),
    }
    with tempfile.TemporaryDirectory() as folder:
        roots = Path(folder, "unique"), Path(folder, "CheXpert")
        for root, names in zip(roots, (unique, shared), strict=True):
            write_images(root, names)
        for case, prefixes in cases.items():
            contenders = {}
            for root, prefix, names in zip(roots, prefixes, (unique, shared), strict=True):
                table = root / "train.csv"
                table.write_text("Path,Age\n" + "".join(f"{prefix}{x},50\n" for x in names))
                title = "unique names" if names is unique else "CheXpert's layout"
                contenders[title] = functools.partial(
                    et.data.open_images, table, target_column="Age"
                )
            yield from ratios(f"Opening {rows:,} rows, {case}", race(contenders, rounds=1))
