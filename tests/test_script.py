"""`graphprof run` leaves a script as it was."""

import os
import signal
import subprocess
import sys

import pytest
from helpers import column

import graphprof

PRELUDE = "import gc, os, sys, threading, time, weakref, torch\nfrom torch import nn\nx = torch.ones(1, 4)\n"


@pytest.fixture
def run(tmp_path):
    def run(script, *options, status=0):
        (tmp_path / "job.py").write_text(PRELUDE + script)
        command = [sys.executable, "-m", "graphprof", "run", *options, "-o", "out.json", "job.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return graphprof.load(tmp_path / "out.json")

    return run


@pytest.mark.parametrize("meter", [False, True])
def test_deleted_models_are_freed_at_once_and_made_again_keep_their_rows(run, meter):
    script = """
gc.disable()
for width in (2, 2, 2, 3, 3):
    model = nn.Sequential(nn.Linear(4, width))
    model(x)
    alive = weakref.ref(model[0])
    del model
    assert alive() is None
features = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
for _ in range(50):
    features[:2](x)
"""
    report = run(script, *["--meter"] * meter)
    calls = {"model": 3, "model.0": 3, "model~2": 2, "model~2.0": 2, "Sequential": 50}
    calls.update({"Sequential.0": 50, "Sequential.1": 50})
    assert column(report, "calls") == {name: count - meter for name, count in calls.items()}
    assert report.totals.params == (10 + 15 + 20 if meter else None)


def test_it_waits_for_threads_and_pools_and_writes_where_it_was_asked_to(run, tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
def late():
    threading.main_thread().join()
    model(x)
model, pool = nn.Linear(4, 4), ThreadPoolExecutor(1)
pool.submit(model, x)
threading.Thread(target=late).start()
os.mkdir("elsewhere")
os.chdir("elsewhere")
"""
    assert column(run(script), "calls") == {"model": 2}
    assert not list((tmp_path / "elsewhere").iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM and fork")
def test_sigterm_writes_the_report_and_still_terminates(run):
    script = """
import multiprocessing, signal
model = nn.Linear(4, 4)
worker = multiprocessing.get_context("fork").Process(target=sum, args=(range(10**11),))
model(x)
worker.start()
worker.terminate()
worker.join()
assert worker.exitcode == -signal.SIGTERM and not os.path.exists("out.json")
threading.Thread(target=time.sleep, args=(600,)).start()
model(x)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""
    assert column(run(script, status=-signal.SIGTERM), "calls") == {"model": 2}


def test_a_broken_modelkit_that_the_script_never_imports_does_no_harm(run, tmp_path):
    (tmp_path / "modelkit").mkdir()
    (tmp_path / "modelkit" / "__init__.py").write_text("raise ImportError('broken')")
    assert run("nn.Linear(4, 4)(x)").totals.calls == 1


def test_a_script_may_compile_copy_and_pickle_its_models(run):
    script = """
import copy, pickle
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
    def forward(self, x):
        return self.layer(x).relu()
net = Net()
expected = net(x)
compiled = torch.compile(net, backend="eager", fullgraph=True)
for twin in (compiled, pickle.loads(pickle.dumps(net)), copy.deepcopy(net), torch.jit.script(net)):
    assert torch.equal(twin(x), expected)
"""
    assert column(run(script), "calls")["compiled"] == 1


def test_a_wrapper_of_the_scripts_own_runs_once_in_the_first_call(run):
    script = """
model, seen = nn.Linear(4, 4), []
inner = model.forward
model.forward = lambda x: seen.append(1) or inner(x)
for _ in range(3):
    model(x)
assert len(seen) == 3
"""
    assert column(run(script), "calls") == {"model": 3}
