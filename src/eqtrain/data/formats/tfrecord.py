"""TFRecord and ArrayRecord files, and the `tf.train.Example` in each record, without TensorFlow."""

import functools
import struct
import threading
from pathlib import Path
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError, import_extra
from eqtrain.data.formats import contents, stored

# Before a record come its length and the checksum of that. After it comes its own checksum.
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_MAX_OPEN_READERS = 128
# The part of TensorFlow's schema that is needed, in the text format of protocol buffers.
_SCHEMA = """
name: "example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "texts" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "integers" number: 3 type_name: "Integers" }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "entries" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


class TFRecordFile:
    """The records of a TFRecord file. It has no index, so opening it steps through the lengths."""

    def __init__(self, path: Path) -> None:
        self._path, starts = path.absolute(), [0]
        with stored.reading(path), path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, checksum = _HEADER.unpack(header)
                end = starts[-1] + _HEADER.size + length + _CHECKSUM.size
                if checksum != _checksum(header[:8]) or end > size:
                    break
                starts.append(file.seek(end))
        if starts[-1] != size:
            raise InputError(f"{path} breaks off at record {len(starts) - 1:,}. Restore the file.")
        self._starts = np.array(starts)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def read(self, index: int, name: str, *, verify: bool = True) -> bytes:
        start, end = self._starts[index : index + 2].tolist()
        data = contents.read_range(self._path, start, end - start, name)
        record = data[_HEADER.size : -_CHECKSUM.size]
        if verify and data[-_CHECKSUM.size :] != _CHECKSUM.pack(_checksum(record)):
            raise contents.unreadable(name, "its checksum is wrong")
        return record


class ArrayRecordFile:
    """The records of an ArrayRecord file, whose library always verifies them."""

    def __init__(self, path: Path) -> None:
        with stored.reading(path):
            status = path.stat()
            self._identity = path.absolute(), status.st_mtime_ns, status.st_size
            self._size = _open_reader(*self._identity)[0].num_records()

    def __len__(self) -> int:
        return self._size

    def read(self, index: int, name: str, *, verify: bool = True) -> bytes:
        with stored.reading(self._identity[0]):
            reader, lock = _open_reader(*self._identity)
        try:
            with lock:
                (record,) = reader.read([index])
        except RuntimeError as error:
            raise contents.unreadable(name, error) from error
        contents.require_size(name, len(record))
        return record


def parse_example(record: bytes, name: str) -> dict[str, Any]:
    """The sequence of bytes, floats or integers in each feature of a `tf.train.Example`."""
    try:
        entries = _example_class().FromString(record).features.entries
    except import_extra("google.protobuf.message", extra="tfds").DecodeError as error:
        raise contents.unreadable(name, error) from error
    return {
        x.key: x.feature.texts.value or x.feature.floats.value or x.feature.integers.value
        for x in entries
    }


@functools.cache
def _example_class() -> Any:
    descriptors, pools, factory, text = (
        import_extra(f"google.protobuf.{name}", extra="tfds")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory", "text_format")
    )
    pool = pools.DescriptorPool()  # A pool of its own cannot clash with TensorFlow's.
    pool.Add(text.Parse(_SCHEMA, descriptors.FileDescriptorProto()))
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _checksum(data: bytes) -> int:
    """The CRC-32C of `data`, rotated and shifted as TFRecord stores it."""
    crc = import_extra("google_crc32c", extra="tfds").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(_MAX_OPEN_READERS)
def _open_reader(path: Path, modified: int, size: int) -> tuple[Any, threading.Lock]:
    """A reader and its lock. The time and size tell a file from one that has replaced it."""
    module = import_extra("array_record.python.array_record_module", extra="tfds")
    for_random_access = "readahead_buffer_size:0,max_parallelism:0"
    reader = module.ArrayRecordReader(str(path), for_random_access, file_reader_buffer_size=2**15)
    if not reader.ok():
        reader.close()  # This raises the cause.
    return reader, threading.Lock()
