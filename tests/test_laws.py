"""The laws, over random dependency graphs on a fake clock."""

import asyncio
import copy
from collections import Counter

import networkx
import pytest
import torch
from helpers import FakeClock, column, flushing_every, run_in_fake_time
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import Program, plans

import graphprof

SIZE = 6
# A call: its node, its own milliseconds, whether it enters through a second method, and its callees.
calls = st.recursive(
    st.tuples(st.integers(0, SIZE - 1), st.integers(0, 9), st.booleans(), st.just([])),
    lambda inner: st.tuples(st.integers(0, SIZE - 1), st.integers(0, 9), st.booleans(), st.lists(inner, max_size=4)),
    max_leaves=20,
)
cuts = st.fixed_dictionaries(
    {
        "view": st.sampled_from(["tree", "flat"]),
        "depth": st.none() | st.integers(0, 4),
        "where": st.sampled_from([None, "*1*", "Linear", "nothing", lambda row: row.calls > 1]),
        "sort": st.sampled_from([None, "name", "net_s", "+macs"]),
        "fold": st.sampled_from([None, True, False]),
        "max_rows": st.none() | st.integers(1, 20),
    }
)


class Scripted:
    def __init__(self, clock, peers):
        self.clock, self.peers = clock, peers

    def predict(self, call):
        return self.predict_batch(call) if call[2] else self.act(call)

    def predict_batch(self, call):
        return self.act(call)

    def act(self, call):
        self.clock.spend(call[1] / 1e3)
        return [call[1], *(self.peers[callee[0]].predict(callee) for callee in call[3])]


def network(kind, clock):
    peers = []
    peers += [kind(clock, peers) for _ in range(SIZE)]
    return {f"n{index}": peer for index, peer in enumerate(peers)}


def expect(call, books, above=()):
    name = f"n{call[0]}"
    total = call[1] + sum(expect(callee, books, (*above, name)) for callee in call[3])
    books["calls"][name] += 1
    books["net_s"][name] += call[1] / 1e3
    books["total_s"][name] += 0 if name in above else total / 1e3
    return total


@given(st.lists(calls, min_size=1, max_size=4))
def test_time_is_conserved_and_a_call_counts_once(runs):
    clock = FakeClock()
    models = network(Scripted, clock)
    plain = [models[f"n{run[0]}"].predict(run) for run in runs]
    copy.deepcopy(models)  # Copying caches `__slotnames__` on the class.
    before = dict(vars(Scripted)), [dict(vars(model)) for model in models.values()]
    with graphprof.Profiler(models, clock=clock) as profiler:
        assert [models[f"n{run[0]}"].predict(run) for run in runs] == plain
        twin = copy.deepcopy(models)
        twin["n0"].predict((0, 5, False, []))
    assert (dict(vars(Scripted)), [vars(model) for model in models.values()]) == before

    books = {metric: Counter() for metric in ("calls", "net_s", "total_s")}
    whole = sum(expect(run, books) for run in runs)
    report = profiler.report()
    for metric, expected in books.items():
        assert column(report, metric) == pytest.approx({name: expected[name] for name in models})
    assert networkx.is_directed_acyclic_graph(report.graph)
    assert set(column(report, "flops").values()) == set(column(report, "params").values()) == {None}
    if whole:
        assert sum(column(report, "net_pct").values()) == pytest.approx(100)
        assert column(report, "critical_pct") == column(report, "net_pct")


class Concurrent(Scripted):
    async def predict(self, call):
        await asyncio.sleep(call[1] / 1e3)
        callees = [self.peers[callee[0]].predict(callee) for callee in call[3]]
        if call[2]:
            await asyncio.gather(*callees)
        else:
            for callee in callees:
                await callee


def latency(call, speedups, speed=1.0, above=()):
    speed *= 1 if call[0] in above else speedups.get(f"n{call[0]}", 1)
    below = [latency(callee, speedups, speed, (*above, call[0])) for callee in call[3]]
    return call[1] / 1e3 / speed + (max(below, default=0) if call[2] else sum(below))


def positive(call):
    return call[0], call[1] + 1, call[2], [positive(callee) for callee in call[3]]


@given(calls.map(positive), st.integers(0, SIZE - 1), st.sampled_from([0.5, 2, 10]))
def test_overlapping_time_is_conserved_and_predicted(run, faster, factor):
    clock = FakeClock()
    models = network(Concurrent, clock)
    with graphprof.Profiler(models, clock=clock) as profiler:
        run_in_fake_time(clock, models[f"n{run[0]}"].predict(run))
    report, books = profiler.report(), {metric: Counter() for metric in ("calls", "net_s", "total_s")}
    expect(run, books)
    assert column(report, "net_s") == pytest.approx({name: books["net_s"][name] for name in models})
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)
    assert report.what_if({f"n{faster}": factor}) == pytest.approx(latency(run, {f"n{faster}": factor}))
    for name in report.summary()["Name"]:
        assert sum(column(report.focus(name), "critical_pct").values()) == pytest.approx(100)


@pytest.mark.parametrize("spans_per_flush", [None, 5, 1])
@settings(max_examples=150)
@given(st.lists(plans, min_size=1, max_size=3))
def test_any_program_has_the_calls_and_times_that_it_kept_for_itself(spans_per_flush, requests):
    """Flushing after every few spans also folds each run in parts."""
    clock = FakeClock()
    program = Program(clock)
    profiler = graphprof.Profiler(program.roots, dependencies=program.dependencies, clock=clock)
    with profiler, flushing_every(spans_per_flush):
        run_in_fake_time(clock, program.run(requests))
    report, expected = profiler.report(), program.expected()

    assert {(a, b): calls for a, b, calls in report.graph.edges(data="calls") if calls} == expected.pop("edges")
    for metric, figures in expected.items():
        assert column(report, metric) == pytest.approx({name: figures[name] for name in report.nodes}), metric
    for node in report.graph.nodes.values():
        assert (node["mean_s"] or 0) * node["calls"] == pytest.approx(node["total_s"])
    assert report.totals.runs == len(requests)
    assert sum(column(report, "critical_pct").values()) == pytest.approx(100)
    if not spans_per_flush:  # Else a task may begin after its run has been folded, and miss the timeline.
        listed = report.table("calls", fold=False, max_rows=None).to_dict()
        assert sum(listed["net_s"]) == pytest.approx(sum(expected["net_s"].values()))


class Block(torch.nn.Module):
    def __init__(self, clock, children, skipped):
        super().__init__()
        self.clock, self.parts, self.skipped = clock, torch.nn.ModuleList(children), skipped
        self.scale = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        self.clock.spend(0.001 * (1 + len(self.parts)))
        for part in self.parts[self.skipped :]:
            x = x + part(x)
        return x * self.scale


@st.composite
def modules(draw):
    """Layers that are shared, tied, repeated or never called."""
    clock = FakeClock()
    pool = [torch.nn.Linear(2, 2) for _ in range(3)] + [torch.nn.ReLU()]
    pool[1].weight = pool[0].weight
    for _ in range(draw(st.integers(1, 4))):
        children = [pool[i] for i in draw(st.lists(st.integers(0, len(pool) - 1), min_size=1, max_size=3))]
        children += [copy.deepcopy(children[0], {id(clock): clock}) for _ in range(draw(st.integers(0, 3)))]
        pool.append(Block(clock, children, draw(st.integers(0, 1))))
    return pool[-1], clock


@given(modules(), st.lists(cuts, min_size=1, max_size=6), st.integers(0, 100))
def test_every_cost_has_one_owner(drawn, requests, pick):
    model, clock = drawn
    whole = graphprof.profile(model, torch.ones(1, 2), warmup=0, repeats=2, clock=clock)
    assert whole.totals.params == sum(parameter.numel() for parameter in model.parameters())
    for name, module in model.named_modules():
        if name in whole.graph:
            assert whole.graph.nodes[name]["params"] == sum(p.numel() for p in module.parameters())
    called = whole.summary()["Name"]
    name = called[pick % len(called)]
    focused = whole.focus(name)
    for metric in ("macs", "flops", "params", "total_s"):
        assert focused.totals[metric] == whole.graph.nodes[name][metric]

    pairs = {"net_s": "total_s", "net_macs": "macs", "net_flops": "flops", "net_params": "params"}
    for report in (whole, focused):
        for net, total in pairs.items():
            assert sum(filter(None, column(report, net).values())) == pytest.approx(report.totals[total] or 0)
        for request in requests:
            table = report.table(columns=list(pairs), **request).to_dict()
            assert len(table["name"]) <= (request["max_rows"] or float("inf"))
            for net, total in pairs.items():
                assert min(filter(None, table[net]), default=0) >= 0
                assert sum(filter(None, table[net])) == pytest.approx(report.totals[total] or 0)
            listing = {key: request[key] for key in ("where", "fold", "max_rows")}
            assert sum(report.table("ops", **listing).to_dict()["flops"]) == report.totals.flops


@given(st.sampled_from(["view", "columns", "sort", "units", "depth", "fold", "max_rows"]), st.text(min_size=1))
def test_nothing_is_accepted_and_ignored(option, text):
    clock = FakeClock()
    with graphprof.Profiler(network(Scripted, clock)) as profiler, pytest.raises(ValueError, match=r"from:|must be"):
        profiler.report().table(**{option: f"no {text}"})
