"""The report of `eqtrain inspect`: what a data set of images holds, and what is wrong with it."""

import collections
import functools
import hashlib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import prefetch
from eqtrain.data.images import depth, opening, tables
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import Options
from eqtrain.data.source import evenly_spaced

VERSION = 1


class _ImageSummary(NamedTuple):
    size: tuple[int, ...]
    histogram: Int[np.ndarray, " 256"]
    checksum: bytes


def survey(
    path: Path, options: Options, sample: int | None
) -> tuple[dict[str, Any], dict[str, ImageSource]]:
    """Reads every image, or `sample` of each split, and collects faults instead of raising them.

    Returns:
        The report that `eqtrain inspect --json` prints, and the source of each split.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if table := opening.find_table(path, options):
            # Not through `open_path`, which would stop at bad rows.
            listing = tables.read_listing(table, options)
            sources = tables.to_sources(listing, options.channels)
            examples, targets = len(listing.rows), listing.targets
            problems = [f"{table}, {fault}" for fault in listing.faults]
        else:
            sources = opening.open_path(path, options)
            examples, problems = sum(map(len, sources.values())), []
            targets = _concatenate_present(source.targets for source in sources.values())
        opening.warn_of_shared_groups(sources)
        pixels, unreadable, faults = _read_images(sources, sample, options)
    problems += unreadable + faults + list(dict.fromkeys(str(x.message) for x in caught))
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
    groups = _concatenate_present(source.groups for source in sources.values())
    if groups is not None:
        report["groups"] = len(np.unique(groups))
    return report | {"problems": problems}, sources


def _read_images(
    sources: Mapping[str, ImageSource], sample: int | None, options: Options
) -> tuple[dict[str, Any], list[str], list[str]]:
    """The statistics of the pixels, the unreadable images, and the problems of the others."""
    sizes, histogram = collections.Counter(), np.zeros(256, np.int64)
    first_seen: dict[bytes, tuple[str, int]] = {}
    unreadable, repeats, flat, contrasty = [], [], [], []
    for split, source in sources.items():
        indices = evenly_spaced(len(source), sample or len(source))
        summarize = functools.partial(_summarize, source.select(np.array(indices)))
        summaries = prefetch.map_with_progress(summarize, len(indices), f"Reading {split}")
        for index, summary in zip(indices, summaries, strict=True):
            if isinstance(summary, str):
                unreadable.append(summary)
                continue
            sizes[summary.size] += 1
            histogram += summary.histogram
            is_flat = np.ptp(summary.histogram.nonzero()[0]) <= depth.MAX_FLAT_CONTRAST
            (flat if is_flat else contrasty).append(source.name(index))
            other, other_index = first_seen.setdefault(summary.checksum, (split, index))
            if other != split:
                repeats.append(
                    f"{source.name(index)} is the same as {sources[other].name(other_index)}."
                )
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
    dark = [] if options.pixel_range else depth.describe_unused_bits(flat, contrasty)
    return statistics, unreadable, dark + repeats


def _summarize(source: ImageSource, index: int) -> _ImageSummary | str:
    """The size, histogram and checksum of one image, or the error message if it is unreadable."""
    try:
        image = source.image(index)
    except InputError as error:
        return str(error)
    # The height is hashed too, so that the same bytes in another shape are another image.
    checksum = hashlib.blake2b(image.tobytes(), digest_size=16, person=b"%d" % len(image)).digest()
    return _ImageSummary(image.shape[:2], np.bincount(image.ravel(), minlength=256), checksum)


def _concatenate_present(columns: Iterable[np.ndarray | None]) -> np.ndarray | None:
    present = [column for column in columns if column is not None]
    return np.concatenate(present) if present else None


def _describe_classes(sources: Mapping[str, ImageSource]) -> dict[str, Any]:
    labels = _concatenate_present(source.labels for source in sources.values())
    if labels is None:
        return {}
    classes = next(source.classes for source in sources.values() if source.classes)
    counts = np.bincount(labels, minlength=len(classes)).tolist()
    return {"classes": dict(zip(classes, counts, strict=True))}


def _describe_targets(targets: Float[np.ndarray, " size"] | None) -> dict[str, float]:
    if targets is None or np.isnan(targets).all():
        return {}
    valid = targets[~np.isnan(targets)].astype(np.float64)
    return {
        "target_mean": float(valid.mean()),
        "target_std": float(valid.std()),
        "target_min": float(valid.min()),
        "target_max": float(valid.max()),
    }


def to_text(report: Mapping[str, Any]) -> str:
    """`report` as the lines that `eqtrain inspect` prints."""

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
    lines["problems"] = (
        abridge(problems, limit=21, separator="\n    ") if report["problems"] else "none"
    )
    return "\n".join([report["path"], *(f"  {name:10}{line}" for name, line in lines.items())])
