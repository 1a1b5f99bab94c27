"""Writes what `containers.tar.xz` holds, with TFDS, Hugging Face's datasets and webdataset.

Run it where those are installed, and without a network, with the folder to write as its argument.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}

import datasets
import numpy as np
import tensorflow_datasets as tfds
import webdataset
from PIL import Image

tfds.core.utils.gcs_utils._is_gcs_disabled = True

CLASSES = ["zebra", "ant", "mole"]
SIZES = {"train": 6, "validation": 3, "test": 2}


def image(number):
    return (np.arange(5 * 6 * 3).reshape(5, 6, 3) + 10 * number).astype(np.uint8)


def rows(split):
    for number in range(SIZES[split]):
        label = -1 if split == "test" else number % 3
        yield {"image": image(number), "label": label, "number": number, "age": number / 2}


class Animals(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "label": tfds.features.ClassLabel(names=CLASSES),
            "number": np.int64,
            "age": np.float32,
            "about": {"owner": tfds.features.Text()},
            "tensor": tfds.features.Tensor(shape=(5, 6, 3), dtype=np.uint8),
            "raw": tfds.features.Tensor(shape=(5, 6, 3), dtype=np.float32, encoding="zlib"),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {split: self._generate_examples(split) for split in SIZES}

    def _generate_examples(self, split):
        for row in rows(split):
            more = {"tensor": row["image"], "raw": (row["image"] / 255).astype(np.float32)}
            yield row["number"], row | more | {"about": {"owner": f"{split}{row['number'] // 2}"}}


def main(folder):
    for name in "tfrecord", "array_record":
        with tempfile.TemporaryDirectory() as downloads:
            Animals(data_dir=folder / name, file_format=name).download_and_prepare(
                download_dir=downloads,
                download_config=tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False),
            )
    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=CLASSES),
        number=datasets.Value("int64"),
        age=datasets.Value("float32"),
    )
    (folder / "webdataset").mkdir()
    for split in SIZES:
        examples = [row | {"image": Image.fromarray(row["image"])} for row in rows(split)]
        table = datasets.Dataset.from_list(examples, features)
        for shard in range(2):
            path = folder / f"parquet/data/{split}-{shard:05}-of-00002.parquet"
            table.shard(2, shard).to_parquet(path)
        with webdataset.TarWriter(str(folder / f"webdataset/animals-{split}-000.tar")) as writer:
            for row in rows(split):
                about = {"number": row["number"], "age": row["age"]}
                key = f"{split}/{row['number']:04}"
                writer.write(
                    {"__key__": key, "png": row["image"], "cls": row["label"], "json": about}
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
