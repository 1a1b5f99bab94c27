"""Tiny-ImageNet as it ships: class folders for training, and a list of the validation classes."""

from pathlib import Path

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import directories
from eqtrain.data.formats import contents
from eqtrain.data.images.readers import folders
from eqtrain.data.options import Options

_ANNOTATIONS = "val/val_annotations.txt"


def is_root(folder: Path) -> bool:
    """Whether `folder` is as shipped. Many sort `val` into classes, which makes it a usual one."""
    return (
        (folder / _ANNOTATIONS).is_file()
        and (folder / "train").is_dir()
        and [x.name for x in directories.list_folder(folder / "val") if x.is_dir()] == ["images"]
    )


def read_splits(root: Path, options: Options) -> dict[str, folders.Folder]:
    if options.named_columns:
        raise InputError(
            f"{root} is Tiny-ImageNet, which has labels but no columns. "
            "Leave out the options that name one."
        )
    parts = folders.read_folder(root, directories.find_images(root), wants_classes=False)
    if options.images_only:
        return parts
    if "valid" not in parts:
        raise InputError(f"{root} lacks the images of train or of {_ANNOTATIONS}. Unpack it again.")
    train, valid = parts["train"], parts["valid"]
    if loose := [train.root / path for path in train.paths if "/" not in path]:
        raise InputError(f"These images are in no class's folder: {abridge(loose)}. Move them.")
    classes = folders.class_of_each(train.root, train.paths) or []
    listed = _look_up(root / _ANNOTATIONS, list(map(Path, valid.paths)), set(classes))
    return parts | {
        "train": folders.Folder(train.root, train.paths, classes),
        "valid": folders.Folder(valid.root, valid.paths, listed),
    }


def _look_up(annotations: Path, images: list[Path], classes: set[str]) -> list[str]:
    """The class of each image. A line gives a file's name, its class, and a box."""
    rows = [line.split() for line in contents.read_text(annotations).splitlines()]
    class_of = {row[0]: row[1] for row in rows if len(row) > 1}
    if unlisted := [path.name for path in images if path.name not in class_of]:
        raise InputError(
            f"{annotations} gives no class for {abridge(unlisted)}. Add or remove them."
        )
    if absent := sorted(class_of.keys() - {path.name for path in images}):
        raise InputError(f"{annotations} lists missing images: {abridge(absent)}. Restore them.")
    folders.require_known_classes(annotations, class_of.values(), classes)
    return [class_of[path.name] for path in images]
