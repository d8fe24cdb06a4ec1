"""Work is counted in function calls, which no load on the machine changes."""

import random
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
import torch
from helpers import FakeClock, Model, record
from torch import nn

import graphprof
from graphprof.remote.exporter import Exporter


def calls_in(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


class Named(nn.ModuleDict):
    def forward(self, x):
        return [module(x) for module in self.values()][-1]


class Idle(nn.Linear):
    def forward(self, x):
        return x.numpy() is None or x


def repeated(size):
    return nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)) for _ in range(size // 4)))


def distinct(size):
    names = [f"{number:x}x" for number in random.Random(0).sample(range(10**9), size // 2)]
    return Named({name: nn.Sequential(nn.Linear(2, 1 + len(name))) for name in names})


def deep(size):
    model = nn.Identity()
    for _ in range(size // 6):
        model = Named({"a": nn.Linear(2, 2), "b": repeated(4), "rest": model})
    return model


def shared(size):
    common = nn.Linear(2, 2)
    return nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), common) for _ in range(size // 2)))


def with_gaps(size):
    return nn.Sequential(*(Idle(2, 2) for _ in range(size)))


def fresh(report):
    return graphprof.Report(report._recording)


FEATURES = {
    **{view: lambda report, view=view: str(report.table(view)) for view in ("tree", "flat", "kinds", "ops", "calls")},
    "compare": lambda report: str(graphprof.compare({"a": report, "b": fresh(report)}, by="node")),
    "merge": lambda report: graphprof.merge([report, report]),
    "focus": lambda report: report.focus(report.nodes[1]),
    "diagram": lambda report: str(report.diagram()),
    "page": lambda report: report.render("page"),
}


def measured(model):
    clock = FakeClock()
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda *_: clock.spend(0.001))
    return graphprof.profile(model, torch.ones(1, 2), warmup=0, repeats=1, clock=clock)


@pytest.mark.parametrize("shape", [repeated, distinct, deep, shared, with_gaps])
def test_four_times_the_nodes_is_four_times_the_work(shape):
    small, large = measured(shape(80)), measured(shape(320))
    growth = {}
    for name, feature in FEATURES.items():
        feature(fresh(small))  # It may import something.
        growth[name] = calls_in(lambda: feature(fresh(large))) / calls_in(lambda: feature(fresh(small)))  # noqa: B023
    assert {name: ratio for name, ratio in growth.items() if ratio > 4.8} == {}


def test_four_times_the_points_of_a_sweep_is_four_times_the_work(clock):
    report = record(Model(clock, 1, inner=Model(clock, 1)), clock)

    def work(points):
        return calls_in(lambda: graphprof.sweep(lambda at: fresh(report), at=range(points), progress=False))

    work(1)
    assert work(160) < 4.4 * work(40)


def test_a_comparison_does_not_read_each_of_many_slight_layers(clock):
    def report(slow_s):
        slight = {f"slight_{index}": Model(clock, 0.001) for index in range(1_200)}
        return record(Model(clock, slow=Model(clock, slow_s), **slight), clock, runs=2)

    reports = {"before": report(1), "after": report(2)}
    assert graphprof.compare(reports, by="node").to_dict()["name"] == ["Model", "slow"]
    notable, every = (calls_in(lambda: graphprof.compare(reports, by="node", max_rows=rows)) for rows in (48, None))  # noqa: B023
    assert notable < every / 4


def test_showing_and_comparing_an_ordinary_model_imports_no_large_library(tmp_path):
    measured(repeated(80)).save(tmp_path / "report.json")
    code = """
import sys, graphprof
report = graphprof.load(sys.argv[1])
print(report, graphprof.compare({"a": report, "b": report}), graphprof.compare({"a": report, "b": report}, by="node"))
assert not {"networkx", "numpy", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "report.json"], check=True, capture_output=True)


@pytest.fixture
def exporter(clock):
    with graphprof.Profiler(Model(clock)) as profiler:
        options = profiler._attachment.options
    with closing(Exporter(Model(clock), "worker", options)) as exporter:
        yield exporter


def test_an_exporter_keeps_its_timer_when_the_expiry_is_put_off(exporter):
    threads, expired = set(), threading.Event()
    for _ in range(20):
        exporter.expire(3600, expired.set)
        threads.add(exporter._timer)
    exporter.close()
    assert len(threads) == 1
    threads.pop().join()
    assert not expired.is_set()


def test_an_expiry_that_was_put_off_comes_at_its_new_time(exporter):
    expired, start = threading.Event(), time.monotonic()
    exporter.expire(0.05, lambda: None)
    exporter.expire(0.2, expired.set)
    assert expired.wait(120)
    assert time.monotonic() - start >= 0.2
