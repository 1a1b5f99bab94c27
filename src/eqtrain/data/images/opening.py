"""`open_images`, which works out how a data set is stored and chooses the reader for it."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.data import arrays, directories, naming
from eqtrain.data.combining import Concatenation
from eqtrain.data.formats import delimited, idx
from eqtrain.data.images import (
    classes,
    containers,
    folders,
    foreign,
    headers,
    identity,
    named_arrays,
    packed,
    table_folders,
    tables,
)
from eqtrain.data.images.dataset import ImageSource, ImageSplits
from eqtrain.data.images.fingerprints import ordering_column
from eqtrain.data.options import (
    TABLE_OPTIONS,
    NeedsOption,
    Options,
    allowing_unused,
    warn_of_unused,
)

_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")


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
        group_column: The column or array whose equal values `split` keeps together.
        images_only: Look for no labels or targets beyond the columns named.
        image_folder: Where a table's images are, at any depth. By default, the table's folder.
        target_range: The lowest and highest valid target.
        decimal: A table's decimal mark, `"."` or `","`.
        skip_bad_rows: Leave out a table's unusable rows, with a warning.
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
    if _is_path(data):
        sources = open_path(data, options)
    else:
        sources = _complete(_open_object(data, options), "the data", options)
        identity.warn_of_shared_images(sources)
    warn_of_shared_groups(sources)
    if replace_unreadable:
        sources = {
            split: dataclasses.replace(source, replace_unreadable=True)
            for split, source in sources.items()
        }
    # Without a validation split, the test split serves as one, unless it lacks the training
    # split's labels or targets, as in competitions.
    if "test" in sources and sources["test"].columns.keys() == sources["train"].columns.keys():
        sources["valid"] = sources.get("valid") or sources.pop("test")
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
    return open_path(path, Options(pixel_range=(0, 16)))["train"]


def open_path(path: PathLike, options: Options) -> dict[str, ImageSource]:
    """The splits of the data set at `path`. Here a test split never stands in for validation."""
    path = arrays.require_path(path)
    return _complete(_read_path(path, options), path, options)


def _complete(
    sources: dict[str, ImageSource], origin: object, options: Options
) -> dict[str, ImageSource]:
    """`sources` with the same classes, after checking that they have what `options` ask for."""
    train = sources["train"]
    found = {"label": train.labels, "tag": train.tags, "target": train.target_names}
    for role in options.column_sets:
        if found[role[:-1]] is None:
            option = f"{role[:-1]}_columns"
            raise NeedsOption(f"{origin} has nothing to read as {option}. Leave it out.", option)
    return classes.share_classes(sources)


def _read_path(path: Path, options: Options) -> dict[str, ImageSource]:
    if open_container := containers.find(path):
        return open_container(options)
    if table := find_table(path, options):
        warn_of_unused(table, options, "channels_first")
        return tables.open_table(table, options)
    if path.is_file():
        stored = arrays.read_file(path)
        if packed.is_packed(path):
            return packed.open_packed(path, stored, options)
        return named_arrays.open_image_arrays(str(path), stored, options)
    if options.names_columns and (paths := table_folders.by_split(table_folders.tables_in(path))):
        warn_of_unused(path, options, "channels_first")
        return table_folders.open_tables(paths, options)
    files = arrays.array_files(path)
    # IDX files are the data even if there are images too. Other array files give way to images.
    names = [] if any(map(idx.stem, files)) else directories.find_images(path)
    if names:
        warn_of_unused(path, options, "channels_first")
        return table_folders.open_folder(path, names, options)
    if len(files) == 1:
        return open_path(files[0], options)
    if files:
        return named_arrays.open_image_arrays(str(path), arrays.read_folder(files), options)
    # torchvision keeps its IDX files in `MNIST/raw`.
    inner = [Path(entry) for entry in directories.list_folder(path) if entry.is_dir()]
    if len(inner) == 1 and not inner[0].is_symlink() and directories.list_folder(inner[0]):
        return open_path(inner[0], options)
    raise containers.refusal(path)


def find_table(path: Path, options: Options) -> Path | None:
    """The table that lists the images, or `None` if the data set is not given by a table.

    That is `path` itself, or the only table in the folder `path` if an option names a column.
    """
    if path.is_dir():
        found = table_folders.tables_in(path) if options.names_columns else []
        # Array files have columns of their own, so they give way only to a CSV file.
        if not any(map(delimited.is_delimited, found)) and arrays.array_files(path):
            return None
        if not found or table_folders.by_split(found) or containers.find(path):
            return None
        if len(found) > 1:
            raise InputError(
                f"{path} has several tables: {abridge(table.name for table in found)}. "
                "Give the path of one."
            )
        return found[0]
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path} is no .xlsx workbook. Save its sheet as CSV, and open that.")
    if delimited.is_table(path) or (
        path.suffix.lower() == ".txt" and not arrays.detect_format(path)
    ):
        return path
    if directories.is_image_name(path.name):
        raise InputError(f"{path} is a single image. Give the folder that holds the images.")
    return None


def warn_of_shared_groups(sources: Mapping[str, ImageSource]) -> None:
    """Warns if a group, such as a patient, is in several splits, which flatters validation."""
    parts = [set(x.groups.tolist()) for x in sources.values() if x.groups is not None]
    shared = {group for a, b in itertools.combinations(parts, 2) for group in a & b}
    if shared:
        warn(f"These groups are in more than one split: {abridge(sorted(shared))}.")


def _open_object(data: Any, options: Options) -> dict[str, ImageSource]:
    """The splits of data that is not a single path: arrays, data sets, or a list of paths."""
    if isinstance(data, ImageSplits):
        data = {name: part for name, part in data._asdict().items() if part is not None}
    elif isinstance(data, list | tuple) and data and all(map(_is_path, data)):
        return {"train": _open_paths_as_one(data, options)}
    elif isinstance(data, tuple) and data and all(map(_is_array, data)):
        data = dict(zip("xy", data, strict=False))
    elif not isinstance(data, Mapping):
        data = {"x": data} if _is_array(data) else {"train": data}
    # `data` is now a dictionary, either of arrays or of one data set for each split.
    if all(map(_is_array, data.values())):
        named = {k: np.asarray(x) if hasattr(x, "__dlpack__") else x for k, x in data.items()}
        return named_arrays.open_image_arrays("the data", named, options)
    splits = {naming.canonical_split(name) or "unknown": part for name, part in data.items()}
    if "train" not in splits or "unknown" in splits or len(splits) < len(data):
        raise InputError(
            f"The data has the parts {abridge(data)}. Give a dictionary of arrays, or of data "
            "sets called train, valid and test."
        )
    if all(map(_is_path, splits.values())):
        return _open_path_of_each(splits, options)
    if not all(isinstance(part, ImageSource) for part in splits.values()):
        return foreign.open_foreign(splits, options)
    _warn_of_options_for_opened(splits["train"], options)
    changes = {"channels": options.channels, "_assumed_grey": False} if options.channels else {}
    return {split: dataclasses.replace(part, **changes) for split, part in splits.items()}


def _warn_of_options_for_opened(source: ImageSource, options: Options) -> None:
    """An `ImageSource` has been read already. As in a store, any name selects what it has."""
    found = {"label": source.labels, "target": source.targets, "group": source.groups}
    lacking = [f"{role}_column" for role, values in found.items() if values is None]
    reading = "image_column", "split_column", "pixel_range", "channels_first", "target_range"
    warn_of_unused("an opened ImageSource", options, *TABLE_OPTIONS, *reading, *lacking)


def _open_path_of_each(paths: Mapping[str, PathLike], options: Options) -> dict[str, ImageSource]:
    """One data set for each split, none of which may have splits of its own."""
    sources = {}
    for split, path in paths.items():
        parts = open_path(path, options)
        if len(parts) > 1:
            raise InputError(f"{path} has the splits {abridge(parts)} itself. Open it alone.")
        sources[split] = parts["train"]
    if len({source.channels for source in sources.values()}) > 1:
        return _open_path_of_each(paths, dataclasses.replace(options, channels=3))
    return sources


def _open_paths_as_one(paths: Sequence[PathLike], options: Options) -> ImageSource:
    """All images of several image files, folders or data sets, as one source without labels."""
    if unused := [name for name in ("split_column", "group_column") if getattr(options, name)]:
        warn(
            f"A list of paths gives all its images as one split, so {' and '.join(unused)} cannot "
            "be followed. Open one path alone, or give a dictionary of paths by split."
        )
    is_unsplit = options.split_column == ""
    options, parts = dataclasses.replace(options, images_only=True, split_column=""), []
    for path in map(arrays.require_path, paths):
        if path.is_dir():
            root, names = path, directories.find_images(path)
        else:
            root, names = path.parent, [path.name] if directories.is_image_name(path.name) else []
        if names:
            channels = options.channels or folders.count_channels(root, names)
            parts.append(
                folders.open_files(root, names, channels, channels, pixel_range=options.pixel_range)
            )
        else:
            table = None if is_unsplit or containers.find(path) else find_table(path, options)
            column = ordering_column(headers.read_table(table, options)) if table else ""
            with allowing_unused():
                parts += open_path(path, dataclasses.replace(options, split_column=column)).values()
    pixels = Concatenation([part._pixels for part in parts])
    return ImageSource(pixels, max(part.channels for part in parts))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")
