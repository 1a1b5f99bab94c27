"""Everything that changes during training, as one immutable pytree."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain.sharding.layout import HoldsModel
from eqtrain.step.optimizer_weights import with_optimizers_weights

T = TypeVar("T")

_FLAT = "_flat"


class Latecomers(eqx.Module):
    """Weights that joined an optimiser later. For them, its counts start when they did."""

    counts: dict[str, Int[Array, ""]]
    """The value that each had then, by its path in the optimiser's state."""
    paths: tuple[str, ...] = eqx.field(static=True)

    def rewound(self, opt_state: PyTree, prefix: str) -> PyTree:
        """`opt_state`, which lies at `prefix` in the whole one, with these weights' counts."""

        def since(path: str, array: Array) -> Array:
            start = self.counts.get(trees.join(prefix, path))
            return array if start is None else array - start

        return trees.map_named(since, opt_state)


class TrainState(eqx.Module, HoldsModel):
    """The state of a training run. `Step.init` makes the first, and each step returns the next.

    In the state of an `ensemble`, every array but `step` has a leading axis of members.

    See also: `et.Step`, `et.load_state`, `et.member`.
    """

    step: Int[Array, ""]
    """The batches taken so far, skipped ones included."""
    model: PyTree
    """The model as it is being trained."""
    model_state: PyTree
    """The state of layers such as BatchNorm, or `None`."""
    opt_state: PyTree
    """The optimiser's state; under `alternate`, a tuple of them."""
    ema_model: PyTree
    """The model with averaged weights, or `None`."""
    ema_state: PyTree
    """The layer state for `ema_model`, averaged in the same way, or `None`."""
    loss_scale: PyTree
    """The loss scale, whose `value` is the factor, or `None`; under `alternate`, a tuple."""
    key: PRNGKeyArray
    """The key of the whole run, derived from that of `init`. A step's is `fold_in(key, step)`."""
    skipped: Int[Array, ""]
    """The steps that updated nothing, because they were non-finite or their count was 0."""
    nonfinite: Int[Array, ""]
    """How many steps have been non-finite."""
    nonfinite_streak: Int[Array, ""]
    """The latest non-finite steps in a row, not counting a dynamic loss scale's overflows."""
    members: int | None = eqx.field(static=True, default=None)
    """The size of the `ensemble`, or `None` for a single model."""
    latecomers: tuple[Latecomers, ...] = ()

    def __getattribute__(self, name: str) -> Any:
        """Builds a state from `unopened` at the first look at more than its `step`."""
        fields = object.__getattribute__(self, "__dict__")
        if name != "step" and (flat := fields.get(_FLAT)):
            program, arrays = flat
            fields.update(vars(program.unflatten(arrays)))
            fields.pop(_FLAT, None)
        return super().__getattribute__(name)

    def inference_model(self, *, ema: bool = True) -> PyTree:
        """The model to predict with, in inference mode.

        Its weights are the EMA, if there is one and `ema` is true. Otherwise they are the
        model's, unless the optimiser keeps better ones: the average of a schedule-free optimiser,
        the slow weights of lookahead, or those from before SAM's ascent.
        """
        if self.members:
            return map_members(lambda one: one.inference_model(ema=ema), self)
        if ema and self.ema_model is not None:
            model = typed_ema_model(self)
        else:
            model = with_optimizers_weights(self.model, self.opt_state)
        return eqx.nn.inference_mode(model)

    def inference_state(self, *, ema: bool = True) -> PyTree:
        """The layer state for `inference_model`. With the EMA, its statistics are averaged too."""
        if ema and self.ema_state is not None:
            return jax.tree.map(_typed_like, self.ema_state, self.model_state)
        return self.model_state


def unopened(program: Any, arrays: list[Array]) -> TrainState:
    """`program.unflatten(arrays)`, which is put off, since a loop often only hands a state back.

    Building a deep model's modules and flattening them again can take longer than its step.
    """
    state = object.__new__(TrainState)
    vars(state).update({"step": arrays[0], _FLAT: (program, arrays)})
    return state


def still_flat(state: Any) -> tuple[Any, list[Array]] | None:
    """The arguments of `unopened`, if nobody has looked inside, and so cannot have changed it."""
    is_state = type(state) is TrainState
    return object.__getattribute__(state, "__dict__").get(_FLAT) if is_state else None


KEY_MASK = 0x9E3779B9
"""Its bits are flipped in each word of the user's key."""


def run_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """The key of a run, from which neither `split` nor `fold_in` gives what it gives from `key`.

    JAX's `fold_in(key, n)` equals `split(key)[n]`, and models are built from the latter.
    """
    key = key if trees.is_key(key) else jax.random.wrap_key_data(key)
    return trees.from_bits(trees.to_bits(key) ^ jnp.uint32(KEY_MASK), like=key)


def first_state(model: PyTree, key: PRNGKeyArray, **parts: PyTree) -> TrainState:
    """The state before any step. The parts that are not given are `None`."""
    names = "model_state", "opt_state", "ema_model", "ema_state", "loss_scale"
    counters = dict.fromkeys(("step", "skipped", "nonfinite", "nonfinite_streak"), jnp.int32(0))
    fields: dict[str, Any] = dict.fromkeys(names) | parts | counters
    return trees.map_arrays(strongly_typed, TrainState(model=model, key=key, **fields))


def member(state: TrainState, index: int) -> TrainState:
    """Takes one member out of the state of an `ensemble`.

    Use it to evaluate, save or go on training the winner of a sweep. The result is a state for the
    step that the ensemble was made from.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.ensemble(et.make_step(loss_fn, optax.sgd(0.5)), 2)
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> state.model.weight.shape, et.member(state, 1).model.weight.shape
    ((2, 1, 1), (1, 1))

    See also: `et.ensemble`.
    """
    if not isinstance(state, TrainState):
        raise InputError(
            f"`member` takes the whole state of an `ensemble`, not a {type(state).__name__}. "
            "For a member's model, use member(state, i).inference_model()."
        )
    size = state.members
    if size is None:
        raise InputError("This state has no members. `member` takes the state of an `ensemble`.")
    if not -size <= operator.index(index) < size:
        raise InputError(f"There is no member {index}. Choose one from 0 to {size - 1}.")
    members = dataclasses.replace(state, step=None, members=None)
    return dataclasses.replace(trees.map_arrays(lambda x: x[index], members), step=state.step)


def map_members(fn: Callable[[TrainState], T], state: TrainState) -> T:
    """`fn` of each member of an ensemble's state, stacked."""

    def of_member(one: TrainState) -> T:
        return fn(dataclasses.replace(one, step=state.step))

    return map_keyed(of_member, dataclasses.replace(state, step=None, members=None), state.key)


def map_keyed(fn: Callable[[PyTree], T], rows: PyTree, key: PRNGKeyArray) -> T:
    """`fn` of each row, stacked, where `fn` draws from keys of this kind."""
    if trees.is_mappable(key):
        return eqx.filter_vmap(fn)(rows)
    return jax.lax.map(lambda x: trees.Packed.of(fn(x.unpack())), trees.Packed.of(rows)).unpack()


def typed_ema_model(state: TrainState) -> PyTree:
    """The EMA in the types of the model, or `None` if there is none."""
    if state.ema_model is None:
        return None
    return jax.tree.map(_typed_like, state.ema_model, state.model)


def strongly_typed(array: Any) -> Array:
    """Drops a weak type, as of `jnp.array(1.0)`. A step would drop it too, and then recompile."""
    return array if trees.is_key(array) else jnp.asarray(array, dtype=array.dtype)


def _typed_like(average: Any, weight: Any) -> Any:
    return average.astype(weight.dtype) if trees.is_float(weight) else weight
