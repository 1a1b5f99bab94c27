"""Writing rollouts as HDF5, as VTK, as LagrangeBench's pickles and as animations."""

import pickle
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import eqtrain as et
from eqtrain import kit
from eqtrain.data import write_arrays
from eqtrain.recipes.particles.case import Case
from eqtrain.recipes.particles.config import Format
from eqtrain.recipes.particles.pictures import draw_frames
from eqtrain.recipes.particles.rollout import Rollout
from eqtrain.recipes.particles.scoring import Curves

FORMAT = 1
"""The version of the layout of `rollouts.h5`."""
_MAX_ANIMATION_FRAMES = 400
_RESULT_NAMES = re.compile(
    r"rollout_\d+((_ref)?_\d+\.vtk|\.pkl|\.gif)|rollouts\.h5|metrics\.pkl|summary\.json"
)


def clear_rollouts(folder: Path, *, overwrite: bool) -> None:
    """Removes earlier results from `folder`, since they could be mistaken for new ones.

    Without `overwrite`, it raises instead if there are any.
    """
    for path in sorted(folder.glob("*")):
        if _RESULT_NAMES.fullmatch(path.name):
            if not overwrite:
                raise et.InputError(f"{path} exists. Choose another --output, or add --overwrite.")
            path.unlink()


def write_rollouts(
    folder: Path,
    formats: Collection[Format],
    case: Case,
    results: Iterable[tuple[Rollout, Curves]],
) -> list[Curves]:
    """Writes the rollouts in these `formats`, and returns their error curves.

    Each is written as it arrives, so that they need not all be in memory at once.
    """
    measured = []

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        """Yields the arrays for `rollouts.h5`, and writes the other formats on the way."""
        for number, (rollout, curves) in enumerate(results):
            measured.append(curves)
            for name in set(formats) & _WRITERS.keys():
                _WRITERS[name](folder / f"rollout_{number}", case, rollout)
            named = {
                "position": rollout.predicted,
                "truth": rollout.truth,
                "particle_type": rollout.types,
                **{f"metrics/{name}": curve for name, curve in curves.items()},
            }
            yield from ((f"{number:05}/{name}", array) for name, array in named.items())

    if "h5" in formats:
        write_arrays(
            folder / "rollouts.h5",
            arrays(),
            history=case.features.history,
            format="eqtrain.rollouts",
            format_version=FORMAT,
        )
    else:
        for _ in arrays():  # The other formats and the curves still need the loop to run.
            pass
    if "pkl" in formats:
        named = {f"rollout_{n}": _as_in_lagrangebench(x) for n, x in enumerate(measured)}
        _write_bytes(folder / "metrics.pkl", pickle.dumps(named))
    return measured


def _as_in_lagrangebench(curves: Curves) -> dict[str, Any]:
    """The curves in the layout of LagrangeBench's metrics, which nests the kinetic energies."""
    layout: dict[str, Any] = {k: v for k, v in curves.items() if not k.startswith("e_kin")}
    if "e_kin" in curves:
        layout["e_kin"] = {
            "predicted": curves["e_kin_predicted"],
            "target": curves["e_kin_target"],
            "mse": curves["e_kin"].mean(),
        }
    return layout


def _write_pickle(stem: Path, case: Case, rollout: Rollout) -> None:
    content = {
        "predicted_rollout": rollout.predicted,
        "ground_truth_rollout": rollout.truth,
        "particle_type": rollout.types,
    }
    _write_bytes(stem.with_suffix(".pkl"), pickle.dumps(content))


def _write_vtk(stem: Path, case: Case, rollout: Rollout) -> None:
    """One file of legacy PolyData for each frame, which ParaView opens as a series."""
    count, tags = len(rollout.types), rollout.types.astype(">i4")
    vertices = np.column_stack([np.ones(count), np.arange(count)])
    for suffix, path in {"": rollout.predicted, "_ref": rollout.truth}.items():
        for frame, points in enumerate(np.pad(path, [(0, 0), (0, 0), (0, 3 - case.dim)])):
            # Binary legacy VTK is big-endian.
            sections = {
                f"POINTS {count} float": points.astype(">f4"),
                f"VERTICES {count} {2 * count}": vertices.astype(">i4"),
                f"POINT_DATA {count}\nSCALARS tag int\nLOOKUP_TABLE default": tags,
            }
            parts = [b"# vtk DataFile Version 3.0\nparticles\nBINARY\nDATASET POLYDATA\n"]
            parts += [b"%b\n%b\n" % (k.encode(), v.tobytes()) for k, v in sections.items()]
            _write_bytes(Path(f"{stem}{suffix}_{frame}.vtk"), b"".join(parts))


def _write_animation(stem: Path, case: Case, rollout: Rollout) -> None:
    frames = range(0, len(rollout.predicted), 1 + len(rollout.predicted) // _MAX_ANIMATION_FRAMES)
    first, *rest = map(Image.fromarray, draw_frames(case, rollout, frames))
    with kit.replacing(stem.with_suffix(".gif")) as scratch:
        first.save(scratch, "GIF", save_all=True, append_images=rest, duration=80, loop=0)


def _write_bytes(path: Path, content: bytes) -> None:
    """Replaces the file at `path` in one step, so that it is never seen half written."""
    with kit.replacing(path) as scratch:
        scratch.write_bytes(content)


_WRITERS = {"pkl": _write_pickle, "vtk": _write_vtk, "gif": _write_animation}
