"""The `python` view: its arithmetic on made-up samples, and then whole explained runs."""

import copy
import os

import pytest
import torch
from helpers import Model, column, record
from msgspec.structs import replace
from sampled import Stage, block, counted_samples, repeat  # noqa: F401

import graphprof
from graphprof.core.hotspots import hottest
from graphprof.core.recording import Explanation, Sample

MS = 10**6


def explained(report, **explanations):
    """With these explanations on the paths of the nodes that they name."""
    recording = report._results.recording
    named = [explanations.get(recording.nodes[path.node].name.replace(".", "_")) for path in recording.paths]
    paths = (
        replace(path, explanation=given or Explanation()) for path, given in zip(recording.paths, named, strict=True)
    )
    return graphprof.Report(replace(recording, paths=tuple(paths)))


def rows(report, *columns, **options):
    table = report.table("python", columns=columns, **options).to_dict()
    return list(zip(*table.values(), strict=True))


COPIES = (
    Sample("deepcopy", "copy.py", 146, 30 * MS, 0, 15, "run (shop.py:7)"),
    Sample("deepcopy", "copy.py", 172, 15 * MS, 0, 8, "check (shop.py:20)"),
    Sample("run", "shop.py", 9, 15 * MS, 0, 7),
)


@pytest.fixture
def report(clock):
    """Two runs of 1 s. The root's 0.6 s are a third ops, and the store's 0.4 s all waiting."""
    timed = record(Model(clock, 0.6, store=Model(clock, 0.4)), clock, runs=2, name="root")
    waits = (Sample("Client.send", "httpx/_client.py", 986, 0, 50 * MS, 25, "fetch (shop.py:31)"),)
    return explained(
        timed, root=Explanation(1, 40 * MS, 80 * MS, samples=COPIES), store=Explanation(1, 0, 0, 50 * MS, samples=waits)
    )


def test_a_function_is_one_row_with_its_hottest_line_and_caller(report):
    assert rows(report, "node", "location", "caller", "state", "run_s", "net_pct", "samples") == [
        ("Client.send", "store", "httpx/_client.py:986", "fetch (shop.py:31)", "waiting", 0.4, 40, 25),
        ("deepcopy", "root", "copy.py:146", "run (shop.py:7)", "running", 0.3, 30, 23),
        ("run", "root", "shop.py:9", "", "running", 0.1, 10, 7),
    ]


def test_many_like_stages_share_their_rows(clock):
    trees = {f"tree{at}": Model(clock, 0.01) for at in range(30)}
    one_sample = Explanation(1, 0, MS, samples=(Sample("walk", "tree.py", 3, MS, 0, 1),))
    forest = explained(record(Model(clock, 0, **trees), clock), **dict.fromkeys(trees, one_sample))
    assert rows(forest, "node", "samples") == [("walk", "tree0..29", 30)]


def test_unfolded_each_line_is_a_row(report):
    assert rows(report, "line", "run_s", fold=False)[1:3] == [("deepcopy", 146, 0.2), ("deepcopy", 172, 0.1)]


@pytest.mark.parametrize("metric", ["python_s", "wait_s"])
def test_the_rows_add_up_to_their_nodes_times(report, metric):
    for name, seconds in column(report, metric).items():
        assert sum(part for _, node, part in rows(report, "node", metric) if node == name) == pytest.approx(seconds)


@pytest.mark.parametrize(("sampled_ms", "expected"), [(5, {"work": 0.05, "(not sampled)": 0.95}), (300, {"work": 1})])
def test_a_few_samples_claim_neither_more_than_their_time_nor_more_than_was_measured(clock, sampled_ms, expected):
    samples = (Sample("work", "shop.py", 1, sampled_ms * MS, 0, 2),)
    report = explained(record(Model(clock, 1), clock, name="root"), root=Explanation(1, 0, 100 * MS, samples=samples))
    assert dict(rows(report, "run_s", max_rows=None)) == expected
    is_named = sampled_ms == 300  # As a long call of a C function is, from one sample.
    assert bool(hottest(report._results.analysis, [0])) == ("work" in dict(rows(report, "run_s"))) == is_named


def test_the_hottest_function_is_described(report):
    analysis = report._results.analysis
    assert hottest(analysis, [0, 1]).describe() == "deepcopy (copy.py:146), called by run (shop.py:7)"
    assert hottest(analysis, [0, 1], waiting=True).wait_ns == 800 * MS
    assert hottest(analysis, [0], waiting=True) is None


def test_layers_count_under_their_stage(clock):
    class Slow(torch.nn.Module):
        def forward(self, x):
            clock.spend(1)

    model = torch.nn.Sequential(Slow(), Slow())
    with graphprof.Profiler(model, clock=clock, name="net") as profiler:
        model(None)
    each = Explanation(1, 0, 60 * MS, samples=COPIES)
    report = explained(profiler.report(), **{name.replace(".", "_"): each for name in profiler.report().nodes})
    assert rows(report, "node", "run_s") == [("deepcopy", "net", 1.5), ("run", "net", 0.5)]
    assert len({node for _, node in rows(report, "node", fold=False)}) == 2


def test_it_is_saved_merged_focused_and_compared(report, tmp_path):
    report.save(tmp_path / "report.json")
    loaded, expected = graphprof.load(tmp_path / "report.json"), rows(report, "caller", "run_s")
    assert rows(loaded, "caller", "run_s") == rows(graphprof.merge([report, loaded]), "caller", "run_s") == expected
    assert rows(graphprof.merge([report, loaded]), "samples")[0] == ("Client.send", 50)
    assert rows(report.focus("store"), "run_s", "net_pct") == [("Client.send", 0.4, 100)]
    merged = graphprof.merge([report, loaded])
    compared = graphprof.compare({"one": report, "two": merged}, by="node", metric="python_s", max_rows=None).to_dict()
    assert compared["before"][0] == compared["after"][0] == pytest.approx(0.4)


def test_it_goes_into_latex(report, compile_latex):
    text, log = compile_latex(report.table("python").render("latex"))
    assert "deepcopy" in text and "Overfull" not in log


def test_a_report_that_was_not_explained_says_how_to(clock):
    with pytest.raises(ValueError, match=r"graphprof\.explain"):
        record(Model(clock, 1), clock).table("python")


@pytest.mark.usefixtures("counted_samples")
def test_an_explained_run_names_its_functions_and_holds_no_value_and_no_folder(clock):
    secret = [{"password": [["hunter2"] for _ in range(500)]}]
    model = Stage(lambda: clock.spend(1))
    with graphprof.Profiler(model, clock=clock) as profiler:
        model.predict()
        model.work = lambda: (repeat(copy.deepcopy, secret), block())
        with profiler.explaining():
            model.predict()
    report = profiler.report()
    found = {(name.rpartition(".")[2], state) for name, state in rows(report, "state", max_rows=None)}
    assert found >= {("deepcopy", "running"), ("wait", "waiting")}
    saved = report.render("json")
    assert not [
        text for text in ("hunter2", os.path.dirname(__file__), os.path.dirname(copy.__file__)) if text in saved
    ]


@pytest.mark.usefixtures("counted_samples")
def test_a_haystack_pipelines_copying_is_one_row(clock):
    haystack = pytest.importorskip("haystack")

    class Payload:
        def __deepcopy__(self, memo):
            clock.spend(1)
            if is_explained:
                repeat(copy.deepcopy, [[number] for number in range(500)])
            return self

    @haystack.component
    class Echo:
        @haystack.component.output_types(size=int)
        def run(self, payload: object):
            return {"size": 1}

    pipeline, is_explained = haystack.Pipeline(), False
    pipeline.add_component("echo", Echo())
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        pipeline.run({"payload": Payload()})
        is_explained = True
        with profiler.explaining():
            pipeline.run({"payload": Payload()})
    found = [row for row in rows(profiler.report(), "node", "state", "caller", max_rows=None) if row[0] == "deepcopy"]
    (caller,) = [caller for _, node, state, caller in found if (node, state) == ("Pipeline", "running")]
    assert caller.startswith("_deepcopy_with_exceptions (utils.py:")
