"""Batches on their way to the loop, from a `Loader` or from any iterable."""

import base64
import json
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, warn
from eqtrain._base.types import Batch
from eqtrain.data.loader import Loader
from eqtrain.data.source import Source
from eqtrain.step.program import Program
from eqtrain.step.rule import Rule


class LoaderFeed:
    """A loader's position is the step, so there is nothing to save."""

    position = None

    def __init__(self, loader: Loader, program: Program, start: int) -> None:
        self._loader = loader
        self._steps_per_epoch = loader.steps_per_epoch
        self.batches = loader.stream(program.layout, start)

    def epoch(self, n: int) -> int:
        return n // self._steps_per_epoch

    def indices(self, n: int) -> np.ndarray | None:
        return self._loader.indices(n)

    def restore(self, position: Any) -> None:
        pass


class IterableFeed:
    """One pass over global batches. Such iterables do their own prefetching, or none."""

    def __init__(self, source: Iterable[Batch], program: Program) -> None:
        self._source = source
        self._iterator = iter(source)
        self._taken = 0
        self.batches = self._placed(program)

    def epoch(self, n: int) -> int:
        return 0

    def indices(self, n: int) -> np.ndarray | None:
        return None

    @property
    def position(self) -> Any:
        """Where the next batch comes from, as JSON data; `None` if the iterable does not say."""
        if hasattr(self._iterator, "get_state"):
            position = self._iterator.get_state()  # pyright: ignore[reportAttributeAccessIssue]
        elif hasattr(self._source, "state_dict"):
            position = self._source.state_dict()  # pyright: ignore[reportAttributeAccessIssue]
        else:
            return json.dumps(self._taken) if isinstance(self._source, Sequence) else None
        try:
            return json.dumps(position, default=_encode)
        except TypeError:
            return None

    def restore(self, position: Any) -> None:
        source: Any = self._source
        position = None if position is None else json.loads(position, object_hook=_decode)
        if position is not None and hasattr(self._iterator, "set_state"):
            self._iterator.set_state(position)  # pyright: ignore[reportAttributeAccessIssue]
        elif position is not None and hasattr(source, "load_state_dict"):
            source.load_state_dict(position)
            self._iterator = iter(source)
        elif isinstance(position, int) and isinstance(source, Sequence):
            self._taken = position
            self._iterator = map(source.__getitem__, range(position, len(source)))
        else:
            warn(
                f"The position of the batches ({type(source).__name__}) cannot be restored, so "
                "the resumed run will repeat or miss data. Use a Loader, or an iterator with "
                "get_state and set_state."
            )

    def _placed(self, program: Program) -> Generator[Batch, None, None]:
        for batch in self._iterator:
            self._taken += 1
            yield program.place_batch(batch)


def require_fit(batches: Any, rule: Rule) -> None:
    """Refuses, before anything is compiled or written, batches that cannot be trained on."""
    if isinstance(batches, Loader):
        rule.require_batch_size(batches.batch_size)
        batches.indices(0)
    elif _is_data_set(batches) or not _is_iterable(batches):
        raise InputError(
            f"Expected a Loader or an iterable of batches, not a {type(batches).__name__}. "
            "Wrap a data set as Loader(source, batch_size)."
        )


def open_feed(batches: Iterable[Batch], program: Program, start: int) -> LoaderFeed | IterableFeed:
    require_fit(batches, program.rule)
    if isinstance(batches, Loader):
        return LoaderFeed(batches, program, start)
    return IterableFeed(batches, program)


def _is_data_set(source: Any) -> bool:
    columns = source if isinstance(source, tuple) and source else [source]
    return isinstance(source, dict | Source) or all(hasattr(column, "shape") for column in columns)


def _is_iterable(source: Any) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def _encode(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"__bytes__": base64.b64encode(value).decode()}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} is not JSON data")


def _decode(mapping: dict[str, Any]) -> Any:
    return base64.b64decode(mapping["__bytes__"]) if "__bytes__" in mapping else mapping
