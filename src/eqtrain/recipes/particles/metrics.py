"""The errors of a rollout. The frames of history that the model was given do not count."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from eqtrain import kit
from eqtrain.recipes.particles.case import Case, is_kinematic
from eqtrain.recipes.particles.config import Measure
from eqtrain.recipes.particles.rollout import Rollout
from eqtrain.recipes.particles.space import Box

Path: TypeAlias = Float[np.ndarray, "frames particles dim"]
Curves: TypeAlias = dict[str, Float[np.ndarray, " _frames"]]
"""For each measure, its values over the frames of one rollout."""

HORIZONS = 1, 5, 10, 20, 50, 100
"""The numbers of frames over which errors are also averaged, as `mse5` is over five."""


def measure(case: Case, rollout: Rollout, measures: Collection[Measure], stride: int) -> Curves:
    """The curves of `compare` for a rollout, and `mse_baseline`. Without a truth there are none.

    The baseline is the error of letting every particle carry on at its last known velocity.
    """
    known, truth = case.features.history, rollout.truth.astype(float)
    if len(truth) == known:
        return {}
    velocity = case.box.displacement(truth[known - 1], truth[known - 2])
    drifted = truth[known - 1] + np.arange(1, len(truth) - known + 1)[:, None, None] * velocity
    baseline = np.where(is_kinematic(rollout.types)[:, None], truth[known:], drifted)
    curves = compare(case, rollout.predicted[known : len(truth)], truth[known:], measures, stride)
    return curves | {"mse_baseline": compare(case, baseline, truth[known:], (), stride)["mse"]}


def compare(
    case: Case, predicted: Path, truth: Path, measures: Collection[Measure], stride: int
) -> Curves:
    """The mse and the mae at each frame, and the other measures at every `stride`-th."""
    predicted, truth = predicted.astype(float), truth.astype(float)
    error = case.box.displacement(predicted, truth)
    curves = {"mse": np.mean(error**2, (1, 2))}
    if "mae" in measures:
        curves["mae"] = np.abs(error).mean((1, 2))
    if "e_kin" in measures and len(truth) > 1:
        ours, true = (_kinetic_energy(case, path)[::stride] for path in (predicted, truth))
        curves |= {"e_kin_predicted": ours, "e_kin_target": true, "e_kin": (ours - true) ** 2}
    if "sinkhorn" in measures:
        pairs = zip(predicted[::stride].astype("f4"), truth[::stride].astype("f4"), strict=True)
        curves["sinkhorn"] = np.array(
            [sinkhorn_divergence(case.box)(*pair) for pair in pairs], float
        )
    return curves


def summarize(rollouts: Iterable[Curves]) -> dict[str, np.ndarray]:
    """For each measure, an array with each rollout's mean over time.

    `loss` is the mse over all frames, and a name such as `mse5` is the mse over the first five.
    """
    means: dict[str, list[float]] = {}
    for curves in rollouts:
        for name, curve in _curves_to_average(curves).items():
            means.setdefault(name, []).append(float(curve.mean()))
    return {name: np.array(values) for name, values in means.items()}


def tabulate(means: Mapping[str, np.ndarray]) -> str:
    """What `summarize` returns, as a table of each measure's mean and deviation."""
    rows = (f"{name:16}{x.mean():12.4g}{x.std():12.4g}" for name, x in sorted(means.items()))
    return "\n".join([f"{len(means['loss'])} rollouts", f"{'':16}{'mean':>12}{'std':>12}", *rows])


def _curves_to_average(curves: Mapping[str, np.ndarray]) -> Curves:
    """The curves under their reported names, and their beginnings up to each of `HORIZONS`."""
    spans = {k.replace("mse", "loss"): v for k, v in curves.items() if not k.startswith("e_kin_")}
    for name in curves.keys() & {"mse", "mae"}:
        spans |= {f"{name}{h}": curves[name][:h] for h in HORIZONS if h <= len(curves[name])}
    if "mse20" in spans and "mse_baseline" in curves:
        spans["mse20_baseline"] = curves["mse_baseline"][:20]
    return spans


def _kinetic_energy(case: Case, path: Path) -> Float[np.ndarray, " steps"]:
    """The total kinetic energy at each step, without the factor ½, as LagrangeBench has it."""
    velocities = case.box.displacement(path[1:], path[:-1]) / case.frame_time
    return case.spacing**case.dim * (velocities**2).sum((1, 2))


@functools.cache
def sinkhorn_divergence(box: Box) -> Callable[..., Any]:
    """A compiled function that gives the Sinkhorn divergence between two sets of positions.

    The cost is the squared distance in `box`, and the regularisation ε is 5% of the mean cost. It
    needs the extra `sinkhorn`.
    """
    ott = kit.import_extra("ott", extra="sinkhorn")

    def divergence(a: Float[Array, "n dim"], b: Float[Array, "n dim"]) -> Float[Array, ""]:
        costs = [
            jnp.sum(box.displacement(x[:, None], y[None]) ** 2, -1)
            for x, y in ((a, b), (a, a), (b, b))
        ]
        weights = jnp.full(len(a), 1 / len(a), a.dtype)
        # OTT relies on implicit promotion, which the user may have turned off.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return ott.tools.sinkhorn_divergence.sinkhorn_divergence(
                ott.geometry.geometry.Geometry,
                cost_matrix=costs,
                a=weights,
                b=weights,
                epsilon=0.05 * costs[0].mean(),
                solve_kwargs={"threshold": 1e-4, "max_iterations": 2000},
            )[0]

    return jax.jit(divergence)
