"""Calling any Optax optimiser with what it asks for.

Optax's protocol is `update(grads, state, params)`, but some optimisers need more: the loss, a
function that computes it again, each example's gradient, or a second copy of the weights. A chain
hides its parts' functions but not their states, so such optimisers are known by their states.
"""

import contextlib
import dataclasses
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree
from optax.contrib import SAMState

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.promotion import usual_promotion, widen

Objective: TypeAlias = Callable[[PyTree], tuple[Float[Array, ""], PyTree]]
"""From parameters to the loss of the step's batch, and its gradient as an optimiser takes it."""

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState

_FEW_KEYWORDS = (
    "This optimiser gets the keywords {}, since SAM and the line searches refuse any that another "
    "part of a chain needs. SAM and lookahead also pass none on to the optimisers inside them. Use "
    "such parts apart, and bind any keyword of your own with functools.partial."
)


class WithSlowWeights(NamedTuple):
    """The state of an optimiser that uses `optax.lookahead`. The model holds the fast weights.

    Checkpoints store these fields by name.
    """

    inner_state: optax.OptState
    slow: PyTree


class WithoutNones(NamedTuple):
    """The state of an optimiser, such as GaLore, that takes a filtered model's `None` for an array.

    Checkpoints store this field by name.
    """

    inner_state: optax.OptState


class Proposal(eqx.Module):
    """What an optimiser makes of one gradient."""

    updates: PyTree
    opt_state: PyTree
    ran_the_loss: bool = eqx.field(static=True)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A user's Optax optimiser, behind one interface."""

    transformation: optax.GradientTransformationExtraArgs

    def init(self, params: PyTree) -> PyTree:
        try:
            return self._init(params)
        except AttributeError as error:
            try:
                return WithoutNones(self._init(_without_nones(params)))
            except AttributeError:
                raise error from None

    def _init(self, params: PyTree) -> PyTree:
        with usual_promotion(), _without_lookahead_notice(), _explaining_callable_labels():
            state = self.transformation.init(params)
            if not trees.find(state, optax.LookaheadState):
                return state
            if hasattr(params, "fast"):  # Lookahead has taken this field for the fast weights.
                state = self.transformation.init(optax.LookaheadParams.init_synced(params))
        return WithSlowWeights(state, params)

    def update(
        self,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        *,
        value: Float[Array, ""],
        objective: Objective,
    ) -> Proposal:
        """One update. If the optimiser `takes_each_example`, `grads` has a row for each."""
        if isinstance(state, WithoutNones):
            return self._update_without_nones(grads, state, params, value, objective)
        ran_the_loss = False

        def run_the_loss(params: PyTree) -> tuple[Float[Array, ""], PyTree]:
            nonlocal ran_the_loss
            ran_the_loss = True
            return objective(params)

        if trees.find(state, _LINE_SEARCHES):
            # A search, and L-BFGS before it, keeps gradients in the types of the weights.
            grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), grads, params)
        value_fn = _differentiable(run_the_loss)
        offer = {
            "value": value,
            "grad": batch_gradient(grads, state),
            "value_fn": value_fn,
            "grad_fn": lambda params, _: run_the_loss(params)[1],
            "obj_fn": value_fn,
        }
        call = self._look_ahead if isinstance(state, WithSlowWeights) else self._call
        if takes_each_example(state):
            with _refusing(
                "differentially_private_aggregate turns the gradients of all examples into one, "
                "so it must get them all before anything else keeps or splits them. Put it first "
                "in an optax.chain, and wrappers such as MultiSteps or partition after it."
            ):
                result = call(grads, state, params, offer)
                _require_shapes(result, (params, state))
        else:
            result = call(grads, state, params, offer)
        return Proposal(*result, ran_the_loss)

    def sample(self, grads: PyTree, state: PyTree, params: PyTree, value: Array) -> Proposal:
        """An update without a batch, for a stand-in loss. `grads` is shaped like `params`."""

        def half_square(params: PyTree) -> tuple[Float[Array, ""], PyTree]:
            params = jax.tree.map(widen, params)
            return optax.tree.norm(params, squared=True) / 2, params

        if takes_each_example(state):
            grads = jax.tree.map(lambda grad: grad[None], grads)
        return self.update(grads, state, params, value=value, objective=half_square)

    def _update_without_nones(
        self, grads: PyTree, state: WithoutNones, params: PyTree, value: Array, objective: Objective
    ) -> Proposal:
        def with_nones(tree: PyTree) -> PyTree:
            return jax.tree.structure(params).unflatten(jax.tree.leaves(tree))

        inner = self.update(
            _without_nones(grads),
            state.inner_state,
            _without_nones(params),
            value=value,
            objective=lambda trial: _without_nones(objective(with_nones(trial))),
        )
        updates = with_nones(inner.updates)
        return Proposal(updates, WithoutNones(inner.opt_state), inner.ran_the_loss)

    def _look_ahead(
        self, grads: PyTree, state: WithSlowWeights, params: PyTree, offer: dict[str, Any]
    ) -> tuple[PyTree, WithSlowWeights]:
        with _refusing(
            "optax.lookahead updates a fast and a slow copy of all weights, which the "
            "transformations around it cannot handle. Move those inside it."
        ):
            pair = optax.LookaheadParams(fast=params, slow=state.slow)
            updates, inner_state = self._call(grads, state.inner_state, pair, offer)
            with usual_promotion():
                slow = optax.apply_updates(state.slow, updates.slow)
        return updates.fast, WithSlowWeights(inner_state, slow)

    def _call(
        self, grads: PyTree, state: PyTree, params: PyTree, offer: dict[str, Any]
    ) -> tuple[Any, PyTree]:
        update = self.transformation.update
        # By Optax's protocol, a transformation ignores the keywords that it has no use for. These
        # two refuse them instead.
        if trees.find(state, SAMState):
            names = ["grad_fn"]
        elif trees.find(state, _LINE_SEARCHES):
            names = ["value", "grad", "value_fn"]
        else:
            with usual_promotion():
                return update(grads, state, params, **_keywords_of(update, offer))
        with _refusing(_FEW_KEYWORDS.format(", ".join(names)), (TypeError,)), usual_promotion():
            return update(grads, state, params, **{name: offer[name] for name in names})


def _keywords_of(update: Callable[..., Any], offer: dict[str, Any]) -> dict[str, Any]:
    """All of `offer` if `update` takes any keywords, and otherwise those that it names."""
    signature = inspect.signature(update)
    takes_any = any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
    taken = {name: x for name, x in offer.items() if takes_any or name in signature.parameters}
    with _refusing(f"A step offers its optimiser only the keywords {', '.join(offer)}."):
        signature.bind("grads", "state", "params", **taken)
    return taken


def takes_each_example(opt_state: PyTree) -> bool:
    """Whether the optimiser with this state wants each example's own gradient."""
    return bool(trees.find(opt_state, optax.contrib.DifferentiallyPrivateAggregateState))


def batch_gradient(grads: PyTree, opt_state: PyTree) -> PyTree:
    """The gradient of the whole batch, from what the optimiser with this state takes."""
    return jax.tree.map(lambda x: x.mean(0), grads) if takes_each_example(opt_state) else grads


def without_search_records(tree: PyTree) -> PyTree:
    """`tree` without what a line search notes about the last point that it tried.

    That point may lie where the loss is not finite, and the search then stays where it is. No
    later step reads these notes, since each computes its own loss and gradient.
    """

    def is_search(node: Any) -> bool:
        return isinstance(node, _LINE_SEARCHES)

    return jax.tree.map(
        lambda node: node._replace(value=None, grad=None, info=None) if is_search(node) else node,
        tree,
        is_leaf=is_search,
    )


def _without_nones(tree: PyTree) -> PyTree:
    """`tree` with another empty node in the place of each `None`. The paths stay the same."""
    return jax.tree.map(lambda x: {} if x is None else x, tree, is_leaf=lambda x: x is None)


def _differentiable(objective: Objective) -> Callable[[PyTree], Float[Array, ""]]:
    """The loss as a function whose gradient is the step's own, accumulated and scaled like it."""

    @jax.custom_jvp
    def loss(params: PyTree) -> Float[Array, ""]:
        return objective(params)[0]

    @loss.defjvp
    def slope(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Array, Array]:
        value, grads = objective(*primals)
        pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(tangents), strict=True)
        terms = (
            jnp.sum(jnp.conj(grad) * tangent.astype(grad.dtype)).real for grad, tangent in pairs
        )
        return value, jnp.asarray(sum(term.astype(value.dtype) for term in terms))

    return loss


def _require_shapes(result: PyTree, expected: PyTree) -> None:
    for new, (path, old) in zip(jax.tree.leaves(result), trees.named_leaves(expected), strict=True):
        if jnp.shape(new) != jnp.shape(old):
            name = path.partition(".")[2] or "an array"
            raise ValueError(f"{name} would change its shape from {old.shape} to {new.shape}")


@contextlib.contextmanager
def _refusing(
    reason: str,
    symptoms: tuple[type[Exception], ...] = (AttributeError, IndexError, TypeError, ValueError),
) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except symptoms as error:
        symptom = str(error).partition("\n")[0]
        raise InputError(f"{reason} As it is, the optimiser fails with: {symptom}") from error


@contextlib.contextmanager
def _without_lookahead_notice() -> Iterator[None]:
    """Lookahead logs a warning when `init` gets one copy of the weights, which is intended here."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "lookahead init" not in record.getMessage()

    # Without a handler at the root, absl would install one of its own for good.
    logger, handler = logging.getLogger("absl"), logging.NullHandler()
    logger.addFilter(is_kept)
    if not logging.root.handlers:
        logging.root.addHandler(handler)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
        logging.root.removeHandler(handler)


@contextlib.contextmanager
def _explaining_callable_labels() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(isinstance(frame.f_locals.get("self"), eqx.Module) for frame, _ in frames):
            error.add_note(
                "Optax calls labels and dimension numbers that are callable, as a tree shaped "
                "like your model is. Pass them as `lambda _: labels`."
            )
        raise
