"""Photographs of many shapes, and what `predict` says about them."""

import csv

import numpy as np

import eqtrain as et
from tests.recipes.commands import command

CLASSES = "007", "1.0", "blå"


def write_photos(folder, side):
    rng = np.random.default_rng(0)
    for number in range(12):
        shape = (*rng.integers(side, 2 * side, 2), 3)
        noise = rng.integers(0, 150, shape) + 100 * np.eye(3)[number % 3]
        et.save_image(folder / CLASSES[number % 3] / f"{number}.png", noise.astype("u1"))
    return sorted(folder.glob("*/*.png"))


def predictions(recipe, run_dir, files):
    command(recipe, "predict", run_dir, *files)
    with (run_dir / "predictions.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def probabilities(run_dir, files, classes):
    """What `predict` gives, with a column for each of `classes`."""
    ranks = "", "_2", "_3"
    # In the table, an apostrophe keeps a spreadsheet from taking 007 for a number.
    rows = [
        {row[f"class{rank}"].lstrip("'"): float(row[f"probability{rank}"]) for rank in ranks}
        for row in predictions("classify", run_dir, files)
    ]
    return np.array([[row[name] for name in classes] for row in rows])
