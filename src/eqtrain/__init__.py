"""Training for Equinox: the same result on any devices, through any interruption."""

import importlib
from typing import TYPE_CHECKING, Any

_NAMES_BY_MODULE = {
    "_base.errors": "EqtrainError EqtrainWarning InputError StorageError",
    "_base.typecheck": "typechecked",
    "sharding.layout": "Layout data_parallel fsdp",
    "sharding.processes": "init_distributed",
    "data.loader": "Loader",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name == "data":
        return importlib.import_module("eqtrain.data")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'eqtrain' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"eqtrain.{_MODULE_OF[name]}"), name)
    return globals()[name]
