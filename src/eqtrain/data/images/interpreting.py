"""From the parts that a reader has found to an `ImageSource` for each split."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data.images import appearance, classes, roles, splits
from eqtrain.data.images.annotating import Annotations
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.images.fields import Part
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.options import NeedsOption, Options, warn_of_unused


class Examples(NamedTuple):
    """All that one part holds."""

    part: Part
    images: StoredImages
    annotations: Annotations
    splits: dict[str, tuple[Int[np.ndarray, " usable"], list[str]]]
    """For each split that has any, its usable rows, and which annotations they have."""
    faults: list[tuple[int, str]]
    """Why each other row cannot be used."""

    def describe_faults(self) -> list[str]:
        return [f"{self.part.place(row)}: {cause}" for row, cause in self.faults]


def read_parts(parts: Mapping[str, Part], options: Options) -> list[Examples]:
    """Reads each split's part. Faults of single examples are collected, and not raised."""
    found: list[Examples] = []
    for split, part in parts.items():
        training = found[0].annotations if found else None
        found.append(_read(part, split, parts.keys() - {split}, options, training))
    first, annotations = found[0].part, found[0].annotations
    has_text = any(first.fields[name].kind == "text" for name in annotations.values)
    has_numerals = first.noun == "column" or (has_text and "targets" in annotations.found)
    warn_of_unused(first.origin, options, *first.unused_options, *["decimal"] * (not has_numerals))
    return found


def require_usable(examples: Examples, options: Options) -> None:
    """Unusable examples are an error, unless `skip_bad_rows` leaves them out."""
    if not examples.faults:
        return
    part, faults = examples.part, abridge(examples.describe_faults(), separator="\n  ")
    is_table = part.noun == "column"
    count = f"{len({row for row, _ in examples.faults}):,} of the {len(examples.images):,}"
    count += " rows" if is_table else " examples"
    if not (options.skip_bad_rows and examples.splits):
        where = f" Images are looked for in {getattr(part, 'root', '')}, or in image_folder."
        raise NeedsOption(
            f"{count} of {part.origin} cannot be used:\n  {faults}\nMend them, or set "
            f"skip_bad_rows.{where * is_table} `eqtrain inspect --json` lists every one.",
            "skip_bad_rows",
            *["image_folder"] * is_table,
        )
    warn(f"Left out {count} of {part.origin}:\n  {faults}")


def to_sources(
    found: list[Examples], options: Options, *, needs_contrast: bool = True
) -> dict[str, ImageSource]:
    """The usable examples by split, with the same channels and classes."""
    decodings = appearance.find_decodings(found[0].part.origin, [x.images for x in found], options)
    images = [x.images.decoded_by(own) for x, own in zip(found, decodings, strict=True)]
    if needs_contrast and options.pixel_range is None:
        appearance.require_contrast(images[0])
    channels = options.channels or (3 if any(map(appearance.has_colour, images)) else 1)
    # The sample may have missed colour. To notice it, each image keeps its own channels.
    is_assumed_grey = options.channels is None and channels == 1 and not begun_before_0_3.value
    most = max((x.annotations.classes or () for x in found), key=len)
    sources = {}
    for examples, own in zip(found, images, strict=True):
        own = own.decoded_by(own.decoding._replace(channels=None if is_assumed_grey else channels))
        for split, (rows, kinds) in examples.splits.items():
            annotations = examples.annotations
            known = {kind: annotations.found[kind][rows] for kind in kinds}
            if "targets" in known:
                known["targets"] = known["targets"].astype(np.float32)
            names = most if annotations.is_numbered else annotations.classes
            source = ImageSource(
                own if len(rows) == len(own) else own.select(rows),
                channels,
                classes=names if known.keys() & {"labels", "tags"} else None,
                target_names=annotations.target_names if "targets" in known else None,
                _assumed_grey=is_assumed_grey,
            )
            sources[split] = dataclasses.replace(source, **known)
    sources = {split: sources[split] for split in splits.NAMES if split in sources}
    return classes.share_classes(sources) if "train" in sources else sources


def _read(
    part: Part, own: str, others: set[str], options: Options, training: Annotations | None
) -> Examples:
    chosen = roles.assign(part, options, is_test=own == "test")
    taken = {name for names in chosen.values() for name in names}
    declaring = splits.candidates(part, taken, options) if own == "train" else []
    names = [name for role, some in chosen.items() if role != "image" for name in some]
    images, values = part.read(chosen["image"][0], list(dict.fromkeys(names + declaring)))
    if len(images) == 0:
        raise InputError(f"{part.origin} is empty. A data set needs at least one example.")
    annotations = Annotations(part, values, options, training)
    annotations.read(chosen, images, own)

    declared = None
    if own == "train" and options.split_column != "":
        columns = {name: values[name] for name in declaring}
        declared = splits.find(part, columns, images.paths, others, options)
    split_of = np.full(len(images), own) if declared is None else declared
    faults = [*images.faults.items()]
    faults += [(row, "split is missing") for row in np.flatnonzero(split_of == "").tolist()]
    kinds = {}
    for split in splits.NAMES:
        is_in = split_of == split
        kinds[split] = [
            x for x in annotations.found if not _is_withheld(annotations, x, is_in, split)
        ]
        faults += [x for kind in kinds[split] for x in annotations.faults[kind] if is_in[x[0]]]
    is_usable = np.ones(len(images), bool)
    is_usable[[row for row, _ in faults]] = False
    rows = {split: np.flatnonzero(is_usable & (split_of == split)) for split in splits.NAMES}
    usable = {split: (x, kinds[split]) for split, x in rows.items() if len(x)}
    return Examples(part, images, annotations, usable, sorted(faults))


def _is_withheld(annotations: Annotations, kind: str, is_in: np.ndarray, split: str) -> bool:
    """Contests withhold a test split's labels, and a field that nobody named may be empty."""
    is_missing = annotations.is_missing.get(kind)
    if is_missing is None:
        return False
    is_unasked = annotations.options.infers_annotations and kind != "groups"
    return bool(is_missing[is_in].all() if split == "test" else is_unasked and is_missing.all())
