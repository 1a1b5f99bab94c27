from .arrays import (
    open_arrays as open_arrays,
    read_arrays as read_arrays,
    write_arrays as write_arrays,
)
from .directories import find_images as find_images
from .formats.decoding import read_image as read_image, read_profile as read_profile
from .formats.spreadsheet import write_csv as write_csv
from .images.dataset import ImageSource as ImageSource, ImageSplits as ImageSplits
from .images.opening import digits as digits, open_images as open_images
from .pixels import resize as resize, resize_and_crop as resize_and_crop
from .splitting import concatenate as concatenate, mix as mix, split as split
