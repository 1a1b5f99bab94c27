"""TensorBoard's event files, written without a background thread and trimmed on resuming."""

import contextlib
import os
import struct
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eqtrain._base import files
from eqtrain.run.pictures import Pixels

# If PyTorch is installed, tensorboardX takes seconds to import it, for the sake of a type hint.
_hides_torch = sys.modules.setdefault("torch", None) is None  # pyright: ignore[reportArgumentType]
try:
    from tensorboardX import RecordWriter, summary
    from tensorboardX.proto import event_pb2
finally:
    if _hides_torch:
        del sys.modules["torch"]

_Event: Any = event_pb2.Event  # pyright: ignore[reportAttributeAccessIssue]


class TensorBoardLogger:
    """One TensorBoard run for each split. They share their tags, so their curves overlay."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._writers: dict[str, RecordWriter] = {}

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        for path in self._folder.glob("*/events.out.tfevents.*.eqtrain"):
            if resumed_step is None:
                path.unlink()
            else:
                os.truncate(path, _length_up_to(path, resumed_step))

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        entries = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(split, step=step, summary={"value": entries})

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        self._write("train", step=step, summary=summary.image(name, image, dataformats="HWC"))

    def close(self) -> None:
        while self._writers:
            with contextlib.suppress(OSError):  # A failed write has been reported already.
                self._writers.popitem()[1].close()

    def _write(self, split: str, **event: Any) -> None:
        folder = self._folder / split
        with files.writing(folder):
            if split not in self._writers:
                folder.mkdir(parents=True, exist_ok=True)
                # Readers take the files in the order of their names.
                name = f"events.out.tfevents.{time.time():.6f}.eqtrain"
                self._writers[split] = RecordWriter(str(folder / name))
                self._write(split, file_version="brain.Event:2")
            self._writers[split].write(_Event(wall_time=time.time(), **event).SerializeToString())
            self._writers[split].flush()


def _length_up_to(path: Path, step: int) -> int:
    """The bytes that hold whole events up to `step`. A record is length, CRC, event, CRC."""
    length = 0
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            (size,) = struct.unpack("<Q", header[:8])
            if not 0 < size <= path.stat().st_size - file.tell() - 4:
                break
            if _Event.FromString(file.read(size + 4)[:size]).step > step:
                break
            length = file.tell()
    return length
