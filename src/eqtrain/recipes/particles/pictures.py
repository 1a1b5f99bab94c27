"""Pictures of a rollout beside the truth. A 3D scene is projected onto its first two axes."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from eqtrain.recipes.particles.case import Case, is_kinematic
from eqtrain.recipes.particles.rollout import Rollout

_SIDE, _MARGIN, _CAPTION = 360, 8, 18
_SLOW_TO_FAST = np.array([(30, 60, 150), (30, 160, 160), (240, 190, 40), (210, 50, 30)])


def draw_frames(
    case: Case, rollout: Rollout, frames: Sequence[int]
) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    """Yields a picture for each of these frames. Particles are coloured by speed, walls grey."""
    paths = {"truth": rollout.truth, "prediction": rollout.predicted}
    # A new scene has no truth beyond the frames that the model was given.
    if len(rollout.truth) == case.features.history:
        del paths["truth"]
    reference = next(iter(paths.values()))
    speeds = np.linalg.norm(case.box.displacement(reference[1:], reference[:-1]), axis=-1)
    fastest = np.quantile(np.nan_to_num(speeds), 0.99) or 1
    for frame in frames:
        yield np.hstack(
            [
                _panel(case, path, rollout.types, min(frame, len(path) - 1), name, fastest)
                for name, path in paths.items()
            ]
        )


def _panel(
    case: Case, path: np.ndarray, types: np.ndarray, frame: int, name: str, fastest: float
) -> UInt8[np.ndarray, "height width 3"]:
    """One frame of `path`, captioned with `name`. The speed `fastest` gets the last colour."""
    zoom = _SIDE / case.box.sides[:2].max()
    width, height = (zoom * case.box.sides[:2]).round().astype(int).tolist()
    picture = Image.new(
        "RGB", (max(width, 140) + 2 * _MARGIN, height + _CAPTION + _MARGIN), "white"
    )
    draw = ImageDraw.Draw(picture)
    draw.text((_MARGIN, 3), f"{name}, frame {frame}", "black")
    draw.rectangle([_MARGIN, _CAPTION, _MARGIN + width, _CAPTION + height], outline="silver")
    velocities = case.box.displacement(path[max(frame, 1)], path[max(frame, 1) - 1])
    shares = np.nan_to_num(np.linalg.norm(velocities, axis=-1) / fastest)
    stops = np.linspace(0, 1, len(_SLOW_TO_FAST))
    colours = np.column_stack([np.interp(shares, stops, ramp) for ramp in _SLOW_TO_FAST.T])
    colours = np.where(is_kinematic(types)[:, None], 150, colours).astype(int)
    places = np.nan_to_num(zoom * (path[frame, :, :2] - case.box.low[:2])).clip(-_SIDE, 2 * _SIDE)
    radius = np.clip(0.25 * zoom * case.radius, 1, 3.5)
    for (x, y), colour in zip(places.tolist(), colours.tolist(), strict=True):
        draw.circle((_MARGIN + x, _CAPTION + height - y), radius, tuple(colour))
    return np.asarray(picture)
