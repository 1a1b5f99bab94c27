"""Noticing deep images that use only a sliver of their range, such as 12 bits stored in 16."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from eqtrain._base.errors import InputError
from eqtrain.data import prefetch
from eqtrain.data.formats import decoding

# A quarter of the 256 levels, which is what 14 bits in 16 come to.
MAX_FLAT_CONTRAST = 64


class _Extent(NamedTuple):
    least: float
    most: float
    room: float
    """The distance from black to white."""


def describe_unused_bits(flat: Sequence[str], others: Sequence[str]) -> list[str]:
    """The problem, if the deep files among these images all stay in a quarter of their range.

    Args:
        flat: The paths of the images whose levels differ by at most `MAX_FLAT_CONTRAST`.
        others: Those of the other images. One deep file among them shows that the range is used.
    """
    if not flat:
        return []
    measured = prefetch.map_with_progress(lambda i: _measure(flat[i]), len(flat), "Measuring")
    extents = {path: x for path, x in zip(flat, measured, strict=True) if x is not None}
    if not extents or any(map(_measure, others)):
        return []
    least, most = min(x.least for x in extents.values()), max(x.most for x in extents.values())
    low, room = min(least, 0), min(x.room for x in extents.values())
    if not 0 < most - low < room / 4:
        return []
    found = f"The values of {len(extents):,} deep images, such as {next(iter(extents))},"
    if least < 0:
        return [
            f"{found} run only from {least:g} to {most:g}, so they are read as nearly one grey. "
            "Set pixel_range to the values of black and white."
        ]
    return [f"{found} reach only {most:g}. {advice(most)}"]


def advice(most: float) -> str:
    """What to do about deep images whose highest value is `most`."""
    bits = next(bits for bits in itertools.count(8, 2) if most < 2**bits)  # As sensors have.
    return (
        f"They seem to hold {bits} bits, and lose most of their contrast. "
        f"If so, set pixel_range to (0, {2**bits - 1})."
    )


def _measure(path: str) -> _Extent | None:
    """The extent of a file of 16 bits or more that has no window of its own."""
    with contextlib.suppress(InputError):  # The name may be a row of an array, and no file.
        samples = decoding.read_deep(path)
        if samples and samples.window is None and samples.high - samples.low >= 2**15:
            values = samples.values
            return _Extent(values.min().item(), values.max().item(), samples.high - samples.low)
    return None
