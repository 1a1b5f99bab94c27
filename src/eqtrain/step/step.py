"""`make_step`: a training step, compiled for a layout."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import numpy as np
import optax
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.ops.compiler import Jitted
from eqtrain.sharding.layout import Layout, data_parallel
from eqtrain.sharding.placement import outside_any_mesh, place
from eqtrain.step.ensemble import Ensemble
from eqtrain.step.flattening import Flattening
from eqtrain.step.given_state import NumberConverter, has_numbers, require_undonated
from eqtrain.step.latest import LatestState
from eqtrain.step.loss import Loss
from eqtrain.step.loss_scale import LossScale, as_loss_scale
from eqtrain.step.optimizer import Optimizer
from eqtrain.step.precision import Precision
from eqtrain.step.program import Arrays, Program
from eqtrain.step.recompile import RecompileWatch
from eqtrain.step.rounding import check_storage
from eqtrain.step.state import TrainState
from eqtrain.step.transition import Transition
from eqtrain.step.update import Update

_SMALL_STATE = 10_000_000
"""So many numbers are drawn in less time than it takes to optimise the program that draws them."""


class _HasNumbers(Exception):
    """No program is made for a state with Python numbers, since each value would need its own."""


class Step:
    """A pure function from a state and a batch to the next state and its metrics.

    `make_step`, `alternate` and `ensemble` make one. Its `init` or `init_from` makes the first
    state. A step is compiled already, so it needs no `jit`.

    Attributes:
        donate: Whether it may reuse the memory of the state that it gets.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> after, metrics = step(state, jnp.linspace(-1, 1, 8))
    >>> int(state.step), int(after.step)  # The old state stays valid.
    (0, 1)

    See also: `et.make_step`, `et.TrainState`, `et.train`, `et.fit`.
    """

    def __init__(self, transition: Transition, *, donate: bool, lengths: Collection[int]) -> None:
        self._transition = transition
        self.donate = donate
        self._watch = RecompileWatch(lengths)
        self._convert_numbers = NumberConverter(transition)
        self._latest = LatestState()
        self._program = functools.lru_cache(maxsize=16)(self._new_program)

    @property
    def layout(self) -> Layout:
        """The layout that says where the state's and the batch's arrays live."""
        return self._transition.layout

    @typechecked
    def init(self, model: PyTree, *, key: PRNGKeyArray, model_state: PyTree = None) -> TrainState:
        """The state before the first step, on the devices. It holds a copy of `model`.

        With a `model_state`, the loss is called as `loss_fn(model, batch, key, model_state)`.
        On virtual devices, which hold no arrays, the state has only shapes.
        """
        if isinstance(model, tuple) and trees.find(model, eqx.nn.State):
            raise InputError(
                "`init` got a model and its layer state as one tuple. "
                "Call it as init(model, key=key, model_state=model_state)."
            )

        def create(model: PyTree, model_state: PyTree, key: PRNGKeyArray) -> TrainState:
            return self._transition.create(lambda _: (model, model_state), key)

        if self.layout.is_virtual:
            return self._outline(create, model, model_state, key)
        arrays, skeleton = trees.split((model, model_state, key))
        with outside_any_mesh():
            shardings = self.layout.shardings(model)
            shardings += [self.layout.replicated] * (len(arrays) - len(shardings))
            arrays = list(map(place, arrays, shardings))
        return self._create(lambda arrays: create(*skeleton.fill(arrays)), arrays)

    @typechecked
    def init_from(self, build: Callable[..., PyTree], *, key: PRNGKeyArray) -> TrainState:
        """Like `init(build(key), key=key)`, but no device ever holds the whole model.

        `build` runs under `jit`. It returns a model, or a model and its `eqx.nn.State`.
        """

        def build_pair(key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
            built = build(key)
            stateful = isinstance(built, tuple) and trees.is_layer_state(built[-1])
            return built if stateful else (built, None)

        create = functools.partial(self._transition.create, build_pair)
        if self.layout.is_virtual:
            return self._outline(create, key)
        with outside_any_mesh():
            return self._create(create, place(key, self.layout.replicated))

    @typechecked
    def adopt(self, state: TrainState) -> TrainState:
        """Converts another step's state, to go on with a new optimiser or more trainable arrays.

        The model, the layer state, the key and the counters are kept. An array of the optimiser's
        state, of the EMA or of a dynamic loss scale is kept if this step has one with the same path
        and shape. The others start afresh, and injected hyperparameters take this step's values.
        `state` stays valid. `fit` calls this at the start of a `Phase`.

        >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
        ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
        >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.adam(0.1), freeze=["weight"])
        >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
        >>> state, _ = step(state, jnp.linspace(-1, 1, 8))
        >>> adam = et.make_step(loss_fn, optax.adam(0.1)).adopt(state).opt_state[0]
        >>> bool(adam.mu.bias.any()), bool(adam.mu.weight.any())  # Only the bias has momentum yet.
        (True, False)
        """
        return self._derive(self._transition.adopt, state)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        """Takes one step. `state` stays valid, unless the step was made with `donate=True`."""
        if isinstance(state, TrainState) and isinstance(state.key, Tracer):
            # The caller's `jit` drops the arguments that nothing reads. So if the EMA's frozen
            # arrays are read from the model, it can donate the state without donating them twice.
            state = with_shared_ema(self, state)
        known = self._latest.recall(state)
        program, arrays = known or program_for(self, state)
        arrays, metrics = program.step(arrays, batch, donate=self.donate, is_placed=bool(known))
        state = program.unflatten(arrays)
        self._latest.remember(state, program, arrays)
        return state, metrics

    def gradients(self, state: TrainState, batch: Batch) -> PyTree:
        """The unscaled gradient that the optimiser would get, with `None` for frozen leaves.

        For a differentially private optimiser, it has a row for each example.
        Under `alternate`, a tuple of them. Nothing is updated or donated.
        """
        program, arrays = program_for(self, accepted(self, state))
        return program.gradients(arrays, batch)

    def lower(self, state: TrainState, batch: Batch) -> jax.stages.Lowered:
        """The step as JAX lowers it, to look at its collectives, its cost or its memory."""
        program, arrays = program_for(self, accepted(self, state))
        return program.lower(arrays, batch, donate=self.donate)

    def _new_program(
        self, skeleton: trees.Skeleton, shapes: tuple[tuple[int, ...], ...], dtypes: Any = None
    ) -> Program:
        """Given `dtypes`, the program is for states whose EMA shares the frozen arrays."""
        outline = skeleton.fill(map(jax.ShapeDtypeStruct, shapes, dtypes or ["f4"] * len(shapes)))
        if not isinstance(outline, TrainState):
            raise InputError(
                f"Expected a TrainState, not a {type(outline).__name__}. "
                "Make one with step.init(model, key=key)."
            )
        self._require_members(outline)
        if has_numbers(outline):
            raise _HasNumbers
        flattening = (
            Flattening.sharing(self._transition, outline) if dtypes else Flattening(skeleton)
        )
        shardings = flattening.select(self.layout.shardings(outline))
        return Program(self._transition, flattening, shardings, self._watch)

    def _require_members(self, state: TrainState) -> None:
        own = (self._transition.size,) if isinstance(self._transition, Ensemble) else ()
        if state.key.shape != own:
            step, given = (f"{x[0]} members" if x else "one model" for x in (own, state.key.shape))
            raise InputError(
                f"The step trains {step}, but the state has {given}. Make the state with this "
                "step's `init_from`, or take one member with eqtrain.member(state, i)."
            )

    def _derive(self, derive: Callable[[TrainState], TrainState], state: TrainState) -> TrainState:
        """Runs `derive` on a state of any step, wherever that lives, to make one of this step."""
        state = accepted(self, state)
        arrays, skeleton = trees.split(state)
        if self.layout.is_virtual or isinstance(state.step, jax.ShapeDtypeStruct):
            return self._outline(derive, state)
        with outside_any_mesh():
            arrays = list(map(place, arrays, self.layout.shardings(state)))
        return self._create(lambda arrays: derive(skeleton.fill(arrays)), arrays)

    def _outline(self, create: Callable[..., TrainState], *arguments: Any) -> TrainState:
        """The state with only the shapes of its arrays."""
        with outside_any_mesh():
            return with_shared_ema(self, eqx.filter_eval_shape(create, *arguments))

    def _create(self, create: Callable[[Any], TrainState], argument: Any) -> TrainState:
        """Runs `create(argument)` under `jit`, so that each array is made where it will live."""
        self._watch.reset()
        with outside_any_mesh():
            outline = self._outline(create, argument)
            flattening = Flattening.sharing(self._transition, outline)
            flat = Jitted(
                lambda argument: flattening.flatten(create(argument)),
                self.layout.platform,
                is_brief=sum(x.size for x in flattening.flatten(outline)) <= _SMALL_STATE,
                out_shardings=flattening.select(self.layout.shardings(outline)),
            )
            state = flattening.unflatten(flat(argument))
            check_storage(self._transition, state)
        return state


def program_for(step: Step, state: TrainState) -> tuple[Program, Arrays]:
    """The step's `Program` for states like this one, and the state's arrays as a flat list."""
    arrays, skeleton = trees.split(state)
    shapes = tuple([array.shape for array in arrays])
    has_ema = getattr(state, "ema_model", None) is not None
    try:
        if has_ema and len(set(map(id, arrays))) < len(arrays):
            program = step._program(skeleton, shapes, tuple([array.dtype for array in arrays]))
            if program.flattening.is_exact_for(arrays):
                return program, program.flattening.select(arrays)
        return step._program(skeleton, shapes), arrays
    except _HasNumbers:
        pass
    return program_for(step, step._convert_numbers(state))


def accepted(step: Step, state: TrainState) -> TrainState:
    """A user's state, with arrays for any Python numbers. Refuses one that was donated."""
    require_undonated(state)
    if not isinstance(state, TrainState):
        return state  # `program_for` says what is wrong with it.
    step._require_members(state)
    return step._convert_numbers(state)


def with_shared_ema(step: Step, state: TrainState) -> TrainState:
    """`state`, whose EMA now has the model's own arrays wherever `step` averages nothing."""
    flattening = Flattening.sharing(step._transition, state)
    return flattening.unflatten(flattening.flatten(state))


def restart(step: Step, state: TrainState) -> TrainState:
    """A first state of `step`, with the model, the layer state and the key of `state`."""
    return step._derive(step._transition.restart, state)


def place_batch_for(step: Step, batch: Batch) -> Batch:
    """Splits a global batch over the step's devices, or refuses one of an unsuitable size."""
    return step._transition.place_batch(batch)


def require_batch_size(step: Step, size: int) -> None:
    """Refuses a batch size that the step cannot split, before there is a state to compile for."""
    step._transition.require_batch_size(size)


@typechecked
def make_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    *,
    trainable: PyTree = eqx.is_inexact_array,
    layout: Layout | None = None,
    accumulate: int = 1,
    precision: Precision | DTypeLike = "f32",
    loss_scale: LossScale | float | str | None = None,
    ema: float | Callable[..., Any] | None = None,
    skip_nonfinite: bool = True,
    donate: bool = False,
    freeze: Sequence[str] = (),
    per_layer_norms: bool = False,
    lengths: Collection[int | np.integer] | np.ndarray = (),
) -> Step:
    """Makes a training step whose result depends on neither `layout` nor `accumulate`.

    Start here. You write the loss for a whole batch, as if there were one device. The step adds
    compilation, sharding, gradient accumulation and mixed precision. Call it in a loop of your own,
    or give it to `train` or `fit`.

    Args:
        loss_fn: `loss_fn(model, batch, key)` sees the global batch, and returns `loss` or
            `(loss, metrics)`: scalar means over the batch, `Mean`s or (for metrics) `Sum`s.
            With layer state, `loss_fn(model, batch, key, model_state)` returns
            `(loss, metrics, model_state)`. A keyword-only `context` receives a `Context`.
        optimizer: An Optax optimiser. It gets the gradient and the parameters. If it asks for them,
            it also gets the loss as `value`, a function that computes the loss again, or each
            example's own gradient.
        trainable: An Equinox filter spec, or patterns over paths, such as `["head"]`. Other leaves
            get no gradient, optimiser state or weight decay.
        layout: Where the arrays live. By default, data parallel on all devices.
        accumulate: The number of microbatches into which each batch is split. Their gradients are
            added up, so the activations of only one are in memory at a time.
        precision: `"f32"`, `"bf16"`, `"f16"`, a policy like `"p=f32,c=f16,o=f32"`, or a
            `Precision`.
        loss_scale: `"none"`, `"static"`, `"dynamic"`, a static factor, or a `LossScale`.
            By default dynamic for float16, and otherwise none.
        ema: The decay of a moving average of the weights, such as 0.999. It may also be a function
            of the number of updates so far.
        skip_nonfinite: Whether a step is skipped if its loss, a gradient or any updated array is
            not finite. A skipped step leaves the model, the layer state, the optimiser state and
            the EMA as they were.
        donate: Whether the step, `train` and `fit` may reuse the memory of the state they get.
        freeze: Patterns over paths, such as `"encoder"`, to take out of `trainable`.
        per_layer_norms: Whether to report `grad_norm/LAYER` and `weight_norm/LAYER`.
        lengths: The sizes that a batch's later axes may take, such as the lengths to which
            sequences are padded. The step compiles once for each, without a warning.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> for _ in range(50):
    ...     state, metrics = step(state, jnp.linspace(-1, 1, 8))
    >>> round(state.model.weight.item(), 2), sorted(metrics)
    (3.0, ['grad_norm', 'loss', 'skipped'])

    See also: `et.Step`, `et.train`, `et.fit`, `et.per_example`.
    """
    require_at_least(1, accumulate=accumulate)
    if ema is not None and not callable(ema) and not 0 <= ema < 1:
        raise InputError(f"ema is a decay in [0, 1), such as 0.999, but is {ema}.")
    policy = Precision.parse(precision)
    scaling = as_loss_scale(loss_scale, policy)
    if scaling is not None and scaling.period is not None and not skip_nonfinite:
        raise InputError(
            "A dynamic loss scale overflows on purpose, so it needs skip_nonfinite=True. "
            'Otherwise choose loss_scale="static" or "none".'
        )
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    leaves = jax.tree.leaves(trainable)
    if not leaves:
        raise InputError("`trainable` is empty, so nothing would learn. Name what to train.")
    patterns = tuple(leaves) if all(isinstance(leaf, str) for leaf in leaves) else ()
    update = Update(
        loss=Loss(loss_fn, policy),
        optimizer=Optimizer(optax.with_extra_args_support(optimizer)),
        trainable=eqx.is_inexact_array if patterns else trainable,
        trainable_patterns=patterns,
        freeze=tuple(jax.tree.leaves(freeze)),
        accumulate=accumulate,
        loss_scale=scaling,
        ema=ema,
        skip_nonfinite=skip_nonfinite,
        per_layer_norms=per_layer_norms,
    )
    return Step(
        Transition({"": update}, layout or data_parallel(), ("",)),
        donate=donate,
        lengths=set(map(int, lengths)),
    )


def step_without_loss() -> Step:
    """A step that serves only to evaluate and to predict, with any model."""

    def no_loss(*_: Any) -> NoReturn:
        raise InputError("This step has no loss. Give `evaluate` a function, or use `make_step`.")

    usual = make_step(no_loss, optax.identity())._transition
    update = dataclasses.replace(usual.first, is_for_inference=True)
    return Step(dataclasses.replace(usual, updates={"": update}), donate=False, lengths=())
