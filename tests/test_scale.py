import gc
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import Model, column, record
from msgspec.structs import replace

import graphprof


class Loop(Model):
    def predict(self, durations=()):
        for seconds in durations:
            self.model_dependencies["inner"].predict(seconds)


class Timed(Model):
    def predict(self, seconds=0):
        self.clock.spend(seconds)


def test_sums_are_exact_and_percentiles_within_one_percent_across_windows(clock):
    durations = np.random.default_rng(0).lognormal(-6, 2, 250_000).round(9)
    model = Loop(clock, inner=Timed(clock))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict(durations.tolist())
    report = profiler.report()
    inner = report.graph.nodes["inner"]
    assert (inner["calls"], inner["total_s"]) == (250_000, clock.ns / 1e9)
    assert (report.totals.calls, report.totals.mean_s) == (1, clock.ns / 1e9)
    assert report.graph.nodes["Loop"]["net_s"] == 0
    assert [inner["p50_s"], inner["p95_s"], inner["p99_s"]] == pytest.approx(
        np.percentile(durations, [50, 95, 99]), rel=0.01
    )
    assert inner["std_s"] == pytest.approx(durations.std(ddof=1))


def test_housekeeping_is_billed_to_no_node(clock):
    def folding_takes_an_hour(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "fold":
            clock.spend(3600)

    model = Loop(clock, inner=Timed(clock))
    with graphprof.Profiler(model, clock=clock) as profiler:
        sys.setprofile(folding_takes_an_hour)
        model.predict([0.001] * 120_000)
        sys.setprofile(None)
    assert clock.ns > 3600e9
    assert (profiler.report().totals.total_s, profiler.report().totals.mean_s) == (120, 120)


@pytest.mark.parametrize("runs", [1, 2000])
def test_memory_does_not_follow_the_traffic(clock, runs):
    model = Loop(clock, inner=Timed(clock))
    with graphprof.Profiler(model, clock=clock):
        model.predict([0.001] * 1000)
        tracemalloc.start()
        for _ in range(runs):
            model.predict(0.001 for _ in range(410_000 // runs))
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 2.6e6  # A tenth of what the raw records alone would be.
    assert peak < 30e6


def test_a_layer_called_without_end_in_one_run_is_folded_as_it_goes(clock):
    class Recurrent(torch.nn.Sequential):
        def forward(self, steps):
            step, before = self[0].forward, sys.getallocatedblocks()
            for _ in range(steps):
                clock.spend(0.001)
                step(None)
            return sys.getallocatedblocks() - before

    model = Recurrent(torch.nn.Identity())
    with graphprof.Profiler(model, clock=clock) as profiler:
        assert model(300_000) < 100_000  # Unfolded, each call would keep a number.
    assert column(profiler.report(), "calls") == {"Recurrent": 1, "0": 300_000}


def test_only_the_most_recent_runs_are_kept_whole(clock):
    model = Timed(clock)
    with graphprof.Profiler(model, clock=clock, keep_runs=3) as profiler:
        for seconds in range(1, 11):
            model.predict(seconds)
    assert profiler.report().table("calls", fold=False).to_dict()["total_s"] == [8, 9, 10]


def test_a_diamond_30_deep_with_random_branches(clock):
    chance = random.Random(0)

    class Branching(Model):
        def predict(self, item=None):
            clock.spend(0.001)
            if self.model_dependencies:
                chance.choice(list(self.model_dependencies.values())).predict()

    level = {}
    for depth in range(30):
        level = {f"{side}{depth}": Branching(clock, **level) for side in "ab"}
    sizes = []
    model = Branching(clock, **level)
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in range(2):
            for _ in range(1000):
                model.predict()
            sizes.append(len(profiler.report().render("json")))
    report = profiler.report()
    assert sizes[1] < 1.1 * sizes[0]
    for name, node in report.graph.nodes(data=True):
        depth = 30 if name == "Branching" else int(name[1:])
        assert (node["net_s"], node["total_s"]) == pytest.approx(
            (node["calls"] / 1e3, node["calls"] * (depth + 1) / 1e3)
        )
    assert sum(report.table().to_dict()["net_pct"]) == pytest.approx(100)


def test_a_chain_200_deep(clock):
    model, limit = torch.nn.Linear(2, 2), sys.getrecursionlimit()
    for _ in range(200):
        model = torch.nn.Sequential(model)
    report = graphprof.profile(model, torch.ones(2), warmup=0, repeats=1)
    assert set(column(report, "macs").values()) == {4}
    assert sys.getrecursionlimit() == limit
    assert len(report.table(max_rows=None)) == 201


def test_20000_nodes(clock):
    groups = {f"g{g}": Model(clock, **{f"g{g}m{m}": Model(clock, 0.001) for m in range(199)}) for g in range(100)}
    report = record(Model(clock, **groups), clock)
    assert report.graph.number_of_nodes() == 20_001
    assert sum(report.table(columns="net_s").to_dict()["net_s"]) == pytest.approx(19.9)


def test_the_footer_owns_up_to_overhead_that_matters():
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(50)))
    with graphprof.Profiler(model) as profiler:
        model(0)
    saved = profiler.report()._recording
    assert [path.timing.overhead_ns > 0 for path in saved.paths] == [False] + [True] * 50
    for ns in (10**9, 0):
        paths = tuple(replace(path, timing=replace(path.timing, overhead_ns=ns)) for path in saved.paths)
        assert ("Overhead" in graphprof.Report(replace(saved, paths=paths)).overview()) == bool(ns)


def test_models_that_all_know_each_other(clock):
    peers = [Model(clock, 1) for _ in range(300)]
    for peer in peers:
        peer.peers = peers
    graph = record(Model(clock, **{f"p{index}": peer for index, peer in enumerate(peers)}), clock).graph
    assert len(graph.graph["cycles"]) == 300 * 299 // 2
