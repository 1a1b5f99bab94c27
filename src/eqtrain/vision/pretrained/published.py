"""The files of a published model, on the Hugging Face hub or on disk."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, import_extra

_WEIGHTS = "model.safetensors"


class Published:
    """A model's safetensors file and the JSON files beside it. Reading them runs no code.

    `source` is that file, its folder, or the name of a repository on the hub. A local path takes
    precedence over a hub name that is spelt the same.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source, path = os.fspath(source), Path(source).expanduser()
        is_hub_name = (
            re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.source) and path.suffix != ".safetensors"
        )
        if not (path.exists() or is_hub_name):
            raise InputError(
                f"There are no pretrained weights at {source}. Give a safetensors file, its "
                "folder, or a hub name such as timm/resnet18.a1_in1k."
            )
        self._on_hub = not path.exists()
        self.path = self._download(_WEIGHTS) if self._on_hub else path
        if self.path is None or not (self.path.is_file() or (self.path / _WEIGHTS).is_file()):
            raise InputError(f"{source} has no {_WEIGHTS}. Other formats are not read.")
        self._weights = self.path / _WEIGHTS if self.path.is_dir() else self.path

    @functools.cached_property
    def tensors(self) -> dict[str, np.ndarray]:
        """All tensors in the file, under their published names."""
        safetensors = import_extra("safetensors", extra="pretrained")
        try:
            with safetensors.safe_open(self._weights, "numpy") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(
                f"{self._weights} is damaged, or is no safetensors file: {error}."
            ) from error

    def settings(self, name: str) -> dict[str, Any]:
        """The content of the JSON file `name` beside the weights, or `{}` if there is none."""
        path = self._download(name) if self._on_hub else self._weights.with_name(name)
        if path is None or not path.is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}. Mend or remove it.") from error

    def _download(self, name: str) -> Path | None:
        """Fetches a file into the hub's cache, or returns `None` if the repository lacks it."""
        hub = import_extra("huggingface_hub", extra="pretrained")
        try:
            return Path(hub.hf_hub_download(self.source, name))
        except Exception as error:
            # The hub raises a subclass of "not found" when it cannot be reached and the file is not
            # cached. That does not show that the repository lacks the file.
            is_absent = isinstance(error, hub.errors.EntryNotFoundError)
            if is_absent and not isinstance(error, hub.errors.LocalEntryNotFoundError):
                return None
            raise InputError(
                f"{self.source} is no local path, and its {name} could not be fetched from the "
                f"Hugging Face hub: {str(error).strip().splitlines()[0]} Check the name and the "
                "connection, or give a downloaded safetensors file."
            ) from error
