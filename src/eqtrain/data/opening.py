"""One way to open images, however they are kept."""

import dataclasses
from pathlib import Path

from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.data import arrays, folders, walking
from eqtrain.data.formats import idx
from eqtrain.data.image_arrays import open_image_arrays
from eqtrain.data.images import ImageSource, ImageSplits
from eqtrain.data.options import Options


@typechecked
def open_images(
    path: PathLike, *, channels: int | None = None, replace_unreadable: bool = False
) -> ImageSplits:
    """Opens a folder of images or of IDX files, or a `.npy`, `.npz` or HDF5 file.

    Args:
        path: The folder or file.
        channels: 1 for grey, 3 for RGB, or `None` for the data set's own.
        replace_unreadable: Put the next example in a damaged file's place, with a warning.
    """
    sources = _open_path(arrays.require_path(path), Options(channels))
    if "valid" not in sources and "test" in sources:
        sources["valid"] = sources.pop("test")
    return ImageSplits(
        **{
            split: dataclasses.replace(source, replace_unreadable=replace_unreadable)
            for split, source in sources.items()
        }
    )


def digits() -> ImageSource:
    """The 1,797 handwritten digits of Alpaydin and Kaynak (UCI, CC BY 4.0), with their labels.

    They come with eqtrain, so they work offline. The 17 grey levels are spread over 0 to 255.

    >>> example = digits()[3]
    >>> example["image"].shape, int(example["label"])
    ((8, 8, 1), 3)
    """
    path = Path(__file__).with_name("builtin") / "digits.npz"
    return _open_path(path, Options(pixel_range=(0, 16)))["train"]


def _open_path(path: Path, options: Options) -> dict[str, ImageSource]:
    if path.is_file():
        return open_image_arrays(str(path), arrays.read_file(path), options)
    files = arrays.array_files(path)
    if not any(map(idx.stem, files)) and (names := walking.find_images(path)):
        return folders.open_folder(path, names, options.channels)
    if files:
        return open_image_arrays(str(path), arrays.read_folder(files), options)
    raise InputError(f"The folder {path} is empty of images, and of files of arrays.")
