"""Reading a pickled checkpoint without running any code that it names.

A pickle can call any function that it can import. Here each name that a checkpoint needs maps to a
harmless stand-in, and any other name is refused.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain._base.paths import as_path

T = TypeVar("T")
Arrays: TypeAlias = dict[tuple[str, ...], np.ndarray]

_MAX_DEPTH, _MAX_ENTRIES = 16, 100_000
_PLAIN_TYPES = "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"


class _Ignored:
    """Stands in for an object that is not needed, such as a part of the optimiser's state."""

    def __new__(cls, *arguments: Any) -> "_Ignored":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


class _Adam(NamedTuple):
    """Stands in for Optax's `ScaleByAdamState`."""

    updates: Any
    mu: Any
    nu: Any


class _Dtype:
    """Stands in for `numpy.dtype`, and admits only plain numbers, never Python objects."""

    def __init__(self, code: Any, *flags: Any) -> None:
        if code not in _PLAIN_TYPES:
            raise pickle.UnpicklingError(f"it holds an array of {code!r}, which is no plain number")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for a NumPy array, so that NumPy's own unpickling never sees the file's data."""

    def __init__(self, *arguments: Any) -> None:
        self.value: np.ndarray | None = None

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, is_fortran, data = state
        self.value = np.frombuffer(data, kind.dtype).reshape(
            shape, order="F" if is_fortran else "C"
        )


def _jax_array(function: Any, arguments: Any, state: Any, extra: Any) -> _Array:
    """Stands in for JAX's `_reconstruct_array`, which wraps a pickled NumPy array."""
    array = _Array()
    array.__setstate__(state)
    return array


def _from_buffer(data: Any, kind: Any, shape: Any, order: Any, axes: Any = None) -> _Array:
    """Stands in for NumPy's `_frombuffer`, with which protocol 5 stores an array."""
    array = _Array()
    array.__setstate__((1, shape, kind, order == "F", data))
    if axes is not None and array.value is not None:  # It was stored as it lay in memory.
        array.value = array.value.transpose(axes)
    return array


def _scalar(kind: Any, data: Any) -> _Array:
    return _from_buffer(data, kind, (), "C")


_ALLOWED = {
    "flax.core.frozen_dict.FrozenDict": dict,
    "numpy.ndarray": _Ignored,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "jax._src.array._reconstruct_array": _jax_array,
    "optax._src.base.EmptyState": _Ignored,
    "optax._src.transform.ScaleByAdamState": _Adam,
    "optax._src.transform.ScaleByScheduleState": _Ignored,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {path}, which is not allowed and was not run")
        return _ALLOWED[path]


def unpickle_arrays(path: Path, *entries: str) -> Arrays:
    """Reads the arrays in a pickle of nested dictionaries, by the keys that lead to them.

    Use it to import another program's checkpoint. Unlike `pickle.load`, it runs no code that the
    file names. The file may name only NumPy's and JAX's arrays, Flax's `FrozenDict` and the state
    of Optax's Adam. With `entries`, only `content[entries[0]][entries[1]]...` is read. A number
    becomes an array.

    >>> import pickle
    >>> from pathlib import Path
    >>> _ = Path("theirs.pkl").write_bytes(pickle.dumps({"params": {"head": {"w": np.ones(2)}}}, 4))
    >>> et.kit.unpickle_arrays(Path("theirs.pkl"), "params")
    {('head', 'w'): array([1., 1.])}

    See also: `et.kit.write_run`, `et.load_weights`.
    """
    content = _unpickle(path)
    for name in entries:
        if not (isinstance(content, dict) and name in content):
            raise InputError(f"{path} is another kind of checkpoint: it lacks the entry {name!r}.")
        content = content[name]
    return _arrays_in(content, path)


def unpickle_adam(path: Path, convert: Callable[[Arrays], T]) -> tuple[int, T, T] | None:
    """The count and both moments of the Optax Adam in a pickle, or `None` if there is none.

    Use it for the `adam` of `write_run`. `convert` makes a model from what `unpickle_arrays` would
    give for the weights. It gets each moment in their place, so it may only move, pad and negate.

    >>> import pickle
    >>> from pathlib import Path
    >>> state = optax.adam(1e-3).init({"w": jnp.ones(2)})
    >>> _ = Path("opt_state.pkl").write_bytes(pickle.dumps(state, 4))
    >>> et.kit.unpickle_adam(Path("opt_state.pkl"), lambda arrays: arrays["w",].tolist())
    (0, [0.0, 0.0], [0.0, 0.0])

    See also: `et.kit.write_run`, `et.kit.unpickle_arrays`.
    """
    nodes = [_unpickle(path)] if as_path(path).exists() else []
    for _, node in zip(range(_MAX_ENTRIES), nodes, strict=False):
        if isinstance(node, _Adam):
            count, *moments = (_arrays_in(part, path) for part in node)
            return int(count[()]), convert(moments[0]), convert(moments[1])
        if isinstance(node, dict | list | tuple):
            nodes += node.values() if isinstance(node, dict) else node
    return None


def _unpickle(path: Path) -> Any:
    try:
        with as_path(path).open("rb") as file:
            return _Unpickler(file).load()
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is no checkpoint that can be imported: {error}.") from error


def _arrays_in(content: Any, path: Path) -> Arrays:
    arrays, pending = {}, [((), content)]
    for _ in range(_MAX_ENTRIES):  # The walk is bounded, because a pickle may contain itself.
        if not pending:
            return arrays
        names, node = pending.pop()
        if isinstance(node, dict) and len(names) < _MAX_DEPTH:
            pending += [((*names, str(name)), child) for name, child in node.items()]
        elif isinstance(node, _Array) and node.value is not None:
            arrays[names] = node.value
        elif isinstance(node, int | float):
            arrays[names] = np.asarray(node)
        else:
            raise InputError(f"{path} has something other than an array at {'/'.join(names)}.")
    raise InputError(f"{path} has more than {_MAX_ENTRIES:,} entries, unlike any checkpoint.")
