"""Starting real Python processes, which talk over loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*args, devices=1, env=None, **options):
    own = {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'src'}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, env=os.environ | own | (env or {}), **pipes | options)


def finish(*processes, expect=0, timeout=400):
    """The output of each, once all have exited with the expected status, or any `"failure"`."""
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            with process:  # This closes its pipes, and waits for it.
                process.kill()
    statuses = [process.returncode for process in processes]
    assert all(statuses if expect == "failure" else (x == expect for x in statuses)), "\n".join(
        [f"Statuses {statuses}", *outputs]
    )
    return outputs


def run(*args, expect=0, **options):
    return finish(start(*args, **options), expect=expect)[0]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start_pair(*args, devices=2):
    """Two processes of one job. Their last arguments are the coordinator and their id."""
    address = free_address()
    return [start(*args, address, process_id, devices=devices) for process_id in range(2)]


def join_pair(address, process_id):
    import eqtrain as et

    et.init_distributed(
        address,
        2,
        int(process_id),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
