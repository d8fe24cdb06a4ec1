import asyncio
import contextlib
import gc
import os
import queue
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from helpers import Model, Sleeper, column, run_in_fake_time

import graphprof
from graphprof.patching import process


def edges(report):
    return {(source, target): calls for source, target, calls in report.graph.edges(data="calls")}


def assert_consistent(report):
    assert min(column(report, "net_s").values()) >= 0
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)


class Leaf:
    def predict(self, item=None):
        return item


class Spawning:
    def __init__(self, spawn):
        self.spawn, self.leaf = spawn, Leaf()

    def predict(self):
        return self.spawn(self.leaf.predict)


def new_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
    assert "run" not in vars(thread)


def new_pool(function):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(function, [1]))


async def in_executor(function):
    await asyncio.get_running_loop().run_in_executor(None, function)


def with_joblib(function):
    joblib = pytest.importorskip("joblib")
    joblib.Parallel(2, prefer="threads")([joblib.delayed(function)()])


@pytest.mark.parametrize(
    "spawn",
    [
        new_thread,
        new_pool,
        with_joblib,
        lambda function: asyncio.run(asyncio.to_thread(function)),
        lambda function: asyncio.run(in_executor(function)),
    ],
)
def test_a_child_on_another_thread_has_its_true_parent(spawn):
    models = {"a": Spawning(spawn), "b": Spawning(spawn)}
    with graphprof.Profiler(models) as profiler:
        for name in "aba":
            models[name].predict()
    assert edges(profiler.report()) == {("a", "a.leaf"): 2, ("b", "b.leaf"): 1}
    assert_consistent(profiler.report())


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_long_lived_pool_serves_each_caller(kind):
    with kind(1) as pool:
        models = {name: Spawning(lambda function: list(pool.map(function, [1]))) for name in "ab"}
        with graphprof.Profiler(models) as profiler:
            models["a"].predict()
            models["b"].predict()
            list(pool.map(models["b"].leaf.predict, [1]))
    assert edges(profiler.report()) == {("a", "a.leaf"): 1, ("b", "b.leaf"): 1}
    assert profiler.report().graph.nodes["b.leaf"]["calls"] == 2


def test_16_threads_lose_no_call_while_reports_are_read():
    model = Model(type("Idle", (), {"spend": lambda self, seconds: None})(), a=Leaf(), b=Leaf())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with graphprof.Profiler(model) as profiler, ThreadPoolExecutor(16) as pool:
            jobs = [pool.submit(lambda: [model.predict() for _ in range(1000)]) for _ in range(16)]
            while not all(job.done() for job in jobs):
                assert len(set(column(profiler.report(), "calls").values())) == 1
            assert all(job.result() for job in jobs)
    finally:
        sys.setswitchinterval(interval)
    assert edges(profiler.report()) == {("Model", "a"): 16_000, ("Model", "b"): 16_000}
    assert_consistent(profiler.report())


def test_16_threads_inside_one_long_call_lose_none():
    def fan_out(function):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda _: [function() for _ in range(4000)], range(16)))

    model = Spawning(fan_out)
    with graphprof.Profiler(model) as profiler:
        model.predict()
    assert column(profiler.report(), "calls") == {"Spawning": 1, "leaf": 64_000}
    assert_consistent(profiler.report())


def test_attach_reset_and_detach_during_traffic():
    model, stop = Spawning(lambda function: [function() for _ in range(20)]), threading.Event()

    def serve():
        while not stop.is_set():
            model.predict()

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(serve) for _ in range(3)]
        try:
            for _ in range(5):
                with graphprof.Profiler(model) as profiler:
                    profiler.reset()
                    model.predict()
                assert_consistent(profiler.report())
        finally:
            stop.set()
    assert [job.result() for job in jobs] == [None] * 3


def fan():
    return Sleeper(0.1, {"slow": Sleeper(0.5), "quick": Sleeper(0.1, {"inner": Sleeper(0.2)})}, {"last": Sleeper(0.4)})


def test_1000_concurrent_requests_do_not_mix(clock):
    model = fan()

    async def traffic():
        await asyncio.gather(*(model.predict() for _ in range(1000)))

    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, traffic())
    report = profiler.report()
    assert set(edges(report).values()) == {1000}
    assert column(report, "net_s") == pytest.approx(
        {"Sleeper": 100, "slow": 500, "quick": 100, "inner": 200, "last": 400}
    )
    assert column(report, "critical_pct") == pytest.approx(
        {"Sleeper": 10, "slow": 50, "quick": 0, "inner": 0, "last": 40}
    )
    assert "Critical %" in str(report)
    assert report.what_if({"slow": 10}) == pytest.approx(0.8)
    assert report.what_if({"inner": 10}) == pytest.approx(1.0)


def test_what_if_follows_chains(clock):
    class Branches:
        def __init__(self, **seconds):
            self.model_dependencies = {name: Sleeper(time) for name, time in seconds.items()}

        async def chain(self, names):
            for name in names:
                await self.model_dependencies[name].predict()

        async def predict(self):
            await asyncio.gather(self.chain("ab"), self.chain("cd"))

    def measure(**seconds):
        model = Branches(**seconds)
        with graphprof.Profiler(model, clock=clock) as profiler:
            run_in_fake_time(clock, model.predict())
        return profiler.report()

    report = measure(a=2, b=1, c=3, d=4)
    assert report.what_if({"c": 6}) == pytest.approx(measure(a=2, b=1, c=0.5, d=4).totals.mean_s) == 4.5
    assert report.what_if({"c": 6, "d": 8}) == pytest.approx(3)
    for wrong, message in [({"e": 2}, "unknown node 'e'"), ({"a": 0}, "above 0")]:
        with pytest.raises(ValueError, match=message):
            report.what_if(wrong)


def test_what_if_lets_queued_jobs_take_the_first_free_worker(clock):
    """Two workers take a (8 s), b (5 s), then c (2 s) and d (4 s) after b. Events keep the fake time in order."""
    began, finished = threading.Barrier(3), threading.Event()

    class Job(Model):
        def predict(self, name):
            if name in "ab":
                began.wait()
            if name == "a":
                finished.wait()
            if name == "d":
                clock.spend(1)
                finished.set()
                jobs[0].result()
            clock.spend(self.seconds)

    def fan_out(_):
        with ThreadPoolExecutor(2) as pool:
            jobs.extend(pool.submit(job.predict, name) for name, job in model.model_dependencies.items())
            began.wait()

    model, jobs = Spawning(fan_out), []
    model.model_dependencies = {name: Job(clock, seconds) for name, seconds in zip("abcd", (0, 5, 2, 3), strict=True)}
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
    assert profiler.report().totals.total_s == 11
    assert profiler.report().what_if({"a": 4}) == pytest.approx(8)


@pytest.mark.parametrize("spawn", [new_pool, lambda function: asyncio.run(asyncio.to_thread(function))])
def test_a_torch_layer_that_only_later_starts_a_thread_is_still_its_parent(spawn):
    import torch

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.leaf = Leaf()

        def forward(self, spawns):
            return spawns and spawn(self.leaf.predict)

    model = torch.nn.Sequential(Layer())
    with graphprof.Profiler(model) as profiler:
        for spawns in (False, False, True, True):
            model(spawns)
    assert edges(profiler.report()) == {("Sequential", "0"): 4, ("0", "0.leaf"): 2}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TaskGroup came with Python 3.11")
def test_task_groups_and_cancellation(clock):
    class Group(Sleeper):
        async def predict(self):
            async with asyncio.TaskGroup() as group:
                for child in self.model_dependencies.values():
                    group.create_task(child.predict())

    model = Group(0, {"quick": Sleeper(1), "slow": Sleeper(9)})
    with graphprof.Profiler(model, clock=clock) as profiler, pytest.raises(TimeoutError):
        run_in_fake_time(clock, asyncio.wait_for(model.predict(), 3))
    assert column(profiler.report(), "errors") == {"Group": 1, "quick": 0, "slow": 1}
    assert column(profiler.report(), "net_s") == {"Group": 0, "quick": 1, "slow": 3}


def test_a_task_that_outlives_its_parent(clock):
    class Detaching(Sleeper):
        async def predict(self):
            self.task = asyncio.ensure_future(self.model_dependencies["log"].predict())
            await asyncio.sleep(1)

    async def main():
        await model.predict()
        assert_consistent(profiler.report())
        await model.task

    model = Detaching(0, {"log": Sleeper(3, {"disk": Sleeper(2)})})
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, main())
    report = profiler.report()
    assert edges(report) == {("Detaching", "log"): 1, ("log", "disk"): 1}
    assert column(report, "total_s") == column(report, "mean_s") == {"Detaching": 1, "log": 5, "disk": 2}
    assert column(report, "critical_pct") == {"Detaching": 100, "log": 0, "disk": 0}


@pytest.fixture
def serve_until_interrupted():
    if not hasattr(signal, "setitimer"):
        pytest.skip("needs interval timers")
    armed = []

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    def serve_for(model, seconds):
        armed.append(True)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while armed:
            model.predict()

    def serve(model, seconds):
        with contextlib.suppress(KeyboardInterrupt):
            serve_for(model, seconds)

    previous = signal.signal(signal.SIGALRM, interrupt)
    gc.disable()  # An interrupt inside some other test's finalizer would only be printed.
    yield serve
    gc.enable()
    signal.signal(signal.SIGALRM, previous)


def test_an_interrupt_may_land_while_paths_are_new(serve_until_interrupted):
    leaves = [Leaf() for _ in range(40)]
    model = Spawning(lambda _: [leaf.predict() for leaf in leaves])
    model.leaves = leaves
    for attempt in range(600):
        with graphprof.Profiler(model) as profiler:
            serve_until_interrupted(model, 3e-5 + attempt % 97 * 1e-6)
            profiler.reset()
            model.predict()
        assert profiler.summary()["Num call"] == [1] * 41
    with ThreadPoolExecutor(1) as pool:  # No interrupt has left the lock that all profilers share with this thread.
        assert pool.submit(lambda: process.lock.acquire(blocking=False) and not process.lock.release()).result()


@pytest.mark.parametrize("layers", [False, True])
def test_an_interrupt_may_land_anywhere(serve_until_interrupted, layers):
    from torch import nn

    net = nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity(), nn.Identity()))
    model = Spawning(lambda function: [(net if layers else function)(0) for _ in range(5)])
    model.net = net
    with graphprof.Profiler(model) as profiler:
        for attempt in range(1500):
            serve_until_interrupted(model, 1e-5 + attempt % 97 * 1e-6)
        before = profiler.report()
        model.predict()
    assert profiler.report().totals.runs == before.totals.runs + 1
    assert before.graph.graph["cycles"] == []
    assert_consistent(before)
    assert sum(column(before, "net_pct").values()) == pytest.approx(100)


class Tokens(Model):
    def stream(self, count=3):
        for _ in range(count):
            yield self.predict()


def test_a_generator_is_one_call_billed_only_while_it_runs(clock):
    models = {"tokens": Tokens(clock, 1, head=Model(clock, 2)), "consumer": Model(clock, 100)}
    with graphprof.Profiler(models, clock=clock) as profiler:
        for _ in models["tokens"].stream():
            models["consumer"].predict()
    report = profiler.report()
    node = report.graph.nodes["tokens"]
    assert [node[id] for id in ("calls", "total_s", "net_s", "mean_s", "first_item_s")] == [1, 9, 3, 9, 3]
    assert edges(report) == {("tokens", "head"): 3}


def test_a_returned_generator_or_coroutine_continues_the_call(clock):
    class Lazy(Model):
        def predict(self, kind=None):
            clock.spend(1)
            return {"items": lambda: (clock.spend(2) for _ in range(2)), "later": lambda: asyncio.sleep(4)}.get(
                kind, int
            )()

    class Caller:
        def __init__(self):
            self.lazy = Lazy(clock)

        def predict(self):
            self.lazy.predict()
            for _ in self.lazy.predict("items"):
                clock.spend(10)
            run_in_fake_time(clock, self.lazy.predict("later"))

    model = Caller()
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
    assert column(profiler.report(), "net_s") == {"Caller": 20, "lazy": 1 + 5 + 5}
    assert column(profiler.report(), "calls") == {"Caller": 1, "lazy": 3}


def test_send_throw_close_and_return_pass_through():
    log = []

    class Dialogue:
        def stream(self):
            try:
                log.append((yield 1))
                yield 2
            except KeyError:
                yield 3
            finally:
                log.append("closed")
            return "done"

    model = Dialogue()
    with graphprof.Profiler(model) as profiler:
        first = model.stream()
        assert [next(first), first.send("sent"), first.throw(KeyError())] == [1, 2, 3]
        with pytest.raises(StopIteration, match="done"):
            next(first)
        second = model.stream()
        next(second)
        second.close()
    assert log == ["sent", "closed", "closed"]
    assert (profiler.report().totals.calls, profiler.report().totals.errors) == (2, 0)


def test_an_async_generator_likewise(clock):
    log = []

    class Dialogue:
        async def stream(self):
            try:
                await asyncio.sleep(1)
                log.append((yield 1))
                await asyncio.sleep(2)
                yield 2
            except KeyError:
                yield 3
            finally:
                await asyncio.sleep(0)
                log.append("closed")

    async def main():
        stream = model.stream()
        assert await anext(stream) == 1
        await asyncio.sleep(100)
        assert [await stream.asend("sent"), await stream.athrow(KeyError())] == [2, 3]
        await stream.aclose()
        log.append(left_open := model.stream())
        await anext(left_open)

    model = Dialogue()
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, main())
    assert [log[0], log[1], log[3]] == ["sent", "closed", "closed"]
    assert [profiler.report().totals[id] for id in ("calls", "errors", "total_s", "first_item_s")] == [2, 0, 4, 1]


def test_a_section_open_across_a_yield_pauses_too(clock):
    class Sectioned:
        def stream(self):
            with profiler.section("decode"):
                for _ in range(2):
                    yield clock.spend(1)

    model = Sectioned()
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in model.stream():
            clock.spend(50)
    assert column(profiler.report(), "total_s") == {"Sectioned": 2, "decode": 2}
    assert edges(profiler.report()) == {("Sectioned", "decode"): 1}


def test_no_input_or_output_is_kept_alive():
    class Thing:
        pass

    class Passing(Leaf):
        def stream(self, item):
            del item
            while True:
                yield Thing()

    model = Passing()
    with graphprof.Profiler(model, shapes=True):
        things = [Thing(), Thing()]
        stream = model.stream(things[1])
        references = [weakref.ref(thing) for thing in (model.predict(things[0]), things[1], next(stream))]
        things.clear()
        assert [reference() for reference in references] == [None] * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_starts_with_empty_books(tmp_path):
    model = Leaf()
    with graphprof.Profiler(model) as profiler, profiler.section("parent"):
        model.predict()
        model.predict()
        if (child := os.fork()) == 0:
            try:
                model.predict()
                profiler.report().save(tmp_path / "child.json")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert graphprof.load(tmp_path / "child.json").summary()["Name"] == ["Leaf"]
    assert column(graphprof.load(tmp_path / "child.json"), "calls")["Leaf"] == 1


class Chat:
    def __init__(self, **models):
        self.model_dependencies = models

    async def stream(self):
        *lookups, llm = self.model_dependencies.values()
        await asyncio.gather(*(lookup.predict() for lookup in lookups))
        for _ in range(30):
            yield await llm.predict()


async def read_slowly(stream):
    async for _ in stream:
        await asyncio.sleep(100)


def test_a_stream_is_one_run_however_many_items_it_has(clock):
    model = Chat(near=Sleeper(2), far=Sleeper(20), llm=Sleeper(1))
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, read_slowly(model.stream()))
    report = profiler.report()
    assert (report.totals.first_item_s, report.totals.mean_s) == (21, 50)
    assert report.what_if({"far": 20}) == pytest.approx(32)
    assert '"name":"far"' in report.render("trace")


def test_a_producer_that_feeds_a_stream_is_on_its_critical_path(clock):
    class Producer:
        async def generate(self, queue):
            for _ in range(4):
                await asyncio.sleep(5)
                queue.put_nowait(0)

    class Streaming:
        def __init__(self):
            self.llm = Producer()

        async def stream(self):
            queue = asyncio.Queue()
            self.task = asyncio.ensure_future(self.llm.generate(queue))
            for _ in range(4):
                yield await queue.get()

    async def read():
        async for _ in model.stream():
            await asyncio.sleep(1)

    model = Streaming()
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, read())
    report = profiler.report()
    assert column(report, "total_s") == {"Streaming": 17, "llm": 20}
    assert column(report, "net_s")["Streaming"] == 0
    assert column(report, "critical_pct") == pytest.approx({"Streaming": 0, "llm": 100})


class Batcher:
    """Hands its work to a thread that its first call starts."""

    def __init__(self, net):
        self.net, self.jobs, self.worker = net, queue.Queue(), None

    def serve(self):
        while job := self.jobs.get():
            self.net.predict(job[0]) if isinstance(self.net, Leaf) else self.net(job[0])
            job[1].set()

    def predict(self, item):
        if self.worker is None:
            self.worker = threading.Thread(target=self.serve, daemon=True)
            self.worker.start()
        self.jobs.put((item, done := threading.Event()))
        done.wait()


def test_a_long_lived_worker_is_still_recorded_after_a_reset_and_by_profile():
    import torch

    model = Batcher(Leaf())
    with graphprof.Profiler(model) as profiler:
        model.predict(0)
        profiler.reset()
        model.predict(0)
    assert column(profiler.report(), "calls") == {"Batcher": 1, "net": 1}
    model.net = torch.nn.Linear(4, 2)
    report = graphprof.profile(model, torch.ones(4), repeats=3)
    model.jobs.put(None)
    assert (report.totals.runs, report.totals.macs, edges(report)) == (3, 8, {("Batcher", "net"): 3})
