"""`eqtrain inspect` and `eqtrain pack`."""

import dataclasses
import json as json_module
import sys
from pathlib import Path
from typing import Annotated, TypeAlias

import numpy as np
import tyro

from eqtrain._base import authorship
from eqtrain._base.errors import InputError, require_at_least, warn
from eqtrain._base.paths import local_path
from eqtrain.data import arrays, pixels
from eqtrain.data.formats.decoding import UnreadableImage
from eqtrain.data.images import opening, survey
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.images.readers import packed
from eqtrain.data.images.sheet import draw_sheet
from eqtrain.data.options import Options

# The empty name gives the options flags without a prefix: --channels, not --reading.channels.
_Reading: TypeAlias = Annotated[Options, tyro.conf.arg(name="")]
_DEFAULT_READING = Options()


def inspect(
    path: Path,
    /,
    *,
    json: bool = False,
    sheet: Path | None = None,
    sample: int | None = None,
    strict: bool = False,
    overwrite: bool = False,
    reading: _Reading = _DEFAULT_READING,
) -> None:
    """Says what a data set of images holds, and what is wrong with it.

    Args:
        path: A folder of images, a table, a packed store, .npy, .npz, HDF5 or IDX files, or a
            container such as Parquet or WebDataset.
        json: Print the report as JSON, with every problem.
        sheet: Draw a contact sheet of the training images into this PNG file.
        sample: Read only this many images of each split, evenly spaced, instead of all.
        strict: Fail if there is any problem.
        reading: Options for data that is ambiguous.
        overwrite: Replace a file even if eqtrain did not write it.
    """
    require_at_least(1, sample=sample)
    if sheet is not None and sheet.suffix.lower() != ".png":
        raise InputError(f"The sheet is a PNG file, so {sheet} must end in .png.")
    if sheet is not None and not overwrite:
        authorship.require_own(sheet)
    report, sources = survey.survey(arrays.require_path(path), reading, sample)
    text = json_module.dumps(report, indent=2) if json else survey.to_text(report)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    # File names may hold characters that the terminal cannot show, so those are escaped.
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if sheet is not None:
        if "train" not in sources:
            raise InputError(f"{path} has no usable image to draw. Mend the problems first.")
        train = sources["train"]
        # A row of targets does not fit below a picture.
        draw_sheet(dataclasses.replace(train, targets=None) if train.target_names else train, sheet)
        authorship.record(sheet)
    if strict and report["problems"]:
        raise InputError(f"{path} has problems: {len(report['problems']):,} were found.")


def pack(
    source: Annotated[Path, tyro.conf.arg(metavar="SRC")],
    out: Annotated[Path, tyro.conf.arg(metavar="OUT.h5")],
    /,
    *,
    size: Annotated[tuple[int, int] | None, tyro.conf.arg(metavar="HEIGHT WIDTH")] = None,
    shorter_side: int | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    reading: _Reading = _DEFAULT_READING,
) -> None:
    """Decodes a data set of images into one HDF5 store, which is fast to read at random.

    Splits, labels, tags, targets, groups and file names are kept. Images may differ in size.

    Args:
        source: A folder of images, a table, a packed store, .npy, .npz, HDF5 or IDX files, or a
            container such as Parquet or WebDataset.
        out: The store to write, such as data.h5. It appears only once it is complete.
        size: Scale and centre-crop every image to this height and width.
        shorter_side: Shrink larger images until their shorter side is this long.
        skip_unreadable: Leave out damaged images, with a warning for each.
        overwrite: Replace the store if it exists.
        reading: Options for data that is ambiguous.
    """
    require_at_least(1, size=min(size) if size else None, shorter_side=shorter_side)
    if size and shorter_side:
        raise InputError("Give size or shorter_side, not both.")
    source, out = arrays.require_path(source), local_path(out)
    if out.exists() and (out.samefile(source) or out.is_dir() or not packed.is_packed(out)):
        raise InputError(f"{out} exists, and is no store to be replaced. Choose another name.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another name, or pass --overwrite.")

    def prepare(images: ImageSource, index: int) -> np.ndarray | None:
        try:
            image = images.image(index)
        except UnreadableImage as error:
            if not skip_unreadable:
                raise InputError(f"{error} To leave it out, pass --skip-unreadable.") from error
            warn(f"{error} It is left out.")
            return None
        if size:
            return pixels.resize_and_crop(image, size)
        return pixels.shrink(image, shorter_side) if shorter_side else image

    count = packed.write_packed(out, opening.read_images(source, reading), prepare)
    print(f"Packed {count:,} images into {out} ({out.stat().st_size / 1e6:,.1f} MB).")
