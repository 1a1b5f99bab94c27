"""Tiny-ImageNet as it ships: class folders for training, and a list of the validation classes."""

from pathlib import Path

from eqtrain.data import directories, naming
from eqtrain.data.images import folders
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import Options

_ANNOTATIONS = "val/val_annotations.txt"


def find_root(path: Path) -> Path | None:
    return path if (path / _ANNOTATIONS).is_file() and (path / "val/images").is_dir() else None


def open_splits(root: Path, options: Options) -> dict[str, ImageSource]:
    class_of = dict(x.split()[:2] for x in (root / _ANNOTATIONS).read_text().splitlines())
    train = folders.open_folder(root / "train", directories.find_images(root / "train"), options)
    classes, channels = train["train"].classes or (), train["train"].channels
    names = directories.find_images(root / "val/images")
    labels = naming.to_labels((class_of[name] for name in names), classes)
    valid = folders.open_files(
        root / "val/images", names, options.channels, channels, labels=labels, classes=classes
    )
    return train | {"valid": valid}
