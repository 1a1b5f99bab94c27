"""The data, and the settings of the scripts that train `resnet8`."""

import gzip
import math
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")
STEPS, WARMUP, BATCH_SIZE = 2000, 100, 64
RATE, FINAL_RATE, DECAY, SMOOTHING = 3e-3, 1e-5, 0.05, 0.1
WIDTHS = 32, 64, 128
MEAN, STD = 0.286, 0.353


def read(split: str) -> tuple[np.ndarray, np.ndarray]:
    """The normalised images, with their channel last, and the labels of `train` or `t10k`."""
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)
        for name, header in {
            f"{split}-images-idx3-ubyte.gz": 16,
            f"{split}-labels-idx1-ubyte.gz": 8,
        }.items()
    )
    pixels = images.reshape(-1, 28, 28, 1).astype(np.float32)
    return (pixels / 255 - MEAN) / STD, labels.astype(np.int64)


def training_order(examples: int) -> np.ndarray:
    """The indices of each step's batch."""
    rng, needed = np.random.default_rng(0), STEPS * BATCH_SIZE
    epochs = [rng.permutation(examples) for _ in range(math.ceil(needed / examples))]
    return np.concatenate(epochs)[:needed].reshape(STEPS, BATCH_SIZE)
