"""A model of the user's own in a recipe. A run stores its builder's name, and never imports it."""

import contextlib
import contextvars
import dataclasses
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from tyro.conf import arg

from eqtrain._base.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray


class Builder(str):
    """A function's name, which is all that is stored and compared, with the function at hand."""

    function: Any

    @staticmethod
    def of(function: Callable[..., Any]) -> "Builder":
        if not callable(function) or dataclasses.is_dataclass(type(function)):
            raise InputError(
                f"model must be a function that builds one, but is a {type(function).__name__}."
            )
        named: Any = function if hasattr(function, "__qualname__") else type(function)
        builder = Builder(f"{named.__module__}:{named.__qualname__}")
        builder.function = function
        return builder

    @staticmethod
    def imported(name: str) -> "Builder":
        """From `module:function` or `path/file.py:function`. This runs that module."""
        module, _, function = name.rpartition(":")
        file = Path(module if module.endswith(".py") else f"{module}.py")
        sys.path.insert(0, folder := str(file.parent.absolute()))
        try:
            builder = Builder(name)
            builder.function = pkgutil.resolve_name(f"{file.stem}:{function}") if module else None
            if not callable(builder.function):
                raise ValueError("it names no function")
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"--model.builder {name} cannot be imported: {error}. Give MODULE:FUNCTION, such "
                "as my_models:build for the file my_models.py in this folder."
            ) from error
        finally:
            sys.path.remove(folder)
        return builder


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The base of a program's `model` group, which lets users bring a model of their own.

    The program hands the user's function to `TrainConfig.with_model`. Where `builder` is set, it
    then calls `build_own` in place of making its own network.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True)
    ... class Config(et.TrainConfig):
    ...     model: et.kit.ModelOptions = et.kit.ModelOptions()
    >>> config = Config(100).with_model(eqx.nn.Linear)
    >>> config.model.build_own(2, 3, key=jax.random.key(0)).weight.shape
    (3, 2)

    See also: `et.TrainConfig`, `et.vision.Wrapped`.
    """

    builder: Annotated[str | None, arg(metavar="MODULE:FUNCTION")] = None
    """Run this function of yours to build the network. Later commands need the flag again."""

    # It may be renamed. What it builds is compared instead.
    free_on_resume: ClassVar[frozenset[str]] = frozenset({"builder"})

    def build_own(self, *arguments: Any, key: "PRNGKeyArray") -> Any:
        """Calls the user's function."""
        builder = self.builder if isinstance(self.builder, Builder) else _of_the_command.get()
        if builder is None:
            raise InputError(
                f"This run's model is built by {self.builder}, and eqtrain imports no code unless "
                "you name it. Give that function as --model.builder MODULE:FUNCTION, or in Python "
                "as model=."
            )
        return builder.function(*arguments, key=key)


_of_the_command = contextvars.ContextVar[Builder | None]("builder", default=None)
"""What a command that loads a run's model was given as `--model.builder`."""


@contextlib.contextmanager
def naming(name: str | None) -> Iterator[None]:
    token = _of_the_command.set(None if name is None else Builder.imported(name))
    try:
        yield
    finally:
        _of_the_command.reset(token)
