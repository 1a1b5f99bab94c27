"""Telling from names and headers, once, which format a path holds."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain.data import arrays, directories, naming
from eqtrain.data.formats import delimited, idx, stored
from eqtrain.data.images import roles, splits
from eqtrain.data.images.fields import Part, refuse
from eqtrain.data.images.readers import cifar, folders, packed, tfds, tiny_imagenet
from eqtrain.data.images.readers.arrays import read_arrays
from eqtrain.data.images.readers.hub import ParquetShard
from eqtrain.data.images.readers.minivae import Store
from eqtrain.data.images.readers.shards import Shard, Shards, group_files
from eqtrain.data.images.readers.tables import Table
from eqtrain.data.images.readers.webdataset import TarShard
from eqtrain.data.images.refusing import advice_on, refusal
from eqtrain.data.options import Options

Parts = Mapping[str, Part]
_Reader = Callable[[Path, Sequence[Path]], Mapping[str, Sequence[Shard]]]

_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_METADATA = re.compile(r"metadata\.(csv|jsonl)|_classes\.csv", re.IGNORECASE)
_HUB_SHARD = re.compile(r".+-\d{5}-of-\d{5}.*\.parquet")
_MAX_ILLUSTRATIONS = 8


def _sharded(shard: Callable[[Path], Shard]) -> _Reader:
    def read(path: Path, files: Sequence[Path]) -> dict[str, list[Shard]]:
        by_split = group_files(path, files) if path.is_dir() else {"train": files}
        return {split: list(map(shard, paths)) for split, paths in by_split.items()}

    return read


# A tar file beside another format is taken for the archive that it came in.
_CONTAINERS: list[tuple[Callable[[Path], bool], _Reader]] = [
    (tfds.is_description, tfds.read_shards),
    (cifar.is_batch, cifar.read_shards),
    (lambda x: x.name == "data.mdb", _sharded(Store)),
    (lambda x: x.suffix == ".parquet", _sharded(ParquetShard)),
    (lambda x: x.suffix == ".tar", _sharded(TarShard)),
]


def find_parts(path: Path, options: Options) -> Parts:
    """The part of each split that the files at `path` show."""
    return _in_file(path, options) if path.is_file() else _in_folder(path, options)


def _in_file(path: Path, options: Options) -> Parts:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        raise InputError(f"{path} is no .xlsx workbook. Save its sheet as CSV, and open that.")
    if directories.is_image_name(path.name):
        raise InputError(f"{path} is a single image. Give the folder that holds the images.")
    if delimited.is_table(path):
        return {"train": Table(path, options)}
    if not arrays.detect_format(path):
        if suffix == ".txt":
            return {"train": Table(path, options)}
        if parts := _container(path, [path]):
            return parts
        if advice_on([path.name]):
            raise refusal(path)
    found = arrays.read_file(path)
    return (
        packed.read_store(path, found, options)
        if packed.is_packed(path)
        else read_arrays(str(path), found)
    )


def _in_folder(folder: Path, options: Options) -> Parts:
    """Tables, image files and arrays come first. A container beside them is their origin."""
    files, tables = arrays.array_files(folder), _tables_in(folder)
    # IDX files are the data even if there are images too. Other array files give way to images.
    has_idx = any(map(idx.stem, files))
    # Array files have columns of their own, so they give way only to a CSV file.
    is_tabled = options.named_columns and (not files or any(map(delimited.is_delimited, tables)))
    if tables and is_tabled and (parts := _listed_in(folder, tables, options)):
        return parts
    if tiny_imagenet.is_root(inner := _innermost(folder)):
        return tiny_imagenet.read_splits(inner, options)
    images = [] if has_idx else directories.find_images(folder)
    if images and not _illustrate_shards(folder, images):
        return _image_folder(folder, images, tables, options)
    files = files or arrays.array_files(inner)
    if len(files) == 1 and packed.is_packed(files[0]):
        return _in_file(files[0], options)
    found = arrays.read_file(files[0]) if len(files) == 1 else arrays.read_folder(files)
    # Beside a container, an array with the shape of one image is a statistic, such as the mean.
    shapes = [x.shape for x in found.values()]
    has_images = any(len(x) > 3 or (len(x) == 3 and min(x[0], x[2]) > 4) for x in shapes)
    if not has_images and (parts := _container(folder, list(directories.files_below(folder)))):
        return parts
    if files:
        return read_arrays(str(files[0] if len(files) == 1 else files[0].parent), found)
    if inner != folder and _tables_in(inner) and options.named_columns:
        return _in_folder(inner, options)
    raise refusal(inner if directories.list_folder(inner) and not tables else folder)


def _container(path: Path, files: Sequence[Path]) -> Parts | None:
    for recognises, read in _CONTAINERS:
        if found := list(filter(recognises, files)):
            for file in found:
                with stored.reading(file), file.open("rb") as stream:
                    if stream.read(24) == b"version https://git-lfs.":
                        raise InputError(f"{file} only points to its data. Run git lfs pull.")
            return {split: Shards(path, shards) for split, shards in read(path, found).items()}
    return None


def _innermost(folder: Path) -> Path:
    """Archives often unpack into a folder that holds nothing but the real one."""
    inner = [Path(entry) for entry in directories.list_folder(folder) if entry.is_dir()]
    if len(inner) != 1 or arrays.array_files(folder):
        return folder
    return inner[0] if inner[0].is_symlink() else _innermost(inner[0])


def _illustrate_shards(folder: Path, images: Sequence[str]) -> bool:
    """A few pictures beside the hub's shards illustrate its README, and are not the data."""
    if len(images) > _MAX_ILLUSTRATIONS or not (folder / "README.md").is_file():
        return False
    if has_shards := any(
        _HUB_SHARD.fullmatch(file.name) for file in directories.files_below(folder)
    ):
        warn(f"Left out the images beside the shards of {folder}: {abridge(images)}.")
    return has_shards


# Folders with tables.


def _tables_in(folder: Path) -> list[Path]:
    """The CSV files in `folder`, or if there are none, its tables of other formats."""
    # Excel keeps a file called `~$name.xlsx` beside a workbook that is open.
    paths = [Path(x) for x in directories.list_folder(folder) if not x.name.startswith("~$")]
    return list(filter(delimited.is_delimited, paths)) or list(filter(delimited.is_table, paths))


def _listed_in(folder: Path, tables: Sequence[Path], options: Options) -> Parts | None:
    """The only table, or one for each split. Beside a container, a table may just describe it."""
    paths = _by_split(tables) or {"train": tables[0]}
    if any(
        recognises(Path(x))
        for x in directories.list_folder(folder)
        for recognises, _ in _CONTAINERS
    ):
        with contextlib.suppress(InputError):
            table = Table(paths["train"], options)
            return {"train": table} if len(tables) == 1 and table.lists_images else None
        return None
    if len(paths) == 1 < len(tables):
        names = abridge(table.name for table in tables)
        raise InputError(f"{folder} has several tables: {names}. Give the path of one.")
    return {split: Table(path, options) for split, path in paths.items()}


def _by_split(paths: Sequence[Path]) -> dict[str, Path]:
    """The tables by split, if they are called like `train.csv` and `valid.csv`."""
    named = [(naming.separate_split(path.name), path) for path in paths]
    found = {split: path for (split, _), path in named if split}
    is_one_family = len({tuple(others) for (split, others), _ in named if split}) == 1
    is_distinct = len(found) == sum(split is not None for (split, _), _ in named)
    is_usable = is_one_family and is_distinct and "train" in found and len(found) > 1
    return {x: found[x] for x in splits.NAMES if x in found and is_usable}


def _image_folder(
    folder: Path, images: list[str], tables: Sequence[Path], options: Options
) -> Parts:
    """The images as their metadata describes them, or else as their folders do."""
    described = _metadata(folder, images, options)
    if described and (options.named_columns or _tells_more(described["train"], options)):
        return described
    if named := [name for name in options.named_columns if name != options.image_column]:
        raise InputError(
            f"The folder {folder} has no table in which to look for {abridge(named)}. "
            "Give the path of the table instead."
        )
    return folders.read_folder(folder, images, wants_classes=not options.images_only)


def _metadata(root: Path, images: list[str], options: Options) -> dict[str, Part]:
    """The table at the top, or that in each split's folder. The test split may lack one."""

    def inside(folder: Path, images: Sequence[str]) -> Table | None:
        tables = _tables_in(folder)
        usual = [Path(x) for x in directories.list_folder(folder) if _METADATA.fullmatch(x.name)]
        found = usual or (tables if options.named_columns and len(tables) == 1 else [])
        return Table(found[0], options, beside=images) if found else None

    if table := inside(root, images):
        return {"train": table}
    top = folders.by_subfolder(images)
    if len(top) == 1 and "" not in top:
        name, inner = top.popitem()
        return _metadata(root / name, inner, options)
    names = {split: name for name, split in splits.of_folders(top).items()}
    if None in names or len(names) < len(top):
        return {}
    tables = {x: inside(root / names[x], top[names[x]]) for x in splits.NAMES if x in names}
    parts: dict[str, Part] = {split: table for split, table in tables.items() if table}
    if "train" in parts and tables.keys() - parts.keys() == {"test"}:
        folder, own = root / names["test"], top[names["test"]]
        has_classes = len(folders.by_subfolder(own)) > 1 and options.infers_annotations
        parts["test"] = folders.Folder(
            folder, own, folders.class_of_each(folder, own) if has_classes else None
        )
    if parts and ("train" not in parts or len(parts) < len(tables)):
        if options.named_columns or any(_tells_more(x, options) for x in parts.values()):
            listed = abridge(part.origin for part in parts.values())
            refuse(
                f"Other splits of {root} lack a table like {listed}. Add those, or open one alone."
            )
        return {}
    return parts


def _tells_more(table: Part, options: Options) -> bool:
    """Whether metadata says anything that its folders do not. Captions are of no use here."""
    assert isinstance(table, Table)
    chosen = roles.assign(table, options)
    (image,), used = chosen.pop("image"), {x for names in chosen.values() for x in names}
    declaring = {x: table.column(x) for x in splits.candidates(table, {image, *used}, options)}
    if splits.of_fields(table, declaring, is_chosen=False):
        return True
    used = {name for name in used if table.fields[name].role != "folder"}
    if chosen.keys() <= {"label", "answer"} and used:
        # If the folders have the same labels, they also give the order, as stored runs have it.
        return dict(zip(table.column(image), table.column(*used), strict=True)) != table.class_of
    return bool(used)
