import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import Model, documented_pipeline, record
from torch import nn

import graphprof
from graphprof import Column, Style
from graphprof.core.metrics import METRICS

GOLDEN = Path(__file__).parent / "golden"


def chain():
    return nn.Sequential(*(nn.ReLU() if index % 2 else nn.Linear(64, 64) for index in range(500)))


def gpt2():
    transformers = pytest.importorskip("transformers")
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def rag():
    pytest.importorskip("sentence_transformers")
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    try:
        import rag
    finally:
        sys.path.pop(0)
    return rag


def check_default_table(name, report):
    """GRAPHPROF_UPDATE_GOLDEN=1 rewrites the files."""
    table = report.table(columns=["net_macs", "net_params"]).to_dict()
    assert len(table["name"]) <= 48
    assert (sum(table["net_macs"]), sum(table["net_params"])) == (report.totals.macs, report.totals.params)
    assert str(report).isascii()
    assert (report.totals.gaps, report.totals.lower_bound) == ((), False)
    if os.environ.get("GRAPHPROF_UPDATE_GOLDEN"):
        (GOLDEN / f"{name}.txt").write_text(f"{report}\n")
    assert f"{report}\n" == (GOLDEN / f"{name}.txt").read_text()


@pytest.mark.parametrize("name", ["vgg16", "resnet50", "densenet201", "vit_b_16", "gpt2", "chain"])
def test_default_tables(name):
    make = globals().get(name) or getattr(pytest.importorskip("torchvision").models, name)
    check_default_table(name, graphprof.summary(make()))


@pytest.mark.download
def test_the_retrieve_rerank_generate_example(compile_latex):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    example = rag()
    pipeline = example.Rag()
    answer = pipeline.predict(example.QUESTION)
    with graphprof.Profiler(pipeline) as profiler:
        assert pipeline.predict(example.QUESTION) == answer
        with profiler.metering():
            assert pipeline.predict(example.QUESTION) == answer
    # With unfused attention, and grad mode outside, torch's own counter misses nothing here.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        pipeline.predict(example.QUESTION)
    totals = profiler.report().totals
    assert totals.gaps == ()
    assert (totals.params, 2 * totals.macs, totals.unknown_ops) == (122_387_969, counter.get_total_flops(), {})

    stages = {"Rag", "embedder", "reranker", "tokenizer", "generator"}
    markdown = profiler.summary(print_table=True, tablefmt="github")
    assert stages <= {line.split("|")[1].strip() for line in markdown.splitlines() if line.startswith("|")}
    text, log = compile_latex(profiler.summary(print_table=True, tablefmt="latex_booktabs"))
    assert stages <= set(text.split())
    assert "Overfull" not in log
    check_default_table("rag", graphprof.summary(pipeline, example.QUESTION))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 4, bias=False)

    def forward(self, x):
        return x + self.second(self.first(x).tanh())


@pytest.fixture(scope="module")
def small():
    return graphprof.summary(Residual(), torch.ones(1, 4), values=True)


def test_a_small_model_shows_its_functional_ops_in_order(small):
    assert small.table(columns=["net_flops", "type"]).to_dict() == {
        "name": ["Residual", "first", "Residual:tanh", "second", "Residual:add"],
        "net_flops": [0, 72, 8, 64, 4],
        "type": ["Residual", "Linear", "op", "Linear", "op"],
    }
    assert small.table("ops").to_dict()["name"] == ["addmm", "tanh", "mm", "add"]


def test_a_shared_node_stands_under_each_caller_with_its_share(clock):
    report = record(documented_pipeline(clock), clock)
    tree = report.table(columns=["total_s"]).to_dict()
    assert tree["name"] == ["Model", "model_b", "model_a", "model_c", "model_d", "model_a"]
    assert tree["total_s"] == [3.5, 1.5, 1.0, 0.7, 1.1, 1.0]
    flat = report.table("flat", ["net_s"]).to_dict()
    assert (flat["name"][0], flat["net_s"]) == ("model_a", [2.0, 0.7, 0.5, 0.2, 0.1])
    assert report.table(sort="+total_s", depth=1).to_dict()["name"] == ["Model", "model_c", "model_d", "model_b"]
    assert report.table(depth=1, columns="net_s").to_dict()["net_s"] == [0.2, 1.5, 0.7, 1.1]
    assert report.table(where=lambda row: row.net_s >= 1).to_dict()["name"] == ["Model", "model_a", "model_a"]
    assert report.focus("model_b").totals.total_s == 1.5
    with pytest.raises(ValueError, match=r"unknown node 'model_e'.*model_d"):
        report.focus("model_e")


def test_folding_does_not_hide_the_one_slow_block(clock):
    model = Model(clock, **{f"block{index}": Model(clock, 50 if index == 40 else 1) for index in range(100)})
    assert record(model, clock).table().to_dict()["name"] == ["Model", "block0..39", "block40", "block41..99"]


def test_the_tree_opens_where_the_cost_is(clock):
    def branch(name, seconds):
        return Model(clock, **{f"{name}_{letter}": Model(clock, seconds * (letter == "q")) for letter in "opqrst"})

    report = record(Model(clock, cheap=branch("c", 0.001), dear=branch("d", 1), free=branch("f", 0)), clock)
    assert report.table(max_rows=6).to_dict()["name"] == ["Model", "cheap", "dear", "d_q", "dear ... 5 more", "free"]
    assert "Of 22 rows, 17 left out" in str(report.table(max_rows=6))


def test_columns(small):
    def ids(columns, **options):
        return list(small.table(columns=columns, **options).to_dict())[1:]

    assert ids(["macs", "parameters"]) == ["macs", "params", "net_params", "trainable_params", "param_bytes"]
    assert ids(["-memory", "-output_shape", "+details"]) == ["params", "macs", "flops_pct", "details"]
    assert ids(None, style=Style(columns=["flops"])) == ["flops"]
    assert "p95_s" in small.columns() and "state" in small.columns("params")
    table = small.table(
        "flat",
        [
            "details",
            "mode",
            Column("Weights", "params"),
            Column("Reuse", lambda row: row.macs / row.params),
            Column("Late", lambda row: row.p95_s * 2),
        ],
        where="second",
    )
    row = {key: values[table.to_dict()["name"].index("second")] for key, values in table.to_dict().items()}
    details = "in_features=8, out_features=4, bias=False"
    assert row == {"name": "second", "details": details, "mode": "eval", "params": 32, "Reuse": 1.0, "Late": None}
    assert "Weights" in str(table)


def test_units():
    report = graphprof.summary(nn.Linear(1000, 1234, device="meta"))
    assert "1.24 M" in str(report.table(columns="params")).splitlines()[2]
    assert "1,235,234" in str(report.table(columns="params", units="raw")).splitlines()[2]
    assert str(report).endswith(report.overview())


@pytest.mark.parametrize("view", ["tree", "flat"])
def test_a_metric_that_says_it_sums_does(view):
    report = graphprof.explain(Residual(), torch.ones(1, 4), warmup=0, repeats=3)
    # The totals count only the root's calls.
    summed = [id for id, metric in METRICS.items() if metric.adds == "sum" and id != "calls"]
    table = report.table(view, summed).to_dict()
    assert {id: sum(filter(None, table[id])) for id in summed} == pytest.approx(
        {id: report.totals[id] for id in summed}
    )


def test_the_params_view(small):
    table = small.table("params", max_rows=2, sort="params").to_dict()
    assert (table["name"], table["params"]) == (["first.weight", "... 2 more"], [32, 40])
    assert small.table("params", where="*.bias").to_dict()["params"] == [8, 64]


def test_the_calls_view_gives_latency_by_shape(clock):
    class Sized(nn.Module):
        def forward(self, x):
            clock.spend(len(x))

    model = nn.Sequential(Sized())
    with graphprof.Profiler(model, clock=clock, shapes=True) as profiler:
        for size in (1, 8, 1):
            model(torch.ones(size, 2))
    report = profiler.report()
    table = report.table("calls", where="0")
    assert table.to_dict()["input_shape"][:2] == ["float32[8, 2]", "float32[1, 2]"]
    assert (table.to_dict()["calls"][:2], table.to_dict()["p50_s"][:2]) == ([1, 2], [8.0, 1.0])
    assert [line.split()[0] for line in str(table).splitlines()[6:8]] == ["Sum", "Total"]
    assert report.table("calls", fold=False).to_dict()["net_s"] == [0, 1, 0, 8, 0, 1]
    assert report.table().to_dict()["calls"] == [3, 3]


def test_the_values_view():
    x = torch.tensor([0.0, 1.0, 3.0, float("nan"), float("inf")])
    model = nn.Sequential(nn.Identity(), nn.Identity())
    table = graphprof.summary(model, x, values=10).table("values", max_rows=None).to_dict()
    first = {key: values[1] for key, values in table.items()}
    assert first == pytest.approx(
        {"name": "0", "elements": 5, "mean": 4 / 3, "sd": (14 / 9) ** 0.5, "min": 0, "max": 3}
        | {"zeros": 1, "nans": 1, "infs": 1, "state": "ok"}
    )
    assert (table["state"][0], table["mean"][0], table["zeros"][0]) == ("over budget", None, None)
    for value, state in [(x.to("meta"), "meta device"), ("text", "no tensor"), (x[3:], "not finite"), (x[:0], "empty")]:
        assert graphprof.summary(nn.Identity(), value, values=True).table("values").to_dict()["state"] == [state]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "graph"}, "tree, flat, types, kinds, ops"),
        ({"columns": ["mac"]}, "unknown column 'mac'.*macs"),
        ({"view": "ops", "depth": 1}, "depth applies"),
        ({"view": "params", "fold": True}, "fold does not apply"),
        ({"view": "calls"}, "graphprof.profile"),
        ({"where": 3}, "pattern"),
        ({"where": lambda row: row.size}, "unknown column 'size'"),
        ({"style": "dark"}, "Style"),
        ({"columns": [Column("x", "macs", "furlongs")]}, "unknown unit"),
    ],
)
def test_bad_options(small, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small.table(**options)


def test_a_style_survives_yaml_as_people_save_it(tmp_path, small):
    pytest.importorskip("yaml")
    style = Style(columns=["macs"], headers={"macs": "Co\xfbt"}, units="raw", box="rounded")
    path = tmp_path / "style.yaml"
    style.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Style.load(path) == style
    assert str(small.table(style=style)).split()[:2] == ["Name", "Co\xfbt"]
    for text, message in [
        ("colour: red", "color"),
        ("!!python/object/apply:os.getcwd []", "constructor"),
        ("[", "yaml"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            Style.load(path)


def test_ops_get_no_rows_among_stages():
    class Pipeline:
        def __init__(self):
            self.net = torch.nn.Linear(200, 200)

        def predict(self, x):
            return self.net(x - 1) @ x.T

    report = graphprof.summary(Pipeline(), torch.ones(1, 200))
    table = report.table(columns=["net_flops"]).to_dict()
    assert table == {"name": ["Pipeline", "net"], "net_flops": [600, 80_200]}
    assert graphprof.summary(Residual(), torch.ones(1, 4), layers=0).table().to_dict()["name"] == ["Residual"]
