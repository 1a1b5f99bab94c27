"""Weights & Biases, offline."""

import contextlib

import pytest

import eqtrain as et
from tests.run.test_fit import small_fit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore", "error::eqtrain.EqtrainWarning"),
]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    settings = {"ERROR_REPORTING": "false", "MODE": "offline", "SILENT": "true"}
    settings |= dict.fromkeys(["DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def fit(tmp_path, callback=id, project="ours"):
    loggers = [et.WandbLogger(project, folder=tmp_path)]
    small_fit(2, fit={"loggers": loggers, "callbacks": [callback]})


def test_only_a_run_that_fails_is_marked_as_failed(wandb, tmp_path, monkeypatch):
    codes, finish = [], wandb.Run.finish

    def note(run, exit_code):
        codes.append(exit_code)
        finish(run, exit_code)

    monkeypatch.setattr(wandb.Run, "finish", note)
    with contextlib.suppress(ZeroDivisionError):
        fit(tmp_path, lambda event: 1 / 0)
    try:
        raise MemoryError
    except MemoryError:  # As when a program tries again with a smaller batch.
        fit(tmp_path)
    assert (codes, wandb.run) == ([1, 0], None)


def test_a_run_that_the_user_opened_gets_the_logs_and_stays_open(wandb, tmp_path):
    with wandb.init(project="ours") as run:
        fit(tmp_path)
        with pytest.warns(et.EqtrainWarning, match="'ours' is open already.* not to 'other'"):
            fit(tmp_path, project="other")
        assert wandb.run is run
        run.log({"afterwards": 1})
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(name in record.read_bytes() for name in (b"train/loss", b"afterwards"))
