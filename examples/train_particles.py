"""Trains a particle simulator; the same as `eqtrain particles train`. Try `--help`.

The recipe itself is in `src/eqtrain/recipes/particles`: start reading at `train.py`.
"""

import sys

from eqtrain.cli import main

if __name__ == "__main__":
    main(["particles", "train", *sys.argv[1:]])
