"""TensorBoard's event files, written without a background thread and trimmed on resuming."""

import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eqtrain.run.pictures import Pixels
from eqtrain.store.folder import SPLITS, RunFolder

# tensorboardX is imported only where it is used. It takes a second, or more if PyTorch is
# installed, and a run should not wait for that before its first step.


class TensorBoardLogger:
    """One TensorBoard run for each split. They share their tags, so their curves overlay."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._first_step = 0

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        self._first_step = 0 if resumed_step is None else resumed_step + 1
        for split in SPLITS:
            logs = self._folder.event_files(split)
            for log in logs:
                size = _size_up_to(self._folder.working_copy(log), self._first_step - 1)
                self._folder.truncate(log, size)
            if logs:
                self._start_file(split)

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        entries = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(split, step=step, summary={"value": entries})

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        from tensorboardX import summary

        self._write("train", step=step, summary=summary.image(name, image, dataformats="HWC"))

    def close(self) -> None:
        pass

    def _start_file(self, split: str) -> None:
        self._files[split] = self._folder.new_event_file(split)
        self._write(split, file_version="brain.Event:2")
        # A TensorBoard that is already running drops what it has read from this step on. It does so
        # only at the second such event that it sees, so a new run writes one too.
        self._write(split, step=self._first_step, session_log={"status": "START"})

    def _write(self, split: str, **fields: Any) -> None:
        from tensorboardX.record_writer import masked_crc32c

        if split not in self._files:
            self._start_file(split)
        event = _event_class()(wall_time=time.time(), **fields).SerializeToString()
        # A record is the event's length and the event, each followed by its checksum.
        parts = struct.pack("<Q", len(event)), event
        record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
        self._folder.append(self._files[split], record)


def _size_up_to(path: Path, step: int) -> int:
    """How many bytes at the start of an event file hold sound events up to `step`."""
    from tensorboardX.record_writer import masked_crc32c

    size, total, event_class = 0, path.stat().st_size, _event_class()
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack("<Q", header[:8])
            if not 0 < length <= total - file.tell() - 4:
                break
            event, checksum = file.read(length), file.read(4)
            is_sound = checksum == struct.pack("<I", masked_crc32c(event))
            if not is_sound or event_class.FromString(event).step > step:
                break
            size = file.tell()
    return size


def _event_class() -> Any:
    from tensorboardX.proto import event_pb2

    return event_pb2.Event  # pyright: ignore[reportAttributeAccessIssue]
