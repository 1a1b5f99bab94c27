"""RandAugment, beside computing every operation and selecting one."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from benchmarks.measuring import Figure, race, ratios
from eqtrain.vision import RandAugment
from eqtrain.vision.augment import edits
from eqtrain.vision.augment.operations import IMAGENET, Given

BATCH, SIDE, LAYERS = 32, 224, 4


@dataclasses.dataclass(frozen=True)
class Selecting(RandAugment):
    """What `vmap` makes of a `switch`, except that its branches share one histogram."""

    def _apply(self, index: Array, planes: Array, key: PRNGKeyArray) -> Array:
        uniform = jax.random.uniform(key, (4,))
        given = Given(
            planes.shape[1:], jax.vmap(edits.histogram)(planes), self.magnitude / 10, uniform
        )
        changes = (IMAGENET[name](given) for name in self.operations)
        results = (edits.apply(edit, planes, fill=128, bilinear=False) for edit in changes)
        return jax.lax.select_n(index, *results)


def figures() -> Iterator[Figure]:
    pixels = np.random.default_rng(0).integers(20, 220, (BATCH, SIDE, SIDE, 3), np.uint8)
    images, keys = jax.device_put(pixels), jax.random.split(jax.random.key(0), BATCH)
    ours, selecting = (jax.jit(jax.vmap(form(LAYERS))) for form in (RandAugment, Selecting))
    contenders = {
        "eqtrain": lambda: ours(images, keys),
        "all, then select": lambda: selecting(images, keys),
    }
    np.testing.assert_allclose(*(np.int16(run()) for run in contenders.values()), atol=1)
    yield from ratios(f"RandAugment, {LAYERS} layers, {BATCH} images of {SIDE}²", race(contenders))
