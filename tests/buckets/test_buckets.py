"""Run folders in buckets, against emulators. `nox -s buckets` runs these."""

import inspect
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain._base.paths import as_path, children, files_below, rebase
from eqtrain.store import locks, storage
from tests import models, processes
from tests.buckets.emulators import BUCKET
from tests.promises import stored
from tests.recipes.commands import command
from tests.run import combined, job, killing
from tests.run.test_fit import small_fit

pytestmark = pytest.mark.filterwarnings(
    "ignore",
    "error::eqtrain.EqtrainWarning",
    "ignore:The model does no better than",
    "ignore:After step .* worse than bicubic",
)


def copy_tree(source, target):
    source, target = as_path(source), as_path(target)
    for path in files_below(source):
        storage.copy_file(path, rebase(path, source, target))
    return target


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job.run(folder := tmp_path_factory.mktemp("unbroken"), callbacks=[job.draw])
    return folder


@pytest.mark.parametrize("name", ["plain", "widths=[64, 64]", "flaky"])
def test_a_paused_run_equals_one_on_a_disk(url, name, unbroken, tmp_path):
    for stop_at in (7, None):
        result = job.run(f"{url}/{name}", callbacks=[job.draw], stop_at=stop_at)
    assert str(result.run_dir) == f"{url}/{name}"
    copy = copy_tree(result.run_dir, tmp_path / "copy")
    job.assert_same_run(copy, unbroken)
    assert sorted(x.name for x in copy.iterdir()) == sorted(x.name for x in unbroken.iterdir())
    assert killing.saved_steps(result.run_dir) == [5, 7, 20]


def test_the_loading_functions_take_urls(url, unbroken, tmp_path):
    copy_tree(unbroken, url)
    like = job.first_state(job.make_step())
    for which in ("last", "best"):
        models.assert_identical(*(et.load_state(x, like, step=which) for x in (url, unbroken)))
    et.save_weights(f"{url}/mine.h5", weights := et.load_weights(unbroken, models.conv_net()))
    for path in (url, f"{url}/mine.h5"):
        models.assert_identical(et.load_weights(path, models.conv_net()), weights)
    assert str(et.FitConfig.of_run(url).run_dir) == url
    assert et.load_config(et.FitConfig, f"{url}/config.yaml").steps == 20
    started = job.run(tmp_path / "new", steps=0, init_weights=url).state
    models.assert_identical(started.model, et.load_weights(url, like.model, which="last"))


def test_safetensors_are_written_and_read_whole_or_in_shards(url):
    pytest.importorskip("safetensors")
    tree = {"a": np.arange(3.0), "b": np.eye(2)}
    for name, array in tree.items():
        et.save_weights(f"{url}/{name}.safetensors", {name: array})
    index = json.dumps({"weight_map": {name: f"{name}.safetensors" for name in tree}})
    (as_path(url) / "model.safetensors.index.json").write_bytes(index.encode())
    like = {name: np.zeros_like(array) for name, array in tree.items()}
    models.assert_identical(et.load_weights(url, like), tree)
    part = et.load_weights(f"{url}/a.safetensors", like, only=["a"])
    models.assert_identical(part, like | {"a": tree["a"]})


@pytest.mark.parametrize("ending", [b"\r", b"\n", b"\r\n", b"\0"])
def test_the_last_byte_of_a_file_arrives(url, ending):
    with et.kit.replacing(path := as_path(url) / "events") as scratch:
        scratch.write_bytes(b"checksum" + ending)
    assert path.read_bytes() == b"checksum" + ending


def test_a_post_mortem_and_a_profile_reach_the_bucket(url):
    batches = [models.points()] * 2 + [models.points() | {"y": np.full(16, np.nan, "f4")}]
    with pytest.raises(et.NonFiniteError):
        small_fit(3, url, batches=batches, max_nonfinite=1, profile=(1, 2))
    step = models.one_device()
    assert et.replay(step, url, step.init(models.linear(), key=models.KEY)).stage == "batch"
    assert list(as_path(url).glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    assert "went bad first" in (as_path(url) / "log.txt").read_text()


def test_a_damaged_checkpoint_is_set_aside_and_an_unfinished_one_replaced(url, unbroken, tmp_path):
    job.run(url, callbacks=[job.draw], stop_at=7, checkpoint_every=4)
    checkpoints = as_path(url) / "checkpoints"
    (checkpoints / "7/record/metadata").write_bytes(b"{")
    (checkpoints / "10/state/_METADATA").write_bytes(b"half a checkpoint")
    with pytest.warns(et.EqtrainWarning, match="7 is damaged.*Falling back to step 5"):
        job.run(url, callbacks=[job.draw])
    job.assert_same_run(copy_tree(url, tmp_path / "copy"), unbroken)
    assert (checkpoints / "7.damaged/record/metadata").read_bytes() == b"{"


def test_folders_that_outlive_their_files_do_not_block_a_save(
    emulators, monkeypatch, unbroken, tmp_path
):
    url, client = f"gs://{BUCKET}/folders", fsspec.filesystem("gs", use_listings_cache=False)
    job.run(url, callbacks=[job.draw], stop_at=7)
    for name in "20/", "20/state/":  # As a kill leaves them, if TensorFlow is installed.
        client.pipe_file(f"{url}/checkpoints/{name}", b"")
    removed = []  # A hierarchical bucket needs these calls.
    monkeypatch.setattr(client, "rmdir", removed.append)
    job.run(url, callbacks=[job.draw])
    job.assert_same_run(copy_tree(url, tmp_path / "copy"), unbroken)
    assert [x.partition("checkpoints/")[2] for x in removed[:2]] == ["20/state", "20"]


def test_a_write_that_is_cut_short_in_a_zonal_bucket_spoils_nothing(emulators, monkeypatch):
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    path, client = (
        as_path(f"gs://{BUCKET}/zonal/a"),
        fsspec.filesystem("gs", use_listings_cache=False),
    )
    pipe_file = client.pipe_file

    async def is_zonal(bucket):
        return bucket == BUCKET

    def write_visibly(url, data, *, finalize_on_close, **options):
        pipe_file(url, data.partition(b"!")[0], **options)
        if b"!" in data:
            raise KeyboardInterrupt

    assert inspect.iscoroutinefunction(ExtendedGcsFileSystem._is_zonal_bucket)
    monkeypatch.setattr(client, "_is_zonal_bucket", is_zonal, raising=False)
    monkeypatch.setattr(client, "pipe_file", write_visibly)
    monkeypatch.setattr(
        client, "mv_file", lambda a, b: (pipe_file(b, client.cat(a)), client.rm_file(a))
    )
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        path.write_bytes(b"ne!w")
    assert path.read_bytes() == b"old"


def test_an_empty_lease_expires(url, quick_leases):
    as_path(f"{url}/lock/0").write_bytes(b"")
    assert job.run(url, steps=1).step == 1


def test_an_error_in_a_callback_loses_nothing(url, unbroken, tmp_path):
    with pytest.raises(ZeroDivisionError):
        job.run(url, callbacks=[job.draw, lambda event: 1 / (event.step - 10)])
    assert killing.saved_steps(url)[-1] == 10
    job.run(url, callbacks=[job.draw])
    job.assert_same_run(copy_tree(url, tmp_path / "copy"), unbroken)


RECIPES = {
    "vae": ["generate {} --count 2", "samples/generated.png"],
    "classify": ["predict {} DATA", "predictions.csv"],
    "regress": ["predict {} DATA", "predictions.csv"],
    "superres": ["evaluate {} DATA --scales 2 --no-ensemble", "evaluation.csv"],
    "particles": ["rollout {} --count 1 --frames 1 --save h5 vtk", "rollouts/valid/rollouts.h5"],
}


@pytest.mark.parametrize(
    ("recipe", "url"), list(zip(RECIPES, itertools.cycle(["gs", "s3"]))), indirect=["url"]
)
def test_the_commands_take_urls(url, recipe, tmp_path, capsys):
    data = str(processes.ROOT / "tests/promises/format_1/images.h5")
    flags = f"{stored.SHARED} {stored.RECIPES[recipe]}".replace("images.h5", data)
    command(f"{recipe} train {flags} --run-dir {url} --stop-at 2")
    command("resume", url)
    verb, output = RECIPES[recipe]
    (photos := tmp_path / "photos").mkdir()
    Image.radial_gradient("L").resize((32, 32)).convert("RGB").save(photos / "disc.png")
    command(recipe, verb.format(url).replace("DATA", str(photos)))
    command("plot", url)
    assert f"Wrote {url}/curves.png" in capsys.readouterr().out
    command("report", url)
    copy = copy_tree(url, tmp_path / "copy")
    assert json.loads((copy / "summary.json").read_text())["step"] == 4
    assert (copy / output).stat().st_size
    assert (copy / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert any(copy.glob("samples/*_step*.png"))
    assert "data:image/" in (copy / "report.html").read_text(encoding="utf-8")


def test_a_prefix_that_holds_something_else_or_a_missing_bucket_is_refused(url):
    (as_path(url) / "thesis.tex").write_bytes(b"mine")
    with pytest.raises(et.InputError, match=f"{url} is no eqtrain run, but holds thesis.tex"):
        small_fit(1, url)
    assert [path.name for path in children(as_path(url))] == ["thesis.tex"]
    with pytest.raises(et.StorageError, match="bucket"):
        small_fit(1, url.replace("//runs/", "//absent/"))


def test_a_second_live_run_is_refused(url):
    def intrude(event):
        with pytest.raises(et.InputError, match=f"Another run is live in {url}"):
            small_fit(2, url)
        event.stop("it was refused")

    assert small_fit(2, url, fit={"callbacks": [intrude]}).stopped == "it was refused"
    assert not children(as_path(url) / "lock")


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 2.0)


def test_two_processes_share_their_frozen_arrays_in_a_bucket(url, tmp_path):
    combined.assert_survives_a_kill(url, tmp_path / "unbroken")
    assert len(children(as_path(url) / "frozen")) == len(children(tmp_path / "unbroken/frozen"))


def lease_elsewhere(url, tmp_path):
    """A lease whose holder cannot be looked at, as if it were on another machine."""
    return locks.Lease(as_path(url) / "lock", tmp_path / "no such witness")


def test_a_lease_from_another_machine_holds_while_it_is_renewed(url, quick_leases, tmp_path):
    lease = lease_elsewhere(url, tmp_path)
    with pytest.raises(et.InputError, match="Another run is live"):
        small_fit(1, url)
    lease.close()
    (as_path(url) / "lock/4").write_text('{"host": "node7", "witness": "/tmp/a"}')
    assert small_fit(1, url).step == 1
    assert not children(as_path(url) / "lock")


def test_of_many_contenders_one_gets_the_lease(url, quick_leases, tmp_path):
    start = threading.Barrier(6)

    def contend(_):
        start.wait()
        try:
            return lease_elsewhere(url, tmp_path)
        except locks.LiveRunError:
            return None

    with ThreadPoolExecutor(6) as pool:
        winners = list(filter(None, pool.map(contend, range(6))))
    for lease in winners:
        lease.close()
    assert len(winners) == 1


def test_a_run_that_was_taken_over_writes_no_checkpoint(url):
    def take_over(event):
        (as_path(url) / "lock/1").write_text("{}")

    with pytest.raises(et.StorageError, match="Another run has taken over"):
        small_fit(2, url, fit={"callbacks": [take_over]})
    assert killing.saved_steps(url) == []


@pytest.mark.endurance
@pytest.mark.usefixtures("hang_ups")
@pytest.mark.parametrize("hosts", [1, 2])
def test_a_run_that_is_killed_ends_as_an_unbroken_one(url, hosts, tmp_path):
    """Two hosts share nothing but the bucket, and each holds half of the state."""
    homes = [tmp_path / f"host{index}" for index in range(hosts)]
    layout = {"devices": 2, "fsdp": True} if hosts == 2 else {}
    count = killing.kills(3, share=0.08 if hosts == 1 else 0.02)
    options, _ = killing.kill_repeatedly(url, homes, count, **layout)
    for run_dir in (url, tmp_path / "unbroken"):
        processes.finish(*killing.launch(run_dir, homes, **options))
    job.assert_same_run(copy_tree(url, tmp_path / "copy"), tmp_path / "unbroken")
    assert not killing.is_saving(url)
    assert not [path for home in homes for path in home.glob("eqtrain-*")]
