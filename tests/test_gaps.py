"""What a report finds that it has missed, and the calls that are in no run."""

import json
import multiprocessing
import queue
import threading

import numpy as np
import pytest
import torch
from helpers import Model, column, record
from msgspec.structs import replace
from torch import nn

import graphprof
from graphprof.core.recording import Gap

X = torch.ones(1, 4)


def found(report):
    return [(gap.kind, gap.node) for gap in report.totals.gaps]


def reloaded(report, tmp_path):
    report.save(tmp_path / "report.json")
    return graphprof.load(tmp_path / "report.json")


class Layer(nn.Linear):
    def __init__(self, clock, seconds=1.0):
        super().__init__(4, 4, bias=False)
        self.clock, self.seconds = clock, seconds

    def forward(self, x):
        self.clock.spend(self.seconds)
        return super().forward(x)


class Two:
    def __init__(self, clock):
        self.a, self.b = Layer(clock), Layer(clock, 3)

    def predict(self, x, both=True):
        return self.b(self.a(x)) if both else self.a(x)


def test_a_root_that_was_never_entered_has_no_runs(clock):
    model = Two(clock)
    route = model.predict
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in range(10):
            route(X)
        with profiler.metering():
            route(X)
    report = profiler.report()
    totals = report.totals
    assert (totals.runs, totals.metered_runs, totals.p50_s, totals.total_s, totals.macs) == (0, 0, None, None, None)
    assert found(report) == [("root_never_entered", "Two")]
    assert report.overview().startswith("No call of Two was seen") and "Latency" not in str(report)
    table = report.table(columns=["calls", "total_s", "total_pct", "macs"]).to_dict()
    assert list(table.values()) == [["a", "b"], [10, 10], [10, 30], [None, None], [16, 16]]
    assert (report.focus("b").totals.runs, report.focus("b").totals.mean_s) == (10, 3)
    for text in (report.render("page"), report.diagram().render(), report.summary(True), str(report.table("ops"))):
        assert "in no run" in text.lower()


@pytest.fixture
def with_calls_apart(clock):
    model = Two(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.b(X)
        for _ in range(3):
            model.predict(X)
            model.b(X)
        with profiler.metering():
            model.predict(X)
            model.b(torch.ones(100, 4))
    return profiler.report()


def test_a_sub_model_called_with_no_root_open_is_no_run(with_calls_apart):
    report, totals = with_calls_apart, with_calls_apart.totals
    assert (totals.runs, totals.metered_runs, totals.mean_s, totals.macs, totals.gaps) == (3, 1, 4, 32, ())
    assert (totals.device_s, totals.peak_bytes) == ({"cpu": 12}, 32)
    b = report.graph.nodes["b"]
    assert (b["calls"], b["total_s"], b["total_pct"], b["net_pct"], b["macs"], b["net_macs"]) == (7, 21, 75, 75, 16, 16)
    tree = report.table(columns=["calls", "net_pct", "macs"], sort="macs").to_dict()
    assert list(tree.values()) == [["Two", "a", "b", "b"], [3, 3, 3, 4], [0, 25, 75, None], [32, 16, 16, 1600]]
    assert sum(report.table("flat", ["critical_pct"]).to_dict()["critical_pct"]) == 100
    assert sum(report.table("ops").to_dict()["macs"]) == 32
    assert set(report.table("calls", fold=False).to_dict()["run"]) == {1, 2, 3, None}
    assert report.what_if({"b": 3}) == 2
    assert (report.focus("b").totals.calls, report.focus("b").totals.macs) == (3, 16)
    assert graphprof.merge([report, report]).totals.runs == 6
    assert "b (Layer), in no run" in str(report) and "4 calls of b with no root open" in report.overview()


def test_an_older_file_that_counted_such_calls_as_runs_is_read_rightly(with_calls_apart, tmp_path):
    document = {**json.loads(with_calls_apart.render()), "version": 1, "runs": 7, "metered_runs": 2}
    (tmp_path / "old.json").write_text(json.dumps(document))
    totals = graphprof.load(tmp_path / "old.json").totals
    assert (totals.runs, totals.metered_runs) == (3, 1)


def test_sections_and_a_root_s_stages_are_runs_each_with_its_latency(clock):
    class Engine(Two):
        def prepare(self):
            return self.a(X)

    engine = Engine(clock)
    with graphprof.Profiler(engine, stages=["prepare"], clock=clock) as profiler:
        engine.prepare()
        with profiler.section("job"):
            engine.b(X)
    report = profiler.report()
    assert (report.totals.runs, report.totals.gaps) == (2, ())
    assert report.overview().splitlines() == ["Latency of job: 3.00 s (1 run)", "Latency of prepare: 1.00 s (1 run)"]


def test_several_roots_have_a_latency_each_and_an_idle_one_is_a_gap(clock):
    models = {"quick": Model(clock, 1), "slow": Model(clock, 5), "idle": Model(clock)}
    with graphprof.Profiler(models, clock=clock) as profiler:
        for name in ["quick"] * 6 + ["slow"] * 5:
            models[name].predict()
    _, slow, quick = profiler.report().overview().splitlines()
    assert slow.startswith("Latency of slow: median 5.00 s") and slow.endswith("(5 runs)")
    assert quick.startswith("Latency of quick: median 1.00 s") and quick.endswith("(6 runs)")
    assert (found(profiler.report()), profiler.report().totals.lower_bound) == ([("root_never_entered", "idle")], False)


def test_a_branch_that_was_only_metered_has_no_time_until_it_is_timed(clock):
    model = Two(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        with profiler.metering():
            model.predict(X)
        assert found(profiler.report()) == []
        model.predict(X, both=False)
        report = profiler.report()
        model.predict(X)
        assert found(profiler.report()) == []
        profiler.reset()
        model.predict(X, both=False)
        assert found(profiler.report()) == []
    assert found(report) == [("never_timed", "b")]
    b = report.graph.nodes["b"]
    assert (b["calls"], b["total_s"], b["total_pct"], b["macs"]) == (None, None, None, 16)
    with pytest.raises(ValueError, match="no run timed 'b'"):
        report.what_if({"b": 2})


def test_a_branch_that_was_only_timed_did_run(clock):
    model = Two(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict(X)
        with profiler.metering():
            model.predict(X, both=False)
    report = profiler.report()
    assert (found(report), report.totals.unused, report.totals.lower_bound) == ([("never_metered", "b")], (), True)
    assert column(report, "macs") == {"Two": 16, "a": 16, "b": None}
    assert column(report, "macs_bound") == {"Two": "lower", "a": None, "b": None}
    assert report.table("params").to_dict()["state"] == ["trainable", "trainable, not seen to run"]


class Pipeline:
    def __init__(self, clock, stage, seconds=1):
        self.stage, self.net = stage, Layer(clock, seconds)

    def predict(self, x):
        return self.net(self.stage.predict(x))


def profiled(clock, model, repeats=4):
    return graphprof.profile(model, X, warmup=0, repeats=repeats, clock=clock)


def test_a_slow_stage_without_ops_has_unknown_compute(clock, tmp_path):
    report = profiled(clock, Pipeline(clock, Model(clock, 2)))
    assert (found(report), report.totals.lower_bound) == ([("unknown_stage", "stage")], True)
    for metric in ("macs", "params", "peak_bytes", "flops_pct"):
        assert column(report, metric)["stage"] is None
    assert report.table(columns=["macs", "net_macs"], depth=0).to_dict()["net_macs_bound"] == ["lower"]
    assert report.table(columns=["net_macs"]).to_dict() == {"name": report.nodes, "net_macs": [0, None, 16]}
    for copy in (reloaded(report, tmp_path), graphprof.merge([report, report]), report.focus("stage")):
        assert copy.totals.gaps == report.totals.gaps
    assert (report.focus("stage").totals.macs, report.focus("net").totals.gaps) == (None, ())


def test_quick_stages_tokenizers_sections_and_stalls_are_no_gap(clock):
    class WordTokenizer(Model):
        pass

    class Stalling(Model):
        def predict(self, item):
            self.clock.spend(next(stalls, 0))
            return item

    assert found(profiled(clock, Pipeline(clock, Model(clock, 0.1)))) == []
    assert found(profiled(clock, Pipeline(clock, WordTokenizer(clock, 9)))) == []
    assert found(profiled(clock, Pipeline(clock, Model(clock, 0.1), 0), repeats=1)) == []
    assert found(profiled(clock, Pipeline(clock, Model(clock, 0.1), 0))) == [("unknown_stage", "stage")]
    stalls, model = iter([100]), Pipeline(clock, Stalling(clock))
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in range(8):
            with profiler.section("request"):
                clock.spend(9)
                model.predict(X)
        with profiler.metering():
            model.predict(X)
    assert found(profiler.report()) == []


@pytest.mark.parametrize("layers", [None, 0, 1])
def test_layers_without_rows_and_spare_weights_are_no_gap(layers):
    net = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Sequential(nn.Linear(4, 4)))
    net[1][0].spare = nn.Linear(4, 1, bias=False)
    totals = graphprof.profile(net, X[None], repeats=3, layers=layers).totals
    assert (totals.gaps, totals.lower_bound, totals.bounds, totals.unused) == ((), False, {}, ("1.0.spare.weight",))


class Served:
    """Its thread takes work by a way that graphprof does not follow, and uses the weights without a call."""

    def __init__(self):
        self.net, self.jobs, self.results = nn.Linear(4, 4), queue.SimpleQueue(), queue.SimpleQueue()
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()

    def serve(self):
        while self.jobs.get():
            self.results.put(X @ self.net.weight)

    def predict(self):
        self.jobs.put(True)
        return self.results.get()


class Forking:
    def __init__(self):
        self.net = nn.Linear(4, 4)

    def predict(self):
        child = multiprocessing.get_context("fork").Process(target=self.net.extra_repr)
        child.start()
        child.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", [Served, Forking])
def test_weights_that_may_have_run_elsewhere_are_not_said_never_to_have_run(kind):
    model = kind()
    with graphprof.Profiler(model) as profiler, profiler.metering():
        model.predict()
    if kind is Served:
        model.jobs.put(False)
        model.thread.join()
    report = profiler.report()
    gap = ("other_workers", "net") if kind is Served else ("other_process", "Forking")
    assert (found(report), report.totals.unused, report.totals.params) == ([gap], (), 20)
    assert set(column(report, "macs").values()) == {None}
    assert "Never ran" not in str(report) and " 0 MACs" not in str(report)


def test_saved_gaps_come_first_and_follow_their_nodes(clock, tmp_path):
    plain = record(Model(clock, 1, a=Model(clock, 1), b=Model(clock, 1)), clock)
    gaps = Gap("slow clock", "", "All is rough.", estimates=("time",)), Gap("x", "a", "Part of a is lost.", ("time",))
    report = graphprof.Report(replace(plain._recording, gaps=gaps))
    assert str(report.table(depth=0)).split("\n\n")[1].splitlines()[:2] == [gap.text for gap in gaps]
    assert reloaded(report, tmp_path).totals.gaps == graphprof.merge([plain, report, report]).totals.gaps == gaps
    assert (report.focus("a").totals.gaps, report.focus("b").totals.gaps) == (gaps, gaps[:1])
    assert not report.totals.lower_bound


def test_many_gaps_of_a_kind_leave_the_footer_short(clock):
    gaps = tuple(Gap("x", "", f"Gap {number}.") for number in range(50))
    report = graphprof.Report(replace(record(Model(clock, 1), clock)._recording, gaps=gaps))
    assert report.overview().splitlines()[2:4] == ["Gap 2.", "totals.gaps has 47 more like these."]


@pytest.mark.parametrize(("seconds", "gaps"), [(0.01, []), (5, [("outside_torch", "Searching")])])
def test_an_array_beside_torch_models_is_a_gap_once_it_takes_much_time(clock, seconds, gaps):
    class Searching:
        def __init__(self):
            self.net, self.index = Layer(clock), np.ones((100, 4))

        def predict(self, x):
            clock.spend(seconds)
            return self.index @ self.net(x).numpy().T

    assert found(profiled(clock, Searching())) == gaps


def test_a_backward_pass_after_the_call_is_not_in_the_achieved_rate(clock):
    layer = Layer(clock)
    with graphprof.Profiler(layer, clock=clock) as profiler:
        layer(X)
        with profiler.metering():
            layer(X).sum().backward()
    assert (profiler.report().totals.macs, profiler.report().totals.flops_per_s) == (32, 32)
