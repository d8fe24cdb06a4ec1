import gc
import subprocess
import sys
import weakref

import networkx
import pytest
from helpers import Model, column, documented_pipeline, record
from tabulate import tabulate_formats

import graphprof

HEADERS = [
    *("Name", "Net duration per call (s)", "Net percentage %", "Num call"),
    *("Duration per call (s)", "Total duration (s)", "Total percentage %"),
]
NET = {"pipeline": 5.7, "model_b": 14.3, "model_c": 20.0, "model_d": 2.9, "model_a": 57.1}


def net_percentages(summary):
    return {name: round(pct, 1) for name, pct in zip(summary["Name"], summary["Net percentage %"], strict=True)}


@pytest.mark.parametrize("runs", [1, 5])
def test_modelkits_documented_example_from_plain_classes(clock, runs):
    summary = record(documented_pipeline(clock), clock, runs, name="pipeline").summary()
    assert list(summary) == HEADERS
    assert summary["Name"] == ["pipeline", "model_a", "model_b", "model_d", "model_c"]
    assert net_percentages(summary) == NET
    assert summary["Num call"] == [runs, 2 * runs, runs, runs, runs]
    assert summary["Duration per call (s)"] == pytest.approx([3.5, 1.0, 1.5, 1.1, 0.7])
    assert summary["Net duration per call (s)"] == pytest.approx([0.2, 1.0, 0.5, 0.1, 0.7])


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model(1),
        lambda model: model.predict(1),
        lambda model: model.predict_batch([1]),
        lambda model: list(model.predict_gen(iter([1]))),
    ],
)
def test_modelkits_documented_example_on_modelkit(clock, call):
    modelkit = pytest.importorskip("modelkit")

    def define(key, seconds, dependencies=()):
        def _predict(self, item):
            clock.spend(seconds)
            return [dependency.predict(item) for dependency in self.model_dependencies.values()]

        configurations = {key: {"model_dependencies": dependencies or set()}}
        return type(key, (modelkit.Model,), {"CONFIGURATIONS": configurations, "_predict": _predict})

    classes = [
        define("model_a", 1.0),
        define("model_b", 0.5, {"model_a"}),
        define("model_c", 0.7),
        define("model_d", 0.1, {"an_alias": "model_a"}),
        define("pipeline", 0.2, {"model_b", "model_c", "model_d"}),
    ]
    pipeline = modelkit.ModelLibrary(models=classes).get("pipeline")
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        for _ in range(5):
            call(pipeline)
        assert not hasattr(pipeline, "profiler")
    assert net_percentages(profiler.summary()) == NET
    assert profiler.summary()["Num call"] == [5, 10, 5, 5, 5]


def test_net_time_follows_each_actual_call(clock):
    class Cached(Model):
        def predict(self, item=None):
            return super().predict() if item == "miss" else clock.spend(0.01)

    model = Cached(clock, 0.1, slow=Model(clock, 2.0))
    with graphprof.Profiler(model, clock=clock) as profiler:
        for item in ("miss", "hit", "hit", "miss", "hit"):
            model.predict(item)
    report = profiler.report()
    assert column(report, "net_s") == pytest.approx({"Cached": 0.23, "slow": 4.0})
    assert report.totals.p50_s == pytest.approx(0.01, rel=0.01)


def test_the_graph_has_call_edges_unused_edges_and_no_cycle(clock):
    pipeline = documented_pipeline(clock)
    pipeline.spare = Model(clock)
    pipeline.spare.owner = pipeline
    graph = record(pipeline, clock, 2, name="pipeline").graph
    assert networkx.is_directed_acyclic_graph(graph)
    assert graph.edges["model_b", "model_a"] == {"calls": 2, "total_s": 2.0}
    assert graph.edges["pipeline", "spare"] == {"calls": 0, "total_s": 0.0}
    assert graph.graph["cycles"] == [("spare", "pipeline")]
    assert graph.nodes["model_a"]["macs"] is None


def test_recursion_counts_its_calls_and_its_time_once(clock):
    class Recursive:
        def __call__(self, n):
            return self.predict(n)

        def predict(self, n):
            clock.spend(1)
            return n and self.predict(n - 1)

    model = Recursive()
    with graphprof.Profiler(model, clock=clock) as profiler:
        model(3)
    node = profiler.report().graph.nodes["Recursive"]
    assert (node["calls"], node["total_s"], node["net_s"], node["total_pct"]) == (4, 4.0, 4.0, 100.0)


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt()])
def test_exceptions_pass_unchanged_and_are_counted(clock, error):
    class Failing:
        def predict(self, item):
            clock.spend(1)
            raise error

    model = Model(clock, 1, inner=Failing())
    with graphprof.Profiler(model, clock=clock) as profiler:
        for _ in range(3):
            with pytest.raises(type(error)) as caught:
                model.predict()
            assert caught.value is error
    assert column(profiler.report(), "errors") == {"Model": 3, "inner": 3}
    assert column(profiler.report(), "net_s") == {"Model": 3.0, "inner": 3.0}


def test_dependencies_stages_and_sections(clock):
    hidden = Model(clock, 1)

    class Pipeline:
        def __init__(self):
            self.reranker = Model(clock, 2)
            self.reranker.prepare = lambda: clock.spend(4)

        def retrieve(self):
            clock.spend(8)
            hidden.predict()

        def predict(self):
            self.retrieve()
            self.reranker.prepare()
            with profiler.section("format"):
                clock.spend(16)
                tidy()

    pipeline = Pipeline()
    options = {"dependencies": {"hidden": hidden}, "stages": ["retrieve", "reranker.prepare"]}
    with graphprof.Profiler(pipeline, clock=clock, **options) as profiler:
        tidy = profiler.section("tidy")(lambda: clock.spend(32))
        pipeline.predict()
    tidy()
    report = profiler.report()
    expected = {"hidden": 1, "reranker.prepare": 4, "retrieve": 8, "format": 16, "tidy": 32}
    assert {name: net for name, net in column(report, "net_s").items() if net} == expected
    assert report.graph.edges["retrieve", "hidden"]["calls"] == report.graph.edges["format", "tidy"]["calls"] == 1


def test_several_roots_share_the_percentages(clock):
    shared = Model(clock, 1)
    roots = {"a": Model(clock, 1, shared=shared), "b": Model(clock, 5, shared=shared)}
    with graphprof.Profiler(roots, clock=clock) as profiler:
        for root in roots.values():
            root.predict()
    assert column(profiler.report(), "net_pct") == {"a": 12.5, "b": 62.5, "shared": 25.0}


def test_reset_and_reports_are_independent(clock):
    model = Model(clock, 1)
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        before = profiler.report()
        profiler.reset()
        assert profiler.summary()["Name"] == []
        model.predict()
        model.predict()
    model.predict()
    assert (before.totals.calls, profiler.report().totals.calls) == (1, 2)
    with pytest.raises(AttributeError, match="cannot be changed"):
        before.totals = None


def test_a_report_inside_a_section_sees_the_calls_so_far(clock):
    model = Model(clock, 1)
    with graphprof.Profiler(model, clock=clock) as profiler, profiler.section("job"):
        model.predict()
        assert column(profiler.report(), "total_s") == {"Model": 1.0, "job": 1.0}
        profiler.reset()
        model.predict()
        model.predict()
    assert column(profiler.report(), "total_s") == {"Model": 2.0, "job": 2.0}


@pytest.mark.parametrize("tablefmt", tabulate_formats)
def test_every_tabulate_format_before_and_after_a_call(clock, capsys, tablefmt):
    model = documented_pipeline(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        assert "Name" in profiler.summary(print_table=True, tablefmt=tablefmt)
        model.predict()
    assert "57.1" in profiler.summary(print_table=True, tablefmt=tablefmt)
    assert capsys.readouterr().out == ""


def test_summary_options(clock):
    report = record(documented_pipeline(clock), clock)
    assert "57.14286" in report.summary(True, floatfmt=".5f")
    assert ["0", "Model"] in [line.split()[:2] for line in report.summary(True, showindex=True).splitlines()]
    assert report.summary(depth=1)["Name"] == ["Model", "model_b", "model_d", "model_c"]
    assert report.summary(where="*_a")["Name"] == ["Model", "model_a"]
    assert sum(report.summary(max_rows=3)["Net percentage %"]) == pytest.approx(100)


def test_the_dict_is_whole_and_the_text_keeps_to_the_budget(clock):
    report = record(Model(clock, **{f"m{i}x": Model(clock, i) for i in range(200)}), clock)
    assert len(report.summary()["Name"]) == 201
    assert sum(line.startswith("|") for line in report.summary(True, tablefmt="github").splitlines()) == 2 + 48


class NoEntry:
    def answer(self):
        return 42


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (NoEntry(), {}, "no entry method.*it has: answer"),
        (NoEntry, {}, "make an instance"),
        (42, {}, "no entry method"),
        (print, {}, "no entry method"),
        (lambda: 1, {}, "section"),
        ([Model(None)], {}, "dict of names"),
        ({}, {}, "at least one"),
        (Model(None), {"stages": ["retreive"]}, "unknown stage 'retreive'.*predict"),
        (Model(None), {"stages": ["nobody.predict"]}, "'nobody'"),
        (Model(None), {"methods": ["answer"]}, "unknown method 'answer'"),
        (Model(None), {"dependencies": {"x": 3}}, "dependency 'x'"),
        (Model(None), {"dependencies": [1]}, "must map names"),
        (Model(None), {"flops_per_mac": 3}, "1 or 2"),
        (Model(None), {"keep_runs": -1}, "keep_runs"),
        (Model(None), {"device": "tpu"}, "'cuda'"),
        (Model(None), {"clock": lambda: 0.5}, "nanoseconds"),
    ],
)
def test_bad_arguments_name_the_cause(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        graphprof.Profiler(model, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"print_table": True, "tablefmt": "gitlab"}, "unknown tablefmt 'gitlab'.*github"),
        ({"print_table": True, "colour": 1}, "floatfmt"),
        ({"tablefmt": "github"}, "print_table=True"),
        ({"max_rows": 0}, "at least 1"),
    ],
)
def test_bad_summary_options(clock, options, message):
    with pytest.raises(ValueError, match=message):
        record(Model(clock, 1), clock).summary(**options)


def test_other_entry_methods_can_be_named():
    model = NoEntry()
    with graphprof.Profiler(model, methods=["answer"]) as profiler:
        assert model.answer() == 42
    assert profiler.report().totals.calls == 1


def test_a_detached_profiler_holds_no_model_and_a_dropped_one_detaches(clock):
    class Local(Model):
        pass

    model = Local(clock, 1)
    with graphprof.Profiler(model) as profiler:
        model.predict()
    with pytest.raises(RuntimeError, match="detached"):
        profiler.metering()
    graphprof.Profiler(model)
    assert "predict" not in vars(Local)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert profiler.report().totals.calls == 1


def test_plain_pipelines_do_not_need_torch():
    script = """
import sys, graphprof
assert not {"torch", "networkx", "numpy"} & set(sys.modules)
class Model:
    def predict(self): pass
model = Model()
profiler = graphprof.Profiler(model)
model.predict()
print(profiler.report())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
