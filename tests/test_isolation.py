"""No test sees the checkout's untracked files, the developer's home or their variables."""

from pathlib import Path

import pytest

from tests import processes


@pytest.fixture(scope="module")
def folders_of_the_module():
    folders = Path.cwd(), Path.home()
    assert not any(any(folder.iterdir()) for folder in folders)
    return folders


@pytest.mark.parametrize("turn", [1, 2])
def test_each_test_and_module_has_an_empty_folder_and_home(turn, folders_of_the_module):
    for folder in Path.cwd(), Path.home():
        assert folder not in folders_of_the_module
        assert not any(folder.iterdir())
        (folder / "left behind").touch()


def test_settings_are_cleared_and_the_tests_own_variables_are_kept():
    cleared = "EQTRAIN_TYPECHECK", "JAX_ENABLE_X64", "COLUMNS", "WANDB_MODE", "XDG_CACHE_HOME"
    kept = "EQTRAIN_KILLS", "HF_HUB_ETAG_TIMEOUT", "JAX_COMPILATION_CACHE_DIR"
    env = dict.fromkeys([*cleared, *kept, "EQTRAIN_REFERENCE"], "1")
    script = f"""
import os, tests.conftest
print(*[name for name in {cleared + kept} if name in os.environ], os.environ["EQTRAIN_REFERENCE"])
"""
    assert processes.run("-c", script, env=env).strip() == " ".join([*kept, str(Path.cwd() / "1")])
