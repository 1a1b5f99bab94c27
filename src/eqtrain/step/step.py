"""`make_step`: a training step, compiled for a layout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout, data_parallel
from eqtrain.sharding.placement import outside_any_mesh, place
from eqtrain.step.loss import Loss
from eqtrain.step.loss_scale import LossScale, as_loss_scale
from eqtrain.step.precision import Precision
from eqtrain.step.program import Arrays, Program
from eqtrain.step.recompile import RecompileWatch
from eqtrain.step.state import TrainState
from eqtrain.step.transition import Transition
from eqtrain.step.update import Update


class Step:
    """A pure function from a state and a batch to the next state and its metrics.

    `make_step` and `alternate` make one.

    Attributes:
        donate: Whether it may reuse the memory of the state that it gets.
    """

    def __init__(self, transition: Transition, *, donate: bool) -> None:
        self._transition = transition
        self.donate = donate
        self._watch = RecompileWatch()
        self._program = functools.lru_cache(maxsize=16)(self._new_program)

    @property
    def layout(self) -> Layout:
        """Where its arrays live."""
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
        if self.layout.is_virtual:
            return self._outline(self._transition.initial_state, model, model_state, key)
        arrays, skeleton = trees.split((model, model_state, key))
        with outside_any_mesh():
            shardings = self.layout.shardings(model)
            shardings += [self.layout.replicated] * (len(arrays) - len(shardings))
            arrays = list(map(place, arrays, shardings))
        return self._create(
            lambda arrays: self._transition.initial_state(*skeleton.fill(arrays)), arrays
        )

    @typechecked
    def init_from(self, build: Callable[..., PyTree], *, key: PRNGKeyArray) -> TrainState:
        """Like `init(build(key), key=key)`, but no device ever holds the whole model.

        `build` runs under `jit`. It returns a model, or a model and its `eqx.nn.State`.
        """

        def create(key: PRNGKeyArray) -> TrainState:
            built = build(key)
            stateful = isinstance(built, tuple) and trees.is_layer_state(built[-1])
            model, model_state = built if stateful else (built, None)
            return self._transition.initial_state(model, model_state, key)

        if self.layout.is_virtual:
            return self._outline(create, key)
        with outside_any_mesh():
            return self._create(create, place(key, self.layout.replicated))

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        """Takes one step. `state` stays valid, unless the step was made with `donate=True`."""
        program, arrays = program_for(self, state)
        arrays, metrics = program.step(arrays, batch, donate=self.donate)
        return program.unflatten(arrays), metrics

    def gradients(self, state: TrainState, batch: Batch) -> PyTree:
        """The unscaled gradient that the optimiser would get, with `None` for frozen leaves.

        Under `alternate`, a tuple of them. Nothing is updated or donated.
        """
        program, arrays = program_for(self, state)
        return program.gradients(arrays, batch)

    def lower(self, state: TrainState, batch: Batch) -> jax.stages.Lowered:
        """The step as JAX lowers it, to look at its collectives, its cost or its memory."""
        program, arrays = program_for(self, state)
        return program.lower(arrays, batch, donate=self.donate)

    def _new_program(
        self, skeleton: trees.Skeleton, shapes: tuple[tuple[int, ...], ...]
    ) -> Program:
        outline = skeleton.fill(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
        if not isinstance(outline, TrainState):
            raise InputError(
                f"Expected a TrainState, not a {type(outline).__name__}. "
                "Make one with step.init(model, key=key)."
            )
        return Program(self._transition, skeleton, self.layout.shardings(outline), self._watch)

    def _outline(self, create: Callable[..., TrainState], *arguments: Any) -> TrainState:
        """The state with only the shapes of its arrays."""
        with outside_any_mesh():
            return eqx.filter_eval_shape(create, *arguments)

    def _create(self, create: Callable[[Any], TrainState], argument: Any) -> TrainState:
        """Runs `create(argument)` under `jit`, so that each array is made where it will live."""
        self._watch.reset()
        with outside_any_mesh():
            outline = self._outline(create, argument)
            flat = jax.jit(
                lambda argument: trees.split(create(argument))[0],
                out_shardings=self.layout.shardings(outline),
            )
            return trees.split(outline)[1].fill(flat(argument))


def program_for(step: Step, state: TrainState) -> tuple[Program, Arrays]:
    """The step's `Program` for states like this one, and the state's arrays as a flat list."""
    arrays, skeleton = trees.split(state)
    return step._program(skeleton, tuple([array.shape for array in arrays])), arrays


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
) -> Step:
    """Makes a training step whose result depends on neither `layout` nor `accumulate`.

    Args:
        loss_fn: `loss_fn(model, batch, key)` sees the global batch, and returns `loss` or
            `(loss, metrics)`: scalar means over the batch, `Mean`s or (for metrics) `Sum`s.
            With layer state, `loss_fn(model, batch, key, model_state)` returns
            `(loss, metrics, model_state)`. A keyword-only `context` receives a `Context`.
        optimizer: An Optax optimiser. It gets the parameters, and the loss as `value`.
        trainable: An Equinox filter spec, or patterns over paths, such as `["head"]`. Other leaves
            get no gradient, optimiser state or weight decay.
        layout: Where the arrays live. By default, data parallel on all devices.
        accumulate: Runs the batch as so many microbatches, with the memory of one.
        precision: `"f32"`, `"bf16"`, `"f16"`, a policy like `"p=f32,c=f16,o=f32"`, or a
            `Precision`.
        loss_scale: `"none"`, `"static"`, `"dynamic"`, a static factor, or a `LossScale`.
            By default dynamic for float16, and otherwise none.
        ema: The decay of an average of the weights, or a schedule over applied updates.
        skip_nonfinite: Whether a step leaves the model, the layer state, the optimiser state and
            the EMA unchanged if its loss, a gradient or any new value of those is not finite.
        donate: Whether the step, `train` and `fit` may reuse the memory of the state they get.
        freeze: Patterns over paths, such as `"encoder"`, to take out of `trainable`.
        per_layer_norms: Whether to report `grad_norm/LAYER` and `weight_norm/LAYER`.

    >>> def loss_fn(model, batch, key):
    ...     return ((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2).mean()
    >>> step = make_step(loss_fn, optax.sgd(0.1))
    >>> key = jax.random.key(0)
    >>> state = step.init(eqx.nn.Linear(3, "scalar", key=key), key=key)
    >>> state, metrics = step(state, {"x": jnp.ones((8, 3)), "y": jnp.zeros(8)})
    >>> int(state.step), sorted(metrics)
    (1, ['grad_norm', 'loss', 'skipped'])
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
        optimizer=optax.with_extra_args_support(optimizer),
        trainable=eqx.is_inexact_array if patterns else trainable,
        trainable_patterns=patterns,
        freeze=tuple(jax.tree.leaves(freeze)),
        accumulate=accumulate,
        loss_scale=scaling,
        ema=ema,
        skip_nonfinite=skip_nonfinite,
        per_layer_norms=per_layer_norms,
    )
    return Step(Transition({"": update}, layout or data_parallel()), donate=donate)


@typechecked
def alternate(*steps: Step, names: Sequence[str] | None = None) -> Step:
    """Joins steps into one that runs them in turn, on one model and one batch.

    Each keeps its own loss, `trainable`, optimiser state and other options, and gets the model
    as the previous step left it. If one is non-finite, all are skipped. A metric that several
    report is prefixed with its step's name (by default `a`, `b`, ...), as in `a/loss`. The metric
    `loss` is the sum of all losses.
    """
    updates = [update for step in steps for update in step._transition.updates.values()]
    names = names or [chr(ord("a") + turn) for turn in range(len(updates))]
    if len(steps) < 2 or len(set(names)) != len(updates):
        raise InputError("`alternate` needs two or more steps, and a different name for each.")
    if any(step.layout != steps[0].layout for step in steps):
        layouts = " and ".join(str(step.layout) for step in steps)
        raise InputError(f"Steps on one model need one layout, but have {layouts}.")
    transition = Transition(dict(zip(names, updates, strict=True)), steps[0].layout)
    return Step(transition, donate=all(step.donate for step in steps))
