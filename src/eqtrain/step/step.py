"""`make_step`, and the `Step` that it returns.

A step has three layers. This file is what users call. `update.py` is the mathematics: a pure
function from a state and a batch to the next state. `compiled.py` has that under `jit`, with the
layout's shardings, for `compiler.py` to run. They meet in one frozen record, the `Definition`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout, default_layout
from eqtrain.sharding.placement import place_tree
from eqtrain.step.adoption import carry_over
from eqtrain.step.compiler import Compiler
from eqtrain.step.definition import Definition
from eqtrain.step.learner import Learner
from eqtrain.step.loss import Loss
from eqtrain.step.optimizer import Optimizer
from eqtrain.step.precision.loss_scale import LossScale, as_loss_scale
from eqtrain.step.precision.policy import Precision
from eqtrain.step.rows import Rows
from eqtrain.step.schedules import must_restart, schedule_count
from eqtrain.step.state import TrainState
from eqtrain.step.update import Update


class Step:
    """A pure function from a state and a batch to the next state and its metrics.

    `make_step`, `custom_step`, `alternate` and `ensemble` make one. Its `init` or `init_from` makes
    the first state. A step is compiled already, so it needs no `jit`.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> after, metrics = step(state, jnp.linspace(-1, 1, 8))
    >>> int(state.step), int(after.step)  # The old state stays valid.
    (0, 1)

    See also: `et.make_step`, `et.TrainState`, `et.train`, `et.fit`.
    """

    def __init__(self, definition: Definition) -> None:
        # These two are for the rest of eqtrain, and not for users.
        self.definition = definition
        self.compiler = Compiler(definition)

    @property
    def layout(self) -> Layout:
        """The layout that says where the state's and the batch's arrays live."""
        return self.definition.layout

    @property
    def donate(self) -> bool:
        """Whether it may reuse the memory of the state that it gets."""
        return self.definition.donate

    @typechecked
    def init(self, model: PyTree, *, key: PRNGKeyArray, model_state: PyTree = None) -> TrainState:
        """The state before the first step, on the devices. It holds a copy of `model`.

        With a `model_state`, the loss is called as `loss_fn(model, batch, key, model_state)`.
        On virtual devices, which hold no arrays, the state has only shapes.
        """
        if (
            self.definition.learners
            and isinstance(model, tuple)
            and trees.find(model, eqx.nn.State)
        ):
            raise InputError(
                "`init` got a model and its layer state as one tuple. "
                "Call it as init(model, key=key, model_state=model_state)."
            )

        def create(model: PyTree, model_state: PyTree, key: PRNGKeyArray) -> TrainState:
            return self.definition.init(lambda _: (model, model_state), key)

        model = place_tree(model, self.layout)
        model_state, key = place_tree((model_state, key), self.layout, replicate=True)
        return self.compiler.create(
            self.layout.keeping_arrays_of(model), create, model, model_state, key
        )

    @typechecked
    def init_from(self, build: Callable[..., PyTree], *, key: PRNGKeyArray) -> TrainState:
        """Like `init(build(key), key=key)`, but no device ever holds the whole model.

        `build` runs under `jit`. It returns a model, or a model and its `eqx.nn.State`.
        """
        key = place_tree(key, self.layout, replicate=True)
        build, layout = self.compiler.prepare(build, key)

        def build_pair(key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
            built = build(key)
            return built if self.definition.is_model_and_state(built) else (built, None)

        return self.compiler.create(layout, self.definition.init, build_pair, key)

    @typechecked
    def adopt(self, state: TrainState, *, restart_schedule: bool | None = None) -> TrainState:
        """Converts another step's state, to go on with a new optimiser or more trainable arrays.

        The model, the layer state, the key and the counters are kept. An array of the optimiser's
        state, of the EMA or of a dynamic loss scale is kept if this step has one with the same path
        and shape. The others start afresh, and injected hyperparameters take this step's values.
        `state` stays valid. `fit` calls this at the start of a `Phase`.

        A schedule goes on from the old one's count, unless it is over by then and would train at
        the rate 0. `restart_schedule` decides that instead.

        >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
        ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
        >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.adam(0.1), freeze=["weight"])
        >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
        >>> state, _ = step(state, jnp.linspace(-1, 1, 8))
        >>> adam = et.make_step(loss_fn, optax.adam(0.1)).adopt(state).opt_state[0]
        >>> bool(adam.mu.bias.any()), bool(adam.mu.weight.any())  # Only the bias has momentum yet.
        (True, False)
        """
        if restart_schedule is None:
            count = schedule_count(self.compiler.accept(state))
            restart_schedule = bool(count) and must_restart(self.definition, state, count)
        adopted = functools.partial(carry_over, self.definition, restart_schedule=restart_schedule)
        return _derive(self, adopted, state)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        """Takes one step. `state` stays valid, unless the step was made with `donate=True`."""
        return self.compiler.step(state, batch)

    def gradients(self, state: TrainState, batch: Batch) -> PyTree:
        """The unscaled gradient that the optimiser would get, with `None` for frozen leaves.

        For a differentially private optimiser, it has a row for each example.
        Under `alternate`, a tuple of them. Nothing is updated or donated.
        """
        return self.compiler.gradients(state, batch)

    def lower(self, state: TrainState, batch: Batch) -> jax.stages.Lowered:
        """The step as JAX lowers it, to look at its collectives, its cost or its memory."""
        return self.compiler.lower(state, batch)


@typechecked
def make_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    *,
    trainable: PyTree = eqx.is_inexact_array,
    layout: Layout | None = None,
    accumulate: int = 1,
    exact: bool = True,
    precision: Precision | DTypeLike = "f32",
    loss_scale: LossScale | float | str | None = None,
    ema: float | Callable[..., Any] | None = None,
    skip_nonfinite: bool = True,
    donate: bool = False,
    freeze: Sequence[str] = (),
    per_layer_norms: bool = False,
    lengths: Collection[int | np.integer] | np.ndarray = (),
    shared: Sequence[str] = (),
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
        layout: Where the arrays live. By default, data parallel on the mesh that is set, or else on
            all devices.
        accumulate: The number of microbatches into which each batch is split. Their gradients are
            added up, so the activations of only one are in memory at a time.
        exact: Whether to refuse a loss that `accumulate` would change, such as one with BatchNorm.
            Without it, each microbatch is a batch of its own.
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
        shared: Patterns over the batch's paths, for leaves that have no row for each example, such
            as a time grid. They are never split, and `per_example` passes them whole.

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
    learner = Learner(
        loss=Loss(loss_fn, policy),
        optimizer=Optimizer(optax.with_extra_args_support(optimizer)),
        trainable=eqx.is_inexact_array if patterns else trainable,
        trainable_patterns=patterns,
        freeze=tuple(jax.tree.leaves(freeze)),
        accumulate=accumulate,
        exact=exact,
        loss_scale=scaling,
        ema=ema,
        skip_nonfinite=skip_nonfinite,
        per_layer_norms=per_layer_norms,
    )
    update = Update({"": learner}, ("",), Rows(tuple(jax.tree.leaves(shared))))
    layout, lengths = layout or default_layout(), frozenset(map(int, lengths))
    return Step(Definition.of(update, layout, donate=donate, lengths=lengths))


def step_without_loss(**options: Any) -> Step:
    """A step that serves only to evaluate and to predict, with any model."""

    def no_loss(*_: Any) -> NoReturn:
        raise InputError(
            "This step has no loss to evaluate. Give `evaluate` a function as `fn`, or `fit` one "
            "as `valid_fn`."
        )

    usual = make_step(no_loss, optax.identity(), **options).definition
    learner = dataclasses.replace(usual.learners[""], is_for_inference=True)
    update = Update({"": learner}, usual.order, usual.rows)
    return Step(Definition.of(update, usual.layout, donate=False, lengths=usual.lengths))


def restart(step: Step, state: TrainState) -> TrainState:
    """A first state of `step`, with the model, the layer state and the key of `state`."""
    return _derive(step, step.definition.restart, state)


def _derive(step: Step, derive: Callable[[TrainState], TrainState], old: TrainState) -> TrainState:
    """Runs `derive` on a state of any step, wherever that lives, to make one of `step`."""
    old = place_tree(step.compiler.accept(old), step.layout)
    return step.compiler.create(step.layout.keeping(old), derive, old)
