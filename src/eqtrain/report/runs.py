"""What a report reads from run folders."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from eqtrain._base.sharing import shareable
from eqtrain.report.curves import Curve, read_curves
from eqtrain.report.markup import breakable, colour_of, tag
from eqtrain.store.checkpoints import best_step_of
from eqtrain.store.folder import SPLITS, RunFolder


@dataclasses.dataclass(frozen=True)
class Run:
    number: int
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    """By dotted name, with the recipe, the data's fingerprint and the versions."""
    curves: dict[str, dict[str, Curve]]
    """By split and metric."""
    summary: dict[str, Any]
    """Empty while the run is live, and after it was killed."""
    best_step: int | None
    messages: str

    def label(self) -> Element:
        return tag("span", *breakable(self.name), kind=f"label {colour_of(self.number)}")

    def last_step(self, split: str) -> int | None:
        return max(map(max, self.curves[split].values()), default=None)

    def row(self, split: str, step: int | None) -> dict[str, float]:
        return {name: curve[step] for name, curve in self.curves[split].items() if step in curve}

    def said(self, pattern: str) -> list[str]:
        """The group in `pattern`, from each of the run's messages that starts with it."""
        return shareable(re.findall(f"(?m)^{pattern}", self.messages))


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Reads the runs. One that is given twice is read once."""
    folders = {folder.path.resolve(): folder for folder in map(RunFolder, paths)}
    return [
        _read(number, short_name(path, list(folders)), folder)
        for number, (path, folder) in enumerate(folders.items())
    ]


def short_name(path: Path, among: Sequence[Path]) -> str:
    """The shortest end of `path` that no other path has.

    >>> paths = [Path("/x/a/run"), Path("/x/b/run"), Path("/x/b/other")]
    >>> [short_name(path, paths) for path in paths]
    ['a/run', 'b/run', 'other']
    """
    for length in range(1, len(path.parts)):
        end = path.parts[-length:]
        if not any(other != path and other.parts[-length:] == end for other in among):
            return "/".join(end)
    return shareable(str(path))


def _read(number: int, name: str, folder: RunFolder) -> Run:
    settings = _settings(shareable(folder.read_config()))
    curves = {split: read_curves(folder.tables[split]) for split in SPLITS}
    summary = folder.read_summary()
    best_step = summary["best_step"] if "best_step" in summary else best_step_of(folder)
    return Run(number, name, folder, settings, curves, summary, best_step, folder.read_messages())


def _settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    sections = {"recipe": stored.get("recipe"), **stored.get("config", {})}
    sections.pop("run_dir", None)
    for name, title in (("metadata",) * 2, ("data", "data fingerprint"), ("versions",) * 2):
        if name in stored:
            sections[title] = stored[name]
    return dict(_leaves(sections, ""))


def _leaves(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
