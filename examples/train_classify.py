"""Trains an image classifier; the same as `eqtrain classify train`. Try `--help`.

The recipe itself is in `src/eqtrain/recipes/classify`: start reading at `train.py`.
"""

import sys

from eqtrain.cli import main

if __name__ == "__main__":
    main(["classify", "train", *sys.argv[1:]])
