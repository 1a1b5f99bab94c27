"""Finding the image file that a table's cell refers to."""

import functools
import os
from pathlib import Path

from eqtrain.data import directories, naming


class FileLookup:
    """Looks files up below `root` by their path, their name, or their name without its suffix."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, cell: str) -> list[str]:
        """The files that match `cell` best, relative to the root. Several mean that it is
        ambiguous.
        """
        # Unlike `Path.is_file`, this does not raise on a cell that is too long to be a name.
        if os.path.isfile(os.path.join(self._root, cell)):  # noqa: PTH113, PTH118
            return [cell]
        wanted = naming.normalized(cell).replace("\\", "/").removeprefix("./")
        near = self._by_name.get(wanted.rpartition("/")[2].casefold(), [])
        for fold in (str, str.casefold):  # A match in the exact case comes first.
            scores = {
                name: _shared_parts(fold(naming.normalized(name)), fold(wanted)) for name in near
            }
            best = max(scores.values(), default=0)
            if best > 0:
                fitting = [name for name, score in scores.items() if score == best]
                return fitting if len(fitting) == 1 else self._distinct(fitting)
        return []

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """The paths of all images by lower-case file name, both with and without the suffix."""
        index: dict[str, list[str]] = {}
        for path in directories.find_images(self._root):
            name = naming.normalized(path.rpartition("/")[2]).casefold()
            for key in {name, _without_suffix(name)}:
                index.setdefault(key, []).append(path)
        return index

    def _distinct(self, names: list[str]) -> list[str]:
        """`names` without those that lead, through links, to the same file as an earlier one."""
        return list({os.path.realpath(self._root / name): name for name in names[::-1]}.values())


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] or name


def _shared_parts(path: str, wanted: str) -> int:
    """How many parts two paths share, if one is a tail of the other; otherwise 0.

    So `C:/data/cats/1.png` and `1` both fit `cats/1.png`, and `dogs/1.png` does not.
    """
    *folders, name = path.split("/")
    *wanted_folders, wanted_name = wanted.split("/")
    pairs = list(zip(folders[::-1], wanted_folders[::-1], strict=False))
    fits = wanted_name in (name, _without_suffix(name)) and all(a == b for a, b in pairs)
    return 1 + len(pairs) if fits else 0
