"""Going through a data set of images, to say what it holds and what is wrong with it."""

import collections
import hashlib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import prefetch
from eqtrain.data.images import opening, tables
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.images.options import Options
from eqtrain.data.source import spread

VERSION = 1


class Survey(NamedTuple):
    report: dict[str, Any]
    """What `eqtrain inspect --json` prints."""
    sources: dict[str, ImageSource]


class _Glance(NamedTuple):
    size: tuple[int, ...]
    histogram: Int[np.ndarray, " 256"]
    checksum: bytes


def survey(path: Path, options: Options, sample: int | None) -> Survey:
    """Reads every image, or `sample` of each split. Faults are reported instead of raised."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if table := opening.find_table(path, options):
            listing = tables.read_listing(table, options)
            sources = tables.to_sources(listing, options.channels)
            examples, targets = len(listing.rows), listing.targets
            problems = [f"{table}, {fault}" for fault in listing.faults]
        else:
            sources = opening.open_path(path, options)
            examples, problems = sum(map(len, sources.values())), []
            targets = _joined(source.targets for source in sources.values())
        opening.warn_of_shared_groups(sources)
        pixels, unreadable, repeats = _read_images(sources, sample)
    problems += unreadable + repeats + list(dict.fromkeys(str(x.message) for x in caught))
    report = {
        "format_version": VERSION,
        "path": str(path),
        "examples": examples,
        "usable": sum(map(len, sources.values())) - len(unreadable),
        "splits": {split: len(source) for split, source in sources.items()},
        **pixels,
        **_describe_classes(sources),
        **_describe_targets(targets),
    }
    if (groups := _joined(source.groups for source in sources.values())) is not None:
        report["groups"] = len(np.unique(groups))
    return Survey(report | {"problems": problems}, sources)


def _read_images(
    sources: Mapping[str, ImageSource], sample: int | None
) -> tuple[dict[str, Any], list[str], list[str]]:
    """The statistics of the pixels, the unreadable images, and those that two splits share."""
    sizes, histogram = collections.Counter(), np.zeros(256, np.int64)
    first_seen: dict[bytes, tuple[str, int]] = {}
    unreadable, repeats = [], []
    for split, source in sources.items():
        indices = spread(len(source), sample or len(source))
        glances = prefetch.map_with_progress(
            lambda i, source=source, indices=indices: _glance(source, indices[i]),
            len(indices),
            f"Reading {split}",
        )
        for index, glance in zip(indices, glances, strict=True):
            if isinstance(glance, str):
                unreadable.append(glance)
                continue
            sizes[glance.size] += 1
            histogram += glance.histogram
            other, twin = first_seen.setdefault(glance.checksum, (split, index))
            if other != split:
                repeats.append(f"{source.name(index)} is the same as {sources[other].name(twin)}.")
    if not sizes:
        return {"images_read": 0}, unreadable, repeats
    levels = np.arange(256) / 255
    mean = np.average(levels, weights=histogram)
    statistics = {
        "images_read": sizes.total(),
        "channels": next(iter(sources.values())).channels,
        "heights": [min(size[0] for size in sizes), max(size[0] for size in sizes)],
        "widths": [min(size[1] for size in sizes), max(size[1] for size in sizes)],
        "pixel_mean": float(mean),
        "pixel_std": float(np.average((levels - mean) ** 2, weights=histogram) ** 0.5),
    }
    return statistics, unreadable, repeats


def _glance(source: ImageSource, index: int) -> _Glance | str:
    try:
        image = source.image(index)
    except InputError as error:
        return str(error)
    checksum = hashlib.blake2b(image.tobytes(), digest_size=16, person=b"%d" % len(image)).digest()
    return _Glance(image.shape[:2], np.bincount(image.ravel(), minlength=256), checksum)


def _joined(columns: Iterable[np.ndarray | None]) -> np.ndarray | None:
    present = [column for column in columns if column is not None]
    return np.concatenate(present) if present else None


def _describe_classes(sources: Mapping[str, ImageSource]) -> dict[str, Any]:
    labels = _joined(source.labels for source in sources.values())
    if labels is None:
        return {}
    classes = next(source.classes for source in sources.values() if source.classes)
    counts = np.bincount(labels, minlength=len(classes)).tolist()
    return {"classes": dict(zip(classes, counts, strict=True))}


def _describe_targets(targets: Float[np.ndarray, " size"] | None) -> dict[str, float]:
    if targets is None or np.isnan(targets).all():
        return {}
    valid = targets[~np.isnan(targets)].astype(np.float64)
    return {f"target_{x}": float(getattr(valid, x)()) for x in ("mean", "std", "min", "max")}


def to_text(report: Mapping[str, Any]) -> str:
    """`report`, for people."""

    def span(name: str) -> str:
        return " to ".join(f"{end:,}" for end in dict.fromkeys(report[name]))

    def counts(name: str) -> str:
        return abridge((f"{key} ({count:,})" for key, count in report[name].items()), limit=20)

    lines = {"examples": f"{report['examples']:,}, of which {report['usable']:,} are usable"}
    if len(report["splits"]) > 1:
        lines["splits"] = counts("splits")
    if report["images_read"]:
        colour = "grey" if report["channels"] == 1 else "RGB"
        lines["images"] = f"{colour}, {span('heights')} high, {span('widths')} wide"
        lines["pixels"] = (
            "mean {pixel_mean:.4f}, deviation {pixel_std:.4f} on a scale of 0 to 1, "
            "in the {images_read:,} images read"
        ).format(**report)
    if "classes" in report:
        lines["classes"] = f"{len(report['classes']):,}: {counts('classes')}"
    if "target_mean" in report:
        lines["targets"] = (
            "mean {target_mean:.6g}, deviation {target_std:.6g}, "
            "from {target_min:.6g} to {target_max:.6g}"
        ).format(**report)
    if "groups" in report:
        lines["groups"] = f"{report['groups']:,}"
    problems = [f"{len(report['problems']):,}", *report["problems"]]
    lines["problems"] = abridge(problems, limit=21, separator="\n    ") if problems[1:] else "none"
    return "\n".join([report["path"], *(f"  {name:10}{line}" for name, line in lines.items())])
