"""What the tests ask of a source."""

import numpy as np


def column(source, name):
    return np.array([source[index][name] for index in range(len(source))])


def shades(source):
    """The value of each image's first pixel, which `make_images` sets to its position."""
    return [int(example["image"][0, 0, 0]) for example in source]
