import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.run.logs.tables import FileLogger
from eqtrain.store.folder import RunFolder


def test_a_grid_keeps_order_and_orientation(tmp_path):
    images = np.arange(3 * 2 * 4 * 3, dtype=np.uint8).reshape(3, 2, 4, 3)
    et.save_image(tmp_path / "grid.png", et.image_grid(images, columns=2, min_height=1))
    with Image.open(tmp_path / "grid.png") as picture:
        grid = np.asarray(picture)
    assert grid.shape == (10, 14, 3)
    np.testing.assert_array_equal([grid[2:4, 2:6], grid[2:4, 8:12], grid[6:8, 2:6]], images)


def test_floats_are_clipped_and_rounded(tmp_path):
    et.save_image(tmp_path / "grey.png", np.array([[-1, 0.4 / 255, 0.6 / 255, 254.6 / 255, 2]]))
    with Image.open(tmp_path / "grey.png") as picture:
        assert np.asarray(picture).tolist() == [[0, 0, 1, 255, 255]]


def test_channels_first_and_unknown_formats_are_refused(tmp_path):
    with pytest.raises(et.InputError, match="Move the channels to the end"):
        et.save_image(tmp_path / "a.png", np.zeros((3, 8, 8)))
    with pytest.raises(et.InputError, match=r"End it in \.png"):
        et.save_image(tmp_path / "a", np.zeros((8, 8)))


def test_pictures_with_similar_names_get_a_file_each(tmp_path):
    logger = FileLogger(RunFolder(tmp_path))
    for step in 1, 2:
        for shade, name in enumerate(["a/b", "a-b", "A b"]):
            logger.log_image(step, name, np.full((2, 2, 1), shade, np.uint8))
    shades = {x.name: et.data.read_image(x).max() for x in (tmp_path / "samples").iterdir()}
    stems = "a-b", "a-b-2", "A-b-3"
    assert shades == {f"{x}_step000000{n}.png": i for i, x in enumerate(stems) for n in (1, 2)}
