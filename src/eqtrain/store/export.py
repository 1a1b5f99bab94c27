"""A trained function as a file that needs only JAX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from eqtrain._base import files
from eqtrain._base.errors import import_extra
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike


@typechecked
def export(path: PathLike, fn: Callable[..., Any], batch: PyTree) -> None:
    """Writes `fn`, with the weights that it closes over, as a `jax.export` artefact.

    It runs on CPU, NVIDIA GPU and TPU, for batches like `batch` of any size:
    `jax.export.deserialize(bytearray(path.read_bytes())).call(batch)`. Needs the extra `export`.
    """
    import_extra("flatbuffers", extra="export")
    (size,) = jax.export.symbolic_shape("batch")
    spec = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), batch)
    exported = jax.export.export(
        jax.jit(lambda batch: fn(batch)), platforms=("cpu", "cuda", "tpu")
    )(spec)
    with files.replacing(Path(path)) as scratch:
        scratch.write_bytes(exported.serialize())
