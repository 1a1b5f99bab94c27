"""What `eqtrain inspect` says about tags and about rows of several targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from eqtrain._base.errors import abridge
from eqtrain.data.images.dataset import ImageSource


def describe(report: Mapping[str, Any], sources: Mapping[str, ImageSource]) -> dict[str, Any]:
    """`report` with the count of each tag, and each target's statistics in place of pooled ones."""
    report, train = dict(report), sources.get("train")
    if train and train.tags is not None and train.classes:
        tags = np.concatenate([x.tags for x in sources.values() if x.tags is not None])
        report["tags"] = dict(zip(train.classes, tags.sum(0).tolist(), strict=True))
        report["untagged"] = int((~tags.any(1)).sum())
    if train and train.target_names:
        rows = np.concatenate([x.targets for x in sources.values() if x.targets is not None])
        report = {key: value for key, value in report.items() if not key.startswith("target_")}
        report["targets"] = {
            name: {key: float(getattr(x, key)()) for key in ("mean", "std", "min", "max")}
            for name, x in zip(train.target_names, rows.T.astype(np.float64), strict=True)
        }
    return report


def to_lines(report: Mapping[str, Any]) -> dict[str, str]:
    """What `describe` added, as text under each heading."""
    lines = {}
    if "tags" in report:
        counts = abridge((f"{name} ({n:,})" for name, n in report["tags"].items()), limit=20)
        lines["tags"] = (
            f"{len(report['tags']):,}: {counts}; {report['untagged']:,} images have none"
        )
    if "targets" in report:
        line = "{}: mean {mean:.6g}, deviation {std:.6g}, from {min:.6g} to {max:.6g}"
        each = (line.format(name, **x) for name, x in report["targets"].items())
        lines["targets"] = abridge(each, limit=20, separator="\n" + " " * 12)
    return lines
