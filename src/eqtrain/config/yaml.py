"""Reading YAML as people type it."""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import yaml

from eqtrain._base.errors import InputError
from eqtrain._base.paths import as_path
from eqtrain._base.text import decode
from eqtrain.config.values import Scalar, parsed_values

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """YAML 1.1 takes `1e-4` for text, `010` for eight and `1:30` for ninety. This does not."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [
            (tag, rule) for tag, rule in rules if not tag.endswith(("int", "float", "timestamp"))
        ]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value).replace("-", "_"), key.start_mark.line + 1
            if name in lines:
                raise InputError(
                    f"the key {key.value!r} is on lines {lines[name]} and {line}. Keep one."
                )
            lines[name] = line
        return super().construct_mapping(node, deep)


_DIGITS = r"\d+(_\d+)*"
_FLOAT = rf"(({_DIGITS}\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF|nan|NaN|NAN))"
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), "-+0123456789")
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(rf"[-+]?{_FLOAT}$"), "-+.0123456789")
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("None$"), "N")


def _construct_scalar(loader: Any, node: Any) -> Scalar:
    kind = node.tag.removeprefix(_TAG)
    value = int(node.value) if kind == "int" else getattr(loader, f"construct_yaml_{kind}")(node)
    return Scalar(value, node.value)


def _construct_text(loader: Any, node: Any) -> Scalar | str:
    """Text, or a `Scalar` if only its quotes keep it from being a number or a truth value."""
    text = loader.construct_scalar(node)
    tag = loader.resolve(yaml.ScalarNode, text.strip(), (True, False))
    if tag.removeprefix(_TAG) not in ("int", "float", "bool"):
        return text
    return Scalar(_construct_scalar(loader, yaml.ScalarNode(tag, text.strip())).value, text, True)


_Loader.add_constructor(f"{_TAG}str", _construct_text)
for _kind in ("int", "float", "bool"):
    _Loader.add_constructor(_TAG + _kind, _construct_scalar)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `read_yaml`, or another reader, would take for something else."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: yaml.SafeDumper.yaml_implicit_resolvers.get(first, []) + rules
        for first, rules in _Loader.yaml_implicit_resolvers.items()
    }


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[Any, Any]:
    """Reads the mapping in a YAML file as `--config` does. Reading it runs no code.

    Use it for another program's settings. Unlike PyYAML, this takes `1e-4` for a number, refuses a
    repeated key, and reports a fault as an `InputError` with its line.

    >>> from pathlib import Path
    >>> _ = Path("theirs.yaml").write_text("lr: 1e-4")
    >>> et.kit.read_yaml(Path("theirs.yaml"))
    {'lr': 0.0001}

    See also: `et.load_config`, `et.TrainConfig`.
    """
    return parsed_values(read_scalars(as_path(path)))


def read_scalars(path: Path) -> dict[Any, Any]:
    """Like `read_yaml`, but with a `Scalar` for each number, which remembers how it was written."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES:,} bytes, so it is no configuration.")
        text = decode(raw)
        # A setting that was pasted from a web page may have a no-break space after its colon.
        text = re.sub("(?<=:)\xa0", " ", text)
        content = copy.deepcopy(_parse(text))
    except OSError as error:
        raise InputError(f"Cannot read the configuration {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(
            f"{path}, line {line}, is no valid YAML: {error.problem}.{hint}"
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold lines like `steps: 100`, with a space after the colon.")
    return content or {}


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> Any:
    """A command reads its run's configuration many times, and PyYAML is slow."""
    _require_bounded_size(text)
    return yaml.load(text, _Loader)


def _require_bounded_size(text: str) -> None:
    """Refuses deep nesting, and aliases that expand to a huge document, before it is built."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor is infinite.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(
                f"it nests deeper than {MAX_DEPTH} levels or expands to over {MAX_VALUES:,} "
                "values, so it is no configuration."
            )
