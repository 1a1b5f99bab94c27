"""Finding the image file that a table's cell refers to."""

import os
import threading
from pathlib import Path

from eqtrain.data import directories, naming


class FileLookup:
    """Looks files up below `root` by their path, their name, or their name without its suffix.

    A look-up takes the same time however many files share a name, and threads may make them.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._own_folder = os.fspath(root), f"/{root.absolute().name}/"
        self._paths: list[str] | None = None
        self._tails: dict[int, dict[str, list[str]]] = {}
        self._wholes: dict[str, list[str]] = {}
        self._lock = threading.Lock()

    def find(self, cell: str) -> list[str]:
        """The files that match `cell` best, relative to the root. Several mean that it is
        ambiguous.
        """
        if self._is_file(cell):
            return [cell]
        wanted = naming.normalized(cell).replace("\\", "/").removeprefix("./")
        # A path that starts above the root, as CheXpert's do, needs no listing of the folders.
        inside = f"/{wanted}".partition(self._own_folder)[2]
        if "/" in inside and self._is_file(inside):
            return [inside]
        near = self._candidates(wanted.casefold().split("/"))
        for fold in (str, str.casefold):  # A match in the exact case comes first.
            scores = {
                name: _shared_parts(fold(naming.normalized(name)), fold(wanted)) for name in near
            }
            best = max(scores.values(), default=0)
            if best > 0:
                fitting = [name for name, score in scores.items() if score == best]
                return fitting if len(fitting) == 1 else self._distinct(fitting)
        return []

    def _is_file(self, name: str) -> bool:
        # Unlike `Path.is_file`, this does not raise on a cell that is too long to be a name.
        return os.path.isfile(os.path.join(self._root, name))  # noqa: PTH113, PTH118

    def _candidates(self, parts: list[str]) -> list[str]:
        """The images whose paths end in the lower-case `parts`, or are an end of them."""
        with self._lock:
            if self._paths is None:
                self._paths = directories.find_images(self._root)
                self._wholes = _index(self._paths, 0)
            if len(parts) not in self._tails:
                self._tails[len(parts)] = _index(self._paths, len(parts))
        ends = ["/".join(parts[start:]) for start in range(len(parts))]
        shorter = [path for end in ends[1:] for path in self._wholes.get(end, ())]
        return self._tails[len(parts)].get(ends[0], []) + shorter

    def _distinct(self, names: list[str]) -> list[str]:
        """`names` without those that lead, through links, to the same file as an earlier one."""
        return list({os.path.realpath(Path(self._root, x)): x for x in names[::-1]}.values())


def _index(paths: list[str], depth: int) -> dict[str, list[str]]:
    """`paths` by their last `depth` parts, or with 0 by all, both with and without the suffix."""
    index: dict[str, list[str]] = {}
    for path in paths:
        if path.count("/") + 1 >= depth:
            *folders, name = naming.normalized(path).casefold().split("/")[-depth:]
            for key in {name, _without_suffix(name)}:
                index.setdefault("/".join([*folders, key]), []).append(path)
    return index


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
