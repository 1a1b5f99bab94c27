"""Saying what a path holds, when that is nothing that eqtrain reads."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import directories
from eqtrain.data.formats import delimited

_MAX_FILES_LISTED = 10_000
_ADVICE = {
    r"(data_batch_\d+|test_batch|batches\.meta|meta|cifar-100?-python\.tar\.gz)": (
        "This is the Python form of CIFAR, whose pickles could run code. Download the binary form, "
        "cifar-10-binary.tar.gz or cifar-100-binary.tar.gz, and unpack it."
    ),
    r".*\.(tar\.(gz|bz2|xz|zst)|tgz)": (
        "Unpack the archive. If it is a shard of a WebDataset, only decompress it to a .tar file."
    ),
    r".*\.(zip|7z|rar)": "Unpack the archive.",
    r".*\.(tfrecords?|array_record)(-\d+-of-\d+)?": (
        "Such records are read from the folder that TFDS prepared, with its dataset_info.json and "
        "features.json."
    ),
    r".*\.arrow": "Load it with Hugging Face's datasets, and pass that or save it with to_parquet.",
    r".*\.mat": "Load it with scipy.io.loadmat, and save the arrays with numpy.savez.",
    r".*\.(pkl|pickle|pt|pth)": "Pickles could run code. Save the arrays with numpy.savez.",
}
_FORMATS = (
    "eqtrain reads image files, tables that list them, .npy, .npz, HDF5 and IDX files, Parquet, "
    "WebDataset, CIFAR's binary form, MiniVAE's stores and folders that TFDS prepared."
)


def refusal(path: Path) -> InputError:
    """The error for a file or folder that nothing reads, which names the files that are there."""
    if path.is_dir():
        found = itertools.islice(directories.files_below(path), _MAX_FILES_LISTED)
        names = [file.relative_to(path).as_posix() for file in found]
        if not names:
            if inner := [entry.name for entry in directories.list_folder(path)]:
                return InputError(
                    f"The folder {path} holds no images or other data, only {abridge(inner)}. "
                    "Check the path."
                )
            return InputError(f"The data set is empty: {path} holds no files. Check the path.")
        problem = f"The folder {path} holds no images that eqtrain reads. It has: {abridge(names)}."
    else:
        names, problem = [path.name], f"{path} is in no format that eqtrain reads."
    advice = advice_on(names)
    if advice is None and any(delimited.is_table(Path(name)) for name in names):
        advice = "If a table lists images that are elsewhere, give its path, and image_folder."
    return InputError(f"{problem} {advice or _FORMATS}")


def advice_on(names: Sequence[str]) -> str | None:
    """What to do with these files, if one is of a known kind that eqtrain does not read."""
    for pattern, advice in _ADVICE.items():
        if any(re.fullmatch(f"(.*/)?{pattern}", name, re.IGNORECASE) for name in names):
            return advice
    return None
