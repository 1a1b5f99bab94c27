"""A random batch from each container, at ten times the examples."""

import functools
import importlib.util
import io
import json
import struct
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import Figure, race
from eqtrain.data import ImageSource, open_images

EXAMPLES, BATCH_SIZE, BATCHES, CLASSES = 2000, 64, 8, 10


def encode(image: np.ndarray) -> bytes:
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_parquet(folder: Path, images: Sequence[np.ndarray], rows: int | None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = [{"bytes": encode(image), "path": None} for image in images]
    table = pa.table({"image": files, "label": np.arange(len(images)) % CLASSES})
    pq.write_table(table, folder / "train-00000-of-00001.parquet", row_group_size=rows)


def write_webdataset(folder: Path, images: Sequence[np.ndarray]) -> None:
    with tarfile.open(folder / "train-000.tar", "w") as archive:
        for index, image in enumerate(images):
            for field, data in ("jpg", encode(image)), ("cls", b"%d" % (index % CLASSES)):
                member = tarfile.TarInfo(f"{index}.{field}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_cifar(folder: Path, images: Sequence[np.ndarray]) -> None:
    rows = (bytes([i % CLASSES]) + x.transpose(2, 0, 1).tobytes() for i, x in enumerate(images))
    (folder / "data_batch_1.bin").write_bytes(b"".join(rows))


def write_tiny_imagenet(folder: Path, images: Sequence[np.ndarray]) -> None:
    names = [f"train/n{i % CLASSES}/images/{i}.JPEG" for i in range(len(images))]
    for name, image in zip([*names, "val/images/0.JPEG"], [*images, images[0]], strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(image))
    (folder / "val/val_annotations.txt").write_text("0.JPEG\tn0\t0\t0\t31\t31\n")


def write_lmdb(folder: Path, images: Sequence[np.ndarray]) -> None:
    import lmdb

    with lmdb.open(str(folder), map_size=2**30) as store, store.begin(write=True) as transaction:
        for index, image in enumerate(images):
            np.savez(file := io.BytesIO(), image)
            transaction.put(b"%d" % index, file.getvalue())
        transaction.put(b"keys", json.dumps(list(map(str, range(len(images))))).encode())


def write_tfds(folder: Path, images: Sequence[np.ndarray], kind: str) -> None:
    from eqtrain.data.formats.tfrecord import _checksum, _example_class

    path, records = folder / f"noise-train.{kind}-00000-of-00001", []
    for index, image in enumerate(images):
        entries = [
            {"key": "image", "feature": {"texts": {"value": [encode(image)]}}},
            {"key": "label", "feature": {"integers": {"value": [index % CLASSES]}}},
        ]
        records.append(_example_class()(features={"entries": entries}).SerializeToString())
    if kind == "tfrecord":
        pieces = (piece for record in records for piece in (struct.pack("<Q", len(record)), record))
        path.write_bytes(b"".join(x + struct.pack("<I", _checksum(x)) for x in pieces))
    else:
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(path), "group_size:1")
        for record in records:
            writer.write(record)
        writer.close()
    features = {"image": {"image": {}}, "label": {"classLabel": {"numClasses": CLASSES}}}
    splits = [{"name": "train", "shardLengths": [len(images)]}]
    info = {"name": "noise", "fileFormat": kind, "splits": splits}
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    (folder / "dataset_info.json").write_text(json.dumps(info))


# Each format's writer, and the module that it needs. All write one shard, which is the hard case.
WRITERS: dict[str, tuple[Callable[[Path, Sequence[np.ndarray]], None], str]] = {
    "Parquet, groups of 100 rows": (functools.partial(write_parquet, rows=100), "pyarrow"),
    "Parquet, one group": (functools.partial(write_parquet, rows=None), "pyarrow"),
    "WebDataset": (write_webdataset, "tarfile"),
    "CIFAR": (write_cifar, "numpy"),
    "Tiny-ImageNet": (write_tiny_imagenet, "PIL"),
    "MiniVAE's LMDB": (write_lmdb, "lmdb"),
    "TFDS, TFRecord": (functools.partial(write_tfds, kind="tfrecord"), "google_crc32c"),
    "TFDS, ArrayRecord": (functools.partial(write_tfds, kind="array_record"), "array_record"),
}


def figures() -> Iterator[Figure]:
    case, rng = "A random batch at ten times the examples", np.random.default_rng(0)
    images = list(rng.integers(0, 256, (10 * EXAMPLES, 32, 32, 3), np.uint8))

    def read(source: ImageSource) -> None:
        for indices in rng.integers(len(source), size=(BATCHES, BATCH_SIZE)):
            source.take(indices)

    for name, (write, module) in WRITERS.items():
        if importlib.util.find_spec(module) is None:
            yield Figure(case, name, [], note=f"needs {module}")
            continue
        with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
            write(Path(few), images[:EXAMPLES])
            write(Path(many), images)
            seconds = race({x: functools.partial(read, open_images(x).train) for x in (few, many)})
        values = [large / small for small, large in zip(*seconds.values(), strict=True)]
        milliseconds = 1000 * np.median(seconds[many]) / BATCHES
        yield Figure(case, name, values, note=f"{milliseconds:.3g} ms")
