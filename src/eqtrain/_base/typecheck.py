"""Run-time checks of annotations, array shapes included."""

import functools
import inspect
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_MISMATCH = re.compile(
    r"Type-check error whilst checking the parameters of (?P<function>\S+)\.\n"
    r".*?parameter '(?P<name>\w+)'\.\nActual value: (?P<value>.*?)\n"
    r"Expected type: (?P<hint>.*?)\.\n"
    r".*\nParameter annotations: [^\n]*(?P<rest>.*)",
    re.DOTALL,
)


def typechecked(fn: Callable[P, R]) -> Callable[P, R]:
    """Checks the arguments and result of `fn` against its annotations, on every call.

    Under `jit` the check runs while tracing, so a compiled step pays nothing. Put this
    decorator inside `jit`, not outside. `EQTRAIN_TYPECHECK=0` in the environment turns it off.

    >>> import jax.numpy as jnp
    >>> from jaxtyping import Array, Float
    >>> @typechecked
    ... def dot(a: Float[Array, " n"], b: Float[Array, " n"]) -> Float[Array, ""]:
    ...     return (a * b).sum()
    >>> dot(jnp.ones(3), jnp.ones(1))
    Traceback (most recent call last):
    jaxtyping.TypeCheckError: ...
    """
    if os.environ.get("EQTRAIN_TYPECHECK") == "0":
        return fn

    # Building a checker takes milliseconds, which would add up at import.
    @functools.cache
    def checked() -> Callable[..., Any]:
        import numpy as np
        from beartype import BeartypeConf, FrozenDict, beartype
        from jaxtyping import jaxtyped

        numbers = FrozenDict({int: int | np.integer, float: float | int | np.integer | np.floating})
        return jaxtyped(fn, typechecker=beartype(conf=BeartypeConf(hint_overrides=numbers)))

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return checked()(*args, **kwargs)
        except TypeError as error:
            if found := _MISMATCH.match(str(error)):
                raise type(error)(_condense(**found.groupdict())) from None
            if not _binds(fn, args, kwargs):
                return fn(*args, **kwargs)  # Python's own complaint names the function.
            raise

    return wrapper


def _binds(fn: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _condense(function: str, name: str, value: str, hint: str, rest: str) -> str:
    """jaxtyping's report, without the other arguments, which can take hundreds of lines."""
    value = textwrap.shorten(value, 100, placeholder=" ...")
    hint = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])|<class '|'>", "", hint)
    sizes = ", ".join(re.findall(r"(?m)^\S+=[\d(].*", rest))
    function = ".".join(re.findall(r"(?:[A-Z]\w*\.)?\w+$", function))
    message = f"The parameter {name!r} of {function} must be {hint}, but is {value}."
    return f"{message} The sizes so far: {sizes}." if sizes else message
