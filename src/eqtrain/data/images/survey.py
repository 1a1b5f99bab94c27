"""The report of `eqtrain inspect`: what a data set of images holds, and what is wrong with it."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from eqtrain._base.errors import InputError, abridge
from eqtrain.data import prefetch
from eqtrain.data.images import finding, interpreting, likeness
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.options import NeedsOption, Options
from eqtrain.data.source import evenly_spaced

VERSION = 1


def survey(
    path: Path, options: Options, sample: int | None
) -> tuple[dict[str, Any], dict[str, ImageSource]]:
    """Reads every image, or `sample` of each split, and collects faults instead of raising them.

    Returns:
        The report that `eqtrain inspect --json` prints, and the source of each split.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = interpreting.read_parts(finding.find_parts(path, options), options)
        problems = [f"{x.part.origin}, {fault}" for x in found for fault in x.describe_faults()]
        try:
            sources = interpreting.to_sources(found, options)
        except NeedsOption as error:  # Images without contrast can still be counted.
            sources = interpreting.to_sources(found, options, needs_contrast=False)
            problems.append(str(error))
        examples = sum(len(x.images) for x in found)
        targets = _concatenate_present(x.annotations.found.get("targets") for x in found)
        pixels, unreadable, faults = _read_images(sources, sample)
        faults += _shared_groups(sources)
    problems += unreadable + faults + list(dict.fromkeys(str(x.message) for x in caught))
    report = {
        "format_version": VERSION,
        "path": str(path),
        "examples": examples,
        "usable": sum(map(len, sources.values())) - len(unreadable),
        "splits": {split: len(source) for split, source in sources.items()},
        **pixels,
        **_describe_classes(sources),
        **_describe_targets(targets, found[0].annotations.target_names),
    }
    groups = _concatenate_present(source.groups for source in sources.values())
    if groups is not None:
        report["groups"] = len(np.unique(groups))
    return report | {"problems": problems}, sources


def _shared_groups(sources: Mapping[str, ImageSource]) -> list[str]:
    parts = [set(x.groups.tolist()) for x in sources.values() if x.groups is not None]
    shared = {group for a, b in itertools.combinations(parts, 2) for group in a & b}
    return [f"These groups are in more than one split: {abridge(sorted(shared))}."] * bool(shared)


def _read_images(
    sources: Mapping[str, ImageSource], sample: int | None
) -> tuple[dict[str, Any], list[str], list[str]]:
    """The statistics of the pixels, the unreadable images, and the problems of the others."""
    unreadable, seen, histogram = [], [], np.zeros(256, np.int64)
    for split, source in sources.items():
        indices = evenly_spaced(len(source), sample or len(source))
        summarize = functools.partial(_summarize, split, source)
        for summary in prefetch.map_with_progress(summarize, indices, f"Reading {split}"):
            if isinstance(summary, str):
                unreadable.append(summary)
            else:
                seen.append(summary[0])
                histogram += summary[1]
    repeats = likeness.describe_repeats(sources, seen)
    if not seen:
        return {"images_read": 0}, unreadable, repeats
    levels = np.arange(256) / 255
    heights, widths = zip(*(x.size for x in seen), strict=True)
    mean = np.average(levels, weights=histogram)
    statistics = {
        "images_read": len(seen),
        "channels": next(iter(sources.values())).channels,
        "heights": [min(heights), max(heights)],
        "widths": [min(widths), max(widths)],
        "pixel_mean": float(mean),
        "pixel_std": float(np.average((levels - mean) ** 2, weights=histogram) ** 0.5),
    }
    return statistics, unreadable, repeats


def _summarize(split: str, source: ImageSource, index: int) -> tuple[likeness.Seen, Any] | str:
    """What is kept of one image and its histogram, or the error message if it is unreadable."""
    try:
        image = source.image(index)
    except InputError as error:
        return str(error)
    return likeness.see(split, index, image), np.bincount(image.ravel(), minlength=256)


def _concatenate_present(columns: Iterable[np.ndarray | None]) -> np.ndarray | None:
    present = [column for column in columns if column is not None]
    return np.concatenate(present) if present else None


def _describe_classes(sources: Mapping[str, ImageSource]) -> dict[str, Any]:
    classes = next((source.classes for source in sources.values() if source.classes), ())
    if (tags := _concatenate_present(source.tags for source in sources.values())) is not None:
        counts = dict(zip(classes, tags.sum(0).tolist(), strict=True))
        return {"tags": counts, "untagged": int((~tags.any(1)).sum())}
    if (labels := _concatenate_present(source.labels for source in sources.values())) is None:
        return {}
    counts = np.bincount(labels, minlength=len(classes)).tolist()
    return {"classes": dict(zip(classes, counts, strict=True))}


def _describe_targets(targets: np.ndarray | None, names: Sequence[str] | None) -> dict[str, Any]:
    def statistics(values: Float[np.ndarray, " size"]) -> dict[str, float]:
        valid = values[~np.isnan(values)].astype(np.float64)
        return {x: float(getattr(valid, x)()) for x in ("mean", "std", "min", "max")}

    if targets is None or np.isnan(targets).all(0).any():
        return {}
    if names:
        return {"targets": dict(zip(names, map(statistics, targets.T), strict=True))}
    return {f"target_{name}": x for name, x in statistics(targets).items()}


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
    if "tags" in report:
        untagged = f"{report['untagged']:,} images have none"
        lines["tags"] = f"{len(report['tags']):,}: {counts('tags')}; {untagged}"
    spread = "mean {mean:.6g}, deviation {std:.6g}, from {min:.6g} to {max:.6g}"
    if "target_mean" in report:
        lines["targets"] = spread.replace("{", "{target_").format(**report)
    if "targets" in report:
        each = (f"{name}: {spread.format(**x)}" for name, x in report["targets"].items())
        lines["targets"] = abridge(each, limit=20, separator="\n" + " " * 12)
    if "groups" in report:
        lines["groups"] = f"{report['groups']:,}"
    problems = [f"{len(report['problems']):,}", *report["problems"]]
    lines["problems"] = (
        abridge(problems, limit=21, separator="\n    ") if report["problems"] else "none"
    )
    return "\n".join([report["path"], *(f"  {name:10}{line}" for name, line in lines.items())])
