"""How fast images load: beside PyTorch, from a packed store, and at ten times the examples."""

import contextlib
import functools
import importlib.util
import io
import itertools
import tempfile
import tracemalloc
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import eqtrain as et
from benchmarks import measuring
from benchmarks.measuring import Figure, ratios
from eqtrain.data.commands import pack

BATCH_SIZE, BATCHES = 32, 32
EXAMPLES = BATCH_SIZE * BATCHES


class PillowFolder:
    """What torchvision's `ImageFolder` does for each example."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*/*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        with Image.open(self.paths[index]) as image:
            return np.array(image.convert("RGB")), int(self.paths[index].parent.name)


def photograph(side: int, rng: np.random.Generator) -> bytes:
    """Detail at every scale, so that the JPEG takes as long to decode as a photograph."""
    octaves = [
        np.array(Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((side, side)))
        for n in (side // 32, side // 16, side // 4, side)
    ]
    pixels = np.average(octaves, axis=0, weights=(4, 3, 2, 1)).astype(np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def make_data(folder: Path, examples: int, side: int) -> tuple[Path, Path]:
    """A folder of JPEG files in ten classes, and its packed store."""
    rng = np.random.default_rng(0)
    photographs = itertools.cycle([photograph(side, rng) for _ in range(16)])
    for index, content in zip(range(examples), photographs, strict=False):
        path = folder / str(index % 10) / f"{index:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(io.StringIO()):
        pack(folder, folder.with_suffix(".h5"))
    return folder, folder.with_suffix(".h5")


def eqtrain_loader(path: Path) -> et.Loader:
    return et.Loader(et.data.open_images(path).train, BATCH_SIZE)


def pytorch_loader(folder: Path, workers: int) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    # Its workers outlive each epoch, so starting them is not timed.
    return DataLoader(
        PillowFolder(folder),
        BATCH_SIZE,
        shuffle=True,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="spawn",
    )


def read_batches(loader: Iterable[Any]) -> None:
    """Starts from nothing, so that no batch was read ahead while another loader was timed."""
    batches = iter(loader)
    for _ in range(BATCHES):
        next(batches)


def race(loaders: Mapping[str, Iterable[Any]]) -> dict[str, list[float]]:
    return measuring.race({name: functools.partial(read_batches, x) for name, x in loaders.items()})


def bytes_kept(path: Path) -> int:
    """What Python and NumPy still hold once a loader has been opened and read from."""
    tracemalloc.start()
    try:
        loader = eqtrain_loader(path)
        for n in range(BATCHES):
            loader.batch(n)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def compare_speeds(scratch: Path, side: int) -> Iterator[Figure]:
    folder, store = make_data(scratch / f"speed{side}", EXAMPLES, side)
    ours = eqtrain_loader(folder)
    loaders: dict[str, Any] = {"eqtrain folder": ours, "eqtrain store": eqtrain_loader(store)}
    case = f"A batch of {BATCH_SIZE} JPEG files of {side}², {ours.workers} workers"
    if importlib.util.find_spec("torch"):
        loaders["PyTorch"] = pytorch_loader(folder, ours.workers)
    yield from ratios(case, race(loaders), BATCHES)
    if "PyTorch" not in loaders:
        yield Figure(case, "PyTorch", [])


def compare_sizes(scratch: Path) -> Iterator[Figure]:
    small, large = (make_data(scratch / f"size{n}", n, 64) for n in (EXAMPLES, 10 * EXAMPLES))
    case = "Ten times the examples, of 12,288 bytes each"
    for name, few, many in zip(("folder", "store"), small, large, strict=True):
        _, ratio = ratios(case, race({"few": eqtrain_loader(few), "many": eqtrain_loader(many)}))
        yield Figure(case, f"{name}, time per batch", ratio.values, "times")
        growth = (bytes_kept(many) - bytes_kept(few)) / (9 * EXAMPLES)
        yield Figure(case, f"{name}, memory per example", [growth], "bytes")


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        for side in 64, 256:
            yield from compare_speeds(Path(scratch), side)
        yield from compare_sizes(Path(scratch))
