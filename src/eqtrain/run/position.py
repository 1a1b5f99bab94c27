"""Saving and restoring the position of an iterable of batches."""

import base64
import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from eqtrain._base.errors import warn
from eqtrain._base.types import Batch


class ResumableIterator:
    """One pass over an iterable, whose position can be stored if the iterable allows it.

    Three kinds do: an iterator with `get_state` and `set_state`, as Grain has; an iterable with
    `state_dict` and `load_state_dict`, as torchdata and Hugging Face have; and a sequence.
    """

    def __init__(self, source: Iterable[Batch]) -> None:
        self._source: Any = source
        self._iterator: Any = iter(source)
        self._count = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch = next(self._iterator)
        self._count += 1
        return batch

    def position(self) -> str | None:
        """Where the next batch comes from, as JSON text, or `None` if that cannot be stored."""
        if hasattr(self._iterator, "get_state"):
            position = self._iterator.get_state()
        elif hasattr(self._source, "state_dict"):
            position = self._source.state_dict()
        else:
            return json.dumps(self._count) if isinstance(self._source, Sequence) else None
        try:
            return json.dumps(position, default=_encode)
        except TypeError:
            return None

    def seek(self, stored: str | None) -> None:
        source = self._source
        position = None if stored is None else json.loads(stored, object_hook=_decode)
        if position is not None and hasattr(self._iterator, "set_state"):
            self._iterator.set_state(position)
        elif position is not None and hasattr(source, "load_state_dict"):
            source.load_state_dict(position)
            self._iterator = iter(source)
        elif isinstance(position, int) and isinstance(source, Sequence):
            self._count = position
            self._iterator = (source[n] for n in range(position, len(source)))
        else:
            warn(
                f"The position of the batches ({type(source).__name__}) cannot be restored, so "
                "the resumed run will repeat or miss data. Use a Loader, or an iterator with "
                "get_state and set_state."
            )


def _encode(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"__bytes__": base64.b64encode(value).decode()}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} is not JSON data")


def _decode(mapping: dict[str, Any]) -> Any:
    return base64.b64decode(mapping["__bytes__"]) if "__bytes__" in mapping else mapping
