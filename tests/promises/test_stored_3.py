"""What 0.3.0 stored opens whole."""

from pathlib import Path

import numpy as np
import pytest

from eqtrain.recipes.classify.calibration import Calibrations
from eqtrain.recipes.classify.config import Config
from tests.promises import releases, stored_3


@pytest.fixture
def release(tmp_path, monkeypatch):
    return releases.enter("format_3", tmp_path, monkeypatch)


def test_a_run_with_latecomers_terms_and_a_generator_resumes(release):
    stored_3.unfreeze("paused/unfrozen")
    assert "Resuming after step 4" in Path("paused/unfrozen/log.txt").read_text()
    releases.assert_ends_as_unbroken(release, "unfrozen")


def test_a_calibration_opens(release):
    calibration = Calibrations(Config(run_dir=Path())).at(4)
    assert calibration.tags(np.float32([[-2, 2], [-3, 3]])).tolist() == [
        [True, False],
        [False, True],
    ]
