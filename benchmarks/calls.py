"""What recording a call costs, in time and in memory."""

import asyncio
import cProfile
import functools
import gc
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import torch
from floors import in_a_context_variable
from timing import added, in_a_new_process, seconds, show

import graphprof
from graphprof.tracing.log import Log

WIDTH, RUNS = 200, 1000


class Trivial(torch.nn.Module):
    def forward(self, x):
        return x


def network(prepare=None):
    model = torch.nn.Sequential(*(Trivial() for _ in range(WIDTH)))
    for module in model.modules() if prepare else ():
        prepare(module)
    return model


def repeat(call, runs=RUNS):
    for _ in range(runs):
        call(0)


def hooks(module):
    module.register_forward_pre_hook(lambda module, args: None)
    module.register_forward_hook(lambda module, args, output: None)


def record_function(module):
    module.forward = torch.profiler.record_function("module")(module.forward)


def under_graphprof(model, work):
    with graphprof.Profiler(model) as profiler:
        work()
    return profiler.summary()


def under_cprofile(work):
    with cProfile.Profile() as profiler:
        work()
    profiler.create_stats()


def modelkit_pipeline():
    import modelkit

    class Leaf(modelkit.Model):
        def _predict(self, item):
            return item

    class Pipeline(modelkit.Model):
        def _predict(self, item):
            for dependency in self.model_dependencies.values():
                dependency.predict(item)

    leaves = {f"leaf{index}": Leaf(configuration_key=f"leaf{index}") for index in range(WIDTH)}
    return Pipeline(configuration_key="pipeline", model_dependencies=leaves)


def show_per_call(title, extras, calls):
    ours = extras["graphprof"]
    rows = [(name, f"{extra / calls * 1e9:,.0f}", f"{extra / ours:.2f}") for name, extra in extras.items()]
    show(rows, [title, "ns added per call", "over graphprof"])


def per_call():
    """Attaching, aggregating and the final summary are all included."""
    import structlog
    from modelkit.core.profilers.simple import SimpleProfiler

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    plain, ours = network(), network()
    contenders = {
        "plain": lambda: repeat(plain),
        "graphprof": lambda: under_graphprof(ours, lambda: repeat(ours)),
        "floor: a context variable": functools.partial(repeat, network(in_a_context_variable)),
        "cProfile": lambda: under_cprofile(lambda: repeat(plain)),
        "empty torch hooks": functools.partial(repeat, network(hooks)),
        "record_function": functools.partial(repeat, network(record_function)),
    }
    show_per_call("200 torch modules", added(contenders, 15)[1], RUNS * (WIDTH + 1))

    def under_modelkit():
        profiler = SimpleProfiler(theirs)
        repeat(theirs.predict)
        profiler.summary()

    plain, ours, theirs = modelkit_pipeline(), modelkit_pipeline(), modelkit_pipeline()
    contenders = {
        "plain": lambda: repeat(plain.predict),
        "graphprof": lambda: under_graphprof(ours, lambda: repeat(ours.predict)),
        "modelkit": under_modelkit,
    }
    show_per_call("200 modelkit models", added(contenders, 7)[1], RUNS * (WIDTH + 1))


class Leaf:
    def predict(self, item):
        return item

    async def generate(self, item):
        return item

    def stream(self, item):
        yield from range(20)


class Kinds:
    def __init__(self, work):
        self.leaf, self.work = Leaf(), work

    def predict(self, item):
        self.work(self.leaf)


def other_kinds():
    """Each kind beside a pair of empty torch hooks, which take their turns too."""

    def called(leaf):
        for _ in range(100):
            leaf.predict(0)

    async def awaited(leaf):
        for _ in range(100):
            await leaf.generate(0)

    async def gathered(leaf):
        await asyncio.gather(*(leaf.generate(0) for _ in range(100)))

    bare, hooked = functools.partial(repeat, network(), 200), functools.partial(repeat, network(hooks), 200)
    with ExitStack() as stack:
        pool, loop = stack.enter_context(ThreadPoolExecutor(2)), asyncio.new_event_loop()
        stack.callback(loop.close)
        kinds = {
            "torch layer": (network(), WIDTH + 1, 1000),
            "method of a plain class": (Kinds(called), 101, 1000),
            "root call": (Kinds(lambda leaf: None), 1, 50_000),
            "awaited coroutine": (Kinds(lambda leaf: loop.run_until_complete(awaited(leaf))), 101, 500),
            "gathered coroutine": (Kinds(lambda leaf: loop.run_until_complete(gathered(leaf))), 101, 500),
            "stream item": (Kinds(lambda leaf: [list(leaf.stream(0)) for _ in range(5)]), 106, 500),
            "job in a thread pool": (Kinds(lambda leaf: list(pool.map(leaf.predict, range(100)))), 101, 200),
        }
        rows = []
        for name, (model, calls, runs) in kinds.items():

            def run(model=model, runs=runs):
                if isinstance(model, Kinds):
                    for _ in range(runs):
                        model.predict(0)
                else:
                    repeat(model, runs)

            ours, pairs = [], []
            for _ in range(11):
                pairs.append((seconds(hooked) - seconds(bare)) / 200 / (WIDTH + 1))
                ours.append((seconds(functools.partial(under_graphprof, model, run)) - seconds(run)) / calls / runs)
            ours, pair = statistics.median(ours), statistics.median(pairs)
            rows.append((name, f"{ours * 1e9:,.0f}", f"{ours / pair:.2f}"))
    show(rows, ["kind of call", "ns added", "pairs of empty hooks"])


class Store:
    async def predict(self):
        await asyncio.sleep(0)

    def stream(self):
        yield from range(20)


class Service:
    def __init__(self):
        self.store, self.net = Store(), network()

    async def predict(self):
        await asyncio.gather(*(self.store.predict() for _ in range(4)))

    async def invoke(self):
        list(self.store.stream())

    async def generate(self):
        for _ in range(300):
            self.net(0)
            await asyncio.sleep(0)


def pauses():
    """The longest flush, and the collector's full runs, in a process with a heap of torch's size."""

    async def serve(request, clients, requests):
        async def client():
            for _ in range(requests // clients):
                await request()

        await asyncio.gather(*(client() for _ in range(clients)))

    def full_collections(*traffic):
        gc.collect()
        before = gc.get_stats()[2]["collections"]
        asyncio.run(serve(*traffic))
        return gc.get_stats()[2]["collections"] - before

    def timed_flush(log, flush=Log.flush):
        start = time.thread_time()
        flush(log)
        flushes.append(time.thread_time() - start)

    rows, service, flushes = [], Service(), []
    cases = [
        ("a gather of 4", "predict", 40_000),
        ("a stream of 20", "invoke", 40_000),
        ("60,000 layers", "generate", 50),
    ]
    for (name, method, requests), clients in itertools.product(cases, (1, 50)):
        plain = full_collections(getattr(service, method), clients, requests)
        flushes.clear()
        with graphprof.Profiler(service), mock.patch.object(Log, "flush", timed_flush):
            ours = full_collections(getattr(service, method), clients, requests)
        rows.append(
            (name, clients, plain, ours, f"{statistics.median(flushes) * 1e3:.1f}", f"{max(flushes) * 1e3:.1f}")
        )
    show(rows, ["each request", "clients", "full collections", "attached", "median flush ms", "longest"])


_TRAFFIC = """
import asyncio, graphprof
class Leaf:
    def predict(self): pass
    async def generate(self): pass
class Root:
    def __init__(self): self.leaves = [Leaf() for _ in range(200)]
    def predict(self, rounds):
        for _ in range(rounds):
            for leaf in self.leaves: leaf.predict()
    async def generate(self, rounds):
        for _ in range(rounds):
            for leaf in self.leaves: await leaf.generate()
root = Root()
profiler = graphprof.Profiler(root)
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
{work}
assert sum(profiler.summary()["Num call"]) > 10_000_000
print((peak() - before) * 1024 / 1e6)
"""


def traffic():
    works = {
        "in 50,000 runs": "for _ in range(50_000): root.predict(1)",
        "in one run": "root.predict(50_000)",
        "awaited, in one run": "asyncio.run(root.generate(50_000))",
    }
    rows = [(name, f"{in_a_new_process(_TRAFFIC.format(work=work)):.0f}") for name, work in works.items()]
    show(rows, ["ten million calls", "MB added to the peak"])


class Sleep:
    def __init__(self, seconds):
        self.seconds = seconds

    def predict(self, item=None):
        time.sleep(self.seconds)


class FanOut:
    def __init__(self, workers, **times):
        self.workers, self.model_dependencies = workers, {name: Sleep(time) for name, time in times.items()}

    def predict(self):
        *branches, last = self.model_dependencies.values()
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(lambda branch: branch.predict(), branches))
        last.predict()


def what_if():
    """Predictions against really making the change, on real clocks and threads."""
    times = {"a": 0.08, "b": 0.05, "c": 0.02, "d": 0.04, "last": 0.03}
    rows = []
    for workers, name, factor in [
        (4, "a", 4),
        (4, "b", 4),
        (4, "last", 3),
        (4, "c", 0.2),
        (1, "b", 2),
        (2, "a", 4),
        (2, "b", 5),
    ]:
        predicted = graphprof.profile(FanOut(workers, **times), repeats=5).what_if({name: factor})
        changed = FanOut(workers, **{**times, name: times[name] / factor})
        real = sum(seconds(changed.predict) for _ in range(5)) / 5
        rows.append(
            (
                workers,
                f"{name} x{factor}",
                f"{predicted * 1e3:.1f}",
                f"{real * 1e3:.1f}",
                f"{predicted / real - 1:+.1%}",
            )
        )
    show(rows, ["workers", "speed-up", "predicted ms", "real ms", "error"])
