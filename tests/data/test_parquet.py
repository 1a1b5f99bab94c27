from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from eqtrain import EqtrainWarning, InputError
from eqtrain.data import open_images
from tests.data.container_files import (
    numbers,
    write_parquet,
)


@pytest.mark.parametrize("rows", [None, 7, 130])
def test_parquet_rows_are_found_in_groups_of_any_size(tmp_path, rows):
    shown = [x % 16 for x in range(300)]
    train = open_images(write_parquet(tmp_path / "a.parquet", shown, rows=rows)).train
    order = np.random.default_rng(0).permutation(300)
    with ThreadPoolExecutor(4) as pool:
        assert numbers(pool.map(train.__getitem__, order)) == (order % 16).tolist()


def test_parquet_that_unpacks_to_far_more_than_its_size_is_refused(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table({"image": [bytes(2**26 + 1)]})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", write_statistics=False)
    with pytest.raises(InputError, match=r"a\.parquet is too large"):
        open_images(tmp_path)


def test_shards_that_number_their_classes_differently_agree_by_name(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", [0, 1, 2], ["b", "a", "a"], label=[0, 1, 2])
    write_parquet(tmp_path / "test-0.parquet", [3, 4], ["a", "b"], label=[0, 1])
    data = open_images(tmp_path)
    assert data.test.classes == ("b", "a", "a (2)")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 2], [1, 0])


@pytest.mark.parametrize("gap", [-1, None, 2])
def test_unlabelled_examples_are_left_out_only_on_request(tmp_path, gap):
    write_parquet(tmp_path / "a.parquet", [0, 1, 2], ["a", "b"], label=[1, gap, 0])
    with pytest.raises(InputError, match=r"(?s)record 1 of.*skip_bad_rows"):
        open_images(tmp_path)
    with pytest.warns(EqtrainWarning, match="Left out 1"):
        train = open_images(tmp_path, skip_bad_rows=True).train
    assert (numbers(train), train.labels.tolist()) == ([0, 2], [1, 0])


def test_fields_give_splits_tags_and_targets(tmp_path):
    lists = {"tags": [[0, 1], [1], []], "box": [[1.0, 2], [3, 4], [5, 6]], "labels": [["x"]] * 3}
    write_parquet(
        tmp_path / "a.parquet", [0, 1, 2], ["a", "b"], Usage=["train", "val", "train"], **lists
    )
    data = open_images(tmp_path, tag_columns="tags", target_columns="box")
    assert (numbers(data.train), numbers(data.valid)) == ([0, 2], [1])
    assert data.train.classes == data.valid.classes == ("a", "b")
    assert (data.train.tags.tolist(), data.valid.tags.tolist()) == ([[1, 1], [0, 0]], [[0, 1]])
    assert data.train.targets.tolist() == [[1, 2], [5, 6]]
    whole = open_images(tmp_path, split_column="").train  # Lists of one class each are labels.
    assert (whole.classes, whole.labels.tolist()) == (("x",), [0, 0, 0])


def test_several_data_sets_in_one_folder_are_not_merged(tmp_path):
    for name in "small", "large":
        write_parquet(tmp_path / name / "train-00000-of-00001.parquet", [0])
    with pytest.raises(InputError, match="large/train, small/train"):
        open_images(tmp_path)
