import asyncio
import functools
import gc
import inspect
import queue
import re
import threading
import weakref
from pathlib import Path

import pytest
import torch
from helpers import Model, column, flushing_every, run_in_fake_time

import graphprof


def edges(report):
    return {(source, target): calls for source, target, calls in report.graph.edges(data="calls") if calls}


class Slow:
    def __init__(self, seconds, inner=None):
        self.seconds, self.inner = seconds, inner

    async def predict(self, batch=None):
        await asyncio.sleep(self.seconds)
        if self.inner:
            await self.inner.predict()


class Batching:
    """Collects up to `size` requests for 2 seconds, and runs the model once for them."""

    def __init__(self, net, size=4, style="get", after=0):
        self.net, self.size, self.style, self.after = net, size, style, after
        self.items, self.tasks, self.batches = asyncio.Queue(), [], 0

    def start(self):
        self.tasks.append(asyncio.create_task(self.serve()))

    async def get(self):
        return await (asyncio.create_task(self.items.get()) if self.style == "helper task" else self.items.get())

    async def serve(self):
        while True:
            batch = [await self.get()]
            await asyncio.sleep(2)
            while len(batch) < self.size and not self.items.empty():
                batch.append(await self.get())
            if self.style == "task for each batch":
                self.tasks.append(asyncio.create_task(self.run(batch)))
            else:
                await (self.infer(batch) if self.style == "own method" else self.run(batch))

    async def infer(self, batch):
        await self.run(batch)

    async def run(self, batch):
        self.batches += 1
        await self.net.predict(batch)
        for future in batch:
            future.set_result(None)

    async def predict(self):
        if not self.tasks:
            self.start()
        await self.items.put(future := asyncio.get_running_loop().create_future())
        await future
        await asyncio.sleep(self.after)


def load(clock, service, users, requests, start="before"):
    async def user():
        for _ in range(requests):
            await service.predict()

    async def main():
        if start == "before":
            service.start()
            await asyncio.sleep(0)
        with graphprof.Profiler(service, clock=clock, keep_runs=100) as profiler:
            if start == "after":
                service.start()
            await asyncio.gather(*(user() for _ in range(users)))
        for task in service.tasks:
            task.cancel()
        return profiler.report()

    return run_in_fake_time(clock, main())


@pytest.mark.parametrize("start", ["before", "after", "by the first request"])
@pytest.mark.parametrize("style", ["get", "helper task", "task for each batch", "own method"])
def test_a_batch_is_counted_once_and_is_critical_for_all_that_waited(clock, start, style):
    report = load(clock, Batching(Slow(10), style=style), 4, 25, start)
    assert (report.totals.runs, report.totals.mean_s) == (100, 12)
    assert edges(report) == {("Batching", "net"): 25}
    assert column(report, "total_s") == {"Batching": 1200, "net": 250}
    # The first item of a helper task that was already waiting goes to a task that nothing could know of.
    slack = 0.05 if (start, style) == ("before", "helper task") else 1e-6
    assert column(report, "critical_pct")["net"] == pytest.approx(100 * 10 / 12, rel=slack)
    assert report.what_if({"net": 10}) == pytest.approx(3, rel=2 * slack)


@pytest.mark.parametrize("flushing", [None, 5])
def test_the_layers_of_a_batched_model_share_its_critical_time(clock, flushing):
    with flushing_every(flushing):
        report = load(clock, Batching(Slow(2, Slow(8))), 4, 10)
    expected = {"Batching": 100 * 2 / 12, "net": 100 * 2 / 12, "net.inner": 100 * 8 / 12}
    assert column(report, "critical_pct") == pytest.approx(expected)
    assert column(report, "calls") == {"Batching": 40, "net": 10, "net.inner": 10}
    assert report.what_if({"net.inner": 4}) == pytest.approx(6)


@pytest.mark.parametrize(("users", "size", "requests"), [(12, 4, 20), (100, 1, 4)])
def test_what_if_knows_that_a_full_queue_waits_for_the_model(clock, users, size, requests):
    predicted = load(clock, Batching(Slow(10), size), users, requests).what_if({"net": 5})
    assert predicted == pytest.approx(load(clock, Batching(Slow(2), size), users, requests).totals.mean_s, rel=0.15)


def test_a_request_that_has_its_answer_does_not_wait_for_the_next_batch(clock):
    report = load(clock, Batching(Slow(10), size=1, after=100), 2, 1)
    assert column(report, "net_s") == {"Batching": 102 + 104, "net": 20}


class Threaded:
    """Runs the model once for every `size` requests, after a second queue if it `relays`."""

    def __init__(self, size=1, kind=queue.Queue, relays=False):
        self.net, self.size, self.items = torch.nn.Linear(8, 8), size, kind()
        self.batches = queue.Queue() if relays else None
        for target in (self.collect, self.relay)[: 1 + relays]:
            threading.Thread(target=target, daemon=True).start()

    def collect(self):
        while True:
            if None in (items := [self.items.get() for _ in range(self.size)]):
                return
            batch = [item[1:] for item in items]
            self.batches.put(batch) if self.batches else self.run(batch)

    def relay(self):
        while True:
            self.run(self.batches.get())

    def run(self, batch):
        for (_, reply), output in zip(batch, self.net(torch.stack([x for x, _ in batch])), strict=True):
            reply.put(output)

    def predict(self, x):
        self.items.put((threading.get_ident(), x, reply := queue.Queue()))
        return reply.get(timeout=60) + 1


def in_threads(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue, queue.PriorityQueue])
@pytest.mark.parametrize("relays", [False, True])
def test_a_worker_thread_is_timed_and_metered(kind, relays):
    service = Threaded(3, kind, relays)
    requests = [lambda: service.predict(torch.ones(8))] * 3
    with graphprof.Profiler(service) as profiler:
        for _ in range(2):
            in_threads(*requests)
        with profiler.metering():
            in_threads(*requests)
    report = profiler.report()
    assert (report.totals.runs, report.totals.metered_runs, report.totals.macs) == (6, 3, 64)
    assert edges(report) == {("Threaded", "net"): 2}
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)
    assert "shared_batch" not in [gap.kind for gap in report.totals.gaps]


def test_a_batch_that_is_only_partly_metered_is_a_gap():
    service = Threaded(2)
    with graphprof.Profiler(service) as profiler:

        def metered():
            with profiler.metering():
                service.predict(torch.ones(8))

        in_threads(metered, lambda: service.predict(torch.ones(8)))
    assert ("shared_batch", "net") in [(gap.kind, gap.node) for gap in profiler.report().totals.gaps]


def test_a_pool_of_models_in_a_queue_gives_no_false_parent(clock):
    class Pooled:
        def __init__(self):
            self.net, self.free = Slow(1), asyncio.Queue()
            self.free.put_nowait(self.net)

        async def borrow(self):
            for _ in range(3):
                net = await self.free.get()
                await net.predict()
                self.free.put_nowait(net)
                await asyncio.sleep(0.5)

        async def predict(self, name):
            with profiler.section(name):
                await asyncio.gather(self.borrow(), self.borrow())

    async def main():
        await asyncio.gather(model.predict("a"), model.predict("b"), model.borrow())

    model = Pooled()
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, main())
    report = profiler.report()
    assert edges(report) == {("Pooled", "a"): 1, ("Pooled", "b"): 1, ("a", "net"): 6, ("b", "net"): 6}
    assert "shared call" not in report.render("json")


def test_the_stages_of_one_request_that_talk_through_a_queue_stay_siblings(clock):
    class Producer:
        async def predict(self, items):
            for item in (1, 2, None):
                await items.put(item)
                await asyncio.sleep(5)

    class Speaking:
        def __init__(self):
            self.llm, self.voice = Producer(), Slow(1)

        async def speak(self, items):
            while await items.get():
                await self.voice.predict()

        async def predict(self):
            await asyncio.gather(self.llm.predict(items := asyncio.Queue()), self.speak(items))

    model = Speaking()
    with graphprof.Profiler(model, clock=clock) as profiler:
        run_in_fake_time(clock, model.predict())
    assert edges(profiler.report()) == {("Speaking", "llm"): 1, ("Speaking", "voice"): 2}


def test_work_for_a_request_that_has_ended_has_no_parent(clock):
    class Logging(Model):
        def predict(self):
            items.put("answered")

    items, audit = queue.Queue(), Model(clock, 1)
    model = Logging(clock, audit=audit)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        in_threads(lambda: audit.predict(items.get()))
    assert edges(profiler.report()) == {}


@pytest.mark.parametrize("kind", [queue.Queue, asyncio.Queue])
def test_queues_work_as_before_keep_nothing_alive_and_are_restored(clock, kind):
    class Unhashable(kind):
        __hash__ = None

    class Putting:
        def predict(self, line, item):
            line.put_nowait(item)

    before, model = dict(vars(kind)), Putting()
    with graphprof.Profiler(model, clock=clock):
        assert inspect.iscoroutinefunction(kind().get) == inspect.iscoroutinefunction(kind.get) == (kind != queue.Queue)
        for cls in (kind, Unhashable):
            line, item = cls(1), Putting()
            model.predict(line, item)
            with pytest.raises((queue.Full, asyncio.QueueFull)):
                model.predict(line, item)
            assert line.get_nowait() is item
            model.predict(line, item)
            left = weakref.ref(line), weakref.ref(item)
            del line, item
            gc.collect()
            assert [reference() for reference in left] == [None, None]
    assert dict(vars(kind)) == before


def test_the_code_in_the_manual_runs(capsys):
    page = Path(__file__).parents[1] / "docs" / "processes.md"
    exec(page.read_text(encoding="utf-8").partition("```python")[2].partition("```")[0], {"__name__": "manual"})
    assert re.search(r"net \(Net\) +25 .*\(100 runs", capsys.readouterr().out, re.DOTALL)


def test_a_decorator_still_knows_its_method(clock):
    """`ray.serve.batch` tells a method from a function in this way."""

    def decorated(function):
        @functools.wraps(function)
        def wrapper(self):
            return self.predict.__wrapped__ is function

        return wrapper

    class Decorated:
        @decorated
        def predict(self): ...

    model = Decorated()
    with graphprof.Profiler(model, clock=clock), graphprof.Profiler(model, clock=clock):
        assert model.predict()


def gaps(report):
    return [(gap.kind, gap.node) for gap in report.totals.gaps]


class Listing(Batching):
    """Its worker looks into a list once a second."""

    def __init__(self, net):
        self.net, self.items, self.tasks, self.batches = net, [], [], 0

    async def serve(self):
        while True:
            await asyncio.sleep(1)
            if self.items:
                batch, self.items = self.items, []
                await self.run(batch)

    async def predict(self):
        if not self.tasks:
            self.start()
        self.items.append(future := asyncio.get_running_loop().create_future())
        await future


@pytest.mark.parametrize("start", ["before", "after", "by the first request"])
def test_a_worker_that_takes_its_batches_from_a_list_is_a_gap(clock, start):
    report = load(clock, Listing(Slow(10)), 4, 5, start)
    assert (report.totals.runs, column(report, "calls")["net"], gaps(report)) == (20, 5, [("unlinked_worker", "net")])
    assert gaps(load(clock, Batching(Slow(10)), 4, 5, start)) == []


class Leading(Listing):
    """The first request of each batch waits for more, and runs the model for all."""

    def start(self): ...

    async def predict(self):
        self.items.append(future := asyncio.get_running_loop().create_future())
        if len(self.items) == 1:
            await asyncio.sleep(2)
            batch, self.items = self.items, []
            await self.run(batch)
        await future


def test_a_request_that_runs_the_model_for_others_is_a_gap(clock):
    report = load(clock, Leading(Slow(10)), 4, 5)
    assert (column(report, "calls")["net"], gaps(report)) == (5, [("unlinked_worker", "net")])
    assert report.totals.mean_s == 12
    assert report.graph.nodes["net"]["critical_pct_bound"] == "estimate"


class Continuous(Batching):
    """Each request stays in the batch for five steps, and others join between steps."""

    async def serve(self):
        steps = {}
        while True:
            while not (steps and self.items.empty()):
                steps[await self.get()] = 5
            await self.net.predict()
            for future in list(steps):
                steps[future] -= 1
                if not steps[future]:
                    del steps[future]
                    future.set_result(None)

    async def predict(self):
        self.batches += 1
        await asyncio.sleep(self.batches % 4 * 1.25)
        await super().predict()


def test_continuous_batching_is_a_gap(clock):
    assert gaps(load(clock, Continuous(Slow(1)), 4, 5)) == [("unlinked_worker", "net")]


@pytest.mark.parametrize("after", [0, 3, 10, 11, 25, 28])  # At 25 each ends just after a later batch.
def test_requests_that_go_on_after_their_batch_are_not_taken_to_wait(clock, after):
    assert ("unlinked_worker", "net") not in gaps(load(clock, Batching(Slow(10), size=2, after=after), 6, 5))


@pytest.mark.parametrize("otherwise_s", [0.1, 7, 17, 31])
def test_requests_that_take_another_branch_are_not_taken_to_wait(clock, otherwise_s):
    class Branching(Leading):
        async def predict(self):
            self.batches += 1
            await (asyncio.sleep(otherwise_s) if self.batches % 3 else self.net.predict())

    assert ("unlinked_worker", "net") not in gaps(load(clock, Branching(Slow(10)), 4, 10))


def test_compute_behind_a_simple_queue_is_a_lower_bound():
    service = Threaded(kind=queue.SimpleQueue)
    with graphprof.Profiler(service) as profiler:
        with profiler.metering():
            service.predict(torch.ones(8))
        gap = profiler.report().totals.gaps[0]
        assert (gap.kind, gap.node, gap.lower_bounds) == ("unlinked_worker", "net", ("compute", "memory"))
        profiler.reset()
        assert ("unlinked_worker", "net") not in gaps(profiler.report())
    service.items.put(None)


def test_work_that_requests_leave_behind_and_a_model_with_other_users_are_no_gap(clock):
    class Service:
        def __init__(self):
            self.net, self.audit, self.tasks = Slow(1), Slow(0.1), []

        async def afterwards(self):
            await asyncio.sleep(0.2)
            await self.audit.predict()
            await self.audit.predict()

        async def predict(self):
            await self.net.predict()
            self.tasks.append(asyncio.create_task(self.afterwards()))

    async def requests():
        for _ in range(5):
            await service.predict()
        await asyncio.gather(*service.tasks)

    async def main():
        await asyncio.gather(requests(), service.net.predict())

    service = Service()
    with graphprof.Profiler(service, clock=clock) as profiler:
        run_in_fake_time(clock, main())
    assert (column(profiler.report(), "calls"), gaps(profiler.report())) == ({"Service": 5, "net": 6, "audit": 10}, [])


def test_a_long_wait_for_a_batch_to_fill_is_no_unknown_stage(clock):
    class Net(torch.nn.Linear):
        async def predict(self, batch):
            await asyncio.sleep(1)
            self(torch.ones(len(batch), 8))

    async def main():
        with graphprof.Profiler(service, clock=clock) as profiler:
            await asyncio.gather(*(service.predict() for _ in range(4)))
            with profiler.metering():
                await service.predict()
        service.tasks[0].cancel()
        return profiler.report()

    service = Batching(Net(8, 8))
    report = run_in_fake_time(clock, main())
    assert (column(report, "net_s")["Batching"], report.totals.macs, gaps(report)) == (8, 64, [])


def test_a_slow_stage_that_makes_ordinary_calls_is_still_unknown(clock):
    class Net(torch.nn.Linear):
        def predict(self, x):
            clock.spend(0.1)
            return self(x)

    model = Model(clock, 1, net=Net(4, 4))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict(torch.ones(4))
        with profiler.metering():
            model.predict(torch.ones(4))
    assert gaps(profiler.report()) == [("unknown_stage", "Model")]
