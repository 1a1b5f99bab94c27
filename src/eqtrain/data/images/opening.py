"""`open_images`: `finding` picks a reader, and `interpreting` makes sources of what that lists."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, abridge
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.data import arrays, directories, naming
from eqtrain.data.combining import Concatenation
from eqtrain.data.images import classes, copies, finding, interpreting, splits
from eqtrain.data.images.dataset import ImageSource, ImageSplits
from eqtrain.data.images.readers.arrays import read_arrays
from eqtrain.data.images.readers.folders import Folder
from eqtrain.data.images.readers.foreign import Dataset
from eqtrain.data.options import NeedsOption, Options, allowing_unused, warn_of_unused


@typechecked
def open_images(
    data: Any,
    *,
    channels: int | None = None,
    replace_unreadable: bool = False,
    image_column: str | None = None,
    label_column: str | None = None,
    target_column: str | None = None,
    group_column: str | None = None,
    images_only: bool = False,
    image_folder: PathLike | None = None,
    target_range: tuple[float, float] | None = None,
    decimal: str | None = None,
    skip_bad_rows: bool = False,
    pixel_range: tuple[float, float] | None = None,
    channels_first: bool | None = None,
    split_column: str | None = None,
    label_columns: str | Sequence[str] = (),
    tag_columns: str | Sequence[str] = (),
    target_columns: str | Sequence[str] = (),
    tag_separator: str | None = None,
    true_values: str | Sequence[str] = (),
    validate_on_test: bool = False,
) -> ImageSplits:
    """Opens a data set of images, which are read only when they are needed.

    It finds the splits and the labels, and returns sources for a `Loader`. Most data needs no
    option. Where it is ambiguous, an error names the option to set.

    Args:
        data: The path of a folder of images, a table that lists images, a packed store, a
            container such as Parquet or WebDataset, or a `.npy`, `.npz`, HDF5 or IDX file or a
            folder of those. Or arrays, or a PyTorch, Hugging Face or TFDS data set, or a dictionary
            of those or of paths by split. A list of paths, of image files or of data sets, gives
            all their images as one split without labels.
        channels: 1 for grey or 3 for RGB. By default, whichever the images are.
        replace_unreadable: Put the next example in the place of a damaged image, with a warning.
        image_column: The column that names the image files, or the array that holds the images.
        label_column: The column or array that gives each image's class.
        target_column: The column or array that gives each image's number.
        group_column: The column or array whose equal values stay on one side of a split. By
            default one that names the patient or subject, unless this is `""`.
        images_only: Look for no labels or targets beyond the columns named.
        image_folder: Where a table's images are, at any depth. By default, the table's folder.
        target_range: The lowest and highest valid target.
        decimal: A table's decimal mark, `"."` or `","`.
        skip_bad_rows: Leave out unusable examples, with a warning.
        pixel_range: The values of black and white in an array or in image files.
        channels_first: Whether an array's channels come before its height and width.
        split_column: The column or array that gives each image's split. By default one is looked
            for, and `""` looks for none.
        label_columns: One-hot columns, of which one marks each image's class. In the names of a
            table's columns, `*` stands for any text, as it does in `tag_columns` and
            `target_columns`.
        tag_columns: One column that lists each image's tags, or a column of 0 and 1 for each tag.
        target_columns: The columns or arrays that give each image's several numbers.
        tag_separator: What stands between the tags in a cell. By default `|`, `;` or `,`.
        true_values: The values that mark a tag, such as `["1", "-1"]`. Any other value, and an
            empty cell, then means that the tag is absent.
        validate_on_test: Return the test split as `valid`, if the data has no other.

    >>> for shade, name in enumerate(["cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"]):
    ...     et.save_image(f"pets/{name}", np.full((8, 8), shade, np.uint8))
    >>> train, valid, test = et.data.open_images("pets")
    >>> train, train.classes, valid
    (ImageSource(4 grey images, labels), ('cat', 'dog'), None)

    See also: `et.data.ImageSource`, `et.data.split`, `et.Loader`.
    """
    # Every field of `Options` is a keyword argument of the same name.
    arguments = locals()
    options = Options(
        **{field.name: arguments[field.name] for field in dataclasses.fields(Options)}
    )
    sources = read_images(data, options)
    if replace_unreadable:
        sources = {k: dataclasses.replace(x, replace_unreadable=True) for k, x in sources.items()}
    sources = copies.keep_apart(sources)
    if (validate_on_test or begun_before_0_3.value) and sources.keys() == {"train", "test"}:
        if sources["test"].columns.keys() == sources["train"].columns.keys():
            sources["valid"] = sources.pop("test")
        elif validate_on_test:
            raise NeedsOption("The test images lack labels to validate on.", "validate_on_test")
    return ImageSplits(**sources)


def digits() -> ImageSource:
    """The 1,797 handwritten digits of Alpaydin and Kaynak (UCI, CC BY 4.0), with their labels.

    They come with eqtrain, so use them for a first run or a test that must work offline. The 17
    grey levels are spread over 0 to 255, as uint8.

    >>> example = et.data.digits()[3]
    >>> example["image"].shape, int(example["label"])
    ((8, 8, 1), 3)

    See also: `et.data.open_images`, `et.data.split`.
    """
    path = Path(__file__).parents[1] / "builtin" / "digits.npz"
    return read_images(path, Options(pixel_range=(0, 16)))["train"]


def read_images(data: Any, options: Options) -> dict[str, ImageSource]:
    """Every usable example, in the split that the data gives it."""
    if _is_path(data):
        return _interpret(finding.find_parts(arrays.require_path(data), options), options)
    if isinstance(data, ImageSplits):
        data = {name: part for name, part in data._asdict().items() if part is not None}
    elif isinstance(data, list | tuple) and data and all(map(_is_path, data)):
        return {"train": _read_paths_as_one(data, options)}
    elif isinstance(data, tuple) and data and all(map(_is_array, data)):
        data = dict(zip("xy", data, strict=False))
    elif not isinstance(data, Mapping):
        data = {"x": data} if _is_array(data) else {"train": data}
    # `data` is now a dictionary, either of arrays or of one data set for each split.
    if all(map(_is_array, data.values())):
        named = {k: np.asarray(x) if hasattr(x, "__dlpack__") else x for k, x in data.items()}
        return _interpret(read_arrays("the data", named), options)
    given = {naming.canonical_split(name): part for name, part in data.items()}
    if "train" not in given or None in given or len(given) < len(data):
        raise InputError(
            f"The data has the parts {abridge(data)}. Give a dictionary of arrays, or of data "
            "sets called train, valid and test."
        )
    given = {split: given[split] for split in splits.NAMES if split in given}
    if all(isinstance(part, ImageSource) for part in given.values()):
        return _with_options(given, options)
    parts = {}
    for split, own in given.items():
        found = finding.find_parts(arrays.require_path(own), options) if _is_path(own) else None
        if found and len(found) > 1:
            raise InputError(f"{own} has the splits {abridge(found)} itself. Open it alone.")
        parts[split] = found["train"] if found else Dataset(own)
    return _interpret(parts, options)


def _interpret(parts: finding.Parts, options: Options, **others: bool) -> dict[str, ImageSource]:
    found = interpreting.read_parts(parts, options)
    for examples in found:
        interpreting.require_usable(examples, options)
    sources = interpreting.to_sources(found, options, **others)
    if "train" not in sources:
        raise InputError(f"No training example of {parts['train'].origin} is usable. Mend them.")
    return sources


def _with_options(sources: dict[str, ImageSource], options: Options) -> dict[str, ImageSource]:
    """An `ImageSource` has been read already. As in a store, any name selects what it has."""
    train = sources["train"]
    several = {"labels": train.labels, "tags": train.tags, "targets": train.target_names}
    for role in options.column_sets:
        if several[role] is None:
            option = f"{role[:-1]}_columns"
            raise NeedsOption(f"The data has nothing to read as {option}. Leave it out.", option)
    single = {"label": train.labels, "target": train.targets, "group": train.groups}
    lacking = [f"{role}_column" for role, values in single.items() if values is None]
    reading = "image_column", "split_column", "pixel_range", "channels_first", "target_range"
    unused = "image_folder", "decimal", "skip_bad_rows", *reading, *lacking
    warn_of_unused("an opened ImageSource", options, *unused)
    changes = {"channels": options.channels, "_assumed_grey": False} if options.channels else {}
    return classes.share_classes({k: dataclasses.replace(x, **changes) for k, x in sources.items()})


def _read_paths_as_one(paths: Sequence[PathLike], options: Options) -> ImageSource:
    """All images of several image files, folders or data sets, as one source without labels."""
    if unused := [name for name in ("split_column", "group_column") if getattr(options, name)]:
        raise NeedsOption(
            f"A list of paths gives all its images as one split, so {' and '.join(unused)} cannot "
            "be followed. Open one path alone, or give a dictionary of paths by split.",
            *unused,
        )
    bare: dict[str, Any] = {"images_only": True, "split_column": "", "group_column": ""}
    # The other options may be those of a table among the paths.
    for_files = Options(channels=options.channels, pixel_range=options.pixel_range, **bare)
    sources = []
    for path in map(arrays.require_path, paths):
        root, names = path.parent, [path.name] if directories.is_image_name(path.name) else []
        if path.is_dir():
            root, names = path, directories.find_images(path)
        own = for_files if names else dataclasses.replace(options, **bare)
        with allowing_unused():
            parts = {"train": Folder(root, names)} if names else finding.find_parts(path, own)
            # A few pictures that are to be predicted may all be dark.
            sources += _interpret(parts, own, needs_contrast=False).values()
    pixels = Concatenation([source._pixels for source in sources])
    return ImageSource(pixels, max(source.channels for source in sources))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")
