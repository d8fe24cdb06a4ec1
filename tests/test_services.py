"""A profiler that stays attached to a service."""

import asyncio
import contextvars
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Model, Sleeper, column, flushing_every, run_in_fake_time

import graphprof
from graphprof.discovery.section_names import MAX_SECTIONS
from graphprof.patching import process
from graphprof.tracing import backlog, log


class Store:
    async def predict(self):
        await asyncio.sleep(0)

    def stream(self):
        yield from range(20)

    def encode(self):
        return None


class Service:
    def __init__(self):
        self.store = Store()

    async def predict(self):
        await asyncio.gather(*(self.store.predict() for _ in range(4)))

    async def invoke(self):
        list(self.store.stream())

    async def stream(self):
        yield await asyncio.to_thread(self.store.encode)

    async def request(self, kind):
        return [item async for item in self.stream()] if kind == "stream" else await getattr(self, kind)()


@pytest.mark.parametrize("kind", ["predict", "invoke", "stream"])
def test_traffic_leaves_the_collector_nothing_to_do(kind):
    """A full collection is set off by objects that outlive the young ones, so none may pile up between flushes."""

    async def serve(requests):
        for _ in range(requests):
            await model.request(kind)
            settings.add(gc.get_threshold())

    async def tracked_objects_added():
        # A larger pool starts more threads when the machine is busy, and their objects would be counted.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        await serve(10)
        gc.collect()
        before = len(gc.get_objects())
        await serve(100)
        return len(gc.get_objects()) - before

    model, settings = Service(), set()
    with graphprof.Profiler(model) as profiler:
        assert asyncio.run(tracked_objects_added()) < 50
    assert (profiler.report().totals.runs, settings) == (110, {gc.get_threshold()})


@pytest.mark.parametrize(("requests", "calls"), [(1, 70_000), (8, 14_000), (3000, 10)])
def test_no_flush_folds_more_than_a_bounded_number_of_spans(clock, monkeypatch, requests, calls):
    class Long(Sleeper):
        async def predict(self):
            for call in range(calls):
                self.leaf.predict()
                if not call % 100:
                    await asyncio.sleep(0)

    async def traffic():
        await asyncio.gather(*(model.predict() for _ in range(requests)))

    model, sizes, fold = Long(), [], backlog.fold
    model.leaf = Model(clock, 0.001)
    with graphprof.Profiler(model, clock=clock) as profiler, monkeypatch.context() as patch:
        patch.setattr(backlog, "fold", lambda records: sizes.append(len(records)) or fold(records))
        run_in_fake_time(clock, traffic())
    assert 0 < max(sizes) < 11_000
    assert column(profiler.report(), "calls") == {"Long": requests, "leaf": requests * calls}


def test_the_critical_path_of_a_long_overlapping_run_is_exact(clock):
    class Busy:
        async def predict(self):
            for _ in range(12_000):
                await self.step.predict()

    busy = Busy()
    busy.step = Sleeper(0.001)
    model = Sleeper(0, {"busy": busy, "slow": Sleeper(13)})
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())
    assert column(profiler.report(), "critical_pct")["slow"] == 100


def test_a_long_run_in_flight_elsewhere_stays_out_of_a_report(clock):
    class Long(Model):
        async def predict(self, calls):
            for _ in range(calls):
                self.leaf.predict()
            await asyncio.sleep(calls)

    async def main():
        await model.predict(1)
        task = asyncio.ensure_future(model.predict(20_000))
        await asyncio.sleep(0)
        assert column(profiler.report(), "total_s") == {"Long": 2, "leaf": 1}
        await task

    model = Long(clock)
    model.leaf = Model(clock, 1)
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, main())
    assert column(profiler.report(), "total_s") == {"Long": 40_002, "leaf": 20_001}


def test_a_flush_takes_no_time_from_a_call_that_waits_beside_it(clock, monkeypatch):
    class Busy:
        async def predict(self):
            for _ in range(7000):
                self.leaf.predict()

    busy, records_of = Busy(), log.records_of
    busy.leaf = Model(clock)
    model = Sleeper(0, {"remote": Sleeper(100), "busy": busy})
    monkeypatch.setattr(log, "records_of", lambda spans: clock.spend(1) or records_of(spans))
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())
    assert profiler.report().graph.nodes["remote"]["total_s"] == 100


def test_a_method_that_schedules_itself_inside_its_models_call_is_part_of_that_call():
    class Engine:
        async def generate(self):
            self.decode(200, done := asyncio.Event())
            await done.wait()

        def decode(self, left, done):
            asyncio.get_running_loop().call_soon(self.decode, left - 1, done) if left else done.set()

    engine = Engine()
    with graphprof.Profiler(engine) as profiler:
        asyncio.run(engine.generate())
    assert (profiler.report().graph.nodes["Engine"]["calls"], len(profiler.report().table(fold=False))) == (1, 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_while_a_thread_patches_can_use_its_profiler():
    def hold():
        with process.lock:
            held.set()
            time.sleep(0.05)

    held = threading.Event()
    with graphprof.Profiler(Store()) as profiler, ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        held.wait()
        child = multiprocessing.get_context("fork").Process(target=profiler.section, args=("job",), daemon=True)
        child.start()
        child.join(30)
    assert child.exitcode == 0


@pytest.mark.skipif(sys.version_info < (3, 14), reason="pools of interpreters came with Python 3.14")
def test_a_pool_of_interpreters_still_works():
    """In a process of its own: torch cannot run a backward pass once there has been a second interpreter."""
    script = """
import graphprof
from concurrent.futures import InterpreterPoolExecutor
class Model:
    def predict(self): pass
with graphprof.Profiler(Model()), InterpreterPoolExecutor(1) as pool:
    assert pool.submit(abs, -1).result() == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_streams_that_a_reset_drops_leave_nothing_behind():
    model = Store()
    with graphprof.Profiler(model) as profiler:
        for _ in range(5):
            next(stream := model.stream())
            profiler.reset()
            list(stream)
        assert (len(profiler._attachment.tracer.log.read(0)[0].unfinished), profiler.report().totals.runs) == (0, 0)


def test_a_run_that_was_folded_in_parts_is_still_kept_whole(clock):
    model = Model(clock, leaf=Model(clock, 1))
    with graphprof.Profiler(model, clock=clock) as profiler, profiler.section("job"):
        for _ in range(20_000):
            model.predict()
    listed = profiler.report().table("calls", fold=False, max_rows=None).to_dict()
    assert (len(listed["name"]), max(listed["total_s"])) == (40_001, 20_000)


@pytest.mark.skipif(not hasattr(signal, "raise_signal"), reason="needs signals")
@pytest.mark.parametrize("action", ["report", "summary", "reset"])
def test_a_signal_handler_may_ask_at_any_line(clock, action):
    """The handler runs at every line of the package in turn, those of a flush included."""

    def handler(*_):
        result = getattr(profiler, action)()
        if action == "report":
            calls = column(result, "calls")
            seen.add(calls["leaf"] - calls["Model"])

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if "graphprof" in frame.f_globals["__name__"] and place not in visited:
            visited.add(place)
            signal.raise_signal(signal.SIGINT)
        return trace

    model, visited, seen = Model(clock, 1, leaf=Model(clock, 1)), set(), {0}
    previous = signal.signal(signal.SIGINT, handler)
    with graphprof.Profiler(model, clock=clock) as profiler:
        try:
            sys.settrace(trace)
            for _ in range(2000):
                model.predict()
            profiler.report()
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGINT, previous)
    assert any("fold" in file for file, _ in visited) or action == "reset"
    assert seen <= {0, 1}  # The run that was interrupted is there as far as it had come.
    calls = column(profiler.report(), "calls")
    assert calls == {"Model": 2000, "leaf": 2000} if action != "reset" else calls["Model"] <= 2000


def test_an_interrupt_in_any_function_of_a_flush_loses_nothing(clock):
    def trace(frame, event, argument):
        in_flush = frame.f_globals["__name__"].endswith(("log", "backlog", "fold", "aggregates", "histogram"))
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "call" and in_flush and place not in visited:
            visited.add(place)
            raise KeyboardInterrupt

    model, visited = Model(clock, 1, leaf=Model(clock, 1)), set()
    with graphprof.Profiler(model, clock=clock) as profiler, flushing_every(5):
        for _ in range(400):
            try:
                sys.settrace(trace)
                model.predict()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
    assert len(visited) > 15
    assert column(profiler.report(), "net_s") == {"Model": 400, "leaf": 400}


def test_section_names_past_the_limit_share_a_row_until_a_reset(clock):
    model = Model(clock, 1)
    with graphprof.Profiler(model, clock=clock) as profiler:
        decorated = profiler.section("decorated")(model.predict)
        for rounds in range(3):
            profiler.reset()
            for request in range(3 * MAX_SECTIONS):
                with profiler.section(f"GET /{rounds}/{request}"):
                    model.predict()
            decorated()
            calls = column(profiler.report(), "calls")
            assert (calls[f"GET /{rounds}/0"], calls["decorated"]) == (1, 1)
            assert (len(calls), calls["other sections"]) == (MAX_SECTIONS + 2, 2 * MAX_SECTIONS + 1)


def test_blocks_may_end_in_another_thread_or_out_of_order(clock):
    def block(name):
        with profiler.section(name):
            yield clock.spend(1)

    model = Model(clock, 1)
    with graphprof.Profiler(model, clock=clock) as profiler:
        for name in ("context", "thread"):
            steps = block(name)
            contextvars.copy_context().run(next, steps)
            with ThreadPoolExecutor(1) as pool:
                list(steps) if name == "context" else pool.submit(list, steps).result()
        list(zip(block("outer"), block("inner"), strict=True))
        with profiler.section("after"):
            model.predict()
    report = profiler.report()
    assert column(report, "total_s") == {"Model": 1, "context": 1, "thread": 1, "outer": 2, "inner": 1, "after": 1}
    assert report.totals.runs == 4


@pytest.fixture
def served():
    fastapi = pytest.importorskip("fastapi")
    from fastapi.responses import StreamingResponse
    from fastapi.testclient import TestClient

    net, app = torch.nn.Linear(2, 2), fastapi.FastAPI()
    profiler = graphprof.Profiler(net)

    def work():
        return len(net(torch.ones(2)))

    async def async_work():
        return work()

    for name, block in {"section": lambda: profiler.section("request"), "metering": profiler.metering}.items():

        def add_routes(name=name, block=block):
            def dependency():
                with block():
                    yield

            async def async_dependency():
                with block():
                    yield

            def tokens():
                with block():
                    yield from (str(work()) for _ in range(3))

            for kind, uses in {"sync": dependency, "async": async_dependency}.items():
                app.get(f"/{name}/{kind}/sync", dependencies=[fastapi.Depends(uses)])(work)
                app.get(f"/{name}/{kind}/async", dependencies=[fastapi.Depends(uses)])(async_work)
            app.get(f"/{name}/stream")(lambda: StreamingResponse(tokens()))

        add_routes()
    app.get("/watched")(lambda: torch._C._len_torch_dispatch_stack())
    app.get("/plain")(work)
    with profiler, TestClient(app) as client:
        yield profiler, client


@pytest.mark.parametrize("route", ["sync/sync", "sync/async", "async/sync", "async/async", "stream"])
def test_blocks_in_fastapi_dependencies_and_streams(served, route):
    profiler, client = served
    calls = 30 if route == "stream" else 10
    with ThreadPoolExecutor(4) as pool:
        assert {answer.status_code for answer in pool.map(client.get, [f"/section/{route}"] * 10)} == {200}
    report = profiler.report()
    assert (report.totals.runs, report.graph.edges["request", "Linear"]["calls"]) == (10, calls)

    profiler.reset()
    with ThreadPoolExecutor(4) as pool:
        assert {answer.status_code for answer in pool.map(client.get, [f"/metering/{route}"] * 10)} == {200}
        assert {answer.json() for answer in pool.map(client.get, ["/watched"] * 20)} == {0}
    client.get("/plain")
    totals = profiler.report().totals
    assert (totals.metered_runs, totals.runs, totals.macs) == (calls, 1, 4)


def test_a_web_framework_may_be_imported_after_attaching():
    pytest.importorskip("anyio")
    script = """
import sys, graphprof
class Model:
    def predict(self): pass
model, finders = Model(), sys.meta_path[:]
with graphprof.Profiler(model) as profiler:
    import anyio, anyio.to_thread
    async def request():
        section = profiler.section("request")
        for step in (section.__enter__, model.predict, lambda: section.__exit__(None, None, None)):
            await anyio.to_thread.run_sync(step)
    anyio.run(request)
assert profiler.report().totals.runs == 1
assert sys.meta_path == finders and not hasattr(anyio.to_thread.run_sync, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Poller:
    """Each call arranges for the next one, and returns."""

    def __init__(self, clock, schedule, calls):
        self.net, self.schedule, self.left, self.done = Model(clock, 1), schedule, calls, threading.Event()

    def predict(self):
        self.net.predict()
        self.left -= 1
        self.schedule(self.predict) if self.left else self.done.set()


async def call_in_task(function):
    function()


@pytest.mark.parametrize("as_a_root", [True, False])
@pytest.mark.parametrize("how", ["soon", "later", "task", "pool"])
def test_a_call_that_schedules_its_successor_does_not_hold_it(clock, how, as_a_root):
    async def main():
        (poller.predict if how != "pool" else lambda: pool.submit(poller.predict))()
        while not poller.done.is_set():
            await asyncio.sleep(0)

    async def serve():
        with profiler.section("serve"):
            await main()

    schedule = {
        "soon": lambda function: asyncio.get_running_loop().call_soon(function),
        "later": lambda function: asyncio.get_running_loop().call_later(0, function),
        "task": lambda function: tasks.append(asyncio.ensure_future(call_in_task(function))),
        "pool": lambda function: pool.submit(function),
    }[how]
    poller, tasks = Poller(clock, schedule, 300), []
    root = poller if as_a_root else Model(clock, poller=poller)
    with graphprof.Profiler(root, clock=clock) as profiler, ThreadPoolExecutor(1) as pool:
        asyncio.run(main() if as_a_root else serve())
    report = profiler.report()
    assert (report.totals.runs, report.totals.total_s) == (300 if as_a_root else 1, 300)
    assert len(report.table(max_rows=None, fold=False)) <= 4
    assert report.graph.graph["cycles"] == []


def test_requests_to_a_server_that_a_finished_section_started_are_runs(clock):
    async def serve():
        for _ in range(3):
            await model.predict()

    async def main():
        with profiler.section("start-up"):
            server = asyncio.ensure_future(serve())
        await server

    model = Sleeper(1)
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, main())
    assert (profiler.report().totals.runs, column(profiler.report(), "total_pct")["Sleeper"]) == (4, 100)


def test_a_returned_generator_that_is_never_started_ends_its_run(clock):
    class Lazy(Model):
        def predict(self):
            clock.spend(1)
            return (item for item in range(3))

    model = Lazy(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
    report = profiler.report()
    assert (report.totals.runs, report.totals.mean_s, len(report.table("calls", fold=False))) == (1, 1, 1)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_annotations_may_name_what_only_a_type_checker_imports():
    class Annotated:
        def predict(self, x: Missing, lengths: Missing = None) -> Missing:  # noqa: F821
            return x

        async def generate(self, x: Missing): ...  # noqa: F821

    def function(x: Missing):  # noqa: F821
        return model.predict(x)

    model = Annotated()
    assert graphprof.profile(model, (1, 2), repeats=2).totals.calls == 2
    assert graphprof.profile(function, 1, repeats=2).graph.nodes["model"]["calls"] == 2
