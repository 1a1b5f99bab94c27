"""Killing a real run again and again, at seeded moments and in every way that happens."""

import collections
import json
import os
import random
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


def kill_repeatedly(run_dir, homes, count, **options):
    """Returns the options with which the run ends a little later, and a tally of the kills."""
    options |= {"steps": None, "checkpoint_every": 7, "eval_every": 10}
    rng, tally = random.Random(0), collections.Counter()
    for number in range(count):
        whom, how = WAYS[number % len(WAYS)]
        launched = launch(run_dir, homes, pause=0.06, worker=True, **options)
        output = ""
        while not output.endswith("started\n"):
            output += (line := launched[0].stdout.readline())
            assert line, f"The run ended by itself: {output}"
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
        for step in saved_steps(run_dir)[-1:]:
            like = job.first_state(job.make_step())
            assert et.load_state(run_dir, like, step=step).step == step
    print(f"\n{count} kills of {len(homes)} processes in {run_dir}: {dict(tally)}")
    return options | {"steps": max(saved_steps(run_dir), default=0) + 20}, tally
