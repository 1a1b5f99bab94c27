"""A trained function as a file that runs without eqtrain."""

import contextlib
import difflib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
from jaxtyping import PyTree

from eqtrain._base.errors import InputError, import_extra
from eqtrain._base.paths import as_path
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.exports import export_files
from eqtrain.exports.to_onnx.convert import to_onnx

Format = Literal["jax.export", "onnx", "safetensors"]

_FORMATS: dict[str, Format] = {".onnx": "onnx", ".safetensors": "safetensors"}
# For each format, the module that writes it, and the extra that installs that.
_WRITERS = {
    "jax.export": ("flatbuffers", "export"),
    "onnx": ("onnx", "onnx"),
    "safetensors": ("safetensors.numpy", "safetensors"),
}
# These promise a format that is not written. Any other name gets a `jax.export` artefact.
_OTHER_FORMATS = (
    *(".pt", ".pth", ".pt2", ".pte", ".torchscript", ".ckpt", ".pkl", ".pickle"),
    *(".h5", ".hdf5", ".keras", ".pb", ".tflite", ".litert", ".npy", ".npz", ".eqx", ".msgpack"),
    *(".ort", ".engine", ".trt", ".mlmodel", ".mlpackage", ".gguf", ".json"),
)


@typechecked
def export(
    path: PathLike,
    fn: Callable[..., Any],
    batch: PyTree,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes `fn`, with the weights that it closes over, for batches like `batch` of any size.

    Use it to run a model where neither its source nor eqtrain is installed.

    A name that ends in `.onnx` gives an ONNX model, and needs the extra `onnx`. Its inputs and
    outputs are named by their paths, or `input` and `output` if they are lone arrays.

    The suffix of some other format, such as `.pt`, is refused. Any other name gives a `jax.export`
    artefact, and needs the extra `export`. The artefact runs on CPU, NVIDIA GPU and TPU:
    `jax.export.deserialize(bytearray(path.read_bytes())).call(batch)`.

    Args:
        path: The file to write.
        fn: A function of a whole batch, with its model in inference mode.
        batch: An example of the input. Only its types, and its shapes after the first axis, matter.
            A `jax.ShapeDtypeStruct` with `jax.export.symbolic_shape` leaves more axes open.
        metadata: What a user of the file must know, such as the classes. It is written to
            `PATH.json`. A `vision.Preprocessing` in it is written as plain values, which can be
            applied without eqtrain.

    >>> from pathlib import Path
    >>> model = eqx.nn.PReLU(0.5)
    >>> et.export("model.jaxexport", jax.vmap(model), jnp.zeros(8))
    >>> exported = jax.export.deserialize(bytearray(Path("model.jaxexport").read_bytes()))
    >>> exported.call(jnp.array([-4.0, 1.0, 2.0])).tolist()
    [-2.0, 1.0, 2.0]

    See also: `et.save_weights`, `et.predict`.
    """
    path = as_path(path)
    format = format_of(path)
    if format == "safetensors":
        raise InputError(
            f"{path} would hold only weights, and `export` writes a function. Use `save_weights`, "
            "or a name that ends in .onnx or .jaxexport."
        )
    import_writer(format)
    properties = {} if metadata is None else {"eqtrain": export_files.to_json(dict(metadata))}
    spec = _of_any_size(batch)
    if format == "onnx":
        content = to_onnx(lambda batch: fn(batch), spec, properties)
    else:
        jitted, platforms = jax.jit(lambda batch: fn(batch)), ("cpu", "cuda", "tpu")
        with _without_source_locations():
            content = bytes(jax.export.export(jitted, platforms=platforms)(spec).serialize())
    export_files.write(path, content, metadata, format=format)


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """JAX would record the absolute path of each operation's source file."""
    option = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _of_any_size(batch: PyTree) -> PyTree:
    """The shapes of `batch` with a symbolic first axis, and its types as JAX would take them."""
    (size,) = jax.export.symbolic_shape("batch")

    def outline(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        is_open = any(map(jax.export.is_symbolic_dim, x.shape))
        return jax.ShapeDtypeStruct(x.shape if is_open else (size, *x.shape[1:]), dtype)

    return jax.tree.map(outline, batch)


def format_of(path: Path) -> Format:
    """The format that the name of `path` asks for. One that cannot be written is refused."""
    suffix = path.suffix.lower()
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    is_misspelt = difflib.get_close_matches(suffix, _FORMATS, cutoff=0.8)
    if is_misspelt or suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path} cannot be written, because there is no export to {path.suffix}. "
            "End the name in .jaxexport, .onnx or, for PyTorch, .safetensors."
        )
    return "jax.export"


def import_writer(format: Format) -> Any:
    """The module that writes `format`. If it is missing, the error says how to install it."""
    module, extra = _WRITERS[format]
    return import_extra(module, extra=extra)
