"""Parquet files with images in them, as the Hugging Face hub ships its data sets."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from eqtrain.data.formats import contents, parquet
from eqtrain.data.images.fields import Field
from eqtrain.data.images.readers.shards import Records, Shard

_BINARY = ("binary", "large_binary", "binary_view")
_LISTS = ("list<", "large_list<", "fixed_size_list<")
_TEXT = ("string", "large_string", "string_view")


class ParquetShard(Shard):
    def fields(self) -> dict[str, Field]:
        classes, (_, schema) = self._classes(), self._footer
        return {x.name: Field(_kind(x.type), classes.get(x.name)) for x in schema}

    def open(self, image: str, names: Sequence[str]) -> tuple[Records, dict[str, list[Any]]]:
        metadata, schema = self._footer
        column = f"{image}.bytes" if schema.field(image).type.num_fields else image
        parquet.require_sizes(self.path, metadata, [column, *names])
        values = {name: parquet.read_values(self.path, metadata, name) for name in names}
        return _Rows(self.path, metadata, column), values

    @functools.cached_property
    def _footer(self) -> tuple[Any, Any]:
        with parquet.opened(self.path) as file:
            return file.metadata, file.schema_arrow

    def _classes(self) -> dict[str, list[str]]:
        """The names of each `ClassLabel`, which Hugging Face keeps beside the schema."""
        described = (self._footer[1].metadata or {}).get(b"huggingface", "{}")
        classes = {}
        match contents.parse_json(f"the features of {self.path}", described):
            case {"info": {"features": dict(features)}}:
                for name, feature in features.items():
                    match feature:
                        case (
                            {"_type": "ClassLabel", "names": list(names)}
                            | {"feature": {"_type": "ClassLabel", "names": list(names)}}
                            | [{"_type": "ClassLabel", "names": list(names)}]
                        ):
                            classes[name] = list(map(str, names))
        return classes


def _kind(stored: Any) -> Literal["image", "text", "number", "list", "other"]:
    types = parquet.arrow().types
    if str(stored) in _BINARY or (types.is_struct(stored) and stored.get_field_index("bytes") >= 0):
        return "image"
    if str(stored).startswith(_LISTS):
        return "list" if _kind(stored.value_type) in ("text", "number") else "other"
    stored = stored.value_type if types.is_dictionary(stored) else stored
    if types.is_integer(stored) or types.is_floating(stored) or types.is_boolean(stored):
        return "number"
    return "text" if str(stored) in _TEXT else "other"


class _Rows(Records):
    def __init__(self, path: Path, metadata: Any, column: str) -> None:
        super().__init__(path, metadata.num_rows)
        self._column = parquet.BinaryColumn(self._path, metadata, column)

    def stored(self, index: int) -> bytes:
        data = self._column[index]
        if not data:
            cause = "it holds no image, or only the path of one"
            raise contents.unreadable(self.name(index), cause)
        contents.require_size(self.name(index), len(data))
        return data
