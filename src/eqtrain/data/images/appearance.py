"""Telling from a sample of the images how all are read: their channels, their black and white."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.data.collating import is_pillow_image
from eqtrain.data.formats import decoding, pillow
from eqtrain.data.formats.samples import Samples
from eqtrain.data.images import conventions
from eqtrain.data.images.fields import refuse
from eqtrain.data.images.stored import Decoding, StoredImages
from eqtrain.data.options import Options, warn_of_unused

_VALUES_TO_SAMPLE, _DEEP_TO_SAMPLE, _MOST_SHALLOW = 2**22, 64, 4


def find_decodings(
    origin: object, parts: Sequence[StoredImages], options: Options
) -> list[Decoding]:
    """One for each split. The first decides the range, so that all are scaled alike."""
    found, extent = [], options.pixel_range
    for images in parts:
        if images.is_decoded:
            found.append(Decoding())
            continue
        _, first = next(images.sample(images.sample_size), (0, None))
        if isinstance(first, np.ndarray):
            convention = _convention(origin, images, first, options.channels_first, extent)
            extent = convention.black, convention.white
        else:
            warn_of_unused(origin, options, "channels_first")
            convention = conventions.Convention(False, *(extent or (0, 255)))
        found.append(Decoding(None, options.pixel_range, convention))
    return found


def has_colour(images: StoredImages) -> bool:
    """Whether any image of a sample is in colour. No file is decoded."""
    for index, stored in images.sample(images.sample_size):
        with contextlib.suppress(decoding.UnreadableImage):
            if isinstance(stored, np.ndarray):
                axis = 0 if images.decoding.convention.channels_first else -1
                is_grey = stored.ndim == 2 or stored.shape[axis] <= 2
                if images._reads_batches:  # All have one shape.
                    return not is_grey
            elif is_pillow_image(stored):
                is_grey = pillow.is_grey_image(stored)
            else:
                is_grey = decoding.is_grey(*images.as_file(index, stored))
            if not is_grey:
                return True
    return False


def require_contrast(images: StoredImages) -> None:
    """Refuses images that would all be read as nearly one shade, such as 10 bits in 16."""
    least, most, shallow, name = math.inf, -math.inf, 0, ""
    for index, stored in images.sample(_DEEP_TO_SAMPLE):
        try:
            samples = _samples(images, index, stored)
        except InputError:
            continue
        if samples is None:  # A few ordinary files may lie among deep ones.
            if (shallow := shallow + 1) > _MOST_SHALLOW:
                return
            continue
        least, most = min(least, samples.values.min()), max(most, samples.values.max())
        room = samples.high - samples.low
        if (
            samples.window
            or room <= 2
            or most - min(least, 0) >= (room / 4 if room >= 2**15 else 2)
        ):
            return
        name = name or images.name(index)
    if name and most > min(least, 0):
        # Sensors have an even number of bits.
        white = 1 if most == 1 else next(2**x - 1 for x in itertools.count(8, 2) if most < 2**x)
        refuse(
            f"The values of {name} and the others run only from {least:g} to {most:g}, so they "
            "would be read as nearly one shade. Set pixel_range to black and white, such as "
            + (f"({least:g}, {most:g})." if least < 0 else f"(0, {white})."),
            "pixel_range",
        )


def _convention(
    origin: object,
    images: StoredImages,
    first: np.ndarray,
    stated: bool | None,
    extent: tuple[float, float] | None,
) -> conventions.Convention:
    where = str(getattr(images, "origin", origin))
    stated = images.channels_first if stated is None else stated
    is_first = conventions.has_channels_first(where, first.shape, stated)
    if extent is None:
        count = min(max(4, _VALUES_TO_SAMPLE // first.size), images.sample_size)
        arrays = [x for _, x in images.sample(count) if isinstance(x, np.ndarray)]
        if first.dtype.kind not in "buif":
            raise InputError(f"{where} holds {first.dtype}, but pixels are numbers.")
        extremes = np.array([(x.min(), x.max()) for x in arrays], first.dtype)
        extent = conventions.infer_range(where, extremes)
    return conventions.Convention(is_first, *extent)


def _samples(images: StoredImages, index: int, stored: Any) -> Samples | None:
    """The numbers of an array or of a deep file."""
    if isinstance(stored, np.ndarray):
        _, black, white = dataclasses.astuple(images.decoding.convention)
        return None if images.is_decoded else Samples(stored, black, white)
    if is_pillow_image(stored):
        return pillow.to_samples(stored) if stored.mode.startswith("I") else None
    return decoding.read_deep(*images.as_file(index, stored))
