"""No command replaces a user's file unasked, and what leaves the machine holds nothing private."""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import eqtrain as et
from eqtrain import cli
from eqtrain._base.sharing import shareable
from tests.run import steered


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/scratch/ada/scans", "…/scans"),
        (r"C:\Users\Ada L\scans", "…/scans"),
        ("Could not read /scratch/ada/a.png: gone", "Could not read …/a.png: gone"),
        ("https://ada:pw@host/a/b/c?token=12&x=1", "https://(hidden)@host/a/b/c?(hidden)&x=1"),
        ("use hf_" + "a" * 30, "use (hidden)"),
        *((x, x) for x in ["runs/a/b/c", "1/5", "gs://bucket/a/b", "/m/01g317", "a / b"]),
    ],
)
def test_text_loses_only_paths_and_secrets(text, shared):
    assert shareable(text) == shared


def test_the_report_wandb_and_exports_hold_no_path_or_secret(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock(run=None))
    metadata = {"data": tmp_path / "scans", "hub": {"apiKey": "sesame"}, "max_tokens": 7}
    steered.fit("run", steps=2, metadata=metadata, loggers=[et.WandbLogger("p")])
    Path("run/samples").mkdir()
    Path("run/samples/torn_step0000002.png").write_bytes(b"")
    with pytest.warns(et.EqtrainWarning, match="cannot be read as a picture"):
        cli.main(["report", "run"])
    et.export("a.jaxexport", jax.vmap(lambda x: jax.nn.gelu(x)), np.ones(2))
    config = wandb.init.call_args.kwargs["config"]
    assert config["metadata"]["max_tokens"] == 7
    page, artefact = Path("run/report.html").read_text(), Path("a.jaxexport").read_bytes()
    for text in str(config), page.replace("<wbr>", ""), artefact.decode("latin-1"):
        private = tmp_path.parent.name, "sesame", "site-packages", str(Path(__file__).parent)
        assert not [x for x in private if x in text]


def test_a_resumed_run_logs_to_its_own_wandb_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock(run=None))

    def id_of(run_dir, steps):
        steered.fit(run_dir, steps=steps, loggers=[et.WandbLogger("p")])
        return wandb.init.call_args.kwargs["id"]

    first, second, _ = id_of("a", 2), id_of("b", 2), id_of(None, 2)
    assert id_of("a", 3) == first != second == id_of("b", 3)
    Path("a/wandb").replace("wandb")  # Where 0.2.0 kept the id.
    assert id_of("a", 4) == first


@pytest.mark.parametrize(("command", "name"), [("plot", "a.png"), ("report", "a.html")])
def test_only_an_earlier_output_is_replaced_unasked(command, name):
    steered.fit("run", steps=2)
    for _ in range(2):
        cli.main([command, "run", "--output", name])
    Path(name).write_text("mine")
    with pytest.raises(SystemExit):
        cli.main([command, "run", "--output", name])
    assert Path(name).read_text() == "mine"
    cli.main([command, "run", "--output", name, "--overwrite"])
    assert Path(name).read_bytes() != b"mine"
