"""Taking options over from an earlier run."""

import dataclasses
import operator
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from eqtrain._base.errors import abridge
from eqtrain.config.flags import as_flag
from eqtrain.run.config import is_asked


def expand(config: Any, names: Iterable[str]) -> Iterator[str]:
    """`names`, with the name of each group replaced by those of its options."""
    for name in names:
        value = operator.attrgetter(name)(config)
        if dataclasses.is_dataclass(value):
            yield from expand(config, (f"{name}.{x.name}" for x in dataclasses.fields(value)))
        else:
            yield name


def is_open(config: Any, name: str) -> bool:
    """Whether an option is None, or is at its default without the user having put it there."""
    get = operator.attrgetter(name)
    if get(config) is None:
        return True
    has_default = hasattr(type(config), name.partition(".")[0])
    return has_default and not is_asked(config, name) and get(config) == get(type(config))


def differing(config: Any, source: Any, names: Iterable[str]) -> dict[str, Any]:
    """The values of `source` for those of `names` in which it differs from `config`."""
    getters = {name: operator.attrgetter(name) for name in names}
    return {name: get(source) for name, get in getters.items() if get(source) != get(config)}


def changes(config: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `dataclasses.replace` that give `config` these values, by dotted names.

    A group changes in one go, since its options may only be valid together.
    """
    own, groups = {}, {}
    for name, value in values.items():
        first, _, rest = name.partition(".")
        if rest:
            groups.setdefault(first, {})[rest] = value
        else:
            own[first] = value
    for name, inner in groups.items():
        group = getattr(config, name)
        own[name] = dataclasses.replace(group, **changes(group, inner))
    return own


def as_flags(values: Mapping[str, Any]) -> str:
    """Options as in a message, such as `--model.name resnet4, --image-size 8 8`."""

    def words(value: Any) -> str:
        if isinstance(value, tuple):
            return abridge(map(words, value), limit=6, separator=" ") or "()"
        return f"{value:.4g}" if isinstance(value, float) else shlex.quote(str(value))

    return ", ".join(f"{as_flag(name)} {words(x)}" for name, x in values.items())
