"""`explain` and `explaining()` on real calls. A stall makes any time longer, so only bounds are asserted."""

import asyncio
import functools
import gc
import json
import shutil
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from helpers import Model, column
from torch import nn

import graphprof
from graphprof.meters.explain import explainer as explaining
from graphprof.meters.explain import optimes

X = torch.ones(2, 4)
NAP_S = 0.03
ROOFS = {"flops_per_s": 1e11, "bytes_per_s": 1e10}


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Stage:
    def __init__(self, work, **dependencies):
        self.work, self.model_dependencies = [work], dependencies

    def predict(self, x=X):
        return self.work[0](x, *self.model_dependencies.values())


class AsyncStage(Stage):
    async def predict(self, x=X):
        return await self.work[0](x, *self.model_dependencies.values())


@contextmanager
def explained(model, **options):
    with graphprof.Profiler(model, name="root", **options) as profiler, profiler.explaining(roofs=ROOFS):
        yield profiler


def found(report, node):
    recording = report._results.analysis.recording
    (explanation,) = [path.explanation for path in recording.paths if recording.nodes[path.node].name == node]
    return explanation


def op_calls(report):
    table = report.table("ops", ["node", "calls"], fold=False, max_rows=None).to_dict()
    return {(node, op): calls for op, node, calls in zip(table["name"], table["node"], table["calls"], strict=True)}


def gap_kinds(report):
    return {gap.kind for gap in report.totals.gaps}


@pytest.fixture(params=["the thread's own", "kineto"])
def recorder(request, monkeypatch):
    """Kineto serves models on a device, and runs here on the host's."""
    if request.param == "kineto":
        start = optimes.Recorder.start
        monkeypatch.setattr(optimes.Recorder, "start", lambda self, device: start(self, "cpu"))


def test_each_op_is_timed_under_its_node_with_the_name_that_it_is_counted_by(recorder):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    report = graphprof.explain(model, torch.ones(1, 1, 4, 4), repeats=3, roofs=ROOFS)
    table = report.table("ops", ["node", "calls", "time_s", "time_pct", "macs"], fold=False).to_dict()
    rows = {(node, op): rest for op, node, *rest in zip(*table.values(), strict=True)}
    for key, macs in {("0", "convolution"): 72, ("1", "relu"): 0, ("3", "addmm"): 24}.items():
        assert (rows[key][0], rows[key][3]) == (1, macs)
        assert rows[key][1] > 0
    assert not {"mkldnn_convolution", "clamp_min", "copy_"} & set(table["name"])  # They are parts of those.
    assert table["time_s"] == sorted(table["time_s"], reverse=True)
    assert sum(table["time_pct"]) == pytest.approx(100)
    assert report.totals.op_s + report.totals.python_s + report.totals.wait_s == pytest.approx(report.totals.net_s)


def test_explained_runs_never_enter_the_latency(clock):
    model = Model(clock, 1.0, inner=Model(clock, 2.0))
    report = graphprof.explain(model, 0, clock=clock, repeats=4, roofs=ROOFS)
    assert (report.totals.calls, report.totals.total_s) == (4, 12)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        with profiler.explaining():
            model.predict()
    assert (profiler.report().totals.calls, profiler.report().totals.total_s) == (1, 3)


def test_every_input_is_explained():
    model = Stage(lambda x: x.sin() if x.sum() > 0 else x.cos())
    report = graphprof.explain(model, inputs=[X, -X], roofs=ROOFS)
    times = report.table("ops", "time_s", fold=True).to_dict()
    assert all(dict(zip(*times.values(), strict=True))[op] > 0 for op in ("sin", "cos"))


def test_wrong_roofs_are_refused_before_anything_runs():
    with pytest.raises(TypeError, match="roofs must be a dict"):
        graphprof.explain(Stage(lambda x: 1 / 0), X, roofs=5)


def test_a_sleep_is_waiting_and_a_loop_is_python():
    model = Stage(
        lambda x, *stages: [stage.predict() for stage in stages],
        nap=Stage(lambda x: time.sleep(NAP_S)),
        loop=Stage(lambda x: compute(NAP_S)),
    )
    with explained(model) as profiler:
        model.predict()
    nap, loop = found(profiler.report(), "nap"), found(profiler.report(), "loop")
    assert nap.wait_ns > 0.8e9 * NAP_S
    assert loop.python_ns > 0.8e9 * NAP_S
    assert nap.op_ns == loop.op_ns == 0


def test_the_wait_for_children_on_a_pool_is_theirs():
    def work(x, child):
        compute(NAP_S)
        return pool.submit(child.predict).result()

    model = Stage(work, child=Stage(lambda x: time.sleep(5 * NAP_S) or x.sin()))
    with ThreadPoolExecutor(1) as pool, explained(model) as profiler:
        start = time.time_ns()
        model.predict()
        elapsed = time.time_ns() - start
        assert not pool.submit(optimes.is_recording).result()
    root = found(profiler.report(), "root")
    assert root.python_ns > 0.8e9 * NAP_S
    assert root.wait_ns < elapsed - 5.8e9 * NAP_S
    assert op_calls(profiler.report()) == {("child", "sin"): 1}


def test_plain_functions_on_other_threads_work_for_their_caller():
    def work(x):
        list(pool.map(lambda _: (x.sin(), compute(NAP_S)), range(3)))
        thread = threading.Thread(target=x.cos)
        thread.start()
        thread.join()

    model = Stage(work)
    with ThreadPoolExecutor(2) as pool, explained(model) as profiler:
        model.predict()
    assert op_calls(profiler.report()) == {("root", "sin"): 3, ("root", "cos"): 1}
    assert found(profiler.report(), "root").python_ns > 1e9 * NAP_S


def test_other_threads_requests_are_timed_and_their_ops_left_out():
    def work(x, is_other=False):
        if not is_other:
            begin.set()
            other.join()
        return x.cos() if is_other else x.sin()

    model, begin = Stage(lambda x: work(X, x is None)), threading.Event()
    other = threading.Thread(target=lambda: begin.wait() and model.predict(None))
    other.start()
    with explained(model) as profiler:
        model.predict()
    assert op_calls(profiler.report()) == {("root", "sin"): 1}
    assert profiler.report().totals.calls == 1


def test_other_tasks_ops_are_left_out_and_an_await_is_waiting():
    async def work(x):
        for _ in range(3):
            await asyncio.sleep(NAP_S / 3)
            x.sin()

    async def others():
        while True:
            X.cos()
            await asyncio.sleep(0.001)

    async def main():
        task = asyncio.create_task(others())
        with explained(model) as profiler:
            await model.predict()
        task.cancel()
        return profiler.report()

    untouched = asyncio.Handle._run
    model = AsyncStage(lambda x, a, b: asyncio.gather(a.predict(), b.predict()), a=AsyncStage(work), b=AsyncStage(work))
    report = asyncio.run(main())
    assert op_calls(report) == {("a", "sin"): 3, ("b", "sin"): 3}
    assert found(report, "a").wait_ns > 0.5e9 * NAP_S
    assert asyncio.Handle._run is untouched


def test_requests_on_one_loop_may_each_have_a_block():
    async def work(x):
        for _ in range(3):
            await asyncio.sleep(0)
            x.sin()

    async def request(explains):
        with profiler.explaining() if explains else nullcontext():
            await model.predict()

    async def main():
        await asyncio.gather(request(True), request(False), request(True))

    model = AsyncStage(work)
    with graphprof.Profiler(model, name="root") as profiler:
        asyncio.run(main())
    report = profiler.report()
    assert (found(report, "root").calls, report.totals.calls) == (2, 1)
    assert op_calls(report) == {("root", "sin"): 3}


def test_a_plain_call_goes_on_after_an_event_loop_of_its_own():
    async def work(x):
        x.sin()

    model = Stage(lambda x, inner: asyncio.run(inner.predict()) or x.cos(), inner=AsyncStage(work))
    with explained(model) as profiler:
        model.predict()
    assert op_calls(profiler.report()) == {("inner", "sin"): 1, ("root", "cos"): 1}


def test_a_task_that_outlives_the_block_stops_recording():
    async def main():
        with explained(model):
            task = asyncio.create_task(model.predict())
            await asyncio.sleep(0)
        assert not optimes.is_recording()
        await task

    model = AsyncStage(lambda x: asyncio.sleep(0.01))
    asyncio.run(main())


def test_a_generator_is_one_call_without_its_consumers_ops():
    model = Stage(lambda x: (x.sin() for _ in range(3)))
    with explained(model) as profiler:
        for item in model.predict():
            item.cos()
        next(model.predict())  # Abandoned.
    assert found(profiler.report(), "root").calls == 2
    assert op_calls(profiler.report()) == {("root", "sin"): 2}


def test_an_exception_passes_and_leaves_nothing_behind(recorder):
    interval, prepare = sys.getswitchinterval(), torch.autograd.profiler.profile._prepare_trace
    model = Stage(lambda x, inner: inner.predict(), inner=Stage(lambda x: x.sin() @ x))
    with pytest.raises(RuntimeError, match="shapes"), explained(model) as profiler:
        model.predict()
    assert op_calls(profiler.report())["inner", "sin"] == 1
    assert not optimes.is_recording()
    assert (sys.getswitchinterval(), torch.autograd.profiler.profile._prepare_trace) == (interval, prepare)


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (optimes._autograd, "_enable_profiler_legacy"),
        (optimes.Recorder, "stop"),
        (explaining.Window, "end_segment"),
        (explaining.Explainer, "_read"),
    ],
)
def test_ctrl_c_inside_graphprof_leaves_nothing_running(monkeypatch, owner, step):
    model, interval, original = nn.Linear(4, 4), sys.getswitchinterval(), getattr(owner, step)

    def interrupted(*args, **kwargs):
        original(*args, **kwargs)
        if step != "_read":  # That one is interrupted at the end of the block too.
            monkeypatch.setattr(owner, step, original)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), explained(model):
        monkeypatch.setattr(owner, step, interrupted)
        model(X)
    assert not optimes.is_recording() and sys.getswitchinterval() == interval


def test_garbage_from_before_is_not_collected_in_an_explained_run():
    interval, seen = sys.getswitchinterval(), []

    def work(x):
        seen.append((sys.getswitchinterval() < interval, gc.get_stats()[2]["collections"]))

    graphprof.explain(Stage(work), X, repeats=2, roofs=ROOFS)
    assert min(count for is_explained, count in seen if is_explained) > seen[0][1]


def test_blocks_nest_repeat_and_reset():
    model = Stage(lambda x: x.sin())
    with graphprof.Profiler(model, name="root") as profiler:
        for _ in range(2):
            with profiler.explaining(), profiler.explaining():
                model.predict()
                assert found(profiler.report(), "root").calls  # No need to wait for the end of the block.
        assert found(profiler.report(), "root").calls == 2
        assert "metering()" in str(profiler.report().table("ops"))
        profiler.reset()
        model.predict()
    assert profiler.report().totals.op_s is None


@pytest.mark.parametrize("outer", ["metering", "explaining"])
def test_of_metering_and_explaining_the_inner_block_applies(outer):
    model = nn.Linear(4, 3)
    with graphprof.Profiler(model, name="root") as profiler:
        blocks = [profiler.metering(), profiler.explaining(roofs=ROOFS)][:: 1 if outer == "metering" else -1]
        with blocks[0]:
            model(X)
            with blocks[1]:
                model(X)
            model(X)
    report = profiler.report()
    assert found(report, "root").calls == (1 if outer == "metering" else 2)
    assert report.totals.macs == 24
    assert "not_explained" not in gap_kinds(report)


def test_a_block_cannot_start_inside_a_call():
    with graphprof.Profiler(Stage(lambda x: x)) as profiler:
        with profiler.section("a"), pytest.raises(RuntimeError, match="explaining cannot start"), profiler.explaining():
            pass
        with profiler.explaining(), profiler.section("a"), pytest.raises(RuntimeError, match="metering cannot start"):
            profiler.metering().__enter__()


@pytest.mark.parametrize("begins", ["before", "inside"])
def test_the_users_own_torch_profiler_keeps_its_events(recorder, begins):
    trace = torch.profiler.profile()

    def work(x):
        if begins == "inside":
            trace.start()
        return x.sin()

    model = Stage(work)
    if begins == "before":
        trace.start()
    with explained(model) as profiler:
        model.predict()
    trace.stop()
    assert Counter(event.name for event in trace.events())["aten::sin"] == 1
    assert "not_explained" in gap_kinds(profiler.report())
    assert not profiler.report()._results.analysis.explained


def test_a_torch_profiler_that_is_warming_up_is_left_alone():
    model = Stage(lambda x: x.sin())
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)) as trace:
        with explained(model) as profiler:
            model.predict()
        trace.step()
        X.cos()
    assert "aten::cos" in {event.name for event in trace.events()}
    assert op_calls(profiler.report()) == {("root", "sin"): 1}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["script", "compile"])
def test_ops_inside_compiled_code_are_timed(how):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    net = torch.jit.script(net) if how == "script" else torch.compile(net, backend="eager")
    model = Stage(lambda x, net: net(x), net=net)
    report = graphprof.explain(model, X, repeats=3, roofs=ROOFS)
    assert {"addmm", "tanh"} <= {op.name for op in found(report, "net").ops}


@pytest.mark.filterwarnings("ignore")
def test_inductors_fused_kernels_are_an_op():
    if not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    fused = torch.compile(lambda x: x.sin().cos())
    model = Stage(lambda x: fused(x))
    model.predict()
    with explained(model) as profiler:
        model.predict()
    assert op_calls(profiler.report())["root", optimes.COMPILED] == 1


def test_a_long_call_is_read_as_it_goes(recorder, monkeypatch):
    monkeypatch.setattr(explaining, "WINDOW_NS", 0)

    def work(x, inner):
        for _ in range(20):
            inner.predict()
            x.cos()
        explainer = profiler._attachment.tracer.listener()._explainer
        return len(explainer._ended) + len(explainer._unread)

    model = Stage(work, inner=Stage(lambda x: x.sin()))
    with explained(model) as profiler:
        assert model.predict() < 3
    assert op_calls(profiler.report()) == {("inner", "sin"): 20, ("root", "cos"): 20}


def test_nothing_is_printed_or_kept_alive(capfd):
    model = nn.Sequential(nn.Linear(4, 3))
    with explained(model) as profiler:
        output = model(X)
        kept = [weakref.ref(thing) for thing in (model, output, profiler._attachment.tracer.listener())]
    profiler.report()
    del model, output, profiler
    gc.collect()
    assert [ref() for ref in kept] == [None] * 3
    assert capfd.readouterr() == ("", "")


def test_work_in_another_process_is_unknown_and_not_metered():
    model = Stage(lambda x: pool.submit(abs, -1).result())
    with ProcessPoolExecutor(1) as pool, graphprof.Profiler(model, name="root") as profiler:
        model.predict()
        with profiler.explaining():
            assert model.predict() == 1
    report = profiler.report()
    waits = column(report, "wait_s")
    assert waits.pop("root") is not None
    assert list(waits.values()) == [None]
    assert report.totals.macs is None


def test_a_forked_worker_records_nothing():
    model = Stage(lambda x: pool.submit(optimes.is_recording).result())
    with ProcessPoolExecutor(1) as pool, explained(model):
        assert model.predict() is False


def test_op_times_are_saved_merged_focused_compared_and_typeset(tmp_path):
    model = Stage(lambda x, net: [net(x), net(x)], net=nn.Linear(4, 3))
    report = graphprof.explain(model, X, repeats=3, roofs=ROOFS)
    report.save(tmp_path / "report.json")
    loaded = graphprof.load(tmp_path / "report.json")

    def addmm(report):
        return report.table("ops", ["calls", "time_s", "macs"], where="addmm", fold=True).to_dict()

    for other in (loaded, graphprof.merge([report, loaded]), report.focus("net")):
        assert addmm(other)["time_s"][0] == pytest.approx(addmm(report)["time_s"][0], abs=2e-9)
        assert (addmm(other)["calls"][0], addmm(other)["macs"][0]) == (2, 48)
    compared = graphprof.compare({"a": report, "b": loaded}, columns=["op_s"]).to_dict()
    assert compared["op_s"] == pytest.approx([report.totals.op_s / 3] * 2)
    assert "addmm" in report.table("ops").render("latex_booktabs")


def test_a_model_that_remembers_its_inputs_is_explained_with_fresh_ones():
    answer = functools.cache(lambda size: net(torch.ones(size, 4)))
    net = nn.Linear(4, 3)
    model = Stage(lambda size, net: answer(size), net=net)
    report = graphprof.explain(model, inputs=range(1, 9), roofs=ROOFS)
    assert "addmm" in {op.name for op in found(report, "net").ops}


def test_the_command_explains_with_the_given_roofs(tmp_path):
    command = [sys.executable, "-m", "graphprof", "explain", "torch.nn:Tanh", "--input-shape", "2,4", "--repeats", "2"]
    command += ["--roofs", json.dumps(ROOFS), "--view", "ops", "--columns", "calls,bound", "-f", "csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[1].startswith("tanh,1,"), done.stderr
