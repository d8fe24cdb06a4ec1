"""Each model here stays where it is until it has been sampled often enough, so no test depends on a duration."""

import asyncio
import copy
import gc
import hashlib
import json
import queue
import re
import signal
import socket
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sampled import Enough, Stage, block, counted_samples, repeat, spin  # noqa: F401

import graphprof
from graphprof.meters.explain import frames
from graphprof.meters.explain.sampler import Sampler

HERE = "test_sampler.py"
pytestmark = pytest.mark.usefixtures("counted_samples")


class Watch(Sampler):
    """A listener that only samples."""

    active = True

    def on_start(self, span, *arguments):
        super().on_start(span)

    def on_end(self, span, result):
        super().on_end(span)


class AsyncStage(Stage):
    async def predict(self):
        return await self.work()


def sampled(model, run=None, in_op=lambda thread, time_ns: False):
    """The samples by node."""
    with graphprof.Profiler(model, name="root") as profiler:
        attachment = profiler._attachment
        tracer = attachment.tracer
        watch = Watch(tracer.current)
        with tracer.listening(watch):
            watch.start()
            try:
                (run or model.predict)()
            finally:
                watch.stop()
        names, keys = [node.name for node in profiler.report()._results.recording.nodes], tracer.paths.snapshot()
    found = {}
    for path, samples in watch.samples(in_op).items():
        found.setdefault(names[keys[path].node], []).extend(samples)
    return found


def top(samples, field="python_ns"):
    """The function that has most of the time, by its heaviest line."""
    sums = {}
    for sample in samples:
        sums[sample.function] = sums.get(sample.function, 0) + getattr(sample, field)
    function = max(sums, key=sums.get)
    assert sums[function] > sum(sums.values()) / 2, samples
    best = max((s for s in samples if s.function == function), key=lambda s: getattr(s, field))
    return types.SimpleNamespace(name=function.rpartition(".")[2], file=best.file, line=best.line, caller=best.caller)


NESTED = [{"key": [(number, [str(number)]) for number in range(30)]} for _ in range(30)]


def test_a_loop_is_charged_to_its_function_and_its_caller():
    spot = top(sampled(Stage(spin))["root"])
    assert (spot.name, spot.file) == ("spin", "sampled.py")
    assert spin.__code__.co_firstlineno < spot.line <= spin.__code__.co_firstlineno + 3
    assert spot.caller.endswith(f"predict (sampled.py:{Stage.predict.__code__.co_firstlineno + 1})")


@pytest.mark.parametrize(
    ("function", "argument", "name", "file"),
    [
        (copy.deepcopy, NESTED, "deepcopy", "copy.py"),
        (json.loads, json.dumps([0.5] * 50_000), "loads", "json/__init__.py"),
        (lambda text: re.sub(r"\w+x", "", text), "a" * 2000, "sub", "re"),
    ],
    ids=["deepcopy", "json", "re"],
)
def test_a_library_function_is_one_place_whatever_it_calls(function, argument, name, file):
    spot = top(sampled(Stage(lambda: repeat(function, argument)))["root"])
    assert spot.name == name and spot.file.startswith(file) and spot.caller.startswith(("repeat", "<lambda>"))


def test_a_recursion_through_the_users_code_keeps_its_first_caller():
    class Box:
        def __deepcopy__(self, memo):
            return copy.deepcopy(NESTED)

    spot = top(sampled(Stage(lambda: repeat(copy.deepcopy, [Box()])))["root"])
    assert spot.name == "deepcopy" and spot.caller.startswith("repeat")


def test_a_comprehension_is_part_of_its_function():
    def squares():
        return [number * number for number in range(100_000)]

    assert top(sampled(Stage(lambda: repeat(squares)))["root"]).name == "squares"


def test_a_c_function_that_lets_go_of_the_gil_is_running():
    def digest(data):
        hashlib.sha256(data).digest()

    samples = sampled(Stage(lambda: repeat(digest, bytes(5_000_000))))["root"]
    assert top(samples).name == "digest"


def test_python_between_two_releases_of_the_gil_is_seen():
    """At the usual switch interval the sampler would get its turn only in the sleep."""

    def brief():
        for _ in range(30_000):
            pass

    def work():
        enough = Enough(function="brief", samples=3)
        while not enough.done:
            brief()
            time.sleep(1e-4)
        assert sys.getswitchinterval() < 1e-4

    assert "brief" in {sample.function for sample in sampled(Stage(work))["root"]}


def test_a_stage_that_is_written_in_c_is_named():
    hasher = hashlib.sha256()
    model = Stage(lambda: repeat(model.model_dependencies["hash"].predict, bytes(5_000_000)))
    model.model_dependencies["hash"] = type("Native", (), {"predict": hasher.update})()
    spot = top(sampled(model)["hash"])
    assert (spot.name, spot.file) == ("update", "<built-in>")


def read_socket():
    near, far = socket.socketpair()
    with near, far, near.makefile("rb") as stream:
        Enough("wait_ns", lambda: far.sendall(b"\n"))
        assert stream.readline()


def take():
    items = queue.Queue()
    Enough("wait_ns", lambda: items.put(1))
    assert items.get()


def nap():
    enough = Enough("wait_ns")
    while not enough.done:
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("work", "name", "file"),
    [
        (block, "wait", "threading.py"),
        (read_socket, "readinto", "socket.py"),
        (take, "get", "queue.py"),
        (nap, "nap", HERE),
    ],
)
def test_waiting_is_told_from_running(work, name, file):
    spot = top(sampled(Stage(work))["root"], "wait_ns")
    assert (spot.name, spot.file) == (name, file)


def test_samples_go_to_the_innermost_call():
    inner = Stage(spin)
    found = sampled(Stage(lambda: (inner.predict(), block()), inner=inner))
    assert top(found["inner"]).name == "spin" and top(found["root"], "wait_ns").name == "wait"
    assert "spin" not in {sample.function for sample in found["root"]}


def test_samples_inside_an_op_are_dropped():
    asked, began_ns = [], time.time_ns()
    assert not sampled(Stage(spin), in_op=lambda *question: not asked.append(question))
    assert {thread for thread, _ in asked} == {threading.get_native_id()}
    assert all(began_ns <= time_ns <= time.time_ns() for _, time_ns in asked)


def test_samples_are_kept_until_their_ops_are_known_and_are_handed_over_once():
    def work():
        spin()
        sampler = graphprof.tracing.tracer._listening[0].listener()
        sampler.stop()
        given.extend(sampler.samples(lambda *question, answer=answer: answer) for answer in (None, False, False))

    given = []
    sampled(Stage(work))
    assert [bool(samples) for samples in given] == [False, True, False]


def test_a_generator_is_sampled_only_while_it_runs():
    class Streamer:
        def predict(self):
            yield spin()
            yield

    def consume():
        for _ in inner.predict():
            block()

    inner = Streamer()
    found = sampled(Stage(consume, inner=inner))
    assert top(found["inner"]).name == "spin" and top(found["root"], "wait_ns").name == "wait"
    assert not any(sample.file == "threading.py" and sample.function.endswith("wait") for sample in found["inner"])


def test_a_pools_work_is_that_of_the_call_that_submitted_it():
    with ThreadPoolExecutor(1) as pool:
        found = sampled(Stage(lambda: pool.submit(spin).result()))["root"]
        assert top(found).name == "spin"
        assert top(sampled(Stage(lambda: pool.submit(nap).result()))["root"], "wait_ns").name == "nap"


def test_a_call_is_not_sampled_while_its_child_runs_on_another_thread():
    inner = Stage(spin)
    with ThreadPoolExecutor(1) as pool:
        found = sampled(Stage(lambda: pool.submit(inner.predict).result(), inner=inner))
    assert top(found["inner"]).name == "spin"
    assert "spin" not in {sample.function for sample in found.get("root", ())}


def test_another_threads_work_is_not_ours():
    stop = threading.Event()

    def stranger():
        while not stop.is_set():
            sum(range(1000))

    thread = threading.Thread(target=stranger)
    thread.start()
    try:
        assert "stranger" not in {sample.function for sample in sampled(Stage(block))["root"]}
    finally:
        stop.set()
        thread.join()


def test_a_suspended_task_waits_at_its_own_await_while_another_request_runs():
    async def fetch():
        started.set()
        await finished.wait()

    async def stream():
        yield await fetch()

    async def work():
        async for _ in stream():
            pass

    async def stranger():
        await started.wait()
        enough = Enough("wait_ns")
        while not enough.done:
            pass
        finished.set()

    async def main():
        await asyncio.gather(model.predict(), stranger())

    started, finished, model = asyncio.Event(), asyncio.Event(), AsyncStage(work)
    samples = sampled(model, lambda: asyncio.run(main()))["root"]
    spot = top(samples, "wait_ns")
    assert (spot.name, spot.file) == ("wait", "asyncio/locks.py") and spot.caller.startswith("fetch")
    assert "stranger" not in {sample.function for sample in samples}


@pytest.mark.parametrize("hand_over", [asyncio.ensure_future, asyncio.gather])
def test_a_call_that_awaits_a_task_waits_where_that_does(hand_over):
    async def poll():
        enough = Enough("wait_ns")
        while not enough.done:
            await asyncio.sleep(0.05)

    model = AsyncStage(lambda: hand_over(poll()))
    spot = top(sampled(model, lambda: asyncio.run(model.predict()))["root"], "wait_ns")
    assert spot.name == "sleep" and spot.caller.startswith("poll")


def test_a_task_without_a_call_of_its_own_works_for_the_call_that_made_it():
    async def helper():
        spin()

    model = AsyncStage(lambda: asyncio.gather(helper()))
    assert top(sampled(model, lambda: asyncio.run(model.predict()))["root"]).name == "spin"


def test_an_installed_librarys_file_is_relative_to_its_package():
    class Slow(torch.nn.Module):
        def forward(self):
            repeat(torch.nn.Sequential(*[torch.nn.ReLU() for _ in range(20)]).eval)

    model = Slow()
    spot = top(sampled(model, model)["root"])
    assert (spot.name, spot.file) == ("eval", "torch/nn/modules/module.py")


def test_graphprofs_own_frames_never_appear():
    inner = Stage(int)
    found = sampled(Stage(lambda: repeat(inner.predict, samples=5), inner=inner))
    assert found
    assert not [s for samples in found.values() for s in samples if "graphprof" in s.file or "wrapper" in s.caller]


@pytest.mark.parametrize(
    ("filename", "module", "file"),
    [
        ("/home/ada/train.py", "__main__", "train.py"),
        ("/home/ada/src/shop/rank/model.py", "shop.rank.model", "shop/rank/model.py"),
        ("/home/ada/.venv/lib/python3.12/site-packages/shop/__init__.py", "shop", "shop/__init__.py"),
        ("/home/ada/plugin.py", "loaded.from.ada2", "plugin.py"),
        ("C:\\Users\\ada\\shop\\model.py", "shop.model", "shop/model.py"),
        ("/tmp/ipykernel_4242/1804289383.py", "__main__", "<notebook>"),
        ("<ipython-input-3-9f2c>", "__main__", "<notebook>"),
        ("<string>", "shop", "<string>"),
        ("<eval_with_key>.3 from /home/ada/model.py", "", "<eval_with_key>"),
        ("<doctest /home/ada/notes.md[3]>", "", "<doctest>"),
        ("/home/ada/a secret prompt", "", "<string>"),
    ],
)
def test_a_file_is_named_without_a_path_of_this_machine(filename, module, file):
    names = {"__name__": module, "sys": sys}
    exec(compile("def work():\n    return sys._getframe()", filename, "exec"), names)
    assert frames.Places().of(iter([names["work"]()])) == ("work", file, 2, "")


def test_the_programs_hooks_and_settings_are_left_as_they_were():
    def hooks():
        timers = [signal.getitimer(timer) for timer in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL)]
        return sys.getprofile(), sys.gettrace(), signal.getsignal(signal.SIGPROF), timers, threading.enumerate()

    inside, interval, outer = [], sys.getswitchinterval(), sys.getprofile()
    sys.setprofile(lambda *event: None)
    try:
        before = hooks()
        sampled(Stage(lambda: (block(), inside.append(hooks()))))
        assert inside == [before] == [hooks()]
    finally:
        sys.setprofile(outer)
    assert sys.getswitchinterval() == interval and gc.isenabled()


def test_a_switch_interval_that_the_program_sets_meanwhile_is_kept():
    usual = sys.getswitchinterval()
    try:
        sampled(Stage(lambda: sys.setswitchinterval(0.25)))
        assert sys.getswitchinterval() == pytest.approx(0.25)
    finally:
        sys.setswitchinterval(usual + 1e-7)


def test_no_variable_of_a_sampled_frame_is_kept_alive():
    def work():
        tensor = torch.ones(1)
        spin()
        return weakref.ref(tensor)

    refs = []
    gc.disable()
    try:
        sampled(Stage(lambda: refs.append(work())))
        assert refs[0]() is None
    finally:
        gc.enable()
