"""The files of one export, and the description that lies beside them.

The description lists the files with their digests. That tells an earlier export, which may be
replaced, from a file of the same name that somebody else wrote or edited.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base import files
from eqtrain._base.errors import InputError

_KEY, _VERSION = "eqtrain_export", 1


def description_of(path: Path) -> Path:
    return path.parent / f"{path.name}.json"


def to_json(content: Any) -> str:
    return json.dumps(content, indent=2, default=_to_plain) + "\n"


def require_replaceable(path: Path, names: Iterable[str]) -> None:
    """Refuses if an export to `path` would destroy its description, or one of `names` beside it.

    Only what an earlier export to `path` wrote may be replaced.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    digests = _recorded_digests(path)
    taken = [file for file in map(path.with_name, names) if file.exists()]
    foreign = [file for file in taken if not _is_recorded(file, digests)]
    if description_of(path).exists() and not digests:
        foreign.append(description_of(path))
    if foreign:
        raise InputError(
            f"{foreign[0]} exists, and is not as an earlier export to {path.name} left it. "
            + ("Add --overwrite" if foreign[0] == path else "Remove it")
            + ", or export to another folder."
        )


def write(
    path: Path,
    content: bytes,
    metadata: Mapping[str, Any] | None,
    *,
    format: str,
    beside: Mapping[str, Any] | None = None,
) -> None:
    """Writes `content`, the JSON files `beside` it, and unless `metadata` is None a description.

    What an earlier export to `path` wrote besides is removed, since it describes another model.
    """
    contents = {name: to_json(value).encode() for name, value in (beside or {}).items()}
    if metadata is not None:
        require_replaceable(path, contents)
    contents[path.name] = content
    earlier = _recorded_digests(path)
    stale = [
        name for name in earlier.keys() - contents if _is_recorded(path.parent / name, earlier)
    ]
    if metadata is not None:
        digests = {name: _digest(data) for name, data in contents.items()}
        own = {_KEY: {"version": _VERSION, "format": format, "sha256": digests}}
        contents[description_of(path).name] = to_json({**metadata, **own}).encode()
    elif earlier:
        stale.append(description_of(path).name)
    # No file takes its place until all are complete, so a full disk leaves the old ones together.
    with contextlib.ExitStack() as stack:
        for name, data in contents.items():
            stack.enter_context(files.replacing(path.parent / name)).write_bytes(data)
    for name in stale:
        path.with_name(name).unlink()


def _recorded_digests(path: Path) -> dict[str, str]:
    """The files of the last export to `path`, by name. There are none without its description."""
    description = description_of(path)
    if description.is_file():
        with contextlib.suppress(ValueError, TypeError, KeyError):
            digests = dict(json.loads(description.read_bytes())[_KEY]["sha256"])
            # Listed files may be deleted, so an edited description must not lead out of the folder.
            return {name: digest for name, digest in digests.items() if Path(name).name == name}
    return {}


def _is_recorded(file: Path, digests: Mapping[str, str]) -> bool:
    is_listed = file.name in digests and file.is_file()
    return is_listed and _digest(file.read_bytes()) == digests[file.name]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _to_plain(value: Any) -> Any:
    from eqtrain.exports.layouts.preprocessing import spell_out
    from eqtrain.vision import Preprocessing

    if isinstance(value, Preprocessing):
        return spell_out(value)
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    raise InputError(
        f"The metadata holds a {type(value).__name__}, which JSON cannot. Give numbers, text, "
        "arrays, a Preprocessing, and lists and dicts of them."
    )
