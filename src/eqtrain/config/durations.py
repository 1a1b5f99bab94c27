"""Lengths of time, given in steps or in epochs."""

import re

from eqtrain._base.errors import InputError

_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) *(ep|epochs?)|(\d+) *(steps?)?")


def in_steps(name: str, duration: int | str | None, steps_per_epoch: int | None) -> int | None:
    """The duration in steps, rounded, but never from above 0 down to 0. Errors call it `name`.

    >>> in_steps("warmup", "2.5ep", 100), in_steps("warmup", 7, None)
    (250, 7)
    """
    if duration is None:
        return None
    if isinstance(duration, int) and duration < 0:
        raise InputError(f"{name} must be at least 0, but is {duration}.")
    match = _DURATION.fullmatch(str(duration).strip())
    if not match:
        raise InputError(f"{name} is {duration!r}. Give steps, as 100, or epochs, as 5ep.")
    if match[3] is not None:
        return int(match[3])
    if steps_per_epoch is None:
        raise InputError(
            f"{name} is given in epochs, which needs a Loader's steps_per_epoch. Give it in steps."
        )
    epochs = float(match[1])
    return max(round(epochs * steps_per_epoch), int(epochs > 0))
