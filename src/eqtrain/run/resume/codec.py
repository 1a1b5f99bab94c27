"""The state of a user's object as JSON data. Unlike a pickle, reading it runs no code."""

import base64
import collections
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

_MAPPINGS: dict[str, Callable[[dict], dict]] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    **{
        f"defaultdict({factory.__name__})": functools.partial(collections.defaultdict, factory)
        for factory in (int, float, list, set, dict)
    },
}


def refuse(value: Any) -> NoReturn:
    raise TypeError(f"holds a {type(value).__name__}, which cannot be stored")


def encode(value: Any, other: Callable[[Any], Any] = refuse) -> Any:
    """`value` as JSON data. What JSON lacks becomes a dict with one key, which `decode` knows.

    `other` encodes the values of any further class. Without it, a named tuple or a mapping of an
    unknown class becomes a plain one.
    """

    def each(items: Any) -> list[Any]:
        return [encode(item, other) for item in items]

    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        return {"__scalar__": encode(np.asarray(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"__bytes__": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return each(value)
    if type(value) is tuple or (isinstance(value, tuple) and other is refuse):
        return {"__tuple__": each(value)}
    if isinstance(value, set):
        return {"__set__": each(value)}
    if isinstance(value, collections.deque):
        return {"__deque__": [each(value), value.maxlen]}
    if isinstance(value, Mapping):
        kind = type(value).__name__
        if isinstance(value, collections.defaultdict):
            kind += f"({getattr(value.default_factory, '__name__', '')})"
        if kind in _MAPPINGS:
            return {"__mapping__": [kind, [each(item) for item in value.items()]]}
        if type(value) is dict or other is refuse:
            return {"__dict__": [each(item) for item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufSU":
        return {"__array__": [value.dtype.str, value.shape, encode(value.tobytes())]}
    # PyTorch keeps the state of its random generators in tensors.
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return {"__tensor__": encode(value.numpy(force=True))}  # pyright: ignore
    return other(value)


def decode(mapping: dict[str, Any]) -> Any:
    """An `object_hook` for `json.loads` that undoes `encode`."""
    match mapping:
        case {"__scalar__": array}:
            return array[()]
        case {"__bytes__": text}:
            return base64.b64decode(text)
        case {"__tuple__": items}:
            return tuple(items)
        case {"__set__": items}:
            return set(items)
        case {"__deque__": [items, limit]}:
            return collections.deque(items, limit)
        case {"__dict__": items}:
            return dict(items)
        case {"__mapping__": [kind, items]}:
            return _MAPPINGS[kind](dict(items))
        case {"__array__": [dtype, shape, data]}:
            return np.frombuffer(data, dtype).reshape(shape).copy()
        case {"__tensor__": array}:
            return sys.modules["torch"].from_numpy(array)
    return mapping
