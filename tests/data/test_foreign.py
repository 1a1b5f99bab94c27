import numpy as np
import pytest
from PIL import Image

from eqtrain import InputError, Loader
from eqtrain.data import digits, open_images
from tests.data.reading import column


class Pairs(list):
    """A data set in the manner of torchvision's, which counts how often it is read."""

    classes = ("cat", "dog", "fox")
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "to_example",
    [
        lambda image, label: (Image.fromarray(image), label),
        lambda image, label: (image.transpose(2, 0, 1) / 255, np.array([label])),
        lambda image, label: {"img": image.tolist(), "label": label, "id": "a"},
        lambda image, label: {"image": image, "mask": image[..., 0], "class": "abc"[label]},
    ],
)
def test_examples_as_libraries_give_them(to_example, noise):
    images, labels = noise(5, 6, 7, 3), [0, 2, 1, 1, 0]
    source = open_images(list(map(to_example, images, labels))).train
    batch = Loader(source, 5, shuffle=False).batch(0)
    np.testing.assert_array_equal(batch["image"], images, strict=True)
    assert batch["label"].tolist() == labels


def test_listed_targets_spare_a_pass_unless_they_disagree(noise):
    dataset = Pairs((image, index % 3) for index, image in enumerate(noise(600, 5, 5)))
    dataset.targets = [index % 3 for index in range(600)]
    source = open_images(dataset).train
    assert dataset.reads < 200
    assert (source.labels.tolist(), source.classes) == (dataset.targets, Pairs.classes)
    dataset.targets = [0] * 600
    np.testing.assert_array_equal(open_images(dataset).train.labels, source.labels)


def test_splits_targets_and_mixed_modes():
    grey, red = Image.new("L", (5, 5), 9), Image.new("RGB", (5, 5), "red")
    data = open_images(
        {"train": [(grey, 0.5), (red, 2.0)], "validation": [(Image.new("L", (5, 5)), 1.0)]}
    )
    batch = Loader(data.train, 2, shuffle=False).batch(0)
    assert batch["image"][:, 0, 0].tolist() == [[9, 9, 9], [255, 0, 0]]
    assert (batch["target"].tolist(), data.valid.targets.tolist()) == ([0.5, 2], [1])


def test_our_own_sources_pass_through():
    source = digits()
    assert open_images(open_images(source)).train.fingerprint == source.fingerprint
    assert column(open_images(source, channels=3).train, "image").shape == (1797, 8, 8, 3)


@pytest.mark.parametrize(
    "data, options, message",
    [
        ([(np.linspace(-2, 2, 75).reshape(3, 5, 5), 0)], {}, "from -2 to 2"),
        ([{"text": "a"}], {}, "no field that holds images"),
        ([{"image": np.zeros((5, 5)), "age": 3}], {"target_column": "agee"}, "Did you mean 'age'"),
        ({"train": [np.zeros((5, 5))], "extra": [np.zeros((5, 5))]}, {}, "train, extra"),
        ([], {}, "empty"),
        (iter([]), {}, "is no source"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(InputError, match=message):
        open_images(data, **options)


def test_pixel_range_applies_to_pillow_images():
    examples = [(Image.fromarray(np.full((8, 8), x, np.uint16)), 0) for x in (0, 819, 4095)]
    source = open_images(examples, pixel_range=(0, 4095)).train
    assert [int(example["image"].max()) for example in source] == [0, 51, 255]
    assert source.fingerprint != open_images(examples, pixel_range=(0, 65535)).train.fingerprint
