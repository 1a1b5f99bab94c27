"""Other libraries' data sets, as they really are. Each test skips if its library is absent."""

import contextlib
import itertools

import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from tests.data.reading import column
from tests.models import KEY, assert_identical, linear, one_device, points

pytestmark = pytest.mark.filterwarnings("ignore", "error::eqtrain.EqtrainWarning")

LABELS = [0, 1, 1, 0, 1, 0, 0, 1]


@pytest.fixture
def images(noise):
    return noise(8, 6, 7, 3)


def assert_loads(dataset, expected):
    """`dataset` gives the batches of the arrays `expected`, with and without threads."""
    batches = [et.Loader(expected, 4).batch(n) for n in range(5)]
    for workers in 0, 4:
        with contextlib.closing(iter(et.Loader(dataset, 4, workers=workers))) as loaded:
            np.testing.assert_equal(list(itertools.islice(loaded, 5)), batches)


def assert_opens(source, images, classes):
    np.testing.assert_array_equal(column(source, "image"), images, strict=True)
    assert (source.labels.tolist(), source.classes) == (LABELS, classes)


def test_pytorch(images):
    torch = pytest.importorskip("torch")
    x, y = torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS)
    dataset = torch.utils.data.TensorDataset(x, y)
    assert_loads(dataset, (x.numpy(), y.numpy()))
    assert_loads({"x": x}, {"x": x.numpy()})
    assert_loads(torch.utils.data.Subset(dataset, range(4)), (x.numpy()[:4], y.numpy()[:4]))
    for data in dataset, (x, y):
        assert_opens(et.data.open_images(data).train, images, ("0", "1"))


@pytest.mark.parametrize("form", [None, "numpy"])
def test_hugging_face(form, images):
    datasets = pytest.importorskip("datasets")
    tokens = np.arange(24).reshape(8, 3)
    table = {"img": list(map(Image.fromarray, images)), "label": LABELS, "tokens": tokens.tolist()}
    negatives = table | {"img": list(map(Image.fromarray, 255 - images))}
    classes = datasets.ClassLabel(names=["dog", "cat"])
    dataset, others = (
        datasets.Dataset.from_dict(x).cast_column("label", classes).with_format(form)
        for x in (table, negatives)
    )
    assert_loads(dataset, {"img": images, "label": np.array(LABELS), "tokens": tokens})
    splits = datasets.DatasetDict(train=others, validation=dataset)
    assert_opens(et.data.open_images(splits).valid, images, ("dog", "cat"))
    with pytest.raises(et.InputError, match="data sets train, validation"):
        et.Loader(splits, 4)


def test_tfds(images, tmp_path):
    tfds = pytest.importorskip("tensorflow_datasets")

    class Noise(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image, label = (
                tfds.features.Image(shape=(6, 7, 3)),
                tfds.features.ClassLabel(names=["dog", "cat"]),
            )
            features = tfds.features.FeaturesDict({"image": image, "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, download_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
                Image.fromarray(image).save(path := tmp_path / f"{index}.png")
                yield index, {"image": path, "label": label}  # Encoding would need TensorFlow.

    with pytest.MonkeyPatch.context() as patch:
        # Otherwise TFDS asks Google's storage whether it already has this data set.
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        builder = Noise(data_dir=tmp_path, file_format="array_record")
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
        splits = builder.as_data_source()
    assert_loads(splits["train"], {"image": images, "label": np.array(LABELS)})
    assert_opens(et.data.open_images(splits).train, images, ("dog", "cat"))


def test_grain_in_both_directions(images):
    grain = pytest.importorskip("grain")
    ours = et.data.open_images((images, np.array(LABELS))).train
    theirs = grain.MapDataset.source(ours).map(lambda example: example["label"] + 1)
    assert_loads(theirs, np.array(LABELS) + 1)
    np.testing.assert_array_equal(grain.MapDataset.source(ours).batch(4)[1]["image"], images[4:])


@pytest.mark.parametrize("kind", ["IterDataset", "DataLoader"])
def test_grains_iterator_resumes(tmp_path, kind):
    grain = pytest.importorskip("grain")
    examples = [{"x": x, "y": y} for x, y in zip(*points(40).values(), strict=True)]

    def batches():
        if kind == "IterDataset":
            return grain.MapDataset.source(examples).shuffle(0).repeat().batch(8).to_iter_dataset()
        sampler = grain.samplers.IndexSampler(40, shuffle=True, seed=0)
        operations = [grain.transforms.Batch(8)]
        return grain.DataLoader(data_source=Rows(examples), sampler=sampler, operations=operations)

    def fit(**options):
        step = one_device()
        config = et.FitConfig(9, quiet=True, **options)
        return et.fit(step, step.init(linear(), key=KEY), batches(), config).state

    fit(run_dir=tmp_path, stop_at=3)
    assert_identical(fit(run_dir=tmp_path), fit())


class Rows(list):
    def __repr__(self):
        return "Rows"  # Grain compares this when it resumes.


def test_pytorchs_loader_feeds_training():
    torch = pytest.importorskip("torch")
    examples = [{"x": x, "y": y} for x, y in zip(*points(16).values(), strict=True)]
    step = one_device()
    state = step.init(linear(), key=KEY)
    (event,) = et.train(step, state, torch.utils.data.DataLoader(examples, 16))
    assert_identical(event.state, step(state, points(16))[0])
