"""Writing rollouts as HDF5, as VTK, as LagrangeBench's pickles and as animations."""

import contextlib
import itertools
import json
import os
import pickle
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from jaxtyping import Float, Int
from PIL import Image

import eqtrain as et
from eqtrain import kit
from eqtrain.data import write_arrays
from eqtrain.recipes.particles.case import Case
from eqtrain.recipes.particles.config import Format
from eqtrain.recipes.particles.metrics import Curves
from eqtrain.recipes.particles.pictures import draw_frames
from eqtrain.recipes.particles.rollout import Rollout

FORMAT = 1
"""The version of the layout of `rollouts.h5`."""
_MAX_ANIMATION_FRAMES = 400
_RESULT_NAMES = re.compile(
    r"rollout_\d+((_ref)?_\d+\.vtk|\.pkl|\.gif)|rollouts\.h5|metrics\.pkl|summary\.json"
)


@contextlib.contextmanager
def reserving(folder: Path) -> Iterator[None]:
    """Keeps other commands from writing results to `folder`. They wait until the block has ended.

    The lock is the operating system's, so it ends with the process. A bucket, Windows and some
    network file systems have none.
    """
    with contextlib.ExitStack() as stack:
        # A folder that cannot be made is reported when the first file is written.
        with contextlib.suppress(OSError):
            if "://" not in str(folder):
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)  # So no lock file lies among the results.
                stack.callback(os.close, descriptor)
                if not filelock.lock_descriptor(descriptor, blocking=False):
                    print(f"Waiting for another command that writes to {folder}.", file=sys.stderr)
                    filelock.lock_descriptor(descriptor)
        yield


def require_no_rollouts(folder: Path) -> None:
    if earlier := _results_in(folder):
        raise et.InputError(f"{earlier[0]} exists. Choose another --output, or add --overwrite.")


def clear_rollouts(folder: Path) -> None:
    """Removes earlier results from `folder`, since they could be mistaken for new ones."""
    for path in _results_in(folder):
        path.unlink()


def set_rollouts_aside(folder: Path) -> None:
    """Moves earlier results from `folder` to a new one beside it, such as `valid.1`.

    So the usual folder always holds the latest results, and none is lost.
    """
    if not (earlier := _results_in(folder)):
        return
    siblings = (folder.with_name(f"{folder.name}.{n}") for n in itertools.count(1))
    target = next(sibling for sibling in siblings if not sibling.exists())
    target.mkdir()
    for path in earlier:
        if "://" in str(path):  # A bucket cannot rename.
            _write_bytes(target / path.name, path.read_bytes())
            path.unlink()
        else:
            path.rename(target / path.name)
    print(f"Moved the earlier results in {folder} to {target}.")


def _results_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*")) if _RESULT_NAMES.fullmatch(path.name)]


def write_json(path: Path, content: Any) -> None:
    _write_bytes(path, f"{json.dumps(content, indent=2)}\n".encode())


def write_summary(folder: Path, means: Mapping[str, np.ndarray]) -> None:
    """Writes each metric's mean and deviation over the rollouts."""
    summary = {name: {"mean": x.mean(), "std": x.std()} for name, x in sorted(means.items())}
    write_json(folder / "summary.json", summary)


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
    """One file for each frame of the prediction and of the truth, which ParaView opens as series.

    Both have each particle's `velocity`. The prediction also has its `error`, the distance to the
    truth. That is NaN once the truth has ended, because a series needs the same arrays throughout.
    """
    box, known = case.box, len(rollout.truth)
    errors = np.full(rollout.predicted.shape[:2], np.nan)
    errors[:known] = np.linalg.norm(
        box.displacement(rollout.predicted[:known], rollout.truth), axis=-1
    )
    for suffix, path in {"": rollout.predicted, "_ref": rollout.truth}.items():
        velocities = box.displacement(path[1:], path[:-1]) / case.frame_time
        for frame, points in enumerate(path):
            # The first frame has none before it, and takes the velocity of the second.
            fields = {"velocity": _in_space(velocities[max(frame - 1, 0)])}
            fields |= {} if suffix else {"error": errors[frame, :, None]}
            content = _poly_data(_in_space(points), rollout.types, fields)
            _write_bytes(stem.with_name(f"{stem.name}{suffix}_{frame}.vtk"), content)


def _in_space(vectors: Float[np.ndarray, "particles dim"]) -> Float[np.ndarray, "particles 3"]:
    return np.pad(vectors, [(0, 0), (0, 3 - vectors.shape[1])])


def _poly_data(
    points: Float[np.ndarray, "particles 3"],
    tags: Int[np.ndarray, " particles"],
    fields: Mapping[str, Float[np.ndarray, "particles _components"]],
) -> bytes:
    """A legacy VTK file of these points, in the binary form, which is big-endian."""
    count = len(points)
    vertices = np.column_stack([np.ones(count), np.arange(count)])
    sections = {
        f"POINTS {count} float": points.astype(">f4"),
        f"VERTICES {count} {2 * count}": vertices.astype(">i4"),
        f"POINT_DATA {count}\nSCALARS tag int\nLOOKUP_TABLE default": tags.astype(">i4"),
    }
    arrays = {f"{name} {x.shape[1]} {count} float": x.astype(">f4") for name, x in fields.items()}

    def encode(named: Mapping[str, np.ndarray]) -> bytes:
        return b"".join(b"%b\n%b\n" % (line.encode(), x.tobytes()) for line, x in named.items())

    # By default VTK reads only the first SCALARS of a file, but all the arrays of a FIELD.
    header = b"# vtk DataFile Version 3.0\nparticles\nBINARY\nDATASET POLYDATA\n"
    return header + encode(sections) + b"FIELD FieldData %d\n" % len(arrays) + encode(arrays)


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
