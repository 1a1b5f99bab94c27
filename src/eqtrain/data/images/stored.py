"""Images as they are stored, and the one way in which they become pixels."""

import abc
import contextlib
import copy
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int, UInt8

from eqtrain.data.collating import is_pillow_image
from eqtrain.data.combining import Subset
from eqtrain.data.formats import decoding
from eqtrain.data.images.conventions import Convention, has_channels_first
from eqtrain.data.prefetch import map_with_progress
from eqtrain.data.source import Source, evenly_spaced

_OWNER_IN_PATH = re.compile(r"(?<![^/_-])(?:patient|subject|sub)[-_ ]?\d+")


class Decoding(NamedTuple):
    """How all images of a data set are read."""

    channels: int | None = None
    """`None` leaves each file its own."""
    pixel_range: tuple[float, float] | None = None
    """The user's, which also applies to files."""
    convention: Convention = Convention(False, 0, 255)
    """That of arrays."""


class StoredImages(Source):
    """A source of pixels. Checkpoints hold the `fingerprint` that each subclass defines."""

    decoding = Decoding()
    channels_first: bool | None = None
    """Where arrays have their channels, if the format fixes that."""
    is_decoded = False
    """Whether it holds pixels as a source gives them, so that no option applies."""
    sample_size = 64
    """How many images it is cheap enough to look at when opening."""
    paths: Sequence[str] = ()
    """Each image's path within the data set, if it has one."""
    faults: Mapping[int, str] = {}
    """Why some examples have no image."""

    @abc.abstractmethod
    def stored(self, index: int) -> Any:
        """The path of a file, the bytes of one, an array, or a Pillow image."""

    def stored_batch(self, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
        """Needed only if it `_reads_batches`."""
        raise NotImplementedError

    def as_file(self, index: int, stored: str | bytes) -> tuple[str, bytes | None]:
        """A `stored` file as the functions of `decoding` take it."""
        return (stored, None) if isinstance(stored, str) else (self.name(index), stored)

    def sizes(self, rows: Sequence[int]) -> Int[np.ndarray, " rows"] | None:
        """How many bytes these images are stored in, if that is known without reading them."""
        return None

    def places(self) -> Iterable[Hashable] | None:
        """Where each image came from, if two examples can have the same."""
        return None

    def owners(self) -> list[str]:
        """Whose each image is, by a path like `patient7/1.png` or a DICOM header, or nothing."""
        if _OWNER_IN_PATH.search("/".join(self.paths).lower()):
            return [
                found[0] if (found := _OWNER_IN_PATH.search(x.lower())) else "" for x in self.paths
            ]

        def patient(index: int) -> str:
            with contextlib.suppress(decoding.UnreadableImage):
                if isinstance(stored := self.stored(index), str | bytes):
                    return decoding.read_patient(*self.as_file(index, stored))
            return ""

        files = itertools.takewhile(lambda x: isinstance(x[1], str | bytes), self.sample(16))
        if not any(patient(index) for index, _ in files):
            return []
        return list(map_with_progress(patient, range(len(self)), "Reading the patients"))

    def select(self, rows: Int[np.ndarray, " subset"]) -> Source:
        return Subset(self, rows)

    def decoded_by(self, decoding: Decoding) -> Self:
        decoded = copy.copy(self)
        decoded.decoding = decoding
        return decoded

    def sample(self, count: int) -> Iterator[tuple[int, Any]]:
        rows = (
            [x for x in range(len(self)) if x not in self.faults]
            if self.faults
            else range(len(self))
        )
        for index in map(rows.__getitem__, evenly_spaced(len(rows), count)):
            with contextlib.suppress(decoding.UnreadableImage):  # Its turn will report it.
                yield index, self.stored(index)

    def example(self, index: int) -> UInt8[np.ndarray, "height width channels"]:
        stored, (channels, pixel_range, convention) = self.stored(index), self.decoding
        if isinstance(stored, str | bytes):
            return decoding.decode(*self.as_file(index, stored), channels, pixel_range)
        if is_pillow_image(stored):
            return decoding.to_array(stored, None, pixel_range=pixel_range)
        # This refuses a shape that is unlike the sample's.
        has_channels_first(self.name(index), stored.shape, convention.channels_first)
        return convention.apply(stored[None], lambda _: self.name(index))[0]

    def take(
        self, indices: Int[np.ndarray, " batch"]
    ) -> UInt8[np.ndarray, "batch height width channels"]:
        if not self._reads_batches:
            return super().take(indices)
        images = self.stored_batch(indices)
        return self.decoding.convention.apply(images, lambda row: self.name(int(indices[row])))
