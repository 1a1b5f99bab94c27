import pickle

import numpy as np
import pytest

from eqtrain import InputError
from eqtrain.data import open_images
from tests.data.container_files import (
    Trap,
    image,
    npz,
    numbers,
    png,
    write_tar,
)


@pytest.mark.parametrize(
    ("names", "expected", "warning"),
    [
        (["train-10", "train-9", "val-0"], [[1, 0], [2]], None),
        (["x/train/0000", "x/validation/0000"], [[0], [1]], None),
        (["train-00000-of-00001-0123456789abcdef", "test-00000-of-00001"], [[0], [1]], None),
        (["test-0", "test-1"], [[0, 1]], None),
        (["train-0", "extra-0", "test-0", "test_hard-0"], [[0], [2]], "extra, test_hard"),
        (["photos-0", "sketches-0"], [[0, 1]], "all are training data"),
    ],
)
def test_the_names_of_shards_give_their_splits(tmp_path, names, expected, warning, recwarn):
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_tar(tmp_path / f"{name}.tar", {"a.png": png(image(number))})
    assert [numbers(part) for part in open_images(tmp_path) if part] == expected
    assert [warning in str(x.message) for x in recwarn] == [True] * bool(warning)


def test_missing_shards_are_refused(tmp_path):
    write_tar(tmp_path / "train-00000-of-00003.tar", {"a.png": png(image(0))})
    with pytest.raises(InputError, match="Only 1 of the 3"):
        open_images(tmp_path)


def test_a_tar_may_be_unsorted_and_mixed_and_its_pickles_stay_shut(tmp_path):
    members = {"a.PNG": png(image(0)), "b.npy": npz(image(1), np.save), "._a.PNG": b"x"}
    members |= {"b.json": b'{"label": "cat"}', "a.json": b'{"label": "dog"}', "README": b""}
    members |= {"a.pyd": pickle.dumps(Trap()), "c.npy": npz(np.array([Trap()]), np.save)}
    members |= {"c.json": b'{"label": "dog"}', "notes.txt": b""}
    train = open_images(write_tar(tmp_path / "a.tar", members)).train
    assert (numbers([train[0], train[1]]), train.labels.tolist()) == ([0, 1], [1, 0, 1])
    with pytest.raises(InputError, match=r"c\.npy.*object"):
        train[2]


def test_a_tar_with_two_images_for_an_example_needs_a_choice(tmp_path):
    write_tar(tmp_path / "a.tar", {"0.jpg": png(image(0)), "0.depth.png": png(image(1))})
    with pytest.raises(InputError, match="image_column"):
        open_images(tmp_path)
    assert numbers(open_images(tmp_path, image_column="depth.png").train) == [1]


def test_archives_that_are_no_webdataset_get_their_fix(tmp_path):
    members = {"cat/0.png": png(image(0)), "dog/1.png": png(image(1))}
    with pytest.raises(InputError, match="archive of image folders"):
        open_images(write_tar(tmp_path / "a.tar", members))
    with pytest.raises(InputError, match="Gunzip"):
        open_images(write_tar(tmp_path / "b.tar", members, "w:gz"))


def test_an_archive_declares_its_splits_under_any_name(tmp_path):
    members = {}
    for n, origin in enumerate([b"train", b"validation", b"train"]):
        members |= {f"{n}.png": png(image(n)), f"{n}.json": b'{"origin": "%s"}' % origin}
    train, valid, _ = open_images(write_tar(tmp_path / "a.tar", members))
    assert (numbers(train), numbers(valid)) == ([0, 2], [1])
