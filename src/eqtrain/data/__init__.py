"""Sources of examples for a `Loader`."""

from eqtrain.data.arrays import open_arrays
from eqtrain.data.decoding import read_image
from eqtrain.data.images import ImageSource, ImageSplits
from eqtrain.data.opening import digits, open_images
from eqtrain.data.pixels import resize_and_crop
from eqtrain.data.splitting import concatenate, split
from eqtrain.data.spreadsheet import write_csv

__all__ = [
    "ImageSource",
    "ImageSplits",
    "concatenate",
    "digits",
    "open_arrays",
    "open_images",
    "read_image",
    "resize_and_crop",
    "split",
    "write_csv",
]
