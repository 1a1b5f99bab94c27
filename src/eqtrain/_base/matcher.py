"""Matching stored arrays to those of a pytree, by their paths.

Checkpoints, weights files and published models are all loaded this way. A *manifest* maps the path
of each array to a description of it, such as `{"layers.0.weight": "float32[8,3]"}`.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from eqtrain._base import trees
from eqtrain._base.errors import EqtrainError, InputError, abridge, suggest

Rename = Callable[[str, np.ndarray], Any]
"""Gives a stored array its path: a pair `(path, array)`, a dict of several, or `None` for none."""

_SAME_SETTINGS = "Build it with the settings that it was saved with."


class LazyArray(NamedTuple):
    """A stored array that has not been read yet. Reading a random key gives its bits."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]

    @staticmethod
    def of(array: Any) -> "LazyArray":
        if isinstance(array, np.ndarray) and not array.dtype.isnative:  # JAX would refuse it.
            array = array.astype(array.dtype.newbyteorder("="))
        return LazyArray(array.shape, str(array.dtype), lambda: np.asarray(trees.to_bits(array)))


@dataclasses.dataclass
class Match:
    """What came of matching stored arrays to those of a tree.

    Attributes:
        loaded: The new value for each path of the tree that got one.
        left: The names of the stored arrays that were not used.
        missing: The paths of the tree that got no value.
        rounded: The paths whose values lost precision on the way.
    """

    loaded: dict[str, Any]
    left: list[str]
    missing: list[str]
    rounded: list[str]

    def report(self, origin: object) -> str | None:
        """A few lines that say how the tree differs from what is stored, if it does."""
        parts = {
            "Stored but not used": self.left,
            "Not loaded, so kept as given": self.missing,
            "Rounded to a narrower type": self.rounded,
        }
        lines = [
            f"  {title} ({len(names):,}): {abridge(names, limit=4)}"
            for title, names in parts.items()
            if names
        ]
        heading = f"Loaded {len(self.loaded):,} of the arrays in {origin}."
        return "\n".join([heading, *lines]) if lines else None


def by_path(named_leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The leaves as a dict. Refuses two leaves with one path, since one would replace the other."""
    named_leaves = list(named_leaves)
    for path, count in collections.Counter(path for path, _ in named_leaves).items():
        if count > 1:
            raise InputError(f"{count} leaves have the path {path!r}. Rename keys that hold dots.")
    return dict(named_leaves)


def manifest(arrays: Mapping[str, Any]) -> dict[str, str]:
    """The type and shape of each array."""
    return {path: trees.describe(array) for path, array in arrays.items()}


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """A line of text for each name whose values differ, or that only one side has."""
    return {
        name: f"{name}: stored {stored.get(name, 'nothing')}, given {given.get(name, 'nothing')}"
        for name in {**stored, **given}
        if name not in stored or name not in given or stored[name] != given[name]
    }


def listing(lines: Iterable[str]) -> str:
    """`lines` as an indented block within a message."""
    return "\n  " + abridge(lines, limit=20, separator="\n  ") + "\n"


def require_same_arrays(
    origin: object,
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    advice: str = _SAME_SETTINGS,
) -> None:
    """Refuses two manifests that differ, and names each difference."""
    found = differences(stored, given)
    if found:
        lines = listing(found.values())
        raise InputError(f"The arrays in {origin} are not those of the given tree:{lines}{advice}")


def match(
    origin: object,
    stored: Mapping[str, LazyArray],
    wanted: Mapping[str, Any],
    *,
    place: Callable[[np.ndarray, Any], Any],
    rename: Rename | None = None,
    only: Sequence[str] | None = None,
    cast: bool = False,
    advice: str = _SAME_SETTINGS,
) -> Match:
    """Finds a stored value for each of the `wanted` arrays, or raises an error that names all gaps.

    Each array is read and handed to `place(value, wanted_array)` before the next one is read.

    Args:
        only: Patterns for the paths to load. Within them, both sides must have the same arrays.
        cast: Whether to convert between types of floats, and between types of integers.
    """
    for pattern in only or ():
        if not any(trees.covers(path, pattern) for path in wanted):
            raise InputError(
                f"only={pattern!r} matches no array of the given tree. {suggest(pattern, wanted)}"
            )
    chosen = {path: leaf for path, leaf in wanted.items() if is_chosen(path, only)}
    given, found, used, loaded, rounded = manifest(chosen), {}, set(), {}, []
    if rename is None:  # The paths are known, so a mismatch need not wait for any reading.
        offered = {path: array for path, array in stored.items() if is_chosen(path, only)}
        known = {path: _describe(x, chosen.get(path), cast) for path, x in offered.items()}
        require_same_arrays(origin, known, given, advice)
    for name, path, array in _renamed(stored, rename):
        if not is_chosen(path, only):
            continue
        used.add(name)
        found[path] = _describe(array, chosen.get(path), cast)
        if found[path] == given.get(path):
            leaf, value = chosen[path], array.read()
            if array.dtype != str(leaf.dtype):
                if _loses_precision(value.dtype, leaf.dtype):
                    rounded.append(path)
                value = _converted(value, leaf.dtype, f"{name!r} in {origin}")
            loaded[path] = place(value, leaf)
    require_same_arrays(origin, found, given, advice)
    left = [name for name in stored if name not in used]
    return Match(loaded, left, [path for path in wanted if path not in loaded], rounded)


def is_chosen(path: str, only: Sequence[str] | None) -> bool:
    return only is None or any(trees.covers(path, pattern) for pattern in only)


def _renamed(
    stored: Mapping[str, LazyArray], rename: Rename | None
) -> Iterator[tuple[str, str, LazyArray]]:
    """Yields the stored name, the path and the value of each array that `rename` does not drop."""
    names: dict[str, str] = {}
    for name, array in stored.items():
        for path, value in (
            {name: array} if rename is None else _call(rename, name, array)
        ).items():
            if names.setdefault(path, name) != name:
                raise InputError(
                    f"rename gives both {names[path]!r} and {name!r} the path {path!r}. "
                    "Return None for one of them, or another path."
                )
            yield name, path, value


def _call(rename: Rename, name: str, array: LazyArray) -> dict[str, LazyArray]:
    value = array.read()
    try:
        result = rename(name, value)
    except EqtrainError:
        raise
    except Exception as error:
        raise InputError(
            f"rename failed on {name!r}, which is {trees.describe(array)}: {error!r}. "
            "To leave an array out, return None for it."
        ) from error
    pairs = [] if result is None else result.items() if isinstance(result, Mapping) else [result]
    for pair in pairs:
        is_pair = isinstance(pair, tuple) and len(pair) == 2
        if not (is_pair and isinstance(pair[0], str) and trees.is_array(pair[1])):
            raise InputError(
                f"For {name!r}, rename returned a {type(result).__name__} that is not "
                "(path, array), a dict from paths to arrays, or None."
            )
    # A random key is read as its bits, and is still a key if those come back untouched.
    untouched = array._replace(read=lambda: value)
    return {path: untouched if new is value else LazyArray.of(new) for path, new in pairs}


def _describe(array: LazyArray, leaf: Any, cast: bool) -> str:
    """The description that `array` has once it is converted for `leaf`, if it can be."""
    if cast and leaf is not None and array.shape == leaf.shape:
        kind = _kind(array.dtype)
        if kind is not None and kind == _kind(str(leaf.dtype)):
            return trees.describe(leaf)
    return trees.describe(array)


def _kind(dtype: str) -> str | None:
    """What a type such as `bfloat16` or `uint8` holds, or `None` if it is never converted."""
    return next((kind for kind in ("float", "int", "complex") if kind in dtype), None)


def _loses_precision(old: Any, new: Any) -> bool:
    if jnp.issubdtype(old, jnp.integer):
        return False
    return jnp.finfo(new).nmant < jnp.finfo(old).nmant or jnp.finfo(new).nexp < jnp.finfo(old).nexp


def _converted(value: np.ndarray, dtype: Any, origin: str) -> np.ndarray:
    """`value` in another type of its kind. Rounding is accepted, but overflow is not."""
    with np.errstate(over="ignore", invalid="ignore"):
        new = value.astype(dtype)
        if jnp.issubdtype(dtype, jnp.integer):
            fits = np.array_equal(new, value)
        else:
            fits = np.array_equal(np.isfinite(new), np.isfinite(value))
    if not fits:
        raise InputError(f"{origin} has values too large for {dtype}. Load it as {value.dtype}.")
    return new
