import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def make_images(tmp_path):
    """Writes PNG files, whatever their suffix. The n-th name is filled with the value n."""

    def make(*names, mode="L", size=(6, 5)):
        for value, name in enumerate(names):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", size, value).convert(mode).save(path, "PNG")
        return tmp_path

    return make


@pytest.fixture
def noise():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.integers(0, 256, shape, np.uint8)
