"""Trains a super-resolution model; the same as `eqtrain superres train`. Try `--help`.

The recipe itself is in `src/eqtrain/recipes/superres`: start reading at `train.py`.
"""

import sys

from eqtrain.cli import main

if __name__ == "__main__":
    main(["superres", "train", *sys.argv[1:]])
