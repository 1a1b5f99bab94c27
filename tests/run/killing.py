"""Killing a real run again and again, at seeded moments and in every way that happens."""

import collections
import json
import os
import random
import re
import signal
import time

import eqtrain as et
from eqtrain._base.paths import as_path, children
from eqtrain.store.folder import RunFolder
from tests import processes
from tests.run import job

# A scheduler or a terminal signals the whole group, which includes a forked worker.
WAYS = [
    ("one", signal.SIGKILL),
    ("saving", signal.SIGKILL),
    ("group", signal.SIGTERM),
    ("saving", signal.SIGKILL),
    ("one", signal.SIGTERM),
    ("group", signal.SIGKILL),
    ("group", signal.SIGINT),
    ("saving", signal.SIGKILL),
    ("group", signal.SIGHUP),
    ("one", signal.SIGUSR1),
]


HARMS = "delete", "flip", "cut"


def files_of(run_dir):
    """Those that a later launch might read."""
    return sorted(x for x in run_dir.rglob("*") if x.is_file() and "replaced" not in x.parts)


def harm(file, how, rng):
    data = bytearray(file.read_bytes())
    file.unlink()
    if how == "flip" and data:
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    if how != "delete":
        file.write_bytes(data if how == "flip" else data[: len(data) // 2])


def follow_advice(message, file):
    """Only a file that people edit may stop a run, and then removing it must be the way on."""
    assert file.suffix in (".yaml", ".csv") and file.name in str(message), message
    assert re.search(r"(?i)remove|delete", str(message)), message
    file.unlink()


def kills(usual, share):
    """The `usual` number of kills, or in `nox -s soak` this share of all."""
    return (
        round(share * int(os.environ["EQTRAIN_KILLS"])) if "EQTRAIN_KILLS" in os.environ else usual
    )


def arguments(run_dir, **options):
    return job.__file__, json.dumps({"run_dir": str(run_dir), **options})


def saved_steps(run_dir):
    return RunFolder(run_dir).checkpoint_steps()


def is_saving(run_dir):
    names = {path.name for path in children(as_path(run_dir) / "checkpoints")}
    unfinished = names - set(map(str, saved_steps(run_dir)))
    return any(name.isdecimal() or "tmp" in name for name in unfinished)


def launch(run_dir, homes, **options):
    """One process for each of `homes`, which is its working and its temporary folder."""
    address = processes.free_address()
    launched = []
    for index, home in enumerate(homes):
        home.mkdir(parents=True, exist_ok=True)
        pair = (address, index) if len(homes) > 1 else ()
        place = {"cwd": home, "env": {"TMPDIR": str(home)}, "start_new_session": True}
        launched.append(processes.start(*arguments(run_dir, **options), *pair, **place))
    return launched


def kill_repeatedly(run_dir, homes, count, *, harms=False, **options):
    """Returns the options with which the run ends a little later, and a tally of the kills.

    With `harms`, one file of the run is damaged or deleted before each launch but the first few.
    """
    options |= {"steps": None, "checkpoint_every": 7, "eval_every": 10}
    rng, tally = random.Random(0), collections.Counter()
    for number in range(count):
        whom, how = WAYS[number % len(WAYS)]
        if harms and len(saved_steps(run_dir)) > 2:
            harm(file := rng.choice(files_of(run_dir)), rng.choice(HARMS), rng)
            tally["files harmed"] += 1
        while True:
            launched, output = launch(run_dir, homes, pause=0.06, worker=True, **options), ""
            while not output.endswith("started\n") and (line := launched[0].stdout.readline()):
                output += line
            if output.endswith("started\n"):
                break
            assert harms, f"The run ended by itself: {output}"
            processes.finish(*launched, expect="failure")
            follow_advice(output, file)
            tally["refusals"] += 1
        time.sleep(rng.uniform(0, 1))
        deadline = time.monotonic() + 1
        while whom == "saving" and not is_saving(run_dir) and time.monotonic() < deadline:
            time.sleep(0.001)
        if whom == "one":
            rng.choice(launched).send_signal(how)
        else:
            for process in launched:
                os.killpg(process.pid, how)
        if how == signal.SIGKILL:
            processes.finish(*launched, expect="failure")
            tally["during a save"] += is_saving(run_dir)
        else:
            processes.finish(*launched, expect=128 + how)
            summary = json.loads((as_path(run_dir) / "summary.json").read_text())
            assert (summary["stopped"], summary["step"]) == (how.name, saved_steps(run_dir)[-1])
        tally[f"{how.name} to {'one process' if whom == 'one' else 'the group'}"] += 1
        # A harmed checkpoint stays the latest until the next is saved.
        for step in [] if harms else saved_steps(run_dir)[-1:]:
            like = job.first_state(job.make_step())
            assert et.load_state(run_dir, like, step=step).step == step
    print(f"\n{count} kills of {len(homes)} processes in {run_dir}: {dict(tally)}")
    return options | {"steps": max(saved_steps(run_dir), default=0) + 20}, tally
