"""Run-time checks of annotations, array shapes included."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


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
        return checked()(*args, **kwargs)

    return wrapper
