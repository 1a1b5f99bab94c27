"""The state of callbacks, as checkpoints keep it."""

import collections
import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain.run.resume.codec import decode, encode, refuse
from eqtrain.step.state import TrainState

_METHODS = "state_dict", "load_state_dict"
_SCALARS = {bool, int, float, str}
_ADVICE = (
    "Keep it to numbers, text, arrays, models like the run's own, and lists, tuples and dicts of "
    "them."
)


class CallbackStates:
    """Saves and loads those of `objects` that have `state_dict` and `load_state_dict`.

    `states` has one for each stage of the run. A callback may keep states or models like these.
    """

    def __init__(self, objects: Iterable[Any], states: Sequence[TrainState]) -> None:
        self._objects = list(objects)
        self._owners = _with_state(self._objects)
        self._before: tuple[int, dict[str, Any]] | None = None
        self._has_warned: set[str] = set()
        # A checkpoint holds no classes. So a module in a callback's state is stored by naming one
        # of the same structure that the resumed run will have too.
        nodes = {"model": states[0].model} | {f"state {n}": x for n, x in enumerate(states)}
        for name, owner in self._owners.items():
            nodes |= dict(_custom_nodes(owner.state_dict(), name))
        self._templates = {name: _template(node) for name, node in nodes.items()}

    def require_storable(self) -> None:
        """Refuses a state that a checkpoint could not hold, before any work depends on it."""
        for owner in self._objects:
            if len(missing := [x for x in _METHODS if not hasattr(owner, x)]) == 1:
                raise InputError(
                    f"The callback {type(owner).__name__} lacks {missing[0]}, so a resumed run "
                    "would not have its state. Add that method."
                )
        for name, owner in self._owners.items():
            try:
                self._encode(owner.state_dict(), [])
            except TypeError as error:
                raise InputError(f"The state of the callback {name} {error}. {_ADVICE}") from None

    def remember(self, step: int) -> None:
        """Call this before the callbacks of `step`. If one fails, a resumed run repeats all."""
        if self._before is None or self._before[0] != step:
            self._before = step, {k: _snapshot(x.state_dict()) for k, x in self._owners.items()}

    def save(self, *, before_step: int | None) -> tuple[dict[str, str | None], list[Array]]:
        """Each callback's state as JSON text, and the JAX arrays that the texts refer to.

        With `before_step`, the states are as they were before the callbacks of that step.
        """
        if self._before is not None and self._before[0] == before_step:
            states = self._before[1]
        else:
            states = {name: owner.state_dict() for name, owner in self._owners.items()}
        texts, arrays = {}, []
        for name, state in states.items():
            try:
                texts[name] = json.dumps(self._encode(state, arrays))
            except TypeError as error:
                texts[name] = None  # The model is still worth saving.
                if name not in self._has_warned:
                    self._has_warned.add(name)
                    warn(
                        f"The state of the callback {name} {error}, so the run cannot be "
                        f"resumed exactly from here. {_ADVICE}"
                    )
        return texts, arrays

    def load(
        self, texts: Mapping[str, str | None], arrays: Sequence[Array], *, accept: bool
    ) -> None:
        """Undoes `save`. It refuses to go on without some state, unless the user accepts that."""
        for name, text in () if accept else texts.items():
            if name not in self._owners:
                raise InputError(
                    f"The run was saved with the callback {name}. Give it to `fit` again, or drop "
                    "its state with accept_changes (--accept-changes)."
                )
            if text is None:
                raise InputError(
                    f"The checkpoint lacks the state of the callback {name}, which could not be "
                    "stored. To let it start afresh, set accept_changes (--accept-changes)."
                )

        def restore(mapping: dict[str, Any]) -> Any:
            match mapping:
                case {"__jax__": [number, None]}:
                    return arrays[number]
                case {"__jax__": [number, algorithm]}:
                    return jax.random.wrap_key_data(arrays[number], impl=algorithm)
                case {"__empty__": [dtype, shape]}:
                    return jnp.zeros(shape, dtype)
                case {"__node__": [name, leaves]}:
                    return self._rebuild(name, leaves)
            return decode(mapping)

        for name, owner in self._owners.items():
            if (text := texts.get(name)) is not None:
                owner.load_state_dict(json.loads(text, object_hook=restore))
            else:
                warn(f"The checkpoint has no state for the callback {name}, which starts afresh.")

    def _encode(self, state: Any, arrays: list[Array]) -> Any:
        def other(value: Any) -> Any:
            if isinstance(value, jax.Array):
                if value.size == 0:
                    return {"__empty__": [value.dtype.name, value.shape]}
                arrays.append(trees.to_bits(value))
                algorithm = str(jax.random.key_impl(value)) if trees.is_key(value) else None
                return {"__jax__": [len(arrays) - 1, algorithm]}
            leaves, structure = jax.tree.flatten(value)
            for name, template in self._templates.items():
                if template.treedef == structure and not jax.tree_util.all_leaves([value]):
                    data = [x if _is_data(x) else None for x in leaves]
                    return {"__node__": [name, encode(data, other)]}
            return refuse(value)

        return encode(state, other)

    def _rebuild(self, name: str, leaves: list[Any]) -> PyTree:
        template = self._templates.get(name)
        if template is None or len(template.others) != len(leaves):
            raise InputError(
                f"The checkpoint holds a callback's state that was like {name}, which has changed "
                "since. Resume with the callback as it was, or choose a new run_dir."
            )
        pairs = zip(leaves, template.others, strict=True)
        return template.treedef.unflatten(own if leaf is None else leaf for leaf, own in pairs)


def _with_state(objects: Iterable[Any]) -> dict[str, Any]:
    """The objects with state, by the names of their classes, numbered if several share one."""
    owners, counts = {}, collections.Counter()
    for owner in {id(x): x for x in objects}.values():
        name = type(owner).__name__
        if all(hasattr(owner, method) for method in _METHODS):
            counts[name] += 1
            owners[name if counts[name] == 1 else f"{name} {counts[name]}"] = owner
    return owners


def _snapshot(value: Any) -> Any:
    """A copy that later changes to `value` do not reach. JAX's arrays need no copying."""
    if type(value) is tuple:
        return tuple(_snapshot(list(value)))
    if not isinstance(value, dict | list | collections.deque):
        return value.copy() if isinstance(value, set | np.ndarray) else value
    copied = copy.copy(value)
    if isinstance(value, dict) or not set(map(type, value)) <= _SCALARS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            copied[key] = _snapshot(item)
    return copied


def _custom_nodes(state: Any, path: str) -> Iterable[tuple[str, PyTree]]:
    """The modules and other pytrees of custom classes in a callback's state, by path."""
    if isinstance(state, Mapping) or type(state) in (list, tuple):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _custom_nodes(item, f"{path}.{key}")
    elif state is not None and not jax.tree_util.all_leaves([state]):
        yield path, state


def _template(node: PyTree) -> trees.Skeleton:
    """The structure of `node`, and those of its leaves that cannot be stored, such as functions."""
    leaves, structure = jax.tree.flatten(node)
    return trees.Skeleton(structure, tuple(None if _is_data(x) else x for x in leaves))


def _is_data(leaf: Any) -> bool:
    return trees.is_array(leaf) or type(leaf) in _SCALARS
