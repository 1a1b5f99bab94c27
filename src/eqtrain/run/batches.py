"""Refusing what is no source of batches, before anything is compiled or written."""

from collections.abc import Iterable
from typing import Any

from eqtrain._base.errors import InputError
from eqtrain.data.loader import Loader
from eqtrain.data.source import Source
from eqtrain.step.step import Step


def require_trainable(batches: Any, step: Step) -> None:
    """Refuses batches that `step` cannot train on."""
    if isinstance(batches, Loader):
        if batches.collate is None:  # That may make any rows of its examples.
            step.definition.require_batch_size(batches.batch_size, option=" (--batch-size)")
            if step.definition.rows.shared:
                raise InputError(
                    "The step has `shared` leaves, but a Loader takes rows of all that its source "
                    "holds. Leave those out of the source, and add them in the loader's `collate`."
                )
        batches.indices(0)  # This refuses a batch that is larger than the data set.
    elif batches is None:
        step.definition.require_batch(None)
    else:
        require_batches(batches, "'batches'")


def require_batches(batches: Any, name: str) -> None:
    """Refuses what is no iterable of batches, such as a data set of single examples."""
    if _is_data_set(batches) or not _is_iterable(batches):
        raise InputError(
            f"{name} must be a Loader or an iterable of batches, but is {type(batches).__name__}. "
            "Wrap a data set as Loader(source, batch_size)."
        )


def _is_data_set(source: Any) -> bool:
    """Whether iterating over `source` would give examples or columns instead of batches."""
    columns = source if isinstance(source, tuple) and source else [source]
    return isinstance(source, dict | Source) or all(hasattr(column, "shape") for column in columns)


def _is_iterable(source: Any) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")
