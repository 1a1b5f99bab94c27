"""Folders whose images are described by tables: one for each split, or a `metadata.csv`."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from eqtrain._base import files
from eqtrain._base.errors import InputError, abridge, warn
from eqtrain.data import directories, naming
from eqtrain.data.formats import delimited
from eqtrain.data.images import classes, declared, folders, headers, identity, tables
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import Options

_METADATA = re.compile(r"metadata\.(csv|jsonl)", re.IGNORECASE)


def tables_in(folder: Path) -> list[Path]:
    """The CSV files in `folder`, or if there are none, its tables of other formats."""
    # Excel keeps a file called `~$name.xlsx` beside a workbook that is open.
    paths = [Path(x) for x in directories.list_folder(folder) if not x.name.startswith("~$")]
    return list(filter(delimited.is_delimited, paths)) or list(filter(delimited.is_table, paths))


def by_split(paths: Sequence[Path]) -> dict[str, Path] | None:
    """The tables by split, if they are called like `train.csv` and `valid.csv`."""
    named = [(naming.separate_split(path.name), path) for path in paths]
    found = {split: path for (split, _), path in named if split}
    is_one_family = len({tuple(others) for (split, others), _ in named if split}) == 1
    is_distinct = len(found) == sum(split is not None for (split, _), _ in named)
    return found if is_one_family and is_distinct and "train" in found and len(found) > 1 else None


def open_tables(paths: Mapping[str, Path], options: Options) -> dict[str, ImageSource]:
    """The images of one table for each split. That of the test split may lack the columns."""
    sources, options = {}, dataclasses.replace(options, split_column="")
    for split in [name for name in ("train", "valid", "test") if name in paths]:
        own = options
        if split == "test" and _lacks_annotations(paths[split], options):
            own = options.without_annotations()
        sources[split] = tables.open_table(paths[split], own)["train"]
    if len({source.channels for source in sources.values()}) > 1:
        return open_tables(paths, dataclasses.replace(options, channels=3))
    identity.warn_of_shared_images(sources)
    return classes.share_classes(sources)


def _lacks_annotations(path: Path, options: Options) -> bool:
    table = headers.read_table(path, options)
    named = [options.label_column, options.target_column]
    named += [name for names in options.column_sets.values() for name in names if "*" not in name]
    return any(named) and not any(table.positions(name) for name in named if name)


def open_folder(root: Path, names: list[str], options: Options) -> dict[str, ImageSource]:
    """The images `names` below `root`, as its metadata describes them, or else as its layout."""
    metadata = _find_metadata(root, names)
    if metadata:
        try:
            described = _open_metadata(metadata, options)
        except InputError as error:
            if options.names_columns:
                raise
            warn(f"{abridge(metadata.values())} is not used, only the folders are. {error}")
        else:
            if described and not _equals_layout(described, root, names, options):
                if (unlisted := len(names) - sum(map(len, described.values()))) > 0:
                    warn(f"Left out {unlisted:,} images of {root}, which its metadata lacks.")
                return described
    if options.columns or options.column_sets or options.split_column:
        named = [*options.columns.values(), *sum(options.column_sets.values(), ())]
        raise InputError(
            f"The folder {root} has no table in which to look for "
            f"{abridge(named or [options.split_column])}. Give the path of the table instead."
        )
    sources = folders.open_folder(root, names, options)
    if len(sources) == 1 and options.split_column is None:
        with_images = {name.partition("/")[0] for name in names}
        others = [x for x in directories.list_folder(root) if x.name not in with_images]
        others = [Path(x) for x in others if x.is_dir() and not files.is_run(Path(x))]
        declared.warn_of_lists(root, [root, *others], used=metadata.values())
    return sources


def _find_metadata(root: Path, names: Sequence[str]) -> dict[str, Path]:
    """The metadata of each split's folder, or under "" that of the whole."""

    def inside(folder: Path) -> Path | None:
        found = (x for x in directories.list_folder(folder) if _METADATA.fullmatch(x.name))
        return next(map(Path, found), None)

    if own := inside(root):
        return {"": own}
    top = sorted({name.partition("/")[0] if "/" in name else "" for name in names})
    if len(top) == 1 and top[0]:  # Archives often unpack into a folder with only the real one.
        return _find_metadata(root / top[0], [name.partition("/")[2] for name in names])
    splits = {declared.split_named(name): name for name in top}
    if None in splits or len(splits) < len(top):
        return {}
    found = {split: path for split, x in splits.items() if split and (path := inside(root / x))}
    if found and ("train" not in found or len(found) < len(splits)):
        warn(f"{abridge(found.values())} is not used, since other splits of {root} have none.")
        return {}
    return found


def _open_metadata(metadata: Mapping[str, Path], options: Options) -> dict[str, ImageSource] | None:
    """The images that the metadata lists, or `None` if it has nothing to add, like captions."""
    if "" not in metadata:
        sources = open_tables(metadata, options)
        return sources if sources["train"]._annotations else None
    sources = tables.open_table(metadata[""], options)
    return sources if sources["train"]._annotations or len(sources) > 1 else None


def _equals_layout(
    described: Mapping[str, ImageSource], root: Path, names: list[str], options: Options
) -> bool:
    """Whether the folders say all that the metadata does. They then also give the order."""

    def contents(source: ImageSource, is_labelled: bool) -> set[tuple[int, str]]:
        keys = identity.image_keys(source).tolist()
        if not is_labelled or source.classes is None or source.labels is None:
            return {(key, "") for key in keys}
        return {(key, source.classes[x]) for key, x in zip(keys, source.labels, strict=True)}

    known = described["train"]._annotations.keys()
    if options.names_columns or not known <= {"labels"}:
        return False
    with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
        laid_out = folders.open_folder(root, names, options)
        return laid_out.keys() == described.keys() and all(
            contents(laid_out[x], bool(known)) == contents(described[x], bool(known))
            for x in laid_out
        )
    return False
