"""Taking paths and secrets out of what is meant to leave the machine."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MASK = "(hidden)"

_SECRET_NAME = re.compile(
    r"(?i)(^|[\W_])key$|(api|access|private).?key|token$|secret|passw|credential|(^|[\W_])auth$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^\s/@]+(?=@)"  # A URL's user and password.
    r"|(?<=[?&])(?i:[\w-]*(key|token|sig\w*|secret|credential))=[^\s&]+"
    r"|\b(hf_|sk-|gh[pos]_|AKIA)[\w-]{16,}"
)
_ROOT = r"(?:/|[A-Za-z]:[/\\]|\\\\)"
_PATH_IN_TEXT = re.compile(rf"(?<![\w.:/\\~…)\]]){_ROOT}[^\s'\"]+")


def shareable(value: Any, name: str = "") -> Any:
    """`value`, which may be nested, with short paths and without secrets.

    >>> shareable({"data": "/scratch/ada/my scans", "api_key": "1234", "class": "/m/01g317"})
    {'data': '…/my scans', 'api_key': '(hidden)', 'class': '/m/01g317'}
    """
    if value and not isinstance(value, float | int) and _SECRET_NAME.search(name):
        return MASK
    if isinstance(value, Mapping):
        return {key: shareable(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item) for item in value]
    if not isinstance(value, str):
        return value
    text = _SECRET_TEXT.sub(MASK, value)
    if re.match(_ROOT, text) and "\n" not in text:
        return _shortened(text)
    for folder, short in _known_folders().items():  # These may have spaces in their names.
        text = re.sub(rf"(?<![\w/]){re.escape(folder + os.sep)}", short, text)
    return _PATH_IN_TEXT.sub(lambda found: _shortened(found[0]), text)


def _shortened(path: str) -> str:
    for folder, short in _known_folders().items():
        if (path + os.sep).startswith(folder + os.sep):
            return short + path[len(folder) + 1 :] or "."
    parts = re.split(r"[/\\]+", path.rstrip("/\\"))
    # Text such as the class `/m/01g317` only looks like a path.
    is_path = len(parts) > 3 or (len(parts) == 3 and os.path.isdir("/".join(parts[:2])))  # noqa: PTH112
    return f"…/{parts[-1]}" if is_path else path


def _known_folders() -> dict[str, str]:
    folders = {str(Path.cwd()): "", os.path.expanduser("~"): "~/"}  # noqa: PTH111 (never raises)
    return {folder: short for folder, short in folders.items() if len(folder) > 3}
