"""Finding out whether a loss on a whole batch can be computed in microbatches.

It can if two microbatches give the same loss and layer state together as they do apart. So the
test runs both, on the first batch. That needs no analysis of the program, but three precautions:

- Random draws depend on an example's place. So the test's keys draw one number everywhere.
- A coupling can be idle at the start. So zeros among the weights are filled in, and some trials
  take place at a later step, put holes into masks that are full, add the padding that the loss
  looks for, or draw a rare number.
- Rounding makes a gap too, as do raw keys, which draw as usual. So a gap counts only if it stays
  when the weights and those keys are shaken.

A `per_example` loss needs no test. See `Loss.kept_apart`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain._base.promotion import usual_promotion, widen
from eqtrain._base.types import Batch
from eqtrain.ops.compiler import Jitted
from eqtrain.sharding.layout import Layout
from eqtrain.step.definition import Definition
from eqtrain.step.gradients import split_rows, unrolls
from eqtrain.step.learner import Learner
from eqtrain.step.loss import OWN_BATCHES, Loss
from eqtrain.step.metrics import merge_rows
from eqtrain.step.precision.policy import Precision, half_types
from eqtrain.step.state import TrainState, member
from eqtrain.step.traps import Caught, trapped
from eqtrain.step.update import training_call

_FEW_EXAMPLES, _SHAKES, _LATER, _LARGEST_PADDING = 64, 8, 100_000, 2**18
# Dropout keeps its input at the first of these draws. Even a sparse mask is set at the second.
_USUAL, _RARE = np.uint32(0.4 * 2**32), np.uint32(0.02 * 2**32)

_OF_LOSS = (
    "Its value on two microbatches is {0:.6g} together, but {1:.6g} apart. If it is a masked or "
    "weighted mean, return eqtrain.Mean(total, count). If it is a sum, take the mean. If it "
    "compares examples, write it with eqtrain.per_example(fn, then=...)."
)
_OF_STATE = (
    "{} comes out differently when two microbatches run one after the other. Replace BatchNorm by "
    "GroupNorm or LayerNorm, or put it in inference mode. A state that does not depend on the "
    "examples, like SpectralNorm's, is exact under eqtrain.per_example."
)
_HOLES = " (The test put zeros into the arrays of the batch that were all 1, as a mask may be.)"
_PADDING = " (The test put {} among the batch's integers, since the loss looks for that.)"


class _Trial(NamedTuple):
    rows: Int[np.ndarray, " rows"]
    """Those of two microbatches, in turn."""
    delay: int = 0
    """Added to the step's number."""
    has_holes: bool = False
    is_padded: bool = False
    padding: int = 0
    draw: np.uint32 = _USUAL


class _Values(NamedTuple):
    """The loss, and then the sum of each floating-point array of the layer state."""

    together: Float[Array, " values"]
    apart: Float[Array, " values"]
    magnitude: Float[Array, " values"]


def require_uncoupled(
    definition: Definition, layout: Layout, state: TrainState, batch: Batch
) -> None:
    """Refuses a loss whose result would depend on `accumulate`."""
    for learner in definition.learners.values():
        if learner.needs_coupling_test:
            # Half precision would hide a weak coupling, but the loss may not run in any other.
            ways = (True, False) if half_types(learner.loss.precision) else (True,)
            tests = [_Test(definition, learner, layout, widens) for widens in ways]
            _require_passing(tests, learner, state, batch)


def _require_passing(
    tests: list["_Test"], learner: Learner, state: TrainState, batch: Batch
) -> None:
    """Goes by the first of `tests` that can run the loss."""
    obstacle, option = "", f"accumulate={learner.accumulate}"
    for test in tests:
        try:
            found = test.find_coupling(state, batch)
        except Exception as error:
            obstacle = str(error).partition("\n")[0]
            continue
        if found:
            raise InputError(
                f"The loss is no mean over independent examples, so {option} would change the "
                f"result. {found} {OWN_BATCHES}"
            )
        return
    learner.warn_once(
        f"Whether {option} changes the result could not be tested ({obstacle}). A loss under "
        f"eqtrain.per_example is exact without a test. {OWN_BATCHES}"
    )


def stand_in(x: Any, *, is_weight: bool) -> Any:
    """Random values for a tracer, since a step under the user's own `jit` sees no real ones."""
    if not isinstance(x, jaxprs.Tracer):
        return x
    if trees.is_key(x):
        return jax.random.split(jax.random.key(0, impl=jax.random.key_impl(x)), x.shape)
    values = np.random.default_rng(x.size).random(x.shape, np.float32)
    if is_weight:
        return np.asarray((values - 0.5) * _weight_scale(x) * trees.is_float(x), x.dtype)
    return np.asarray(values if jnp.issubdtype(x.dtype, np.inexact) else values > 0.5, x.dtype)


@dataclasses.dataclass
class _Test:
    definition: Definition
    learner: Learner
    layout: Layout
    widens: bool
    """Whether all runs in float32 or wider, whatever the policy."""
    epsilon: float = 0.0
    """That of the narrowest type in which the loss turns out to compute."""
    paddings: set[int] = dataclasses.field(default_factory=set)
    """The integers that it turns out to look for, such as the label -100."""

    def find_coupling(self, state: TrainState, batch: Batch) -> str | None:
        """What the trials show, in words for the user, or `None` if they show nothing."""
        arrays, skeleton = trees.split(state)

        def coupling_test(arrays: list[Array], *others: Any) -> _Values:
            with jax.default_matmul_precision("highest"):
                return self._values(skeleton.fill(arrays), *others)

        size = self.definition.rows.examples(batch)
        jitted = Jitted(coupling_test, self.layout, None, PartitionSpec(), is_brief=True)
        arguments = arrays, batch, next(self._trials(size)), np.uint32(0), np.float32(0)
        run = trapped(jitted, *arguments) or jitted
        tolerance, shake = max(2e-5, 2 * self.epsilon), np.float32(max(1e-3, 8 * self.epsilon))

        def measure(trial: _Trial, seed: int) -> _Values:
            return jax.device_get(run(arrays, batch, trial, np.uint32(seed), shake))

        def gap(values: _Values) -> Float[np.ndarray, " values"]:
            return np.asarray(values.together - values.apart)

        names = [x for x, _ in _floats(state.model_state)]
        for trial in self._trials(size):
            # A trial may fail a check of the loss's own, as with `eqx.error_if`.
            with contextlib.suppress(Caught), np.errstate(invalid="ignore", over="ignore"):
                first = measure(trial, 0)
                if not (is_large := abs(gap(first)) > tolerance * first.magnitude).any():
                    continue
                gaps = np.array([gap(measure(trial, seed)) for seed in range(_SHAKES)])
                for place in np.flatnonzero(is_large & (abs(gaps).min(0) > 2 * np.ptp(gaps, 0))):
                    values = first.together[place], first.apart[place]
                    found = (
                        _OF_STATE.format(names[place - 1]) if place else _OF_LOSS.format(*values)
                    )
                    padding = _PADDING.format(trial.padding)
                    return found + _HOLES * trial.has_holes + padding * trial.is_padded
        return None

    def _trials(self, size: int) -> Iterator[_Trial]:
        count = self.learner.accumulate
        rows = np.arange(size, dtype=np.int32).reshape(-1, count)
        pairs = max(2, _FEW_EXAMPLES // (2 * len(rows)))
        for first in range(0, count - 1, 2)[:pairs]:
            yield _Trial(rows[:, first : first + 2].ravel())
        # Large microbatches are much alike. Two that each repeat one example are not.
        yield _Trial(np.tile(np.array([0, size - 1], np.int32), len(rows)), delay=_LATER)
        yield _Trial(rows[:, :2].ravel(), draw=_RARE)
        yield _Trial(rows[:, :2].ravel(), has_holes=True)
        for padding in sorted(x for x in self.paddings if abs(x) <= _LARGEST_PADDING):
            yield _Trial(rows[:, :2].ravel(), is_padded=True, padding=padding)

    def _values(
        self, state: TrainState, batch: Batch, trial: _Trial, seed: Array, shake: Array
    ) -> _Values:
        state = member(state, 0) if state.members else state
        loss, rows, layout = self.learner.loss, self.definition.rows, self.layout.with_auto_axes()
        if self.widens:
            loss = Loss(loss.fn, Precision()) if half_types(loss.precision) else loss
            state, batch = jax.tree.map(
                lambda x: widen(x) if trees.is_float(x) else x, (state, batch)
            )
        params, frozen = self.learner.partition(state.model)
        params = jax.tree.map(lambda x: _shaken(x, seed, shake), params)
        key = jax.random.wrap_key_data(jnp.stack([seed, trial.draw]), impl=_EVERYWHERE_ALIKE)
        model_state = trees.map_arrays(lambda x: _rekeyed(x, key, seed), state.model_state)
        pair = rows.map(lambda x: _with_holes(x[trial.rows], trial), batch)
        layers, fixed = eqx.partition(model_state, eqx.is_array)
        call = training_call(
            dataclasses.replace(state, step=state.step + trial.delay), layout, rows
        )

        @jax.jit
        def forward(layers: PyTree, part: Batch) -> tuple[PyTree, PyTree]:
            positions = jnp.arange(rows.examples(part))
            own = dataclasses.replace(call, key=key, shared_key=key, positions=positions)
            outcome = loss(*eqx.combine((params, layers), (frozen, fixed)), part, own)
            return outcome.model_state, outcome.loss

        def run(parts: int) -> tuple[Array, Array]:
            split = rows.map(lambda x: split_rows(x, parts, layout), pair)
            traced = forward.trace(layers, rows.map(lambda x: x[0], split)).jaxpr
            self.epsilon = max(self.epsilon, jaxprs.largest_epsilon(traced))
            self.paddings |= jaxprs.singled_out(traced)
            if jaxprs.reads_the_world(traced):
                raise NotImplementedError("the loss reads an io_callback")

            def part(layers: PyTree, index: Array) -> tuple[PyTree, PyTree]:
                own = layers, rows.map(lambda x: x[index], split)
                return jaxprs.call_quietly(forward, *own) if traced.effects else forward(*own)

            if parts == 1:  # Even a loop of one turn would slow a convolution down.
                after, mean = part(layers, jnp.int32(0))
            else:
                unroll = unrolls(traced, layout)
                after, means = jax.lax.scan(part, layers, jnp.arange(parts), unroll=unroll)
                mean = merge_rows(means)
            leaves = [mean.value, *(widen(x) for _, x in _floats(after))]
            with usual_promotion():
                total = jnp.stack([x.sum() for x in leaves])
                return total, jnp.stack([abs(x).sum() for x in leaves])

        (together, magnitude), (apart, _) = run(1), run(2)
        return _Values(together, apart, magnitude)


def _floats(model_state: PyTree) -> list[tuple[str, Array]]:
    return [x for x in trees.named_arrays(model_state, "model_state") if trees.is_float(x[1])]


def _with_holes(pair: Array, trial: _Trial) -> Array:
    """`pair`, whose second microbatch may lose every other entry of a full mask, or of integers."""
    if trees.is_key(pair):
        return pair
    place = jnp.arange(pair.size).reshape(pair.shape)
    row, column = jnp.divmod(place, max(pair.size // len(pair), 1))
    is_hole = (row % 2 == 1) & ((row // 2 + column) % 2 == 1)
    is_full = (pair == jnp.ones_like(pair)).all()
    if jnp.issubdtype(pair.dtype, np.integer):
        pair = jnp.where(trial.is_padded & is_hole, jnp.astype(trial.padding, pair.dtype), pair)
    return jnp.where(trial.has_holes & is_full & is_hole, jnp.zeros_like(pair), pair)


def _shaken(weight: Array, seed: UInt32[Array, ""], shake: Float[Array, ""]) -> Array:
    """`weight` without zeros, and with each entry changed by a share of up to `shake`."""

    def noise(seed: Any) -> Array:  # A hash compiles far faster than JAX's generator.
        bits = (jax.lax.iota(np.uint32, weight.size) + seed) * np.uint32(2654435761)
        return ((bits * (bits >> 16)).astype(np.float32) / 2.0**31 - 1).reshape(weight.shape)

    with usual_promotion():
        filled = jnp.where(weight == 0, _weight_scale(weight) * noise(np.uint32(1)), weight)
        return (filled * (1 + shake * noise(seed * 7919 + 2))).astype(weight.dtype)


def _weight_scale(weight: Any) -> float:
    """For a square matrix, this keeps the size of what it multiplies."""
    return max(weight.size, 1) ** -0.25


def _rekeyed(array: Array, key: PRNGKeyArray, seed: UInt32[Array, ""]) -> Array:
    if trees.is_key(array):
        return jnp.broadcast_to(key, array.shape)
    return array + seed if array.dtype == np.uint32 and array.shape[-1:] == (2,) else array


def _draw_alike(key: UInt32[Array, "2"], width: int, shape: tuple[int, ...]) -> Array:
    """A key counts how often it was split, and holds the number that it draws.

    After many splits that number changes, so that a loop which rejects it comes to an end.
    """
    bits = key[1] + (key[0] >> 10) * np.uint32(2654435761)
    bits = bits.astype("uint64") << 32 if width == 64 else bits >> (32 - width)
    return jnp.full(shape, bits, f"uint{width}")


_ONE_SPLIT = np.array([1, 0], np.uint32)
_EVERYWHERE_ALIKE = define_prng_impl(
    key_shape=(2,),
    seed=lambda _: jnp.zeros(2, np.uint32),
    split=lambda key, shape: jnp.broadcast_to(key + _ONE_SPLIT, (*shape, 2)),
    fold_in=lambda key, _: key + _ONE_SPLIT,
    random_bits=_draw_alike,
    name="everywhere_alike",
    tag="alike",
)
