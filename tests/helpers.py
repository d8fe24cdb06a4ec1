import asyncio
import contextlib
import selectors

import pytest

import graphprof

AWKWARD_NAMES = [
    *("a|b", "__call__", "<script>alert(1)</script>", "[0]", "[red]", "1.10", "007", "1e5", "=1+1", "50%"),
    *("\u03bc\u03b1\u03b2", "two\nlines", "*star*", "a\\b", "`tick`", "$x$ & y_1", "[link](x)", 'say "hi"', "~~x~~"),
]


class FakeClock:
    def __init__(self):
        self.ns = 0

    def __call__(self):
        return self.ns

    def spend(self, seconds):
        self.ns += round(seconds * 1e9)


class Model:
    """Spends its own time, then calls each dependency in turn."""

    def __init__(self, clock, seconds=0.0, **dependencies):
        self.clock, self.seconds, self.model_dependencies = clock, seconds, dependencies

    def predict(self, item=None):
        self.clock.spend(self.seconds)
        for dependency in self.model_dependencies.values():
            dependency.predict(item)
        return item


class Sleeper:
    """Sleeps, then awaits its phases in turn. The models of one phase run at once."""

    def __init__(self, seconds=0.0, *phases):
        self.seconds, self._phases = seconds, [list(phase) for phase in phases]
        self.model_dependencies = {name: model for phase in phases for name, model in phase.items()}

    async def predict(self):
        await asyncio.sleep(self.seconds)
        for phase in self._phases:
            await asyncio.gather(*(self.model_dependencies[name].predict() for name in phase))


def run_in_fake_time(clock, coroutine):
    """A real event loop, whose waiting moves the fake clock."""

    class Selector(selectors.DefaultSelector):
        def select(self, timeout=None):
            clock.spend(timeout or 0)
            return super().select(0 if timeout is not None else None)

    loop = asyncio.SelectorEventLoop(Selector())
    loop.time = lambda: clock.ns / 1e9
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


@contextlib.contextmanager
def flushing_every(spans):
    """Makes the log flush, and runs be folded in parts, far sooner than they would. None changes nothing."""
    limits = ["tracing.tracer.FLUSH_AFTER_RUN", "tracing.tracer.FLUSH_INSIDE_RUN", "patching.wrappers.FLUSH_INSIDE_RUN"]
    with pytest.MonkeyPatch.context() as patch:
        for limit in [*limits, "tracing.backlog.PART_SPANS", "tracing.backlog.OVERLAPPING_PART_SPANS"] if spans else []:
            patch.setattr(f"graphprof.{limit}", spans)
        yield


def documented_pipeline(clock):
    a = Model(clock, 1.0)
    b, c, d = Model(clock, 0.5, model_a=a), Model(clock, 0.7), Model(clock, 0.1, model_a=a)
    return Model(clock, 0.2, model_b=b, model_c=c, model_d=d)


def record(model, clock, runs=1, **options):
    with graphprof.Profiler(model, clock=clock, **options) as profiler:
        for _ in range(runs):
            model.predict()
    return profiler.report()


def column(report, metric):
    return dict(report.graph.nodes(data=metric))


def awkward_report():
    clock = FakeClock()
    return record(Model(clock, 0.1, **{name: Model(clock, 0.01) for name in AWKWARD_NAMES}), clock, name="root")
