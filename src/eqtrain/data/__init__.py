"""Sources of examples for a `Loader`."""

from eqtrain.data.arrays import open_arrays, read_arrays, write_arrays
from eqtrain.data.directories import find_images
from eqtrain.data.formats.decoding import read_image
from eqtrain.data.formats.spreadsheet import write_csv
from eqtrain.data.images.dataset import ImageSource, ImageSplits
from eqtrain.data.images.opening import digits, open_images
from eqtrain.data.pixels import resize, resize_and_crop
from eqtrain.data.splitting import concatenate, split

__all__ = [
    "ImageSource",
    "ImageSplits",
    "concatenate",
    "digits",
    "find_images",
    "open_arrays",
    "open_images",
    "read_arrays",
    "read_image",
    "resize",
    "resize_and_crop",
    "split",
    "write_arrays",
    "write_csv",
]
