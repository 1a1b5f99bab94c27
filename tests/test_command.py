"""What the `eqtrain` command does to its process, and `eqtrain check`."""

import json
import os
from unittest import mock

import numpy as np
import pytest

import eqtrain as et
from eqtrain import cli
from eqtrain._base import machine, process
from eqtrain.check import promises, speed
from eqtrain.program import inheritance
from tests import processes
from tests.recipes.commands import command, refusal


@pytest.mark.parametrize(
    ("platforms", "plugins", "has_card", "is_tuned"),
    [
        ("cpu", {"jax_plugins.xla_cuda13"}, True, True),
        ("cuda,cpu", set(), False, False),
        ("", {"jax_plugins.xla_cuda13"}, True, False),
        ("", {"jax_plugins.xla_cuda13"}, False, True),
        ("", {"jax_plugins.xla_rocm7"}, False, False),
        ("", set(), True, True),
    ],
)
def test_malloc_is_tuned_only_for_the_cpu(platforms, plugins, has_card, is_tuned, monkeypatch):
    monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": platforms})
    monkeypatch.setattr(machine, "_plugins", lambda: plugins)
    monkeypatch.setattr(machine, "_has_device_file", lambda *x: has_card and "nvidiactl" in x)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    with mock.patch("ctypes.CDLL") as library:
        process.keep_freed_memory()
    assert library.return_value.mallopt.called == is_tuned


def test_the_cache_keeps_the_programs_that_were_used_last(tmp_path, monkeypatch):
    (folder := tmp_path / "eqtrain").mkdir()
    read_and_written = {"a-cache": (9, 1), "b-cache": (2, 2), "c-cache": (3, 3), "notes": (0, 0)}
    for name, times in read_and_written.items():
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, times)
    monkeypatch.setattr(process, "_CACHE_BYTES", 250)
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    process.cache_compilations()
    assert sorted(path.name for path in folder.iterdir()) == ["a-cache", "c-cache", "notes"]


@pytest.mark.slow
def test_check_keeps_every_promise_and_writes_one_file(tmp_path):
    flags = "--width", 64, "--seconds", 0
    processes.run("-m", "eqtrain", "check", *flags, devices=2, cwd=tmp_path)
    (path,) = tmp_path.iterdir()
    report = json.loads(path.read_text())
    assert [result["kept"] for result in report["promises"].values()] == [True] * 5
    assert report["machine"]["devices"] == ["cpu"] * 2
    large = report["speed"]["large"]
    flops = large["flops_per_second"] * large["seconds_per_step"]["fit"]
    assert flops == pytest.approx((3 * 3 - 1) * 2 * 128 * 64 * 64)


def test_check_reports_a_broken_promise_and_an_error_and_goes_on(tmp_path, capsys, monkeypatch):
    def miscounted(step, state, loader):
        return {"loss": 1.0, "examples": np.int32(loader.num_examples - 1)}

    monkeypatch.setattr(et, "evaluate", miscounted, raising=False)
    monkeypatch.setattr(promises, "PROMISES", [promises.evaluation])
    monkeypatch.setattr(speed, "compare", mock.Mock(side_effect=MemoryError("full")))
    path = tmp_path / "report.json"
    assert "failed: evaluation, small, large" in refusal(capsys, "check --output", path)
    report = json.loads(path.read_text())
    assert report["promises"]["evaluation"]["kept"] is False
    assert report["speed"]["large"]["error"] == "MemoryError: full"
    assert "--overwrite" in refusal(capsys, "check --output", path)


def test_the_help_of_check_loads_no_jax():
    assert " jax\n" not in processes.run("-X", "importtime", "-m", "eqtrain", "check", "--help")


def test_the_model_names_can_be_listed(capsys):
    command("models")
    listed = [line[8:].split() for line in capsys.readouterr().out.splitlines()]
    assert [name for names in listed for name in names] == list(et.vision.MODEL_NAMES)


def test_the_help_of_resume_shows_the_runs_values_without_loading_jax(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "my run").mkdir()
    (tmp_path / "my run/config.yaml").write_text("eqtrain_run: 1\nrecipe: vae\nconfig: {steps: 77}")
    args = "-X", "importtime", "-m", "eqtrain", "resume", "my run", "--help"
    printed = processes.run(*args, cwd=tmp_path)
    assert " jax\n" not in printed
    opening = "\n".join(printed[printed.index("usage: eqtrain resume 'my run'") :].split("\n")[:25])
    assert "\n  --data PATH" in opening
    assert "(default: 77)" in opening


def test_a_tool_warns_of_a_repeated_flag_and_names_the_flag_of_an_error(tmp_path, capsys):
    with pytest.warns(et.EqtrainWarning, match="--shorter-side 2 is dropped"):
        message = refusal(capsys, "pack", tmp_path, "a.h5 --shorter-side 2 --shorter_side=0")
    assert "shorter_side is --shorter-side" in message


def test_resuming_warns_of_too_many_devices_only_if_a_flag_asks_for_them():
    few, many = et.TrainConfig(1, devices=1), et.TrainConfig(1, devices=64)
    assert cli._within_this_machine(many, stored=many).devices is None
    with pytest.warns(et.EqtrainWarning, match="--devices 64 does not suit .* goes on with 8"):
        assert cli._within_this_machine(many, stored=few).devices is None


def test_resuming_remembers_a_flag_that_gives_a_default():
    config = et.parse_config(et.TrainConfig, ["--steps", "1", "--seed", "0"])
    resumed = cli._within_this_machine(config, stored=config)
    assert not inheritance.is_open(resumed, "seed")
    assert inheritance.is_open(resumed, "batch_size")
