"""Trains an image regressor; the same as `eqtrain regress train`. Try `--help`.

The recipe itself is in `src/eqtrain/recipes/regress`: start reading at `train.py`.
"""

import sys

from eqtrain.cli import main

if __name__ == "__main__":
    main(["regress", "train", *sys.argv[1:]])
