"""Ray is slow to start, so one cluster, in a process of its own, serves all the checks in served.py."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import served

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="ray is not installed")
# Ray's own limits on starting up are too short for a busy machine, and it must not kill a worker to free memory.
PATIENT = {
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_memory_monitor_refresh_ms": "0",
}


def run(*arguments, folder):
    """Gives the output. No process that it starts outlives it."""
    paths = os.pathsep.join(str(path) for path in (ROOT, ROOT / "tests", ROOT / "examples"))
    environment = {**os.environ, "PYTHONPATH": paths, "SERVED_FOLDER": str(folder), "OMP_NUM_THREADS": "1"}
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env={**environment, **PATIENT},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        process.wait(1500)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    text = (folder / "output").read_text(errors="replace")
    assert process.returncode == 0, text[-3000:]
    return text


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    run("-c", "import served; served.main()", folder=folder)
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("check", served.CHECKS)
def test_a_served_application(failures, check):
    assert failures[check] is None, failures[check]


def test_the_example(tmp_path):
    output = run(ROOT / "examples" / "ray_serve.py", folder=tmp_path)
    assert "(100 runs" in output
    assert "Ranker transport" in output
