"""The profiler is not in its own figures. Here each reading of the clock takes time, so recording has a known cost."""

import asyncio
import itertools

import pytest
import torch
from helpers import FakeClock, column
from torch import nn

import graphprof

X = torch.ones(1, 2)


class CostlyClock(FakeClock):
    def __init__(self, ns):
        super().__init__()
        self.cost = ns

    def __call__(self):
        self.ns += self.cost
        return self.ns


class Layer(nn.Module):
    def __init__(self, clock, us, *children):
        super().__init__()
        self.spend, self.us, self.parts = lambda: clock.spend(us / 1e6), us, nn.ModuleList(children)

    def forward(self, x):
        self.spend()
        for part in self.parts:
            x = part(x)
        return x

    def true_s(self):
        return self.us / 1e6 + sum(part.true_s() for part in self.parts)


def tiny(clock, count, us=2):
    return [Layer(clock, us) for _ in range(count)]


class Pipeline:
    def __init__(self, **stages):
        self.model_dependencies = stages

    def predict(self, x):
        for stage in self.model_dependencies.values():
            stage.predict(x) if isinstance(stage, Pipeline) else stage(x)

    def true_s(self):
        return sum(stage.true_s() for stage in self.model_dependencies.values())


MODELS = {
    "a stage of tiny layers": lambda c: Layer(c, 1, Layer(c, 1, *tiny(c, 300)), Layer(c, 50)),
    "tiny children": lambda c: Layer(c, 1, *tiny(c, 300, 10), Layer(c, 500)),
    "deep blocks": lambda c: Layer(
        c, 1, *(Layer(c, 9, *(Layer(c, 5, *tiny(c, 8, 20)) for _ in range(9))) for _ in "ab")
    ),
    "a small stage in a large pipeline": lambda c: Pipeline(
        large=Layer(c, 1e6), inner=Pipeline(small=Layer(c, 1, *tiny(c, 100)), other=Layer(c, 40))
    ),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_latency_stages_and_children_are_a_stopwatchs_and_the_rows_add_up(make):
    clock = CostlyClock(300)
    model = make(clock)
    report = graphprof.profile(model, X, repeats=44, clock=clock)
    assert report.totals.runs == 44
    assert [report.totals.p50_s, report.totals.mean_s] == pytest.approx([model.true_s()] * 2, rel=0.002)
    if isinstance(model, Pipeline):
        parts = {**model.model_dependencies, **model.model_dependencies["inner"].model_dependencies}
    else:
        parts = {f"parts.{index}": part for index, part in enumerate(model.parts)}
    for name, part in parts.items():
        node = report.graph.nodes[name]
        assert [node["p50_s"], node["mean_s"], node["total_s"] / 44] == pytest.approx([part.true_s()] * 3, rel=0.05)
    assert set(column(report, "calls").values()) == {44}
    assert sum(column(report, "net_pct").values()) == pytest.approx(100)
    assert column(report, "net_pct") == column(report, "critical_pct")
    assert min(column(report, "net_s").values()) >= 0
    assert "Overhead" not in report.overview()


def test_a_shared_layer_keeps_its_callers():
    clock = CostlyClock(300)
    shared = Layer(clock, 100)
    model = Layer(clock, 1, shared, Layer(clock, 3000, Layer(clock, 1, shared, *tiny(clock, 200))))
    graph = graphprof.profile(model, X, repeats=12, clock=clock).graph
    callers = {caller: calls for caller, _, calls in graph.in_edges("parts.0", data="calls")}
    assert callers == {"Layer": 12, "parts.1.parts.0": 12}
    assert sum(dict(graph.nodes(data="net_pct")).values()) == pytest.approx(100)


@pytest.mark.parametrize("method", ["stream", "generate"])
def test_streams_and_overlapping_calls_are_timed_from_outside_too(method):
    class Service:
        def __init__(self):
            self.net = Layer(clock, 1, *tiny(clock, 50))

        def stream(self):
            for _ in range(4):
                yield self.net(X)

        async def branch(self):
            await asyncio.sleep(0)
            self.net(X)

        async def generate(self):
            await asyncio.gather(*(self.branch() for _ in range(4)))

    clock = CostlyClock(100)
    report = graphprof.profile(Service(), method=method, repeats=20, stages=["branch"], clock=clock)
    assert report.totals.mean_s == pytest.approx(404e-6, rel=0.002)
    assert report.graph.nodes["net"]["calls"] == 80
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)
    if method == "stream":
        assert report.totals.first_item_s == pytest.approx(101e-6, rel=0.01)


@pytest.mark.parametrize(("us", "runs"), [(1e5, 1 + 3 + 40 + 1), (10, 1 + 3 + 1 + 40 + 10 + 1)])
def test_more_runs_are_made_only_where_recording_would_show(us, runs):
    clock, calls = CostlyClock(300), []
    model = Layer(clock, 1, *tiny(clock, 5, us))
    model.spend = lambda: calls.append(1)
    graphprof.profile(model, X, warmup=3, repeats=40, clock=clock)
    assert len(calls) == runs


class Scheduled(Layer):
    """Spends a further 100 ms on the given calls."""

    def __init__(self, clock, slow_calls):
        super().__init__(clock, 100)
        self.calls, self.slow_calls, self.stall = itertools.count(), slow_calls, Layer(clock, 1e5).spend

    def forward(self, x):
        if next(self.calls) in self.slow_calls:
            self.stall()
        return super().forward(x)


@pytest.mark.parametrize("slow_call", [10, 30], ids=["in the main pass", "in the deeper pass"])
def test_one_slow_run_changes_no_other_nodes_time(slow_call):
    clock = CostlyClock(300)
    model = Layer(clock, 1, Scheduled(clock, [slow_call]), Layer(clock, 100), *tiny(clock, 9))
    steady = graphprof.profile(model, X, warmup=0, repeats=24, clock=clock).graph.nodes["parts.1"]
    assert [steady["p50_s"], steady["mean_s"]] == pytest.approx([1e-4] * 2, rel=0.05)


@pytest.mark.parametrize("every", [7, 30])
def test_runs_that_take_other_branches_are_all_timed_alike(every):
    class Refreshing(Layer):
        def forward(self, x):
            return super().forward(self.refresh(x) if next(calls) % every == 0 else x)

    clock, calls = CostlyClock(300), itertools.count(1)
    model = Refreshing(clock, 1, *tiny(clock, 9))
    model.refresh = Layer(clock, 2e4)
    report = graphprof.profile(model, X, warmup=0, repeats=35, clock=clock)
    refresh = report.graph.nodes["refresh"]
    assert refresh["calls"] == 35 // every
    assert refresh["total_s"] == pytest.approx(0.02 * refresh["calls"], rel=0.001)


def test_a_live_profilers_estimate_knows_each_kind_of_call():
    class Kinds:
        def predict(self):
            for _ in self.leaf.stream():
                self.plain.predict()

    class Leaf:
        def predict(self): ...

        def stream(self):
            yield from range(9)

    clock, model = CostlyClock(500), Kinds()
    model.leaf, model.plain = Leaf(), Leaf()
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
    overhead_ns = [path.timing.overhead_ns for path in profiler.report()._recording.paths]
    assert overhead_ns == [0, 10 * 1000, 9 * 1000]  # The stream is one call of ten steps.
    assert "Overhead: recording is at least 97%" in profiler.report().overview()


def test_inputs_that_take_other_branches_are_timed_as_by_a_stopwatch():
    class Routing(Layer):
        def forward(self, branch):
            return self.parts[branch](X)

    clock = CostlyClock(300)
    model = Routing(clock, 0, Layer(clock, 1, *tiny(clock, 50)), Layer(clock, 1, *tiny(clock, 200)))
    report = graphprof.profile(model, inputs=[0] * 12 + [1], clock=clock)
    assert report.totals.mean_s == pytest.approx((12 * 101e-6 + 401e-6) / 13, rel=0.005)
    for name, calls, seconds in [("parts.0", 12, 101e-6), ("parts.1", 1, 401e-6)]:
        node = report.graph.nodes[name]
        assert (node["calls"], node["mean_s"]) == (calls, pytest.approx(seconds, rel=0.05))
    assert sum(column(report, "net_pct").values()) == pytest.approx(100)
