"""Making one step out of others: `alternate` and `ensemble`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge, require_at_least, suggest, warn
from eqtrain._base.promotion import widen
from eqtrain._base.typecheck import typechecked
from eqtrain.step.definition import Build, Definition
from eqtrain.step.hyperparams import hyperparams_of
from eqtrain.step.precision.policy import storage_types
from eqtrain.step.state import TrainState, map_keyed, map_members, member
from eqtrain.step.step import Step
from eqtrain.step.tally import Report
from eqtrain.step.update import Update


@typechecked
def alternate(
    *steps: Step, names: Sequence[str] | None = None, repeats: Sequence[int] | None = None
) -> Step:
    """Joins steps into one that runs them in turn, on one model and one batch.

    Use it when the parts of a model have different losses or optimisers, as in a GAN. Each step
    keeps its own loss, `trainable`, optimiser state and other options, and gets the model as the
    previous step left it. If one step is non-finite, all are skipped. The weights are stored in the
    types of the first step's precision.

    A metric that several steps report gets the step's name as a prefix, as in `a/loss`. The names
    are `a`, `b`, ... unless you give `names`. The metric `loss` is the sum of all losses.

    With `repeats=(5, 1)`, the first step runs five times before the second runs once. Each of the
    five turns has its own key. They share one optimiser state, and their metrics are combined.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> slope = et.make_step(loss_fn, optax.sgd(0.5), trainable=["weight"])
    >>> offset = et.make_step(loss_fn, optax.sgd(0.1), trainable=["bias"])
    >>> key, step = jax.random.key(0), et.alternate(slope, offset, names=["slope", "offset"])
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> state, metrics = step(state, jnp.linspace(-1, 1, 8))
    >>> bool(metrics["offset/loss"] < metrics["slope/loss"])  # The second saw the first's update.
    True

    See also: `et.make_step`, `et.ensemble`.
    """
    definitions = [step.definition for step in steps]
    if any(definition.members for definition in definitions):
        raise InputError("Ensembles cannot alternate. Write ensemble(alternate(...), size).")
    if not all(definition.learners for definition in definitions):
        raise InputError("A custom step cannot alternate. Call the other steps from its update.")
    if len({frozenset(definition.rows.shared) for definition in definitions}) > 1:
        raise InputError("Steps on one batch must agree on which leaves are `shared`.")
    learners = [x for definition in definitions for x in definition.learners.values()]
    names = names or [chr(ord("a") + turn) for turn in range(len(learners))]
    if len(steps) < 2 or not len(names) == len(set(names)) == len(learners):
        raise InputError("`alternate` needs two or more steps, and a different name for each.")
    if any(step.layout != steps[0].layout for step in steps):
        layouts = " and ".join(str(step.layout) for step in steps)
        raise InputError(f"Steps on one model need one layout, but have {layouts}.")
    repeats = [1] * len(steps) if repeats is None else repeats
    if len(repeats) != len(steps) or min(repeats) < 1:
        raise InputError(
            f"repeats is {tuple(repeats)}, but needs a count of at least 1 for each of the "
            f"{len(steps)} steps."
        )
    if len(set(map(id, learners))) < len(learners):
        warn(
            "`alternate` got one step twice, and gives it two separate optimiser states. "
            "To run a step several times with one, use repeats, as in repeats=(5, 1)."
        )
    stored = storage_types(learners[0].loss.precision)
    for name, learner in zip(names, learners, strict=True):
        if ignored := storage_types(learner.loss.precision) - stored:
            warn(
                f"The first step's precision decides how the model is stored, so step {name!r} "
                f"asks in vain for {abridge(sorted(ignored))}. Put that in the first one's too."
            )
    order, unused = [], iter(names)
    for definition, count in zip(definitions, repeats, strict=True):
        renamed = {name: next(unused) for name in definition.learners}
        order += [renamed[name] for name in definition.order] * count
    update = Update(dict(zip(names, learners, strict=True)), tuple(order), definitions[0].rows)
    lengths = frozenset[int]().union(*(definition.lengths for definition in definitions))
    donate = all(step.donate for step in steps)
    return Step(Definition.of(update, steps[0].layout, donate=donate, lengths=lengths))


@typechecked
def ensemble(step: Step, size: int, *, hyperparams: Mapping[str, Any] | None = None) -> Step:
    """Makes a step that trains `size` models in one compiled program.

    Use it to try several seeds or hyperparameters at once, when one model is too small to keep the
    devices busy. `init_from(build, key=key)` gives member `i` the key
    `jax.random.split(key, size)[i]`, and the member trains as a separate run with that key would.
    `init(model, key=key)` starts all members from the same model.

    All members get the same batches. If one member's step is non-finite, only that member skips it.
    Metrics are reported as `loss/0`, `loss/1`, ..., and `loss` is the mean of the finite ones.

    Args:
        step: The step of one member.
        size: The number of members.
        hyperparams: One value for each member, for names that `optax.inject_hyperparams` exposes.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, sgd = jax.random.key(0), optax.inject_hyperparams(optax.sgd)(learning_rate=0.5)
    >>> rates = {"learning_rate": [0.5, 0.01]}
    >>> step = et.ensemble(et.make_step(loss_fn, sgd), 2, hyperparams=rates)
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> for _ in range(5):
    ...     state, metrics = step(state, jnp.linspace(-1, 1, 8))
    >>> bool(metrics["loss/0"] < metrics["loss/1"])  # The higher rate learns faster.
    True

    See also: `et.member`, `et.alternate`.
    """
    require_at_least(1, size=size)
    if step.definition.members:
        raise InputError("This step is an ensemble already. Make one ensemble of all members.")
    values = {name: np.asarray(given) for name, given in (hyperparams or {}).items()}
    for name, given in values.items():
        if given.shape != (size,) or given.dtype.kind in "OSU":
            raise InputError(
                f"hyperparams[{name!r}] is {trees.describe(given)}, but needs one number for "
                f"each of the {size} members."
            )
    return Step(_over_members(step.definition, size, values))


def _over_members(one: Definition, size: int, hyperparams: Mapping[str, np.ndarray]) -> Definition:
    """`one`, mapped over a leading axis of every array of the state but the step count."""

    def started(states: TrainState) -> TrainState:
        states = _with_hyperparams(states, hyperparams)
        return dataclasses.replace(states, step=jnp.int32(0), members=size)

    def init(build: Build, key: PRNGKeyArray) -> TrainState:
        return started(
            map_keyed(lambda own: one.init(build, own), jax.random.split(key, size), key)
        )

    def named(metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Each member's share of each metric, as in `loss/0`."""
        return {
            f"{name}/{i}": jax.tree.map(lambda x, i=i: x[i], metric)
            for name, metric in metrics.items()
            for i in range(size)
        }

    def update(state: TrainState, *arguments: Any) -> tuple[TrainState, Report]:
        states, reports = map_members(lambda own: one.update(own, *arguments), state)
        values = {name: widen(x) for name, x in reports.metrics.items()}
        values |= {name: values[name] + 2.0**32 * widen(x) for name, x in reports.wraps.items()}
        means = {name: _mean_of_finite(x, jnp) for name, x in values.items()}
        unmet = {name: needs.max() for name, needs in reports.unmet.items()}
        tally = reports.tally.by_member(size)
        report = Report(means | named(reports.metrics), tally, unmet, named(reports.wraps))
        return dataclasses.replace(states, step=states.step[0], members=size), report

    def infer(task: str, fn: Any, state: TrainState, *arguments: Any) -> PyTree:
        results = map_members(lambda own: one.infer(task, fn, own, *arguments), state)
        if task == "measure":
            return named(results)
        # A prediction has one row for each example, so the members come second.
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, min(1, x.ndim - 1)), results)

    def summarize(values: dict[str, Any], *, of_losses: bool) -> dict[str, Any]:
        names = list(dict.fromkeys(name.rpartition("/")[0] for name in values))
        each = [{name: values[f"{name}/{i}"] for name in names} for i in range(size)]
        each = [one.summarize(own, of_losses=of_losses) for own in each]
        rows = {name: [own[name] for own in each] for name in each[0]}
        members = {f"{name}/{i}": x for name, row in rows.items() for i, x in enumerate(row)}
        means = {name: _mean_of_finite(np.array(row), np) for name, row in rows.items()}
        return members | {name: x if x.ndim else float(x) for name, x in means.items()}

    return dataclasses.replace(
        one,
        update=update,
        init=init,
        restart=lambda state: started(map_members(one.restart, state)),
        infer=infer,
        summarize=summarize,
        gradients=lambda state, *x: map_members(lambda own: one.gradients(own, *x), state),
        # An ensemble halts only when all of its members fail, so the first stands for them.
        diagnose=lambda state, *x: one.diagnose(member(state, 0), *x),
        sample_updates=lambda state: map_members(one.sample_updates, state),
        members=size,
    )


def _mean_of_finite(values: Any, numpy: Any) -> Any:
    """The mean over the members, of which one that has diverged must not hide the others."""
    is_finite = numpy.isfinite(values)
    count = is_finite.sum(0).astype(values.real.dtype)
    return numpy.where(is_finite, values, 0).sum(0) / numpy.where(count == 0, np.nan, count)


def _with_hyperparams(state: TrainState, hyperparams: Mapping[str, np.ndarray]) -> TrainState:
    arrays = dict(trees.named_arrays(state))
    for name, values in hyperparams.items():
        for path in _hyperparam_paths(name, state):
            # Optax stores a placeholder such as `weight_decay=0` as an integer.
            has_fractions = not trees.is_float(arrays[path]) and np.any(values % 1)
            arrays[path] = jnp.asarray(values, float if has_fractions else arrays[path].dtype)
    return trees.split(state)[1].fill(arrays.values())


def _hyperparam_paths(name: str, state: TrainState) -> list[str]:
    """Where a state has this hyperparameter. Refuses one that cannot be set there."""
    exposed = hyperparams_of(state)
    known = sorted({x.name for x in exposed})
    if name not in known:
        fix = "Make it as in optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)."
        raise InputError(
            f"The optimiser exposes no hyperparameter {name!r}. "
            + (suggest(name, known) if known else fix)
        )
    if any(x.schedule for x in exposed if x.name == name):
        raise InputError(
            f"{name} follows a schedule, which would overwrite the members' values. Inject a "
            "constant, and chain the schedule after it with optax.scale_by_schedule."
        )
    return [x.path for x in exposed if x.name == name]
