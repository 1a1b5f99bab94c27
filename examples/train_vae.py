"""Trains a variational autoencoder; the same as `eqtrain vae train`. Try `--help`.

The recipe itself is in `src/eqtrain/recipes/vae`: start reading at `train.py`.
"""

import sys

from eqtrain.cli import main

if __name__ == "__main__":
    main(["vae", "train", *sys.argv[1:]])
