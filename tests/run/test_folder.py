"""Run folders at any path, and after people have tidied, edited and copied them."""

import csv
import errno
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import eqtrain as et
from eqtrain.run.logs.tables import FileLogger, read_log
from eqtrain.store import checksum, orbax_io
from eqtrain.store.folder import RunFolder
from tests.models import assert_identical, linear
from tests.recipes.commands import command, refusal
from tests.run import job
from tests.run.killing import saved_steps
from tests.run.test_fit import small_fit
from tests.run.test_resume import contents

VALID = {"valid": lambda state: {"loss": -state.step}}


def fit(run_dir, **options):
    usual = {"log_every": 2, "eval_every": 4, "checkpoint_every": 2, "fit": VALID}
    return small_fit(8, run_dir, **usual | options)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    fit(folder / "paused", stop_at=6)
    return folder, fit(folder / "unbroken").state


@pytest.fixture
def paused(originals, tmp_path):
    """A run with checkpoints at steps 2, 4 and 6."""
    return shutil.copytree(originals[0] / "paused", tmp_path / "run")


def kept(run_dir, name):
    return [path.read_bytes() for path in sorted(run_dir.glob(f"replaced/*/{name}"))]


@pytest.mark.parametrize(
    "name", ["[2026] a/w=[6, 4]", "a*?/**", "é 猫 #1 %20", "a:/b'\"\\", "\udcff"]
)
def test_any_path_works(tmp_path, monkeypatch, originals, name):
    monkeypatch.chdir(tmp_path)
    fit(name, stop_at=3)
    assert_identical(fit(name).best_state, originals[1])
    assert (Path(name) / "checkpoints/8/state/manifest.ocdbt").exists()


def test_checkpoints_that_were_left_unmerged_under_brackets_open(tmp_path, originals):
    """The first release wrote no merged index under such a path."""
    run_dir = shutil.copytree(originals[0] / "paused", tmp_path / "[old]")
    for state in run_dir.glob("checkpoints/*/state"):
        (state / "manifest.ocdbt").unlink()
        shutil.rmtree(state / "d")
    before = contents(run_dir)
    assert et.load_state(run_dir, originals[1]).step == 6
    assert contents(run_dir) == before
    assert_identical(fit(run_dir).state, originals[1])


def test_a_callback_may_change_the_working_directory(tmp_path, monkeypatch, originals):
    monkeypatch.chdir(tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    callbacks = [lambda event: os.chdir(elsewhere), job.draw]
    result = fit("run", fit=VALID | {"callbacks": callbacks})
    assert not list(elsewhere.iterdir())
    assert len(read_log(tmp_path / "run/train.csv")) == 4
    assert_identical(et.load_weights(tmp_path / "run", linear()), result.state.model)


@pytest.mark.parametrize("url", ["https://host/run", "az://a/b", "made-up://a", Path("hdfs://a/b")])
def test_any_other_url_is_refused_before_training(tmp_path, monkeypatch, capsys, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(et.InputError, match=r"cannot use .*://.* gs:// or s3://"):
        small_fit(1, url, fit={"callbacks": [lambda event: pytest.fail("It trained.")]})
    assert "cannot use" in refusal(capsys, "plot", url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("url", "module", "extra"), [("gs", "gcsfs", "gcs"), ("s3", "s3fs", "s3")])
def test_a_bucket_without_its_extra_is_refused(tmp_path, monkeypatch, url, module, extra):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    config = et.parse_config(et.FitConfig, ["--steps", "1", "--run-dir", f"{url}://bucket/a"])
    assert str(config.run_dir / "b") == f"{url}://bucket/a/b"
    with pytest.raises(et.EqtrainError, match=rf"eqtrain\[{extra}\]"):
        small_fit(1, config.run_dir)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("times", [1, 99])
@pytest.mark.parametrize("where", ["record", "arrays", "arrays, as TensorStore reports it"])
def test_an_io_error_sets_no_checkpoint_aside(paused, originals, monkeypatch, where, times):
    def failing(real, is_hit, error):
        errors = [error] * times

        def call(path, *args, **options):
            if is_hit(path) and errors:
                raise errors.pop()
            return real(path, *args, **options)

        return call

    error = OSError(errno.EIO, "Input/output error")
    with monkeypatch.context() as patch:
        if where != "arrays":
            part = "record" if where == "record" else "ocdbt.process_0"
            patch.setattr(Path, "open", failing(Path.open, lambda x: part in x.parts, error))
        if where != "record":
            error = error if where == "arrays" else ValueError("UNAVAILABLE: Error reading")
            patch.setattr(orbax_io, "read_arrays", failing(orbax_io.read_arrays, bool, error))
        if times == 1:
            fit(paused, stop_at=6)
        else:
            with pytest.raises(et.StorageError, match=r"Could not load .*6: .*Input/output error"):
                fit(paused)
    assert sorted(os.listdir(paused / "checkpoints")) == ["2", "4", "6"]  # noqa: PTH208
    assert_identical(fit(paused).state, originals[1])


def test_hdf5_files_open_where_there_are_no_locks(paused, monkeypatch):
    def without_locks(file, *args, real=h5py.File, **options):
        if isinstance(file, Path) and options.get("locking") is not False:
            raise OSError(errno.ENOLCK, "Unable to lock file")
        return real(file, *args, **options)

    expected = et.load_weights(paused / "model.h5", linear())
    monkeypatch.setattr(h5py, "File", without_locks)
    assert_identical(et.load_weights(paused / "model.h5", linear()), expected)
    np.testing.assert_array_equal(
        et.data.read_arrays(paused / "model.h5")["bias"][:], expected.bias
    )
    packed = Path(__file__).parents[1] / "promises/format_1/images.h5"
    assert et.data.open_images(packed).train[0]["image"].shape == (8, 9, 3)


def test_an_undisturbed_run_keeps_no_copies(paused):
    fit(paused)
    assert {path.name for path in paused.glob("replaced/*/*")} <= {"config.yaml"}  # It was moved.


@pytest.mark.parametrize("left", ["best.h5", "model.h5"])
def test_weights_that_outlived_their_checkpoints_are_refused(paused, left):
    shutil.rmtree(paused / "checkpoints")
    (paused / ({"best.h5", "model.h5"} - {left}).pop()).unlink()
    before = contents(paused)
    with pytest.raises(et.InputError, match="trained weights but no checkpoint"):
        fit(paused)
    assert contents(paused) == before


def test_logs_that_outlived_everything_else_are_kept(paused):
    shutil.rmtree(paused / "checkpoints")
    for path in paused.glob("*.h5"):
        path.unlink()
    names = "train.csv", "valid.csv", "summary.json"
    before = [[(paused / name).read_bytes()] for name in names]
    fit(paused, stop_at=2)
    assert [kept(paused, name) for name in names] == before
    assert kept(paused, "tensorboard/train/*")
    assert [row["step"] for row in read_log(paused / "train.csv")] == ["2"]


def test_going_back_by_deleting_checkpoints_keeps_what_came_after(paused):
    before = contents(paused)
    for step in (4, 6):
        shutil.rmtree(paused / f"checkpoints/{step}")
    fit(paused, stop_at=4)
    assert kept(paused, "model.h5") == [before[paused / "model.h5"]]
    header, _, *later = before[paused / "train.csv"].splitlines(keepends=True)
    assert kept(paused, "train.csv") == [b"".join([header, *later])]


def test_a_users_own_files_and_edits_are_kept(paused):
    et.save_weights(paused / "best.h5", {"mine": np.ones(2)})
    with (paused / "config.yaml").open("a") as file:
        file.write("# The run for figure 3.\n")
    shutil.copytree(paused / "checkpoints/2", paused / "checkpoints/002")
    (paused / "checkpoints/6.damaged").mkdir()
    (paused / "checkpoints/6.damaged/earlier").write_text("evidence")
    shutil.rmtree(paused / "checkpoints/6/record")
    before = contents(paused)
    with pytest.warns(et.EqtrainWarning, match="6 is damaged"):
        fit(paused)
    for name in ("best.h5", "config.yaml", "checkpoints/6.damaged/earlier"):
        assert kept(paused, name) == [before[paused / name]]
    assert (paused / "checkpoints/002").is_dir()


def as_german_excel(text):
    rows = [
        [x if "T" in x else x.replace(".", ",") for x in row] for row in csv.reader(text.split())
    ]
    return "".join(";".join(row) + "\r\n" for row in rows).encode("utf-8-sig")


def with_a_column_in_front(text):
    header, *rows = text.splitlines()
    return "\n".join([f"note,{header}", *(f'"good, so far",{row}' for row in rows)]).encode()


SAVED = {
    "German Excel": as_german_excel,
    "Unicode text": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "no last line break": lambda text: text.rstrip().encode(),
    "sorted": lambda text: "\n".join([text.split()[0], *text.split()[:0:-1], ""]).encode(),
    "a title and empty rows": lambda text: f"My run\n\n{text},,\n\n".encode(),
    "a column in front": with_a_column_in_front,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_that_a_spreadsheet_saved_goes_on_and_is_kept(paused, originals, form):
    log = paused / "train.csv"
    log.write_bytes(saved := SAVED[form](log.read_text()))
    command("plot", paused)
    fit(paused)
    assert kept(paused, "train.csv") == [saved]
    rows = job.read_csv(log)
    notes = [row.pop("note") for row in rows if "note" in row]
    assert notes == (["good, so far"] * 3 + [""] if form == "a column in front" else [])
    assert rows == job.read_csv(originals[0] / "unbroken/train.csv")


@pytest.mark.parametrize(
    ("edit", "message", "steps"),
    [
        (lambda text: text + b"mean,,,0.5\n", "1 rows .* have no step", ["2", "4", "6", "8"]),
        (lambda text: b"PK\3\4\0\0\xff\x81", "starts anew", ["8"]),
    ],
)
def test_what_cannot_stay_in_a_log_is_named_and_kept(paused, edit, message, steps):
    log = paused / "train.csv"
    log.write_bytes(saved := edit(log.read_bytes()))
    with pytest.warns(et.EqtrainWarning, match=message):
        fit(paused)
    assert kept(paused, "train.csv") == [saved]
    assert [row["step"] for row in read_log(log)] == steps


def test_a_long_log_is_trimmed_and_widened_in_little_memory(tmp_path):
    log, logger = tmp_path / "train.csv", FileLogger(RunFolder(tmp_path))
    log.write_text("step,time,loss\n" + "".join(f"{n},then,0.5\n" for n in range(1, 100_001)))
    tracemalloc.start()
    logger.open(60_000, {})
    logger.log_scalars(60_001, "train", {"loss": 1, "new": 2})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**19
    rows = job.read_csv(log)
    assert (len(rows), rows[0]["new"]) == (60_001, "")
    assert rows[-1] == {"step": "60001", "loss": "1", "new": "2"}


@pytest.mark.parametrize("module", [event_accumulator, plugin_event_accumulator])
def test_a_live_tensorboard_drops_the_steps_that_were_rolled_back(paused, module):
    reader = module.EventAccumulator(str(paused / "tensorboard/train"))

    def steps():
        read = reader.Reload().Scalars if module is event_accumulator else reader.Reload().Tensors
        return [event.step for event in read("loss")]

    assert steps() == [2, 4, 6]
    for step in (4, 6):
        shutil.rmtree(paused / f"checkpoints/{step}")
    fit(paused, stop_at=3)
    assert steps() == [2]
    fit(paused)
    assert steps() == [2, 4, 6, 8]
    assert saved_steps(paused)[-1] == 8


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "i1", "bool", "c8"])
def test_a_checksum_is_the_sum_of_the_bits_on_the_host_and_on_any_devices(dtype, monkeypatch):
    array = jnp.asarray(np.linspace(-100, 100, 64), dtype)
    host = np.asarray(array)
    words = host.view({"f4": "u4", "bfloat16": "u2", "c8": "u4"}.get(dtype, host.dtype))
    expected = sum(map(int, words)) % 2**32
    layouts = [et.data_parallel(8), et.fsdp(4, min_size=1)]
    placed = [jax.device_put(array, layout.shardings(array)[0]) for layout in layouts]
    with monkeypatch.context() as patch:
        patch.setattr(checksum, "_sum_on_device", lambda x: pytest.fail("It compiled."))
        assert [checksum.of_arrays([x]) for x in placed] == [expected] * 2
    monkeypatch.setattr(checksum, "_LARGEST_ON_HOST", 0)
    assert [checksum.of_arrays([x]) for x in placed] == [expected] * 2


@pytest.mark.parametrize(("metric", "remark"), [("größe", "good"), ("size", "schön")])
def test_a_log_in_a_windows_encoding_keeps_its_letters(tmp_path, metric, remark):
    log, logger = tmp_path / "train.csv", FileLogger(RunFolder(tmp_path))
    log.write_bytes(f"step,time,{metric},note\n1,then,0.5,{remark}\n".encode("cp1252"))
    logger.open(1, {})
    logger.log_scalars(2, "train", {metric: 1, "new": 2})
    rows = [(row[metric], row["note"]) for row in read_log(log)]
    assert rows == [("0.5", remark), ("1", "")]
