"""Translating MiniVAE's YAML files into our options. This imports no JAX."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import eqtrain as et

_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "off", "0"], False)


def _number(value: Any) -> float:
    return float(str(value))  # MiniVAE takes numbers in quotes too.


def _whole(value: Any) -> int:
    if not (number := _number(value)).is_integer():
        raise ValueError(value)
    return int(number)


def _wholes(value: Any) -> list[int]:
    if not isinstance(value, list):
        raise ValueError(value)
    return [_whole(item) for item in value]


def _truth(value: Any) -> bool:
    return _TRUTHS[str(value).lower()]


def _path(value: Any) -> Path:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(value)
    return Path(str(value)).expanduser()


_KINDS: dict[Callable[[Any], Any], str] = {
    _number: "a number",
    _whole: "a whole number",
    _wholes: "a list of whole numbers in square brackets",
    _truth: "true or false",
    _path: "a path",
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "encoder_sizes": _wholes,
    "encoder_strides": _wholes,
    "decoder_sizes": _wholes,
    "decoder_strides": _wholes,
    "latent_size": _whole,
    "dropout": _number,
    "shape": _wholes,
    "dataset_path": _path,
    "num_workers": _whole,
    "batch_size": _whole,
    "alpha": _number,
    "peak_learning_rate": _number,
    "end_learning_rate": _number,
    "warmup_steps": _whole,
    "total_steps": _whole,
    "weight_decay": _number,
    "use_half_precision": _truth,
    "loss_scale_period": _whole,
    "initial_loss_scale_log2": _whole,
}
_OPTIONAL = "total_steps", "loss_scale_period", "initial_loss_scale_log2"


def is_minivae(values: Mapping[str, Any]) -> bool:
    """Whether a file has most of MiniVAE's keys.

    Only two of them are options of ours. One or two more, such as a `weight_decay` outside its
    group, are slips in a file of ours, and get the usual advice.
    """
    return len(values.keys() & _READERS.keys()) > len(_READERS) / 2


def translate(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Our options for the `values` of MiniVAE's file at `path`."""
    theirs = _read(values, path)
    _require_same_function(theirs, path)
    loss_scale = {}
    if theirs["loss_scale_period"] is not None:
        loss_scale["period"] = theirs["loss_scale_period"]
    if (exponent := theirs["initial_loss_scale_log2"]) is not None:
        if abs(exponent) > 126:
            raise et.InputError(
                f"{path}: initial_loss_scale_log2 is {exponent}, but 2 to that power is beyond "
                "float32. The usual value is 15."
            )
        loss_scale["initial"] = 2.0**exponent
    return {
        "data": _find_store(theirs["dataset_path"], path),
        "read": {"channels_first": False},
        "image_size": theirs["shape"][:2],
        "channels": theirs["shape"][2],
        "workers": theirs["num_workers"],
        "batch_size": theirs["batch_size"],
        "steps": theirs["total_steps"],
        "alpha": theirs["alpha"],
        "precision": "f16" if theirs["use_half_precision"] else "f32",
        "loss_scale": loss_scale,
        "model": {
            "encoder_widths": theirs["encoder_sizes"],
            "encoder_strides": theirs["encoder_strides"],
            "decoder_widths": theirs["decoder_sizes"],
            "decoder_strides": theirs["decoder_strides"],
            "latent_channels": theirs["latent_size"],
            "dropout": theirs["dropout"],
        },
        "optimizer": {
            "name": "adamw",
            "momentum": 0.9,
            "beta2": 0.999,
            "decay_share": et.OptimizerConfig.decay_share,
            "schedule": "constant" if theirs["total_steps"] is None else "cosine",
            "learning_rate": theirs["peak_learning_rate"],
            "final_rate": theirs["end_learning_rate"],
            "warmup": theirs["warmup_steps"],
            "weight_decay": theirs["weight_decay"],
        },
    }


def _read(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The value of each of MiniVAE's keys in its type, or `None` for an absent optional one."""
    if unknown := [str(key) for key in values if key not in _READERS]:
        warnings.warn(
            f"{path} is read as a file of MiniVAE. These keys have no counterpart there, and are "
            f"ignored: {', '.join(unknown)}. Give any further options as flags.",
            et.EqtrainWarning,
            stacklevel=1,
        )
    if absent := [key for key in _READERS if values.get(key) is None and key not in _OPTIONAL]:
        raise et.InputError(
            f"{path} is a file of MiniVAE, but has no value for {', '.join(absent)}. Add that."
        )
    read = dict.fromkeys(_READERS)
    for key, reader in _READERS.items():
        if (value := values.get(key)) is not None:
            with contextlib.suppress(ValueError, KeyError):
                read[key] = reader(value)
            if read[key] is None:
                raise et.InputError(f"{path}: {key} must be {_KINDS[reader]}, but is {value!r}.")
    return read


def _require_same_function(theirs: Mapping[str, Any], path: Path) -> None:
    """Refuses the models that MiniVAE can build and we cannot."""
    if len(shape := theirs["shape"]) != 3 or shape[2] not in (1, 3):
        raise et.InputError(
            f"{path}: shape is {shape}, but eqtrain's VAE takes only grey or RGB images, whose "
            "shape is [height, width, 1] or [height, width, 3]."
        )
    for key in ("encoder_strides", "decoder_strides"):
        if set(theirs[key]) - {1, 2}:
            raise et.InputError(
                f"{path}: {key} is {theirs[key]}, but the blocks of eqtrain's VAE have strides of "
                "only 1 or 2, so it cannot compute the same function."
            )


def _find_store(store: Path, file: Path) -> Path:
    """MiniVAE looks in the working directory, which is usually a folder above its `file`."""
    if not store.exists():
        for folder in file.resolve().parents:
            if (folder / store / "data.mdb").is_file():
                print(f"dataset_path, {store}, is found in {folder}.", file=sys.stderr)
                return folder / store
    return store
